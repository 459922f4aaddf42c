"""Planning in a simulator: problems from fresh play, attempted in the user's own environment."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.resampling import stable_hash, stream
from latentcert.inputs.calling import same_answers
from latentcert.inputs.episodes.playing import Simulator, Walk, action_count, encoded
from latentcert.inputs.episodes.repeating import Rewinder, replayed, reseed
from latentcert.inputs.episodes.values import as_columns
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.loop import Scene, need_planning
from latentcert.trajectories.planning.settings import PlanningProtocol
from latentcert.trajectories.planning.task import Problems, Task

_DRAWS_OF_LABELS, _TRIED, _BATCH = 5_000, 20, 25


@dataclass(frozen=True)
class Environment:
    """A user's simulator, with what planning in it needs to know."""

    simulator: Simulator
    rewinder: Rewinder
    actions: ActionSet
    examples: list[Any]
    """The environment's own action for each label; or one action, as an example of their shape and type."""
    site: str
    order: Sequence[int]
    """The place in the stored state of each variable, in the order in which `state` gives them."""

    @classmethod
    def of(cls, simulator: Simulator, logged: ActionSet, site: str, order: Sequence[int]) -> Self:
        """Try the simulator, and take the actions that its space declares, or else those of its log."""
        space = copy.deepcopy(simulator.env.action_space)
        space.seed(0)
        drawn = [space.sample() for _ in range(_DRAWS_OF_LABELS if logged.labels else 1)]
        if logged.labels:
            known = dict(sorted(zip(_labels(simulator, drawn), drawn, strict=True), key=lambda each: each[0]))
            logged, drawn = ActionSet(tuple(known)), list(known.values())
        elif action_count(space) is None and hasattr(space, "low"):
            declared = (np.ravel(space.low), logged.low), (np.ravel(space.high), logged.high)
            low, high = (np.where(np.abs(bound) < 1e30, bound, seen).astype(np.float64) for bound, seen in declared)
            logged = ActionSet((), low, high, logged.levels if space.dtype.kind != "f" else {})
        return cls(simulator, Rewinder.of(simulator), logged, drawn, site, order)

    def own_actions(self, plan: Array) -> list[Any]:
        """The steps of a plan as the environment takes them."""
        if self.actions.labels:
            return [copy.copy(self.examples[index]) for index in plan.tolist()]
        example = np.asarray(self.examples[0])
        return list(plan.astype(example.dtype).reshape(len(plan), *example.shape))

    def as_plan(self, actions: list[Any]) -> Array:
        """Some of the environment's own actions as a plan."""
        if self.actions.labels:
            return np.searchsorted(self.actions.labels, _labels(self.simulator, actions))
        return self.simulator.as_logged(actions).reshape(len(actions), -1).astype(np.float64)

    def last_frames(self, walks: Sequence[Walk], frames: int) -> Array:
        """The last few frames of each walk, (walks, frames, width). An encoder with a memory sees each walk whole."""
        if self._is_memoryless:
            return self._encoded([Walk([each for walk in walks for each in walk.seen[-frames:]])]).reshape(
                len(walks), frames, -1
            )
        ends = np.cumsum([len(walk.seen) for walk in walks])
        return self._encoded(walks)[ends[:, None] + np.arange(-frames, 0)]

    def _encoded(self, walks: Sequence[Walk]) -> Array:
        """The frames of some walks, end to end and flat."""
        found = encoded(self.simulator.encode, walks)
        frames = np.asarray(found[self.site] if isinstance(found, dict) else found)
        return frames.reshape(len(frames), -1)

    @cached_property
    def _is_memoryless(self) -> bool:
        """Whether the encoder gives an observation the same frame whatever came before it."""
        if self.simulator.shows_actions:
            return False
        seen = [each for seed in range(3) for each in self.simulator.random_episode(seed).seen]
        order = stream(0, "memory").permutation(len(seen))
        return same_answers(self._encoded([Walk([seen[index] for index in order])]), self._encoded([Walk(seen)])[order])


def _labels(simulator: Simulator, actions: list[Any]) -> list[str]:
    """The label that a log gives each of an environment's discrete actions."""
    return [str(label) for label in as_columns("action", simulator.as_logged(actions))["action"]]


