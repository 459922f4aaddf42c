"""The checks of the planning certificate. Each is a pure function of the outcomes of attempts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import check, untestable
from latentcert.checks.reasons import failure_and_advice, number
from latentcert.checks.records import Check
from latentcert.checks.resampling import ratio_interval
from latentcert.trajectories.learner import unit_sums
from latentcert.trajectories.planning.settings import PlanningGates

ASK_FOR_SIMULATOR = "With simulator=, no stand-in is needed."
_PRECISION_OF_RETURNS = 0.15

_ours = partial(check, origin="ours")


@dataclass(frozen=True)
class Outcomes:
    """What the three planners achieved on each problem: 1 or 0 for a goal, or the return."""

    model: Floats
    reference: Floats
    blind: Floats
    units: Array
    has_goal: bool
    looks: int = 1
    """How many times the intervals may be looked at, over all the models. Each is widened for that."""
    unit: str = "problems"
    """What the independent units are called."""

    @property
    def gains(self) -> Floats:
        """The reference's gain over the blind planner, on each problem."""
        return self.reference - self.blind

    @property
    def usual_gain(self) -> float:
        """The size of such a gain where there is one: Σ gain² ÷ Σ |gain|. For goals, it is 1."""
        return float(np.square(self.gains).sum() / np.abs(self.gains).sum()) if self.gains.any() else 1.0

    def influences(self, relative: float) -> Floats:
        """How far each problem moves the model's share of the reference's gain, which is `relative`."""
        return (self.model - self.blind - relative * self.gains) / self.gains.sum()

    def precision(self, tolerance: float) -> float:
        """How far a result after one horizon may be off: the tolerance, or a share of the mean gain in return."""
        return tolerance if self.has_goal else _PRECISION_OF_RETURNS * max(float(self.gains.mean()), 0.0)


def share_interval(above: Floats, below: Floats, units: Array, size: float, looks: int = 1) -> tuple[float, ...]:
    """Σ above ÷ Σ below, and the ends of its interval over units, allowing for so many looks.

    Four made-up problems of this `size` join the interval, two won and two lost. Without them, a few problems that all
    went one way would seem to leave no doubt.
    """
    value = float(above.sum() / below.sum())
    won, tried = np.r_[unit_sums(above, units), 0, 0, size, size], np.r_[unit_sums(below, units), [size] * 4]
    centre, low, _ = map(float, ratio_interval(won, tried, looks))
    return value, min(low, value), max(2 * centre - low, value)


def separation_check(outcomes: Outcomes, gates: PlanningGates) -> Check:
    """`separation`: the reference's mean gain over the blind planner, in units of a usual gain, is over the gate."""
    units = len(np.unique(outcomes.units))
    if units < gates.min_units:
        lacks = (
            f"Only {units} independent {outcomes.unit} give a problem that needs planning, and {gates.min_units} are "
            "needed. Hold out more episodes, or longer ones, lower the tolerance, or allow more problems."
        )
        return untestable("separation", lacks, origin="ours")
    size = outcomes.usual_gain
    value, *ends = share_interval(
        outcomes.gains, np.full(len(outcomes.units), size), outcomes.units, size, outcomes.looks
    )
    best, blind = outcomes.reference.mean(), outcomes.blind.mean()
    found = f"reaches {best:.0%} of the goals, and a blind one {blind:.0%}"
    found = found if outcomes.has_goal else f"earns {number(best)}, and a blind one {number(blind)}"
    return _ours(
        "separation",
        value,
        ">=",
        gates.separation,
        measure="gain of the reference",
        form="percent",
        fails=f"The task does not tell planners apart: one with the true dynamics {found}",
        advice="Try another horizon or tolerance, or more protocol.candidates.",
        interval=(ends[0], ends[1]),
        units=units,
        unit=outcomes.unit,
    )


