"""Freezing: fixing the study, its gates, its splits and its inputs before anything is fitted."""

import operator
import os
from pathlib import Path

from latentcert.runs.folder import (
    FROZEN,
    GIT_ATTRIBUTES,
    NO_CONVERSION,
    PREREGISTRATION,
    STUDY,
    RunFolder,
    require_unchanged,
)
from latentcert.runs.ledger import now
from latentcert.runs.looks import earlier_looks
from latentcert.runs.plan import Plan
from latentcert.runs.preregistration import preregistration
from latentcert.runs.study_text import study_text, written_out
from latentcert.schema.base import Json
from latentcert.schema.errors import InputError, IntegrityError
from latentcert.work.storage import json_text, read_json, write_file

Frozen = dict[str, Json]
_INPUT = "the input data"


def freeze(plan: Plan, folder: RunFolder, follows: Path | None, record: bool) -> Frozen:
    """Freeze the plan in the folder, or finish a freeze that is there. Returns `frozen.json`."""
    if not (folder.path / FROZEN).exists():
        write_file(folder.path / FROZEN, json_text(_frozen(plan, follows, record)))
    frozen = same_study(plan, folder.path, follows)
    if entry := folder.ledger.find("frozen"):
        for name, digest in entry["data"]["files"].items():
            require_unchanged(folder.path / name, digest, "changed after the freeze. Use a new --out folder.")
    else:
        files = {STUDY: study_text(frozen["study"]), PREREGISTRATION: preregistration(plan, frozen)}
        folder.add("frozen", files, also=[FROZEN], digest=plan.digest, standing=frozen["standing"])
    # It stays out of the ledger and the manifest, since uploads and copies often drop hidden files.
    if not os.path.lexists(folder.path / GIT_ATTRIBUTES):
        write_file(folder.path / GIT_ATTRIBUTES, f"{NO_CONVERSION}\n")
    for look in frozen["earlier_looks"]:
        folder.ledger.record("earlier_look", subject=look["digest"], **look)
    return frozen


def read_frozen(run: Path) -> Frozen:
    if not (run / FROZEN).is_file():
        raise InputError(f"{run} holds no run. Name a folder that `latentcert run` or `freeze` wrote.")
    try:
        frozen = read_json(run / FROZEN)
        _ = (
            frozen["digest"],
            frozen["identity"]["cells"],
            frozen["study"]["title"],
            operator.index(frozen_version(frozen)),
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise IntegrityError(f"{run / FROZEN} is damaged. Restore it, or use a new --out folder.") from None
    return frozen


def frozen_version(frozen: Frozen) -> int:
    return frozen["identity"].get("method_version", 1)


def same_study(plan: Plan, run: Path, follows: Path | None) -> Frozen:
    """The folder's frozen study, provided that it is the plan's."""
    frozen = read_frozen(run)
    if frozen["digest"] != plan.digest:
        same_rules = frozen_version(frozen) == plan.version
        what = _difference(frozen["identity"], plan.identity, "study") if same_rules else "method_version"
        if what == _INPUT and (own := plan.first_primary.source.own_code) and plan.first_primary.cell.live_model:
            what = f"the {own.name} or {_INPUT}"
        raise IntegrityError(
            f"{run} holds a different study: {what} differs. "
            f"Use a new --out folder, with --follows {run} if this study builds on it."
        )
    if follows and read_frozen(follows)["digest"] != frozen["follows"]:
        raise IntegrityError(f"{run} was frozen without following {follows}. Use a new --out folder.")
    return frozen


def _frozen(plan: Plan, follows: Path | None, record: bool) -> Frozen:
    looks = earlier_looks(plan.digest, [cell.inventory for cell in plan.cells]) if record else []
    followed = read_frozen(follows) if follows else None
    if followed and all(look["digest"] != followed["digest"] for look in looks):
        looks.append({"digest": followed["digest"], "title": followed["study"]["title"], "time": followed["time"]})
    return {
        "format": 1,
        "digest": plan.digest,
        "time": now(),
        "standing": "unrecorded" if not record else "outcome_aware" if looks else "first_look",
        "follows": followed["digest"] if followed else None,
        "earlier_looks": looks,
        "diagnostics": plan.diagnostics,
        "settings": [cell.settings for cell in plan.cells],
        "study": written_out(plan),
        "identity": plan.identity,
    }


def _difference(old: Json, new: Json, name: str) -> str:
    """The dotted name of the first thing that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and name == "cells":
        return next((_difference(a, b, "study") for a, b in zip(old, new, strict=True) if a != b), name)
    if isinstance(old, dict) and isinstance(new, dict) and name not in ("inputs", "parts"):
        for key in old | new:
            if old.get(key) != new.get(key):
                return _difference(old.get(key), new.get(key), key if name == "study" else f"{name}.{key}")
    return _INPUT if name in ("inputs", "parts") else name
