"""The one step that spans cells: from each cell's findings to the certificate and its dossier."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from latentcert.checks.exhibits import Exhibit, Table
from latentcert.checks.findings import EXHIBITS, measured
from latentcert.checks.records import Verdict
from latentcert.checks.verdicts import combine
from latentcert.method import Outcome
from latentcert.run.pipeline import Pipeline
from latentcert.run.plan import Plan, PlannedCell
from latentcert.stored.records import CellResult, CertificateRecord, Diagnostic, Dossier, GateChange, Standing
from latentcert.study import label


def summarise(
    plan: Plan, pipeline: Pipeline, title: str, standing: Standing, provenance: dict[str, str]
) -> tuple[CertificateRecord, Dossier]:
    averaged = {plan.cells.index(cell) for cell in plan.replicates}
    outcomes = [_outcome(plan, pipeline, index, index in averaged) for index in range(len(plan.cells))]
    primary = [outcome for outcome in outcomes if outcome.result.primary]
    replicates = [outcome for outcome in outcomes if outcome.averaged]
    spans = [type(plan.cells[0].source).summarise(outcomes), plan.method.summarise(outcomes)]
    shown = plan.cells.index(plan.first_primary)
    found = pipeline.findings(shown).values()

    notes = [note for cell in plan.cells for note in cell.inventory.notes]
    notes += [note for stage in found for note in stage.notes] + [note for span in spans for note in span.notes]
    if len(plan.cells) > 1:
        notes.append(_scope_note(outcomes, primary, replicates))
    claims = {
        rule.name: combine([(label(o.result.settings), o.result.claims[rule.name]) for o in primary])
        for rule in plan.method.rules
    }
    headline = plan.method.rules[-1].name
    caveats = _caveats(primary, headline, claims[headline].verdict)
    record = CertificateRecord(
        method_version=plan.version,
        certificate=plan.study.certificate,
        title=title,
        digest=plan.digest,
        headline=headline,
        standing=standing,
        unsealed=any(outcome.result.unsealed for outcome in outcomes),
        claims=claims,
        caveats=caveats,
        metrics=_mean([outcome.result.metrics for outcome in replicates])
        | measured({name: value for span in spans for name, value in span.metrics.items()}),
        gates_changed={name: change for cell in plan.cells for name, change in _changed_gates(cell).items()},
        cells=[outcome.result for outcome in outcomes] if plan.study.sweep else [],
        events={name: event for span in spans for name, event in span.events.items()},
        diagnostics={name: _across(replicates, name) for name in primary[0].result.diagnostics}
        | {name: diagnostic for span in spans for name, diagnostic in span.diagnostics.items()},
        notes=list(dict.fromkeys(notes)),
    )
    cell = label(plan.first_primary.settings) if len(plan.cells) > 1 else ""
    exhibits = [e for span in spans for e in span.exhibits] + _of(cell, (e for stage in found for e in stage.exhibits))
    dossier = Dossier(
        methods=" ".join([plan.methods, _as_it_went(record), *(f"Caveat: {c}" for c in caveats.values())]),
        limits=[*plan.method.limits, _LOCAL_HASH],
        exhibits=list({(exhibit.kind, exhibit.name): exhibit for exhibit in exhibits}.values()),
        diagnostic_exhibits={
            name: _of(cell, EXHIBITS.validate_python(entry["exhibits"]))
            for name, entry in pipeline.diagnosed(shown).items()
        },
        provenance=provenance,
    )
    return record, dossier


def _as_it_went(record: CertificateRecord) -> str:
    """The methods were written at the freeze, before anything was run."""
    if not record.unsealed:
        return "That was the plan. The study stopped at the development split, and no test row was scored."
    return f"A check was made only where the data gave occasion for it. {_STANDINGS[record.standing]}"


def _of(cell: str, exhibits: Iterable[Exhibit]) -> list[Exhibit]:
    """In a sweep, each names its cell in itself, so that an export cannot pass for the whole study's."""

    def named(exhibit: Exhibit) -> Exhibit:
        change: dict[str, Any] = {"title": f"{exhibit.title} ({cell})"}
        if isinstance(exhibit, Table):
            change |= {"columns": [*exhibit.columns, "cell"], "rows": [[*row, cell] for row in exhibit.rows]}
        else:
            titled = ({"title": f"{p.title} ({cell})" if p.title else cell} for p in exhibit.panels)
            change["panels"] = [p.model_copy(update=title) for p, title in zip(exhibit.panels, titled, strict=True)]
        return exhibit.model_copy(update=change)

    return [named(exhibit) if cell else exhibit for exhibit in exhibits]


_STANDINGS: dict[Standing, str] = {
    "first_look": "By our local record, no other study had opened the test rows.",
    "outcome_aware": "An earlier study had opened the test rows, or led to this one, so it is exploratory.",
    "unrecorded": "No record was kept of earlier looks at the test rows.",
}
_LOCAL_HASH = (
    "A local hash shows tampering. It proves neither the date of the freeze nor that the author never looked "
    "at the test rows; a digest posted on a registry beforehand fixes the date."
)


def _outcome(plan: Plan, pipeline: Pipeline, index: int, averaged: bool) -> Outcome:
    planned = plan.cells[index]
    found = pipeline.findings(index)
    result = CellResult(
        settings=planned.settings,
        primary=planned.primary,
        unsealed=len(found) > 1,
        claims=pipeline.claims(index),
        caveats={code: text for stage in found.values() for code, text in stage.caveats.items()},
        metrics=measured({name: value for stage in found.values() for name, value in stage.metrics.items()}),
        diagnostics={name: entry["diagnostic"] for name, entry in pipeline.diagnosed(index).items()},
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
    )


def _caveats(primary: Sequence[Outcome], headline: str, verdict: Verdict) -> dict[str, str]:
    """Those of the cells whose verdict the certificate has."""
    caveats: dict[str, str] = {}
    for cell in (outcome.result for outcome in primary if outcome.result.claims[headline].verdict == verdict):
        where = f" ({label(cell.settings)})" if len(primary) > 1 else ""
        caveats |= {code: f"{text[:-1]}{where}." for code, text in cell.caveats.items() if code not in caveats}
    return caveats


def _mean(metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """A figure that some replicate lacks is left out, or its mean would describe the luckier ones."""
    return {name: fmean(m[name] for m in metrics) for name in metrics[0] if all(name in m for m in metrics)}


def _changed_gates(planned: PlannedCell) -> dict[str, GateChange]:
    gates = planned.cell.gates
    defaults = type(gates)().model_dump()
    return {
        name: GateChange(default=defaults[name], value=value)
        for name, value in gates.model_dump().items()
        if value != defaults[name]
    }


def _across(replicates: Sequence[Outcome], name: str) -> Diagnostic:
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
    condition = label(primary[0].condition)
    return (
        f"The claims rest on {len(primary)} of {len(outcomes)} cells, and take the weakest verdict. "
        f"Metrics are means over {len(replicates)}{f' with {condition}' if condition else ''}. "
        f"Figures of a single cell show {label(primary[0].result.settings)}."
    )
