"""DreamerV3 as sheeprl builds it. Its modules take time as their first axis."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcert.errors import InputError
from latentcert.wrappers.base import Wrapper, from_bins, one_hot, require_images

_LOG_REWARD = 20


class DreamerV3(Wrapper):
    """The world model of sheeprl's `dreamer_v3`. A frame is the sampled state, and then the recurrent one.

    Args:
        world_model: The first result of `build_agent`.
        action_space: The environment's. Labels become one-hot, and a bounded `Box` is scaled to run from −1 to 1, as
            `algo.normalize_actions` does. With None, actions are handed on as they are.
    """

    def __init__(self, world_model: Any, action_space: Any) -> None:
        parts = "rssm.get_initial_states", "rssm.imagination", "encoder", "reward_model"
        super().__init__(world_model, "the world model of sheeprl's dreamer_v3", *parts)
        if action_space is not None and not any(hasattr(action_space, name) for name in ("low", "start")):
            raise InputError("action_space must be a Box, Discrete or MultiDiscrete of Gymnasium, or None.")
        self._space = action_space

    def encoder(self, observations: Any, actions: Any) -> Tensor:
        """Filter one episode from its first observation, given the action between each two."""
        rssm, embed = self._module.rssm, self._module.encoder
        images, keys = list(embed.cnn_keys), [*embed.cnn_keys, *embed.mlp_keys]
        with self._seeing(observations, keys, images) as seen:
            if images:
                require_images(torch.cat([each[:1] for each in seen[: len(images)]], 1), embed.cnn_input_dim)
            scaled = {key: each / 255 - 0.5 if key in images else each for key, each in zip(keys, seen, strict=True)}
            taken, frames = self._between(actions, len(seen[0])), []
            memory, sample = rssm.get_initial_states((1, 1))
            # The first observation follows a step of its own, under an action of zeros.
            taken = torch.nn.functional.pad(taken, (0, 0, 1, 0))
            for embedded, action in zip(embed(scaled)[:, None, None], taken[:, None, None], strict=True):
                memory = rssm.recurrent_model(torch.cat([sample.flatten(2), action], -1), memory)
                given = [embedded] if type(rssm).__name__ == "DecoupledRSSM" else [memory, embedded]
                sample = rssm._representation(*given)[1]
                frames.append(torch.cat([sample.flatten(), memory.flatten()]))
            return torch.stack(frames)

    def reward_model(self, latents: Any) -> tuple[Tensor, Tensor]:
        """The reward on arriving at each frame, and whether the episode ends there."""
        with self._evaluating(latents):
            latents = self._tensor(latents)
            rewards = from_bins(self._module.reward_model(latents), -_LOG_REWARD, _LOG_REWARD)
            return rewards, self._module.continue_model(latents)[:, 0] <= 0

    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """One step of imagination."""
        rssm, last = self._module.rssm, frames[None, :, -1]
        size = len(rssm.initial_recurrent_state)
        sample, memory = rssm.imagination(last[..., :-size], last[..., -size:], actions[None, :, -1])
        return torch.cat([sample.flatten(2), memory], -1)[0]

    def _actions(self, actions: Tensor) -> Tensor:
        """Labels as one-hot vectors, and bounded numbers from −1 to 1."""
        actions, space = super()._actions(actions), self._space
        if space is None:
            return actions
        if not hasattr(space, "low"):
            counts = np.ravel(space.nvec if hasattr(space, "nvec") else space.n).tolist()
            return one_hot(actions - self._tensor(np.ravel(space.start)), counts)
        low, high = (self._tensor(np.ravel(bound)) for bound in (space.low, space.high))
        bounded = (high - low).isfinite()
        low, high = low.where(bounded, -1), high.where(bounded, 1)
        return torch.where(bounded, (2 * (actions - low) / (high - low) - 1).clamp(-1, 1), actions)
