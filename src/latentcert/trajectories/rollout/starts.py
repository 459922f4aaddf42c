"""The starts that a rollout study judges, and the tables, metrics and figure of the steps predicted from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.check import Metrics
from latentcert.checks.exhibits import Figure, Gate, Lines, series
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import UNSEEN
from latentcert.trajectories.figures import states_beside
from latentcert.trajectories.rollout.predicting import WILD_NUMBER, Predictor
from latentcert.trajectories.rollout.settings import repeats
from latentcert.trajectories.transitions import Transitions
from latentcert.trajectories.trial import most_starts, units_of

STATELESS_STARTS = 2_000
"""The most held-out starts of a study that has no state."""


@dataclass(frozen=True)
class Starts:
    """The starts of each opened part, by its name. The held-out part comes last."""

    parts: dict[str, Transitions]
    folds: int | None
    """If set, the starts of every part are judged, in this many folds."""
    left_out: int
    """How many held-out starts were dropped, because they repeat a training window."""

    @classmethod
    def of(cls, predictor: Predictor, forests: Mapping[str, Forest], folds: int | None) -> Self:
        """Spread starts evenly over these parts, of which `train` is one and the last is held out."""
        protocol, reader, last = predictor.cell.protocol, predictor.reader, list(forests)[-1]
        most = most_starts(reader.space, protocol.horizon) if reader else STATELESS_STARTS
        sharing = {name: len(forest) for name, forest in forests.items() if folds or name != last}
        total = 2 * most if folds else most
        counts = {last: most} | {name: total * rows // sum(sharing.values()) + 1 for name, rows in sharing.items()}
        parts = {n: Transitions.of(each, protocol.history, protocol.horizon, counts[n]) for n, each in forests.items()}
        repeated = repeats(forests["train"], parts[last], predictor.fitted.site)
        return cls(parts | {last: parts[last][~repeated]}, folds, int(repeated.sum()))

    @property
    def open(self) -> list[Transitions]:
        """The starts of `train`, and of `dev` unless that is held out."""
        return list(self.parts.values())[:-1]

    @property
    def held(self) -> Transitions:
        """The starts of the held-out part."""
        return list(self.parts.values())[-1]

    @property
    def judged(self) -> dict[str, Transitions]:
        """The starts that the checks are about, by part, in the order of the evidence."""
        return {name: part for name, part in self.parts.items() if len(part) and (self.folds or part is self.held)}

    def column(self, name: str) -> list[str]:
        """Each judged start's value in a text column of the observations, such as `id`."""
        return [value for part in self.judged.values() for value in part.forest.table[name].gather(part.start)]

    def tables(self, predictor: Predictor) -> dict[str, pl.DataFrame]:
        """The table `starts`, and the table `steps` of what is predicted from them under the logged actions."""
        starts, steps, first = [], [], 0
        for name, part in self.judged.items():
            units = units_of(part.forest, part.start, part.valid.shape[1])
            starts.append(pl.DataFrame({"part": name, "row": part.start, "unit": units}))
            steps.append(_steps(predictor, part).with_columns(pl.col("start") + first))
            first += len(part)
        return {"starts": pl.concat(starts), "steps": pl.concat(steps)}


def _steps(predictor: Predictor, part: Transitions) -> pl.DataFrame:
    """A row for each real step from these starts: the error in the representation, and the true and predicted state."""
    made, valid = predictor.logged(part), part.valid
    (start, step), diverged = np.nonzero(valid), np.isnan(made.states[valid, 0])
    columns = {"start": start, "step": step + 1, "row": part.future[valid], "diverged": diverged}
    columns |= {"error": made.error[valid], "staying": made.staying[valid]}
    if predictor.reader:
        space = predictor.reader.space
        truth = space.state.encode(part.forest.table[part.future[valid]])
        read = states_beside(space, np.nan_to_num(made.states[valid]), truth)
        read[diverged] = [WILD_NUMBER if variable.labels is None else UNSEEN for variable in space.state]
        columns |= space.state.as_columns("state", truth) | space.state.as_columns("read", read)
    return pl.DataFrame(columns)


def latent_metrics(steps: pl.DataFrame) -> Metrics:
    """The metrics that need no state: each step's error in the representation, and its share of diverged starts."""
    step = steps["step"].to_numpy() - 1
    lost, error, staying = (np.bincount(step, steps[name].to_numpy()) for name in ("diverged", "error", "staying"))
    metrics: Metrics = {}
    for index, count in enumerate(np.bincount(step)):
        is_measured = staying[index] and not lost[index]
        metrics[f"latent_error.{index + 1}"] = np.sqrt(error[index] / staying[index]) if is_measured else None
        metrics[f"diverged.{index + 1}"] = lost[index] / count if lost[index] else None
    return metrics


def latent_figure(metrics: Metrics, horizon: int) -> Figure:
    """A figure of the error in the representation at each step."""
    steps = range(1, horizon + 1)
    curve = series("", [metrics.get(f"latent_error.{step}") for step in steps], steps)
    panel = Lines(x_axis="step", axis="latent error", series=[curve], gates=[Gate(label="staying put", value=1)])
    caption = "The error in the representation, over that of staying put. No claim depends on it."
    return Figure(name="latent", title="In the representation", caption=caption, panels=[panel])
