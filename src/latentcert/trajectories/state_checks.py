"""The checks on how a model moves the state. Each is a pure function of the held-out evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import NOT_FINITE, Metrics, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import ratio_interval
from latentcert.trajectories.availability import still_learning
from latentcert.trajectories.challenger import foreseen_changes
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.learner import unit_sums
from latentcert.trajectories.search import Suspect, miss_and_size
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import per_variable

_DECIDED_BY_ACTION = 0.04

_SUSPECTS = {
    "change": ("captured_in_part", "change captured there", "the model misses the change of {}"),
    "effect": ("effect_captured", "effect captured", "the model misses the actions' effect on {}"),
    "reading": ("shown_in_part", "change shown there", "the representation does not show the change of {}"),
    "unexplained": ("explained_in_part", "change explained there", "the model has an error in {}"),
}
"""For each kind of suspect: its check's name, what that measures, and what was found."""

_ours = partial(check, origin="ours")


@dataclass(frozen=True)
class Shares:
    """The share of the change that is captured, with its interval. Each array is (horizon, variables of the errors)."""

    value: Floats
    low: Floats
    high: Floats
    units: Array
    """(horizon,): how many units last to each step."""


def captured_shares(evidence: Evidence, gates: StateGates) -> Shares:
    """1 − miss / size for each step and variable, first of the model and then of the representation.

    The miss is what the challenger's correction proves. Where what it leaves is not shown to be the world's noise,
    the value and the interval's lower end count all of the error.
    """
    horizon, variables = evidence.valid.shape[1], len(evidence.space)
    owner = np.concatenate([evidence.space.owner, evidence.space.owner + variables])
    exact = np.concatenate([evidence.exact, np.zeros(variables, bool)])
    ends, units = np.empty((3, horizon, 2 * variables)), np.empty(horizon, np.int64)
    for step, rows in enumerate(evidence.valid.T):
        error, correction = evidence.errors[rows, step], evidence.correction[rows, step]
        size = per_variable(np.square(foreseen_changes(evidence.change[rows, step], correction)), owner)
        size = unit_sums(size + evidence.added[evidence.fold[rows], step], evidence.units[rows])
        share = partial(ratio_interval, below=size, tries=ends[0].size, tail=gates.tail)
        proven, whole = (
            np.array(share(unit_sums(per_variable(each, owner), evidence.units[rows])))
            for each in (correction * (2 * error - correction), np.square(error))
        )
        proven = np.where(exact, whole, proven)
        value, _, most = np.where(evidence.is_noise, np.minimum(proven, whole), whole)
        ends[:, step], units[step] = 1 - np.maximum([value, most, np.minimum(proven[1], value)], 0), len(size)
    ends[..., variables:][..., evidence.is_clock] = 1.0
    return Shares(ends[0], ends[1], ends[2], units)


def captured_checks(evidence: Evidence, shares: Shares, steps: Sequence[int], gates: StateGates) -> list[Check]:
    """`captured`: at each of these steps, the model's squared miss of a variable is under 1 − gate of its change."""
    places = range(len(evidence.space))
    return [_share_check("captured", evidence, shares, place, steps, gates) for place in places]


def shown_checks(evidence: Evidence, shares: Shares, unfinished: Array, gates: StateGates) -> list[Check]:
    """`shown`: the true frames show each variable's change, by the rule of `captured`. A clock has no such check.

    A reader that is `unfinished`, and would read a variable better with more data, cannot refute that.
    """
    variables, steps = len(evidence.space), range(len(shares.units))
    high = shares.high.copy()
    high[:, variables:][:, unfinished] = 1.0
    shares = Shares(shares.value, shares.low, high, shares.units)
    checks = [_share_check("shown", evidence, shares, variables + place, steps, gates) for place in range(variables)]
    return [
        made.model_copy(update={"note": still_learning(evidence.space.called(place))})
        if made.undecided and unfinished[place]
        else made
        for place, made in enumerate(checks)
        if not evidence.is_clock[place]
    ]


