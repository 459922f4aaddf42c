"""The shared statistics: units, the sign-flip test, bootstrap intervals and effect sizes."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import polars as pl
from scipy.special import ndtri
from scipy.stats import betabinom, false_discovery_control

from latentcert.audit.figures import Near, Sampled, finite, slack_of
from latentcert.checks.arrays import Array, Floats, row_blocks

_EXACT_UNITS, _MANY_UNITS = 13, 2000
_FALSE_ALARM = 1e-11
"""The chance that an honest figure lies beyond one end of its range. Over 10,000 intervals that adds up to 4e-7."""
ROUNDING = 2e-14
"""How far rounding can move a sum, as a share of the sum of its terms' sizes."""
Resampled = tuple[Sampled, Sampled]
"""The ends of a bootstrap interval."""


def stream_seed(seed: int, *names: object) -> int:
    """The integer that seeds the specification's named random stream."""
    text = "|".join(map(str, (seed, *names)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def stream(seed: int, *names: object) -> np.random.Generator:
    """The specification's random generator for a seed and some names."""
    return np.random.default_rng(stream_seed(seed, *names))


def codes(names: pl.Series) -> Array:
    """Each name's place among the sorted distinct ones, from 0."""
    return names.rank("dense").to_numpy().astype(np.int64) - 1


def places(names: pl.Series, known: list[str]) -> Array:
    """Each name's place among the known ones; -1 for an unknown name."""
    numbers = {name: number for number, name in enumerate(known)}
    return names.replace_strict(numbers, default=-1, return_dtype=pl.Int64).to_numpy()


def means_within(values: Floats, units: Array) -> Floats:
    """The mean of the values in each unit, in the sorted order of the units."""
    index = np.unique(units, return_inverse=True)[1]
    return np.bincount(index, values) / np.bincount(index)


def own_draws(units: int) -> int:
    """How many random draws the auditor makes. Under 4,000, it could not bound an interval's ends from outside."""
    return 10_000 if units <= _MANY_UNITS else 4000


@lru_cache(maxsize=4096)
def _fewest(draws: int, before: int, after: int) -> int:
    """The fewest of `draws` fresh values that fall under an earlier one, but for the chance of a false alarm.

    The earlier value is the `before`-th from the bottom of its own sample, and the `after`-th from the top. Whatever
    the distribution, the count is then beta-binomial.
    """
    if before < 1:
        return 0
    return int(np.searchsorted(np.cumsum(betabinom.pmf(np.arange(draws + 1), draws, before, after)), _FALSE_ALARM))


def sampled_p(fewest: int, hits: int, most: int, units: int) -> Sampled:
    """A p-value from the hits among the auditor's draws, of which rounding could leave `fewest` or make `most`.

    Its range holds every (hits + 1) / (draws + 1) of the run that Fisher's exact test cannot tell from ours.
    """
    own, theirs = own_draws(units), 9999 if units <= _MANY_UNITS else 999
    least = _fewest(theirs, fewest, own - fewest + 1)
    greatest = theirs - _fewest(theirs, own - most, most + 1)
    return Sampled((hits + 1) / (own + 1), (least + 1) / (theirs + 1), (greatest + 1) / (theirs + 1))


def adjusted(family: list[float]) -> list[Sampled]:
    """The Benjamini-Hochberg q of each p-value. No q falls as a p rises, so the p-values' ranges give its range."""
    ranges = [(p, p.least, p.most) if isinstance(p, Sampled) else (p, p - slack_of(p), p + slack_of(p)) for p in family]
    return [Sampled(*each) for each in false_discovery_control(np.clip(ranges, 0.0, 1.0), axis=0).reshape(-1, 3)]


def percentiles(figures: Floats, doubts: Floats | float, units: int) -> Resampled | None:
    """The 95% interval from a figure's resamples, each good to its doubt. None if no resample is finite.

    Each end's range is taken by rank, so it holds for lumpy distributions too.
    """
    known = np.isfinite(figures)
    if not known.any():
        return None
    own, theirs = int(known.sum()), 2000 if units <= _MANY_UNITS else 500
    if not known.all():
        # The run left some resamples out too, and this many stayed at the least.
        theirs = max(_fewest(theirs, own, len(figures) - own + 1), 2)
    lowest = np.concatenate([[-np.inf], np.sort((figures - doubts)[known])])
    highest = np.concatenate([np.sort((figures + doubts)[known]), [np.inf]])

    def end(share: float) -> Sampled:
        """The percentile at that share, which the run interpolates between its draw of this rank and the next."""
        rank = int(share * (theirs - 1)) + 1
        least = lowest[_fewest(own, rank, theirs - rank + 1)]
        most = highest[own - _fewest(own, theirs - rank, rank + 1)]
        return Sampled(np.quantile(figures[known], share), least, most)

    return end(0.025), end(0.975)


def widened(interval: Resampled | None, models: int) -> Resampled | None:
    """A bootstrap interval, stretched about its midpoint so that it holds for that many models together."""
    if interval is None or models == 1:
        return interval
    out = (ndtri(0.025 / models) / ndtri(0.025) - 1) / 2

    def end(own: Sampled, other: Sampled) -> Sampled:
        """One end, moved away from the other. Its range takes in both of theirs."""
        pairs = (own, other), (own.least, other.most), (own.most, other.least)
        return Sampled(*((1 + out) * near - out * far for near, far in pairs))

    return end(*interval), end(*reversed(interval))


@dataclass(frozen=True)
class Paired:
    """A paired comparison: each unit's mean advantage, and how far the order of the arithmetic could move it."""

    values: Floats
    noise: Floats

    @classmethod
    def of(cls, larger: Floats, smaller: Floats, units: Array) -> "Paired":
        """Compares two columns, by the mean in each unit of the first less the second."""
        noise = np.where(larger == smaller, 0.0, 2e-15 * (np.abs(larger) + np.abs(smaller)))
        return cls(means_within(larger - smaller, units), means_within(noise, units))

    @property
    def defined(self) -> bool:
        """Whether there are units, and every advantage is finite."""
        return len(self.values) > 0 and bool(np.isfinite(self.values).all())

    def mean(self) -> float | None:
        """The mean of the units' advantages; None if it is undefined."""
        return Near(self.values.mean(), self.noise.max()) if self.defined else None

    def p(self, min_units: int = 1) -> float | None:
        """The one-sided sign-flip test's p-value; None with too few units."""
        return self._p if len(self.values) >= min_units and self.defined else None

    @cached_property
    def _p(self) -> float:
        """The share of choices of signs whose mean is at least the observed: those whose flipped units sum to ≤ 0."""
        count, size = len(self.values), np.abs(self.values).sum()
        sums = _subset_sums(self.values)
        tie, doubt = 1e-12 * size, self.noise.sum()
        # Ties are commonly judged relative to the observed mean, which misses them where that all but cancels.
        strict = -tie if abs(self.values.sum()) < 0.05 * size else tie
        fewest, hits, most = (int(np.sum(sums <= limit)) for limit in (strict - doubt, tie, tie + doubt))
        if count <= _EXACT_UNITS:
            return Near(hits / len(sums), (most - fewest) / len(sums))
        found = sampled_p(fewest, hits, most, count)
        # A test that goes through every choice of signs can give less than any number of draws.
        return Sampled(found, 2.0**-count, found.most) if count <= 20 and found.least <= 1e-4 else found

    def dz(self) -> float | None:
        """The effect size: the mean advantage over its sample SD. None with under two units."""
        if len(self.values) < 2 or not self.defined:
            return None
        if not self.values.any():
            return Near(0.0, np.inf if self.noise.any() else 0.0)
        deviation = max(self.values.std(ddof=1), 1e-12 * np.abs(self.values).max())
        size = self.values.mean() / deviation
        return Near(size, 2 * (1 + abs(size)) * self.noise.max() / deviation)

    def interval(self) -> Resampled | None:
        """The bootstrap interval of the mean advantage."""
        return mean_interval(self.values, self.noise.max()) if self.defined else None


def _subset_sums(values: Floats) -> Floats:
    """The sum of every subset of a few values, or of random subsets of many."""
    if len(values) > _EXACT_UNITS:
        return _weighted_sums(_random_subsets, values)
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums, sums + value])
    return sums


