"""The chart that gives each entity its coordinate θ, and the training steps labelled with it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from latentcert.checks.arrays import Array, Bundle, Floats, prefixed
from latentcert.checks.spectrum import Chart, Standardiser
from latentcert.errors import InputError
from latentcert.execution.gaps import Filler
from latentcert.execution.parts import readouts_of
from latentcert.stored import charts

_MOST_RANK, _ENTITIES_AN_AXIS = 16, 4
_LEAST_SHARE, _ABOVE_NOISE = 1e-3, 4.0


class ReadoutChart(charts.ReadoutChart):
    """The chart that users take away, extended so that it can be fitted on a study's parts and applied to them."""

    @classmethod
    def of(cls, train: Bundle, words: Sequence[str], rank: int) -> Self:
        """Fit a chart of at most this rank to the training entities' readouts of these words."""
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
            scales = chart(responses).std(axis=0)
        axes = {"mean": chart.mean, "axes": chart.axes, "scales": scales}
        return cls(tuple(words), prefixed("readout", vars(standardiser)) | prefixed("chart", axes))

    @classmethod
    def chosen(cls, train: Bundle, dev: Bundle, words: Sequence[str], rank: int | Literal["auto"]) -> Self:
        """Fit a chart of at most this rank, or for "auto" up to the last axis that the development entities bear out.

        Along such an axis they have at least 0.1% of their variation, and four times as much as along a typical
        direction that the chart has not yet taken. An axis that was fitted to noise has no more than those.
        """
        if rank != "auto":
            return cls.of(train, words, rank)
        most = min(_MOST_RANK, max(train.tables["entities"].height // _ENTITIES_AN_AXIS, 2))
        wide = cls.of(train, words, most)
        centred = wide.filled_responses(dev) - wide.chart.mean
        along, total = np.square(centred @ wide.chart.axes).sum(axis=0), np.square(centred).sum()
        typical = (total - along.cumsum()) / np.maximum(centred.shape[1] - np.arange(1, wide.rank + 1), 1)
        borne_out = np.flatnonzero((along >= _LEAST_SHARE * total) & (along > _ABOVE_NOISE * typical))
        return cls.of(train, words, int(borne_out.max(initial=0)) + 1)

    @property
    def arrays(self) -> dict[str, Array]:
        """The chart's arrays, under the names that they have in a fitted bundle."""
        return dict(self._arrays)

    @property
    def chart(self) -> Chart:
        """The principal axes of the training entities' standardised responses."""
        return Chart(self._arrays["chart/mean"], self._arrays["chart/axes"])

    def coordinates(self, part: Bundle) -> Floats:
        """The exact coordinate θ of each entity in a part, from its readouts of the fitting words: (entities, rank)."""
        with threadpool_limits(1):
            return self.chart(self.filled_responses(part)) / self._arrays["chart/scales"]

    def filled_responses(self, part: Bundle) -> Floats:
        """A part's responses to the fitting words, with each lost value filled in from the chart."""
        scales = self._arrays["chart/scales"]
        # What the chart leaves out varies less than its last axis.
        filler = Filler(self.chart.mean, self.chart.axes * scales, np.full(len(self.chart.mean), scales[-1] / 3))
        return filler(self.responses(part, self.words))

    def responses(self, part: Bundle, words: Sequence[str]) -> Floats:
        """A part's readouts of these words, standardised and flattened as they are scored: (entities, width)."""
        readouts = readouts_of(part, words)
        standardiser = Standardiser(self._arrays["readout/mean"], self._arrays["readout/gain"])
        return standardiser(readouts).reshape(len(readouts), -1)

    def residual(self, part: Bundle) -> float:
        """The share of the centred fitting responses' Frobenius norm that the chart misses."""
        responses = self.filled_responses(part)
        missed = responses - self.chart.decode(self.chart(responses))
        return float(np.linalg.norm(missed) / np.linalg.norm(responses - self.chart.mean))


def stored_chart(fitted: Bundle) -> ReadoutChart:
    """Read the chart from a fitted bundle."""
    names = [name for name in fitted.arrays if name.startswith(("readout/", "chart/"))]
    return ReadoutChart(tuple(fitted.facts["fit_words"]), {name: np.array(fitted.arrays[name]) for name in names})


def invertible_standardiser(values: Floats) -> Standardiser:
    """Fit a standardiser that centres a constant feature but keeps its scale, so that later changes count."""
    fitted = Standardiser.of(values)
    return Standardiser(fitted.mean, np.where(fitted.gain > 0, fitted.gain, 1.0))


class Transitions(NamedTuple):
    """One row for each step of each fitting word of each training entity, in the user's units."""

    observation: Floats
    action: Floats
    theta: Floats
    next_observation: Floats


def transitions(train: Bundle, chart: ReadoutChart, history: int = 1) -> Transitions:
    """Tabulate the training steps that an executor learns from, by entity, then word, then step.

    With a history, each row has that many last observations and actions. Before a word, the system rests.
    """
    if history > 1:
        observed = [_windows(train.arrays[f"observed/{word}"][:, :-1], history, "edge") for word in chart.words]
        taken = np.concatenate(
            [_windows(train.arrays[f"actions/{w}"][None], history, "constant")[0] for w in chart.words]
        )
        before = np.concatenate(observed, axis=1)
        return transitions(train, chart)._replace(
            observation=before.reshape(-1, *before.shape[2:]), action=np.tile(taken, (len(before), 1, 1))
        )
    observed = [train.arrays[f"observed/{word}"] for word in chart.words]
    before, after = (np.concatenate([each[:, cut] for each in observed], axis=1) for cut in (np.s_[:-1], np.s_[1:]))
    actions = np.concatenate([train.arrays[f"actions/{word}"] for word in chart.words])
    entities, steps, observables = before.shape
    return Transitions(
        before.reshape(-1, observables),
        np.tile(actions, (entities, 1)),
        np.repeat(chart.coordinates(train), steps, axis=0),
        after.reshape(-1, observables),
    )


def _windows(values: Floats, history: int, before: Literal["edge", "constant"]) -> Floats:
    """The last `history` values at each step, with padding: (n, steps, width) → (n, steps, history, width)."""
    padded = np.pad(values, ((0, 0), (history - 1, 0), (0, 0)), before)
    return np.lib.stride_tricks.sliding_window_view(padded, history, axis=1).swapaxes(2, 3)
