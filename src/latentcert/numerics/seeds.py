"""Independent random streams, named so that adding one never moves another."""

import hashlib

import numpy as np


def stable_hash(seed: int, *names: object) -> int:
    """The first eight bytes, big-endian, of the SHA-256 of `seed|name|name...`."""
    text = "|".join(str(part) for part in (seed, *names))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def stream(seed: int, *names: object) -> np.random.Generator:
    return np.random.default_rng(stable_hash(seed, *names))


def evenly_spaced(count: int, most: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    """Up to `most` indices spread over `range(count)`."""
    kept = min(count, most)
    return np.arange(kept, dtype=np.int64) * count // max(kept, 1)
