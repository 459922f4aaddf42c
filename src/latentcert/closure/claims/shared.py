"""What several claims share: their result's shape, and the two guards."""

import polars as pl

from latentcert.claims.checks import check
from latentcert.closure.evidence import read_score
from latentcert.closure.metrics import ErrorMetric
from latentcert.closure.settings import ClosureGates
from latentcert.schema.claim import Check

Metrics = dict[str, float | None]
ChecksAndMetrics = tuple[list[Check], Metrics]


def guards(
    gates: ClosureGates, metric: ErrorMetric, rows: pl.DataFrame, state_available: bool, prefix: str
) -> ChecksAndMetrics:
    """A: the maps know which action was taken. B: they land in the right state."""
    checks = []
    ratio, score = metric.rms_ratio(rows, "shared"), read_score(rows, "read")
    if ratio is not None:
        fails = "One map that is blind to the action does about as well, so the maps follow a drift, not the actions"
        checks.append(check("guard_shared", ratio, "<", gates.shared_ratio, origin="ours", fails=fails))
    if state_available:
        fails = "The probe cannot read the true end state from the predicted endpoint, so the maps miss the state"
        checks.append(check("guard_state", score, ">=", gates.probe, origin="ours", fails=fails))
    return checks, {f"{prefix}.shared_ratio": ratio, f"{prefix}.probe": score}
