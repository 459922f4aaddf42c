"""Writing a run folder: one writer at a time, and never over a file that the run did not write."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from latentcert.checks.arrays import Bundle, Json
from latentcert.errors import InputError, listed
from latentcert.stored.digests import bundle_digest, content_digest, file_digest
from latentcert.stored.files import (
    bundle_files,
    holds_bundle,
    json_text,
    read_json,
    remove_bundle,
    remove_drafts,
    remove_if_empty,
    save_bundle,
    write_file,
)
from latentcert.stored.folder import (
    CERTIFICATE,
    DOSSIER,
    FROZEN,
    GIT_ATTRIBUTES,
    LEDGER,
    MANIFEST,
    NO_CONVERSION,
    PREREGISTRATION,
    PROVENANCE,
    REPORT,
    STATEMENT,
    STUDY,
    SUCCESS,
    Ledger,
    holds,
    is_finished,
)
from latentcert.workers.machine import user_path

_LOCK = ".lock"
_PENDING = ".latentcert-pending.json"
_BUNDLE_FOLDERS = {
    "sampled": "data",
    "loaded": "data",
    "fitted": "fitted",
    "scored": "evidence",
    "diagnosed": "diagnostics",
}
_SUBFOLDERS = (*dict.fromkeys(_BUNDLE_FOLDERS.values()), "figures", "tables")
# What every run ends by writing. The names of its other tables and figures depend on its results.
_LAST_FILES = (
    *(CERTIFICATE, DOSSIER, PROVENANCE, STATEMENT, REPORT, "methods.txt", MANIFEST, SUCCESS),
    *(f"tables/{table}.{kind}" for table in ("claims", "checks", "metrics") for kind in ("csv", "tex")),
)


class RunFolder:
    """A run folder that this process alone may write. A file that the ledger does not name is the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = Ledger(path / LEDGER)

    def add_bundle(self, bundle: Bundle, event: str, cell: int, subject: str = "") -> None:
        """Store a bundle under its digest, so that cells with the same content share it, and record the event."""
        digest = bundle_digest(bundle)
        inside = f"{_BUNDLE_FOLDERS[event]}/{subject or event}-{digest[:16]}"
        if not holds_bundle(self.path / inside):
            save_bundle(bundle, self.path / inside)
            self.ledger.verified.add(inside)
        self.ledger.record(event, cell, subject, path=inside, digest=digest)

    def add_files(self, event: str, files: Mapping[str, str], *, also: Sequence[str] = (), **data: Json) -> None:
        """Write text files, and record an event that has their hashes and those of the files named in `also`."""
        digests = {name: content_digest(text.encode()) for name, text in files.items()}
        self._require_free(digests)
        # Until the ledger names them, only this list tells the files from a user's.
        write_file(self.path / _PENDING, json_text(digests))
        for name, text in files.items():
            write_file(self.path / name, text)
        self.ledger.record(event, **data, files={name: file_digest(self.path / name) for name in also} | digests)
        (self.path / _PENDING).unlink()

    def require_room_to_finish(self) -> None:
        """Refuse a user's file in the place of one that every run ends with, before a look is spent."""
        if not self.ledger.find("finished"):
            self._require_free(dict.fromkeys(_LAST_FILES))

    def close(self) -> None:
        """Mark the run as finished: write the manifest of every file that the ledger names, and then `SUCCESS`."""
        bundled = [f"{place}/{file}" for place in self._bundles() for file in bundle_files(self.path / place)]
        digests = self._files() | {name: file_digest(self.path / name) for name in (LEDGER, *bundled)}
        manifest = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
        seal = content_digest(manifest.encode())
        self._require_free({MANIFEST: seal, SUCCESS: None})
        write_file(self.path / MANIFEST, manifest)
        write_file(self.path / SUCCESS, f"{seal}\n")

    def clear_up_after_a_crash(self) -> None:
        """Remove the drafts and the unrecorded files that a killed writer left."""
        for name in (".", *_SUBFOLDERS):
            remove_drafts(self.path / name)
        pending = self.path / _PENDING
        if not pending.exists():
            return
        recorded = self._files()
        for name, digest in read_json(pending).items():
            file = self.path / name
            if name not in recorded and file.resolve().is_relative_to(self.path.resolve()) and holds(file, digest):
                file.unlink()
        pending.unlink()

    def discard(self, created: set[str]) -> None:
        """Remove all that the run wrote. `created` names the subfolders and hidden files that were not there before."""
        for place in self._bundles():
            remove_bundle(self.path / place)
        for name in created.intersection(_SUBFOLDERS):
            remove_if_empty(self.path / name)
        unchanged = [name for name, digest in self._files().items() if holds(self.path / name, digest)]
        for name in (LEDGER, *unchanged, FROZEN, *created & {GIT_ATTRIBUTES}):
            (self.path / name).unlink(missing_ok=True)

    def _files(self) -> dict[str, str]:
        """The recorded hash of each file that lies outside a bundle."""
        return {name: d for entry in self.ledger.entries for name, d in entry["data"].get("files", {}).items()}

    def _bundles(self) -> set[str]:
        """The path in the folder of each recorded bundle."""
        return {entry["data"]["path"] for entry in self.ledger.entries if "path" in entry["data"]}

    def _require_free(self, digests: Mapping[str, str | None]) -> None:
        """Refuse to write files with these names and hashes where that would replace something else."""
        if taken := _in_the_way(self.path, digests):
            raise InputError(
                f"{self.path} holds {listed(taken, 20)}, where the run must write, and the ledger does not know "
                "that as the run's own. Move it away, and repeat the command."
            )


