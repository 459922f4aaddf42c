"""Collecting episodes from a Gymnasium environment and an encoder."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from latentcert.numerics.seeds import stable_hash
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError
from latentcert.sources.episodes.encoding import encoded
from latentcert.sources.episodes.framing import Framing, Ragged
from latentcert.sources.episodes.values import as_numpy, discrete_actions

_WIDEST_STATE = 64


def collect_forest(
    env: Any,
    encoder: Callable[[Array], Any],
    *,
    episodes: int = 100,
    steps: int = 20,
    policy: Callable[[Any], Any] | None = None,
    state: Callable[[Any], Any] | None = None,
    seed: int = 0,
) -> tuple[pl.DataFrame, Any]:
    """Play episodes, and return the observations and representations that `certify_closure` and `certify_rollout` take.

    Args:
        env: A Gymnasium environment.
        encoder: From one episode's stacked observations (n, ...) to their representations (n, ...). Dictionaries, and
            tuples of unlike parts, come as an array of n such objects.
        steps: The most actions in an episode. One that terminates earlier is kept as far as it went.
        policy: From an observation to an action. By default, actions are drawn at random.
        state: From an observation to the true state, a label or numbers. By default, the observation itself,
            unless it is an image, a dictionary or longer than 64 numbers.
    """
    if episodes < 1 or steps < 1:
        raise InputError(f"episodes is {episodes} and steps is {steps}. Give 1 or more of each.")
    if hasattr(env, "single_action_space"):
        raise InputError("This is a vector environment, which plays several at once. Give one, from gymnasium.make.")
    choices = _choices(env.action_space)
    env.action_space.seed(stable_hash(seed, "actions") % 2**32)
    actions: list[Any] = []
    states: list[Any] = []
    lengths = []

    def played() -> Iterator[Array]:
        for episode in range(episodes):
            seen, own, taken = _play(env, stable_hash(seed, "episode", episode) % 2**32, steps, policy, state)
            is_plain = seen.ndim <= 2 and seen[:1].size <= _WIDEST_STATE and seen.dtype != object
            states.extend(own if state is not None else seen.copy() if is_plain else ())
            actions.extend(taken)
            lengths.append(len(seen))
            yield seen

    def encode(seen: Array) -> Any:
        try:
            return encoder(seen)
        except TypeError as error:
            error.add_note("The encoder gets a NumPy array. Wrap a torch module: lambda x: module(torch.as_tensor(x)).")
            raise

    latents, values = encoded(encode, played()), as_numpy(actions, "the actions")
    if choices is not None:
        values = discrete_actions(values, choices)
    elif hasattr(env.action_space, "low"):
        values = values.reshape(len(values), -1)
    framing = Framing.of_lengths(np.array(lengths), flat=True)
    true = Ragged.of_values(states, "the states", True) if states else None
    return framing.table(Ragged.of(values, "the actions", True), true, None)[0], latents


def _choices(space: Any) -> int | None:
    """How many actions a discrete space declares. Spaces are known by their fields, so that Gym's serve too."""
    if hasattr(space, "nvec"):
        return math.prod(np.ravel(space.nvec).tolist())
    if hasattr(space, "n"):
        return 2 ** math.prod(space.shape) if getattr(space, "shape", ()) else 1
    parts = getattr(space, "spaces", None)
    if parts is None:
        return None
    if isinstance(parts, dict) or len({part.shape for part in parts}) > 1 or parts[0].shape is None:
        raise InputError(
            f"The actions are a {type(space).__name__} of unlike parts. Wrap the environment so that it takes one "
            "array or one label, as gymnasium.wrappers.TransformAction can."
        )
    return math.prod(int(part.n) for part in parts) if all(hasattr(p, "n") and not p.shape for p in parts) else None


def _play(
    env: Any, seed: int, steps: int, policy: Callable[[Any], Any] | None, state: Callable[[Any], Any] | None
) -> tuple[Array, list[Array], list[Array]]:
    observation, _ = env.reset(seed=seed)
    actions: list[Array] = []
    seen, states, over = [], [], False
    while True:
        # Copies, because an environment or a policy may write each value into the same array or dictionary.
        seen.append(copy.deepcopy(observation))
        if state is not None:
            states.append(as_numpy(_boxed(state(observation)), "the state").copy())
        if over or len(actions) == steps:
            return _stacked(seen), states, actions
        action = policy(observation) if policy else env.action_space.sample()
        actions.append(as_numpy(_boxed(action), "the action").copy())
        observation, _, terminated, truncated, _ = env.step(action)
        over = terminated or truncated


def _boxed(value: Any) -> Any:
    """Text here is a label, and no path."""
    return np.array(value) if isinstance(value, str) else value


def _stacked(seen: list[Any]) -> Array:
    try:
        return np.stack([np.asarray(observation) for observation in seen])
    except ValueError:
        return np.fromiter(seen, object, len(seen))