@dataclass(frozen=True)
class SimulatedWorld:
    """A simulator, with a stream of problems that one seed fixes. A problem's origin is its seed and its lead-in."""

    task: Task
    actions: ActionSet
    environment: Environment
    protocol: PlanningProtocol
    seed: int

    def problems(self, counts: Sequence[int]) -> Iterator[Problems]:
        """Yield problems up to each of these totals, each from an episode of its own."""
        found, numbers = list[Problems](), islice(count(), _TRIED * counts[-1])
        for first, last in zip([0, *counts], counts, strict=False):
            while sum(map(len, found)) < last and (batch := list(islice(numbers, _BATCH))):
                if played := [each for number in batch if (each := self._played(number)) is not None]:
                    tried = Problems.joined(played)
                    found.append(tried[need_planning(self, tried, self.protocol, self.seed + batch[0])])
            if first < sum(map(len, found)):
                yield Problems.joined(found)[first:last]

    def _played(self, number: int) -> Problems | None:
        """The problem at a random start of one episode. None if the episode is too short, or goes nowhere."""
        environment, history, horizon = self.environment, self.protocol.history, self.protocol.horizon
        simulator, seed = environment.simulator, stable_hash(self.seed, "problem", number) % 2**32
        # A policy may have drawn from the generators that the world uses, so the episode is what a replay shows.
        whole = replayed(simulator, seed, simulator.random_episode(seed).actions)
        latest = len(whole.actions) - (1 if whole.terminated and not self.task.has_goal else horizon)
        if latest < history - 1:
            return None
        depth = int(stream(seed, "depth").integers(history - 1, latest + 1))
        lead, end = whole.until(depth), whole.until(depth + horizon)
        if self.task.has_goal:
            start, target = (np.array([self.result(walk)]) for walk in (lead, end))
            if self.task.reached(start, target)[0]:
                return None
        else:
            start, target = np.zeros((1, 1)), np.array([[sum(end.rewards[depth:])]])
        taken = environment.as_plan(end.actions)
        taken = taken[None, np.minimum(np.arange(depth + 1 - history, depth + horizon), len(taken) - 1)]
        origins = np.fromiter([(seed, lead)], object, 1)
        context, target_frames = environment.last_frames([lead], history), environment.last_frames([end], 1)[:, 0]
        named, past, plan = np.array([f"seed {seed}, step {depth}"]), taken[:, : history - 1], taken[:, history - 1 :]
        return Problems(named, np.array([number]), origins, context, past, plan, start, target, target_frames)

    def result(self, walk: Walk) -> list[float]:
        """The goal's variables at the end of a walk."""
        state = walk.states[-1]
        values = [value for each in (state.values() if isinstance(state, Mapping) else [state]) for value in each.flat]
        return self.task.result_of_given([values[self.environment.order.index(place)] for place in self.task.places])

    def scene(self, problems: Problems) -> Scene:
        """These problems, standing at their starts in the simulator."""
        return _SimulatedScene(self, problems)

    def identity(self, problems: Problems) -> Json:
        """All that the course of these problems depends on, but for the planner and the encoder."""
        return [self.environment.simulator.token, problems.ids.tolist()]


class _SimulatedScene(Scene):
    """Problems under way in a simulator: each in a copy of the environment, or replayed from its seed."""

    def __init__(self, world: SimulatedWorld, problems: Problems) -> None:
        super().__init__(world.task, problems)
        self._world, self._environment, self._rewinder = world, world.environment, world.environment.rewinder
        self._seeds = [seed for seed, _ in problems.origins]
        self._walks = [lead.until(len(lead.actions)) for _, lead in problems.origins]
        self._copies = [self._rewinder.kept(seed, lead.actions) for seed, lead in problems.origins]

    def _advance(self, rows: Array, actions: Array) -> tuple[Floats, Array]:
        """Step each problem's environment."""
        for row, action in zip(rows, self._environment.own_actions(actions), strict=True):
            env, walk = self._copies[row], self._walks[row]
            if env is None:
                env = self._rewinder.again(None, self._seeds[row], walk.actions)
            elif self._rewinder.is_noisy:
                reseed(None, stable_hash(self._seeds[row], self.time) % 2**32)
            self._environment.simulator.step(env, walk, action)
        walks = [self._walks[row] for row in rows]
        results = [self._world.result(walk) if self.task.has_goal else walk.rewards[-1:] for walk in walks]
        return np.array(results), np.array([walk.over for walk in walks])

    def observe(self, rows: Array) -> Array:
        """Encode the latest observations."""
        return self._environment.last_frames([self._walks[row] for row in rows], self.problems.context.shape[1])

    def foresee(self, rows: Array, plans: Array) -> Floats:
        """The result that each plan has in a branch of the simulator."""
        simulator, results = self._environment.simulator, []
        for env, actions, _ in self._branches(rows, plans):
            earned, last = 0.0, Walk()
            for action in actions:
                observation, reward, terminated, truncated, _ = env.step(action)
                earned += reward
                if terminated or truncated:
                    break
            if self.task.has_goal:
                simulator.note(last, observation)
            results.append(self._world.result(last) if self.task.has_goal else np.ravel(np.asarray(earned, float)))
        return np.array(results).reshape(*plans.shape[:2], -1)

    def foresee_frames(self, rows: Array, plans: Array) -> Array:
        """The frames that each plan leads to in a branch of the simulator. After an ending, the last is repeated."""
        walks = []
        for env, actions, lead in self._branches(rows, plans):
            walks.append(walk := lead.until(len(lead.actions)))
            for action in actions:
                if walk.over:
                    walk.seen.append(walk.seen[-1])
                    walk.actions.append(action)
                else:
                    self._environment.simulator.step(env, walk, action)
        frames = self._environment.last_frames(walks, 1 if self.task.has_goal else plans.shape[2])
        return frames.reshape(*plans.shape[:2], *frames.shape[1:])

    def _branches(self, rows: Array, plans: Array) -> Iterator[tuple[Any, list[Any], Walk]]:
        """For each plan in turn, yield an environment that stands where its problem does, the actions, and the past.

        Its noise is fresh, since no planner may know how the real noise will fall.
        """
        for row, candidates in zip(rows, plans, strict=True):
            seed, walk = self._seeds[row], self._walks[row]
            for plan in candidates:
                env = self._rewinder.again(self._copies[row], seed, walk.actions)
                if self._rewinder.is_noisy:
                    reseed(env, stable_hash(seed, "foresight", self.time) % 2**32)
                yield env, self._environment.own_actions(plan), walk
