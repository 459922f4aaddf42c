"""Which release a run belongs to, and the audit of a run of another release than the installed one.

Such a run was judged by rules that this release does not have, so no figure is recomputed. Its checks and metrics are
read from its evidence bundles, and its verdicts must follow from them.
"""

from importlib.metadata import version

from latentcert.audit.cell import Cell, Method, Outcome, Summary
from latentcert.audit.certificate import CERTIFICATE, read_certificate
from latentcert.audit.figures import passes
from latentcert.audit.findings import Fault, brief
from latentcert.audit.folder import Folder
from latentcert.audit.ledger import Ledger
from latentcert.audit.stages import decide_cell, preset_summary
from latentcert.audit.verdicts import Rule
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check

INSTALLED = version("latentcert")
_RELEASES_OF_FORMAT_1 = ("0.1.0", "0.2.0", INSTALLED)
_PROVENANCE = "provenance.json"


def release_of(folder: Folder, frozen: Json) -> str:
    """The release whose rules judge a run. Format 1 names it only in the provenance of a finished run."""
    if frozen["format"] != 1:
        return str(frozen["identity"]["release"])
    if _PROVENANCE not in folder.files or CERTIFICATE not in folder.files:
        return "0.2.0" if "method_version" in frozen["study"] else "0.1.0"
    release = folder.json(_PROVENANCE)["latentcert"]
    if release not in _RELEASES_OF_FORMAT_1:
        raise Fault(_PROVENANCE, f"names the release {brief(release)}, which did not write format 1")
    return str(release)


def nothing_recomputed(release: str) -> str:
    """The sentence that tells the user what the audit of another release's run leaves out."""
    return (
        f"Nothing was recomputed: no fit, row of evidence, figure, interval or caveat, nor which checks are due. "
        f"The run says that latentcert {release} judged it, and this is {INSTALLED}. "
        f"To recompute it, audit it with latentcert {release}."
    )


def stored_method(folder: Folder, ledger: Ledger) -> Method:
    """The claims, with their stages, requirements and parts, as the run itself states them."""
    stages = {
        claim: subject
        for events in ledger.cells
        for (event, subject), data in events.items()
        if event == "decided"
        for claim in data["verdicts"]
    }
    rules = {
        name: Rule(stages.get(name, "never opened"), tuple(claim.requires), tuple(claim.parts))
        for name, claim in read_certificate(folder).claims.items()
    }
    return Method(rules, ledger.unsealed_parts, gates=None, stages=lambda _: iter(()), summary=_stored_summary)


def _stored_summary(cells: list[Outcome]) -> Summary:
    """Names the metrics that span a sweep's cells, all of which are taken as stored."""
    if "executor" in cells[0].identity["protocol"]:
        return Summary(as_stored=("sweep.", "crossing."))
    return preset_summary(cells)


def read_cell(cell: Cell, method: Method, settings: dict[str, Json]) -> Outcome:
    """Takes a cell's checks and metrics from its evidence, and checks that their outcomes and verdicts follow."""
    checks: dict[str, list[Check]] = {}
    metrics: dict[str, float] = {}
    caveats: set[str] = set()
    scored = [subject for event, subject in cell.events if event == "scored"]
    for stage in scored:
        facts, here = cell.bundle("scored", stage).facts, cell.about("scored", stage)
        with here.reading():
            for claim, stored in facts["checks"].items():
                here.equal(f"the stage that decides {claim}", method.rules[claim].stage, stage)
                checks[claim] = [Check.model_validate(check) for check in stored]
                for check in checks[claim]:
                    with here.verifying("Stored checks whose outcome follows from their value and threshold: {}."):
                        here.about(f"check {check.name} of {claim}").equal("passed", check.passed, passes(check))
            metrics |= facts["metrics"]
            caveats.update(facts.get("caveats", {}))
    return decide_cell(cell, method, settings, checks, caveats, {}, metrics)
