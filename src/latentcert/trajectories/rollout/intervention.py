"""The claim `intervention`: a model against a simulator's real branches, under actions that latentcert drew.

Nothing is learnt here. A square is estimated by the product of two independent repeats of a branch, in which the
world's own noise has a mean of zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.check import NOT_FINITE, ChecksAndMetrics, Metrics, check, untestable
from latentcert.checks.records import Check
from latentcert.checks.resampling import ratio_interval
from latentcert.checks.verdicts import Rule
from latentcert.inputs.episodes.matching import BRANCHES
from latentcert.inputs.forest import Forest
from latentcert.trajectories.learner import z_scores
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import Space, per_variable
from latentcert.trajectories.transitions import Transitions, actions_at
from latentcert.trajectories.trial import Subject

INTERVENTION = Rule(
    "intervention",
    "Under actions that latentcert drew, does the model move every variable as the simulator does, because of them?",
    "From the same starts under different drawn actions, the rollouts change and differ as the simulator's do.",
    "test",
    requires=("state_available",),
)

_WILD = 1e3
_ROUNDING = 1e-9
_SHOWN, _STILL = 4.0, 1e-4
_NOISE_SHARE, _EFFECT_SHARE = 0.2, 2 * 0.05**2
_MORE = "Their number is source.branches."

_ours = partial(check, origin="ours")


@dataclass(frozen=True)
class Branched:
    """What became of each start under two sequences of drawn actions, in the columns of a `Space`."""

    space: Space
    valid: Array
    """(starts, 2, repeats, horizon): whether the branch lasts to each step."""
    truth: Floats
    """(starts, 2, repeats, 1 + horizon, columns): the simulator's state, from the start on."""
    read: Floats
    """The same, as read from the true frames."""
    predicted: Floats
    """(starts, 2, horizon, columns): the state read from the model's frames. A wild answer is ±1,000."""

    @classmethod
    def of(cls, subject: Subject, space: Space, part: Bundle, history: int) -> Self:
        """Read a part's branches, and roll the subject out under their actions."""
        forest, rows = branch_forest(part), np.asarray(part.arrays[f"{BRANCHES}/rows"])
        valid = rows[..., history:] >= 0
        rows = np.maximum.accumulate(rows, axis=-1)  # Past its end, a branch repeats its last frame.
        needed, place = np.unique(rows[..., history - 1 :], return_inverse=True)
        place = place.reshape(*valid.shape[:3], -1)
        truth, read = space.embed(space.state.encode(forest.table[needed]))[place], subject.read(forest, needed)[place]
        longest = valid.sum(axis=3).argmax(axis=2)[:, :, None, None]
        futures = np.take_along_axis(rows, longest, axis=2)[:, :, 0, history:]
        # The same windows serve both sequences, so that a random model draws the same numbers for them.
        starts = Transitions(forest, rows[:, 0, 0, :history], futures[:, 0], valid[:, 0].max(axis=1))
        predicted = np.stack(
            [subject.roll(starts, actions_at(forest, each)) for each in futures.swapaxes(0, 1)], axis=1
        )
        return cls(space, valid, truth, read, np.clip(np.nan_to_num(predicted, nan=_WILD), -_WILD, _WILD))

    @cached_property
    def both(self) -> Array:
        """(starts, 1, repeats, horizon): whether a repeat lasts to each step under both sequences."""
        return self.valid[:, :1] & self.valid[:, 1:]

    @cached_property
    def noiseless(self) -> Array:
        """Which variables are the same in all the repeats of every branch."""
        apart = np.abs(self.truth - self.truth[:, :, :1])[..., 1:, :] > _ROUNDING
        return per_variable(apart[self.valid & self.valid[:, :, :1]].sum(axis=0), self.space.owner) == 0

    @property
    def exact(self) -> Array:
        """Which variables have no noise, in the world or in their reading, so that all their error is the model's."""
        both, read = self.valid & self.valid[:, :, :1], self.read[..., 1:, :]
        apart = per_variable(np.square(read - read[:, :, :1])[both].sum(axis=0), self.space.owner)
        moved = per_variable(np.square(read - self.read[..., :1, :])[both].sum(axis=0), self.space.owner)
        return self.noiseless & (apart <= _STILL * moved)

    @cached_property
    def unaffected(self) -> Array:
        """Which variables are the same under both sequences of actions, in every repeat."""
        apart = np.abs(self.truth[:, 0] - self.truth[:, 1])[..., 1:, :] > _ROUNDING
        return per_variable(apart[self.valid.all(axis=1)].sum(axis=0), self.space.owner) == 0


def branch_forest(part: Bundle) -> Forest:
    """A part's branches as a forest of their own."""
    return Forest(Bundle(part.under(BRANCHES), {"observations": part.tables[BRANCHES]}, part.facts), False)


