"""Takes one cell through its stages, against the evidence bundles and the ledger's decisions."""

from latentcert.audit.cell import Cell, Method, Outcome, Summary
from latentcert.audit.figures import Stage, compare_metrics, settle_checks
from latentcert.audit.findings import Findings
from latentcert.audit.frozen import FROZEN
from latentcert.audit.ledger import DEVELOPMENT, LEDGER
from latentcert.audit.verdicts import borderline, decide
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check, Verdict

_PRESET_SUMMARIES = {
    "carrier": Summary(as_stored=("stress.", "reproduction.")),
    "learned": Summary(as_stored=("h5.",), has_events=True),
}


def preset_summary(cells: list[Outcome]) -> Summary:
    """Names the figures that a preset adds across its cells, which decide no verdict and are not recomputed."""
    return _PRESET_SUMMARIES.get(cells[0].identity["source"].get("kind"), Summary())


def audit_cell(cell: Cell, method: Method, settings: dict[str, Json]) -> Outcome:
    """Recomputes a cell stage by stage, and compares its checks, metrics and caveats with the stored ones."""
    checks: dict[str, list[Check]] = {}
    metrics: dict[str, float] = {}
    stored: dict[str, float] = {}
    caveats: set[str] = set()
    scored = []
    _check_gate_names(cell, method)
    for name, stage in method.stages(cell):
        facts, here = cell.bundle("scored", name).facts, cell.about("scored", name)
        with here.reading():
            for claim in dict.fromkeys([*stage.checks, *facts["checks"]]):
                theirs = facts["checks"].get(claim, [])
                checks[claim] = settle_checks(claim, theirs, stage.checks.get(claim, []), here)
            compare_metrics(facts["metrics"], stage.metrics, here)
            _check_other_metrics(cell, stage, facts["metrics"], here)
        scored.append(name)
        earned = stage.caveats | ({"borderline"} if borderline(decide(method.rules, checks, scored)) else set())
        here.equal("the list of caveats", sorted(facts.get("caveats", {})), sorted(earned - caveats))
        caveats |= earned
        metrics |= stage.metrics
        stored |= facts["metrics"]
    if others := sorted(stored.keys() - metrics.keys()):
        cell.findings.on_trust(f"Metrics that were not recomputed, and decide no verdict: {', '.join(others)}.")
    return decide_cell(cell, method, settings, checks, caveats, metrics, stored)


def _check_gate_names(cell: Cell, method: Method) -> None:
    """Faults each gate that the frozen study has and the auditor does not, or the reverse."""
    here, known = cell.findings.about(f"{FROZEN}: cell {cell.number}"), set(method.gates or ())
    for gate in sorted(cell.gates.keys() - known):
        here.fault(f"the gate {gate} is not one that the auditor knows for this certificate")
    if missing := sorted(known - cell.gates.keys()):
        raise here.fatal(f"lacks the gate {missing[0]}")


def _check_other_metrics(cell: Cell, stage: Stage, stored: dict[str, float], here: Findings) -> None:
    """Faults each stored metric that was not recomputed, unless the stage or a part's `measures` accounts for it."""
    given: dict[str, float] = {}
    for part in cell.parts:
        given |= cell.bundle("loaded", part).facts.get("measures", {})
    for name in sorted(stored.keys() - stage.metrics.keys() - stage.as_stored):
        if name in given:
            here.equal(f"metric {name}, which its source measured,", stored[name], given[name])
        else:
            here.fault(f"metric {name} is not one that the auditor makes for this run")


def decide_cell(
    cell: Cell,
    method: Method,
    settings: dict[str, Json],
    checks: dict[str, list[Check]],
    caveats: set[str],
    metrics: dict[str, float],
    stored: dict[str, float],
) -> Outcome:
    """Decides a cell's claims from their checks, and holds the ledger's verdicts and its unsealing to them."""
    scored = [subject for event, subject in cell.events if event == "scored"]
    claims, opened = decide(method.rules, checks, scored), len(scored) > 1
    here = cell.findings.about(f"{LEDGER}: cell {cell.number}")
    for name in scored:
        due = {claim: claims[claim].verdict.value for claim, rule in method.rules.items() if rule.stage == name}
        recorded = cell.events["decided", name]["verdicts"]
        for claim in dict.fromkeys([*due, *recorded]):
            here.equal(f"the verdict of {claim}", recorded.get(claim), due.get(claim))
    for claim, rule in method.rules.items():
        here.require(rule.stage in scored or not opened, f"was opened, and never decides {claim}")
    development = [claims[claim].verdict for claim, rule in method.rules.items() if rule.stage == DEVELOPMENT]
    unseal = cell.unseal
    allowed = unseal == "always" or (unseal == "if-ready" and set(development) == {Verdict.SUPPORTED})
    with here.verifying("Cells opened, or left sealed, as `unseal` requires: {}."):
        here.require(opened == allowed, f'was {"opened" if opened else "left sealed"} against unseal = "{unseal}"')

    diagnosed = cell.bundle("diagnosed").facts if ("diagnosed", "") in cell.events else {}
    diagnostics = {name: entry["diagnostic"] for name, entry in diagnosed.items()}
    return Outcome(settings, cell.identity, opened, claims, caveats, metrics, stored, diagnostics)
