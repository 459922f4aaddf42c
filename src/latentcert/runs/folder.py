"""The run folder: its layout, and the manifest that closes it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from latentcert.runs.ledger import Ledger
from latentcert.schema.base import Json
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError, IntegrityError, listed
from latentcert.work.digests import bundle_digest, content_digest, file_digest
from latentcert.work.storage import bundle_files, holds_bundle, json_text, load_bundle, save_bundle, write_file

FROZEN = "frozen.json"
STUDY = "study.toml"
PREREGISTRATION = "preregistration.txt"
LEDGER = "ledger.jsonl"
CERTIFICATE = "certificate.json"
DOSSIER = "dossier.json"
PROVENANCE = "provenance.json"
STATEMENT = "statement.intoto.json"
REPORT = "report.html"
MANIFEST = "manifest-sha256.txt"
SUCCESS = "SUCCESS"
LOCK = ".lock"
PENDING = ".latentcert-pending.json"
GIT_ATTRIBUTES = ".gitattributes"
NO_CONVERSION = "* -text"

BUNDLE_FOLDERS = ("data", "fitted", "evidence", "diagnostics")
REPORT_FOLDERS = ("figures", "tables")
FINISHING = (
    *(CERTIFICATE, DOSSIER, PROVENANCE, STATEMENT, REPORT, "methods.txt", MANIFEST, SUCCESS),
    *(f"tables/{table}.{kind}" for table in ("claims", "checks", "metrics") for kind in ("csv", "tex")),
)
"""What every run ends by writing. The names of its other tables and figures depend on its results."""


class RunFolder:
    """A run folder that this process alone may write. A file that the ledger does not name is the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path / LEDGER)
        self._verified: set[str] = set()

    def keep(self, bundle: Bundle, subfolder: str, event: str, cell: int, subject: str = "") -> None:
        """Store a bundle under its digest, so that cells with the same content share it, and record that."""
        digest = bundle_digest(bundle)
        place = f"{subfolder}/{subject or event}-{digest[:16]}"
        if not holds_bundle(self.path / place):
            save_bundle(bundle, self.path / place)
            self._verified.add(place)
        self.ledger.record(event, cell, subject, path=place, digest=digest)

    def digest_of(self, event: str, cell: int, subject: str = "") -> str | None:
        entry = self.ledger.find(event, cell, subject)
        return entry["data"]["digest"] if entry else None

    def place_of(self, event: str, cell: int, subject: str = "") -> Path | None:
        """Where a recorded bundle lies. One that an earlier process wrote is checked against its digest."""
        entry = self.ledger.find(event, cell, subject)
        if entry is None:
            return None
        place = entry["data"]["path"]
        if place not in self._verified:
            try:
                whole = bundle_digest(load_bundle(self.path / place)) == entry["data"]["digest"]
            except Exception:  # Each file format has its own error for a damaged file.
                whole = False
            if not whole:
                raise IntegrityError(f"{self.path / place} is not what the ledger recorded. Use a new --out folder.")
            self._verified.add(place)
        return self.path / place

    def places(self, event: str, cell: int, subjects: Sequence[str]) -> dict[str, Path]:
        """Those of the subjects that are recorded."""
        return {name: place for name in subjects if (place := self.place_of(event, cell, name))}

    def add(self, event: str, files: Mapping[str, str], *, also: Sequence[str] = (), **data: Json) -> None:
        """Write files, and record the event that vouches for them and for those in `also`."""
        digests = {name: content_digest(text.encode()) for name, text in files.items()}
        self._require_free(digests)
        # Until the ledger names them, only this list tells the files from a user's.
        write_file(self.path / PENDING, json_text(digests))
        for name, text in files.items():
            write_file(self.path / name, text)
        self.ledger.record(event, **data, files={name: file_digest(self.path / name) for name in also} | digests)
        (self.path / PENDING).unlink()

    def recorded_files(self) -> dict[str, str]:
        """The digests of the files outside bundles."""
        return {name: d for entry in self.ledger.entries for name, d in entry["data"].get("files", {}).items()}

    def recorded_bundles(self) -> set[str]:
        return {entry["data"]["path"] for entry in self.ledger.entries if "path" in entry["data"]}

    def close(self) -> None:
        """Write the manifest of what the ledger names, and then `SUCCESS`."""
        bundled = [f"{place}/{file}" for place in self.recorded_bundles() for file in bundle_files(self.path / place)]
        digests = self.recorded_files() | {name: file_digest(self.path / name) for name in (LEDGER, *bundled)}
        manifest = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
        seal = content_digest(manifest.encode())
        self._require_free({MANIFEST: seal, SUCCESS: None})
        write_file(self.path / MANIFEST, manifest)
        write_file(self.path / SUCCESS, f"{seal}\n")

    def require_room(self) -> None:
        """Refuse now, and not once a look is spent, a file in the place of one that every run ends with."""
        if not self.ledger.find("finished"):
            self._require_free(dict.fromkeys(FINISHING))

    def _require_free(self, digests: Mapping[str, str | None]) -> None:
        if taken := in_the_way(self.path, digests):
            raise InputError(
                f"{self.path} holds {listed(taken, 20)}, where the run must write, and the ledger does not know "
                "that as the run's own. Move it away, and repeat the command."
            )


def in_the_way(path: Path, digests: Mapping[str, str | None]) -> list[str]:
    """What would be lost, or would fail, if files with these names and digests were written in the folder."""
    subfolders = (*BUNDLE_FOLDERS, *REPORT_FOLDERS)
    return [
        *(name for name in subfolders if os.path.lexists(path / name) and not (path / name).is_dir()),
        *(name for name, digest in digests.items() if os.path.lexists(path / name) and not holds(path / name, digest)),
    ]


def holds(file: Path, digest: str | None) -> bool:
    return digest is not None and file.is_file() and file_digest(file) == digest


def is_finished(path: Path) -> bool:
    """A `SUCCESS` that stands alone is somebody else's file."""
    return (path / SUCCESS).is_file() and any((path / name).exists() for name in (MANIFEST, CERTIFICATE))


def require_outside_runs(path: Path) -> None:
    if any((folder / FROZEN).exists() and (folder / LEDGER).exists() for folder in path.resolve().parents):
        raise InputError(f"{path} lies inside a run folder, which must not change. Choose a place outside it.")


def require_unchanged(file: Path, digest: str | None, fault: str) -> None:
    if holds(file, digest):
        return
    if file.is_file() and content_digest(file.read_bytes().replace(b"\r\n", b"\n")) == digest:
        fault = (
            "has had its line ends converted to CRLF, as git does under core.autocrlf. Copy the run folder again, "
            f'byte for byte. From git, put the line "{NO_CONVERSION}" in its {GIT_ATTRIBUTES}, commit that file '
            "alone, and clone again."
        )
    raise IntegrityError(f"{file} {fault}")


def verify_files(path: Path, *names: str) -> None:
    """Hold files of a finished run to its manifest."""
    if not is_finished(path):
        state = "is not finished. Run its study again to resume" if (path / FROZEN).exists() else "holds no run"
        raise InputError(f"{path} {state}.")
    manifest = (path / MANIFEST).read_text("utf-8", "replace") if (path / MANIFEST).is_file() else ""
    digests = {line[66:]: line[:64] for line in manifest.splitlines()}
    fault = "does not match the manifest. Run `latentcert audit` on the folder."
    for name in names:
        require_unchanged(path / name, digests.get(name), fault)
