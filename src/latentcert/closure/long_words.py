"""The closed-loop error after more than two actions."""

import numpy as np
import polars as pl

from latentcert.closure.evidence import SiteEvaluation
from latentcert.closure.live_model import NotFinite
from latentcert.dynamics.forest import Moves, lengths, take
from latentcert.numerics.norms import norms
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Array, Floats

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_ENDS = 100_000


def word_rows(evaluation: SiteEvaluation, kept: Array, length: int, most: int) -> pl.DataFrame | None:
    """Up to `most` of the walks of scored actions that begin with a `kept` step. None where none can be predicted."""
    held, fit = evaluation.held, evaluation.fit
    rows = held.lineage(evenly_spaced(len(held), _MOST_ENDS), length)
    rows = rows[np.isin(rows[:, 1], kept) & held.ordinary[rows].all(axis=1)]
    rows = rows[evenly_spaced(len(rows), most)]
    if held.inputs is None:
        rows = rows[(held.codes("action", fit.scored)[rows[:, 1:]] >= 0).all(axis=1)]
    if not len(rows) or (ends := _ends(evaluation, rows)) is None:
        return None
    metric, moved = fit.scales.metric("relative"), lengths(evaluation.array, Moves(rows))
    return pl.DataFrame(
        {
            "length": length,
            "row": rows[:, -1].astype(np.int64),
            "moved": metric.divisors(moved, fit.scored),
            "map": norms(ends - evaluation.array[rows[:, -1]]),
        }
    )


def _ends(evaluation: SiteEvaluation, rows: Array) -> Floats | None:
    h, endpoints = take(evaluation.array, rows[:, 0]), evaluation.endpoints
    if endpoints.stored is not None:
        return endpoints.observed(h, ("",) * (rows.shape[1] - 1), Moves(rows))
    try:
        for column in rows.T[1:]:
            h = endpoints.step_each(h, evaluation.held, column)
    except NotFinite:
        return np.full_like(h, np.inf)
    return h
