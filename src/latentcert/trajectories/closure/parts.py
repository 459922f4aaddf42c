"""The parts that the maps of actions with arguments share, and how they are fitted.

"Pour a into b" reads one beaker and writes to another, so its map is no sum of a map of a and a map of b. It is a
product, read(c) · act(c) · write(c), each factor of which is a sum over the values in the combination c. What such a
product leaves is fitted by plain sums, over single values and over pairs of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import stream
from latentcert.checks.ridge import Affine
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Moves, displacements, take

_MOST_AXES, _RANKS = 64, (2, 4, 8, 16)
_SOFTENING = 0.1
"""The share of the mean variance that is added to an axis's own in whitening it, so that noise is not magnified."""
_PRODUCT_PENALTIES, _SUM_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5), (1e3, 1e2, 1e1, 1.0, 1e-1, 1e-2, 1e-4)
_ITERATIONS, _SWEEPS = 200, 20
_NUDGE, _CLEARLY_WORSE = 0.03, 0.002


@dataclass(frozen=True)
class _Axes:
    """The leading principal axes of some rows, in which those rows are about white."""

    mean: Floats
    axes: Floats
    spread: Floats

    @classmethod
    def of(cls, rows: Matrix) -> Self:
        """Find the axes of these rows."""
        spectrum = Spectrum.of(rows)
        variances = spectrum.values[:_MOST_AXES] / rows.rows
        spread = np.sqrt(variances + _SOFTENING * variances.sum() / max(len(variances), 1))
        return cls(spectrum.mean, spectrum.axes[:, :_MOST_AXES], spread)

    def __call__(self, rows: Floats) -> Floats:
        """The whitened coordinates of some rows."""
        return (rows - self.mean) @ self.axes / self.spread


@dataclass(frozen=True)
class _Moments:
    """All that least squares needs of each combination's steps, with x = [start, 1] and y the displacement."""

    xx: Floats
    """(combinations, inputs, inputs)"""
    xy: Floats
    """(combinations, inputs, outputs)"""

    @classmethod
    def of(cls, array: Array, steps: Sequence[Moves | None], starts: _Axes, moves: _Axes) -> Self:
        """Sum the products over each combination's steps. One that has none gets zeros."""
        inputs, outputs = len(starts.spread) + 1, len(moves.spread)
        xx, xy = np.zeros((len(steps), inputs, inputs)), np.zeros((len(steps), inputs, outputs))
        for index, own in enumerate(steps):
            for block in displacements(array, own).slices() if own else ():
                h, ends = (take(array, rows[block]) for rows in own.rows.T)  # type: ignore[union-attr]
                x = np.column_stack([starts(h), np.ones(len(h))])
                xx[index] += x.T @ x
                xy[index] += x.T @ moves(ends - h)
        return cls(xx, xy)

    @property
    def steps(self) -> float:
        """The number of steps."""
        return float(self.xx[:, -1, -1].sum())

    def loss(self, weights: Floats) -> float:
        """The summed squared error of each combination's weights (inputs, outputs), less that of zeros."""
        return float(np.vdot(weights, self.xx @ weights - 2 * self.xy))


def shared_maps(
    combinations: Mapping[str, Mapping[str, str]],
    train: tuple[Array, Mapping[str, Moves]],
    dev: tuple[Array, Mapping[str, Moves]],
    seed: int,
) -> dict[str, Affine]:
    """The displacement that the shared parts give each combination, whether it has steps or not.

    `combinations` has each one's values by name. `train` and `dev` are a site's array and the steps of each
    combination. Penalties are chosen on `dev`, or on `train` if that has no step.
    """
    pooled = Moves.joined(list(train[1].values()))
    starts, moves = _Axes.of(Matrix.of(train[0], pooled.start)), _Axes.of(displacements(train[0], pooled))
    known, held = (
        _Moments.of(array, [steps.get(label) for label in combinations], starts, moves) for array, steps in (train, dev)
    )
    held, terms = held if held.steps else known, _terms(list(combinations.values()))
    singles = np.hstack([members for size, members in terms if size < 2])
    firsts = [np.zeros_like(known.xy), _best_product(singles, known, held, seed)]
    best = min((_with_sums(first, [members for _, members in terms], known, held) for first in firsts), key=held.loss)
    left, right = starts.axes / starts.spread, best @ (moves.axes * moves.spread).T
    return {
        label: Affine(starts.mean, left, own[:-1], own[-1] + moves.mean)
        for label, own in zip(combinations, right, strict=True)
    }


