"""Compares `certificate.json` and the in-toto statement with what the cells arrive at."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import ValidationError

from latentcert.audit.cell import Decided, Method, Outcome, Summary, weakest
from latentcert.audit.figures import Near, compare_metrics, slack_of
from latentcert.audit.findings import Fault, Findings
from latentcert.audit.folder import Folder
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check, Claim
from latentcert.stored.records import CertificateRecord, Diagnostic

CERTIFICATE, STATEMENT = "certificate.json", "statement.intoto.json"


def check_statement(folder: Folder, digest: str, findings: Findings) -> None:
    """Checks that the in-toto statement holds this certificate, and names the study's digest."""
    statement, here = folder.json(STATEMENT), findings.about(STATEMENT)
    with findings.verifying("The in-toto statement binds this certificate to the study's digest."):
        here.equal("the type", statement["_type"], "https://in-toto.io/Statement/v1")
        here.equal("the predicate's type", statement["predicateType"], "urn:latentcert:certificate:v1")
        here.equal("the subject", [subject["digest"] for subject in statement["subject"]], [{"sha256": digest}])
        here.require(statement["predicate"] == folder.json(CERTIFICATE), f"the predicate is not {CERTIFICATE}")


def headline_cells(cells: list[Outcome], replicates: list[str]) -> list[Outcome]:
    """The cells whose metrics the certificate averages: the primary ones in the first one's condition."""
    primary = [cell for cell in cells if cell.identity["primary"]]
    conditions = [{axis: value for axis, value in cell.settings.items() if axis not in replicates} for cell in primary]
    return [cell for cell, condition in zip(primary, conditions, strict=True) if condition == conditions[0]]


