"""The cache of task results on disk, and keeping it under its bound.

The entries used longest ago are evicted first, and none is while a study runs.
"""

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
_LEASES, _LOCK = "leases", "gate.lock"
_KEY = re.compile(r"[0-9a-f]{64}")
_DIGEST_FACT = "cached_digest"


@dataclass(frozen=True)
class Cache:
    """One task's results on disk, each in a folder named by its key."""

    folder: Path

    def has(self, key: str) -> bool:
        """Whether a result is stored under the key. It may still prove damaged."""
        return holds_bundle(self.folder / key)

    def get(self, key: str) -> Bundle | None:
        """The result stored under the key, or None. A damaged one is removed and counts as absent."""
        if not self.has(key):
            return None
        try:
            bundle = load_bundle(self.folder / key)
            if bundle.facts.pop(_DIGEST_FACT) == bundle_digest(bundle):
                with suppress(OSError):
                    os.utime(self.folder / key)  # Eviction goes by this time.
                return bundle
        except Exception:  # Each file format has its own error for a file cut short.
            pass
        self.remove(key)
        return None

    def remove(self, key: str) -> None:
        """Delete the result stored under the key, if there is one and it can be deleted."""
        with suppress(OSError):
            remove_bundle(self.folder / key)

    def put(self, key: str, bundle: Bundle) -> None:
        """Store a result under the key, with a digest by which `get` can tell damage."""
        checked = Bundle(bundle.arrays, bundle.tables, {**bundle.facts, _DIGEST_FACT: bundle_digest(bundle)})
        save_bundle(checked, self.folder / key)


@dataclass(frozen=True, order=True)
class Entry:
    """One cached result: when it was last used, its folder, and its size in bytes."""

    used: float
    folder: Path
    size: int


def folder_size(folder: Path) -> int:
    """The total size in bytes of the files under a folder."""
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # Another study may be replacing it.
            total += file.stat().st_size if file.is_file() else 0
    return total


def entries(cache: Path) -> list[Entry]:
    """Every task's cached results, the least recently used first. Anything else in the folder is left out."""
    found = []
    for folder in cache.glob("*/*"):
        if folder.parent.name != UNNAMED_RUNS and _KEY.fullmatch(folder.name) and not folder.is_symlink():
            with suppress(OSError):
                if holds_bundle(folder):
                    found.append(Entry(folder.stat().st_mtime, folder, folder_size(folder)))
    return sorted(found)


@contextmanager
def leased(cache: Path) -> Iterator[None]:
    """Hold off eviction, in every process, while the block runs. The last holder to leave evicts down to the bound."""
    bound = cache_bound()
    path = cache / _LEASES / f"{uuid.uuid4().hex}.lease"
    try:
        with ExitStack() as held:
            # A cache that cannot be written cannot be evicted from either.
            with suppress(OSError), _cache_lock(cache):
                held.enter_context(filelock.FileLock(path))
            yield
    finally:
        with suppress(OSError):
            evict(cache, bound)


def evict(cache: Path, bound: float) -> bool:
    """Remove the least recently used results until `bound` bytes remain. Return False, at once, if a study runs."""
    with _cache_lock(cache):
        held = [lease for lease in (cache / _LEASES).glob("*.lease") if _is_held(lease)]
        if held:
            return False
        found = entries(cache)
        excess = sum(entry.size for entry in found) - bound
        for entry in found:
            if excess > 0:
                remove_bundle(entry.folder)
                excess -= entry.size
    return True


def _cache_lock(cache: Path) -> filelock.BaseFileLock:
    """The lock that keeps one process from taking a lease while another evicts."""
    (cache / _LEASES).mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(cache / _LEASES / _LOCK)


def _is_held(lease: Path) -> bool:
    """Whether a running process holds the lease. One that nobody holds, as after a crash, is removed."""
    try:
        with filelock.FileLock(lease, blocking=False):
            pass
    except filelock.Timeout:
        return True
    lease.unlink(missing_ok=True)
    return False
