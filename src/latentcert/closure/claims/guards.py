"""The guards, which stop a drift, or a code for the last action, from passing as dynamics."""

from latentcert.claims.checks import ChecksAndMetrics, Metrics, check, untestable
from latentcert.closure.claims.state import gated_variables
from latentcert.closure.evidence import SiteEvidence, read_score
from latentcert.closure.sites import MOTIONLESS
from latentcert.dynamics.availability import score, score_interval
from latentcert.dynamics.change import Change, Walks, captured_shares, change_checks, changes
from latentcert.schema.base import Floats
from latentcert.schema.claim import Check

TABLES = {"one_step": "steps", "composition": "paths"}
_WALKS = {"one_step": "a predicted step", "composition": "two predicted steps"}
_BLIND = {
    "guard_action": (
        "wrong_action",
        "error ÷ a wrong action's",
        "The predictor does about as well when it is told the wrong action, so it follows a drift",
    ),
    "guard_shared": (
        "shared",
        "error ÷ a blind map's",
        "One map that is blind to the action does about as well, so the maps follow a drift, not the actions",
    ),
}


def blind_guards(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The maps know which action was taken."""
    rows, metric, checks = evidence.kept(TABLES[claim]), evidence.metric, []

    def floored_ratio(ours: Floats, weights: Floats, theirs: Floats) -> Floats:
        return (ours / weights + metric.floor) / (theirs / weights + metric.floor)

    # A curved predictor can beat the affine action-blind map while it ignores the action.
    for name in _BLIND if evidence.evaluation.endpoints.dynamics is not None else ["guard_shared"]:
        control, measure, fails = _BLIND[name]
        if (ratio := metric.rms_ratio(rows, control)) is not None:
            terms = [*metric.rms.terms(rows, "map"), metric.rms.terms(rows, control)[0]]
            interval, gate = evidence.interval(floored_ratio, terms, rows), evidence.cell.gates.shared_ratio
            checks.append(check(name, ratio, "<", gate, origin="ours", measure=measure, fails=fails, interval=interval))
    return checks, {f"{claim}.shared_ratio": metric.rms_ratio(rows, "shared")}


def pooled_state_guard(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The maps land in the right state."""
    read = read_score(evidence.kept(TABLES[claim]), "read")
    fails = "The probe cannot read the true end state from the predicted endpoint, so the maps miss the state"
    made = check(
        "guard_state", read, ">=", evidence.cell.gates.probe, origin="ours", measure="end state's score", fails=fails
    )
    return [made], {f"{claim}.probe": read}


def variable_state_guards(evidence: SiteEvidence, claim: str) -> ChecksAndMetrics:
    """The maps land on the right value of each variable that varies among the endpoints."""
    state, cell, rows = evidence.state, evidence.cell, evidence.kept(TABLES[claim])
    each = state.each(state.from_columns("read", rows), state.from_columns("state", rows))
    checks = [
        check(
            "guard_state",
            value,
            ">=",
            cell.gates.probe,
            origin="ours",
            scope=state.scope(variable),
            measure=f"end state's {variable.score_name}",
            form=variable.score_form,
            fails=f"The true value of {state.called(variable)} cannot be read after {_WALKS[claim]}",
            interval=score_interval(variable, read, truth, rows["unit"].to_numpy(), cell.seed),
        )
        for gated, (variable, read, truth) in zip(gated_variables(evidence), each, strict=True)
        if gated and (value := score(variable, read, truth)) is not None
    ]
    return checks, {f"{claim}.probe": min((made.value for made in checks if made.value is not None), default=None)}


def walk_changes(evidence: SiteEvidence, claim: str) -> list[Change]:
    state, rows = evidence.state, evidence.kept(TABLES[claim])
    ends = rows["row"].to_numpy()
    starts = evidence.evaluation.held.lineage(ends, 1 if claim == "one_step" else 2)[:, 0]
    read_start, read_end = evidence.natural_readings(starts), evidence.natural_readings(ends)
    predicted, units = state.from_columns("read", rows), rows["unit"].to_numpy()
    walks = Walks(evidence.truth[starts], evidence.truth[ends], read_start, read_end, predicted, units)
    return changes(state, walks, evidence.cell.gates, evidence.cell.seed)


def change_guards(evidence: SiteEvidence, claim: str, found: list[Change]) -> ChecksAndMetrics:
    """The maps change each variable as the world does."""
    captured = captured_shares(found)
    metrics: Metrics = {f"{claim}.captured": min(captured.values(), default=None)}
    if len(evidence.state) > 1:
        metrics |= {f"{claim}.captured.{name}": value for name, value in captured.items()}
    when = " over two steps" if claim == "composition" else ""
    return change_checks("guard_change", evidence.state, found, evidence.cell.gates, when), metrics


def unfelt_actions(evidence: SiteEvidence) -> list[Check]:
    """An action that leaves the representation where it is has no steps on trial, and yet it changes the state."""
    return [
        untestable(
            "guard_change",
            f'The action "{action}" changes the state and never moves the representation, so no map can carry it. '
            "Use a representation that shows it.",
            {"action": action},
            "ours",
        )
        for action, reason in evidence.fit.left_out.items()
        if reason == MOTIONLESS
    ]
