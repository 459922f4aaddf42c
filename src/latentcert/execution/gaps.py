"""Lost rows. What is fitted sees them filled in from an entity's other values; what is scored leaves them out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.spectrum import Chart

_MOST_FACTORS, _ROUNDS = 8, 8
_LEAST_NOISE = 1e-6


def mean_present(values: Floats, axis: int = -1) -> Floats:
    """The mean of the values that are not NaN along an axis, or NaN where there are none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis=axis) / np.sum(~np.isnan(values), axis=axis))


@dataclass(frozen=True)
class Filler:
    """A model of rows as a few normal factors and noise. It fills each NaN with its mean, given the rest of its row."""

    mean: Floats
    loadings: Floats
    """(width, factors)"""
    noise: Floats
    """The SD of each column that the factors leave."""

    @classmethod
    def of(cls, rows: Floats) -> Self:
        """Fit it to rows (n, width) that may have gaps themselves, by filling and refitting in turn."""
        mean = mean_present(rows, 0)
        spread = np.sqrt(mean_present(np.square(rows - mean), 0))
        spread[spread == 0] = 1
        standard = (rows - mean) / spread
        filled, (count, width) = np.nan_to_num(standard), rows.shape
        for _ in range(_ROUNDS if np.isnan(rows).any() else 1):
            chart = Chart.of(filled, min(_MOST_FACTORS, count // 4, width // 2))
            noise = np.square(filled - chart.decode(chart(filled))).mean() * width / (width - chart.axes.shape[1])
            made = cls(
                chart.mean, chart.axes * chart(filled).std(axis=0), np.full(width, (noise + _LEAST_NOISE) ** 0.5)
            )
            filled = made(standard)
        return cls(mean + spread * made.mean, spread[:, None] * made.loadings, spread * made.noise)

    def __call__(self, rows: Floats) -> Floats:
        """A copy of the rows (n, width) with every NaN filled."""
        filled = np.array(rows)
        for row in np.flatnonzero(np.isnan(rows).any(axis=1)):
            held = ~np.isnan(rows[row])
            design = self.loadings[held] / self.noise[held, None]
            pull = design.T @ ((rows[row] - self.mean) / self.noise)[held]
            factors = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), pull)
            filled[row, ~held] = self.mean[~held] + self.loadings[~held] @ factors
        return filled


def with_words_filled(train: Bundle, words: Sequence[str]) -> Bundle:
    """The training part, with its lost observations of these words filled in."""
    names = [f"observed/{word}" for word in words]
    if not any(np.isnan(train.arrays[name]).any() for name in names):
        return train
    observed = np.concatenate([train.arrays[name] for name in names], axis=1)
    rows = observed.reshape(len(observed), -1)
    edges = np.cumsum([train.arrays[name].shape[1] for name in names])[:-1]
    filled = np.split(Filler.of(rows)(rows).reshape(observed.shape), edges, axis=1)
    return replace(train, arrays=train.arrays | dict(zip(names, filled, strict=True)))
