"""Putting a model on trial: roll it out from open and held-out starts, challenge it, and keep the held-out evidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.inputs.forest import Forest, roots_and_depths
from latentcert.trajectories.challenger import Challenge, Rollouts, challenge
from latentcert.trajectories.derived_actions import are_derived
from latentcert.trajectories.evidence import Evidence, Fold
from latentcert.trajectories.learner import GROUPS, HELD
from latentcert.trajectories.policy import Policy
from latentcert.trajectories.search import find_suspects
from latentcert.trajectories.space import Space, per_variable
from latentcert.trajectories.transitions import ActionCode, Transitions, actions_at

_MOST_STARTS, _LEAST_STARTS, _MOST_VALUES = 2_400, 400, 1_500_000
_WILD = 1e3
_FEW_UNITS, _SHORTEST_BLOCK = 10, 25


class Subject(Protocol):
    """What is on trial, with the reader of its frames."""

    def read(self, forest: Forest, rows: Array) -> Floats:
        """The state's columns (n, columns), as read from the true frames that end at these rows."""

    def leading(self, forest: Forest, rows: Array) -> Floats:
        """A few leading components (n, components) of the true frames that end at these rows."""

    def roll(self, transitions: Transitions, actions: Array | None) -> Floats:
        """The columns (starts, horizon, columns) predicted under these actions, or the logged. NaN once diverged."""


def most_starts(space: Space, horizon: int) -> int:
    """How many starts of the open splits, and of the held-out one, are rolled out. It bounds the memory."""
    return int(np.clip(_MOST_VALUES // (horizon * len(space.owner)), _LEAST_STARTS, _MOST_STARTS))


def try_model(
    subject: Subject,
    space: Space,
    open_parts: Sequence[Transitions],
    held: Transitions,
    captured: float,
    seed: int,
    folds: int | None = None,
) -> Evidence:
    """Roll the subject out from every start, fit the challenger on the open ones, and return the held-out evidence.

    With `folds`, the starts of all the parts are judged, each fold by a challenger that was fitted on the others.
    """
    parts = [*(part for part in open_parts if len(part)), held]
    code = ActionCode.of(parts[0].forest, np.flatnonzero(parts[0].forest.parent >= 0))
    units = np.concatenate(
        [units_of(part.forest, part.start, part.valid.shape[1]) + index * 2**40 for index, part in enumerate(parts)]
    )
    units = np.unique(units, return_inverse=True)[1]
    is_held = np.arange(len(units)) >= len(units) - len(held)
    groups, valid = np.where(is_held & (folds is None), HELD, units % GROUPS), np.vstack([part.valid for part in parts])
    seen = [_observed(subject, space, code, part) for part in parts]
    truth, read, actions, past = (np.concatenate(each) for each in zip(*seen, strict=True))
    known = np.concatenate([read[:, :-1], truth[:, :-1]], axis=2)
    policy = Policy.of(actions, known, valid, bool(code.names), units, groups, seed)
    others = np.split(code.decode(policy.others), np.cumsum([len(part) for part in parts])[:-1])
    predicted = np.concatenate([subject.roll(part, None) for part in parts])
    other = np.concatenate([subject.roll(part, theirs) for part, theirs in zip(parts, others, strict=True)])
    wild = valid & ~(np.maximum(np.abs(predicted), np.abs(other)).max(axis=2) < _WILD)
    predicted, other = (np.clip(np.nan_to_num(each, nan=_WILD), -_WILD, _WILD) for each in (predicted, other))
    taken = actions[:, -valid.shape[1] :]
    rollouts = Rollouts(space, units, groups, valid, truth, read, predicted, other, taken, past, policy)
    judged = []
    for fold in range(folds or 1):
        unseen = units % folds == fold if folds else is_held
        each = replace(rollouts, groups=np.where(unseen, HELD, units // (folds or 1) % GROUPS))
        found = challenge(each)
        judged.append(Fold(unseen, found, find_suspects(each, found, code, 1 - captured)))
    evidence = Evidence.of(
        rollouts, wild, judged, _missed_by_last_action(each, found), _excusable(each, found), _clocks(each)
    )
    return replace(evidence, overlap=0.0, derived=True) if are_derived(parts[0].forest) else evidence


def units_of(forest: Forest, rows: Array, horizon: int) -> Array:
    """The independent unit of each of these rows. A few long episodes are cut into blocks."""
    units, (roots, depths) = forest.units, roots_and_depths(forest.parent)
    if units.max(initial=0) >= _FEW_UNITS or len(np.unique(roots)) > units.max(initial=0):
        return units[rows]
    return (units * 2**20 + depths // max(_SHORTEST_BLOCK, 2 * horizon, len(forest) // 200))[rows]


def _observed(subject: Subject, space: Space, code: ActionCode, part: Transitions) -> tuple[Floats, ...]:
    """The logged and the read states from each start on, the coded actions from before it on, and its past."""
    forest, rows, earlier = part.forest, np.column_stack([part.start, part.future]), part.earlier
    needed, place = np.unique(rows, return_inverse=True)
    states, place = space.embed(space.state.encode(forest.table[needed])), place.reshape(rows.shape)
    actions = code(actions_at(forest, np.hstack([earlier, part.future])))
    actions[:, : earlier.shape[1]] *= (forest.parent[earlier] >= 0)[..., None]
    truth, read = states[place], subject.read(forest, needed)[place]
    last_change = truth[:, 0] - space.embed(space.state.encode(forest.table[earlier[:, -2]]))
    recent = actions[:, 1 : earlier.shape[1]].reshape(len(rows), -1)
    return truth, read, actions, np.hstack([last_change, recent, subject.leading(forest, part.start)])


def _missed_by_last_action(rollouts: Rollouts, found: Challenge) -> float:
    """The largest share, over the moving variables, of the squared step that a guess from the action alone misses."""
    rows, owner = rollouts.is_open, rollouts.space.owner
    action, (start, end) = rollouts.actions[rows, 0], rollouts.truth[rows, :2].swapaxes(0, 1)
    action = np.column_stack([action, np.ones(len(action))])
    missed = end - action @ np.linalg.lstsq(action, end)[0]
    missed, step = (per_variable(np.square(each).sum(axis=0), owner)[found.moves] for each in (missed, end - start))
    return float(min(1.0, (missed / np.maximum(step, 1e-300)).max())) if found.moves.any() else 1.0


def _excusable(rollouts: Rollouts, found: Challenge) -> Array:
    """Which variables are outside the claim if they cannot be read: still ones, clocks, and noise with no memory."""
    rows, owner = rollouts.is_open, rollouts.space.owner
    start, end = rollouts.truth[rows, :2].swapaxes(0, 1)
    known = np.column_stack([start, rollouts.actions[rows, 0], np.ones(len(start))])
    weights, _, rank, _ = np.linalg.lstsq(known, end)
    left, level = (per_variable(each.var(axis=0), owner) for each in (end - known @ weights, end))
    return ~found.moves | _clocks(rollouts) | (left > (0.98 - 2 * rank / len(start)) * level)


def _clocks(rollouts: Rollouts) -> Array:
    """Which variables change by the same amount in every step, beside others that do not."""
    owner, step = rollouts.space.owner, np.diff(rollouts.truth[rollouts.is_open, :2], axis=1)[:, 0]
    # Times that were stored as float32 tick unevenly in their last digits.
    ticks = per_variable(step.var(axis=0), owner) < 1e-6 * per_variable(np.square(step).mean(axis=0), owner)
    return ticks & (len(ticks) > 1)
