"""The response chart, which sums up an entity's responses to all queries in a few coordinates."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.spectrum import Chart, Standardiser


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


def chart_arrays(chart: ResponseChart) -> dict[str, Array]:
    pieces = {"standardiser": chart.standardiser, "basis": chart.basis, "chart": chart.chart}
    return {name: array for key, piece in pieces.items() for name, array in prefixed(key, vars(piece)).items()}


def stored_chart(fitted: Bundle) -> ResponseChart:
    return ResponseChart(
        Standardiser(**fitted.under("standardiser")), Chart(**fitted.under("basis")), Chart(**fitted.under("chart"))
    )