@contextmanager
def writing(path: Path) -> Iterator[RunFolder]:
    """Lock a run folder for this process, making it if need be.

    If bad input stops a run that began here and has decided nothing, what it wrote is removed.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give --out a new or empty folder.")
    if (path / _LOCK).exists() and (path / _LOCK).stat().st_size:  # Locking would empty it.
        raise InputError(f"{path / _LOCK} has the name of the run's lock. Move it, or choose another --out.")
    if path.exists() and not (path / FROZEN).is_file():
        _require_room_to_begin(path)
    require_outside_runs(path)
    created = {name for name in (".", GIT_ATTRIBUTES, *_SUBFOLDERS) if not (path / name).exists()}
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    discarded = False
    try:
        new = not (path / FROZEN).is_file()
        folder = RunFolder(path)
        folder.clear_up_after_a_crash()
        try:
            yield folder
        except InputError:
            discarded = new and not folder.ledger.every("decided")
            if discarded:
                folder.discard(created)
            raise
    finally:
        lock.release()
        if discarded or is_finished(path):
            (path / _LOCK).unlink(missing_ok=True)
        if discarded and "." in created:
            remove_if_empty(path)


def require_outside_runs(path: Path) -> None:
    """Refuse a place to write that lies inside a run folder."""
    if any((folder / FROZEN).exists() and (folder / LEDGER).exists() for folder in path.resolve().parents):
        raise InputError(f"{path} lies inside a run folder, which must not change. Choose a place outside it.")


def _in_the_way(path: Path, digests: Mapping[str, str | None]) -> list[str]:
    """The names in the folder that would be lost, or would cause a failure, if files with these hashes were written."""
    return [
        *(name for name in _SUBFOLDERS if os.path.lexists(path / name) and not (path / name).is_dir()),
        *(name for name, digest in digests.items() if os.path.lexists(path / name) and not holds(path / name, digest)),
    ]


def _require_room_to_begin(path: Path) -> None:
    """Refuse an existing folder in which a new run would replace a file, or would come to hold other work."""
    if taken := _in_the_way(path, dict.fromkeys((FROZEN, STUDY, PREREGISTRATION, LEDGER, *_LAST_FILES))):
        raise InputError(
            f"{path} holds other files, and no run. A run would replace {listed(taken, 20)}. "
            "Move that, or give --out a new or empty folder."
        )
    # No run may lie inside another, so a folder that a user works in must not become one.
    worked_in = any(place.is_relative_to(path.resolve()) for place in (Path.cwd(), user_path("~").resolve()))
    if any(path.glob(f"*/{FROZEN}")) or (worked_in and any(path.glob("[!.]*"))):
        raise InputError(
            f"{path} holds other files, and no run. Give --out a folder of its own, such as {path / 'run'}."
        )
    attributes = path / GIT_ATTRIBUTES
    if attributes.exists() and NO_CONVERSION.encode() not in attributes.read_bytes().splitlines():
        raise InputError(
            f"{attributes} lets git convert line ends, which would break the run's hashes. "
            f'Add the line "{NO_CONVERSION}" to it, or give --out a new or empty folder.'
        )
