"""The fitted chart as a user takes it away."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from latentcert.checks.arrays import Floats
from latentcert.errors import InputError
from latentcert.substitution.response_chart import ResponseChart


@dataclass(frozen=True, eq=False)
class PortableChart:
    """From responses (..., queries, features), in the user's units and the order of `queries`, to coordinates."""

    queries: tuple[str, ...]
    _chart: ResponseChart

    def __call__(self, responses: ArrayLike) -> Floats:
        values, shape = np.asarray(responses, np.float64), (len(self.queries), len(self._chart.standardiser.mean))
        if values.shape[-2:] != shape:
            raise InputError(f"The responses have shape {values.shape}. End it with (queries, features) = {shape}.")
        return self._chart.chart(self._chart.basis(self._chart.standardiser(values)).reshape(*values.shape[:-2], -1))

    def decode(self, coordinates: ArrayLike) -> Floats:
        """(..., rank) → (..., queries, features)"""
        values, rank = np.asarray(coordinates, np.float64), self._chart.chart.axes.shape[1]
        if values.shape[-1:] != (rank,):
            raise InputError(f"The coordinates have shape {values.shape}. End it with the chart's rank, {rank}.")
        decoded = self._chart.standardiser.restore(self._chart.decode(values.reshape(-1, rank), len(self.queries)))
        return decoded.reshape(*values.shape[:-1], *decoded.shape[1:])