def mean_metrics(cells: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean over cells of each metric that all of them have."""
    shared = {name: [cell[name] for cell in cells] for name in cells[0] if all(name in cell for cell in cells)}
    return {name: Near(np.mean(values), np.mean([slack_of(v) for v in values])) for name, values in shared.items()}


def read_certificate(folder: Folder) -> CertificateRecord:
    """Parses `certificate.json`; a malformed one is a fault."""
    try:
        return CertificateRecord.model_validate_json(folder.text(CERTIFICATE), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise Fault(CERTIFICATE, f"{'.'.join(map(str, first['loc']))} is malformed ({first['msg']})") from None


def check_certificate(
    folder: Folder,
    frozen: Json,
    standing: str,
    method: Method,
    cells: list[Outcome],
    recomputed: dict[str, float],
    summary: Summary,
    findings: Findings,
) -> None:
    """Compares every field of `certificate.json` but its wording with the frozen study and the audited cells."""
    here, record, headline = findings.about(CERTIFICATE), read_certificate(folder), list(method.rules)[-1]
    names = frozen["identity"].get("models", [])
    with findings.verifying("The certificate's digest, standing and changed gates follow from the frozen study."):
        here.equal("the kind of certificate", record.certificate, frozen["identity"]["certificate"])
        here.equal("the format", record.format, frozen["format"])
        here.equal("the release", record.release, frozen["identity"].get("release", ""))
        here.equal("earlier_digest", record.earlier_digest, (frozen.get("earlier") or {}).get("digest"))
        here.equal("the digest", record.digest, frozen["digest"])
        here.equal("the headline", record.headline, headline)
        here.equal("the standing", record.standing, standing)
        here.equal("unsealed", record.unsealed, any(cell.opened for cell in cells))
        _check_gates(record, method, cells, len(names), here)
        here.equal("the set of models", sorted(each.model for each in record.models), sorted(names))

    primary = [cell for cell in cells if cell.identity["primary"]]
    joined = {name: _join([cell.claims[name] for cell in primary]) for name in method.rules}
    _check_claims(record.claims, joined, here, several=len(primary) > 1)
    alike = [cell for cell in primary if cell.claims[headline].verdict == joined[headline].verdict]
    _check_caveats(record.caveats, {code for cell in alike for code in cell.caveats}, here)
    carried = mean_metrics([cell.stored for cell in headline_cells(cells, frozen["identity"]["replicates"])])
    spanning = sorted(name for name in record.metrics if name.startswith(summary.as_stored))
    _check_metrics(record.metrics, recomputed, {name: record.metrics[name] for name in spanning} | carried, here)
    if spanning:
        here.on_trust(f"Metrics across cells, which were not recomputed and decide no verdict: {', '.join(spanning)}.")
    if record.events and here.require(summary.has_events, "holds events over training, though nothing was trained"):
        here.on_trust(f"Events over training, which were not recomputed: {', '.join(record.events)}.")

    swept = cells if frozen["study"].get("sweep") or names else []
    if here.equal("the number of cells", len(record.cells), len(swept)):
        for number, (stored, cell) in enumerate(zip(record.cells, swept, strict=True)):
            about = here.about(f"cell {number}")
            with findings.verifying("Cells of the sweep that agree with the certificate: {}."):
                about.equal("settings", stored.settings, cell.settings)
                about.equal("primary", stored.primary, cell.identity["primary"])
                about.equal("unsealed", stored.unsealed, cell.opened)
                _check_claims(stored.claims, cell.claims, about)
                _check_caveats(stored.caveats, cell.caveats, about)
                _check_metrics(stored.metrics, cell.metrics, cell.stored, about)
                _check_diagnostics(stored.diagnostics, cell, about)
                about.require(not names or stored.primary or not stored.diagnostics, "is diagnosed, and does not lead")
    if names or not swept:
        _check_diagnostics(record.diagnostics, (primary or cells)[0], here)
    if record.diagnostics:
        findings.on_trust(f"The diagnostics, which change no claim: {', '.join(record.diagnostics)}.")


def _check_gates(record: CertificateRecord, method: Method, cells: list[Outcome], models: int, here: Findings) -> None:
    """Checks that `gates_changed` lists just the gates that were moved, other than by naming that many `models`."""
    defaults = method.gates or {gate: change.default for gate, change in record.gates_changed.items()}
    for gate in sorted(defaults.keys() | record.gates_changed.keys()):
        default = defaults.get(gate)
        moved = {cell.identity["gates"].get(gate) for cell in cells} - {
            default,
            models if gate == "models" else default,
        }
        change = record.gates_changed.get(gate)
        told = (change.default == default and change.value in moved) if change else not moved
        here.require(told, f"gates_changed does not say what frozen.json does of the gate {gate}")


def _join(claims: list[Decided]) -> Decided:
    """Merges one claim across the primary cells: the weakest verdicts, and all the checks."""
    return replace(
        claims[0],
        verdict=weakest(claim.verdict for claim in claims),
        paper_verdict=weakest(claim.paper_verdict for claim in claims),
        checks=[check for claim in claims for check in claim.checks],
    )


def _check_claims(stored: dict[str, Claim], mine: dict[str, Decided], here: Findings, several: bool = False) -> None:
    """Compares the certificate's claims with the decided ones. `several` says that they join several cells."""

    def content(check: Check) -> Json:
        """A check's fields, without its note and its cell."""
        scope = {key: value for key, value in check.scope.items() if not (several and key == "cell")}
        return vars(check) | {"scope": scope, "note": ""}

    def place(check: Check) -> Json:
        """The name and scope by which checks are sorted."""
        return check.name, sorted(content(check)["scope"].items())

    if not here.equal("the list of claims", list(stored), list(mine)):
        return
    for name, claim in stored.items():
        expected = mine[name]
        with here.verifying("Verdicts that follow from their checks: {}."):
            for key in ("verdict", "paper_verdict", "requires", "parts"):
                here.equal(f"the {key} of {name}", getattr(claim, key), getattr(expected, key))
            if here.equal(f"the number of checks of {name}", len(claim.checks), len(expected.checks)):
                ordered = (sorted(checks, key=place) for checks in (claim.checks, expected.checks))
                for check, due in zip(*ordered, strict=True):
                    found = content(check)
                    if wrong := [key for key, value in content(due).items() if found[key] != value]:
                        here.fault(f"check {due.name} {due.scope} of {name} differs in its {', '.join(wrong)}")
                        break


def _check_caveats(stored: dict[str, str], mine: set[str], here: Findings) -> None:
    """Compares the codes of the certificate's caveats with those that the cells earned."""
    if here.equal("the list of caveats", sorted(stored), sorted(mine)) and mine:
        here.verified("Caveats that are those of the evidence: {}.", len(mine))
        here.on_trust("The wording of the caveats.")


def _check_metrics(stored: dict[str, float], mine: dict[str, float], carried: dict[str, float], here: Findings) -> None:
    """Compares the certificate's metrics with the recomputed ones, and the rest with the evidence's."""
    here.verified("Metrics recomputed: {}.", compare_metrics(stored, mine, here))
    # What cannot be recomputed must at least be what the evidence says.
    compare_metrics(stored, {name: value for name, value in carried.items() if name not in mine}, here)
    for name in stored.keys() - mine.keys() - carried.keys():
        here.fault(f"metric {name} has no source in the evidence")


def _check_diagnostics(stored: dict[str, Diagnostic], cell: Outcome, here: Findings) -> None:
    """Checks that the certificate repeats each diagnostic as its bundle has it."""
    for name, entry in cell.diagnostics.items():
        same = stored.get(name) == Diagnostic.model_validate(entry)
        here.require(same, f"the diagnostic {name} differs from its bundle")
