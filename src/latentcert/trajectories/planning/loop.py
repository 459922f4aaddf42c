"""Closing the loop: plan, act, observe, and plan again, for a batch of problems in one world."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Protocol, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.resampling import stream
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.settings import PlanningProtocol
from latentcert.trajectories.planning.task import Problems, Task
from latentcert.workers.progress import progress


@dataclass(frozen=True)
class Attempts:
    """What one planner did on some problems. Every array has a row for each."""

    paths: Floats
    """(problems, steps + 1, ...): the result after each step. It stays as it is once the attempt is over."""
    actions: Array
    lengths: Array
    """How many of those actions were carried out."""
    lost: Array
    """Whether the planner met a NaN, which ends the attempt."""
    first_plans: Array

    def __getitem__(self, which: slice) -> Self:
        return type(self)(*(getattr(self, each.name)[which] for each in fields(self)))

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        """The attempts of several rounds as one."""
        return cls(*(np.concatenate([getattr(one, field.name) for one in each]) for field in fields(cls)))


class Scene(ABC):
    """Some problems under way in one world. `rows` always picks among the problems."""

    def __init__(self, task: Task, problems: Problems) -> None:
        self.task, self.problems, self.time = task, problems, 0
        self.results = problems.start.copy()
        self.past = problems.past.copy()
        """The actions between the frames that `observe` gives."""

    def act(self, rows: Array, actions: Array) -> Array:
        """Take one action in each of these problems, and return whether each is now over."""
        results, ended = self._advance(rows, actions)
        self.results[rows] = results if self.task.has_goal else self.results[rows] + results
        self.past[rows] = np.concatenate([self.past[rows], actions[:, None]], axis=1)[:, 1:]
        self.time += 1
        return ended | self.task.reached(self.results[rows], self.problems.target[rows])

    @abstractmethod
    def _advance(self, rows: Array, actions: Array) -> tuple[Floats, Array]:
        """Step the world. Return the result of that step alone, and whether the world ended each episode."""

    @abstractmethod
    def observe(self, rows: Array) -> Array:
        """The latest frames of each problem, as the encoder shows them: (rows, history, width)."""

    @abstractmethod
    def foresee(self, rows: Array, plans: Array) -> Floats:
        """The result that each of the plans (rows, candidates, steps, ...) would have, by the world's own dynamics."""

    @abstractmethod
    def foresee_frames(self, rows: Array, plans: Array) -> Array:
        """The frames that the plans would lead to, (rows, candidates, steps, width). For a goal, only the last."""


class World(Protocol):
    """A simulator, or a stand-in for one, with the held-out problems that it offers."""

    @property
    def task(self) -> Task:
        """What its problems ask."""

    @property
    def actions(self) -> ActionSet:
        """The actions that may be taken in it."""

    def problems(self, counts: Sequence[int]) -> Iterator[Problems]:
        """Yield new problems until each of these totals is reached in turn, or there are no more."""

    def scene(self, problems: Problems) -> Scene:
        """These problems, standing at their starts."""

    def identity(self, problems: Problems) -> Json:
        """All that the course of these problems depends on, but for the planner and the encoder."""


Planner = Callable[[Scene, Array, Array], tuple[Array, Array]]
"""From a scene, its open rows and a guess at their plans → the plans, and which rows met a NaN."""


def close_loop(
    world: World, problems: Problems, planner: Planner, protocol: PlanningProtocol, label: str = ""
) -> Attempts:
    """Let a planner attempt the problems. With a `label`, progress is shown.

    A return is planned a horizon ahead. A goal was reached in one horizon, so plans aim at the end of the first, and
    then of the second.
    """
    scene, steps, horizon = world.scene(problems), protocol.steps, protocol.horizon
    # What is planned for later steps stays here, as the guess for the next plan.
    actions = world.actions.idle(stream(0, "guess"), 1, steps).repeat(len(problems), axis=0)
    paths, rows = problems.start[:, None].repeat(steps + 1, axis=1), np.arange(len(problems))
    lengths, lost, first_plans = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool), actions[:, :horizon]
    with progress(label, steps, bool(label)) as advance:
        while len(rows) and (now := scene.time) < steps:
            ahead = horizon - now % horizon if world.task.has_goal else min(horizon, steps - now)
            plans, lost[rows] = planner(scene, rows, actions[rows, now : now + ahead])
            plans = plans[:, :ahead]
            actions[rows, now : now + plans.shape[1]] = plans
            first_plans = first_plans if now else actions[:, :horizon].copy()
            rows = rows[~lost[rows]]
            for time in range(now, now + min(protocol.replan, plans.shape[1])):
                if len(rows):
                    over = scene.act(rows, actions[rows, time])
                    paths[rows, time + 1 :], lengths[rows] = scene.results[rows, None], time + 1
                    rows = rows[~over]
                advance()
    return Attempts(paths, actions, lengths, lost, first_plans)


def need_planning(world: World, problems: Problems, protocol: PlanningProtocol, seed: int) -> Array:
    """Which problems are solved neither at the start nor by doing nothing. Every return needs planning."""
    if not world.task.has_goal or not len(problems):
        return np.ones(len(problems), bool)
    idle = world.actions.idle(stream(seed, "idle"), len(problems), protocol.steps)

    def do_nothing(scene: Scene, rows: Array, guess: Array) -> tuple[Array, Array]:
        """The planner that plans nothing."""
        return idle[rows, scene.time :], np.zeros(len(rows), bool)

    return world.task.outcomes(close_loop(world, problems, do_nothing, protocol).paths, problems.target) == 0
