"""The sealed claims and the metrics of a held part, from its rows."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.columns import states_in
from latentcert.audit.figures import Near, Stage, slack_of
from latentcert.audit.rollout.choices import choices_table
from latentcert.audit.rollout.fit import has_model
from latentcert.audit.rollout.rows import Rows
from latentcert.audit.rollout.steps import steps_table
from latentcert.audit.state.actions import OneHot
from latentcert.audit.state.by_variable import ByVariable
from latentcert.audit.state.change import Change, guard_change, measure_captured, moving_places
from latentcert.audit.state.effect import Contrast, guard_effect
from latentcert.audit.state.missed import MOST_LABELS, Surprised, missed, taken_widely
from latentcert.audit.state.overlap import overlap
from latentcert.audit.state.variables import as_numbers
from latentcert.schema.base import Floats

AVAILABLE, CHANGE, EFFECT = "state_available", "state_change", "action_effect"
_STAND_INS = {AVAILABLE: "probe", CHANGE: "change", EFFECT: "effect"}
_TABLES = ("probe", "starts", "steps", "overlap", "choices")


def score(rows: Rows) -> Stage:
    stage, probes = Stage(claimed=rows.held.claimed), rows.fit.probes
    stage.measure("starts", len(rows.kept))
    stage.measure("left_out.repeats", rows.repeats)
    if probes and (table := rows.probe(probes)).height:
        stage.measure("probe.accuracy", probes.judge(stage, rows.part, table, "ours", {}))
    if len(rows.kept):
        starts, matched = rows.starts()
        steps = steps_table(rows, matched)
        _latent(stage, steps, choices_table(rows))
        if probes:
            judged = _Judged(stage, rows, probes, starts, steps.partition_by("step"))
            judged.effect(judged.change())
            judged.missed()
    for claim, name in _STAND_INS.items():
        if claim not in stage.checks:
            stage.untestable(claim, name, origin="ours")
    for name in _TABLES:
        if name not in rows.settled:
            rows.settle(name, {})
    return stage


def _latent(stage: Stage, steps: pl.DataFrame, choices: pl.DataFrame) -> None:
    for (step,), table in steps.partition_by("step", as_dict=True).items():
        error, staying, diverged = (table[name].to_numpy() for name in ("error", "staying", "diverged"))
        if diverged.any():
            stage.measure(f"diverged.{step}", diverged.mean())
        elif staying.any():
            stage.measure(f"latent_error.{step}", np.sqrt(error.sum() / staying.sum()))
        stage.measure(f"choice.{step}", choices.filter(step=step)["choice"].to_numpy().mean())


@dataclass(frozen=True)
class _Judged:
    """The checks on the state, over kept starts."""

    stage: Stage
    rows: Rows
    probes: ByVariable
    starts: pl.DataFrame
    steps: list[pl.DataFrame]
    """One table for each step."""

    def _changes(self, step: pl.DataFrame) -> list[Change]:
        states, readings = (
            np.stack([states_in(self.starts, name), states_in(step, name)], axis=1) for name in ("state", "true_read")
        )
        read, units = states_in(step, "read"), self.starts["unit"].to_numpy()
        return [
            Change(variable, states[..., place], readings[..., place], read[:, place], units)
            for place, variable in enumerate(self.probes.variables)
        ]

    def change(self) -> list[list[int]]:
        """Gives, for each step, the places of the variables that move."""
        stage, cell, moving, passes = self.stage, self.rows.cell, [], []
        for number, step in enumerate(self.steps, 1):
            changes, alone = self._changes(step), Stage()
            moving.append(moving_places(stage, cell, f"captured.{number}", changes))
            measure_captured(stage, f"captured.{number}", changes, moving[-1])
            guard_change(alone, cell, CHANGE, "change", changes, moving[-1], intervals=False)
            passes.append(alone.passes(CHANGE))
        first = passes.index(True) if any(passes) else None
        stage.measure("reach", 0 if first is None else [*passes, False].index(False, first))
        stage.measure("captured", stage.metrics.get(f"captured.{len(passes)}"))
        if not self._lacks_a_map():
            guard_change(stage, cell, CHANGE, "change", changes, moving[-1], {"step": str(len(passes))})
        return moving

    def _lacks_a_map(self) -> bool:
        rows, coding = self.rows, self.rows.fit.linear.coding
        if has_model(rows.cell) or not isinstance(coding, OneHot):
            return False
        return bool((coding.places(rows.part, rows.kept.rows[:, rows.history :]) < 0).any())

    def effect(self, moving: list[list[int]]) -> None:
        stage, cell, units, interval = self.stage, self.rows.cell, self.starts["unit"].to_numpy(), None
        share = overlap(self.rows.overlap(self.probes))
        if any(moving):
            readings = ([states_in(step, name) for name in ("state", "read", "matched_read")] for step in self.steps)
            effect = Contrast.summed(
                [
                    Contrast(self.probes.variables, places, states, own, matched, units)
                    for places, (states, own, matched) in zip(moving, readings, strict=True)
                ]
            )
            interval = effect.interval(cell.seed)
            stage.measure("effect", effect.value())
            stage.measure("overlap", share)
            for bound, value in zip(("low", "high"), interval or (), strict=False):
                stage.measure(f"effect.{bound}", value)
        testable = share >= cell.gates["overlap"] and len(np.unique(units)) >= cell.gates["min_units"]
        guard_effect(stage, cell, EFFECT, "effect", interval if testable else None)

    def missed(self) -> None:
        rows, variables, units = self.rows, self.probes.variables, self.starts["unit"].to_numpy()
        start, coding, judged = states_in(self.starts, "true_read"), rows.fit.linear.coding, None
        surprises = _unexplained(states_in(self.starts, "surprise"), as_numbers(variables, start, MOST_LABELS))
        if isinstance(coding, OneHot):
            first = coding.places(rows.part, rows.kept.rows[:, rows.history])
            judged = taken_widely(first, units, len(coding.names), rows.cell)
        steps = [
            Surprised(surprises, start, states_in(step, "true_read"), states_in(step, "read"), units)
            for step in self.steps
        ]
        if (value := missed(variables, steps, judged, rows.cell)) is not None:
            # The fit that the surprises lose may have a condition number of 1e6.
            value = Near(value, slack_of(value) + 1e-9)
            self.stage.measure("missed", value)
            self.stage.check(EFFECT, "missed", value, "<", rows.cell.gates["missed_effect"], "ours")


def _unexplained(surprises: Floats, readings: Floats) -> Floats:
    design = np.column_stack([np.ones(len(readings)), readings])
    if len(design) < 4 * design.shape[1]:
        return surprises
    return surprises - design @ np.linalg.lstsq(design, surprises, rcond=1e-6)[0]
