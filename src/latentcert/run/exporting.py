"""Writing a built-in source's data as user files, with a study that reads them."""

from pathlib import Path

from latentcert.checks.arrays import Json
from latentcert.errors import InputError
from latentcert.method import OPEN_PARTS
from latentcert.run.folder import require_outside_runs
from latentcert.run.freezing import study_text
from latentcert.run.looks import record_look
from latentcert.run.plan import Plan, PlannedCell
from latentcert.run.studies import find_source
from latentcert.stored.files import published, write_file
from latentcert.stored.folder import STUDY
from latentcert.study import dotted_keys
from latentcert.workers.scheduler import Scheduler


def export_plan(plan: Plan, folder: Path, scheduler: Scheduler) -> Path:
    """Export the cells that a run's metrics describe, and return the new study file."""
    _require_empty(folder)
    if not plan.first_primary.source.exportable:
        raise InputError("This study already reads files, so there is nothing to export. Copy them instead.")
    require_outside_runs(folder)
    with published(folder.resolve(), STUDY) as draft:
        first, *others = [
            _export_cell(plan, planned, draft, f"cell-{number + 1}" if number else "", scheduler)
            for number, planned in enumerate(plan.replicates)
        ]
        document = plan.study.model_dump(include={"format", "certificate", "title", "unseal"})
        document |= {"method_version": plan.version} | first
        if others:
            cells = [dotted_keys(cell) for cell in (first, *others)]
            axes = [key for key in cells[0] if any(cell[key] != cells[0][key] for cell in cells)]
            document |= {"replicates": axes, "sweep": [{key: [cell[key]] for key in axes} for cell in cells]}
        write_file(draft / STUDY, study_text(document))
        _require_empty(folder)  # Making the data may have taken hours.
    return folder / STUDY


def _require_empty(folder: Path) -> None:
    """An export writes no hidden file, so none is in its way."""
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} is not empty. Export to a new or empty folder.")


def _export_cell(plan: Plan, planned: PlannedCell, folder: Path, inside: str, scheduler: Scheduler) -> dict[str, Json]:
    source = planned.source
    (folder / inside).mkdir(exist_ok=True)
    record_look(plan.digest, plan.study.title, [planned.inventory.fingerprints])
    table = source.export(folder / inside)
    if table is None:
        type(source).prepare([source], scheduler)
        parts = {part: source.load(part, scheduler) for part in (*OPEN_PARTS, *plan.method.sealed)}
        table = find_source(plan.study.certificate, "files").write(parts, planned.cell.protocol, folder / inside)
    for key in find_source(plan.study.certificate, table["kind"]).settings_type.paths if inside else ():
        if isinstance(table.get(key), dict):
            table[key] = {name: f"{inside}/{file}" for name, file in table[key].items()}
        elif key in table:
            table[key] = f"{inside}/{table[key]}"
    return {
        "seed": planned.cell.seed,
        "source": table,
        "protocol": planned.cell.protocol.as_json(),
        "gates": planned.cell.gates.as_json(exclude_defaults=True),
    }
