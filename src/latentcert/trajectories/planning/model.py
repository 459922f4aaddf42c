"""The model on trial, as a planner uses it: to put a cost on many plans at once, where the model itself computes."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.inputs.answers import Call
from latentcert.inputs.calling import Layout, takes
from latentcert.inputs.episodes.values import as_numpy
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.simulated import Environment

Score = Callable[[Any, Array, Array], Floats]
"""From predicted frames (n, steps, ...), their plans and each one's problem, to a cost or other figures (n, ...)."""

_BATCH_VALUES, _LARGEST_BATCH = 2**23, 4_096


@dataclass(frozen=True)
class OwnCode:
    """What a user gave for planning, any of which may be absent."""

    layout: Layout
    actions: ActionSet
    given: Callable[[Array], Any] = lambda plans: plans
    """From actions (n, steps, ...) as a plan has them, to the user's own values, shape and type."""
    taken: Callable[[Call, int], Floats] = lambda call, count: call.result
    """The reverse, for a planner's call on so many problems."""
    convert: Callable[[Any], Any] = lambda value: as_numpy(value, "the model's result")
    """Makes an array of the kind that the model computes with, on its device."""
    roll: Callable[[Any, Array], Any] | None = None
    """From a context in the model's arrays, and the actions as a plan has them, to the predicted frames."""
    cost: Callable[[Any, Any], Any] | None = None
    reward_model: Callable[..., Any] | None = None
    planner: Callable[[Any, Any, Any], Any] | None = None
    encoder: Callable[[Array], Array] | None = None
    """Without a simulator: from states in the user's own units, in their stored order, to flat frames."""
    environment: Environment | None = None

    def placed(self, frames: Array) -> Any:
        """Flat frames (..., width) in the user's shape and type, where the model computes."""
        return self.convert(self.layout.given(frames))


@dataclass(frozen=True)
class Model:
    """A world model with its cost of plans. Only plans and costs pass between its device and the planner."""

    own: OwnCode
    has_goal: bool
    samples: int = 1

    def with_roll(self, roll: Callable[[Any, Array], Any]) -> Self:
        """A copy that predicts with this function."""
        return replace(self, own=replace(self.own, roll=roll))

    def scored(self, context: Array, past: Array, score: Score) -> Callable[[Array], Floats]:
        """A function from plans (problems, candidates, steps, ...) to the mean score of their rollouts."""
        placed = self.own.placed(context)

        def scores(plans: Array) -> Floats:
            """Roll every plan out from its problem's context, and score it."""
            flat, found = plans.reshape(-1, *plans.shape[2:]), []
            for rows in _batches(len(flat), (context.shape[1] + flat.shape[1]) * context.shape[2]):
                problem = rows // plans.shape[1]
                actions = np.concatenate([past[problem], flat[rows]], axis=1)
                each = [score(self._rolled(placed[problem], actions), flat[rows], problem) for _ in range(self.samples)]
                found.append(np.mean(each, axis=0))
            return np.concatenate(found).reshape(*plans.shape[:2], *found[0].shape[1:])

        return scores

    def cost(self, goal_frames: Array, context: Array) -> Score:
        """The model's own cost: the last frame's distance from the goal's, or minus the predicted return."""
        own, goals, starts = self.own, self.own.placed(goal_frames), self.own.placed(context[:, -1:])

        def of_goal(frames: Any, plans: Array, problem: Array) -> Floats:
            """The user's cost of the last frames, or else their squared distance."""
            return Call("cost", own.cost or _distance, latents=frames[:, -1], goals=goals[problem]).numbers(len(frames))

        def of_return(frames: Any, plans: Array, problem: Array) -> Floats:
            """Minus the sum of the rewards that the reward model gives the frames, up to any ending that it sees."""
            assert own.reward_model is not None
            singly = frames.reshape(-1, *frames.shape[2:])
            given = {"latents": singly}
            if takes(own.reward_model, 1, "actions"):
                taken = own.given(plans.reshape(len(singly), 1, *plans.shape[2:]))
                given["actions"] = {k: v[:, 0] for k, v in taken.items()} if isinstance(taken, dict) else taken[:, 0]
                if takes(own.reward_model, 2, "previous"):
                    join = np.concatenate if isinstance(frames, np.ndarray) else sys.modules["torch"].cat
                    previous = join([starts[problem], frames[:, :-1]], 1)
                    given["previous"] = previous.reshape(singly.shape)
            found = Call("reward_model", own.reward_model, **given).rewards(len(singly))
            rewards, ends = (each.reshape(len(frames), -1) for each in found)
            return -np.where(ends.cumsum(1) > ends, 0, rewards).sum(1)

        return of_goal if self.has_goal else of_return

    def _rolled(self, context: Any, actions: Array) -> Any:
        """The frames that the model predicts, in the kind of array that it computes with."""
        assert self.own.roll is not None
        return self.own.convert(self.own.roll(context, actions))


def _batches(rows: int, values: int) -> Iterator[Array]:
    """The row numbers of each batch, if a row has so many values."""
    size = int(np.clip(_BATCH_VALUES // values, 1, _LARGEST_BATCH))
    return (np.arange(first, min(first + size, rows)) for first in range(0, rows, size))


def _wide(frames: Any) -> Any:
    """An array or tensor as floats of at least 32 bits, in which a sum of squares keeps its digits."""
    if isinstance(frames, np.ndarray):
        return frames.astype(np.result_type(frames, np.float32), copy=False)
    return frames if frames.is_floating_point() and frames.element_size() >= 4 else frames.float()


def _distance(latents: Any, goals: Any) -> Any:
    """The squared distance of each frame from its goal's."""
    gaps = (_wide(latents) - _wide(goals)).reshape(len(latents), -1)
    return (gaps * gaps).sum(1)
