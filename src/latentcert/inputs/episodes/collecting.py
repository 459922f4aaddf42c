"""Collecting episodes from a Gymnasium environment, through a user's encoder."""

from collections.abc import Callable
from typing import Any

import polars as pl

from latentcert.checks.arrays import Array
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.inputs.episodes.playing import Simulator
from latentcert.inputs.episodes.variables import Variables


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
        state: From an observation to the true state, a label, numbers, or a dictionary of those by name. By default,
            the observation itself, unless it is an image, a dictionary or longer than 64 numbers.
    """
    log = Simulator(env, encoder, state, policy, steps).play(episodes, seed)
    framing = Framing.of_lengths(log.lengths, flat=True)
    table, _ = framing.table(Ragged.of(log.actions, "the actions", True), None, None)
    states = {} if log.states is None else Variables.of(log.states, "the states", framing).named()
    rewards = None if log.rewards is None else Ragged.of(log.rewards, "the rewards", True)
    outcomes = framing.outcomes(rewards, Ragged.of(log.terminated, "the endings", True), None)
    return table.with_columns(**outcomes, **states), log.latents
