"""Running a study."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from latentcert.api.certificate import Certificate, load
from latentcert.runs.runner import run_plan
from latentcert.runs.studies import Draft, read_study
from latentcert.runs.versions import plan_and_folder, plan_for
from latentcert.schema.errors import InputError, suggestion
from latentcert.work.connection import connect
from latentcert.work.eviction import leased
from latentcert.work.folders import user_path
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

    Args:
        study: A TOML file, a preset's name, or the same content as a dictionary.
        out: The run folder. By default, one under `./runs` that is named after the study.
        set: Dotted keys to change, such as `{"gates.one_step_error": 0.4}`.
        follows: An earlier run that this one builds on; the standing is then `outcome_aware`.
        record: Whether to consult and extend the record of opened holdouts.
        workers: Processes on this machine. Like `device` and `ray`, it never changes the study's identity.
        device: Where torch computes, such as "cuda".
        ray: The address of a Ray cluster to work on.
        progress: Whether to show progress, on standard error.
    """
    scheduler = make_scheduler(workers, device, ray, progress)
    folder, followed = None if out is None else user_path(out), user_path(follows) if follows else None
    return run_draft(read_study(study, set or {}), folder, followed, record, scheduler)


def make_scheduler(workers: int = 1, device: str = "cpu", ray: str | None = None, progress: bool = True) -> Scheduler:
    if workers < 1:
        raise InputError(f"workers is {workers}. Give 1 or more.")
    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", device):
        raise InputError(f'The device is "{device}". Give one such as cpu, cuda, cuda:1 or mps.')
    if ray:
        connect(ray)  # A wrong address is better heard of now than after the data is loaded.
    return Scheduler(workers, device, ray, progress)


def run_draft(
    draft: Draft,
    out: Path | None,
    follows: Path | None,
    record: bool,
    scheduler: Scheduler,
    required: Sequence[str] = (),
) -> Certificate:
    """`required` names claims that the study must have, so that a misspelt one costs no look."""
    from latentcert.report.files import report_files  # Only a run pays for importing matplotlib.

    if out is None:
        plan, folder = plan_and_folder(draft, scheduler, record, follows is not None)
    else:
        plan, folder = plan_for(draft, out, scheduler), out
    claims = [rule.name for rule in plan.method.rules]
    for name in (name for name in required if name not in claims):
        raise InputError(f'--require names "{name}", no claim of {plan.study.certificate}. {suggestion(name, claims)}')
    with leased(scheduler.cache):
        run_plan(plan, folder, scheduler, report_files, follows, record)
    return load(folder)
