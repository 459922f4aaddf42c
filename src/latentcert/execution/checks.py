"""Checks 3 to 16, and the figures of table 4, from the evidence rows alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.claims.checks import check, untestable
from latentcert.claims.controls import beats
from latentcert.execution.oracle import ratio
from latentcert.execution.settings import ExecutionCell
from latentcert.numerics.inference import unit_means
from latentcert.schema.base import Floats
from latentcert.schema.claim import Check

NUMBERED = 16
_NO_PAIR = 'No two of these words are each other\'s reverse. Hold out such a pair, like "A B" and "B A".'
_NO_DONOR = (
    "Too few entities have another that agrees on protocol.match_on and has other evidence. "
    "Match on fewer attributes, or hold out more."
)


@dataclass(frozen=True)
class Scores:
    """`rows` and `information` are as `Comparison` gives them. In each, every row lists the entities in one order."""

    cell: ExecutionCell
    modalities: Sequence[str]
    rows: pl.DataFrame
    information: pl.DataFrame

    def of(self, row: str, score: str) -> Floats:
        """One value an entity; NaN where there is none. The row `zero` predicts no effect of order."""
        if row == "zero":
            return self.information["commutator"].to_numpy()
        values = self.rows.filter(row=row)[score].to_numpy()
        return values if len(values) else np.full(self.information.height, np.nan)

    def beats(self, number: int, name: str, ours: str, control: str, score: str, fails: str) -> Check:
        advantages, scope = self.of(control, score) - self.of(ours, score), {"check": str(number)}
        for row in (ours, control):
            if row.startswith("modality."):
                scope["modality"] = row.removeprefix("modality.")
        known = ~np.isnan(advantages)
        if score == "commutator_error" and not known.any():
            return untestable(name, _NO_PAIR, scope)
        units = unit_means(advantages[known], self.information["group"].rank("dense").to_numpy()[known])
        if control == "wrong" and not known.all() and len(units) < self.cell.gates.min_units:
            return untestable(name, _NO_DONOR, scope)
        return beats(name, units, self.cell.gates, self.cell.seed, origin="paper", fails=fails, scope=scope)

    def mean(self, name: str) -> float:
        return float(self.information[name].to_numpy().mean())


def fusion_checks(scores: Scores) -> list[Check]:
    singles = [f"modality.{name}" for name in scores.modalities]
    on_energy = {
        6: ("prior", "The fused belief predicts no better than the prior"),
        7: ("wrong", "Fusing in a wrong entity's evidence does as well, so the gain is not about this entity"),
        8: ("point", "Averaging two point estimates does as well as the fused belief"),
    }
    alone = "One modality alone predicts no better than the prior"
    fused = "The fused belief predicts no better than one modality alone"
    return [
        *(
            scores.beats(4 if i else 3, "modality_beats_prior", s, "prior", "energy", alone)
            for i, s in enumerate(singles)
        ),
        *(scores.beats(5, "fused_beats_modality", "fused", single, "energy", fused) for single in singles),
        *(scores.beats(n, f"fused_beats_{row}", "fused", row, "energy", why) for n, (row, why) in on_energy.items()),
        *(scores.beats(9, "fused_mean_beats_modality", "fused", single, "squared_error", fused) for single in singles),
        check(
            "trace_falls",
            scores.mean("trace.fused"),
            "<",
            # Rounding alone must not pass it where a modality adds nothing.
            (1 - 1e-9) * min(scores.mean(f"trace.{single}") for single in singles),
            origin="paper",
            scope={"check": "10"},
            fails="Fusion leaves the belief no narrower than one modality does",
        ),
        check(
            "full_rank",
            scores.information["least_information"].to_numpy().min(),
            ">",
            scores.cell.gates.information_floor,
            origin="paper",
            scope={"check": "11"},
            fails="Together the modalities say nothing of some direction of the chart",
        ),
    ]


def order_checks(scores: Scores) -> list[Check]:
    controls = {12: ("zero", "assuming none"), 13: ("prior", "the prior"), 14: ("point", "point estimates")}
    fails = "The fused belief predicts the effect of order no better than"
    return [
        scores.beats(number, f"commutator_beats_{row}", "fused", row, "commutator_error", f"{fails} {what}")
        for number, (row, what) in controls.items()
    ]


def off_diagonal_checks(scores: Scores, rank: int) -> list[Check]:
    if rank == 1:
        return [untestable("beats_diagonal", "A chart of rank 1 has nothing off the diagonal. Raise its rank.")]
    fails = "A diagonal information matrix predicts {} as well as the full one"
    return [
        scores.beats(15, "fused_beats_diagonal", "fused", "diagonal", "energy", fails.format("the responses")),
        scores.beats(
            16,
            "commutator_beats_diagonal",
            "fused",
            "diagonal",
            "commutator_error",
            fails.format("the effect of order"),
        ),
    ]


def passed_of_sixteen(checks: Iterable[Check]) -> int:
    """A numbered check may have several parts, such as one for each modality. It passes if they all do."""
    outcomes: dict[str, bool] = {}
    for made in checks:
        if number := made.scope.get("check"):
            outcomes[number] = outcomes.get(number, True) and bool(made.passed)
    return sum(outcomes.values())


def belief_metrics(scores: Scores) -> Mapping[str, float | None]:
    metrics: dict[str, float | None] = {}
    for row in scores.rows["row"].unique(maintain_order=True):
        if not (known := ~np.isnan(scores.of(row, "energy"))).any():
            continue
        energy, error, commutator, prior, zero = (
            float(scores.of(*which)[known].mean())
            for which in (
                (row, "energy"),
                (row, "squared_error"),
                (row, "commutator_error"),
                ("prior", "squared_error"),
                ("zero", "commutator_error"),
            )
        )
        metrics |= {
            f"energy.{row}": energy,
            f"nmse.{row}": ratio(error, prior),
            f"commutator.{row}": ratio(commutator**0.5, zero**0.5),
        }
    metrics |= {name: scores.mean(name) for name in scores.information.columns if name.startswith("trace.")}
    return metrics | {"information.least": scores.information["least_information"].to_numpy().min()}
