"""From each cell's findings to the certificate, its dossier and its provenance."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

from latentcert.checks.arrays import Json
from latentcert.checks.exhibits import Exhibit, Table
from latentcert.checks.findings import EXHIBITS, Findings, measured
from latentcert.checks.records import Verdict
from latentcert.checks.verdicts import combine
from latentcert.method import Outcome, claims_of
from latentcert.runs.freezing import methods_paragraph
from latentcert.runs.opening import opening
from latentcert.runs.plan import RELEASE, Plan, PlannedCell
from latentcert.runs.ranking import Entrant, leader, led_claims, rank
from latentcert.stored.files import json_text
from latentcert.stored.folder import CERTIFICATE, DOSSIER, PROVENANCE, STATEMENT, Frozen, now
from latentcert.stored.records import CellResult, CertificateRecord, Diagnostic, Dossier, GateChange, Standing
from latentcert.study import label
from latentcert.workers.progress import duration
from latentcert.workers.scheduler import Scheduler

_PACKAGES = ("latentcert", "numpy", "scipy", "polars", "torch", "transformers", "ray")
_STANDINGS: dict[Standing, str] = {
    "first_look": "By our local record, no other study had opened the test rows.",
    "outcome_aware": "An earlier study had opened the test rows, or led to this one, so it is exploratory.",
    "unrecorded": "No record was kept of earlier looks at the test rows.",
}
_LOCAL_HASH = (
    "A local hash shows tampering. It proves neither the date of the freeze nor that the author never looked "
    "at the test rows; a digest posted on a registry beforehand fixes the date."
)


@dataclass(frozen=True)
class CellFindings:
    """All that a run found in one cell."""

    stages: dict[str, Findings]
    """The findings of each stage that was scored."""
    diagnostics: dict[str, Json]
    """By name, each diagnostic's stored `diagnostic` and `exhibits`."""
    unsealed: bool
    """Whether any of its test rows were opened."""


def summarise(
    plan: Plan,
    cells: Sequence[CellFindings],
    frozen: Frozen,
    standing: Standing,
    provenance: dict[str, str],
    entrants: Mapping[str, Entrant],
) -> tuple[CertificateRecord, Dossier]:
    """Join the findings of a plan's cells into its certificate, and the dossier that its report is drawn from.

    Of several models, the `entrants`, it speaks of the one that leads.
    """
    digest, ranking = plan.digest, rank(entrants)
    if entrants:
        plan = plan.led_by(entrants[leader(ranking, entrants)].cell or 0)
    averaged = set(plan.replicates)
    outcomes = [
        _outcome(plan, cell, each, cell in averaged, entrants) for cell, each in zip(plan.cells, cells, strict=True)
    ]
    primary = [outcome for outcome in outcomes if outcome.result.primary]
    replicates = [outcome for outcome in outcomes if outcome.averaged]
    spans = [type(plan.cells[0].source).summarise(outcomes), plan.method.summarise(outcomes)]
    shown = cells[plan.cells.index(plan.first_primary)]
    found, notes = shown.stages.values(), plan.notes
    notes += [note for stage in found for note in stage.notes] + [note for span in spans for note in span.notes]
    if len(plan.cells) > 1 and not entrants:
        notes.append(_scope_note(outcomes, primary, replicates))
    claims = {
        rule.name: combine([(label(o.result.settings), o.result.claims[rule.name]) for o in primary])
        for rule in plan.method.rules
    }
    headline = plan.method.rules[-1].name
    caveats = _caveats(primary, headline, claims[headline].verdict)
    record = CertificateRecord(
        release=RELEASE,
        certificate=plan.study.certificate,
        title=frozen["study"]["title"],
        digest=digest,
        earlier_digest=frozen["earlier"] and frozen["earlier"]["digest"],
        headline=headline,
        standing=standing,
        unsealed=any(outcome.result.unsealed for outcome in outcomes),
        claims=led_claims(ranking, entrants) if entrants else claims,
        models=ranking,
        caveats=caveats,
        metrics=_mean([outcome.result.metrics for outcome in replicates])
        | measured({name: value for span in spans for name, value in span.metrics.items()}),
        gates_changed={
            name: change for cell in plan.cells for name, change in _changed_gates(cell, len(entrants)).items()
        },
        cells=[outcome.result for outcome in outcomes] if plan.study.sweep or entrants else [],
        events={name: event for span in spans for name, event in span.events.items()},
        diagnostics={name: _over_replicates(replicates, name) for name in primary[0].result.diagnostics}
        | {name: diagnostic for span in spans for name, diagnostic in span.diagnostics.items()},
        notes=list(dict.fromkeys(notes)),
    )
    cell = label(plan.first_primary.settings) if len(plan.cells) > 1 else ""
    exhibits = [e for span in spans for e in span.exhibits] + _named_for(
        cell, (e for stage in found for e in stage.exhibits)
    )
    dossier = Dossier(
        opening=opening(plan, record),
        methods=" ".join(
            [methods_paragraph(plan), _outcome_sentence(record), *(f"Caveat: {c}" for c in caveats.values())]
        ),
        limits=[*plan.method.limits, _LOCAL_HASH],
        exhibits=list({(exhibit.kind, exhibit.name): exhibit for exhibit in exhibits}.values()),
        diagnostic_exhibits={
            name: _named_for(cell, EXHIBITS.validate_python(entry["exhibits"]))
            for name, entry in shown.diagnostics.items()
        },
        provenance=provenance,
    )
    return record, dossier


