"""TD-MPC2 as its authors' repository builds it."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from latentcert.errors import InputError
from latentcert.wrappers.base import Wrapper, from_bins, require_images, symexp


class TDMPC2(Wrapper):
    """TD-MPC2's world model. It takes actions as its own environments do.

    Args:
        world_model: The agent's `model`.
        task: For a model of several tasks, this one's place in `cfg.tasks`. Observations and actions are then padded.
    """

    def __init__(self, world_model: Any, task: int | None = None) -> None:
        super().__init__(world_model, "TD-MPC2's agent.model", "cfg", "encode", "next", "reward")
        self._cfg, self._task = world_model.cfg, task
        if not self._cfg.multitask and task is not None:
            raise InputError("The model has one task. Leave task out.")
        if self._cfg.multitask and task not in range(len(self._cfg.tasks)):
            raise InputError(f"The model has several tasks. Give task=, from 0 to {len(self._cfg.tasks) - 1}.")

    def encoder(self, observations: Any) -> Tensor:
        """A frame for each observation: a vector, or the last three images."""
        key = self._cfg.obs
        with self._seeing(observations, [key], ["rgb"]) as (seen,):
            if key == "rgb":
                require_images(seen, self._cfg.obs_shape[key])
            return self._module.encode(self._padded(seen, self._cfg.obs_shape[key][-1]), self._task)

    def reward_model(self, latents: Any, actions: Any, previous: Any) -> tuple[Tensor, Tensor]:
        """The reward of each action from the frame before, and whether the episode ends after it."""
        with self._evaluating(previous, actions):
            cfg, previous = self._cfg, self._tensor(previous)
            found = self._module.reward(previous, self._actions(self._tensor(actions)[None])[0], self._task)
            if cfg.num_bins > 1:
                rewards = from_bins(found, cfg.vmin, cfg.vmax)
            else:
                rewards = symexp(found[:, 0]) if cfg.num_bins else found[:, 0]
            if not getattr(cfg, "episodic", False):
                return rewards, rewards.new_zeros(len(rewards)).bool()
            return rewards, self._module.termination(self._tensor(latents), self._task)[:, 0] > 0.5

    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """One step of the latent dynamics."""
        return self._module.next(frames[:, -1], actions[:, -1], self._task)

    def _actions(self, actions: Tensor) -> Tensor:
        """Actions, with zeros in the components that belong to other tasks."""
        actions = self._padded(super()._actions(actions), self._cfg.action_dim)
        return actions * self._module._action_masks[self._task] if self._cfg.multitask else actions

    def _padded(self, values: Tensor, width: int) -> Tensor:
        """Values with zeros up to the width of the widest task."""
        return pad(values, (0, max(width - values.shape[-1], 0))) if self._cfg.multitask else values
