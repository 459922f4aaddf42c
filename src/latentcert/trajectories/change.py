"""Change: does each variable move, in the predictions, as it does in the world?

captured = (L_blind − L_predicted) / (L_blind − L_true). A perfect model scores 1, and one that leaves the variable
alone 0 or less, however slowly the variable moves and however small a part of the representation it is. The losses are
squared errors, so a gate of .5 allows an RMS miss of 71% of a change.
"""

from dataclasses import dataclass, field

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import Interval, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import figure_interval, sign_flip_p, unit_means
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.settings import StateGates

_LEAST_LASTING = 0.1
_LEAST_DIVISOR, _LARGEST_RATIO = 1e-12, 1e6


@dataclass(frozen=True)
class Walks:
    """The states at the ends of held-out walks, each (walks, variables): true, and as read from representations."""

    start: Floats
    end: Floats
    read_start: Floats
    read_end: Floats
    read_predicted: Floats
    units: Array


@dataclass(frozen=True)
class Change:
    """How one variable changes over held-out walks, and how much of that the predictions capture."""

    variable: Variable
    units: int
    """The number of test units in which the variable changes, or 0 if its change is only noise."""
    moves: bool = False
    """Whether the variable changes in enough units, and the true representations show that significantly."""
    shown: float = 0.0
    """The share of the true change that reading the true endpoint shows. If the variable moves, its lower bound."""
    captured: float | None = None
    """The share of the shown change that the predictions capture, or None if no change is shown."""
    interval: Interval = None
    gains: Floats | None = field(default=None, compare=False)
    """(2, walks whose end is known): what the predicted and the true endpoint each take off the blind loss."""


def changes(state: State, walks: Walks, gates: StateGates, seed: int, intervals: bool = True) -> list[Change]:
    """Measure each variable's change over the walks, leaving out walks that end on a label unseen in training."""
    found = []
    for variable, *columns in state.each(
        walks.start, walks.end, walks.read_start, walks.read_end, walks.read_predicted
    ):
        known = variable.known(columns[1])
        found.append(
            _change(variable, [column[known] for column in columns], walks.units[known], gates, seed, intervals)
        )
    return found


def _change(
    variable: Variable, columns: list[Floats], units: Array, gates: StateGates, seed: int, interval: bool
) -> Change:
    """Measure one variable's change from its five columns of `Walks`, in the order of their fields."""
    start, end, read_start, read_end, read_predicted = columns
    count = len(np.unique(units[variable.differs(start, end)]))
    if not count:
        return Change(variable, 0)
    constant = variable.loss(variable.commonest, end)
    blind = min(variable.loss(read_start, end), constant, key=np.sum)
    true, predicted = (blind - variable.loss(read, end) for read in (read_end, read_predicted))
    terms = [predicted, true, np.ones(len(end))]
    still = min(variable.loss(start, end), constant, key=np.sum)
    whole = still.sum()
    # A change that does not last, and that the true representations hardly show or read, is only noise.
    misread = variable.loss(read_end, end).sum()
    if variable.lasting < _LEAST_LASTING and not true.sum() >= gates.shown_change * whole >= misread:
        return Change(variable, 0)
    moves = count >= gates.min_units and sign_flip_p(unit_means(true, units), seed) <= gates.alpha
    # A variable that always ends on its commonest value leaves nothing to show.
    shown = float(true.sum() / whole) if whole > 0 else 1.0
    # A blind encoder shows some change through whatever moves with the variable, and by luck enough of it.
    if moves and whole > 0 and (bounds := figure_interval(bounded_ratio, [true, still, terms[2]], units, seed)):
        shown = min(shown, bounds[0])
    return Change(
        variable,
        count,
        moves=moves,
        shown=shown,
        captured=overall_ratio(terms) if true.sum() > 0 else None,
        interval=figure_interval(bounded_ratio, terms, units, seed) if interval else None,
        gains=np.stack([predicted, true]),
    )


def captured_shares(found: list[Change]) -> dict[str, float]:
    """The `captured` share of each variable that moves, by the variable's name."""
    return {c.variable.name: c.captured for c in found if c.moves and c.captured is not None}


def change_checks(
    name: str, state: State, found: list[Change], gates: StateGates, when: str = "", advice: str = ""
) -> list[Check]:
    """Check `captured` ≥ its gate for each variable that moves.

    A variable that changes but cannot be gated gets a stand-in, which stops a pass, unless its change is only noise or
    is predicted well.
    """
    checks = []
    for change in found:
        if not change.units:
            continue
        scope, called = state.scope(change.variable), state.called(change.variable)
        lasting = change.variable.lasting
        if lasting >= _LEAST_LASTING and change.shown < gates.shown_change * lasting:
            lacks = (
                f"The true representations may show as little as {max(change.shown, 0):.0%} of the change in {called}, "
                "so no prediction of them can be held to it. Use longer steps, or a representation that follows it."
            )
            checks.append(untestable(name, lacks, scope, "ours"))
        elif change.moves:
            fails = f"The predictions do not change {called} as the world does{when}"
            checks.append(
                check(
                    name,
                    change.captured,
                    ">=",
                    gates.captured,
                    origin="ours",
                    scope=scope,
                    measure="change captured",
                    form="percent",
                    fails=fails,
                    interval=change.interval,
                )
            )
        elif change.shown >= gates.shown_change and change.captured is not None and change.captured < gates.captured:
            lacks = (
                f"The predictions seem to miss the change in {called}, and the {change.units} test units in which it "
                "changes cannot settle that. Hold out more."
            )
            checks.append(untestable(name, lacks, scope, "ours"))
    if not checks:
        lacks = (
            f"No variable of the state is seen to change, by more than noise, in {gates.min_units} or more test units. "
            + (advice or "Hold out more, or use longer steps.")
        )
        checks.append(untestable(name, lacks, origin="ours"))
    return checks


def bounded_ratio(above: Floats, below: Floats, rows: Floats) -> Floats:
    """The ratio of two sums over `rows` rows, clipped to ±1e6, so that a divisor of zero or less gives no NaN."""
    return np.clip(above / np.maximum(below, _LEAST_DIVISOR * rows), -_LARGEST_RATIO, _LARGEST_RATIO)


def overall_ratio(terms: list[Floats]) -> float:
    """The `bounded_ratio` of three per-row terms (numerator, divisor and ones), each summed over all rows."""
    return float(bounded_ratio(*np.sum(terms, axis=1)))
