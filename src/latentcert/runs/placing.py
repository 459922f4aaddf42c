"""Which folder a study is run in, and what it takes over from a run of the same study by an earlier release."""

import re
from contextlib import suppress
from pathlib import Path

from latentcert.checks.arrays import Bundle
from latentcert.errors import InputError, IntegrityError
from latentcert.runs.freezing import INPUT_DATA, another_study, require_following, require_frozen_files
from latentcert.runs.plan import RELEASE, Plan, PlannedCell
from latentcert.stored.digests import json_digest
from latentcert.stored.folder import FROZEN, LEDGER, REFROZEN, Frozen, Ledger, frozen_release, is_finished, read_frozen
from latentcert.stored.studies import EARLIER_RELEASES, changed_setting, earlier_part_digest, same_inputs
from latentcert.study import dotted_keys
from latentcert.workers.scheduler import Scheduler

_DEFAULT_RUNS = Path("runs")


def default_folder(plan: Plan, follows: Path | None, record: bool, scheduler: Scheduler) -> Path:
    """The folder under `./runs` for a study that is given none: one that holds it already, or else a new one."""
    stem = re.sub(r"[^\w-]+", "-", plan.draft.name.removeprefix("preset ").removesuffix(".toml"))

    def named(digest: str, diagnostics: list[str]) -> Path:
        """The default run folder for a study with this digest and these diagnostics."""
        variant = json_digest([digest, plan.study.title, diagnostics, record, follows is not None])
        return _DEFAULT_RUNS / f"{stem}-{variant[:8]}"

    # An earlier release named its folder by its own digest of the study.
    for file in sorted(_DEFAULT_RUNS.glob(f"{stem}-*/{FROZEN}")):
        with suppress(InputError, IntegrityError):  # Another study's folder, damaged or not, must not stop this one.
            frozen = read_frozen(folder := file.parent)
            if frozen["digest"] == plan.digest and (folder / REFROZEN).is_file():
                return folder
            if folder == named(frozen["digest"], frozen["diagnostics"]) and earlier_freeze(plan, folder, scheduler):
                return folder
    return named(plan.digest, plan.diagnostics)


def place_run(plan: Plan, out: Path, follows: Path | None, scheduler: Scheduler) -> tuple[Path, Frozen | None]:
    """The folder to run the plan in, and the record of it that an earlier release froze in `out`, if one did.

    A folder whose test rows an earlier release opened never changes, so the run then goes in a new one beside it.
    """
    earlier = earlier_freeze(plan, out, scheduler)
    if earlier is None:
        return out, None
    require_following(earlier, out, follows)
    openings = Ledger(out / LEDGER).every("unsealed")
    if not all(entry["data"]["recorded"] for entry in openings):
        earlier = earlier | {"standing": "unrecorded"}
    if openings or is_finished(out):
        return out.resolve().with_name(f"{out.resolve().name}-{RELEASE}"), earlier
    return out, earlier


def earlier_freeze(plan: Plan, run: Path, scheduler: Scheduler) -> Frozen | None:
    """The record that an earlier release froze in this folder, provided that it is of the plan's study.

    None if the folder is new or of the installed release. Another study, or a later release's, is refused.
    """
    if not (run / FROZEN).is_file():
        return None
    frozen = read_frozen(run)
    release, identity = frozen_release(frozen), frozen["identity"]
    if release == RELEASE:
        return None
    if release not in EARLIER_RELEASES:
        raise InputError(f"{run} was frozen by latentcert {release}, and this is {RELEASE}. Upgrade latentcert.")
    if json_digest(identity) != frozen["digest"]:
        raise IntegrityError(f"{run / FROZEN} changed after the freeze. Restore it, or use a new --out folder.")
    for entry in Ledger(run / LEDGER).every("frozen"):
        require_frozen_files(run, entry)
    for key in ("certificate", "unseal", "replicates"):
        if identity[key] != plan.identity[key]:
            raise another_study(plan, run, key)
    if len(identity["cells"]) != len(plan.cells):
        raise another_study(plan, run, "cells")
    for old, cell in zip(identity["cells"], plan.cells, strict=True):
        stated = {".".join(key.split(".")[:2]) for key in dotted_keys(plan.draft.document) | cell.settings}
        if setting := changed_setting(plan.study.certificate, old, cell.identity, stated):
            raise another_study(plan, run, setting)
        if not _same_data(frozen, old, cell, scheduler):
            raise another_study(plan, run, INPUT_DATA)
    return frozen


def _same_data(frozen: Frozen, old: Frozen, cell: PlannedCell, scheduler: Scheduler) -> bool:
    """Whether today's cell has the inputs, the user's code and the splits of the cell `old` of a frozen record."""

    def was_hashed(name: str, part: Bundle | None) -> bool:
        """Whether the earlier release hashed this as its part of that name."""
        return part is not None and old["parts"][name] == earlier_part_digest(
            frozen["identity"], old["protocol"], name, part
        )

    return same_inputs(old["inputs"], cell.inventory.identity, cell.answers) and all(
        digest == cell.inventory.part_digests.get(name)
        or was_hashed(name, cell.source.load(name, scheduler))
        or was_hashed(name, cell.source.as_read_earlier(name, scheduler))
        for name, digest in old["parts"].items()
    )
