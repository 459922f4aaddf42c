"""Taking a run folder for one writer, and leaving nothing of ours behind when its input is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from latentcert.runs.folder import (
    BUNDLE_FOLDERS,
    FINISHING,
    FROZEN,
    GIT_ATTRIBUTES,
    LEDGER,
    LOCK,
    NO_CONVERSION,
    PENDING,
    PREREGISTRATION,
    REPORT_FOLDERS,
    STUDY,
    RunFolder,
    holds,
    in_the_way,
    is_finished,
    require_outside_runs,
)
from latentcert.schema.errors import InputError, listed
from latentcert.work.folders import user_path
from latentcert.work.storage import read_json, remove_bundle, remove_drafts, remove_if_empty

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
