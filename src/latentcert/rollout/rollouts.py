"""What the evidence rows say of the rollouts, step by step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.claims.checks import Metrics, all_pass, any_fail
from latentcert.dynamics.change import Change, Walks, captured_shares, change_checks, changes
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
        count, gates = len(np.unique(self.units)), self.cell.gates
        advice = (
            f"Only {count} are long enough for the history and the horizon. Lower those, or record more: it takes "
            f"about {5 * gates.min_units} such episodes in all."
            if count < gates.min_units
            else "Try another horizon, or hold out more."
        )
        steps = enumerate(self.changes, start=1)
        return [change_checks("change", self.state, found, gates, f" by step {at}", advice) for at, found in steps]

    @property
    def reach(self) -> int:
        """The last step of the first run of steps at which change passes. Only a failure breaks a run."""
        reach = 0
        for step, checks in enumerate(self.change_checks, start=1):
            if reach and any_fail(checks):
                break
            reach = step if all_pass(checks) else reach
        return reach

    def captured(self, step: int) -> dict[str, float]:
        return captured_shares(self.changes[step - 1])

    @cached_property
    def counted(self) -> Array:
        """(horizon, starts, variables): where a variable moves, and its truth can be read."""
        moves = np.array([[change.moves for change in found] for found in self.changes])
        known = [
            variable.known(values) for variable, values in self.state.each(self.state.from_columns("state", self.steps))
        ]
        return moves[:, None] & np.column_stack(known).reshape(self.starts.height, -1, len(self.state)).swapaxes(0, 1)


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
    return metrics | {"choice": metrics[f"choice.{horizon}"]}
