"""What a reader of closure's headline alone would wrongly conclude."""

from collections.abc import Mapping
from itertools import compress

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, norms
from latentcert.checks.findings import Findings
from latentcert.checks.reasons import borderline
from latentcert.checks.records import Claim, Verdict
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.forest import Moves, lengths, take
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence
from latentcert.trajectories.closure.live_model import NotFinite
from latentcert.trajectories.closure.probes import gated_variables
from latentcert.trajectories.closure.settings import BOUNDED
from latentcert.trajectories.probes import add_last_action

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


_MISREAD = 0.5


def add_caveats(evidence: SiteEvidence, claims: Mapping[str, Claim], found: Findings) -> None:
    """With the figures and evidence that they rest on."""
    found.caveats |= borderline(claims)
    if evidence.fit.state:
        train, held = evidence.evaluation.known[0], evidence.evaluation.held
        add_last_action(evidence.state, gated_variables(evidence), train, held, found)
    if claims["closure"].verdict != Verdict.SUPPORTED:
        return
    if claims["behaviour"].verdict == Verdict.NOT_SUPPORTED:
        worst = min(found.values_of("behaviour", "accuracy").values())
        found.caveats["behaviour"] = (
            f"The model itself gets as few as {worst:.0%} of its answers right, so the maps describe its "
            "representation and do not show that it can do the task."
        )
    if misread := _misread_action(evidence):
        found.caveats["misread_action"] = (
            f'After the action "{misread[0]}", {misread[1]} is mostly misread from the prediction. The checks on the '
            "state pool the actions, so a rare one that the representation gets wrong does not fail them."
        )
    if length := _first_miss(evidence, found):
        found.caveats["diverges"] = (
            f"After {length} steps in a row the error is over its gate, so what holds for two steps does not hold for "
            "long rollouts."
        )


def _misread_action(evidence: SiteEvidence) -> tuple[str, str] | None:
    """The action and the variable that are read worst, if that is more wrong than right."""
    state, gated, found = evidence.state, gated_variables(evidence), []
    for (action,), rows in evidence.kept("steps").partition_by("key", as_dict=True).items():
        each = state.each(state.from_columns("read", rows), state.from_columns("state", rows))
        for variable, read, truth in compress(each, gated):
            known = variable.known(truth)
            if rows["unit"].filter(known).n_unique() >= evidence.cell.gates.min_units:
                loss = variable.loss(read, truth)[known].mean() / (1 if variable.labels is None else 2)
                found.append((float(loss), str(action), state.called(variable)))
    worst = max(found, default=None)
    return worst[1:] if worst and worst[0] > _MISREAD else None


def _first_miss(evidence: SiteEvidence, found: Findings) -> int | None:
    kept, tables = evidence.kept("steps")["row"].to_numpy(), []
    for length in LENGTHS[2:]:
        if (rows := word_rows(evidence.evaluation, kept, length, BOUNDED.probing_starts)) is None:
            break
        tables.append(rows)
        found.tables[f"words/{evidence.evaluation.site}"] = pl.concat(tables)
        with np.errstate(over="ignore"):
            error = evidence.metric.error(rows["map"].to_numpy(), rows["moved"].to_numpy())
        found.metrics[f"word_error.{length}"] = error
        if error is not None and error >= evidence.cell.gates.composition_error:
            return length
    return None
