"""The figures and tables of how a model moves the state, for closure and rollout alike."""

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.exhibits import Exhibit, Figure, Gate, Lines, Panel, Row, Table, series
from latentcert.inputs.state import Variable
from latentcert.trajectories.challenger import foreseen_changes
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import Space, per_variable
from latentcert.trajectories.state_checks import Shares

_MOST_CURVES, _MOST_DRAWN, _MOST_EPISODES, _MOST_NAMED_LABELS = 6, 2, 10, 4
_LOWEST_DRAWN, _WILDEST_DRAWN = -1.0, 20.0
_WILD = 1e3


def state_exhibits(
    evidence: Evidence, shares: Shares, starts: list[str], episodes: list[str], gates: StateGates
) -> list[Exhibit]:
    """The figures and tables of the evidence. `starts` and `episodes` name each judged start and its episode."""
    count = len(evidence.space)
    lowest = np.nan_to_num(shares.low[shares.units > 0], nan=-np.inf).min(axis=0).reshape(2, count).min(axis=0)
    order = np.argsort(lowest, kind="stable")
    # A variable that is mere noise has the largest misses even under a right model, and would fill the table.
    short = order[lowest[order] < gates.captured]
    claimed = order if evidence.excusable.all() else order[~evidence.excusable[order]]
    focus = short if len(short) else claimed
    misses = _relative_misses(evidence)[..., focus]
    return [
        _captured_figure(evidence.space, shares, order[:_MOST_CURVES], gates),
        _trajectories_figure(evidence, misses[..., :_MOST_DRAWN], focus[:_MOST_DRAWN], starts),
        _worst_episodes(evidence, misses, focus, starts, episodes),
    ]


def _relative_misses(evidence: Evidence) -> Floats:
    """(starts, horizon, variables): each miss of the logged change, over the RMS change foreseen at its step."""
    owner, width, valid = evidence.space.owner, len(evidence.space.owner), evidence.valid[..., None]
    size = per_variable(np.square(foreseen_changes(evidence.change, evidence.correction)[..., width:]), owner)
    usual = (size * valid).sum(axis=0) / np.maximum(valid.sum(axis=0), 1)
    usual += evidence.added.mean(axis=0)[:, len(evidence.space) :]
    missed = per_variable(np.square(evidence.errors[..., :width] + evidence.errors[..., width:]), owner)
    return np.sqrt(missed / np.maximum(usual, 1e-300)) * valid


def _captured_figure(space: Space, shares: Shares, places: Array, gates: StateGates) -> Figure:
    """A figure of these variables' shares by step: the model's, and the representation's if any falls short."""
    steps, count = np.flatnonzero(shares.units), len(space)

    def panel(title: str, axis: str, first: int) -> Lines:
        """The curves of the half of the shares that begins at the column `first`."""
        value, low = (
            np.maximum(each[steps, first : first + count], _LOWEST_DRAWN) for each in (shares.value, shares.low)
        )
        curves = [series(space.quantities[place].name, value[:, place], steps + 1) for place in places]
        curves.append(series("lowest end of an interval", low.min(axis=1), steps + 1, "control"))
        gate = Gate(label="gate", value=gates.captured)
        return Lines(title=title, x_axis="step", axis=axis, series=curves, gates=[gate])

    panels: list[Panel] = [panel("The model", "captured", 0)]
    if (shares.low[steps, count:] < gates.captured).any():
        panels.append(panel("The representation", "shown", count))
    caption = (
        "The share of each variable's foreseeable change that is captured: 1 is perfect, and 0 is no better than "
        f"staying put. To pass, every interval must clear the gate. Anything under {_LOWEST_DRAWN:g} is drawn there."
    )
    if count > len(places):
        caption += f" These are the worst {len(places)} of {count} variables."
    return Figure(name="captured", title="The change that is captured", caption=caption, panels=panels)


