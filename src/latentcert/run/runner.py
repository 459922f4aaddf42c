"""A whole run, from a plan to a closed folder."""

import json
import logging
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Json, same_answers
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, IntegrityError
from latentcert.inputs.source import FITTED
from latentcert.method import OPEN_PARTS
from latentcert.run.folder import RunFolder, writing
from latentcert.run.freezing import freeze, same_study
from latentcert.run.pipeline import Pipeline
from latentcert.run.plan import Plan, too_large
from latentcert.run.steps import FIT, SCORE, Step
from latentcert.run.summary import summarise
from latentcert.stored.files import json_text, load_bundle
from latentcert.stored.folder import (
    CERTIFICATE,
    DOSSIER,
    LEDGER,
    PROVENANCE,
    STATEMENT,
    Frozen,
    is_finished,
    now,
    verify_files,
)
from latentcert.stored.records import CertificateRecord, Dossier, Standing
from latentcert.workers.progress import duration
from latentcert.workers.scheduler import Scheduler

_log = logging.getLogger("latentcert")


def require_same_code(plan: Plan, folder: RunFolder, scheduler: Scheduler) -> None:
    """Each recorded step that called the code is made again, from parts that the folder has already opened."""
    for index, planned in enumerate(plan.cells):
        own = planned.source.own_code
        if own is None or planned.cell.live_model is None:
            continue
        for stage, pattern in own.answers.items():
            task, event, subject = (FIT, "fitted", "") if stage == FITTED else (SCORE, "scored", stage)
            if (place := folder.place_of(event, index, subject)) is None:
                continue
            step = _step(plan, folder, index, stage)
            again = task.run(step, scheduler)
            if _agree(load_bundle(place), again, pattern):
                continue
            if _agree(again, task.run(step, scheduler), pattern):
                raise IntegrityError(
                    f"{folder.path} holds a different study: the {own.name} no longer gives the answers stored there. "
                    f"Use a new --out folder, with --follows {folder.path} if this study builds on it."
                )
            _log.warning(
                "The %s answers differently each time, so nothing shows that it is the one stored in %s. "
                "Seed it, and use a new folder after any change to it.",
                *(own.name, folder.path),
            )
            return


def _step(plan: Plan, folder: RunFolder, index: int, stage: str) -> Step:
    """The step as the pipeline made it, with nothing that came after."""
    stages = (FITTED, DEVELOPMENT, *plan.method.sealed)
    before = stages[: stages.index(stage)]
    return Step(
        plan.study.certificate,
        plan.version,
        plan.cells[index].cell,
        folder.places("loaded", index, (*OPEN_PARTS, *before, stage)),
        folder.place_of("fitted", index) if before else None,
        folder.places("scored", index, before),
        (stage,),
    )


def _agree(first: Bundle, second: Bundle, pattern: str) -> bool:
    def answers(bundle: Bundle) -> dict[str, Array]:
        return {name: np.asarray(array) for name, array in bundle.arrays.items() if fnmatchcase(name, pattern)}

    old, new = answers(first), answers(second)
    return old.keys() == new.keys() and all(same_answers(new[name], old[name]) for name in old)


_PACKAGES = ("latentcert", "numpy", "scipy", "polars", "torch", "transformers", "ray")


def provenance(plan: Plan, scheduler: Scheduler, frozen_at: str, started: float) -> dict[str, str]:
    """`started` is this process's `time.monotonic()` when the run began or resumed."""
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
    """The commit of a checkout, or the one that pip noted when it installed from git."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists() and (checkout / "src" / "latentcert").is_dir():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        origin = metadata.distribution("latentcert").read_text("direct_url.json") or "{}"
        return json.loads(origin)["vcs_info"]["commit_id"]
    return None


Render = Callable[[CertificateRecord, Dossier], Mapping[str, str]]
"""The report's files, by their paths in the run folder."""

_log_runner = logging.getLogger("latentcert")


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
        _log_runner.warning(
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
