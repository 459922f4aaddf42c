"""Results of tasks, kept by the digest of what went into them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from latentcert.schema.bundle import Bundle
from latentcert.work.digests import bundle_digest
from latentcert.work.storage import load_bundle, save_bundle

_SEAL = "cached_digest"


@dataclass(frozen=True)
class Cache:
    folder: Path

    def has(self, key: str) -> bool:
        return (self.folder / key).is_dir()

    def get(self, key: str) -> Bundle | None:
        """The stored result. A damaged one is removed and counts as absent."""
        if not self.has(key):
            return None
        try:
            bundle = load_bundle(self.folder / key)
            if bundle.facts.pop(_SEAL) == bundle_digest(bundle):
                return bundle
        except Exception:  # Each file format has its own error for a file cut short.
            pass
        shutil.rmtree(self.folder / key, ignore_errors=True)
        return None

    def put(self, key: str, bundle: Bundle) -> None:
        sealed = Bundle(bundle.arrays, bundle.tables, {**bundle.facts, _SEAL: bundle_digest(bundle)})
        save_bundle(sealed, self.folder / key)
