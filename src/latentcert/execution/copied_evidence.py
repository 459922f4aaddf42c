"""Refusing the same evidence under two names.

Fusion takes the sensors' errors to be independent. A copy only narrows the belief, and that scores better wherever the
compiler was too cautious, so no comparison of scores can be relied on to expose it.
"""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import scipy

from latentcert.checks.arrays import Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Chart
from latentcert.errors import InputError
from latentcert.execution.outliers import without_extremes
from latentcert.execution.sensors import Sensor

_SHARED, _ROUNDING = 1e-2, 1e-3
"""Shares of a value's variance that the other sensor leaves: under the first it is shared, under the second a copy."""
_CHANCE = 1e-3
"""How often a sensor that adds only noise may seem to add more."""
_LEAST_ENTITIES, _MOST_ENTITIES, _MOST_VALUES, _MOST_AXES = 12, 1_000, 500, 8


def refuse_copied_evidence(sensors: Sequence[Sensor], readouts: Floats) -> None:
    """Refuse a sensor that shares a value with another, and tells nothing of the readouts beyond that one.

    `readouts` (entities, steps, observables) are those of the sensors' first entities, which are not sealed.
    """
    rows = evenly_spaced(len(readouts), _MOST_ENTITIES)
    known = np.nan_to_num(_standardised(readouts[rows]))
    values = [_standardised(sensor.values[: len(readouts)][rows]) for sensor in sensors]
    for first, second in permutations(range(len(sensors)), 2):
        if (column := _copied(values[first], values[second], known)) is not None:
            copy = sensors[second]
            step, feature = divmod(column, len(copy.features))
            raise InputError(
                f'{copy.name}: "{copy.features[feature]}" at step {copy.steps[step]} is also in {sensors[first].name}, '
                "up to its units, and the rest adds nothing to that sensor. The same evidence cannot be fused with "
                "itself. Remove what they share from one of them, or give a sensor that was read separately."
            )


def _copied(one: Floats, other: Floats, readouts: Floats) -> int | None:
    """A column of `other` that `one` holds too, if `other` adds nothing to it. All are (entities, values)."""
    lost = np.isnan(one).sum(axis=1) + np.isnan(other).sum(axis=1)
    rows = lost <= np.median(lost)
    one, other, readouts = (_centred(np.nan_to_num(each[rows])) for each in (one, other, readouts))
    varying = np.flatnonzero(np.ptp(other, axis=0) > 0)
    if len(one) < _LEAST_ENTITIES or not len(varying) or not np.ptp(one, axis=0).any():
        return None
    columns = varying[evenly_spaced(len(varying), _MOST_VALUES)]
    other, basis = other[:, columns], _basis(one, len(one) // 3)
    rest, free = other - basis @ (basis.T @ other), len(one) - 1 - basis.shape[1]
    # A linear fit finds a mixture of the values, and ranks find one of them on any scale, such as decibels.
    linear = rest.var(axis=0) / other.var(axis=0) * (len(one) - 1) / free
    left = np.minimum(linear, 1 - np.square(_ranks(one).T @ _ranks(other)).max(axis=0))
    if left.min() > _SHARED:
        return None
    unexplained = _basis(readouts - basis @ (basis.T @ readouts), min(_MOST_AXES, free // 4))
    return None if _follows(rest[:, left > _ROUNDING], unexplained, free) else int(columns[left.argmin()])


def _follows(columns: Floats, basis: Floats, free: int) -> bool:
    """Whether a basis explains some column beyond chance, by Bonferroni's F tests on `free` degrees of freedom."""
    if not columns.size or not basis.size:
        return False
    explained, axes = np.square(basis.T @ columns).sum(axis=0) / np.square(columns).sum(axis=0), basis.shape[1]
    return bool(scipy.stats.beta.sf(explained.max(), axes / 2, (free - axes) / 2) < _CHANCE / len(explained))


def _standardised(values: Floats) -> Floats:
    """Values (entities, steps, columns) as rows, each within ±1 of its median. Extremes, which would rule, are lost."""
    rows = without_extremes(values).reshape(len(values), -1)
    rows = rows - np.nanmedian(rows, axis=0)
    reach = np.nanmax(np.abs(rows), axis=0)
    return np.asarray(rows / np.where(reach > 0, reach, 1.0))


def _centred(values: Floats) -> Floats:
    """The columns about their means."""
    return np.asarray(values - values.mean(axis=0))


def _unit(columns: Floats) -> Floats:
    """The columns at length 1, but for those of zeros."""
    lengths = np.linalg.norm(columns, axis=0)
    return np.asarray(columns / np.where(lengths > 0, lengths, 1.0))


def _ranks(values: Floats) -> Floats:
    """Each column's ranks, so scaled that their products are Spearman's correlations."""
    return _unit(_centred(scipy.stats.rankdata(values, axis=0)))


def _basis(values: Floats, most: int) -> Floats:
    """The leading principal coordinates of the rows, as orthonormal columns."""
    return _unit(Chart.of(values, most)(values))
