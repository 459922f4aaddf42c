"""A user's own predictor, world model and readout, called with arrays like those that the user gave."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError, listed
from latentcert.inputs.answers import Call
from latentcert.inputs.calling import Layout, seeded
from latentcert.inputs.episodes.values import OwnActions, as_numpy
from latentcert.inputs.forest import Forest, take
from latentcert.inputs.in_memory import as_mapping


class NotFinite(InputError):
    """Raised when a user's predictor returns NaN or infinity."""


_PROBED_STEPS = 64


@dataclass(frozen=True)
class Predictor:
    """A user's one-step `predictor(h, action)`, called with arrays in the shape and dtype of their representations."""

    function: Callable[[Array, Any], Array]
    """From frames in the user's form, and a stored action, to flat frames."""
    layout: Layout

    @classmethod
    def of(cls, predictor: Callable[[Any, Any], Any], actions: OwnActions, layout: Layout) -> Self:
        """Wrap a user's predictor so that it gets their own form of actions, and its answers are checked."""
        return cls(actions.for_predictor(partial(_predict, predictor, layout)), layout)

    def __call__(self, h: Array, action: str | Array) -> Array:
        """Predict the next frame of each row of `h` (n, width), under one named action or (n, components) numbers."""
        return self.function(self.layout.given(h), action)

    def step(self, h: Array, action: str | Array) -> Floats:
        """The predictions of the next frames in float64, refusing any that is not finite."""
        if not np.isfinite(result := self(h, action)).all():
            raise NotFinite("The predictor returned a value that is not finite. Check it on these representations.")
        return np.array(result, np.float64)

    def ignores_labels(self, train: Forest, site: str) -> bool:
        """Whether there are several discrete actions, and the predictor answers alike for them all."""
        h, actions = take(train.at(site), evenly_spaced(len(train), _PROBED_STEPS)), list(train.steps())
        if len(actions) < 2:
            return False
        with seeded(0):
            first = np.array(self(h, actions[0]))
            return all(np.array_equal(first, self(h, action)) for action in actions[1:])

    def sampled_answers(self, train: Forest, site: str) -> dict[str, Array]:
        """What the predictor makes of an even sample of each action's training steps, by action."""
        answers = {}
        for action, every in train.steps().items():
            moves = every[evenly_spaced(len(every), _PROBED_STEPS)]
            inputs = moves.input(0)
            ends = self.step(take(train.at(site), moves.start), action if inputs is None else inputs)
            answers[action] = ends.astype(np.float32)
        return answers


def _predict(predictor: Callable[[Any, Any], Any], layout: Layout, h: Array, action: Any) -> Array:
    """Call a user's predictor, and return its frames flat."""
    return Call("predictor", predictor, h=h, action=action).flat_frames(layout, (len(h),))


def rollout_advice(history: int, steps: int) -> str:
    """What to tell a user whose model returns the wrong number of frames."""
    between = f"The first {history - 1} of the actions lie between the context's frames. " * (history > 1)
    return (
        f"{between}Return a frame for each of the {steps} actions to come, and not the context. A function of one "
        "step goes in predictor=."
    )


@dataclass(frozen=True)
class WorldModel:
    """A user's `model(context, actions)`, called with arrays in the shape and dtype of their representations."""

    function: Callable[[Array, Array], Any]
    actions: OwnActions
    layout: Layout

    def __call__(self, frames: Array, actions: Array, seed: int) -> Array:
        """Roll the model out from `frames` (n, history, width) under `actions`, giving (n, steps, width)."""
        history, context = frames.shape[1], self.layout.given(frames)
        steps = actions.shape[1] - history + 1
        with seeded(seed):
            call = Call("model", self.function, context=context, actions=self.actions.as_given(actions, context))
        return np.array(call.flat_frames(self.layout, (len(frames), steps), rollout_advice(history, steps)))