def certificate_files(record: CertificateRecord, dossier: Dossier) -> dict[str, str]:
    """The JSON files of a finished run, by name. One is the certificate as an in-toto Statement, ready to be signed."""
    certificate = record.model_dump(mode="json")
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "study", "digest": {"sha256": record.digest}}],
        "predicateType": "urn:latentcert:certificate:v1",
        "predicate": certificate,
    }
    contents = {
        CERTIFICATE: certificate,
        DOSSIER: dossier.model_dump(mode="json"),
        PROVENANCE: dossier.provenance,
        STATEMENT: statement,
    }
    return {name: json_text(content) for name, content in contents.items()}


def provenance(plan: Plan, scheduler: Scheduler, frozen_at: str, started: float) -> dict[str, str]:
    """Where, when and with what a run was made. `started` is `time.monotonic()` when it began or resumed."""
    lines = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            lines[package] = metadata.version(package)
    if commit := _code_commit():
        lines["code commit"] = commit
    lines |= {
        "system": platform.platform(),
        "hardware": f"{platform.machine()}, {os.cpu_count()} cores",
        "device": scheduler.device,
        "workers": "a Ray cluster" if scheduler.ray else str(scheduler.workers),
        "frozen": frozen_at,
        "finished": now(),
        "time since the last start": duration(time.monotonic() - started),
    }
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        lines["peak memory of the driver"] = f"{peak / 1e9:.2f} GB"
    for key in dict.fromkeys(key for cell in plan.cells for key in cell.inventory.provenance):
        lines[key] = "; ".join(dict.fromkeys(cell.inventory.provenance.get(key, "") for cell in plan.cells))
    return lines


def _code_commit() -> str | None:
    """The commit of latentcert's code: that of a checkout, or the one that pip noted when it installed from git."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists() and (checkout / "src" / "latentcert").is_dir():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        origin = metadata.distribution("latentcert").read_text("direct_url.json") or "{}"
        return json.loads(origin)["vcs_info"]["commit_id"]
    return None


def _outcome_sentence(record: CertificateRecord) -> str:
    """What to add to a methods paragraph that was written at the freeze: how far the run got, and its standing."""
    if not record.unsealed:
        return "That was the plan. The study stopped at the development split, and no test row was scored."
    return f"A check was made only where the data gave occasion for it. {_STANDINGS[record.standing]}"


def _named_for(cell: str, exhibits: Iterable[Exhibit]) -> list[Exhibit]:
    """The exhibits with a sweep's cell named in each, so that an exported one cannot pass for the whole study's."""

    def named(exhibit: Exhibit) -> Exhibit:
        """A copy of a table or figure with the cell's name in its titles, and in a new column of a table."""
        change: dict[str, Any] = {"title": f"{exhibit.title} ({cell})"}
        if isinstance(exhibit, Table):
            change |= {"columns": [*exhibit.columns, "cell"], "rows": [[*row, cell] for row in exhibit.rows]}
        else:
            titled = ({"title": f"{p.title} ({cell})" if p.title else cell} for p in exhibit.panels)
            change["panels"] = [p.model_copy(update=title) for p, title in zip(exhibit.panels, titled, strict=True)]
        return exhibit.model_copy(update=change)

    return [named(exhibit) if cell else exhibit for exhibit in exhibits]


