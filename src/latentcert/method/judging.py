"""From a cell's findings to its claims, and a whole cell in memory."""

from collections.abc import Mapping

from latentcert.claims.findings import Findings
from latentcert.claims.verdicts import DEVELOPMENT, decide
from latentcert.method.contract import OPEN_PARTS, Cell, G, Method, Opened, P, Parts
from latentcert.schema.claim import Claim, Verdict
from latentcert.work.scheduler import Scheduler


def claims_of(method: Method[P, G], found: Mapping[str, Findings]) -> dict[str, Claim]:
    checks = {claim: made for stage in found.values() for claim, made in stage.checks.items()}
    remarks = {claim: text for stage in found.values() for claim, text in stage.remarks.items()}
    return decide(method.rules, checks, found, remarks)


def rehearse(method: Method[P, G], cell: Cell[P, G], parts: Parts, scheduler: Scheduler) -> Opened[P, G]:
    """Fit and score every stage with no folder and no seal. It is for made-up splits, never for a holdout."""
    fitted = method.fit(cell, {name: parts[name] for name in OPEN_PARTS}, scheduler)
    found: dict[str, Findings] = {}
    opened = Opened(cell, parts, fitted, found, scheduler)
    for stage in (DEVELOPMENT, *method.sealed):
        found[stage] = method.stages[stage](opened)
    return opened


def passed(claim: Claim) -> bool | None:
    """For a trial: None where the claim was untestable, since that says nothing of the test's error rates."""
    return None if claim.verdict == Verdict.UNTESTABLE else claim.verdict == Verdict.SUPPORTED
