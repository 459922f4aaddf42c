"""An environment in which one step carries out several actions, as a `stride` does for a log."""

from typing import Any

import numpy as np

from latentcert.errors import InputError


class FrameSkip:
    """A Gymnasium environment whose action is `stride` of another's, the earliest first. Their rewards are summed."""

    def __init__(self, env: Any, stride: int) -> None:
        space = env.action_space
        if stride < 1 or not hasattr(space, "low"):
            raise InputError("FrameSkip takes an environment whose actions are a Box, and a stride of 1 or more.")
        low, high = (np.tile(np.ravel(bound), stride) for bound in (space.low, space.high))
        self.env, self.action_space = env, type(space)(low, high, dtype=space.dtype)

    def reset(self, **options: Any) -> Any:
        """Start an episode."""
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        """Carry out the actions in turn, until the episode ends."""
        total = 0.0
        for each in np.reshape(action, (-1, *self.env.action_space.shape)):
            observation, reward, terminated, truncated, info = self.env.step(each)
            total += reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
