"""Taking a run folder for one writer, and leaving nothing behind when its input is refused."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from latentcert.runs.folder import FROZEN, LOCK, RunFolder, is_finished, require_outside_runs
from latentcert.schema.errors import InputError
from latentcert.work.storage import DRAFT_PREFIX


@contextmanager
def writing(path: Path) -> Iterator[RunFolder]:
    """Lock the folder. If bad input stops a run that began here and has opened nothing, nothing is left."""
    new = not (path / FROZEN).is_file()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give --out a new or empty folder.")
    if new and path.exists() and any(not _is_scratch(entry) for entry in path.iterdir()):
        raise InputError(f"{path} holds other files, and no run. Give --out a new or empty folder.")
    require_outside_runs(path)
    existed = path.exists()
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    discard = False
    try:
        new = not (path / FROZEN).is_file()
        for draft in list(path.rglob(f"{DRAFT_PREFIX}*")):
            _remove(draft)
        folder = RunFolder(path)
        try:
            yield folder
        except InputError:
            discard = new and not any(entry["event"] == "unsealed" for entry in folder.ledger.entries)
            raise
    finally:
        lock.release()
        if discard:
            for entry in list(path.iterdir()) if existed else [path]:
                _remove(entry)
        elif is_finished(path):
            (path / LOCK).unlink(missing_ok=True)


def _is_scratch(entry: Path) -> bool:
    return entry.name == LOCK or entry.name.startswith(DRAFT_PREFIX)


def _remove(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)
