"""A user's own world model and readout, as rollout calls them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcert.schema.base import Array, Floats
from latentcert.schema.errors import InputError
from latentcert.sources.calling import Layout, seeded
from latentcert.sources.episodes.values import as_numpy
from latentcert.sources.files.predictor import Predictor


@dataclass(frozen=True)
class WorldModel:
    """It is called as `model(context, actions)`."""

    function: Callable[[Array, Array], Any]
    layout: Layout

    def __call__(self, frames: Array, actions: Array, seed: int) -> Array:
        steps = actions.shape[1] - frames.shape[1] + 1
        with seeded(seed):
            given = np.array(actions, self.layout.dtype if actions.dtype.kind == "f" else None)
            try:
                result = self.function(context := self.layout.given(frames), given)
            except Exception as error:
                error.add_note(f"The call was model(context, actions), of shapes {context.shape} and {given.shape}.")
                raise
        advice = (
            f"Of the {actions.shape[1]} actions, {frames.shape[1] - 1} lie between the context's frames. "
            f"Return one frame for each of the other {steps}, and not the context."
        )
        return np.array(self.layout.returned(result, (len(frames), steps), "model", advice))


@dataclass(frozen=True)
class MarkovModel:
    """A predictor of one step, fed its own results. It sees only the context's last frame."""

    predictor: Predictor

    def __call__(self, frames: Array, actions: Array, seed: int) -> Array:
        coming, h = actions[:, frames.shape[1] - 1 :], frames[:, -1]
        rolled = np.full((*coming.shape[:2], h.shape[1]), np.nan, self.predictor.layout.dtype)
        step = self._by_batch if actions.dtype.kind == "f" or self._draws(h, coming[0, 0], seed) else self._by_rows
        with seeded(seed):
            for index, taken in enumerate(coming.swapaxes(0, 1)):
                # What has diverged stays so, and is not handed to code that may raise on it.
                finite = np.isfinite(h).all(axis=1, keepdims=True)
                following = step(np.where(finite, h, frames[:, -1]), taken, (seed + index) % 2**32)
                h = rolled[:, index] = np.where(finite, following, np.nan)
        return rolled

    def _draws(self, h: Array, action: str, seed: int) -> bool:
        with seeded(seed):
            first, second = (np.array(self.predictor(h, action)) for _ in range(2))
        return not np.array_equal(first, second, equal_nan=True)

    def _by_rows(self, h: Array, taken: Array, seed: int) -> Array:
        following = np.empty_like(h)
        for action in sorted(set(taken)):
            following[taken == action] = self.predictor(h[taken == action], action)
        return following

    def _by_batch(self, h: Array, taken: Array, seed: int) -> Array:
        """Every action is applied to the whole batch, so that a row's random numbers do not depend on its action."""
        if taken.dtype.kind == "f":
            return self.predictor(h, taken)
        following = np.empty_like(h)
        for action in sorted(set(taken)):
            with seeded(seed):
                following[taken == action] = self.predictor(h, action)[taken == action]
        return following


@dataclass(frozen=True)
class Readout:
    function: Callable[[Array], Any]
    layout: Layout

    def __call__(self, frames: Floats) -> Array:
        with seeded(0):
            states = as_numpy(self.function(self.layout.given(frames)), "the readout's result")
        if states.shape[:1] != frames.shape[:1]:
            raise InputError(
                f"The readout returned shape {states.shape} for {len(frames)} frames. Return one state for each."
            )
        return states.reshape(len(frames), -1)
