"""The shared statistics: streams, units, the sign-flip test, intervals and effect sizes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from latentcert.audit.figures import Near
from latentcert.checks.arrays import Array, Floats, row_blocks

_EXACT_UNITS, _MANY_UNITS = 20, 2000


def stream_seed(seed: int, *names: object) -> int:
    text = "|".join(map(str, (seed, *names)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def stream(seed: int, *names: object) -> np.random.Generator:
    return np.random.default_rng(stream_seed(seed, *names))


def codes(names: pl.Series) -> Array:
    """Each name's place among the sorted distinct ones, from 0."""
    return names.rank("dense").to_numpy().astype(np.int64) - 1


def places(names: pl.Series, known: list[str]) -> Array:
    """Each name's place among the known ones, or -1."""
    numbers = {name: number for number, name in enumerate(known)}
    return names.replace_strict(numbers, default=-1, return_dtype=pl.Int64).to_numpy()


def means_within(values: Floats, units: Array) -> Floats:
    index = np.unique(units, return_inverse=True)[1]
    return np.bincount(index, values) / np.bincount(index)


def draws_for(units: int) -> int:
    return 9999 if units <= _MANY_UNITS else 999


@dataclass(frozen=True)
class Paired:
    """Each unit's mean advantage, and how far the order of the arithmetic could move it."""

    values: Floats
    noise: Floats

    @classmethod
    def of(cls, larger: Floats, smaller: Floats, units: Array) -> "Paired":
        noise = np.where(larger == smaller, 0.0, 2e-15 * (np.abs(larger) + np.abs(smaller)))
        return cls(means_within(larger - smaller, units), means_within(noise, units))

    @property
    def defined(self) -> bool:
        return len(self.values) > 0 and bool(np.isfinite(self.values).all())

    def mean(self) -> float | None:
        return Near(self.values.mean(), self.noise.max()) if self.defined else None

    def p(self, seed: int, min_units: int = 1) -> float | None:
        count = len(self.values)
        if count < min_units or not self.defined:
            return None
        sums = _subset_sums(self.values, seed)
        limit, doubt = 1e-12 * np.abs(self.values).sum(), self.noise.sum()
        added = int(count > _EXACT_UNITS)
        low, p, high = (
            (np.count_nonzero(sums <= limit + shift) + added) / (len(sums) + added) for shift in (-doubt, 0, doubt)
        )
        return Near(p, high - low)

    def dz(self) -> float | None:
        if len(self.values) < 2 or not self.defined:
            return None
        if not self.values.any():
            return Near(0.0, np.inf if self.noise.any() else 0.0)
        deviation = max(self.values.std(ddof=1), 1e-12 * np.abs(self.values).max())
        size = self.values.mean() / deviation
        return Near(size, 2 * (1 + abs(size)) * self.noise.max() / deviation)

    def interval(self, seed: int) -> dict[str, float]:
        return interval(self.values, seed, self.noise.max()) if self.defined else {}


def _subset_sums(values: Floats, seed: int) -> Floats:
    count = len(values)
    if count <= _EXACT_UNITS:
        sums = np.zeros(1)
        for value in values:
            sums = np.concatenate([sums, sums + value])
        return sums
    if count <= 400:
        return _few_subsets(seed, count) @ values
    random = stream(seed, "sign-flip")
    blocks = row_blocks(draws_for(count), count)
    return np.concatenate([(random.random((rows.stop - rows.start, count)) < 0.5) @ values for rows in blocks])


@lru_cache(maxsize=2)
def _few_subsets(seed: int, count: int) -> Floats:
    # A cell makes dozens of tests on the same subsets.
    return (stream(seed, "sign-flip").random((draws_for(count), count)) < 0.5).astype(np.float64)


def resamples(units: int, seed: int) -> Iterator[Array]:
    """Blocks of the bootstrap's draws, one line of units each."""
    random = stream(seed, "bootstrap")
    for rows in row_blocks(2000 if units <= _MANY_UNITS else 500, units):
        yield (units * random.random((rows.stop - rows.start, units))).astype(np.int64)


def interval(values: Floats, seed: int, slack: float = 0.0) -> dict[str, float]:
    """The bootstrap bounds of the mean, as `low` and `high`."""
    means = [values[drawn].mean(axis=1) for drawn in resamples(len(values), seed)]
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5])
    slack += 1e-14 * np.abs(values).max()
    return {"low": Near(low, slack), "high": Near(high, slack)}