def _share_check(
    name: str, evidence: Evidence, shares: Shares, place: int, steps: Sequence[int], gates: StateGates
) -> Check:
    """One variable's check at its first step that fails, or else at its worst step."""
    variable = place % len(evidence.space)
    called, scope = evidence.space.called(variable), evidence.space.scope(variable)
    steps = list(steps)
    if short := [step for step in steps if shares.units[step] < gates.min_units]:
        lacks = (
            f"Only {shares.units[short[0]]} independent test units last to step {short[0] + 1}, and {gates.min_units} "
            "are needed. Hold out more episodes, or longer ones."
        )
        return untestable(name, lacks, scope, "ours")
    failing = [step for step in steps if shares.high[step, place] < gates.captured]
    step = failing[0] if failing else min(steps, key=lambda step: shares.low[step, place])
    value, low, high = (float(each[step, place]) for each in (shares.value, shares.low, shares.high))
    miss, lacks = f"{np.sqrt(max(1 - value, 0)):.0%}", NOT_FINITE
    if not evidence.moves[variable]:
        fails = f"Nothing foresees a change of {called}, yet by step {step + 1} {{}} it by {miss} of the others' change"
        fails = fails.format("the model moves" if name == "captured" else "its reading moves")
    elif name == "captured":
        fails = f"At step {step + 1} the model misses the change of {called} by {miss} of its size"
    else:
        fails = f"At step {step + 1} the representation does not show the change of {called}: it is off by {miss}"
    if value < gates.captured and not evidence.is_noise[place]:
        lacks = (
            f"{fails}. A learner accounts for only a part of that, and the rest is not shown to be the world's "
            "noise, so it may be the model's error. More episodes or a simulator would tell which."
        )
    return _ours(
        name,
        value,
        ">=",
        gates.captured,
        scope=scope | {"step": str(step + 1)},
        measure="change captured" if name == "captured" else "change shown",
        form="percent",
        fails=fails,
        lacks=lacks,
        interval=(low, high),
        units=int(shares.units[step]),
    )


def suspect_check(evidence: Evidence, suspect: Suspect, unfinished: Array, gates: StateGates) -> Check:
    """`captured` once more, where a search of the open starts found it wanting: in a part, or for the effect."""
    space, step, rows = evidence.space, suspect.step, suspect.inside
    own, of_reading = np.flatnonzero(space.owner == suspect.variable), suspect.what == "reading"
    error = evidence.errors[rows, step][:, own + len(space.owner) * of_reading]
    change, other, general = (
        x[rows, step][:, own] for x in (evidence.change, evidence.other_change, evidence.correction)
    )
    corrections = suspect.correction[rows], suspect.other_correction[rows]
    terms = miss_and_size(suspect.what, error, change + general * of_reading, other, *corrections)
    miss, size = (
        unit_sums(each.sum(axis=1) + more, evidence.units[rows])
        for each, more in zip(terms, (0, suspect.added), strict=True)
    )
    ratio, least, most = map(float, ratio_interval(miss, size, len(evidence.suspects), gates.tail))
    least = 0.0 if suspect.what == "unexplained" or (of_reading and unfinished[suspect.variable]) else least
    called, where = space.called(suspect.variable), f" where {suspect.where}" if suspect.where else ""
    name, measure, what = _SUSPECTS[suspect.what]
    what = what.format(called)
    scope = space.scope(suspect.variable) | {"step": str(step + 1)} | ({"where": suspect.where} if where else {})
    if len(miss) < 3:
        lacks = f"On the training episodes, at step {step + 1} {what}{where}. Under three test episodes go there."
        return untestable(name, f"{lacks} Hold out more that do.", scope, "ours")
    lacks = still_learning(called) if of_reading and unfinished[suspect.variable] else NOT_FINITE
    if suspect.what == "unexplained":
        lacks = (
            f"At step {step + 1}{where or ', from a few starts'}, {what} that is far larger than elsewhere, and "
            "large enough to hide a miss. A learner cannot account for it, so it may be the model's mistake or the "
            "world's noise. More such episodes would tell, as would rollout with a simulator, if you have one."
        )
    return _ours(
        name,
        1 - max(ratio, 0),
        ">=",
        gates.captured,
        scope=scope,
        measure=measure,
        form="percent",
        fails=f"At step {step + 1}{where}, {what} by {np.sqrt(max(ratio, 0)):.0%} of its size",
        interval=(1 - max(most, 0), 1 - max(least, 0)),
        units=len(miss),
        lacks=lacks,
    )


