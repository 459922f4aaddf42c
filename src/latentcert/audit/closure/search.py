"""The search for the closed subspace, from train."""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.linalg

from latentcert.audit.blocks import rows_of, squares
from latentcert.audit.closure.regression import design_of
from latentcert.audit.forest import Forest, Walks, joined, spread_evenly
from latentcert.audit.ridge import spans
from latentcert.checks.arrays import Floats

_PENALTY = 1e-3
_TIE = 1e-6


class Search:
    """`reader` gives what it finds in each trial of `ridge.CUT_FACTORS`."""

    def __init__(self, train: Forest, name: str, acting: list[str], unexplained: float) -> None:
        every = [train.steps[action] for action in acting or train.steps]
        most = max(12_000 // len(every), 1000)
        self._train, self._unexplained = train, unexplained
        self._steps = [steps[spread_evenly(len(steps), most)] for steps in every]
        self._rows = np.unique(joined(self._steps).rows)
        self.points = rows_of(train.site(name), self._rows)
        self._span = spans(self.points)
        self.mean = self._span(0).mean
        self.reader: Callable[[int], Floats] = cache(self._search)

    def _search(self, trial: int) -> Floats:
        whitening = self._whitening(trial)
        white = np.vstack([(block - self.mean) @ whitening for _, block in self.points.blocks()])
        basis = np.eye(whitening.shape[1])
        while count := basis.shape[1]:
            shares, directions = self._shares(white @ basis)
            closed = int(np.sum(shares < self._unexplained))
            if closed == count:
                break
            kept = _before_a_tie(shares, min(max(closed, 4 * count // 5), count - 1))
            basis = basis @ np.linalg.qr(directions[:, :kept])[0]
        return whitening @ basis

    def _whitening(self, trial: int) -> Floats:
        span = self._span(trial)
        order = np.argsort(-span.values)
        values = span.values[order] / self.points.rows
        components = 0 if self._train.inputs is None else self._train.inputs.shape[1]
        affordable = min(min(map(len, self._steps)) // 3, 2048) // (1 + components)
        count = _before_a_tie(values, min(256, int(np.sum(values > 1e-10 * values.max(initial=0))), affordable))
        return span.axes[:, order[:count]] / np.sqrt(values[:count])

    def _shares(self, points: Floats) -> tuple[Floats, Floats]:
        """How much of each direction the maps leave unexplained, the least first, and the directions."""
        residuals, ends = [], []
        for steps in self._steps:
            among = Walks(np.searchsorted(self._rows, steps.rows))
            inputs = self._train.inputs_of(steps)
            starts = points[among.source]
            ends.append(points[among.end])
            residuals.append(_left_out(_features(starts, inputs), ends[-1] - starts))
        missed, reached = np.vstack(residuals), np.vstack(ends)
        reached -= reached.mean(axis=0)
        covariance = reached.T @ reached / len(reached) + _PENALTY * np.eye(points.shape[1])
        return scipy.linalg.eigh(missed.T @ missed / len(missed), covariance)


def _features(starts: Floats, inputs: Floats | None) -> Floats:
    if inputs is None:
        return starts
    return design_of(rows_of(starts, np.arange(len(starts))), inputs, with_state=True).features(starts, inputs)


def _left_out(inputs: Floats, targets: Floats) -> Floats:
    """Each row's residual under the ridge regression on all the others."""
    count = len(inputs)
    inputs, targets = inputs - inputs.mean(axis=0), targets - targets.mean(axis=0)
    factor = np.linalg.cholesky(inputs.T @ inputs + _PENALTY * count * np.eye(inputs.shape[1]))
    root = scipy.linalg.solve_triangular(factor, inputs.T, lower=True).T
    leverage = 1 / count + squares(root)
    return (targets - root @ (root.T @ targets)) / (1 - leverage)[:, None]


def _before_a_tie(values: Floats, count: int) -> int:
    while 0 < count < len(values) and abs(values[count] - values[count - 1]) <= _TIE * values[count - 1]:
        count -= 1
    return count
