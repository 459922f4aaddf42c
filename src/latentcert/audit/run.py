"""The audit of a run, from its manifest to its certificate."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from latentcert.audit.cell import Cell, Outcome
from latentcert.audit.certificate import (
    CERTIFICATE,
    STATEMENT,
    check_certificate,
    check_statement,
    headline_cells,
    mean_metrics,
)
from latentcert.audit.closure.method import CLOSURE
from latentcert.audit.execution.method import EXECUTION
from latentcert.audit.findings import Audit, Fault, Findings, brief
from latentcert.audit.folder import MANIFEST, Folder
from latentcert.audit.frozen import check_digest, check_earlier, check_study, expected_standing
from latentcert.audit.ledger import LEDGER, Ledger, check_contents, check_order, frozen_file, own_files, read_ledger
from latentcert.audit.recapture import has_model, run_again
from latentcert.audit.releases import INSTALLED, nothing_recomputed, read_cell, release_of, stored_method
from latentcert.audit.rollout.method import ROLLOUT
from latentcert.audit.stages import audit_cell
from latentcert.audit.substitution.method import SUBSTITUTION
from latentcert.checks.arrays import Json
from latentcert.errors import InputError

_METHODS = {"closure": CLOSURE, "rollout": ROLLOUT, "substitution": SUBSTITUTION, "execution": EXECUTION}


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
            release = release_of(folder, frozen)
        if release not in (INSTALLED, "") and CERTIFICATE in folder.files:
            findings.on_trust(nothing_recomputed(release))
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
    """One at a time, since a cell keeps the bundles that it has read."""
    for number, events in enumerate(ledger.cells):
        yield Cell(number, frozen["identity"]["cells"][number], frozen["identity"]["unseal"], events, folder, findings)


def _audit_cells(
    folder: Folder, frozen: Json, ledger: Ledger, standing: str, recompute: bool, findings: Findings
) -> dict[str, float]:
    """Audits each cell and then the certificate, and returns the recomputed metrics. Another release's run has none."""
    identity = frozen["identity"]
    method = _METHODS[identity["certificate"]] if recompute else stored_method(folder, ledger)
    outcomes: list[Outcome] = []
    for cell in _cells(folder, frozen, ledger, findings):
        with findings.guard(f"the bundles of cell {cell.number} in {LEDGER}"):
            outcomes.append((audit_cell if recompute else read_cell)(cell, method, frozen["settings"][cell.number]))
    if len(outcomes) < len(ledger.cells):
        findings.on_trust("The certificate's claims and metrics: a fault stopped the audit of a cell.")
        return {}
    summary = method.summary(outcomes)
    recomputed = mean_metrics([cell.metrics for cell in headline_cells(outcomes, identity["replicates"])])
    recomputed |= summary.metrics
    with findings.guard(CERTIFICATE):
        check_certificate(folder, frozen, standing, method, outcomes, recomputed, summary, findings)
    return recomputed
