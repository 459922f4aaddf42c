"""Keeping the cache under its bound. The entries used longest ago go first, and none goes while a study runs."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from latentcert.work.limits import cache_bound
from latentcert.work.storage import holds_bundle, remove_bundle

UNNAMED_RUNS = "runs"
"""The folder of runs that were given no `out`. They are results, and no part of what may be evicted."""
_LEASES, _GATE = "leases", "gate.lock"
_KEY = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True, order=True)
class Entry:
    used: float
    folder: Path
    size: int


def folder_size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # Another study may be replacing it.
            total += file.stat().st_size if file.is_file() else 0
    return total


def entries(cache: Path) -> list[Entry]:
    """The least recently used first. Only a task's result counts, whatever else a user has put there."""
    found = []
    for folder in cache.glob("*/*"):
        if folder.parent.name != UNNAMED_RUNS and _KEY.fullmatch(folder.name) and not folder.is_symlink():
            with suppress(OSError):
                found += [Entry(folder.stat().st_mtime, folder, folder_size(folder))] if holds_bundle(folder) else []
    return sorted(found)


@contextmanager
def leased(cache: Path) -> Iterator[None]:
    """Hold off eviction, in every process. The last study to end brings the cache under its bound."""
    bound = cache_bound()
    path = cache / _LEASES / f"{uuid.uuid4().hex}.lease"
    try:
        with ExitStack() as held:
            # A cache that cannot be written cannot be evicted from either.
            with suppress(OSError), _gate(cache):
                held.enter_context(filelock.FileLock(path))
            yield
    finally:
        with suppress(OSError):
            evict(cache, bound)


def evict(cache: Path, bound: float) -> bool:
    """Down to so many bytes. False, with nothing removed, while a study runs."""
    with _gate(cache):
        if any([_is_held(lease) for lease in (cache / _LEASES).glob("*.lease")]):  # noqa: C419 (each may be stale)
            return False
        found = entries(cache)
        excess = sum(entry.size for entry in found) - bound
        for entry in found:
            if excess > 0:
                remove_bundle(entry.folder)
                excess -= entry.size
    return True


def mark_used(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)


def _gate(cache: Path) -> filelock.BaseFileLock:
    (cache / _LEASES).mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(cache / _LEASES / _GATE)


def _is_held(lease: Path) -> bool:
    """A lease that nobody holds, as after a crash, is removed."""
    try:
        with filelock.FileLock(lease, blocking=False):
            pass
    except filelock.Timeout:
        return True
    lease.unlink(missing_ok=True)
    return False
