"""The oracle: does the executor predict an entity's responses from its exact coordinate?"""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from latentcert.claims.checks import check
from latentcert.execution.chart import ReadoutChart
from latentcert.execution.settings import ExecutionGates
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle
from latentcert.schema.claim import Check

Execute = Callable[[str, Floats], Floats]
"""A name for the record and θ (..., rank) → responses (..., width), from the real executor in float64."""


def squared_error(predicted: Floats, true: Floats) -> Floats:
    return np.square(predicted - true).mean(axis=-1)


def ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom > 0 else None


def oracle_rows(execute: Execute, chart: ReadoutChart, part: Bundle, words: Sequence[str]) -> pl.DataFrame:
    """Each entity's squared error with its own θ, with θ = 0, and for the mean of the part's true responses."""
    true = chart.responses(part, words)
    executed = execute("oracle", np.vstack([chart.coordinates(part), np.zeros(chart.rank)]))
    # About the first entity, so that equal responses have a variance of exactly zero.
    shifted = true - true[0]
    errors = {
        "oracle": squared_error(executed[:-1], true),
        "centre": squared_error(executed[-1], true),
        "blind": squared_error(shifted.mean(axis=0), shifted),
    }
    return part.tables["entities"].select("entity", "group").with_columns(**errors)


def oracle_nmse(rows: pl.DataFrame, *against: str) -> float | None:
    """By default against the better baseline: an untrained executor's own G(0) is easy to beat."""
    error, *baselines = (float(rows[name].to_numpy().mean()) for name in ("oracle", *(against or ("centre", "blind"))))
    return ratio(error, min(baselines))


def oracle_metrics(rows: pl.DataFrame, name: str) -> dict[str, float | None]:
    each = {f"oracle.{baseline}.{name}": oracle_nmse(rows, baseline) for baseline in ("centre", "blind")}
    return {f"oracle.nmse.{name}": oracle_nmse(rows), **each}


def oracle_checks(rows: pl.DataFrame, gates: ExecutionGates, split: str) -> list[Check]:
    advice = {
        "dev": "Raise protocol.executor_updates, or protocol.chart_rank if the chart's residual is high.",
        "test": "The executor does not carry over to these words, so they say nothing of the representation.",
    }[split]
    return [
        check(
            name,
            oracle_nmse(rows, baseline),
            "<",
            gates.oracle_nmse,
            origin="paper" if baseline == "centre" else "ours",
            scope={"check": "1" if split == "dev" else "2"},
            measure=f"error ÷ the {short}'s",
            fails=f"Even with exact coordinates, the executor does not clearly beat {what} on the {split} words",
            advice=advice,
            lacks=f"The {split} entities all respond alike to the {split} words. Use entities or words that differ.",
        )
        for name, baseline, short, what in (
            ("nmse_against_mean", "blind", "mean", "an entity-blind mean"),
            ("nmse_against_centre", "centre", "centre", "its own prediction at the chart's centre"),
        )
    ]
