"""The choice of a map's penalty and rank, on dev."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import squares
from latentcert.audit.closure.regression import Regression, features
from latentcert.audit.closure.scales import Scales
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.informative import displacements
from latentcert.audit.ridge import first_lowest
from latentcert.checks.arrays import Array, Floats

_CANCELLED = 1e-4

Choice = tuple[float, int | None]
"""A penalty and a rank."""


@dataclass(frozen=True)
class Grid:
    """The choices of penalty and rank, and the protocol's error on dev by which one is chosen."""

    penalties: list[float]
    ranks: list[int | None]
    relative: bool
    scales: Scales
    dev: Forest
    site: Array

    def errors(self, regression: Regression, trial: int, walks: Walks, step_size: float = 0.0) -> Floats:
        """Two tables by penalty and rank, empty where no row can be scored: the errors, and the most that they
        could be if each squared distance came from inner products, and so were good only to rounding.
        """
        divisors = self.scales.divisors(self.site, walks, step_size)
        if self.relative:
            moves = self.scales.moves(divisors)
            walks, divisors = walks[moves], divisors[moves]
        if not len(walks) or not (self.relative or self.scales.variance > 0):
            return np.empty((2, 0, 0))
        ridge, wanted = regression.ridge(trial), displacements(self.site, walks)
        totals = np.zeros((2, len(self.penalties), len(self.ranks)))
        outputs = [ridge.outputs(penalty, self.ranks) for penalty in self.penalties]
        for rows, block in features(self.dev, self.site, walks, regression.design).blocks(wanted.width):
            coordinates, target = ridge.span.coordinates(block), wanted.read(rows) - ridge.intercept
            size = squares(target)
            for p, penalty in enumerate(self.penalties):
                full = ridge.predict(coordinates, penalty)
                missed = _misses(full, target, *outputs[p])
                missed = np.array([missed, missed + 1e-14 * (squares(full) + size)])
                totals[:, p] += np.sum(np.sqrt(missed) / divisors[rows] if self.relative else missed, axis=2)
        return totals / len(walks) if self.relative else np.sqrt(totals / len(walks) / self.scales.variance)

    def choices(self, errors: Floats, slack: Floats | float) -> list[Choice]:
        """Every choice that the rule could make if each error were off by its slack."""
        if not errors.size:
            return [(min(self.penalties, key=lambda penalty: abs(np.log(penalty) - np.log(1e-3))), self.ranks[-1])]
        places = first_lowest(errors.ravel(), np.ravel(slack))
        return [(self.penalties[place // len(self.ranks)], self.ranks[place % len(self.ranks)]) for place in places]


def _misses(full: Floats, target: Floats, axes: Floats, kept: list[int | None]) -> Floats:
    """By rank and row, the squared distance from the target of `full` projected on that many of the axes.

    It is a sum of squares: of the miss along the kept axes, and of the target along the rest and outside them all.
    """
    miss, along, whole = full - target, target @ axes, squares(target)
    outside = whole - squares(along)
    # Where the axes hold nearly all of a target, that difference has lost its digits.
    lost = np.flatnonzero(outside < _CANCELLED * whole)
    outside[lost] = squares(target[lost] - along[lost] @ axes.T)
    miss_along = miss @ axes
    return np.array(
        [squares(miss) if k is None else squares(miss_along[:, :k]) + squares(along[:, k:]) + outside for k in kept]
    )
