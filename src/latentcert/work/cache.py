"""Results of tasks, kept by the digest of what went into them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from latentcert.schema.bundle import Bundle
from latentcert.work.digests import bundle_digest
from latentcert.work.eviction import mark_used
from latentcert.work.storage import holds_bundle, load_bundle, remove_bundle, save_bundle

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
