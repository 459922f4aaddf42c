"""Writing a study's data as the files that a user would give, with a study file that reads them."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from latentcert.checks.arrays import Json
from latentcert.errors import InputError, plain
from latentcert.inputs.source import IN_MEMORY
from latentcert.method import OPEN_PARTS
from latentcert.runs.folder import require_outside_runs
from latentcert.runs.freezing import study_text
from latentcert.runs.history import record_look
from latentcert.runs.plan import Plan, PlannedCell
from latentcert.runs.several import plan_study
from latentcert.runs.studies import Draft, find_method
from latentcert.stored.files import published, write_file
from latentcert.stored.folder import STUDY, is_finished
from latentcert.stored.run import StoredRun
from latentcert.study import dotted_keys, validated
from latentcert.workers.scheduler import Scheduler

Document = dict[str, Json]

_OWN_CODE = {"answers", "model", "predictor", "executor"}
_log = logging.getLogger("latentcert")


def export_study(draft: Draft, folder: Path, scheduler: Scheduler) -> Path:
    """Export a built-in source's data, or that of a finished run which was given arrays, and return the study file."""
    _require_empty(folder)
    require_outside_runs(folder)
    write: Callable[[Path], Document]
    if is_finished(draft.folders[0]) and IN_MEMORY in repr(draft.document):
        write = partial(_write_stored, draft, StoredRun(draft.folders[0]))
    else:
        plan = plan_study(draft, scheduler)
        if not plan.first_primary.source.exportable:
            raise InputError("This study already reads files, so there is nothing to export. Copy them instead.")
        write = partial(_write_generated, plan, scheduler)
    with published(folder.resolve(), STUDY) as unfinished:
        write_file(unfinished / STUDY, study_text(write(unfinished)))
        _require_empty(folder)  # Making the data may have taken hours.
    return folder / STUDY


def _require_empty(folder: Path) -> None:
    """Refuse a folder with a visible file in it. An export writes no hidden one, so those are not in its way."""
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} is not empty. Export to a new or empty folder.")


def _write_stored(draft: Draft, run: StoredRun, folder: Path) -> Document:
    """Write the parts that a run folder holds as files, and return the study that reads them."""
    method, study = find_method(run.certificate), copy.deepcopy(draft.document)
    if not run.places("loaded", None, method.sealed):
        raise InputError(
            f"{run.path} holds no test rows, since they stayed sealed, and so its data cannot be exported. "
            'Save the arrays that it was given, or run it with unseal="always" and export that run.'
        )
    if run.cells[0].get("answers") or any(map(run.cells[0]["inputs"].get, _OWN_CODE)):
        _log.warning(
            "%s judged code of your own, which is not exported. Without it, the study fits and judges a model "
            "of latentcert's.",
            plain(str(run.path)),
        )
    if str(study["protocol"].get("subspace")).startswith(IN_MEMORY):
        np.save(folder / "subspace.npy", run.bundle("fitted").arrays["directions"])
        study["protocol"]["subspace"] = "subspace.npy"
    parts = {part: run.bundle("loaded", None, part) for part in (*OPEN_PARTS, *method.sealed)}
    protocol = validated(method.protocol_type, study["protocol"], "protocol")
    study.pop("models", None)  # The parts are the leading model's.
    study["source"] = draft.catalogue.source(run.certificate, "files").write(parts, protocol, folder)
    return study


def _write_generated(plan: Plan, scheduler: Scheduler, folder: Path) -> Document:
    """Write the data of the cells that a run's metrics describe, and return the study that reads it."""
    first, *others = [
        _write_cell(plan, planned, folder, f"cell-{number + 1}" if number else "", scheduler)
        for number, planned in enumerate(plan.replicates)
    ]
    document = plan.study.model_dump(include={"format", "certificate", "title", "unseal"}) | first
    if others:
        cells = [dotted_keys(cell) for cell in (first, *others)]
        axes = [key for key in cells[0] if any(cell[key] != cells[0][key] for cell in cells)]
        document |= {"replicates": axes, "sweep": [{key: [cell[key]] for key in axes} for cell in cells]}
    return document


def _write_cell(plan: Plan, planned: PlannedCell, folder: Path, inside: str, scheduler: Scheduler) -> Document:
    """Write one cell's data in the subfolder `inside`, which spends its look, and return its tables of the study."""
    source, find_source = planned.source, partial(plan.draft.catalogue.source, plan.study.certificate)
    (folder / inside).mkdir(exist_ok=True)
    record_look(plan.digest, plan.study.title, [planned.inventory.fingerprints])
    table = source.export(folder / inside)
    if table is None:
        type(source).prepare([source], scheduler)
        parts = {part: planned.load(part, scheduler) for part in (*OPEN_PARTS, *plan.method.sealed)}
        table = find_source("files").write(parts, planned.cell.protocol, folder / inside)
    for key in find_source(table["kind"]).settings_type.paths if inside else ():
        if isinstance(table.get(key), dict):
            table[key] = {name: f"{inside}/{file}" for name, file in table[key].items()}
        elif key in table:
            table[key] = f"{inside}/{table[key]}"
    protocol = planned.cell.protocol.as_json()
    protocol |= {name: plan.draft.places.get(str(protocol[name]), protocol[name]) for name in planned.cell.arrays}
    gates = planned.cell.gates.as_json(exclude_defaults=True)
    return {"seed": planned.cell.seed, "source": table, "protocol": protocol, "gates": gates}
