"""What version 2 adds to each stage: advice on hidden state, and the check for a shared tail."""

from latentcert.checks.check import advised, any_fail, untestable
from latentcert.checks.findings import Findings
from latentcert.execution import scoring
from latentcert.execution.parts import script_of
from latentcert.execution.settings import OpenedExecution


def score_development(opened: OpenedExecution) -> Findings:
    found, protocol = scoring.score_development(opened), opened.cell.protocol
    error, checks = found.metrics["oracle.nmse.fit"], found.checks["oracle_development"]
    if any_fail(checks) and protocol.executor == "step" and (error or 0.0) >= opened.cell.gates.oracle_nmse:
        advice = (
            f"It even fails on the words that it was fitted on (NMSE {error:.3g}), "
            "so the observations may hide part of the state. Set protocol.history, to "
            f"{protocol.history + 2} say; if that does not help, raise protocol.executor_updates."
        )
        found.checks["oracle_development"] = advised(checks, advice)
    return found


def score_test(opened: OpenedExecution) -> Findings:
    found = scoring.score_test(opened)
    why = script_of(opened.parts["test"], opened.cell.protocol.test_words).false_order()
    if why and opened.fitted.facts["compilers"]:
        found.checks["ordered_execution"] = [untestable("shared_tail", why, origin="ours")]
        scoring.count_checks(opened, found)
    return found
