"""The run folder: its layout, and the manifest that closes it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from latentcert.runs.ledger import Ledger
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError, IntegrityError
from latentcert.work.digests import bundle_digest, file_digest
from latentcert.work.storage import load_bundle, save_bundle, write_file

FROZEN = "frozen.json"
STUDY = "study.toml"
PREREGISTRATION = "preregistration.txt"
LEDGER = "ledger.jsonl"
CERTIFICATE = "certificate.json"
DOSSIER = "dossier.json"
PROVENANCE = "provenance.json"
REPORT = "report.html"
MANIFEST = "manifest-sha256.txt"
SUCCESS = "SUCCESS"
LOCK = ".lock"


class RunFolder:
    """A run folder that this process alone may write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path / LEDGER)
        self._verified: set[str] = set()

    def keep(self, bundle: Bundle, subfolder: str, event: str, cell: int, subject: str = "") -> None:
        """Store a bundle under its digest, so that cells with the same content share it, and record that."""
        digest = bundle_digest(bundle)
        place = f"{subfolder}/{subject or event}-{digest[:16]}"
        if not (self.path / place).exists():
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

    def close(self) -> None:
        """Write the manifest, and then `SUCCESS`."""
        kept = {entry["data"].get("path") for entry in self.ledger.entries}
        for subfolder in {place.partition("/")[0] for place in kept if place}:
            for bundle in (self.path / subfolder).iterdir():
                if f"{subfolder}/{bundle.name}" not in kept:  # Stored just before a crash, and never recorded.
                    shutil.rmtree(bundle)
        files = sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())
        lines = [f"{file_digest(self.path / name)}  {name}\n" for name in files if name not in (MANIFEST, LOCK)]
        write_file(self.path / MANIFEST, "".join(lines))
        write_file(self.path / SUCCESS, f"{file_digest(self.path / MANIFEST)}\n")


def is_finished(path: Path) -> bool:
    return (path / SUCCESS).is_file()


def require_outside_runs(path: Path) -> None:
    if any((folder / FROZEN).exists() for folder in path.resolve().parents):
        raise InputError(f"{path} lies inside a run folder, which must not change. Choose a place outside it.")


def verify_files(path: Path, *names: str) -> None:
    """Hold files of a finished run to its manifest."""
    if not is_finished(path):
        state = "is not finished. Run its study again to resume" if (path / FROZEN).exists() else "holds no run"
        raise InputError(f"{path} {state}.")
    manifest = (path / MANIFEST).read_text("utf-8", "replace") if (path / MANIFEST).is_file() else ""
    for name in names:
        if not (path / name).is_file() or f"{file_digest(path / name)}  {name}" not in manifest.splitlines():
            raise IntegrityError(f"{path / name} does not match the manifest. Run `latentcert audit` on the folder.")
