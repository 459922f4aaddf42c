"""The audit of a run, from its manifest to its certificate.

A run of the installed release is recomputed. Another release's was judged by rules that this one does not have, so its
checks and metrics are read from its evidence bundles, and its verdicts must follow from them.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from latentcert.audit.cell import Cell, Method, Outcome, Rule, Summary, audit_cell, decide_cell, preset_summary
from latentcert.audit.certificate import (
    CERTIFICATE,
    STATEMENT,
    check_certificate,
    check_statement,
    headline_cells,
    mean_metrics,
    read_certificate,
)
from latentcert.audit.closure.method import CLOSURE
from latentcert.audit.execution.method import EXECUTION
from latentcert.audit.figures import passes, passes_by_value
from latentcert.audit.findings import Audit, Fault, Findings, brief
from latentcert.audit.folder import MANIFEST, Folder
from latentcert.audit.frozen import check_digest, check_earlier, check_study, expected_standing
from latentcert.audit.ledger import LEDGER, Ledger, check_contents, check_order, frozen_file, own_files, read_ledger
from latentcert.audit.models import check_episodes, check_ranking, led_by_first
from latentcert.audit.planning.method import PLANNING
from latentcert.audit.recapture import has_model, run_again
from latentcert.audit.rollout.method import ROLLOUT
from latentcert.audit.substitution.method import SUBSTITUTION
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check
from latentcert.errors import InputError

INSTALLED = version("latentcert")
_RELEASES_OF_FORMAT_1 = ("0.1.0", "0.2.0")
_PROVENANCE = "provenance.json"
_METHODS = {
    "closure": CLOSURE,
    "rollout": ROLLOUT,
    "planning": PLANNING,
    "substitution": SUBSTITUTION,
    "execution": EXECUTION,
}


def audit_run(
    run: Path, *, digest: str | None = None, recapture: int = 0, model: str | None = None, device: str = "cpu"
) -> Audit:
    """Recomputes a run's certificate from its stored data, without writing anything.

    A run of another release is only checked to be intact, with verdicts that follow from its stored checks.
    `digest` is the one that was posted. With `recapture`, that many stored prompts and patches are run again on
    `device`, through the study's model or else `model`.
    """
    if recapture < 0:
        raise InputError(f"The number of prompts to recapture is {recapture}. Give 0 or more.")
    findings = Findings()
    folder = Folder(Path(os.path.expanduser(run)))  # noqa: PTH111 (Path.expanduser raises on a name such as ~old)
    own = own_files(folder)
    ignored = folder.others(own) if own else []
    if not folder.check_line_ends(own, findings):
        findings.on_trust("Everything else: with converted line ends, no hash can match.")
        return findings.close("", "", {}, ignored)
    found, release, recomputed, name = "", "", {}, frozen_file(folder)
    with findings.guard(MANIFEST):
        folder.check_manifest(own, findings)
    # Undefined figures, such as 0/0, are carried as NaN and end as checks that cannot be computed.
    with findings.guard(name), np.errstate(all="ignore"):
        frozen = folder.json(name)
        with findings.guard("provenance.json" if frozen["format"] == 1 else name):
            release = _release_of(folder, frozen)
        if release not in (INSTALLED, "") and CERTIFICATE in folder.files:
            findings.on_trust(_nothing_recomputed(release))
        found = check_digest(frozen, digest, findings.about(name))
        kind = frozen["identity"]["certificate"]
        if release == INSTALLED and kind not in _METHODS:
            raise Fault(name, f"the certificate {brief(kind)} is not one that the auditor knows")
        check_earlier(folder, name, frozen, findings)
        check_study(folder, name, frozen, findings)
        with findings.guard(STATEMENT):
            check_statement(folder, found, findings)
        with findings.guard(LEDGER):
            ledger = read_ledger(folder, len(frozen["identity"]["cells"]), findings)
            check_order(
                ledger, frozen, _METHODS[kind].sealed if release == INSTALLED else ledger.unsealed_parts, findings
            )
            check_contents(ledger, folder, findings)
            standing = expected_standing(frozen, ledger.recorded, ledger.late_look, findings.about(name))
            recomputed = _audit_cells(folder, frozen, ledger, standing, release == INSTALLED, findings)
            cells = list(_cells(folder, frozen, ledger, findings))
            if recapture and release == INSTALLED:
                with findings.guard("the stored prompts and patches"):
                    run_again(cells, frozen, recapture, model, device, findings)
            elif any(map(has_model, cells)):
                how = "recapture" if release == INSTALLED else f"recapture with latentcert {release}"
                findings.on_trust(
                    f"The model's activations, answers, patched margins and flips: {how} checks a sample."
                )
    findings.on_trust("The times in the ledger, provenance, and that the author kept no look off the record.")
    findings.on_trust(
        "The wording of reasons and notes, and the report with its figures and tables: only their hashes."
    )
    return findings.close(found, release, recomputed, ignored)


def _cells(folder: Folder, frozen: Json, ledger: Ledger, findings: Findings) -> Iterator[Cell]:
    """Yields a run's cells one at a time, since each keeps the bundles that it has read."""
    for number, events in enumerate(ledger.cells):
        yield Cell(number, frozen["identity"]["cells"][number], frozen["identity"]["unseal"], events, folder, findings)


