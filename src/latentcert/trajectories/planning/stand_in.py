"""A stand-in for the world: dynamics, rewards and endings fitted on the log's true states."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced, stable_hash
from latentcert.inputs.forest import REWARD, TERMINATED, Forest
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.network import MOST_ROWS, Examples, Network
from latentcert.trajectories.planning.task import Task
from latentcert.trajectories.space import Space
from latentcert.trajectories.trial import units_of

_UPDATES = {"change": 2_400, "reward": 1_200, "ending": 1_200}
_BLOCK = 2_048
"""Rows are stepped in blocks that stay in the processor's cache."""


class Dynamics(Protocol):
    """A world whose states are rows of numbers, and can be stepped many at once."""

    def step(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """The next states, the rewards, and whether each episode ends there."""

    def result(self, states: Array) -> Floats:
        """The goal's variables of these states."""


@dataclass(frozen=True)
class StandIn:
    """Fitted dynamics on the columns of a `Space`."""

    space: Space
    actions: ActionSet
    task: Task
    networks: Mapping[str, Network]
    """`change`, and where the task has them, `reward` and `ending`."""
    rewards: tuple[float, float] = (0.0, 0.0)
    """The least and the most that the log ever earns in a step. A planner would seek out any fit that promised more."""

    def step(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """The next states, the rewards, and whether each episode ends there."""
        inputs = np.hstack([states, self.actions.features(actions)], dtype=np.float32)
        following = states + self.networks["change"](inputs)
        if any(quantity.kind != "number" for quantity in self.space.quantities):
            following = self.space.embed(self.space.nearest(following))
        reward, ending = self.networks.get("reward"), self.networks.get("ending")
        return (
            following,
            np.clip(reward(np.hstack([inputs, following]))[:, 0], *self.rewards) if reward else np.zeros(len(states)),
            ending(following)[:, 0] > 0 if ending else np.zeros(len(states), bool),
        )

    def result(self, states: Array) -> Floats:
        """The goal's variables of these states."""
        return self.task.result(self.space.nearest(states))


def carry_out(
    dynamics: Dynamics, task: Task, states: Array, plans: Array, lengths: Array | None = None
) -> tuple[Floats, Array]:
    """The result of each plan (n, steps, ...), or of its first `lengths` steps, and the states after each step."""
    results, trails = [], []
    for block in (slice(first, first + _BLOCK) for first in range(0, len(states), _BLOCK)):
        now, trail = states[block], []
        earned, going = np.zeros(len(now)), np.ones(len(now), bool)
        for step, actions in enumerate(plans[block].swapaxes(0, 1)):
            going &= True if lengths is None else step < lengths[block]
            following, rewards, ended = dynamics.step(now, actions)
            now = following if going.all() else np.where(going[:, None], following, now)
            earned, going = earned + rewards * going, going & ~ended
            trail.append(now)
        results.append(dynamics.result(now) if task.has_goal else earned[:, None])
        trails.append(np.stack(trail, axis=1))
    return np.concatenate(results), np.concatenate(trails)


def state_columns_at(space: Space, forest: Forest, rows: Array) -> Floats:
    """The columns of the true states at these rows."""
    return space.embed(space.state.encode(forest.table[rows]))


@dataclass(frozen=True)
class LoggedSteps:
    """An even sample of a split's steps, as a stand-in is fitted on them."""

    rows: Array
    """The row that each step leads to."""
    units: Array
    before: Floats
    actions: Array
    after: Floats

    @classmethod
    def of(cls, forest: Forest, space: Space, actions: ActionSet) -> "LoggedSteps":
        """The steps of a forest."""
        steps = forest.ordinary_walks(1)
        starts, ends = steps[evenly_spaced(len(steps), MOST_ROWS)].T
        before, after = (state_columns_at(space, forest, rows) for rows in (starts, ends))
        return cls(ends, units_of(forest, starts, 1), before, actions.logged(forest, ends), after)


def stand_in_examples(
    train: Forest, dev: Forest, space: Space, actions: ActionSet, task: Task, seed: int
) -> dict[str, Examples]:
    """What each network of the stand-in is fitted on, and each of its twin, which sees half of the episodes."""

    def by_network(forest: Forest, steps: LoggedSteps) -> dict[str, tuple[Array, Array]]:
        """The inputs and targets of each network, for one split."""
        inputs, table = np.hstack([steps.before, actions.features(steps.actions)]), forest.table[steps.rows]
        found = {"change": (inputs, steps.after - steps.before)}
        if not task.has_goal:
            found["reward"] = np.hstack([inputs, steps.after]), table[REWARD].to_numpy()[:, None]
        if train.has(TERMINATED) and train.table[TERMINATED].any():
            found["ending"] = steps.after, table[TERMINATED].to_numpy()[:, None]
        return found

    steps = LoggedSteps.of(train, space, actions)
    fitting, choosing = by_network(train, steps), by_network(dev, LoggedSteps.of(dev, space, actions))
    half = np.unique(steps.units, return_inverse=True)[1] % 2 == 0
    return {
        f"{which}/{name}": Examples(x[rows], y[rows], *choosing[name], _UPDATES[name], stable_hash(seed, which, name))
        for which, rows in (("stand_in", np.ones(len(half), bool)), ("twin", half))
        for name, (x, y) in fitting.items()
    }