def relative_check(outcomes: Outcomes, gates: PlanningGates) -> Check:
    """`relative`: Σ (model − blind) ÷ Σ (reference − blind) is at least the gate."""
    if outcomes.gains.sum() <= 0:
        return untestable("relative", "The reference gains nothing over the blind planner.", origin="ours")
    gained, size = outcomes.model - outcomes.blind, outcomes.usual_gain
    value, low, high = share_interval(gained, outcomes.gains, outcomes.units, size, outcomes.looks)
    return _ours(
        "relative",
        value,
        ">=",
        gates.relative,
        measure="share of the reference's gain",
        form="percent",
        fails=scoreboard(outcomes),
        interval=(low, high),
        units=len(np.unique(outcomes.units)),
        unit=outcomes.unit,
    )


def scoreboard(outcomes: Outcomes) -> str:
    """The three planners' success, as a sentence without its full stop."""
    model, reference, blind = (each.mean() for each in (outcomes.model, outcomes.reference, outcomes.blind))
    if outcomes.has_goal:
        others = f"the true dynamics {reference:.0%}, and a blind planner {blind:.0%}"
        return f"The model reaches {model:.0%} of the goals, {others}"
    return (
        f"The model earns {number(model)}, the true dynamics {number(reference)}, and a blind planner {number(blind)}"
    )


def headline_checks(relative: Check, conditions: Sequence[Check]) -> list[Check]:
    """`relative`, if every condition for a fair trial holds. Otherwise, a placeholder that says which does not."""
    unmet = next((made for made in conditions if not made.passed), None)
    if unmet is None:
        return [relative]
    unmet = next((made for made in conditions if made.passed is False), unmet)
    why = " ".join(failure_and_advice([unmet])).strip() if unmet.passed is False else unmet.note
    return [untestable("relative", why, origin="ours")]


def is_settled(outcomes: Outcomes, gates: PlanningGates) -> bool:
    """Whether more problems are not needed: the task does not separate, or it does and `relative` is decided."""
    separates = separation_check(outcomes, gates).passed
    return separates is False or (separates is True and relative_check(outcomes, gates).passed is not None)


def following_check(
    name: str, within: Array, outcomes: Outcomes, gates: PlanningGates, fails: str, whose: str = ""
) -> Check:
    """`follows` or `agrees`: the share of the problems in which the stand-in is `within` its bound is over the gate."""
    value, low, high = share_interval(1.0 * within, np.ones(len(within)), outcomes.units, 1.0)
    made = _ours(
        name,
        value,
        ">=",
        gates.follows,
        scope={"planner": whose} if whose else {},
        measure={"follows": "share of logged paths followed", "agrees": "share of planned paths agreed on"}[name],
        form="percent",
        fails=fails,
        advice=ASK_FOR_SIMULATOR,
        interval=(low, high),
        units=len(np.unique(outcomes.units)),
        unit=outcomes.unit,
    )
    if not made.undecided:
        return made
    opening = f"{fails}." if value < gates.follows else "The stand-in is not yet shown to be right."
    return made.model_copy(update={"note": f"{opening} {made.note} {ASK_FOR_SIMULATOR}"})


def overlap_check(overlap: float, gates: PlanningGates) -> Check:
    """`overlap`: the state leaves enough of each logged action open for a fit to tell the action's effect."""
    fails = (
        "The log is too narrow for a stand-in: its actions are nearly a function of the state, as an expert's are, "
        "so it does not show what others would do"
    )
    advice = f"Log actions with noise in them. {ASK_FOR_SIMULATOR}"
    measure = "share of the actions that is open"
    return _ours("overlap", overlap, ">=", gates.overlap, measure=measure, form="percent", fails=fails, advice=advice)


def encoder_check(misfit: Floats, outcomes: Outcomes, gates: PlanningGates) -> Check:
    """`encoder_misfit`: the lower end of the interval of the problems' mean misfit is at most the gate.

    It can only refute, since loud noise in a frame makes the interval wide and does not make the fit wrong.
    """
    sums = unit_sums(np.column_stack([misfit, np.ones(len(misfit))]), outcomes.units)
    return _ours(
        "encoder_misfit",
        max(float(ratio_interval(sums[:, 0], sums[:, 1])[1]), 0.0),
        "<=",
        gates.encoder_misfit,
        measure="proven misfit of the encoder",
        form="percent",
        fails="The encoder is too intricate a function of the state to be fitted, so the model would see wrong frames",
        advice=f"Give encoder=, from states to latents, or log more episodes. {ASK_FOR_SIMULATOR}",
    )
