"""Planning from logs alone: problems from held-out episodes, attempted in a stand-in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.resampling import stream
from latentcert.inputs.forest import REWARD, TERMINATED, Forest
from latentcert.stored.digests import array_digest
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.encoding import FittedEncoder, Residuals
from latentcert.trajectories.planning.loop import Scene, need_planning
from latentcert.trajectories.planning.settings import PlanningProtocol
from latentcert.trajectories.planning.stand_in import Dynamics, StandIn, carry_out, state_columns_at
from latentcert.trajectories.planning.task import Problems, Task
from latentcert.trajectories.space import Space
from latentcert.trajectories.transitions import Transitions
from latentcert.trajectories.trial import units_of

Encode = Callable[[Array], Array]
"""States (n, columns) → their frames (n, width)."""

_MOST_WINDOWS, _TRIED = 50_000, 10


def whole_windows(forest: Forest, space: Space | None, task: Task, protocol: PlanningProtocol) -> Transitions:
    """A forest's windows that may be problems: a goal lies beyond the tolerance, and a return is logged to its end."""
    windows = Transitions.of(forest, protocol.history, protocol.horizon, _MOST_WINDOWS)
    whole = windows.valid[:, -1].copy()
    if space is not None and task.has_goal:
        results = task.result(space.state.encode(forest.table))
        whole &= task.distance(results[windows.start], results[windows.future[:, -1]]) > task.tolerance
    elif forest.has(TERMINATED):
        whole |= forest.table[TERMINATED].to_numpy()[windows.future[:, -1]]
    return windows[whole]


def logged_problems(windows: Transitions, site: str, space: Space | None, task: Task, actions: ActionSet) -> Problems:
    """A problem for each window. Its origin is the row of its start."""
    forest, ends, frames = windows.forest, windows.future[:, -1], windows.forest.at(site)
    if space is not None and task.has_goal:
        start, target = (task.result(space.state.encode(forest.table[rows])) for rows in (windows.start, ends))
    else:
        target = (forest.table[REWARD].to_numpy()[windows.future] * windows.valid).sum(axis=1, keepdims=True)
        start = np.zeros_like(target)
    ids = forest.table["id"].gather(windows.start).to_numpy()
    past, plan = (actions.logged(forest, rows) for rows in (windows.context[:, 1:], windows.future))
    units = units_of(forest, windows.start, windows.valid.shape[1])
    return Problems(ids, units, windows.start, frames[windows.context], past, plan, start, target, frames[ends])


@dataclass(frozen=True)
class LoggedWorld:
    """A stand-in, with the held-out episodes that its problems come from."""

    task: Task
    actions: ActionSet
    stand_in: StandIn
    encode: Encode
    held: Forest
    site: str
    protocol: PlanningProtocol
    seed: int

    def problems(self, counts: Sequence[int]) -> Iterator[Problems]:
        """Yield problems in a random order in which the episodes take turns, up to each of these totals."""
        space, most = self.stand_in.space, counts[-1]
        windows = whole_windows(self.held, space, self.task, self.protocol)
        if self.actions.labels:
            windows = windows[self.actions.logged(self.held, windows.rows[:, 1:]).min(axis=1) >= 0]
        windows = windows[stream(self.seed, "problems").permutation(len(windows))]
        units = units_of(self.held, windows.start, self.protocol.horizon)
        by_unit, turn = np.argsort(units, kind="stable"), np.empty(len(units), np.int64)
        turn[by_unit] = np.arange(len(units)) - np.searchsorted(units[by_unit], units[by_unit])
        windows, found = windows[np.argsort(turn, kind="stable")[: _TRIED * most]], list[Problems]()
        for first in range(0, len(windows), most):
            if sum(map(len, found)) < most:
                tried = logged_problems(windows[first : first + most], self.site, space, self.task, self.actions)
                found.append(tried[need_planning(self, tried, self.protocol, self.seed + first)])
        for first, last in zip([0, *counts], counts, strict=False):
            if first < sum(map(len, found)):
                yield Problems.joined(found)[first:last]

    def states(self, rows: Array) -> Floats:
        """The true states of these held-out rows, as the stand-in takes them."""
        return state_columns_at(self.stand_in.space, self.held, rows)

    def scene(self, problems: Problems) -> Scene:
        """These problems, standing at their starts in the stand-in."""
        noise = Residuals(self.encode, self.held, problems.origins) if isinstance(self.encode, FittedEncoder) else None
        return BatchScene(self.task, problems, self.stand_in, self.states(problems.origins), self.encode, noise)

    def identity(self, problems: Problems) -> Json:
        """All that the course of these problems depends on, but for the planner and the encoder."""
        weights = [each for network in self.stand_in.networks.values() for each in network.arrays().values()]
        arrays = *weights, self.states(problems.origins), problems.target, self.actions.low, self.actions.high
        described = self.stand_in.space.state.to_facts(), repr(self.stand_in.space.quantities), repr(self.actions)
        return [*map(array_digest, arrays), *described, list(self.stand_in.rewards)]