def _random_subsets(random: np.random.Generator, draws: int, units: int) -> Array:
    """Whether each unit is in each random subset: (draws, units)."""
    return random.integers(2, size=(draws, units), dtype=np.uint8)


def _random_resamples(random: np.random.Generator, draws: int, units: int) -> Array:
    """How often each unit is in each bootstrap resample: (draws, units)."""
    drawn = random.integers(units, size=(draws, units)) + units * np.arange(draws)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(draws, units).astype(np.uint8)


def _weights(draw: Callable[..., Array], units: int) -> Iterable[Array]:
    """All the auditor's random weights on units, in blocks. They are seeded, so that an audit can be repeated."""
    random = stream(0, "audit")
    return (draw(random, rows.stop - rows.start, units) for rows in row_blocks(own_draws(units), 8 * units))


@lru_cache(maxsize=4)
def _kept_weights(draw: Callable[..., Array], units: int) -> Iterable[Array]:
    """The random weights on a few units, cached because a cell makes dozens of tests on the same ones."""
    return list(_weights(draw, units))


def _weighted_sums(draw: Callable[..., Array], values: Floats) -> Floats:
    """The sum of the units' values under each random draw of weights."""
    blocks = (_kept_weights if len(values) <= _MANY_UNITS else _weights)(draw, len(values))
    return np.concatenate([block.astype(np.float64) @ values for block in blocks])


