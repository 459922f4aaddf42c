"""Statistics over independent units: seeded draws, p-values, intervals and measures of effect."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from latentcert.checks.arrays import Array, Floats, row_blocks

_MANY_UNITS = 2_000
"""Past this many units, tests and intervals make fewer draws."""
_EXACT_UNITS = 20
_FEW_FLIPS = 2**20
_EXACT_RANK_PAIRS = 2_500
_TIE = 1e-12
"""Sums that differ by this share of their terms' total size are equal but for rounding."""
_CONSTANT = 1e-10


def stable_hash(seed: int, *names: object) -> int:
    """A hash that is the same on every machine: the first eight bytes of the SHA-256 of `seed|name|name...`."""
    text = "|".join(str(part) for part in (seed, *names))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def stream(seed: int, *names: object) -> np.random.Generator:
    """A fresh random generator for the use that `names` describe, independent of the seed's other uses."""
    return np.random.default_rng(stable_hash(seed, *names))


def evenly_spaced(count: int, most: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    """Up to `most` indices spread over `range(count)`."""
    kept = min(count, most)
    return np.arange(kept, dtype=np.int64) * count // max(kept, 1)


def unit_means(values: Floats, units: Array) -> Floats:
    """The mean of the values within each unit, in the sorted order of the units: (n,) → (units,)."""
    _, index = np.unique(units, return_inverse=True)
    return np.bincount(index, values) / np.bincount(index)


def sign_flip_p(differences: Floats, seed: int, draws: int | None = None) -> float:
    """One-sided p that the mean difference is above zero: exact up to 20 units, else (hits + 1) / (draws + 1).

    A flip is a hit when the flipped differences sum to at most zero, which is when the mean does not fall.
    """
    if not _all_finite(differences):
        return math.nan
    count = len(differences)
    tie = _TIE * np.abs(differences).sum()
    if draws is None and count <= _EXACT_UNITS:
        # Every subset joins one of the first half with one of the second, so those are counted and never listed.
        first, second = (np.sort(_subset_sums(half)) for half in np.array_split(differences, 2))
        return float(np.searchsorted(second, tie - first, side="right").sum() / 2**count)
    draws = draws or _draws(count)
    flips = _few_flips(seed, draws, count) if draws * count <= _FEW_FLIPS else _flips(seed, draws, count)
    return (sum(int(np.count_nonzero(flipped @ differences <= tie)) for flipped in flips) + 1) / (draws + 1)


def _subset_sums(values: Floats) -> Floats:
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums, sums + value])
    return sums


def _flips(seed: int, draws: int, count: int) -> Iterator[Floats]:
    rng = stream(seed, "sign-flip")
    for block in row_blocks(draws, count):
        yield (rng.random((block.stop - block.start, count)) < 0.5).astype(np.float64)


@lru_cache(1)
def _few_flips(seed: int, draws: int, count: int) -> list[Floats]:
    """An action's controls are tested in turn, on the same units, and drawing is most of a test's time."""
    return list(_flips(seed, draws, count))


def matching_p(left: Floats, right: Floats, strata: Array, seed: int) -> float:
    """One-sided p that row i of `left` is nearer its own row of `right` than under shuffles within strata.

    left, right (n, d); strata (n,) whole numbers. Squared distances differ among shuffles by inner products alone.
    """
    if not _all_finite(left, right):
        return math.nan
    order = np.argsort(strata, kind="stable")
    left, right, strata = left[order], right[order], strata[order]
    needed = np.sum(left * right) - _TIE * np.abs(left * right).sum()
    rng, draws, hits = stream(seed, "matching"), _draws(len(left)), 0
    for block in row_blocks(draws, right.size):
        shuffles = np.argsort(strata + rng.random((block.stop - block.start, len(left))), axis=1)
        hits += int(np.count_nonzero(np.einsum("nd,knd->k", left, right[shuffles]) >= needed))
    return (hits + 1) / (draws + 1)


def rank_test_p(higher: Floats, lower: Floats) -> float:
    """The one-sided Mann–Whitney p that `higher` tends to exceed `lower`. It is exact up to 2,500 pairs."""
    from scipy import stats  # It takes half a second to import.

    if not _all_finite(higher, lower):
        return math.nan
    method = "exact" if len(higher) * len(lower) <= _EXACT_RANK_PAIRS else "asymptotic"
    p = float(stats.mannwhitneyu(higher, lower, alternative="greater", method=method).pvalue)
    return p if math.isfinite(p) else 1.0