def not_drawn() -> Check:
    """The only check of `intervention` without a simulator. It is a prerequisite, so the claim is NOT_TESTED."""
    fails = "A log cannot rule out a hidden cause of both action and outcome, and no simulator was given"
    advice = "Give simulator= to test under actions that latentcert draws."
    return _ours("drawn", 0, ">", 0, measure="starts with drawn actions", fails=fails, advice=advice, prerequisite=True)


def intervention_checks(branched: Branched, excusable: Array, gates: StateGates) -> ChecksAndMetrics:
    """`wild`, and for each variable `captured` and `effect_captured`, with their least shares as metrics.

    `excusable` marks the variables that need not be readable. One that the actions do not affect either is compared
    with its reading alone.
    """
    valid, space = branched.valid, branched.space
    wild = ((np.abs(branched.predicted).max(axis=3) >= _WILD) & valid.any(axis=2)).any(axis=1)
    fails = (
        f"From step {wild.any(axis=0).argmax() + 1}, the model answers drawn actions with NaN or a state far beyond "
        "any in the log"
    )
    checks = [_ours("wild", int(wild.any(axis=1).sum()), "==", 0, measure="starts with a wild answer", fails=fails)]
    metrics: Metrics = {"intervention.starts": len(valid), "intervention.repeats": valid.shape[2]}
    units = (valid.all(axis=1).sum(axis=1) > 1).sum(axis=0)
    if len(short := np.flatnonzero(units < gates.min_units)):
        lacks = (
            f"Only {units[short[0]]} starts of the simulator last to step {short[0] + 1} under both sequences of "
            f"actions, and {gates.min_units} are needed. Lower the horizon, or raise source.branches."
        )
        return [*checks, untestable("captured", lacks, origin="ours")], metrics
    for name, shares in _shares(branched, excusable & branched.unaffected, gates.tail):
        checks += [
            _share_check(name, space, shares[..., place], place, len(valid), gates) for place in range(len(space))
        ]
        metrics[f"intervention.{name}"] = float(shares[0].min())
    if branched.unaffected.all():
        lacks = "The drawn actions change no variable within the horizon. Give a state that they act on."
        checks.append(untestable("effect", lacks, origin="ours"))
    return checks, metrics


@dataclass(frozen=True)
class _Products:
    """Estimates of one kind of square, the change or the effect. Each array is (starts, horizon, variables)."""

    weight: Floats
    """The share of the pairs of repeats that last. Its last axis has one entry."""
    size: Floats
    """The square of what the world does on average."""
    noise: Floats
    """The variance of what it does."""

    @classmethod
    def of(cls, real: Floats, valid: Array, owner: Array) -> Self:
        """From what the world does in each repeat, (starts, sequences, repeats, horizon, columns)."""
        repeats, lasting = valid.shape[2], valid.sum(axis=2, keepdims=True)
        paired = (valid * (lasting - 1) / (repeats - 1))[..., None]
        size, whole = _products(real, valid, owner), per_variable((paired * np.square(real)).mean(axis=(1, 2)), owner)
        return cls(paired.mean(axis=(1, 2)), size, whole - size)

    def mean(self, values: Floats) -> Floats:
        """The mean (horizon, variables) over the starts that last."""
        return values.sum(axis=0) / self.weight.sum(axis=0)

    def raised(self, floor: Floats) -> Floats:
        """Each start's size, raised alike until their mean is at least the floor and a fifth of the noise."""
        size = self.mean(self.size)
        scale = np.maximum(size, np.maximum(floor, _NOISE_SHARE * self.mean(self.noise))) + 1e-18
        return self.size + self.weight * (scale - size)


def _products(values: Floats, valid: Array, owner: Array) -> Floats:
    """For each start, step and variable, the mean product of two different repeats, over pairs and sequences."""
    values, repeats = values * valid[..., None], valid.shape[2]
    pairs = np.square(values.sum(axis=2)) - np.square(values).sum(axis=2)
    return per_variable(pairs.mean(axis=1), owner) / (repeats * (repeats - 1))


def _shares(branched: Branched, unread: Array, tail: float) -> Iterator[tuple[str, Floats]]:
    """Yield each check's name with its shares, (4, horizon, variables).

    They are the value and the interval's two ends against the true state, and the upper end against its reading. An
    `unread` variable has only those against its reading.
    """
    owner, valid, both = branched.space.owner, branched.valid, branched.both
    real = (branched.truth[..., 1:, :] - branched.truth[..., :1, :]) * valid[..., None]
    change, effect = _Products.of(real, valid, owner), _Products.of(real[:, :1] - real[:, 1:], both, owner)
    of_change = change.raised(_still_floor(change, branched.noiseless))
    sizes = of_change, effect.raised(_EFFECT_SHARE * change.mean(of_change))
    # One far answer must not decide the interval, so a change is cut well beyond any real one.
    start, limit = branched.read[:, :, 0, :1], 3 * np.maximum(np.abs(real).max(axis=(0, 1, 2)), 1)
    predicted = start + np.clip(branched.predicted - start, -limit, limit)
    against = [_misses(branched, target, predicted) for target in (branched.truth, branched.read)]
    for name, size, *misses in zip(("captured", "effect_captured"), sizes, *against, strict=True):
        true, read = (1 - np.maximum(ratio_interval(miss, size, 2 * size[0].size, tail), 0) for miss in misses)
        value, high, low = np.where(unread, read, true)
        yield name, np.stack([value, low, high, read[1]])


