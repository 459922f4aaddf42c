"""The challenger: a learner that tries to correct a model's rollouts, and so tells its mistakes from the world's noise.

A model is compared with what is read from the true frames, and that reading with the logged truth. Both errors are
kept side by side: the first half of the columns is the model's, and the second half the representation's.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.trajectories.learner import HELD, Inputs, Learner, twins_agree, z_scores
from latentcert.trajectories.policy import Policy
from latentcert.trajectories.space import Space, per_variable

_NEGLIGIBLE = 2e-3
"""A squared error under this share of the change is too small to matter, even within a twentieth of the starts."""
_SHOWN, _SURE_GROWTH = 4.0, 1.5
_NOISY, _SWAMPING, _STILL_LEARNING = 0.01, 0.25, 0.02
_STILL, _LARGEST_CHANGE = 1e-4, 6.0
_NOISE_SHARE, _FORESEEN = 0.2, 0.1
EFFECT_SHARE = 2 * 0.05**2
"""The least share of the squared change that a squared effect is judged against."""
_LEAST_ROWS_FOR_NOISE = 150
_MOST_ACTION_COLUMNS = 64
_MOST_PAIRED = 6
_LOUDER, _SURELY_LOUDER = 2.0, 2.5
LARGEST_MISREADING = 4.0
"""The most that one row's squared misreading counts for in the check `probe`."""


@dataclass(frozen=True)
class Rollouts:
    """A model's rollouts from open and held-out starts beside what happened, in the columns of a `Space`."""

    space: Space
    units: Array
    groups: Array
    """Each start's group for cross-fitting, or `HELD`."""
    valid: Array
    """(starts, horizon): whether the episode lasts to each step."""
    truth: Floats
    """(starts, 1 + horizon, columns): the logged state, from the start on."""
    read: Floats
    """The same, as read from the true frames."""
    predicted: Floats
    """(starts, horizon, columns): the state read from the model's frames."""
    other: Floats
    """The same, under the policy's other actions."""
    actions: Floats
    """(starts, horizon, action columns)"""
    past: Floats
    """What else was known at each start, in order: the last change, the last actions, and leading components."""
    policy: Policy

    @property
    def is_open(self) -> Array:
        """Which starts a fit may see."""
        return self.groups != HELD

    @cached_property
    def owner(self) -> Array:
        """The variable of each column of errors. Those of the representation are counted after the model's."""
        return np.concatenate([self.space.owner, self.space.owner + len(self.space)])

    def open_mean(self, values: Floats) -> Floats:
        """The mean of (starts, horizon, ...) values over the open starts that last to each step."""
        weights = self.valid * self.is_open[:, None]
        return np.einsum("nk,nk...->k...", weights / np.maximum(weights.sum(axis=0), 1), values)