def benjamini_hochberg(p_values: Sequence[float | None]) -> list[float | None]:
    """The p-values adjusted for the false discovery rate. A None stays None, and still counts as a test."""
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    lowest = 1.0
    for rank in range(len(known), 0, -1):
        p, index = known[rank - 1]
        adjusted[index] = lowest = min(lowest, p * len(p_values) / rank)
    return adjusted


def _draws(units: int) -> int:
    """How many random draws a permutation test makes on this many units."""
    return 9_999 if units <= _MANY_UNITS else 999


def _all_finite(*arrays: Floats) -> bool:
    """Whether none of the arrays holds a NaN or an infinity."""
    return all(np.isfinite(values).all() for values in arrays)


def bootstrap_interval(values: Floats, seed: int) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean of the values, of which each unit has one."""
    # About the first value, so that equal values give exactly that value.
    shifted = values - values[0]
    means = [shifted[drawn].mean(axis=1) for drawn in _resamples(len(values), 1, seed)]
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5]) + values[0]
    return float(low), float(high)


def figure_interval(
    figure: Callable[..., Floats], terms: Sequence[Array], units: Array, seed: int
) -> tuple[float, float] | None:
    """The 95% percentile bootstrap interval of `figure(*sums)`, where each term is summed over resampled units.

    Each term, like `units`, has one entry a row. Resamples that give no finite figure are left out. The result is None
    with under two units, or where no resample is left.
    """
    _, index = np.unique(units, return_inverse=True)
    if not index.any():
        return None
    sums = [np.bincount(index, term) for term in terms]
    with np.errstate(all="ignore"):
        blocks = _resamples(len(sums[0]), len(terms), seed)
        figures = np.concatenate([figure(*(each[drawn].sum(axis=1) for each in sums)) for drawn in blocks])
    if not len(figures := figures[np.isfinite(figures)]):
        return None
    low, high = np.percentile(figures, [2.5, 97.5])
    return float(low), float(high)


def _resamples(count: int, width: int, seed: int) -> Iterator[Array]:
    """Blocks of (draws, count) indices."""
    rng = stream(seed, "bootstrap")
    for block in row_blocks(2_000 if count <= _MANY_UNITS else 500, count * width):
        yield (rng.random((block.stop - block.start, count)) * count).astype(np.int64)


def binomial_interval(passes: int, trials: int) -> tuple[float, float]:
    """The Clopper–Pearson 95% interval of the rate `passes / trials`."""
    low = special.betaincinv(passes, trials - passes + 1, 0.025) if passes else 0.0
    high = special.betaincinv(passes + 1, trials - passes, 0.975) if passes < trials else 1.0
    return float(low), float(high)


def effect_size(differences: Floats) -> float | None:
    """Cohen's d_z: the mean paired difference over its sample SD. None with under two units."""
    if len(differences) < 2:
        return None
    spread = max(float(differences.std(ddof=1)), _TIE * float(np.abs(differences).max()))
    return float(differences.mean()) / spread if spread else 0.0


def auroc(higher: Floats, lower: Floats) -> float:
    """The chance that a value of `higher` exceeds one of `lower`; a tie counts half."""
    if not _all_finite(higher, lower):
        return math.nan
    ordered = np.sort(lower)
    wins = np.searchsorted(ordered, higher, "left") + np.searchsorted(ordered, higher, "right")
    return float(wins.sum() / (2 * len(higher) * len(lower)))


def pearson(x: ArrayLike, y: ArrayLike, *given: ArrayLike) -> float | None:
    """The Pearson correlation of x and y, after a linear fit on any `given` is removed. None if either is constant."""
    pair = np.column_stack([x, y]).astype(np.float64)
    design = np.column_stack([np.ones(len(pair)), *given])
    left = pair - design @ np.linalg.lstsq(design, pair, rcond=None)[0]
    sizes = np.linalg.norm(left, axis=0)
    if (sizes <= _CONSTANT * np.linalg.norm(pair, axis=0)).any():
        return None
    return float(left[:, 0] @ left[:, 1] / sizes.prod())


def spearman(x: ArrayLike, y: ArrayLike, *given: ArrayLike) -> float | None:
    """The rank correlation of x and y, controlling for the ranks of any `given`. None if either is constant."""
    return pearson(_ranks(x), _ranks(y), *map(_ranks, given))


def _ranks(values: ArrayLike) -> Floats:
    _, index, counts = np.unique(np.asarray(values, np.float64), return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[index]
