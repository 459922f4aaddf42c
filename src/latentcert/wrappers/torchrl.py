"""TorchRL's world models. Their modules take tensors in the order of their `in_keys`, so no TensorDict is needed."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from latentcert.errors import InputError, listed
from latentcert.wrappers.base import Wrapper, from_bins, one_hot


class _Keyed(Wrapper):
    """A model whose parts pass their results on by key."""

    _choices: int | None
    _reward_range: tuple[float, float] | None

    def _actions(self, actions: Tensor) -> Tensor:
        """Actions as they are, or labels as one-hot vectors."""
        actions = super()._actions(actions)
        return actions if self._choices is None else one_hot(actions, [self._choices])

    def _outcome(self, parts: Sequence[Any], values: dict[Any, Tensor]) -> tuple[Tensor, Tensor]:
        """The rewards and the endings that these parts predict. A part that neither needs, as a decoder, is not run."""
        keys = {_name(key): key for part in parts for key in part.out_keys}
        if (key := keys.get("reward", keys.get("reward_logits"))) is None:
            raise InputError(f'The model writes {listed(list(keys))}, and no "reward". Give your own reward_model.')
        done = keys.get("terminated", keys.get("done"))
        needed, chosen = {key, done}, list[Any]()
        for part in reversed(parts):
            if needed & set(part.out_keys):
                needed, chosen = needed | set(part.in_keys), [part, *chosen]
        values = _run(chosen, values)
        found = values[key].reshape(len(values[key]), -1)
        if (found.shape[1] > 1) != (self._reward_range is not None):
            raise InputError(
                f"The model gives {found.shape[1]} numbers for a reward. Give reward_range=(vmin, vmax) for logits "
                "over bins, such as TD-MPC2's (-10, 10), and leave it out for one number."
            )
        rewards = found[:, 0] if self._reward_range is None else from_bins(found, *self._reward_range)
        return rewards, values.get(done, torch.zeros_like(rewards)).flatten() > 0.5


class TorchRL(_Keyed):
    """TorchRL's `WorldModel`, its TD-MPC2 too. A frame is the latent that its dynamics advance.

    Args:
        choices: The number of discrete actions, if the model takes them as one-hot vectors.
        reward_range: `(vmin, vmax)`, if it predicts rewards as TD-MPC2's logits over bins.
    """

    def __init__(
        self, world_model: Any, choices: int | None = None, reward_range: tuple[float, float] | None = None
    ) -> None:
        super().__init__(world_model, "TorchRL's WorldModel", "encoder.in_keys", "dynamics.in_keys", "reward_head")
        self._choices, self._reward_range = choices, reward_range
        read = world_model.dynamics.in_keys
        latents = [key for key in read if key in world_model.encoder.out_keys]
        if len(read) != 2 or len(latents) != 1 or _following(latents[0]) not in world_model.dynamics.out_keys:
            raise InputError(
                f"The dynamics read {listed(list(map(str, read)))}. They must read one latent of the encoder's and an "
                'action, and write ("next", latent).'
            )
        self._latent, self._action = latents[0], read[read[0] == latents[0]]

    def encoder(self, observations: Any) -> Tensor:
        """A frame for each observation. Those under the key "pixels" are scaled as `ToTensorImage` does."""
        keys = self._module.encoder.in_keys
        with self._seeing(observations, keys, ["pixels"]) as seen:
            return _run([self._module.encoder], _scaled(keys, keys, seen))[self._latent]

    def reward_model(self, latents: Any, actions: Any, previous: Any) -> tuple[Tensor, Tensor]:
        """The reward of each step, and whether the episode ends after it."""
        with self._evaluating(latents, actions):
            values = {self._latent: self._tensor(previous), _following(self._latent): self._tensor(latents)}
            values[self._action] = self._actions(self._tensor(actions)[None])[0]
            heads = self._module.reward_head, self._module.done_head
            return self._outcome([head for head in heads if head is not None], values)

    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """One step of the dynamics."""
        values = {self._latent: frames[:, -1], self._action: actions[:, -1]}
        return _run([self._module.dynamics], values)[_following(self._latent)]


class TorchRLDreamer(_Keyed):
    """A TorchRL world model around an `RSSMRollout` or `RSSMRolloutV3`. A frame is its state, and then its belief.

    Args:
        choices: The number of discrete actions, if the model takes them as one-hot vectors.
    """

    def __init__(self, world_model: Any, choices: int | None = None) -> None:
        super().__init__(world_model, "a world model of TorchRL's Dreamer", "in_keys")
        self._choices, self._reward_range, parts = choices, None, list(_parts(world_model))
        if len(places := [place for place, part in enumerate(parts) if hasattr(part, "rssm_prior")]) != 1:
            raise InputError("The world model must be a sequence of modules, one of which is an RSSMRollout.")
        self._before, self._rssm, self._after = parts[: places[0]], parts[places[0]], parts[places[0] + 1 :]

    def encoder(self, observations: Any, actions: Any) -> Tensor:
        """Filter one episode from its first observation, as the policy does, given the action between each two."""
        prior, posterior = self._rssm.rssm_prior.module, self._rssm.rssm_posterior
        keys = _inputs(self._before) if self._before else posterior.in_keys[1:]
        names, is_third = [_name(key) for key in keys], hasattr(prior, "num_classes")
        with self._seeing(observations, names, ["pixels"]) as seen:
            embedded = _run(self._before, _scaled(keys, names, seen))[posterior.in_keys[1]]
            taken = torch.nn.functional.pad(self._between(actions, len(embedded)), (0, 0, 1, 0))
            size = prior.num_categoricals * prior.num_classes if is_third else prior.state_dim
            state, belief, frames = taken.new_zeros(1, size), taken.new_zeros(1, prior.rnn_hidden_dim), list[Tensor]()
            for each, action in zip(embedded[:, None], taken[:, None], strict=True):
                # DreamerV3 takes a step of zeros before the first observation, and the first Dreamer does not.
                if is_third:
                    belief = prior._update_belief(state, belief, action)
                elif frames:
                    belief = prior(state, belief, action)[-1]
                state = posterior.module(belief, each)[-1]
                frames.append(torch.cat([state, belief], 1))
            return torch.cat(frames)

    def reward_model(self, latents: Any) -> tuple[Tensor, Tensor]:
        """The reward on arriving at each frame, and whether a head for "terminated" or "done" ends the episode."""
        with self._evaluating(latents):
            state, belief = self._split(self._tensor(latents))
            return self._outcome(self._after, {("next", "state"): state, ("next", "belief"): belief})

    def _next(self, frames: Tensor, actions: Tensor) -> Tensor:
        """One step of the prior."""
        return torch.cat(self._rssm.rssm_prior.module(*self._split(frames[:, -1]), actions[:, -1])[-2:], 1)

    def _split(self, frames: Tensor) -> Sequence[Tensor]:
        """The state and the belief of frames (n, width)."""
        return frames.tensor_split([-self._rssm.rssm_prior.module.rnn_hidden_dim], 1)


def _parts(module: Any) -> Iterable[Any]:
    """The modules of a sequence in their order, with the sequences within it opened."""
    inner = getattr(module, "module", None)
    if not isinstance(inner, torch.nn.ModuleList | torch.nn.ModuleDict):
        return [module]
    return [part for each in inner.children() for part in _parts(each)]


def _inputs(parts: Sequence[Any]) -> list[Any]:
    """The keys that these parts read, and that no earlier one writes."""
    read = [k for at, part in enumerate(parts) for k in part.in_keys if all(k not in p.out_keys for p in parts[:at])]
    return list(dict.fromkeys(read))


def _run(parts: Iterable[Any], values: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Run parts in turn, each on the values that it reads, and add what it writes."""
    for part in parts:
        if missing := [str(key) for key in part.in_keys if key not in values]:
            raise InputError(f"A part of the model reads {listed(missing)}, which neither a frame nor an action gives.")
        results = part(*[values[key] for key in part.in_keys])
        values = values | dict(zip(part.out_keys, results if isinstance(results, tuple) else [results], strict=True))
    return values


def _scaled(keys: Sequence[Any], names: Sequence[Any], seen: Sequence[Tensor]) -> dict[Any, Tensor]:
    """Observations by key, with pixels from 0 to 1."""
    return {key: each / 255 if name == "pixels" else each for key, name, each in zip(keys, names, seen, strict=True)}


def _following(key: Any) -> tuple[str, ...]:
    """The key of a value's successor."""
    return ("next", *key) if isinstance(key, tuple) else ("next", key)


def _name(key: Any) -> Any:
    """The last part of a nested key."""
    return key[-1] if isinstance(key, tuple) else key
