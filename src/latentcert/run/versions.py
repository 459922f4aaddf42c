"""Which method version judges a study that names none. A frozen run keeps its own; a new one gets the newest."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from latentcert.errors import InputError, IntegrityError
from latentcert.run.plan import Plan, make_plan
from latentcert.run.studies import SOURCES, Draft, newest_version
from latentcert.stored.digests import json_digest
from latentcert.stored.folder import FROZEN, frozen_version, read_frozen
from latentcert.workers.scheduler import Scheduler

_DEFAULT_RUNS = Path("runs")


def plan_for(draft: Draft, out: Path | None, scheduler: Scheduler) -> Plan:
    return make_plan(_under(draft, _version(draft, out)), scheduler)


def _version(draft: Draft, out: Path | None) -> int | None:
    """That of `out`, or else of the run folder that the study file was taken from, or else the newest."""
    for folder in (out, draft.run_folder):
        if folder and (folder / FROZEN).is_file():
            return frozen_version(read_frozen(folder))
    certificate = draft.document.get("certificate")
    return newest_version(certificate) if isinstance(certificate, str) and certificate in SOURCES else None


def plan_and_folder(draft: Draft, scheduler: Scheduler, record: bool, follows: bool) -> tuple[Plan, Path]:
    """For a run with no `out`. The folder is named by the digest, so a stored one is sought under each version."""
    stem = re.sub(r"[^\w-]+", "-", draft.name.removeprefix("preset ").removesuffix(".toml"))

    @cache
    def planned(version: int | None) -> Plan:
        return make_plan(_under(draft, version), scheduler)

    def folder(plan: Plan) -> Path:
        variant = json_digest([plan.digest, plan.study.title, plan.diagnostics, record, follows])
        return _DEFAULT_RUNS / f"{stem}-{variant[:8]}"

    if draft.document.get("method_version") is None:
        for version in sorted(_stored_versions(stem), reverse=True):
            with suppress(InputError):  # A study that this version refuses has no run under it.
                if folder(plan := planned(version)).exists():
                    return plan, folder(plan)
    plan = planned(_version(draft, None))
    return plan, folder(plan)


def _stored_versions(stem: str) -> set[int]:
    versions = set()
    for file in _DEFAULT_RUNS.glob(f"{stem}-*/{FROZEN}"):
        with suppress(IntegrityError):  # Another study's damaged folder must not stop this one.
            versions.add(frozen_version(read_frozen(file.parent)))
    return versions


def _under(draft: Draft, version: int | None) -> Draft:
    named = draft.document.get("method_version")
    return replace(draft, document=draft.document | {"method_version": version if named is None else named})
