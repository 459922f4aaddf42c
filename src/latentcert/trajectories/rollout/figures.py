"""The figures of a rollout report."""

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.checks.check import Metrics
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Lines, Panel, series
from latentcert.inputs.state import Variable
from latentcert.trajectories.rollout.evidence import CHOICES, Rollouts
from latentcert.trajectories.rollout.settings import RolloutCell

_MOST_CURVES, _MOST_PANELS = 6, 2
_LOWEST_DRAWN, _WILDEST_DRAWN = -1.0, 20.0


def state_figures(rollouts: Rollouts, ids: list[str]) -> list[Exhibit]:
    """The figures on the state: change captured by step, sample trajectories, and own against matched actions.

    `ids` names each start. There is no figure where no variable moves.
    """
    steps = range(1, rollouts.cell.protocol.horizon + 1)
    captured = [rollouts.captured(step) for step in steps]
    names = list(dict.fromkeys(name for each in captured for name in each))
    if not names:
        return []
    names.sort(key=lambda name: captured[-1].get(name, np.inf))
    curves = [
        series(name, [max(each[name], _LOWEST_DRAWN) if name in each else None for each in captured], steps)
        for name in names[:_MOST_CURVES]
    ]
    marks = [Gate(label="reach", value=rollouts.reach)] if rollouts.reach else []
    gates = [Gate(label="gate", value=rollouts.cell.gates.captured)]
    caption = (
        "The share of each variable's change that the rollouts capture: 1 is perfect, and 0 is no better than the "
        f"start's reading or the average. Anything under {_LOWEST_DRAWN:g} is drawn there."
    )
    if len(names) > _MOST_CURVES:
        caption += f" These are the worst {_MOST_CURVES} of {len(names)} variables."
    panel = Lines(x_axis="step", axis="captured", series=curves, gates=gates, marks=marks)
    return [
        Figure(name="captured", title="How far the rollouts hold", caption=caption, panels=[panel]),
        _trajectories(rollouts, names[:_MOST_PANELS], ids),
        _own_and_matched(rollouts),
    ]


def _trajectories(rollouts: Rollouts, names: list[str], ids: list[str]) -> Figure:
    """A figure of the true and predicted course of the variables `names`, from a typical start and the worst."""
    state, order = rollouts.state, np.argsort(_losses(rollouts, "read").sum(axis=0), kind="stable")
    panels: list[Panel] = []
    for kind, start in (("Typical", order[len(order) // 2]), ("Worst", order[-1])):
        first, steps = rollouts.starts.slice(start, 1), rollouts.steps.filter(start=start)
        truth = np.vstack([state.from_columns("state", first), state.from_columns("state", steps)])
        read = np.vstack([state.from_columns("true_read", first), state.from_columns("read", steps)])
        for index, variable in enumerate(state):
            if variable.name in names:
                true, predicted = truth[:, index], read[:, index]
                curves = [
                    series("true", _drawn(variable, true), range(len(true)), "truth"),
                    series("predicted", _drawn(variable, predicted), range(len(true))),
                ]
                axis = variable.name if variable.labels is None else f"{variable.name}, as its label's place"
                panels.append(Lines(title=f"{kind}: from {ids[start]}", x_axis="step", axis=axis, series=curves))
    caption = (
        "The variables that are captured worst, from the start with the median loss and from that with the largest."
    )
    return Figure(name="trajectories", title="True and predicted", caption=caption, panels=panels)


def _drawn(variable: Variable, values: Floats) -> Floats:
    """A variable's values in the user's units, for a plot. A wild value becomes a gap, or it would flatten the rest."""
    if variable.labels is not None:
        return np.where(values >= 0, values, np.nan)
    return np.where(np.abs(values) < _WILDEST_DRAWN, variable.mean + variable.scale * values, np.nan)


def _own_and_matched(rollouts: Rollouts) -> Figure:
    """A figure of the loss at each step, under the starts' own actions and under those of their matches."""
    steps = range(1, rollouts.cell.protocol.horizon + 1)
    curves = [
        series(label, _losses(rollouts, name).mean(axis=1), steps, role)
        for label, name, role in (("own actions", "read", "subject"), ("matched actions", "matched_read", "control"))
    ]
    caption = (
        "The loss against the true state, when the model is given the actions that were taken, and those taken from a "
        "like state in training. A model that feels the actions does worse with the wrong ones."
    )
    panel = Lines(x_axis="step", axis="loss in the state", series=curves)
    return Figure(name="actions", title="Own and matched actions", caption=caption, panels=[panel])


def _losses(rollouts: Rollouts, name: str) -> Floats:
    """The loss of the readings `name` against the true state, (horizon, starts), summed over the moving variables."""
    steps = zip(rollouts.by_step(name), rollouts.by_step("state"), rollouts.counted, strict=True)
    return np.stack([(rollouts.state.losses(read, truth) * counted).sum(axis=1) for read, truth, counted in steps])


def latent_figure(cell: RolloutCell, metrics: Metrics) -> Figure:
    """A figure of the latent error and of `choice` at each step, neither of which needs a state."""
    steps = range(1, cell.protocol.horizon + 1)
    panels: list[Panel] = [
        Lines(
            x_axis="step", axis=axis, series=[series("", [metrics[f"{name}.{s}"] for s in steps], steps)], gates=[gate]
        )
        for name, axis, gate in (
            ("latent_error", "latent error", Gate(label="staying put", value=1)),
            ("choice", "true actions chosen", Gate(label="chance", value=1 / CHOICES)),
        )
    ]
    caption = (
        "The error in the representation, over that of staying put; and how often the true actions' prediction is the "
        f"nearest to the true frame among {CHOICES} sequences. Neither is gated."
    )
    return Figure(name="latent", title="In the representation", caption=caption, panels=panels)
