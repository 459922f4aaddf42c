"""Writing a run folder: one writer at a time, and never over a file that the run did not write."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from latentcert.checks.arrays import Bundle, Json
from latentcert.errors import InputError, IntegrityError, listed
from latentcert.stored.digests import bundle_digest, content_digest, file_digest
from latentcert.stored.files import (
    bundle_files,
    holds_bundle,
    json_text,
    load_bundle,
    read_json,
    remove_bundle,
    remove_drafts,
    remove_if_empty,
    save_bundle,
    write_file,
)
from latentcert.stored.folder import (
    BUNDLE_FOLDERS,
    FINISHING,
    FROZEN,
    GIT_ATTRIBUTES,
    LEDGER,
    LOCK,
    MANIFEST,
    NO_CONVERSION,
    PENDING,
    PREREGISTRATION,
    REPORT_FOLDERS,
    STUDY,
    SUCCESS,
    Ledger,
    holds,
    is_finished,
)
from latentcert.workers.machine import user_path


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


def require_outside_runs(path: Path) -> None:
    if any((folder / FROZEN).exists() and (folder / LEDGER).exists() for folder in path.resolve().parents):
        raise InputError(f"{path} lies inside a run folder, which must not change. Choose a place outside it.")


_SUBFOLDERS = (*BUNDLE_FOLDERS, *REPORT_FOLDERS)


@contextmanager
def writing(path: Path) -> Iterator[RunFolder]:
    """Lock the folder. If bad input stops a run that began here and has decided nothing, what it wrote is removed."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give --out a new or empty folder.")
    if (path / LOCK).exists() and (path / LOCK).stat().st_size:  # Locking would empty it.
        raise InputError(f"{path / LOCK} has the name of the run's lock. Move it, or choose another --out.")
    if path.exists() and not (path / FROZEN).is_file():
        _require_room_to_begin(path)
    require_outside_runs(path)
    absent = {name for name in (".", GIT_ATTRIBUTES, *_SUBFOLDERS) if not (path / name).exists()}
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    discarded = False
    try:
        new = not (path / FROZEN).is_file()
        folder = RunFolder(path)
        _clear_up_after_a_crash(folder)
        try:
            yield folder
        except InputError:
            if discarded := new and not any(entry["event"] == "decided" for entry in folder.ledger.entries):
                _discard(folder, absent)
            raise
    finally:
        lock.release()
        if discarded or is_finished(path):
            (path / LOCK).unlink(missing_ok=True)
        if discarded and "." in absent:
            remove_if_empty(path)


def _require_room_to_begin(path: Path) -> None:
    if taken := in_the_way(path, dict.fromkeys((FROZEN, STUDY, PREREGISTRATION, LEDGER, *FINISHING))):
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


def _clear_up_after_a_crash(folder: RunFolder) -> None:
    for name in (".", *_SUBFOLDERS):
        remove_drafts(folder.path / name)
    if (pending := folder.path / PENDING).exists():
        recorded = folder.recorded_files()
        for name, digest in read_json(pending).items():
            file = folder.path / name
            if name not in recorded and file.resolve().is_relative_to(folder.path.resolve()) and holds(file, digest):
                file.unlink()
        pending.unlink()


def _discard(folder: RunFolder, absent: set[str]) -> None:
    """`absent` names what the folder lacked before this run."""
    for place in folder.recorded_bundles():
        remove_bundle(folder.path / place)
    for name in absent.intersection(_SUBFOLDERS):
        remove_if_empty(folder.path / name)
    unchanged = [name for name, digest in folder.recorded_files().items() if holds(folder.path / name, digest)]
    for name in (LEDGER, *unchanged, FROZEN, *absent & {GIT_ATTRIBUTES}):
        (folder.path / name).unlink(missing_ok=True)
