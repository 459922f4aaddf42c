"""From a cell's findings to its claims, and a whole cell in memory."""

from collections.abc import Callable, Mapping, Sequence

from latentcert.claims.findings import Findings
from latentcert.claims.verdicts import DEVELOPMENT, decide, weakest
from latentcert.method.contract import OPEN_PARTS, Cell, G, Method, Opened, P, Parts, TrialResult
from latentcert.schema.claim import Claim, Verdict
from latentcert.work.scheduler import Scheduler

_LOG_RANGE, _HALVINGS = 12.0, 9


def claims_of(method: Method[P, G], found: Mapping[str, Findings]) -> dict[str, Claim]:
    checks = {claim: made for stage in found.values() for claim, made in stage.checks.items()}
    remarks = {claim: text for stage in found.values() for claim, text in stage.remarks.items()}
    return decide(method.rules, checks, found, remarks)


def judge_in_memory(method: Method[P, G], cell: Cell[P, G], parts: Parts, scheduler: Scheduler) -> Opened[P, G]:
    """Fit and score every stage with no folder and no seal. It is for made-up splits, never for a holdout."""
    fitted = method.fit(cell, {name: parts[name] for name in OPEN_PARTS}, scheduler)
    found: dict[str, Findings] = {}
    opened = Opened(cell, parts, fitted, found, scheduler)
    for stage in (DEVELOPMENT, *method.sealed):
        found[stage] = method.stages[stage](opened)
    return opened


def trial_result(claims: Sequence[Claim], units: int, min_units: int) -> TrialResult:
    """Of a trial that passes if all these claims do, and whose fresh test split has so many units."""
    verdict = weakest(claim.verdict for claim in claims)
    if verdict == Verdict.SUPPORTED:
        return TrialResult.PASSED
    if units < min_units:
        return TrialResult.TOO_SMALL
    return TrialResult.UNDECIDED if verdict == Verdict.UNTESTABLE else TrialResult.FAILED


def matching_noise(error: Callable[[float], float | None], own: float | None, most: float) -> float | None:
    """The noise, up to `most`, at which a planted system's error is the run's own. To two digits, by bisection."""
    if own is None or (error(most) or 0.0) < own:
        return None
    low, high = -_LOG_RANGE, 0.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if (error(most * 2**middle) or 0.0) < own else (low, middle)
    return 0.0 if low == -_LOG_RANGE else float(f"{most * 2**low:.2g}")