@dataclass(frozen=True)
class MarkovModel:
    """A one-step predictor as a world model: it is fed its own results, and sees only the context's last frame."""

    predictor: Predictor

    def __call__(self, frames: Array, actions: Array, seed: int) -> Array:
        """Roll the predictor out from `frames` (n, history, width) under `actions`, giving (n, steps, width)."""
        coming, h = actions[:, frames.shape[1] - 1 :], frames[:, -1]
        rolled = np.empty((*coming.shape[:2], h.shape[1]), self.predictor.layout.dtype)
        step = self._by_batch if actions.dtype.kind == "f" or self._draws(h, coming[0, 0], seed) else self._by_rows
        with seeded(seed):
            for index, taken in enumerate(coming.swapaxes(0, 1)):
                # What has diverged stays so, and is not handed to code that may raise on it.
                finite = np.isfinite(h).all(axis=1, keepdims=True)
                following = step(
                    h if finite.all() else np.where(finite, h, frames[:, -1]), taken, (seed + index) % 2**32
                )
                h = rolled[:, index] = following if finite.all() else np.where(finite, following, np.nan)
        return rolled

    def _draws(self, h: Array, action: str, seed: int) -> bool:
        """Whether the predictor is random: two calls in a row answer differently."""
        with seeded(seed):
            first, second = (np.array(self.predictor(h, action)) for _ in range(2))
        return not np.array_equal(first, second, equal_nan=True)

    def _by_rows(self, h: Array, taken: Array, seed: int) -> Array:
        """Take one step, calling the predictor once for each action on the rows that take it."""
        following = np.empty_like(h)
        for action in sorted(set(taken)):
            following[taken == action] = self.predictor(h[taken == action], action)
        return following

    def _by_batch(self, h: Array, taken: Array, seed: int) -> Array:
        """Take one step, applying each action to the whole batch, so that a row's draws do not depend on its action."""
        if taken.dtype.kind == "f":
            return self.predictor(h, taken)
        following = np.empty_like(h)
        for action in sorted(set(taken)):
            with seeded(seed):
                following[taken == action] = self.predictor(h, action)[taken == action]
        return following


@dataclass(frozen=True)
class Readout:
    """A user's `readout(latents)`, which reads the state in place of the linear probe."""

    function: Callable[[Array], Any]
    layout: Layout
    names: tuple[str, ...] = ()
    """The names of the state's variables in their stored order, for a readout that returns a dictionary."""
    order: tuple[int, ...] = ()
    """Each one's place in the user's own order, which is that of a readout's array."""

    def __call__(self, frames: Floats) -> Array:
        """Read the states (n, variables) of flat frames (n, width), in the user's own units and labels."""
        with seeded(0):
            call = Call("readout", self.function, latents=self.layout.given(frames))
        wanted = f"one state for each frame, ({len(frames)}, ...)"
        named = as_mapping(call.result)
        states = call.values(wanted) if named is None else self._joined(named)
        if states.shape[:1] != frames.shape[:1]:
            raise call.refusal(wanted)
        states = states.reshape(len(frames), -1)
        return states[:, self.order] if named is None and states.shape[1] == len(self.order) else states

    def _joined(self, result: Mapping[str, Any]) -> Array:
        """A dictionary of variables as one array (n, variables). An entry "q" with a last axis is "q_0", "q_1", …"""
        found: dict[str, Array] = {}
        for key, value in result.items():
            values = np.atleast_1d(as_numpy(value, f'the readout\'s "{key}"'))
            own = values.reshape(len(values), -1).T
            found |= {f"{key}_{index}" if len(own) > 1 else key: column for index, column in enumerate(own)}
        columns = [found.get(name, found.get(name.removeprefix("state_"))) for name in self.names]
        if len(whole := [column for column in columns if column is not None]) < len(columns):
            raise InputError(f"The readout returned {listed(list(found))}. Return each of {listed(self.names)}.")
        has_text = any(column.dtype.kind not in "iuf" for column in whole)
        return np.column_stack([column.astype(object) if has_text else column for column in whole])