@dataclass(frozen=True)
class Bounds:
    """How errors are bounded, so that one row decides nothing, and freed of what a misread start explains."""

    limit: Floats
    """(horizon, columns): the largest change that a model is taken to predict."""
    glitch: Floats
    """(1 + horizon, columns): the largest gap between the logged truth and its reading that counts."""
    start: Floats
    """(2, columns): the range in which that gap is held at the start."""
    carried: Floats
    """(horizon, columns of the errors): how much of that gap each later error still holds."""
    level: Floats
    """(horizon, 1 + columns, columns): the reader's own bias, as a linear function of the start."""

    @classmethod
    def of(cls, rollouts: Rollouts) -> Self:
        """Choose the bounds on the open starts."""
        read, is_open, width = rollouts.read, rollouts.is_open, rollouts.read.shape[2]
        # A model's change is cut only far beyond any real one, since cutting the world's own would bias its mean.
        real, gap = np.abs(read[is_open, 1:] - read[is_open, :1]), (rollouts.truth - read)[is_open]
        limit = 3 * np.maximum(real.max(axis=0), np.sqrt(np.square(real).mean(axis=0)).max(axis=1, keepdims=True))
        glitch = np.maximum(3 * np.quantile(np.abs(gap), 0.975, axis=0), limit.min(axis=0))
        start = np.quantile(np.clip(gap[:, 0], -glitch[0], glitch[0]), [0.01, 0.99], axis=0)
        bounds = cls(limit, glitch, start, np.zeros((len(limit), 2 * width)), np.zeros((len(limit), 1 + width, width)))
        errors, misread = bounds.errors(rollouts), np.tile(np.clip(rollouts.truth[:, 0] - read[:, 0], *start), 2)
        known = np.column_stack([np.ones(len(read)), read[:, 0]])
        for step, rows in enumerate((rollouts.valid & is_open[:, None]).T):
            error, gaps, x = errors[rows, step], misread[rows], known[rows]
            together, alone = (per_variable((each * gaps).sum(axis=0), rollouts.owner) for each in (error, gaps))
            bounds.carried[step] = np.clip(together / np.maximum(alone, 1e-300), 0, 1)[rollouts.owner]
            gram = x.T @ x + (1e-3 * len(x) + 1e-9) * np.eye(1 + width)
            bounds.level[step] = np.linalg.solve(gram, x.T @ (error - gaps * bounds.carried[step])[:, width:])
        return bounds

    def change(self, rollouts: Rollouts, predicted: Floats) -> Floats:
        """How far these predictions move the state from each start's reading."""
        return np.clip(predicted - rollouts.read[:, :1], -self.limit, self.limit)

    def errors(self, rollouts: Rollouts) -> Floats:
        """The model's errors and then the representation's, which are zero past the end of an episode."""
        read, gap = rollouts.read, rollouts.truth - rollouts.read
        of_model = read[:, 1:] - read[:, :1] - self.change(rollouts, rollouts.predicted)
        bias = self.level[:, 0] + (read[:, 0] @ self.level[:, 1:]).swapaxes(0, 1)
        errors = np.concatenate([of_model, np.clip(gap, -self.glitch, self.glitch)[:, 1:] - bias], axis=2)
        errors -= np.tile(np.clip(gap[:, :1], *self.start), 2) * self.carried
        return errors * rollouts.valid[..., None]


@dataclass(frozen=True)
class Challenge:
    """What the challenger made of some rollouts. Arrays over starts are (starts, horizon, columns)."""

    bounds: Bounds
    errors: Floats
    """The model's and then the representation's."""
    change: Floats
    """The model's change from the start, under the logged actions and then under the others."""
    other_change: Floats
    correction: Floats
    """The challenger's prediction of each error."""
    other_correction: Floats
    """Its prediction of the model's errors under the other actions."""
    is_noise: Array
    """For each variable of the errors, whether what the challenger leaves is shown to be the world's own."""
    is_calm: bool
    """Whether single steps have next to no noise, so that what grows later is the model's own."""
    leaks: bool
    """Whether the policy reacts to a noisy world, so that later actions give that noise away."""
    confounded: bool
    """Whether it reacts to noise that is small beside the change but not beside the actions' effect."""
    moves: Array
    """For each variable, whether any of its change can be foreseen."""
    size: Floats
    """(horizon, variables of the errors): the mean squared change that is foreseen on the open starts."""
    noise: Floats
    """The same for the squared error that the challenger leaves."""
    scale: Floats
    """What a miss is judged against: that size, or more for a variable that is still or mostly noise."""
    effect_scale: Floats
    """(horizon, variables): the same for the actions' effect. It is infinite where they are not shown to have one."""


def top_up(size: Floats, scale: Floats) -> Floats:
    """What brings a size up to its scale. It is never quite zero, as held-out starts may foresee no change."""
    return np.maximum(scale - size, 1e-6 * scale)


