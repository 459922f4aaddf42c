"""`one_step`: does each action's map carry unseen starts to their natural endpoints?"""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats, norms
from latentcert.checks.check import ChecksAndMetrics, Metrics, beats, check, untestable
from latentcert.checks.records import Check
from latentcert.inputs.forest import Moves, Word
from latentcert.trajectories.closure.evidence import ROUND_TRIP, Columns, SiteEvaluation, SiteEvidence, without_repeats
from latentcert.trajectories.closure.language import accuracy, answers
from latentcert.trajectories.closure.maps import ErrorMetric

CONTROLS = ("identity", "random", "translation", "shared", "target_mean", "wrong_action", "fitted")
_UNBEATEN = {
    "identity": ("staying put", "leaving the representation as it is"),
    "random": ("a shuffled map", "a map fitted on shuffled steps"),
    "translation": ("a plain shift", "adding the action's average step"),
}


def one_step_checks(evidence: SiteEvidence) -> ChecksAndMetrics:
    """All but the guards."""
    evaluation, fit, steps = evidence.evaluation, evidence.fit, evidence.tables["steps"]
    checks = [made for action in fit.scored for made in _action_checks(evidence, action, steps.filter(key=action))]
    for action in evaluation.held.steps():
        if action not in fit.scored and action not in fit.left_out:
            lacks = f'The action "{action}" has no training step, so it has no map. Put some in train.'
            checks.append(untestable("error", lacks, {"action": action}))
    if not fit.scored:
        checks.append(untestable("error", "No action both changes the state and moves the representation."))
    return checks, _metrics(evaluation, evidence.metric, steps, evidence.kept("steps"))


def _action_checks(evidence: SiteEvidence, action: str, steps: pl.DataFrame) -> list[Check]:
    cell, metric, rows = evidence.cell, evidence.metric, without_repeats(steps)
    gate, scope = cell.gates.one_step_error, {"action": action}
    error = metric.overall(rows, "map")
    if error is None:
        lacks = (
            f'Every test start of "{action}" repeats a train or dev start, or does not move. Hold out new ones.'
            if steps.height
            else f'The action "{action}" has no test step. Hold some out.'
        )
        return [untestable("error", lacks, scope)]
    translation = metric.overall(rows, "translation")
    waived = translation is not None and translation < gate
    stepped = "A predicted step" if evidence.evaluation.held.inputs is not None else f'A predicted step of "{action}"'
    return [
        check(
            "error",
            error,
            "<",
            gate,
            origin="paper",
            scope=scope,
            measure="error",
            fails=f"{stepped} lands too far from where the real one does",
            interval=evidence.error_interval(rows),
        ),
        *(
            beats(
                f"beats_{name}",
                metric.advantages(rows, name),
                cell.gates,
                cell.seed,
                origin="paper",
                scope=scope,
                control=control,
                fails=f"{stepped} is not shown to be better than {spelt}",
            )
            for name, (control, spelt) in _UNBEATEN.items()
            if name == "identity" or not waived
        ),
    ]


def _metrics(evaluation: SiteEvaluation, metric: ErrorMetric, steps: pl.DataFrame, rows: pl.DataFrame) -> Metrics:
    relative = evaluation.fit.scales.metric("relative")
    metrics: Metrics = {
        "one_step.relative": relative.overall(rows, "map"),
        "one_step.nrmse": evaluation.fit.scales.metric("nrmse").overall(rows, "map"),
        "one_step.worst_action": max(metric.by_key(rows, "map").values(), default=None),
        **{f"one_step.control.{name}": metric.overall(rows, name) for name in CONTROLS},
        "one_step.steps": rows.height,
        "one_step.left_out.repeats": steps.height - rows.height,
        "one_step.left_out.still": int((~relative.counts(rows["moved"].to_numpy())).sum()),
        "one_step.left_out.actions": len(evaluation.fit.left_out),
    }
    if "seen" in rows.columns and rows.height:
        metrics["one_step.seen_share"] = float(rows["seen"].to_numpy().mean())
        metrics["one_step.unseen_error"] = metric.overall(rows.filter(~pl.col("seen")), "map")
    return metrics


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