def _still_floor(change: _Products, noiseless: Array) -> Floats:
    """What a variable is judged against at the steps where it is still: the size of those that move."""
    size = change.mean(change.size)
    largest, shown = size.max(axis=0), z_scores(change.size, np.arange(len(change.size))) > _SHOWN
    moves = np.where(noiseless, largest > _STILL * largest.max(), shown.any(axis=0))
    movers = size[:, moves].mean(axis=1, keepdims=True) if moves.any() else 0.0
    return np.where(~moves | (size < _STILL * largest), np.maximum(movers, 0.01 * largest), 0.0)


def _misses(branched: Branched, target: Floats, predicted: Floats) -> tuple[Floats, Floats]:
    """The model's squared miss of the target's change and of its effect, each (starts, horizon, variables)."""
    space, valid, both = branched.space, branched.valid, branched.both
    error = (target[..., 1:, :] - predicted[:, :, None]) * valid[..., None]
    # A misread start is no fault of the model, so what is left of it at each step is taken off.
    misread = (branched.truth - branched.read)[..., :1, :] * valid[..., None]
    together, alone = (per_variable((each * misread).sum(axis=(0, 1, 2)), space.owner) for each in (error, misread))
    carried = np.clip(together / np.maximum(alone, 1e-300), 0, 1)[:, space.owner]
    change = _products(error - carried * misread, valid, space.owner)
    effect = _products(error[:, :1] - error[:, 1:], both, space.owner)
    for place, quantity in enumerate(space.quantities):
        own = space.owner == place
        if quantity.kind == "label" and not branched.noiseless[place]:
            named = branched.predicted[..., own]
            if np.abs(space.rounded(place, named) - named).max() < _ROUNDING:
                regret = _regret(space, place, target[..., 1:, own], named, valid)
                change[..., place], effect[..., place] = regret.mean(axis=1), regret.sum(axis=1)
    return change, effect


def _regret(space: Space, place: int, real: Floats, named: Floats, valid: Array) -> Floats:
    """How much more often a named label is wrong than the commonest of the other repeats: (starts, 2, horizon).

    One label cannot be the mean of a random world, so it is wrong only where another would be right more often.
    """
    real, lasting = real * valid[..., None], valid.sum(axis=2, keepdims=True)
    # A tie goes to the model's label.
    commonest = space.rounded(place, real.sum(axis=2, keepdims=True) - real + 0.5 * named[:, :, None])
    gain = (np.square(real - named[:, :, None]) - np.square(real - commonest)).sum(axis=4)
    return (gain * valid * (lasting - 1) / (valid.shape[2] - 1)).mean(axis=2)


def _share_check(name: str, space: Space, shares: Floats, place: int, units: int, gates: StateGates) -> Check:
    """One variable's check at its first step that fails, or else at its worst step. `shares` is (4, horizon).

    It passes only against the true state, and fails only if it also does against the reading, whose faults are not
    the model's.
    """
    high = np.maximum(shares[2], shares[3])
    step = int((high < gates.captured).argmax() if (high < gates.captured).any() else shares[1].argmin())
    value, low, true_high = map(float, shares[:3, step])
    what = f"the change of {space.called(place)}" if name == "captured" else f"their effect on {space.called(place)}"
    miss = f"{np.sqrt(max(1 - value, 0)):.0%}"
    fails = f"At step {step + 1} under drawn actions, the model misses {what} by {miss} of its size"
    unshown = (
        f"At step {step + 1} under drawn actions, the model may agree with what is read from the true frames, but "
        f"that does not show {what}. See that the simulator's state has the log's units, log episodes with actions "
        "like the simulator's, or use a richer representation."
    )
    made = _ours(
        name,
        value,
        ">=",
        gates.captured,
        scope=space.scope(place) | {"step": str(step + 1)},
        measure="change captured" if name == "captured" else "effect captured",
        form="percent",
        fails=fails,
        lacks=unshown if true_high < gates.captured else NOT_FINITE,
        interval=(low, float(high[step])),
        units=units,
        unit="branched starts",
    )
    wants_more = made.passed is None and true_high >= gates.captured
    return made.model_copy(update={"note": f"{made.note} {_MORE}"}) if wants_more else made
