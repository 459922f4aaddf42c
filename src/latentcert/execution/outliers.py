"""Telling a logger's glitches and marks, such as 9999, from what an entity really did."""

from collections.abc import Sequence

import numpy as np

from latentcert.checks.arrays import Array, Floats

_GROSS, _ABSURD = 8.0, 100.0
"""Distances from the median, in robust SDs."""
_NORMAL_MEDIAN = 0.6745
"""The median of |x|, for a standard normal x."""
_ALONE = 4.0
"""A spike is this many times as far out as the steps on both sides of it, and as most of its entity's values."""
_MARK = 0.1
"""A mark is over this share of the far values. Coarse readings repeat too, but each of them seldom."""
_RARE = 0.01
"""Spikes in more than this share of an observable's values are what it measures, such as impacts."""


def gross_outliers(observed: Sequence[Floats]) -> list[Array]:
    """Which values are no readings, given each word's observations (entities, steps, observables).

    Being far from the other entities is not enough, since an unusual response is just what a test must count. The
    value must also be a rare spike of one step, or a mark, which comes again to the last digit.
    """
    values = np.concatenate(observed, axis=1)
    edges = np.cumsum([each.shape[1] for each in observed])[:-1]
    distance = robust_distances(values)
    padded = [np.pad(each, ((0, 0), (1, 1), (0, 0))) for each in np.split(distance, edges, axis=1)]
    beside = np.concatenate([np.maximum(each[:, :-2], each[:, 2:]) for each in padded], axis=1)
    far, again = distance > _GROSS, np.zeros(values.shape, bool)
    for column in range(values.shape[2]):
        _, index, counts = np.unique(values[far[..., column], column], return_inverse=True, return_counts=True)
        again[far[..., column], column] = counts[index] > max(1, _MARK * len(index))
    spikes = far & (distance > _ALONE * np.maximum(beside, np.quantile(distance, 0.8, axis=1, keepdims=True)))
    rare = (spikes & ~again).mean(axis=(0, 1)) <= _RARE
    return np.split(spikes & (rare | again) | again & (distance > _ABSURD), edges, axis=1)


def without_extremes(values: Floats) -> Floats:
    """The values (entities, steps, columns), with NaN for each that is far from those of the other entities."""
    return np.where(robust_distances(values) > _GROSS, np.nan, values)


def robust_distances(values: Floats) -> Floats:
    """How far each value (entities, steps, columns) is from its step's median, in its column's largest robust SD.

    It is 0 for a lost value, and in a column where most entities agree exactly at every step.
    """
    deviations = np.abs(values - np.nanmedian(values, axis=0))
    spread = np.nanmedian(deviations, axis=0).max(axis=0) / _NORMAL_MEDIAN
    return np.asarray(np.nan_to_num(deviations / np.where(spread > 0, spread, np.inf)))
