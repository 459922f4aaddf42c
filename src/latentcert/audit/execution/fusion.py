"""The metrics of beliefs, and the checks numbered 3 to 16."""

import numpy as np
import polars as pl

from latentcert.audit.execution.performance import Performance, ratio
from latentcert.audit.figures import Near, Stage
from latentcert.audit.inference import Paired, codes
from latentcert.checks.arrays import Floats


class Fusion:
    def __init__(self, performance: Performance, beliefs: pl.DataFrame, information: pl.DataFrame) -> None:
        self.performance, self.information = performance, information
        self.rows = {table["row"][0]: table for table in beliefs.partition_by("row")}
        self.rows["zero"] = information.select(commutator_error="commutator")
        self.modalities = performance.part.facts["modalities"]

    def _column(self, row: str, score: str) -> Floats:
        return self.rows[row][score].cast(pl.Float64).to_numpy()

    def _relative(self, row: str, control: str, score: str) -> float | None:
        values = self._column(row, score)
        known = np.isfinite(values)
        return ratio(values[known].sum(), self._column(control, score)[known].sum())

    def figures(self) -> dict[str, float]:
        found = Stage()
        for row in self.rows.keys() - {"zero"}:
            energy, ordered = self._column(row, "energy"), self._relative(row, "zero", "commutator_error")
            found.measure(f"energy.{row}", ratio(np.nansum(energy), np.isfinite(energy).sum()))
            found.measure(f"nmse.{row}", self._relative(row, "prior", "squared_error"))
            found.measure(f"commutator.{row}", None if ordered is None else np.sqrt(ordered))
        for column in self.information:
            if column.name.startswith("trace."):
                found.measure(column.name, column.to_numpy().mean())
        found.measure("information.least", self.information["least_information"].to_numpy().min())
        return dict(sorted(found.metrics.items()))

    def check(self, stage: Stage, ordered: bool) -> None:
        """`ordered` is whether a commutator can show an effect of order."""
        cell, figures, groups = self.performance.cell, self.figures(), codes(self.performance.entities["group"])
        gates = cell.gates

        def beats(claim: str, name: str, number: int, row: str, control: str, score: str, **scope: str) -> None:
            worse, better = self._column(control, score), self._column(row, score)
            known = np.isfinite(worse - better)
            p = Paired.of(worse[known], better[known], groups[known]).p(gates["min_units"])
            scope["check"] = str(number)
            if known.any():
                stage.check(claim, name, p, "<=", gates["alpha"], scope=scope)
            else:
                stage.untestable(claim, name, scope)

        claim = "fusion_closure"
        for place, name in enumerate(self.modalities):
            row = f"modality.{name}"
            beats(claim, "modality_beats_prior", 4 if place else 3, row, "prior", "energy", modality=name)
            beats(claim, "fused_beats_modality", 5, "fused", row, "energy", modality=name)
            beats(claim, "fused_mean_beats_modality", 9, "fused", row, "squared_error", modality=name)
        for number, control in enumerate(("prior", "wrong", "point"), 6):
            beats(claim, f"fused_beats_{control}", number, "fused", control, "energy")
        narrowest = min(figures[f"trace.modality.{name}"] for name in self.modalities)
        gate = Near((1 - 1e-9) * narrowest, 0)
        stage.check(claim, "trace_falls", figures["trace.fused"], "<", gate, scope={"check": "10"})
        least = figures["information.least"]
        stage.check(claim, "full_rank", least, ">", gates["information_floor"], scope={"check": "11"})
        if ordered:
            for number, control in enumerate(("zero", "prior", "point"), 12):
                beats("ordered_execution", f"commutator_beats_{control}", number, "fused", control, "commutator_error")
        else:
            stage.untestable("ordered_execution", "shared_tail", origin="ours")
        if self.performance.fitted.facts["rank"] == 1:
            stage.untestable("off_diagonal", "beats_diagonal")
        else:
            beats("off_diagonal", "fused_beats_diagonal", 15, "fused", "diagonal", "energy")
            beats("off_diagonal", "commutator_beats_diagonal", 16, "fused", "diagonal", "commutator_error")


def checks_passed(*stages: Stage) -> int:
    outcomes: dict[str, list[bool | None]] = {}
    for check in (check for stage in stages for checks in stage.checks.values() for check in checks):
        if "check" in check.scope:
            outcomes.setdefault(check.scope["check"], []).append(check.as_check().passed)
    return sum(map(all, outcomes.values()))
