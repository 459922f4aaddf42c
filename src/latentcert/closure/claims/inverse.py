"""`inverse`: does the inverse action's map lead back?"""

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, Metrics, check, untestable
from latentcert.closure.claims.behaviour import accuracy, answers
from latentcert.closure.endpoints import ROUND_TRIP
from latentcert.closure.evidence import Columns, SiteEvaluation, SiteEvidence
from latentcert.dynamics.forest import Moves, Word
from latentcert.numerics.norms import norms
from latentcert.schema.base import Floats


def _inverses(evaluation: SiteEvaluation) -> dict[str, str]:
    return {
        a: b for a, b in evaluation.algebra.inverses(evaluation.fit.scored).items() if a not in evaluation.fit.left_out
    }


def round_trip_rows(evaluation: SiteEvaluation) -> pl.DataFrame:
    """For each step of an action with an inverse, how far the round trip ends from its start."""
    inverses = {a: b for a, b in _inverses(evaluation).items() if evaluation.endpoints.knows(b, ("undo", "action"))}

    def columns(word: Word, moves: Moves, h: Floats, natural: Floats) -> Columns:
        back = evaluation.endpoints.after(h, (word[0], inverses[word[0]]), use=ROUND_TRIP)
        return {} if back is None else {"map": norms(back - h)}

    return evaluation.rows(
        {word: moves for word, moves in evaluation.held.walks(1).items() if word[0] in inverses}, columns
    )


def inverse_checks(evidence: SiteEvidence, scaffold: str | None) -> ChecksAndMetrics:
    cell, evaluation = evidence.cell, evidence.evaluation
    inverses = _inverses(evaluation)
    if not inverses:
        return [untestable("round_trip", "No action is known to have an inverse. Name some in protocol.inverses.")], {}
    rows = evidence.kept("round_trips")
    relative = evaluation.fit.scales.metric("relative")
    errors = relative.by_key(rows, "map")
    checks = [
        check(
            "round_trip",
            errors.get(action),
            "<",
            cell.gates.inverse_error,
            origin="paper",
            scope={"action": action},
            interval=evidence.error_interval(rows.filter(key=action), "map", relative) if action in errors else None,
            measure="round trip's error",
            fails=f'The maps of "{action}" and then "{undo}" do not lead back to the start',
            lacks=(
                f'The round trip of "{action}" needs new test steps of it, and a map of "{undo}" that can be applied.'
            ),
        )
        for action, undo in inverses.items()
    ]
    metrics: Metrics = {
        "inverse.error": relative.overall(rows, "map"),
        "inverse.nrmse": evaluation.fit.scales.metric("nrmse").overall(rows, "map"),
    }
    if answers(evaluation.held):
        undone = (
            evaluation.held.undoing(scaffold).values()
            if scaffold
            else (moves for (a, b), moves in evaluation.held.walks(2, anywhere=True).items() if inverses.get(a) == b)
        )
        score = metrics["inverse.behaviour"] = accuracy(
            evaluation.held, np.concatenate([np.empty(0, np.int64), *(m.target for m in undone)])
        )
        checks.append(
            check(
                "behaviour",
                score,
                ">=",
                cell.gates.behaviour,
                origin="paper",
                prerequisite=True,
                measure="accuracy on undoing",
                form="percent",
                fails="The model itself cannot follow an action and its undoing, so there is no inverse to look for",
                lacks="No test prompt holds an action and then its inverse. Add some, with answers.",
            )
        )
    return checks, metrics
