"""The audit of a run, from its manifest to its certificate."""

from pathlib import Path

import numpy as np

from latentcert.audit.cell import Cell, Method, Outcome
from latentcert.audit.certificate import (
    CERTIFICATE,
    STATEMENT,
    check_certificate,
    check_statement,
    headline_cells,
    mean_metrics,
)
from latentcert.audit.closure.method import CLOSURE
from latentcert.audit.findings import Audit, Fault, Findings, brief
from latentcert.audit.folder import MANIFEST, Folder
from latentcert.audit.frozen import FROZEN, check_digest, check_study, expected_standing
from latentcert.audit.ledger import LEDGER, Ledger, check_contents, check_order, read_ledger
from latentcert.audit.stages import audit_cell
from latentcert.audit.substitution.method import SUBSTITUTION
from latentcert.schema.base import Json
from latentcert.schema.errors import InputError

_METHODS = {"closure": CLOSURE, "substitution": SUBSTITUTION}


def audit_run(
    run: Path, *, digest: str | None = None, recapture: int = 0, model: str | None = None, device: str = "cpu"
) -> Audit:
    """Recomputes a run's certificate from its stored data, without writing anything.

    `digest` is the one that was posted. With `recapture`, that many stored prompts and patches are run again on
    `device`, through the study's model or else `model`.
    """
    if recapture < 0:
        raise InputError(f"The number of prompts to recapture is {recapture}. Give 0 or more.")
    findings = Findings()
    folder = Folder(Path(run), findings)
    found, recomputed = "", {}
    with findings.guard(MANIFEST):
        folder.check_manifest(findings)
    # Undefined figures, such as 0/0, are carried as NaN and end as checks that cannot be computed.
    with findings.guard(FROZEN), np.errstate(all="ignore"):
        frozen = folder.json(FROZEN)
        found = check_digest(frozen, digest, findings)
        kind = frozen["identity"]["certificate"]
        if kind not in _METHODS:
            raise Fault(FROZEN, f"the certificate {brief(kind)} is not one that this version can audit")
        check_study(folder, frozen, findings)
        with findings.guard(STATEMENT):
            check_statement(folder, found, findings)
        with findings.guard(LEDGER):
            ledger = read_ledger(folder, len(frozen["identity"]["cells"]), findings)
            check_order(ledger, frozen, _METHODS[kind].sealed, findings)
            check_contents(ledger, folder, findings)
            recomputed = _recompute(folder, frozen, ledger, _METHODS[kind], findings)
    findings.on_trust("The times in the ledger, provenance, and that the author kept no look off the record.")
    findings.on_trust(
        "The wording of reasons and notes, and the report with its figures and tables: only their hashes."
    )
    return findings.close(found, recomputed)


def _recompute(folder: Folder, frozen: Json, ledger: Ledger, method: Method, findings: Findings) -> dict[str, float]:
    identity = frozen["identity"]
    outcomes: list[Outcome] = []
    for number, events in enumerate(ledger.cells):
        with findings.guard(f"the bundles of cell {number} in {LEDGER}"):
            cell = Cell(number, identity["cells"][number], events, folder, findings)
            outcomes.append(audit_cell(cell, method, frozen["settings"][number], identity["unseal"]))
    if len(outcomes) < len(ledger.cells):
        findings.on_trust("The certificate's claims and metrics: a fault stopped the audit of a cell.")
        return {}
    summary = method.summary(outcomes, identity["replicates"])
    recomputed = mean_metrics([cell.metrics for cell in headline_cells(outcomes, identity["replicates"])])
    recomputed |= summary.metrics
    standing = expected_standing(frozen, ledger.recorded, findings)
    with findings.guard(CERTIFICATE):
        check_certificate(folder, frozen, standing, method, outcomes, recomputed, summary.events, findings)
    return recomputed
