"""Running a study."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentcert.api.certificate import Certificate, load
from latentcert.runs.plan import Plan, make_plan
from latentcert.runs.runner import run_plan
from latentcert.runs.studies import Draft, read_study
from latentcert.schema.errors import InputError
from latentcert.work.connection import connect
from latentcert.work.digests import json_digest
from latentcert.work.scheduler import Scheduler

PathLike = str | os.PathLike[str]


def run(
    study: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    follows: PathLike | None = None,
    record: bool = True,
    workers: int = 1,
    device: str = "cpu",
    ray: str | None = None,
    progress: bool = True,
) -> Certificate:
    """Freeze, fit, unseal, score and decide a study. Called again with the same `out`, it resumes.

    study: a TOML file, a preset's name, or the same content as a dictionary.
    out: the run folder. By default, one under `./runs` that is named after the study.
    set: dotted keys to change, such as `{"gates.one_step_error": 0.4}`.
    follows: an earlier run that this one builds on; the standing is then `outcome_aware`.
    record: whether to consult and extend the record of opened holdouts.
    workers, device, ray: where the work is done. They never change the study's identity.
    """
    scheduler = make_scheduler(workers, device, ray, progress)
    draft = read_study(study, set or {})
    return run_planned(make_plan(draft, scheduler), draft, out, follows, record, scheduler)


def make_scheduler(workers: int = 1, device: str = "cpu", ray: str | None = None, progress: bool = True) -> Scheduler:
    if workers < 1:
        raise InputError(f"workers is {workers}. Give 1 or more.")
    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", device):
        raise InputError(f'The device is "{device}". Give one such as cpu, cuda, cuda:1 or mps.')
    if ray:
        connect(ray)  # A wrong address is better heard of now than after the data is loaded.
    return Scheduler(workers, device, ray, progress)


def run_planned(
    plan: Plan, draft: Draft, out: PathLike | None, follows: PathLike | None, record: bool, scheduler: Scheduler
) -> Certificate:
    from latentcert.report.files import report_files  # Only a run pays for importing matplotlib.

    if out is None:
        stem = re.sub(r"[^\w-]+", "-", draft.name.removeprefix("preset ").removesuffix(".toml"))
        variant = json_digest([plan.digest, plan.study.title, plan.diagnostics, record, follows is not None])
        out = Path("runs", f"{stem}-{variant[:8]}")
    run_plan(plan, Path(out), scheduler, report_files, Path(follows) if follows else None, record)
    return load(out)
