"""A whole run, from a plan to a closed folder."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from latentcert.runs.cost import too_large
from latentcert.runs.folder import (
    CERTIFICATE,
    DOSSIER,
    LEDGER,
    PROVENANCE,
    STATEMENT,
    RunFolder,
    is_finished,
    verify_files,
)
from latentcert.runs.freezing import Frozen, freeze, same_study
from latentcert.runs.locking import writing
from latentcert.runs.pipeline import Pipeline
from latentcert.runs.plan import Plan
from latentcert.runs.provenance import provenance
from latentcert.runs.replay import require_same_code
from latentcert.runs.summary import summarise
from latentcert.schema.base import Json
from latentcert.schema.certificate import CertificateRecord, Dossier, Standing
from latentcert.schema.errors import InputError
from latentcert.work.scheduler import Scheduler
from latentcert.work.storage import json_text

Render = Callable[[CertificateRecord, Dossier], Mapping[str, str]]
"""The report's files, by their paths in the run folder."""

_log = logging.getLogger("latentcert")


def freeze_plan(plan: Plan, out: Path, follows: Path | None) -> Frozen:
    if is_finished(out):
        return same_study(plan, out, follows)
    with writing(out) as folder:
        return freeze(plan, folder, follows, record=True)


def run_plan(plan: Plan, out: Path, scheduler: Scheduler, render: Render, follows: Path | None, record: bool) -> None:
    """Start or resume the run. A finished run is left exactly as it is."""
    started = time.monotonic()
    if is_finished(out):
        same_study(plan, out, follows)
        verify_files(out, LEDGER)
        require_same_code(plan, RunFolder(out), scheduler)
    else:
        if refusal := too_large(plan, scheduler):
            raise InputError(refusal)
        with writing(out) as folder:
            if not is_finished(out):
                frozen = freeze(plan, folder, follows, record)
                folder.require_room()
                require_same_code(plan, folder, scheduler)
                pipeline = Pipeline(plan, folder, scheduler, record)
                pipeline.run(frozen["diagnostics"])
                if not folder.ledger.find("finished"):
                    _finish(
                        plan, folder, pipeline, frozen, provenance(plan, scheduler, frozen["time"], started), render
                    )
                folder.close()
    frozen = same_study(plan, out, follows)
    if (frozen["diagnostics"], frozen["study"]["title"]) != (plan.diagnostics, plan.study.title):
        _log.warning(
            "%s keeps the title and diagnostics that it was frozen with. "
            "To change them, run into a new folder with --follows %s.",
            *(out, out),
        )


def _finish(
    plan: Plan, folder: RunFolder, pipeline: Pipeline, frozen: Frozen, lines: dict[str, str], render: Render
) -> None:
    openings = [entry["data"] for entry in folder.ledger.entries if entry["event"] == "unsealed"]
    standing: Standing = frozen["standing"] if all(opening["recorded"] for opening in openings) else "unrecorded"
    record, dossier = summarise(plan, pipeline, frozen["study"]["title"], standing, lines)
    files = {
        CERTIFICATE: json_text(record.model_dump(mode="json")),
        DOSSIER: json_text(dossier.model_dump(mode="json")),
        PROVENANCE: json_text(lines),
        STATEMENT: json_text(_statement(record)),
        **render(record, dossier),
    }
    folder.add("finished", files)


def _statement(record: CertificateRecord) -> Json:
    """The certificate as an in-toto Statement about the frozen study, ready to be signed."""
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "study", "digest": {"sha256": record.digest}}],
        "predicateType": "urn:latentcert:certificate:v1",
        "predicate": record.model_dump(mode="json"),
    }
