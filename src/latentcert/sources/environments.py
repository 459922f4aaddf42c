"""Collecting a closure dataset from a Gymnasium environment and an encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from latentcert.numerics.seeds import stable_hash
from latentcert.readers.arrays import read_arrays
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError
from latentcert.sources.files.episodes import described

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
) -> tuple[pl.DataFrame, Array]:
    """Play episodes, and return the observations and representations that `certify_closure` takes.

    encoder: from one episode's stacked observations (n, ...) to their representations (n, width).
    steps: the most actions in an episode. One that terminates earlier is kept as far as it went.
    policy: from an observation to an action. By default, actions are drawn at random.
    state: from an observation to the true state, a label or numbers. By default, the observation itself,
        unless it is an image or longer than 64 numbers.
    """
    if episodes < 1 or steps < 1:
        raise InputError(f"episodes is {episodes} and steps is {steps}. Give 1 or more of each.")
    env.action_space.seed(stable_hash(seed, "actions") % 2**32)
    tables, representations = [], []
    for episode in range(episodes):
        seen, states, actions = _play(env, stable_hash(seed, "episode", episode) % 2**32, steps, policy, state)
        (encoded,) = read_arrays(encoder(seen), "the encoder's result").values()
        if encoded.values.ndim != 2 or len(encoded.values) != len(seen):
            raise InputError(
                f"The encoder returned shape {encoded.values.shape} for {len(seen)} observations. Return one row each."
            )
        columns = {name: pl.concat([column.clear(1), column]) for name, column in described("action", actions).items()}
        if state is not None or (seen.ndim <= 2 and seen[0].size <= _WIDEST_STATE and seen.dtype != object):
            columns |= described("state", states if state is not None else seen)
        tables.append(pl.DataFrame({"episode": np.full(len(seen), episode), "step": np.arange(len(seen))} | columns))
        representations.append(encoded.values)
    return pl.concat(tables), np.concatenate(representations)


def _play(
    env: Any, seed: int, steps: int, policy: Callable[[Any], Any] | None, state: Callable[[Any], Any] | None
) -> tuple[Array, Array, Array]:
    observation, _ = env.reset(seed=seed)
    actions: list[Array] = []
    seen, states, over = [], [], False
    while True:
        # Copies, because an environment may write each observation into the same array.
        seen.append(np.array(observation))
        states.append(np.array(state(observation)) if state else np.empty(0))
        if over or len(actions) == steps:
            return np.stack(seen), np.stack(states), np.stack(actions)
        action = policy(observation) if policy else env.action_space.sample()
        actions.append(np.array(action))
        observation, _, terminated, truncated, _ = env.step(action)
        over = terminated or truncated
