"""Each entity's scores under each belief and control, and the means that a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.execution.oracle import ratio
from latentcert.execution.settings import ExecutionCell
from latentcert.schema.base import Floats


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

    def mean(self, name: str) -> float:
        return float(self.information[name].to_numpy().mean())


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