def _audit_cells(
    folder: Folder, frozen: Json, ledger: Ledger, standing: str, recompute: bool, findings: Findings
) -> dict[str, float]:
    """Audits each cell and then the certificate, and returns the recomputed metrics. Another release's run has none."""
    identity = frozen["identity"]
    method = _METHODS[identity["certificate"]] if recompute else _stored_method(folder, ledger)
    # The releases that wrote format 1 decided every check by its value alone.
    audit = (
        audit_cell
        if recompute
        else partial(_read_cell, passes_by_value if frozen["format"] == 1 else _undecided_or_due)
    )
    outcomes: list[Outcome] = []
    for cell in _cells(folder, frozen, ledger, findings):
        with findings.guard(f"the bundles of cell {cell.number} in {LEDGER}"):
            outcomes.append(audit(cell, method, frozen["settings"][cell.number]))
    if len(outcomes) < len(ledger.cells):
        findings.on_trust("The certificate's claims and metrics: a fault stopped the audit of a cell.")
        return {}
    if "models" in identity:
        with findings.guard(LEDGER):
            check_episodes(_cells(folder, frozen, ledger, findings))
        record, here = read_certificate(folder), findings.about(CERTIFICATE)
        with here.reading():
            ranking = check_ranking(record, identity, outcomes, here) if recompute else record.models
            outcomes = led_by_first(ranking, outcomes, ledger, findings)
    summary = method.summary(outcomes)
    recomputed = mean_metrics([cell.metrics for cell in headline_cells(outcomes, identity["replicates"])])
    recomputed |= summary.metrics
    with findings.guard(CERTIFICATE):
        check_certificate(folder, frozen, standing, method, outcomes, recomputed, summary, findings)
    return recomputed


def _release_of(folder: Folder, frozen: Json) -> str:
    """The release whose rules judge a run. Format 1 names it only in the provenance of a finished run."""
    if frozen["format"] != 1:
        return str(frozen["identity"]["release"])
    if _PROVENANCE not in folder.files or CERTIFICATE not in folder.files:
        return "0.2.0" if "method_version" in frozen["study"] else "0.1.0"
    release = folder.json(_PROVENANCE)["latentcert"]
    if release not in _RELEASES_OF_FORMAT_1:
        raise Fault(_PROVENANCE, f"names the release {brief(release)}, which did not write format 1")
    return str(release)


def _nothing_recomputed(release: str) -> str:
    """The sentence that tells the user what the audit of another release's run leaves out."""
    return (
        f"Nothing was recomputed: no fit, row of evidence, figure, interval or caveat, nor which checks are due. "
        f"The run says that latentcert {release} judged it, and this is {INSTALLED}. "
        f"To recompute it, audit it with latentcert {release}."
    )


def _stored_method(folder: Folder, ledger: Ledger) -> Method:
    """The claims, with their stages, requirements and parts, as the run itself states them."""
    stages = {
        claim: subject
        for events in ledger.cells
        for (event, subject), data in events.items()
        if event == "decided"
        for claim in data["verdicts"]
    }
    claims = read_certificate(folder).claims
    rules = {
        name: Rule(stages.get(name, "never opened"), tuple(claim.requires), tuple(claim.parts))
        for name, claim in claims.items()
    }
    if "belief_form" in claims:
        # A certificate does not state the further parts of a `paper_verdict`.
        rules["execution"] = replace(rules["execution"], paper_parts=("belief_form", "off_diagonal"))
    return Method(rules, ledger.unsealed_parts, gates=None, stages=lambda _: iter(()), summary=_stored_summary)


def _stored_summary(cells: list[Outcome]) -> Summary:
    """Names the metrics that span a sweep's cells, all of which are taken as stored."""
    if "executor" in cells[0].identity["protocol"]:
        return Summary(as_stored=("sweep.", "crossing."))
    return preset_summary(cells)


def _undecided_or_due(check: Check) -> bool | None:
    """A stored check's outcome by its interval. A release may have had its reasons to leave a failure undecided."""
    return None if check.passed is None and not passes(check) else passes(check)


def _read_cell(
    outcome: Callable[[Check], bool | None], cell: Cell, method: Method, settings: dict[str, Json]
) -> Outcome:
    """Takes a cell's checks and metrics from its evidence, and checks that their outcomes and verdicts follow.

    `outcome` is the rule by which the run's release decided a check.
    """
    checks: dict[str, list[Check]] = {}
    metrics: dict[str, float] = {}
    caveats: set[str] = set()
    for stage in cell.scored:
        facts, here = cell.bundle("scored", stage).facts, cell.about("scored", stage)
        with here.reading():
            for claim, stored in facts["checks"].items():
                here.equal(f"the stage that decides {claim}", method.rules[claim].stage, stage)
                checks[claim] = [Check.model_validate(check) for check in stored]
                for check in checks[claim]:
                    with here.verifying("Stored checks whose outcome follows from their figures and threshold: {}."):
                        here.about(f"check {check.name} of {claim}").equal("passed", check.passed, outcome(check))
            metrics |= facts["metrics"]
            caveats.update(facts.get("caveats", {}))
    return decide_cell(cell, method, settings, checks, caveats, {}, metrics)
