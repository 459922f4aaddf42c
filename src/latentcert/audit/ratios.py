"""Figures that are made of sums over rows, with their bootstrap intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentcert.audit.figures import Near, Sampled, finite
from latentcert.audit.inference import percentiles, resampled_sums
from latentcert.checks.arrays import Array, Floats

ROUNDING = 2e-14
"""Of a sum, as a share of the sum of its terms' sizes."""


@dataclass(frozen=True)
class Summed:
    terms: list[Floats]
    """Each has one value for each row."""
    units: Array
    formula: Callable[..., tuple[Floats, Floats]]
    """From the terms' sums to the figure, and to how far rounding could move it."""

    def value(self) -> float | None:
        return finite(Near(*self.formula(*(np.sum(term, dtype=np.float64) for term in self.terms))))

    def interval(self) -> tuple[Sampled, Sampled] | None:
        names, index = np.unique(self.units, return_inverse=True)
        if len(names) < 2:
            return None
        sums = np.column_stack([np.bincount(index, term) for term in self.terms])
        return percentiles(*self.formula(*resampled_sums(sums).T), len(names))


def ratio(above: Array, below: Array, units: Array) -> Summed:
    def formula(top: Floats, bottom: Floats) -> tuple[Floats, Floats]:
        return top / bottom, ROUNDING * (1 + np.abs(top / bottom))

    return Summed([above, below], units, formula)


def bounded_ratio(above: Floats, below: Floats, size: Floats, units: Array) -> Summed:
    """`size` is that of the values whose differences the two are."""

    def formula(top: Floats, bottom: Floats, total: Floats, rows: Floats) -> tuple[Floats, Floats]:
        divisor = np.maximum(bottom, 1e-12 * rows)
        found = top / divisor
        doubt = ROUNDING * total * (1 + np.abs(found) * (bottom + ROUNDING * total >= divisor)) / divisor
        return np.clip(found, -1e6, 1e6), np.where(np.abs(found) - doubt > 1e6, 0.0, doubt)

    return Summed([above, below, size, np.ones(len(units))], units, formula)
