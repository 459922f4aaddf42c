"""The checks of the rollout claims, from evidence rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, Metrics, all_pass, joined
from latentcert.dynamics.change import Change, Walks, change_checks, changes
from latentcert.dynamics.effect import Effects, advantages, effect_checks
from latentcert.dynamics.matching import GUESSES
from latentcert.dynamics.missed import Responses, apart_from_start, missed_checks
from latentcert.dynamics.state import State
from latentcert.rollout.settings import RolloutCell
from latentcert.schema.base import Array, Floats
from latentcert.schema.claim import Check


@dataclass(frozen=True)
class Rollouts:
    """The states of every start's rollout, true and read."""

    cell: RolloutCell
    state: State
    starts: pl.DataFrame
    steps: pl.DataFrame

    @cached_property
    def units(self) -> Array:
        return self.starts["unit"].to_numpy()

    def by_step(self, name: str) -> Floats:
        """(horizon, starts, variables)"""
        return self.state.from_columns(name, self.steps).reshape(self.starts.height, -1, len(self.state)).swapaxes(0, 1)

    @cached_property
    def changes(self) -> list[list[Change]]:
        """At each step, each variable's."""
        start, read_start = (self.state.from_columns(name, self.starts) for name in ("state", "true_read"))
        ends = zip(*map(self.by_step, ("state", "true_read", "read")), strict=True)
        gates, seed, horizon = self.cell.gates, self.cell.seed, self.cell.protocol.horizon
        return [
            changes(self.state, Walks(start, end, read_start, true, read, self.units), gates, seed, step == horizon)
            for step, (end, true, read) in enumerate(ends, start=1)
        ]

    @cached_property
    def change_checks(self) -> list[list[Check]]:
        """At each step."""
        return [change_checks("change", self.state, found, self.cell.gates) for found in self.changes]

    @property
    def reach(self) -> int:
        """The last step of the first unbroken run of steps at which change passes."""
        passes = [*map(all_pass, self.change_checks), False]
        return passes.index(False, passes.index(True)) if any(passes) else 0

    def captured(self, step: int) -> dict[str, float]:
        return {c.variable.name: c.captured for c in self.changes[step - 1] if c.moves and c.captured is not None}

    @cached_property
    def counted(self) -> Array:
        """(horizon, starts, variables): where a variable moves, and its truth can be read."""
        moves = np.array([[change.moves for change in found] for found in self.changes])
        known = [
            variable.known(values) for variable, values in self.state.each(self.state.from_columns("state", self.steps))
        ]
        return moves[:, None] & np.column_stack(known).reshape(self.starts.height, -1, len(self.state)).swapaxes(0, 1)


def state_change(rollouts: Rollouts) -> ChecksAndMetrics:
    horizon = rollouts.cell.protocol.horizon
    metrics: Metrics = {"reach": rollouts.reach}
    for step in range(1, horizon + 1):
        captured = rollouts.captured(step)
        metrics[f"captured.{step}"] = min(captured.values(), default=None)
        if len(rollouts.state) > 1:
            metrics |= {f"captured.{step}.{name}": value for name, value in captured.items()}
    metrics["captured"] = metrics[f"captured.{horizon}"]
    # The worst comes first, since a reason names the first check that fails.
    checks = sorted(rollouts.change_checks[-1], key=lambda made: np.inf if made.value is None else made.value)
    return [made.model_copy(update={"scope": made.scope | {"step": str(horizon)}}) for made in checks], metrics


def first_failure(rollouts: Rollouts) -> str:
    """Where a rollout that does not hold to the horizon gives way."""
    reach = rollouts.reach
    failures = ((step, each) for step, each in enumerate(rollouts.change_checks, start=1) if step > reach)
    for step, checks in failures:
        if failed := [made for made in checks if made.passed is False]:
            worst = min(failed, key=lambda made: made.value or 0.0)
            name = f'"{worst.scope["variable"]}"' if worst.scope else "The state"
            return f"{name} first fails at step {step}, and the reach is {reach} step{'s' * (reach != 1)}."
    return ""


def action_effect(rollouts: Rollouts, overlap: pl.DataFrame, actions: list[str | None]) -> ChecksAndMetrics:
    state, gates = rollouts.state, rollouts.cell.gates
    truth, true, own, matched = map(rollouts.by_step, ("state", "true_read", "read", "matched_read"))

    def summed(targets: Floats) -> Floats:
        each = np.stack([advantages(state, *step) for step in zip(own, matched, targets, strict=True)])
        return (each * rollouts.counted).sum(axis=(0, 2))

    effects = Effects(summed(truth), summed(own), {name: overlap[name].to_numpy() for name in GUESSES}, rollouts.units)
    start, unforetold = (
        state.from_columns("true_read", rollouts.starts),
        rollouts.starts.select("^surprise_.*$").to_numpy(),
    )
    unforetold = apart_from_start(state, unforetold, start)
    responses = [Responses(unforetold, start, end, read, rollouts.units) for end, read in zip(true, own, strict=True)]
    return joined(
        effect_checks("effect", effects if rollouts.counted.any() else None, gates, rollouts.cell.seed),
        missed_checks("missed", state, responses, actions, gates),
    )


def latent_metrics(steps: pl.DataFrame, choices: pl.DataFrame) -> Metrics:
    """They gate nothing, and need no state."""
    horizon = int(steps["step"].to_numpy().max())
    diverged, error, staying = (steps[n].to_numpy().reshape(-1, horizon) for n in ("diverged", "error", "staying"))
    choice = choices["choice"].to_numpy().reshape(-1, horizon)
    metrics: Metrics = {}
    for index in range(horizon):
        lost, moved = diverged[:, index], staying[:, index].sum()
        metrics[f"latent_error.{index + 1}"] = (
            np.sqrt(error[:, index].sum() / moved) if moved and not lost.any() else None
        )
        metrics[f"choice.{index + 1}"] = choice[:, index].mean()
        metrics[f"diverged.{index + 1}"] = lost.mean() if lost.any() else None
    return metrics