def _terms(values: Sequence[Mapping[str, str]]) -> list[tuple[int, Floats]]:
    """For no name, each name and each pair of names short of all: its size, and which combinations share each part.

    The latter is (combinations, parts), with one 1 in each row. A blank counts as a value.
    """
    names, terms = sorted({name for each in values for name in each}), []
    for size in range(min(3, len(names))):
        for chosen in combinations(names, size):
            keys = [repr([each.get(name) for name in chosen]) for each in values]
            parts, index = np.unique(keys, return_inverse=True)
            terms.append((size, np.eye(len(parts))[index]))
    return terms


def _best_product(members: Floats, known: _Moments, held: _Moments, seed: int) -> Floats:
    """Each combination's weights by a product whose rank is raised for as long as that helps on `held`.

    A rank to spare lets each combination have a map of its own, and then those without steps are not predicted.
    """
    best = np.zeros_like(known.xy)
    for rank in sorted({min(rank, *known.xy.shape[1:]) for rank in _RANKS} - {0}):
        weights = _product(members, rank, known, held, seed)
        if held.loss(weights) >= held.loss(best):
            break
        best = weights
    return best


def _product(members: Floats, rank: int, known: _Moments, held: _Moments, seed: int) -> Floats:
    """Each combination's weights, common + read · (1 + act) · write, with each factor a sum of its `members`' parts.

    The factors minimise the mean squared error plus a penalty on their squares, which is lowered for as long as
    that helps on `held`.
    """
    (count, inputs, outputs), parts = known.xy.shape, members.shape[1]
    rng = stream(seed, "shared-parts")
    shapes = [(inputs, rank), (rank, rank), (rank, outputs)]
    edges, mean = (
        np.cumsum([parts * a * b for a, b in shapes]),
        replace(known, xx=known.xx / known.steps, xy=known.xy / known.steps),
    )
    # A part that few steps have would otherwise move far more slowly than one that all have.
    shares = np.maximum(members.T @ mean.xx[:, -1, -1], 1 / known.steps)
    pace = np.concatenate([*(np.repeat(shares, a * b) for a, b in shapes), np.ones(inputs * outputs)]) ** -0.5

    def factors(values: Floats) -> tuple[Floats, ...]:
        """Each combination's three factors, and its weights."""
        *own, common = np.split(values, edges)
        read, act, write = (
            (members @ v.reshape(parts, -1)).reshape(count, *s) for v, s in zip(own, shapes, strict=True)
        )
        act = act + np.eye(rank)
        return read, act, write, common.reshape(inputs, outputs) + read @ act @ write

    def objective(paced: Floats, penalty: float) -> tuple[float, Floats]:
        """The penalised loss and its gradient."""
        values = paced * pace
        read, act, write, weights = factors(values)
        miss = mean.xx @ weights - mean.xy
        back = miss @ write.mT
        slopes = (back @ act.mT, read.mT @ back, (read @ act).mT @ miss)
        slope = np.concatenate(
            [*((members.T @ each.reshape(count, -1)).ravel() for each in slopes), miss.sum(0).ravel()]
        )
        return np.vdot(weights, miss - mean.xy) + penalty * values @ values, 2 * pace * (slope + penalty * values)

    paced, best = np.zeros(len(pace)), np.zeros_like(known.xy)
    for penalty in _PRODUCT_PENALTIES:
        # A factor that a larger penalty has driven to zero has no slope by which to come back.
        paced += _NUDGE * rng.standard_normal(len(pace)) / pace
        options = {"maxiter": _ITERATIONS, "maxcor": 5}
        paced = scipy.optimize.minimize(objective, paced, (penalty,), "L-BFGS-B", jac=True, options=options).x
        weights = factors(paced * pace)[-1]
        if held.loss(weights) - held.loss(best) > _CLEARLY_WORSE * abs(held.loss(best)):
            break
        best = min(best, weights, key=held.loss)
    return best


def _with_sums(first: Floats, terms: Sequence[Floats], known: _Moments, held: _Moments) -> Floats:
    """The weights `first` plus a part for each of these terms, by ridge regression with the best penalty on `held`.

    The terms are refitted in turn, each on what the others leave.
    """
    best, (count, inputs, _) = first, first.shape
    grams = [(members.T @ known.xx.reshape(count, -1)).reshape(-1, inputs, inputs) for members in terms]
    for penalty in _SUM_PENALTIES:
        inverses = [np.linalg.inv(gram + penalty * np.eye(inputs)) for gram in grams]
        weights, parts = first.copy(), [np.zeros((len(gram), *first.shape[1:])) for gram in grams]
        for _ in range(_SWEEPS):
            for members, inverse, own in zip(terms, inverses, parts, strict=True):
                left = members.T @ (known.xy - known.xx @ weights).reshape(count, -1)
                change = inverse @ (left.reshape(own.shape) - penalty * own)
                own += change
                weights += change[members.argmax(axis=1)]
        if held.loss(weights) >= held.loss(best):
            break
        best = weights
    return best