def challenge(rollouts: Rollouts) -> Challenge:
    """Fit the challenger on the open starts, and predict the errors of all of them."""
    owner, variables, horizon = rollouts.space.owner, len(rollouts.space), rollouts.valid.shape[1]
    bounds = Bounds.of(rollouts)
    errors = bounds.errors(rollouts)
    change, other_change = (bounds.change(rollouts, each) for each in (rollouts.predicted, rollouts.other))
    correction, other_correction = np.zeros_like(errors), np.zeros_like(change)
    moved = rollouts.open_mean(per_variable(np.square(rollouts.read[:, 1:] - rollouts.read[:, :1]), owner))
    effect = rollouts.open_mean(per_variable(np.square(change - other_change), owner))
    scale = np.where(moved > _STILL * moved.max(axis=1, keepdims=True), moved, moved.max(axis=1, keepdims=True))
    least = np.hstack([np.minimum(scale, np.maximum(effect, EFFECT_SHARE * scale)), scale])
    wanted = rollouts.open_mean(per_variable(np.square(errors), rollouts.owner)) > _NEGLIGIBLE * least
    is_noise, leaks = np.full(2 * variables, rollouts.is_open.sum() >= _LEAST_ROWS_FOR_NOISE), False
    confounded = is_calm = False
    for step in range(horizon):
        rows, flexible = rollouts.valid[:, step], step in searched_steps(horizon)
        groups = np.where(rows, rollouts.groups, HELD)
        ours, theirs = (
            _inputs(rollouts, step, *each, leaks, flexible)
            for each in (
                (change, rollouts.actions, rollouts.policy.surprises),
                (other_change, rollouts.policy.others, rollouts.policy.other_surprises),
            )
        )
        fit = Learner.of(ours, errors[:, step], rollouts.owner, rollouts.units, groups, wanted[step], trees=step == 0)
        correction[:, step], other_correction[:, step] = fit(ours, groups), fit(theirs, groups)[:, : len(owner)]
        if step == 0:
            left = per_variable(np.square(errors[:, 0] - correction[:, 0]), rollouts.owner)[rollouts.is_open]
            noisy = left.mean(axis=0) > _NOISY * np.tile(scale[0], 2)
            noisy[:variables] = noisy[:variables].any()
            is_calm = not noisy[0]
            leaks = rollouts.policy.follows_state and not is_calm
            swamps = (left.mean(axis=0) > _SWAMPING * least[0])[:variables].any()
            confounded = rollouts.policy.follows_state and not leaks and bool(swamps)
            is_noise &= ~_recurs(rollouts, ours, errors[:, 0] - correction[:, 0])
        # Whether a world is random shows in single steps, where the challenger is strongest.
        is_noise &= (fit.growth < _STILL_LEARNING) | (fit.growth_z < _SURE_GROWTH) | (noisy & (step > 0))
    for place in range(variables):
        own = slice(*np.searchsorted(owner, [place, place + 1]))
        for each, predicted in ((correction, rollouts.predicted), (other_correction, rollouts.other)):
            round_to_label(rollouts.space, place, each[..., own], predicted[..., own])
    is_noise[:variables] &= ~_louder_when_held(rollouts, (errors - correction)[..., : len(owner)])
    sizes = _sizes(rollouts, errors, change, other_change, correction, other_correction)
    found = (errors, change, other_change, correction, other_correction, is_noise, is_calm, leaks, confounded)
    return Challenge(bounds, *found, *sizes)


def _recurs(rollouts: Rollouts, inputs: Inputs, left: Floats) -> Array:
    """For each variable of the errors, whether what is `left` of a step comes back with its start and action."""
    rows = rollouts.is_open
    # Rare jumps leave the same small offset on all the other rows, which is no sign of a function.
    agree = partial(twins_agree, left=left[rows], owner=rollouts.owner, units=rollouts.units[rows], least=0.5)
    return np.any([agree(view[rows]) for view in inputs.local[:2]], axis=0)


def _louder_when_held(rollouts: Rollouts, left: Floats) -> Array:
    """For each variable, whether far more is `left` on the held-out starts, as with a model that learnt the others.

    The world's noise is the same on both. This only ever withdraws an excuse, so it cannot help a model to pass.
    """
    squares, held = per_variable(np.square(left), rollouts.space.owner), ~rollouts.is_open
    excess = (squares - _LOUDER * rollouts.open_mean(squares)) * rollouts.valid[..., None]
    return np.any(z_scores(excess[held], rollouts.units[held]) > _SURELY_LOUDER, axis=0)


