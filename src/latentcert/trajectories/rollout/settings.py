"""The settings of a rollout study, and the windows of frames that they select."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from latentcert.checks.arrays import Array, Floats, Rows
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError
from latentcert.inputs.fingerprints import mixed, row_keys
from latentcert.inputs.forest import Forest, roots_and_depths
from latentcert.method import Cell, Opened
from latentcert.study import ProtocolSettings
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.transitions import Transitions

MOST_STARTS_A_TREE = 64
_MOST_WINDOWS = 50_000


class RolloutProtocol(ProtocolSettings):
    """How a model is rolled out."""

    site: str | None = None
    """The site that the claims are about. Default: the only one, or the one whose probe does best on `dev`."""
    history: Annotated[int, Field(ge=1, le=256)] = 1
    """How many frames the model and the reader see."""
    horizon: Annotated[int, Field(ge=1, le=1_000)] = 10
    """How many steps are predicted from each start."""
    samples: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many rollouts of a random model are averaged. Default: enough to make its own noise small."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """If your own model saw none of the episodes: test them all, cross-fitting the challenger in these folds."""


class RolloutGates(StateGates):
    """The thresholds of the rollout claims."""


RolloutCell = Cell[RolloutProtocol, RolloutGates]
OpenedRollout = Opened[RolloutProtocol, RolloutGates]


@dataclass(frozen=True)
class OwnModels:
    """The user's own world model and readout, either of which may be absent."""

    model: Callable[[Array, Array, int], Array] | None = None
    """Frames (n, history, width), actions (n, history − 1 + k) as names or with an axis of components, and a seed
    → frames (n, k, width), which need not be finite."""
    readout: Callable[[Floats], Array] | None = None
    """Frames (n, width) → states (n, variables), in the user's own units and labels."""


def windows(forest: Forest, frames: int, most: int = _MOST_WINDOWS) -> Array:
    """The row numbers of runs of consecutive frames, (windows, frames), sampled evenly down to `most`."""
    ends, _ = _last_rows(forest, frames)
    return forest.lineage(ends[evenly_spaced(len(ends), most)], frames - 1)


def start_windows(forest: Forest, history: int, horizon: int, most: int) -> Array:
    """The row numbers of each start's context and the frames to predict, (starts, history + horizon).

    A long episode gives no more than 64 starts, so that it does not outweigh the others.
    """
    ends, roots = _last_rows(forest, history + horizon)
    trees = np.split(ends, np.flatnonzero(np.diff(roots)) + 1)
    ends = np.concatenate([tree[evenly_spaced(len(tree), MOST_STARTS_A_TREE)] for tree in trees])
    return forest.lineage(ends[evenly_spaced(len(ends), most)], history + horizon - 1)


def _last_rows(forest: Forest, frames: int) -> tuple[Array, Array]:
    """The rows at which a window of this many frames can end, ordered by tree and then time, and their roots."""
    roots, depths = roots_and_depths(forest.parent)
    order = np.lexsort((depths, roots))
    order = order[depths[order] >= frames - 1]
    return order, roots[order]


def units_with_starts(forest: Forest, protocol: RolloutProtocol) -> int:
    """The number of units that have an episode long enough for the history and the horizon."""
    ends, _ = _last_rows(forest, protocol.history + protocol.horizon)
    return len(np.unique(forest.units[ends]))


def require_starts(forest: Forest, protocol: RolloutProtocol, name: str) -> None:
    """Raise an `InputError` unless some episode of the part `name` is long enough for the history and horizon."""
    needed, longest = protocol.history + protocol.horizon, int(roots_and_depths(forest.parent)[1].max()) + 1
    if longest < needed:
        raise InputError(
            f"A history of {protocol.history} and a horizon of {protocol.horizon} need episodes of {needed} frames, "
            f"and the longest of {name} has {longest}. Lower their sum to {longest}, or record longer ones."
        )


def repeats(train: Forest, held: Transitions, site: str) -> Array:
    """Which held-out starts have exactly the context and actions of a training window, and so test nothing new."""
    names = () if train.inputs is not None else train.action_names

    def action_keys(windows: Transitions) -> Array:
        """A hash of each window's number of valid steps and of its actions."""
        forest = windows.forest
        actions = forest.action_codes(names).astype(np.uint64) if forest.inputs is None else row_keys(forest.inputs)
        return _joined(windows.valid.sum(axis=1).astype(np.uint64), actions[windows.rows[:, 1:]])

    def with_frames(windows: Transitions, keys: Array) -> Array:
        """These windows' keys, joined with a hash of their context frames."""
        rows, place = np.unique(windows.context, return_inverse=True)
        return _joined(keys, row_keys(Rows(windows.forest.at(site), rows))[place.reshape(windows.context.shape)])

    known = Transitions.of(train, held.context.shape[1], held.valid.shape[1], len(train))
    ours, theirs = action_keys(held), action_keys(known)
    # Frames may be wide, so they are read only where the actions agree.
    repeated, shared = np.isin(ours, theirs), np.isin(theirs, ours)
    if repeated.any():
        suspects = with_frames(held[repeated], ours[repeated])
        repeated[repeated.copy()] = np.isin(suspects, with_frames(known[shared], theirs[shared]))
    return repeated


def _joined(keys: Array, more: Array) -> Array:
    """A hash of each key and its row of further keys, in their order."""
    for column in more.T:
        keys = mixed(mixed(keys) + column + np.uint64(1))
    return keys
