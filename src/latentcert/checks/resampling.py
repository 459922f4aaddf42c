"""Statistics over independent units: seeded draws, p-values, intervals and measures of effect."""

import hashlib
import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import scipy  # It loads `stats`, which takes half a second, on first use.
from numpy.typing import ArrayLike

from latentcert.checks.arrays import Array, Floats

TAIL = 0.025
"""The chance beyond each end of a 95% interval."""

_MANY_UNITS = 2_000
"""Past this many units, tests and intervals make fewer draws."""
_EXACT_UNITS = 13
"""Up to this many units, there are fewer choices of signs than a test would draw."""
_BATCH_VALUES = 2**18
"""How many numbers are drawn at once."""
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
    """The one-sided p that the units' mean difference is above zero, by flipping signs. NaN if any is not finite.

    It is the share of the choices of signs whose mean is at least the observed one: of them all up to 13 units, and
    (hits + 1) / (draws + 1) past that, or where `draws` is given.
    """
    if not _all_finite(differences):
        return math.nan
    if not differences.any():
        return 1.0
    count, tie = len(differences), _TIE * np.abs(differences).sum()
    rng, exact = stream(seed, "sign-flip"), draws is None and count <= _EXACT_UNITS

    def flips(size: tuple[int, int]) -> Array:
        """Rows of bits that mark the signs to flip: every choice but the observed one, or random choices."""
        if exact:
            return np.arange(1, 2**count)[:, None] >> np.arange(count) & 1
        return np.unpackbits(rng.integers(256, size=(size[0], -(-count // 8)), dtype=np.uint8), axis=1, count=count)

    def fall(flipped: Array, axis: int) -> Floats:
        """Half of how far the sum falls when these signs are flipped, or zero if that is only rounding."""
        sums = flipped.astype(np.float64) @ differences
        return np.where(np.abs(sums) <= tie, 0.0, sums)

    # `permutation_test` gives the same p, but shuffles each unit's pair of signs singly, at many times the cost.
    test = scipy.stats.monte_carlo_test(
        np.zeros(count),
        flips,
        fall,
        vectorized=True,
        n_resamples=2**count - 1 if exact else draws or _draws(count),
        batch=None if exact else _batch(count),
        alternative="less",
    )
    return float(test.pvalue)


def rank_test_p(higher: Floats, lower: Floats) -> float:
    """The one-sided Mann–Whitney p that `higher` tends to exceed `lower`. It is exact up to 2,500 pairs."""
    if not _all_finite(higher, lower):
        return math.nan
    method = "exact" if len(higher) * len(lower) <= _EXACT_RANK_PAIRS else "asymptotic"
    p = float(scipy.stats.mannwhitneyu(higher, lower, alternative="greater", method=method).pvalue)
    return p if math.isfinite(p) else 1.0


def benjamini_hochberg(p_values: Sequence[float]) -> list[float]:
    """The p-values adjusted for the false discovery rate. A NaN stays NaN, and is no part of the family."""
    adjusted = np.array(p_values, np.float64)
    made = np.isfinite(adjusted)
    adjusted[made] = scipy.stats.false_discovery_control(adjusted[made])
    return [float(q) for q in adjusted]


def _draws(units: int) -> int:
    """How many random draws a permutation test makes on this many units."""
    return 9_999 if units <= _MANY_UNITS else 999


def _batch(units: int) -> int:
    """How many draws of this many units to make at once, so that memory stays flat."""
    return max(1, _BATCH_VALUES // units)


def _all_finite(*arrays: Floats) -> bool:
    """Whether none of the arrays holds a NaN or an infinity."""
    return all(np.isfinite(values).all() for values in arrays)


def bootstrap_interval(values: Floats, seed: int) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean of the values, of which each unit has one."""
    if not _all_finite(values):
        return math.nan, math.nan
    # About the first value, so that equal values give exactly that value.
    shifted = values - values[0]
    low, high = _bootstrap(lambda total: total / len(values), [shifted], seed) or (0.0, 0.0)
    return float(values[0] + low), float(values[0] + high)


def figure_interval(
    figure: Callable[..., Floats], terms: Sequence[Array], units: Array, seed: int
) -> tuple[float, float] | None:
    """The 95% percentile bootstrap interval of `figure(*sums)`, where each term is summed over resampled units.

    Each term, like `units`, has one entry a row. Resamples that give no finite figure are left out. The result is None
    with under two units, or where no resample is left.
    """
    _, index = np.unique(units, return_inverse=True)
    return _bootstrap(figure, [np.bincount(index, term) for term in terms], seed)


def _bootstrap(figure: Callable[..., Floats], terms: Sequence[Array], seed: int) -> tuple[float, float] | None:
    """The 95% percentile interval of the finite values of `figure(*sums)`, for terms that have one entry a unit."""
    count = len(terms[0])
    if count < 2:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning), np.errstate(all="ignore"):
        figures = scipy.stats.bootstrap(
            (np.arange(count),),
            lambda drawn, axis: figure(*(term.take(drawn).sum(axis=axis) for term in terms)),
            vectorized=True,
            n_resamples=2_000 if count <= _MANY_UNITS else 500,
            batch=_batch(count),
            method="percentile",
            rng=stream(seed, "bootstrap"),
        ).bootstrap_distribution
    # SciPy's own interval is NaN as soon as one resample gives no figure.
    figures = figures[np.isfinite(figures)]
    if not len(figures):
        return None
    low, high = np.percentile(figures, [2.5, 97.5])
    return float(low), float(high)


def widened(interval: tuple[float, float] | None, tail: float) -> tuple[float, float] | None:
    """A 95% interval, stretched about its middle to leave a smaller `tail`, which resamples are too few to show."""
    if interval is None or tail == TAIL:
        return interval
    low, high = interval
    reach = float((high - low) / 2 * scipy.special.ndtri(tail) / scipy.special.ndtri(TAIL))
    return (low + high) / 2 - reach, (low + high) / 2 + reach


def binomial_interval(passes: int, trials: int) -> tuple[float, float]:
    """The Clopper–Pearson 95% interval of the rate `passes / trials`."""
    low = scipy.special.betaincinv(passes, trials - passes + 1, 0.025) if passes else 0.0
    high = scipy.special.betaincinv(passes + 1, trials - passes, 0.975) if passes < trials else 1.0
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
    return pearson(*map(scipy.stats.rankdata, (x, y, *given)))


def ratio_interval(above: Floats, below: Floats, tries: int = 1, tail: float = TAIL) -> tuple[Floats, Floats, Floats]:
    """The ratio of two sums over units (the first axis), and the ends of its t interval, with `tail` beyond each.

    The lower end allows for `tries`, the number of such ratios in which a large one was looked for.
    """
    count, total = len(above), np.maximum(below.sum(axis=0), 1e-300)
    ratio = above.sum(axis=0) / total
    if count < 2:
        return ratio, np.full_like(ratio, -np.inf), np.full_like(ratio, np.inf)
    error = np.sqrt(np.square(above - ratio * below).sum(axis=0) * count / (count - 1)) / total
    return (
        ratio,
        ratio + scipy.special.stdtrit(count - 1, tail / tries) * error,
        ratio - scipy.special.stdtrit(count - 1, tail) * error,
    )
