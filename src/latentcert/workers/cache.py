"""Keeping the cache under its bound. The entries used longest ago go first, and none goes while a study runs."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from latentcert.checks.arrays import Bundle
from latentcert.stored.digests import bundle_digest
from latentcert.stored.files import holds_bundle, load_bundle, remove_bundle, save_bundle
from latentcert.workers.machine import cache_bound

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


_SEAL = "cached_digest"


@dataclass(frozen=True)
class Cache:
    folder: Path

    def has(self, key: str) -> bool:
        return holds_bundle(self.folder / key)

    def get(self, key: str) -> Bundle | None:
        """The stored result. A damaged one is removed and counts as absent."""
        if not self.has(key):
            return None
        try:
            bundle = load_bundle(self.folder / key)
            if bundle.facts.pop(_SEAL) == bundle_digest(bundle):
                mark_used(self.folder / key)
                return bundle
        except Exception:  # Each file format has its own error for a file cut short.
            pass
        self.remove(key)
        return None

    def remove(self, key: str) -> None:
        with suppress(OSError):
            remove_bundle(self.folder / key)

    def put(self, key: str, bundle: Bundle) -> None:
        sealed = Bundle(bundle.arrays, bundle.tables, {**bundle.facts, _SEAL: bundle_digest(bundle)})
        save_bundle(sealed, self.folder / key)