def jitter(rollouts: Rollouts, found: Challenge) -> Floats:
    """For each variable, the variance of the noise in the logged truth itself, or 0 where none is shown.

    Such noise moves the log in one step and takes that back in the next, while the reading does neither. Noise in the
    representation leaves the log alone, and a real change is not taken back unforeseen.
    """
    space, gap = rollouts.space, rollouts.truth[:, :2] - rollouts.read[:, :2]
    last_change = rollouts.past[:, : len(space.owner)]
    rows = rollouts.is_open & last_change.any(axis=1)
    if not rows.any():
        return np.zeros(len(space))
    taken_back = per_variable(last_change * (gap[:, 0] - gap[:, 1]), space.owner)[rows]
    taken_back = np.clip(taken_back, -LARGEST_MISREADING, LARGEST_MISREADING)
    variance = np.minimum(taken_back.mean(axis=0), found.noise[0, len(space) :])
    is_shown = (z_scores(taken_back, rollouts.units[rows]) > _SHOWN) & (variance > _NOISY)
    return variance * is_shown * [quantity.kind != "label" for quantity in space.quantities]


def round_to_label(space: Space, place: int, correction: Floats, predicted: Floats) -> None:
    """If this quantity is a label and each prediction names one, make each corrected prediction a label too, in place.

    One label cannot be the mean of a random world, so it is wrong only where another would be right more often.
    """
    is_label = space.quantities[place].kind == "label"
    if is_label and correction.any() and np.abs(space.rounded(place, predicted) - predicted).max() < 1e-9:
        correction[:] = space.rounded(place, predicted + correction) - predicted


def searched_steps(horizon: int) -> list[int]:
    """The steps, counted from 0, at which the dearer learners and searches are run: the first two and the last."""
    return sorted({0, min(1, horizon - 1), horizon - 1})


def start_pairs(space: Space) -> list[tuple[int, int]]:
    """The pairs of numbers whose difference a tree may split on, since contact lies along a diagonal."""
    numbers = [place for place, quantity in enumerate(space.quantities) if quantity.kind == "number"]
    return list(combinations(numbers, 2)) if len(numbers) <= _MOST_PAIRED else []


def pair_differences(rollouts: Rollouts) -> Floats:
    """(starts, pairs): the difference at the start within each of `start_pairs`, in the user's units."""
    space, pairs = rollouts.space, start_pairs(rollouts.space)

    def given(place: int) -> Floats:
        """One number's reading at each start, in the user's units."""
        variable = space.state.variables[space.quantities[place].variables[0]]
        return variable.decode(rollouts.read[:, 0, np.argmax(space.owner == place)])

    return np.column_stack([np.empty((len(rollouts.units), 0)), *(given(a) - given(b) for a, b in pairs)])


def _inputs(
    rollouts: Rollouts, step: int, change: Floats, actions: Floats, surprises: Floats, leaks: bool, flexible: bool
) -> Inputs:
    """What the challenger is shown for one step: the start, the actions so far, and the model's own prediction.

    Where a policy reacts to a noisy world, later actions give the noise away, and so does a prediction made from them.
    It is then shown only their surprises, and the prediction for the first step.
    """
    start, seen = rollouts.read[:, 0], 0 if leaks else step
    taken = np.concatenate([actions[:, :1], (surprises if leaks else actions)[:, 1 : step + 1]], axis=1)
    total, ends = taken.sum(axis=1) / np.sqrt(step + 1), taken[:, sorted({0, step})].reshape(len(start), -1)
    each = taken.reshape(len(start), -1) if taken[0].size <= _MOST_ACTION_COLUMNS else np.hstack([ends, total])
    own = change[:, seen]
    linear = np.hstack([start, rollouts.truth[:, 0], rollouts.past, each, own, change[:, max(seen - 1, 0)]])
    if not flexible:
        return Inputs(np.tile(own, 2), linear)
    size = np.sqrt(np.square(own[rollouts.is_open]).mean(axis=0).max()) or 1.0
    local = [start, np.hstack([start, actions[:, 0] if leaks else total])]
    if step == 0:
        misread = np.abs(per_variable(np.square(rollouts.truth[:, 0] - start), rollouts.space.owner))
        pairs = pair_differences(rollouts)
        local.append(np.hstack([local[-1], own / size, pairs / (pairs[rollouts.is_open].std(axis=0) + 1e-12), misread]))
    return Inputs(np.tile(own, 2), linear, local)