def resampled_sums(values: Floats) -> Floats:
    """The sums over each bootstrap resample, from (units, terms) to (draws, terms); NaN where a term is not finite."""
    known = np.isfinite(values)
    sums = _weighted_sums(_random_resamples, np.where(known, values, 0.0))
    return sums if known.all() else np.where(_weighted_sums(_random_resamples, 1.0 * ~known), np.nan, sums)


def mean_interval(values: Floats, slack: float = 0.0) -> Resampled | None:
    """The bootstrap interval of the mean of the units' values, each of which is good to `slack`."""
    return percentiles(resampled_sums(values) / len(values), slack + 1e-14 * np.abs(values).max(), len(values))


@dataclass(frozen=True)
class Summed:
    """A figure that is a function of sums over rows, so that resampling units gives its interval."""

    terms: list[Floats]
    """The columns that are summed, each with one value for each row."""
    units: Array
    formula: Callable[..., tuple[Floats, Floats]]
    """From the terms' sums to the figure, and to how far rounding could move it."""

    def value(self) -> float | None:
        """The figure on all rows; None if it is not finite."""
        return finite(Near(*self.formula(*(np.sum(term, dtype=np.float64) for term in self.terms))))

    def interval(self) -> Resampled | None:
        """The figure's 95% bootstrap interval over units; None with under two units."""
        names, index = np.unique(self.units, return_inverse=True)
        if len(names) < 2:
            return None
        sums = np.column_stack([np.bincount(index, term) for term in self.terms]).astype(np.float64)
        return percentiles(*self.formula(*resampled_sums(sums).T), len(names))


def ratio(above: Array, below: Array, units: Array) -> Summed:
    """The figure Σ above / Σ below."""

    def formula(top: Floats, bottom: Floats) -> tuple[Floats, Floats]:
        """The ratio of two sums, and how far rounding could move it."""
        return top / bottom, ROUNDING * (1 + np.abs(top / bottom))

    return Summed([above, below], units, formula)


def bounded_ratio(above: Floats, below: Floats, size: Floats, units: Array) -> Summed:
    """The figure Σ above / Σ below, with its divisor kept positive and its value within ±1e6.

    `size` is that of the values whose differences the two are.
    """

    def formula(top: Floats, bottom: Floats, total: Floats, rows: Floats) -> tuple[Floats, Floats]:
        """The bounded ratio of two sums, and how far rounding could move it."""
        divisor = np.maximum(bottom, 1e-12 * rows)
        found = top / divisor
        doubt = ROUNDING * total * (1 + np.abs(found) * (bottom + ROUNDING * total >= divisor)) / divisor
        return np.clip(found, -1e6, 1e6), np.where(np.abs(found) - doubt > 1e6, 0.0, doubt)

    return Summed([above, below, size, np.ones(len(units))], units, formula)
