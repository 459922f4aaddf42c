"""The response chart: an entity's coordinate θ, from its readouts of the fitting words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.spectrum import Chart, Standardiser
from latentcert.errors import InputError
from latentcert.execution.parts import readouts_of


def invertible_standardiser(values: Floats) -> Standardiser:
    """A feature that is constant in training is centred and left unscaled, so that later changes in it still count."""
    fitted = Standardiser.of(values)
    return Standardiser(fitted.mean, np.where(fitted.gain > 0, fitted.gain, 1.0))


@dataclass(frozen=True, eq=False)
class ReadoutChart:
    """Calling it maps readouts (..., scored steps, observables), in the user's units, to θ (..., rank).

    The readouts are those of `words`, end to end. Each coordinate has mean 0 and SD 1 over the training entities.
    """

    words: tuple[str, ...]
    standardiser: Standardiser
    chart: Chart
    scales: Floats

    @classmethod
    def of(cls, train: Bundle, words: Sequence[str], rank: int) -> Self:
        readouts = readouts_of(train, words)
        if not np.ptp(readouts, axis=0).any():
            raise InputError(
                "Every training entity has the same readouts of the fitting words, so there is nothing to chart. "
                "Check the entity and scored columns."
            )
        standardiser = invertible_standardiser(readouts)
        responses = standardiser(readouts).reshape(len(readouts), -1)
        # The last bits of θ seed all later training, so they must not depend on the number of threads.
        with threadpool_limits(1):
            chart = Chart.of(responses, rank)
            return cls(tuple(words), standardiser, chart, chart(responses).std(axis=0))

    @property
    def rank(self) -> int:
        return len(self.scales)

    def __call__(self, readouts: Floats) -> Floats:
        readouts = np.asarray(readouts, np.float64)
        observables = len(self.standardiser.mean)
        if readouts.shape[-2:] != (shape := (len(self.chart.mean) // observables, observables)):
            raise InputError(
                f"The readouts have shape {readouts.shape}, and the chart takes (..., {shape[0]}, {shape[1]}). "
                "Give the scored steps of every fitting word, end to end."
            )
        return self.chart(self.standardiser(readouts).reshape(*readouts.shape[:-2], -1)) / self.scales

    def decode(self, theta: Floats) -> Floats:
        """The readouts, in the user's units, that the chart gives a coordinate."""
        flat = self.chart.decode(np.asarray(theta) * self.scales)
        return self.standardiser.restore(flat.reshape(*flat.shape[:-1], -1, len(self.standardiser.mean)))

    def coordinates(self, part: Bundle) -> Floats:
        with threadpool_limits(1):
            return self(readouts_of(part, self.words))

    def responses(self, part: Bundle, words: Sequence[str]) -> Floats:
        """Standardised and flattened, as everything is scored: (entities, width)."""
        readouts = readouts_of(part, words)
        return self.standardiser(readouts).reshape(len(readouts), -1)

    def residual(self, part: Bundle) -> float:
        """The share of the centred fitting responses' Frobenius norm that the chart misses."""
        responses = self.responses(part, self.words)
        missed = responses - self.chart.decode(self.chart(responses))
        return float(np.linalg.norm(missed) / np.linalg.norm(responses - self.chart.mean))

    def arrays(self) -> dict[str, Array]:
        return {
            "readout/mean": self.standardiser.mean,
            "readout/gain": self.standardiser.gain,
            "chart/mean": self.chart.mean,
            "chart/axes": self.chart.axes,
            "chart/scales": self.scales,
        }


ResponseChart = ReadoutChart
"""The name by which charts that users have already pickled find their class."""


def response_chart(fitted: Bundle) -> ReadoutChart:
    """A run's chart, as a frozen callable that needs neither torch nor the run folder."""
    readout, chart = ({k: np.array(v) for k, v in fitted.under(name).items()} for name in ("readout", "chart"))
    return ReadoutChart(
        tuple(fitted.facts["fit_words"]), Standardiser(**readout), Chart(chart["mean"], chart["axes"]), chart["scales"]
    )