class BatchScene(Scene):
    """Problems under way in dynamics that step them all at once."""

    def __init__(
        self,
        task: Task,
        problems: Problems,
        dynamics: Dynamics,
        states: Array,
        encode: Encode,
        residuals: Residuals | None = None,
    ) -> None:
        super().__init__(task, problems)
        self._dynamics, self._encode, self._residuals = dynamics, encode, residuals
        self._states, self._actions = [states], list[Array]()
        """The states at each time so far, and the actions between them."""
        self._frames, self._seen = problems.context.copy(), 0
        """The latest frames, as they were at the time `_seen`."""

    def _advance(self, rows: Array, actions: Array) -> tuple[Floats, Array]:
        """Step the dynamics."""
        following, rewards, ended = self._dynamics.step(self._states[-1][rows], actions)
        self._states.append(self._states[-1].copy())
        self._actions.append(np.zeros((len(self.problems), *actions.shape[1:]), actions.dtype))
        self._states[-1][rows], self._actions[-1][rows] = following, actions
        return self._dynamics.result(following) if self.task.has_goal else rewards[:, None], ended

    def observe(self, rows: Array) -> Array:
        """The latest frames. States are encoded only now, since some planners never look."""
        for time in range(self._seen + 1, self.time + 1):
            before, after = (states[rows] for states in self._states[time - 1 : time + 1])
            frames = self._encode(after)
            if self._residuals:
                frames = frames + self._residuals.advance(rows, time, after - before, self._actions[time - 1][rows])
            self._frames[rows] = np.concatenate([self._frames[rows, 1:], frames[:, None]], axis=1)
        self._seen = self.time
        return self._frames[rows]

    def foresee(self, rows: Array, plans: Array) -> Floats:
        """The result that each plan would have."""
        return self._carried_out(rows, plans)[0].reshape(*plans.shape[:2], -1)

    def foresee_frames(self, rows: Array, plans: Array) -> Array:
        """The frames that each plan would lead to, with no fresh noise."""
        self.observe(rows)
        trails, kept = self._carried_out(rows, plans)[1], slice(-1 if self.task.has_goal else 0, None)
        frames = self._encode(trails[:, kept].reshape(-1, trails.shape[2])).reshape(*trails[:, kept].shape[:2], -1)
        if self._residuals:
            each = rows.repeat(plans.shape[1])
            changes = np.diff(trails, axis=1, prepend=self._states[-1][each, None])
            residuals = self._residuals.foresee(each, changes, plans.reshape(-1, *plans.shape[2:]))
            frames = frames + self._residuals.in_frames(residuals[:, kept])
        return frames.reshape(*plans.shape[:2], *frames.shape[1:])

    def _carried_out(self, rows: Array, plans: Array) -> tuple[Floats, Array]:
        """The results and the states of the plans, with a row for each."""
        states = self._states[-1][rows].repeat(plans.shape[1], axis=0)
        return carry_out(self._dynamics, self.task, states, plans.reshape(-1, *plans.shape[2:]))
