"""Which method version judges a study that names none. A frozen run keeps its own; a new one gets the newest."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from latentcert.runs.folder import FROZEN
from latentcert.runs.freezing import frozen_version, read_frozen
from latentcert.runs.plan import Plan, make_plan
from latentcert.runs.studies import Draft
from latentcert.schema.errors import InputError, IntegrityError
from latentcert.work.digests import json_digest
from latentcert.work.scheduler import Scheduler

_DEFAULT_RUNS = Path("runs")


def plan_for(draft: Draft, out: Path | None, scheduler: Scheduler) -> Plan:
    """The plan under the version of `out`, or else of the run folder that the study file was taken from."""
    frozen = [folder for folder in (out, draft.run_folder) if folder and (folder / FROZEN).is_file()]
    return make_plan(_under(draft, frozen_version(read_frozen(frozen[0]))) if frozen else draft, scheduler)


def plan_and_folder(draft: Draft, scheduler: Scheduler, record: bool, follows: bool) -> tuple[Plan, Path]:
    """For a run with no `out`. The folder is named by the digest, so a stored one is sought under each version."""
    stem = re.sub(r"[^\w-]+", "-", draft.name.removeprefix("preset ").removesuffix(".toml"))

    def folder(plan: Plan) -> Path:
        variant = json_digest([plan.digest, plan.study.title, plan.diagnostics, record, follows])
        return _DEFAULT_RUNS / f"{stem}-{variant[:8]}"

    plan = plan_for(draft, None, scheduler)
    if not folder(plan).exists() and plan.study.method_version is None:
        for version in sorted(_stored_versions(stem) - {plan.version}, reverse=True):
            with suppress(InputError):  # A study that this version refuses has no run under it.
                if folder(earlier := make_plan(_under(draft, version), scheduler)).exists():
                    return earlier, folder(earlier)
    return plan, folder(plan)


def _stored_versions(stem: str) -> set[int]:
    versions = set()
    for file in _DEFAULT_RUNS.glob(f"{stem}-*/{FROZEN}"):
        with suppress(IntegrityError):  # Another study's damaged folder must not stop this one.
            versions.add(frozen_version(read_frozen(file.parent)))
    return versions


def _under(draft: Draft, version: int) -> Draft:
    named = draft.document.get("method_version")
    return replace(draft, document=draft.document | {"method_version": version if named is None else named})
