"""Ratios of sums within units, with Student's intervals."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from latentcert.audit.figures import Interval, Near
from latentcert.checks.arrays import Array, Floats

_TAILS = (0.025, 0.025)
ROUNDING = 1e-9
"""How far the order of the arithmetic may move a share, beyond its own last digits."""


@dataclass(frozen=True)
class Estimate:
    """A figure with the ends of its interval, or arrays of them. All are NaN where the figure is undefined."""

    value: Floats
    low: Floats
    high: Floats

    def __getitem__(self, place: int | tuple[int, int]) -> "Estimate":
        """The figure in one place of the arrays."""
        return Estimate(self.value[place], self.low[place], self.high[place])

    def share(self, open_above: Array | bool = False) -> "Estimate":
        """One minus the ratio, floored at 0 first. Where `open_above`, the share's upper end is 1."""
        value, high, low = (1 - np.maximum(each, 0) for each in (self.value, self.low, self.high))
        return Estimate(value, low, np.where(open_above, 1.0, high))

    @property
    def figure(self) -> Near:
        """A single value, with the slack of its rounding."""
        return Near(self.value, ROUNDING)

    @property
    def interval(self) -> Interval:
        """A single interval, with the slack of its rounding."""
        return Near(self.low, ROUNDING), Near(self.high, ROUNDING)


def ratio(
    above: Floats, below: Floats, units: Array, searched: int = 1, tails: Interval = _TAILS, models: int = 1
) -> Estimate:
    """Σ above ÷ Σ below over the rows, for each column.

    `searched` ratios were looked through for a large one, and the interval holds for that many `models` together.
    """
    names, index = np.unique(units, return_inverse=True)
    count = len(names)
    top, bottom = np.zeros((2, count, *above.shape[1:]))
    np.add.at(top, index, above)
    np.add.at(bottom, index, below)
    total = bottom.sum(axis=0)
    value = top.sum(axis=0) / total
    error = np.sqrt(np.sum((top - value * bottom) ** 2, axis=0) * count / max(count - 1, 1)) / total
    down, up = (stdtrit(count - 1, 1 - tail / models) for tail in (tails[0] / searched, tails[1]))
    return Estimate(value, value - down * error, value + up * error)