def _trajectories_figure(evidence: Evidence, misses: Floats, places: Array, starts: list[str]) -> Figure:
    """A figure of the true and predicted course of these variables, from a typical start and from the worst."""
    space, lengths = evidence.space, evidence.valid.sum(axis=1)
    longest = np.flatnonzero(lengths == lengths.max())
    panels: list[Panel] = []
    for place, largest in zip(places, misses.max(axis=1).T, strict=True):
        typical = longest[np.argsort(largest[longest], kind="stable")[len(longest) // 2]]
        quantity = space.quantities[place]
        index = quantity.variables[0]
        variable = space.state.variables[index]
        for kind, start in (("Typical", typical), ("Worst", largest.argmax())):
            true, predicted = (_drawn(variable, each[:, index]) for each in _course(evidence, start))
            if quantity.kind == "angle":
                turns = np.unwrap(np.nan_to_num(true), period=quantity.period) - true
                true, predicted = true + turns, predicted + turns
            curves = [series("true", true, range(len(true)), "truth"), series("predicted", predicted, range(len(true)))]
            title = f"{kind}: from {starts[start]}"
            panels.append(Lines(title=title, x_axis="step", axis=_axis_name(variable), series=curves))
    caption = (
        "The variables that are captured worst, each from the start of its median miss and from that of its largest. "
        "A prediction begins at what is read from the true frame, and has a gap where it is far beyond any state."
    )
    return Figure(name="trajectories", title="True and predicted", caption=caption, panels=panels)


def _worst_episodes(evidence: Evidence, misses: Floats, places: Array, starts: list[str], episodes: list[str]) -> Table:
    """A table of the episodes with the largest `misses` of these variables, with each one's worst step."""
    space, order = evidence.space, np.argsort(-misses.max(axis=(1, 2)), kind="stable")
    firsts = np.sort(np.unique(np.array(episodes)[order], return_index=True)[1])
    rows: list[Row] = []
    for start in order[firsts[:_MOST_EPISODES]]:
        step, which = np.unravel_index(misses[start].argmax(), misses.shape[1:])
        quantity = space.quantities[places[which]]
        values = [_as_given(space, quantity.variables, each[step + 1]) for each in _course(evidence, start)]
        miss = round(float(misses[start, step, which]), 3)
        rows.append([episodes[start], starts[start], quantity.name, int(step) + 1, *values, miss])
    caption = (
        "Each episode's largest miss, as a multiple of the RMS change that can be foreseen at that step. It includes "
        "the world's own noise, which the checks leave out, and is capped, so that one row decides nothing."
    )
    columns = ["episode", "start", "variable", "step", "true", "predicted", "miss"]
    return Table(name="worst-episodes", title="The worst episodes", caption=caption, columns=columns, rows=rows)


def _course(evidence: Evidence, start: int) -> tuple[Floats, Floats]:
    """One start's true and predicted encoded states, from step 0. A wild answer or an unseen label is NaN."""
    space, steps = evidence.space, int(evidence.valid[start].sum())
    columns = evidence.truth[start, : steps + 1]
    answers = np.vstack([evidence.read[start, :1], evidence.predicted[start, :steps]])
    # The columns keep no angle's turn, so it is put on the one that the training rows' mean lies in.
    true = states_beside(space, columns, np.zeros((steps + 1, len(space.state))))
    predicted = states_beside(space, answers, true)
    for place, quantity in enumerate(space.quantities):
        own = space.owner == place
        predicted[np.ix_(np.abs(answers[:, own]).max(axis=1) >= _WILD, quantity.variables)] = np.nan
        if quantity.kind == "label":
            for states, given in ((true, columns), (predicted, answers)):
                states[~given[:, own].any(axis=1), quantity.variables[0]] = np.nan
    return true, predicted


def _drawn(variable: Variable, values: Floats) -> Floats:
    """Encoded values in the user's units, for a plot. A very large one becomes a gap, or it would flatten the rest."""
    if variable.labels is not None:
        return values
    return np.where(np.abs(values) < _WILDEST_DRAWN, variable.decode(values), np.nan)


def _axis_name(variable: Variable) -> str:
    """The name of the axis on which a variable is drawn. It says which place stands for which label."""
    if variable.labels is None:
        return variable.name
    if len(variable.labels) > _MOST_NAMED_LABELS:
        return f"{variable.name}, as its label's place in sorted order"
    return f"{variable.name} ({', '.join(f'{place} = {label}' for place, label in enumerate(variable.labels))})"


def _as_given(space: Space, indices: tuple[int, ...], state: Floats) -> str | float | None:
    """Some variables of one encoded state as a table's cell: a number, a label, or a quaternion as text."""
    if np.isnan(state[list(indices)]).any():
        return None
    if (labels := space.state.variables[indices[0]].labels) is not None:
        return labels[int(state[indices[0]])]
    values = [float(space.state.variables[index].decode(state[index])) for index in indices]
    return values[0] if len(values) == 1 else ", ".join(f"{value:.2f}" for value in values)


def states_beside(space: Space, columns: Floats, near: Floats) -> Floats:
    """The encoded states that these columns stand for, with each angle's turn and quaternion's sign nearest `near`."""
    states = space.nearest(columns)
    for quantity in (each for each in space.quantities if each.kind not in ("number", "label")):
        own = list(quantity.variables)
        mean, scale = np.array([(each.mean, each.scale) for each in space.state])[own].T
        given, wanted = (each[:, own] * scale + mean for each in (states, near))
        if quantity.kind == "angle":
            given += quantity.period * np.round((wanted - given) / quantity.period)
        else:
            given *= np.where((given * wanted).sum(axis=1, keepdims=True) < 0, -1, 1)
        states[:, own] = (given - mean) / scale
    return states