def foreseen_changes(change: Floats, correction: Floats) -> Floats:
    """The change that the corrected model foresees: in the reading, and then in the logged truth."""
    width = change.shape[-1]
    in_reading = change + correction[..., :width]
    return np.concatenate([in_reading, in_reading + correction[..., width:]], axis=-1)


def _foreseen_in_log(rollouts: Rollouts, step: Floats, wanted: Array) -> Array:
    """For each `wanted` variable, whether its next `step` can be predicted from the logged state and action alone.

    This finds a variable that moves but is missing from the representation. A pull towards the variable's own mean
    does not count, since noise with no memory has that too.
    """
    start, owner, groups = rollouts.truth[:, 0], rollouts.space.owner, rollouts.groups
    known = np.hstack([start, rollouts.actions[:, 0]])
    inputs, wanted = Inputs(start, known, [known]), wanted & (per_variable(step.var(axis=0), owner) > 0)
    fit = Learner.of(inputs, step, owner, rollouts.units, groups, wanted, trees=False)
    pull = sum(term(inputs, groups) for term in fit.terms if term.view == 0)
    left, before = (np.square(step - each)[rollouts.is_open].sum(axis=0) for each in (fit(inputs, groups), pull))
    return per_variable(left, owner) < (1 - _FORESEEN) * per_variable(before, owner)


def _sizes(
    rollouts: Rollouts, errors: Floats, change: Floats, other: Floats, correction: Floats, other_correction: Floats
) -> tuple[Array, Floats, Floats, Floats, Floats]:
    """From the open starts, the last five fields of a `Challenge`."""
    owner, variables, width, is_open = rollouts.space.owner, len(rollouts.space), change.shape[2], rollouts.is_open
    foreseen, left = foreseen_changes(change, correction), errors - correction
    effect = foreseen[..., :width] - other - other_correction
    size, noise = (rollouts.open_mean(per_variable(np.square(each), rollouts.owner)) for each in (foreseen, left))

    def borne_out(real: Floats, expected: Floats) -> Array:
        """For each step and variable, whether the real values go with the expected ones: surely, or very closely."""
        agreement, *squares = (
            (per_variable(a * b, owner) * rollouts.valid[..., None])[is_open]
            for a, b in ((real, expected), (real, real), (expected, expected))
        )
        # A variable that moves in few episodes cannot reach many standard errors, however well it is foreseen.
        close = agreement.sum(axis=0) > 0.5 * np.sqrt(squares[0].sum(axis=0) * squares[1].sum(axis=0))
        return z_scores(agreement, rollouts.units[is_open]) > np.where(close, _SHOWN / 2, _SHOWN)

    logged = np.clip(rollouts.truth[:, 1:] - rollouts.truth[:, :1], -_LARGEST_CHANGE, _LARGEST_CHANGE)
    moves = np.asarray(borne_out(logged, foreseen[..., width:]).any(axis=0))
    moves |= _foreseen_in_log(rollouts, logged[:, 0], ~moves)
    movers = size[:, variables:][:, moves].mean(axis=1, keepdims=True) if moves.any() else 0.0
    # A variable may be still at one step alone, as every one is at first under a delay.
    largest = np.tile(size[:, variables:].max(axis=0), 2)
    still = ~np.tile(moves, 2) | (size < _STILL * largest)
    floor = np.where(still, np.maximum(movers, 0.01 * largest), 0.0)
    scale = np.maximum(size, np.maximum(floor, _NOISE_SHARE * noise)) + 1e-18
    effect_scale = np.maximum(
        rollouts.open_mean(per_variable(np.square(effect), owner)), EFFECT_SHARE * scale[:, :variables]
    )
    acted = borne_out(left[..., :width] + effect, effect)
    return moves, size, noise, scale, np.where(acted, effect_scale, np.inf)
