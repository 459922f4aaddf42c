"""Takes one cell through its stages, against the evidence bundles and the ledger's decisions."""

from latentcert.audit.cell import Cell, Method, Outcome
from latentcert.audit.figures import compare_metrics, settle_checks
from latentcert.audit.findings import Fault
from latentcert.audit.frozen import FROZEN
from latentcert.audit.ledger import DEVELOPMENT, LEDGER
from latentcert.audit.verdicts import borderline, decide
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check, Verdict


def audit_cell(cell: Cell, method: Method, settings: dict[str, Json]) -> Outcome:
    checks: dict[str, list[Check]] = {}
    metrics: dict[str, float] = {}
    stored: dict[str, float] = {}
    caveats: set[str] = set()
    scored = []
    if later := [key for key in method.lacks if key in cell.protocol]:
        raise Fault(FROZEN, f"cell {cell.number} has protocol.{later[0]}, which its method version lacks")
    for name, stage in method.stages(cell):
        facts, here = cell.bundle("scored", name).facts, cell.about("scored", name)
        with here.reading():
            for claim in dict.fromkeys([*stage.checks, *facts["checks"]]):
                theirs = facts["checks"].get(claim, [])
                checks[claim] = settle_checks(claim, theirs, stage.checks.get(claim, []), here)
            compare_metrics(facts["metrics"], stage.metrics, here)
        scored.append(name)
        earned = stage.caveats | ({"borderline"} if borderline(decide(method.rules, checks, scored)) else set())
        here.equal("the list of caveats", sorted(facts.get("caveats", {})), sorted(earned - caveats))
        caveats |= earned
        metrics |= stage.metrics
        stored |= facts["metrics"]
    claims = decide(method.rules, checks, scored)

    here = cell.findings.about(f"{LEDGER}: cell {cell.number}")
    for name in scored:
        due = {claim: claims[claim].verdict.value for claim, rule in method.rules.items() if rule.stage == name}
        recorded = cell.events["decided", name]["verdicts"]
        for claim in dict.fromkeys([*due, *recorded]):
            here.equal(f"the verdict of {claim}", recorded.get(claim), due.get(claim))
    development = [claims[claim].verdict for claim, rule in method.rules.items() if rule.stage == DEVELOPMENT]
    unseal = cell.unseal
    allowed = unseal == "always" or (unseal == "if-ready" and set(development) == {Verdict.SUPPORTED})
    opened = len(scored) > 1
    with here.verifying("Cells opened, or left sealed, as `unseal` requires: {}."):
        here.require(opened == allowed, f'was {"opened" if opened else "left sealed"} against unseal = "{unseal}"')

    diagnosed = cell.bundle("diagnosed").facts if ("diagnosed", "") in cell.events else {}
    diagnostics = {name: entry["diagnostic"] for name, entry in diagnosed.items()}
    return Outcome(settings, cell.identity, opened, claims, caveats, metrics, stored, diagnostics)