def wild_check(evidence: Evidence, steps: Sequence[int]) -> Check:
    """`wild`: no answer to the logged actions, or to plausible others, is NaN or far beyond any state."""
    wild = evidence.wild[:, list(steps)]
    count, first = int(wild.any(axis=1).sum()), list(steps)[int(wild.any(axis=0).argmax())] + 1
    fails = f"From step {first}, the model answers plausible actions with NaN or a state far beyond any in the log"
    return _ours("wild", count, "==", 0, measure="starts with a wild answer", fails=fails)


def effect_checks(evidence: Evidence, gates: StateGates) -> list[Check]:
    """`effect`: the actions' real effect over the predicted one lies between two gates.

    It is 1 + 2 Σ w (e − ḡ) Δ / Σ w Δ², where Δ is what the other actions change in the prediction, e the error, ḡ the
    mean of its two corrections, and w the precision of each step and variable.
    """
    if evidence.derived:
        lacks = (
            "The logged actions equal the state's change to the last bit, so they were worked out from the outcome, "
            "and show no effect of a command. Log what was commanded."
        )
        return [untestable("overlap", lacks, origin="ours")]
    if not evidence.overlap:
        lacks = (
            "The logged actions are not shown to be more than a function of the state and of earlier actions, so "
            "their effect cannot be told from the world's own course. Log actions with noise in them."
        )
        return [untestable("overlap", lacks, origin="ours")]
    if evidence.last_action < _DECIDED_BY_ACTION:
        lacks = "The last action alone decides the state, so copying it would pass. Use a state with a memory."
        return [untestable("last_action", lacks, origin="ours")]
    width = len(evidence.space.owner)
    weights = evidence.weights[evidence.fold][..., evidence.space.owner] * evidence.valid[..., None]
    shift = evidence.change - evidence.other_change
    error = evidence.errors[..., :width] - (evidence.correction[..., :width] + evidence.other_correction) / 2
    terms = [
        unit_sums((weights * shift * each).sum(axis=(1, 2)), evidence.units) for each in (shift + 2 * error, shift)
    ]
    unmoved = "The actions are not shown to move any variable. Log actions that do, or more episodes."
    if len(terms[0]) < gates.min_units or terms[1].sum() < 1e-9 * evidence.valid.sum():
        few = f"There are {len(terms[0])} independent test units, and {gates.min_units} are needed. Hold out more."
        return [untestable("effect", few if len(terms[0]) < gates.min_units else unmoved, origin="ours")]
    value, low, high = map(float, ratio_interval(terms[0], terms[1], tail=gates.tail))
    bound = partial(
        _ours, "effect", value, measure="real ÷ predicted effect", interval=(low, high), units=len(terms[0])
    )
    checks = [
        bound(
            ">=",
            gates.effect_low,
            scope={"bound": "lower"},
            fails="The world responds to the actions far less than the model does, or in another way",
        ),
        bound(
            "<=",
            gates.effect_high,
            scope={"bound": "upper"},
            fails="The world responds to the actions far more than the model does",
        ),
    ]
    return checks if evidence.acted else [*checks, untestable("effect", unmoved, origin="ours")]


def state_metrics(evidence: Evidence, shares: Shares, probes: Sequence[Check], effects: Sequence[Check]) -> Metrics:
    """The share captured at each step, overall and by variable, and the figures of the actions' effect.

    A variable counts for no more than its representation shows, or than a reading of it that does not pass, so that
    losing a variable never improves the figure.
    """
    space, count = evidence.space, len(evidence.space)
    captured = np.minimum(shares.value[:, :count], shares.value[:, count:])
    for place in range(count):
        own = (made for made in probes if made.name == "probe" and made.scope == space.scope(place))
        for made in (made for made in own if not made.passed):
            captured[:, place] = np.minimum(captured[:, place], made.value or 0.0)
    metrics: Metrics = {"overlap": evidence.overlap, "last_action": evidence.last_action}
    metrics["effect"] = next((made.value for made in effects if made.name == "effect"), None)
    for step in np.flatnonzero(shares.units):
        metrics["captured"] = metrics[f"captured.{step + 1}"] = captured[step].min()
        names = [quantity.name for quantity in space.quantities] if count > 1 else []
        metrics |= {f"captured.{step + 1}.{name}": captured[step, place] for place, name in enumerate(names)}
    return metrics