def _outcome(
    plan: Plan, planned: PlannedCell, cell: CellFindings, averaged: bool, entrants: Mapping[str, Entrant]
) -> Outcome:
    """One finished cell's result and settings, as a summary across cells takes them."""
    found = cell.stages
    result = CellResult(
        settings=planned.settings,
        primary=planned.primary,
        unsealed=cell.unsealed,
        claims=claims_of(plan.method, found) if planned.model is None else entrants[planned.model].claims,
        caveats={code: text for stage in found.values() for code, text in stage.caveats.items()},
        metrics=measured({name: value for stage in found.values() for name, value in stage.metrics.items()}),
        diagnostics={name: entry["diagnostic"] for name, entry in cell.diagnostics.items()},
    )
    repeats = plan.study.replicates
    return Outcome(
        result,
        replicate=label({key: value for key, value in planned.settings.items() if key in repeats}),
        condition=plan.condition(planned),
        seed=planned.cell.seed,
        source=planned.source.settings,
        protocol=planned.cell.protocol,
        gates=planned.cell.gates,
        averaged=averaged,
        sites=tuple(planned.inventory.widths),
    )


def _caveats(primary: Sequence[Outcome], headline: str, verdict: Verdict) -> dict[str, str]:
    """The caveats of the primary cells whose headline has the certificate's own verdict."""
    caveats: dict[str, str] = {}
    for cell in (outcome.result for outcome in primary if outcome.result.claims[headline].verdict == verdict):
        where = f" ({label(cell.settings)})" if len(primary) > 1 else ""
        caveats |= {code: f"{text[:-1]}{where}." for code, text in cell.caveats.items() if code not in caveats}
    return caveats


def _mean(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each metric that every replicate has. Any other mean would describe only the luckier ones."""
    return {name: fmean(m[name] for m in metrics) for name in metrics[0] if all(name in m for m in metrics)}


def _changed_gates(planned: PlannedCell, models: int) -> dict[str, GateChange]:
    """The gates of a cell that differ from their defaults. That of a study of so many `models` is their number."""
    gates = planned.cell.gates
    defaults = type(gates)().model_dump()
    return {
        name: GateChange(default=defaults[name], value=value)
        for name, value in gates.model_dump().items()
        if value != defaults[name] and (name, value) != ("models", models)
    }


def _over_replicates(replicates: Sequence[Outcome], name: str) -> Diagnostic:
    """One diagnostic over all replicates: the first one's text, with the means of their metrics."""
    each = [outcome.result.diagnostics[name] for outcome in replicates]
    unfinished = [diagnostic for diagnostic in each if diagnostic.status != "done"]
    if unfinished or len(each) == 1:
        return (unfinished or each)[0]
    labels = list(dict.fromkeys(diagnostic.label for diagnostic in each))
    where = f"({replicates[0].replicate})"
    return Diagnostic(
        status="done",
        summary=f"{where} {each[0].summary} The metrics are means over {len(each)} replicates.",
        label=labels[0] if len(labels) == 1 else f"REPLICATES_DISAGREE: {', '.join(map(str, labels))}",
        metrics=_mean([diagnostic.metrics for diagnostic in each]),
        findings=[f.model_copy(update={"text": f"{f.text} {where}"}) for f in each[0].findings],
    )


def _scope_note(outcomes: Sequence[Outcome], primary: Sequence[Outcome], replicates: Sequence[Outcome]) -> str:
    """The note that says which cells of a sweep the claims, the metrics and the figures rest on."""
    condition = label(primary[0].condition)
    return (
        f"The claims rest on {len(primary)} of {len(outcomes)} cells, and take the weakest verdict. "
        f"Metrics are means over {len(replicates)}{f' with {condition}' if condition else ''}. "
        f"Figures of a single cell show {label(primary[0].result.settings)}."
    )
