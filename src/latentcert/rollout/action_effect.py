"""The checks of `action_effect`."""

from collections.abc import Callable

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, joined
from latentcert.dynamics.effect import Effects, advantages, effect_checks
from latentcert.dynamics.matching import GUESSES
from latentcert.dynamics.missed import Responses, apart_from_start, missed_checks
from latentcert.numerics.seeds import evenly_spaced
from latentcert.rollout.rollouts import Rollouts
from latentcert.schema.base import Floats

_JUDGED_STEPS = 16


def action_effect(
    rollouts: Rollouts, overlap: pl.DataFrame, actions: Callable[[int], list[str | None]]
) -> ChecksAndMetrics:
    """`actions` names those that can be judged at a step."""
    state, gates, horizon, units = rollouts.state, rollouts.cell.gates, rollouts.cell.protocol.horizon, rollouts.units
    truth, true, own, matched = map(rollouts.by_step, ("state", "true_read", "read", "matched_read"))
    surprises = rollouts.steps.select("^surprise_.*$").to_numpy().reshape(len(units), horizon, -1).swapaxes(0, 1)

    def summed(targets: Floats) -> Floats:
        each = np.stack([advantages(state, *step) for step in zip(own, matched, targets, strict=True)])
        return (each * rollouts.counted).sum(axis=(0, 2))

    def responses(step: int, last: int) -> list[Responses]:
        """To the action that led to `step`, from then until `last`."""
        start = true[step - 2] if step > 1 else state.from_columns("true_read", rollouts.starts)
        taken, stood = (
            (actions(step), apart_from_start(state, surprises[step - 1], start)),
            own[step - 2] if step > 1 else None,
        )
        return [Responses(*taken, start, true[at], own[at], units, stood) for at in range(step - 1, min(last, horizon))]

    guesses = {name: overlap[name].to_numpy() for name in (*GUESSES, "unit")}
    effects = Effects(summed(truth), summed(own), guesses, surprises[0], units)
    judged = (horizon - evenly_spaced(horizon, _JUDGED_STEPS))[::-1].tolist()
    each_step = [at for step in judged for at in responses(step, step + 1)]
    return joined(
        effect_checks("effect", effects if rollouts.counted.any() else None, gates, rollouts.cell.seed),
        missed_checks("missed", "first action's effect missed", state, responses(1, horizon), gates),
        missed_checks("missed_step", "any action's effect missed", state, each_step, gates),
    )
