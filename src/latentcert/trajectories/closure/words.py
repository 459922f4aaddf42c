"""Long words: the closed-loop error after many steps, and the check `diverges` of `composition`."""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, norms
from latentcert.checks.check import ChecksAndMetrics, Metrics, check
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.forest import Moves, lengths, take
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence
from latentcert.trajectories.closure.settings import Bounds
from latentcert.trajectories.own_models import NotFinite
from latentcert.trajectories.transitions import actions_at

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
"""The lengths of word at which the closed-loop error is measured."""
_MOST_ENDS = 100_000
_LARGEST_ERROR = 10.0
"""A walk's error is capped, so that one walk decides nothing."""


def word_checks(evidence: SiteEvidence) -> tuple[ChecksAndMetrics, pl.DataFrame | None]:
    """Check that the error of words of 3 to 16 actions stays under `composition_error`. Also give the walks' table.

    The one check is at the first length that fails, or else at the worst. With no such words there is none.
    """
    kept, tables, checks = evidence.without_repeats("steps")["row"].to_numpy(), [], []
    metrics: Metrics = {}
    for length in LENGTHS[2:]:
        rows = word_rows(evidence.evaluation, kept, length, Bounds.probing_starts)
        if rows is None or evidence.metric.units(rows) < evidence.cell.gates.min_units:
            break
        tables.append(rows)
        checks.append(made := _length_check(evidence, rows, length))
        metrics[f"word_error.{length}"] = made.value
        if made.passed is False:
            return ([made], metrics), pl.concat(tables)
    if not checks:
        return ([], {}), None
    return ([max(checks, key=lambda made: made.interval[1] if made.interval else 0.0)], metrics), pl.concat(tables)


def _length_check(evidence: SiteEvidence, rows: pl.DataFrame, length: int) -> Check:
    """The check `diverges` on the walks of one length."""
    metric = evidence.metric
    size = pl.col("moved") if metric.kind == "relative" else pl.lit(np.sqrt(metric.variance))
    rows = rows.with_columns(key=pl.lit(""), map=pl.min_horizontal("map", _LARGEST_ERROR * size))
    return check(
        "diverges",
        metric.overall(rows, "map"),
        "<",
        evidence.cell.gates.composition_error,
        origin="ours",
        scope={"length": str(length)},
        measure="error of long words",
        fails=f"After {length} predicted steps in a row, the prediction is too far from where the real ones land",
        **evidence.error_interval(rows),
    )


def word_rows(evaluation: SiteEvaluation, kept: Array, length: int, most: int) -> pl.DataFrame | None:
    """The table of errors on up to `most` held walks of one length whose first step ends in a `kept` row.

    None where no such walk of scored actions can be predicted.
    """
    held, fit = evaluation.held, evaluation.fit
    rows = held.lineage(evenly_spaced(len(held), _MOST_ENDS), length)
    rows = rows[np.isin(rows[:, 1], kept) & held.ordinary[rows].all(axis=1)]
    rows = rows[evenly_spaced(len(rows), most)]
    if held.inputs is None:
        rows = rows[(held.codes("action", fit.scored)[rows[:, 1:]] >= 0).all(axis=1)]
    with np.errstate(over="ignore", invalid="ignore"):
        if not len(rows) or (ends := _ends(evaluation, rows)) is None:
            return None
        distances = norms(ends - evaluation.array[rows[:, -1]])
    metric, moved = fit.scales.metric("relative"), lengths(evaluation.array, Moves(rows))
    return pl.DataFrame(
        {
            "length": length,
            "row": rows[:, -1].astype(np.int64),
            "unit": held.units[rows[:, 0]],
            "moved": metric.divisors(moved, fit.scored),
            "map": np.where(np.isnan(distances), np.inf, distances),
        }
    )


def _ends(evaluation: SiteEvaluation, rows: Array) -> Floats | None:
    """The closed-loop predicted ends of walks given as row numbers. They are infinite if the predictor overflows."""
    h, endpoints = take(evaluation.array, rows[:, 0]), evaluation.endpoints
    if endpoints.stored is not None:
        return endpoints.observed(h, ("",) * (rows.shape[1] - 1), Moves(rows))
    try:
        for column in rows.T[1:]:
            h = endpoints.step_each(h, actions_at(evaluation.held, column))
    except NotFinite:
        return np.full_like(h, np.inf)
    return h
