"""The frozen response chart, whole and on the bridge queries. Charts that users have pickled name this module."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.spectrum import Chart, Matrix, Standardiser


@dataclass(frozen=True, eq=False)
class ResponseChart:
    """G(θ, q): an entity's standardised response to each query, from its coordinate."""

    standardiser: Standardiser
    basis: Chart
    """Of single responses."""
    chart: Chart
    """Of whole profiles: every query's coefficients, side by side."""

    @classmethod
    def of(cls, responses: Floats, basis_rank: int, chart_rank: int) -> tuple[Self, Floats]:
        """The chart of the training responses (entities, queries, features), and their coordinates."""
        standardiser = Standardiser.of(responses)
        rows = standardiser(responses).reshape(-1, responses.shape[-1])
        basis = Chart.of(rows, basis_rank)
        profiles = basis(rows).reshape(len(responses), -1)
        chart = Chart.of(profiles, chart_rank) if profiles.size else Chart(np.zeros(0), np.zeros((0, 0)))
        return cls(standardiser, basis, chart), chart(profiles)

    def decode(self, coordinates: Floats, queries: int) -> Floats:
        """(n, rank) → (n, queries, features)"""
        profiles = self.chart.decode(coordinates)
        return self.basis.decode(profiles.reshape(len(coordinates), queries, self.basis.axes.shape[1]))


@dataclass(frozen=True, eq=False)
class Bridge:
    """The chart on the bridge queries. It is affine, so every distance is a small quadratic form."""

    chart: ResponseChart
    queries: Array
    """Which of all the queries are in the bridge."""
    without_offsets: bool = False
    """Whether each response, decoded or measured, loses its mean over those queries."""

    def decode(self, coordinates: Floats) -> Floats:
        return self._levelled(self.chart.decode(coordinates, len(self.queries))[:, self.queries])

    def standardised(self, measured: Floats) -> Floats:
        """From responses to the bridge, or to all queries."""
        on_bridge = measured[:, self.queries] if measured.shape[1] > self.queries.sum() else measured
        return self._levelled(self.chart.standardiser(on_bridge))

    def _levelled(self, responses: Floats) -> Floats:
        return responses - responses.mean(axis=1, keepdims=True) if self.without_offsets else responses

    @cached_property
    def centre(self) -> Floats:
        """G(0), flattened."""
        return self.decode(np.zeros((1, self.chart.chart.axes.shape[1]))).ravel()

    @cached_property
    def _factors(self) -> tuple[Floats, Floats]:
        rank = self.chart.chart.axes.shape[1]
        directions = self.decode(np.eye(rank)).reshape(rank, len(self.centre)) - self.centre
        frame, triangle = np.linalg.qr(directions.T)
        return frame, triangle.T

    def place(self, coordinates: Floats) -> Floats:
        """Points whose distances are those of the decoded responses, with G(0) at the origin."""
        return coordinates @ self._factors[1]

    def locate(self, measured: Floats) -> tuple[Floats, Floats]:
        """Each measured response's nearest such point, and its squared distance from the chart."""
        rows = Matrix.of(measured.reshape(len(measured), -1))
        points, off = [], []
        for block in rows.slices():
            offsets = self.standardised(measured[block]).reshape(-1, len(self.centre)) - self.centre
            points.append(offsets @ self._factors[0])
            off.append(np.square(offsets - points[-1] @ self._factors[0].T).sum(axis=1))
        return np.concatenate(points), np.concatenate(off)


def chart_arrays(chart: ResponseChart) -> dict[str, Array]:
    pieces = {"standardiser": chart.standardiser, "basis": chart.basis, "chart": chart.chart}
    return {name: array for key, piece in pieces.items() for name, array in prefixed(key, vars(piece)).items()}


def stored_chart(fitted: Bundle) -> ResponseChart:
    return ResponseChart(
        Standardiser(**fitted.under("standardiser")), Chart(**fitted.under("basis")), Chart(**fitted.under("chart"))
    )
