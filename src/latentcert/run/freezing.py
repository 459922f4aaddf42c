"""Freezing: fixing the study, its gates, its splits and its inputs before anything is fitted."""

import os
import textwrap
from pathlib import Path

import tomlkit

from latentcert.checks.arrays import Json
from latentcert.errors import IntegrityError
from latentcert.run.folder import RunFolder
from latentcert.run.looks import earlier_looks
from latentcert.run.plan import Plan
from latentcert.stored.files import json_text, write_file
from latentcert.stored.folder import (
    FROZEN,
    GIT_ATTRIBUTES,
    NO_CONVERSION,
    PREREGISTRATION,
    STUDY,
    Frozen,
    frozen_version,
    now,
    read_frozen,
    require_unchanged,
)


def written_out(plan: Plan) -> dict[str, Json]:
    """The study with every default. What differs among cells stays as the study left it."""
    document: dict[str, Json] = plan.study.model_dump(mode="json") | {"method_version": plan.version}
    tables = {
        "source": [cell.source.settings for cell in plan.cells],
        "protocol": [cell.cell.protocol for cell in plan.cells],
        "gates": [cell.cell.gates for cell in plan.cells],
    }
    for name, settings in tables.items():
        first, *others = [table.as_json(exclude_none=True) for table in settings]
        shared = {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
        document[name] = document[name] | shared
    return {key: value for key, value in document.items() if key not in ("sweep", "primary") or value}


def study_text(document: dict[str, Json]) -> str:
    return tomlkit.dumps(_without_nulls(document))


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value


_STANDINGS = {
    "first_look": "No different study in the author's local record had opened these test observations.",
    "outcome_aware": "This study follows another, or one in the author's record had opened its test observations.",
    "unrecorded": "The author's record of opened holdouts was not consulted.",
}


def preregistration(plan: Plan, frozen: dict[str, Json]) -> str:
    """It holds no path, so it can be posted as it is."""
    first = plan.first_primary
    study = frozen["study"]
    hidden = first.source.settings.paths
    public = study | {"source": {key: value for key, value in study["source"].items() if key not in hidden}}
    public["protocol"] = study["protocol"] | {k: v for k, v in first.array_digests.items() if k in study["protocol"]}
    counts = [
        f"- {part}: {', '.join(f'{count:,} {what}' for what, count in held.items())}"
        for part, held in first.inventory.counts.items()
    ]
    sections = {
        f"Preregistration of a {plan.study.certificate} study": [
            *([f"Title: {study['title']}"] if study["title"] else []),
            f"Digest: {frozen['digest']}",
            f"Method version: {plan.version}",
            f"Frozen: {frozen['time']}, by the author's clock",
            f"Standing: {frozen['standing']}. {_STANDINGS[frozen['standing']]}",
        ],
        "Claims (the last is the headline)": [f"- {rule.name}: {rule.question}" for rule in plan.method.rules],
        "Method": textwrap.wrap(plan.methods, 100),
        f"Data (the first primary cell of {len(plan.cells)})" if len(plan.cells) > 1 else "Data": counts,
        "Settings": [study_text(public).strip()],
        "Checking the result": [
            "The digest covers the settings, gates, splits and the content of every input.",
            f"latentcert audit RUN --digest {frozen['digest']}",
        ],
    }
    return "\n\n".join("\n".join([title, "=" * len(title), *lines]) for title, lines in sections.items()) + "\n"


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
