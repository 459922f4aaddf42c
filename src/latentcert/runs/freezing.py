"""Freezing: fixing the study, its gates, its splits and its inputs before anything is fitted."""

import os
import textwrap
from pathlib import Path
from typing import Any

import tomlkit

from latentcert.checks.arrays import Json
from latentcert.errors import IntegrityError, listed, plain_lines
from latentcert.inputs.source import Inventory
from latentcert.runs.folder import RunFolder
from latentcert.runs.history import earlier_looks, remember_inputs
from latentcert.runs.plan import RELEASE, Plan
from latentcert.stored.files import json_text, write_file
from latentcert.stored.folder import (
    FROZEN,
    GIT_ATTRIBUTES,
    NO_CONVERSION,
    PREREGISTRATION,
    REFROZEN,
    STUDY,
    Frozen,
    frozen_release,
    now,
    read_frozen,
    require_unchanged,
)
from latentcert.study import label

INPUT_DATA = "the input data"

_STANDINGS = {
    "first_look": "No different study in the author's local record had opened these test observations.",
    "outcome_aware": "This study follows another, or one in the author's record had opened its test observations.",
    "unrecorded": "The author's record of opened holdouts was not consulted.",
}


def freeze(plan: Plan, folder: RunFolder, follows: Path | None, record: bool, earlier: Frozen | None = None) -> Frozen:
    """Freeze the plan in the folder, or complete a freeze of it that is there, and return the frozen record.

    `earlier` is the record of the same study that an earlier release froze, here or in another folder.
    """
    path = folder.path
    if not (path / FROZEN).exists():
        write_file(path / FROZEN, json_text(_frozen_record(plan, follows, record, earlier)))
    elif earlier and frozen_release(read_frozen(path)) != RELEASE:
        write_file(path / REFROZEN, json_text(_frozen_record(plan, follows, record, earlier)))
    frozen = same_study(plan, path, follows)
    if frozen["earlier"] and (path / REFROZEN).is_file():
        event, name, files = "refrozen", REFROZEN, {f"refrozen-{STUDY}": study_text(frozen["study"])}
    else:
        event, name = "frozen", FROZEN
        files = {STUDY: study_text(frozen["study"]), PREREGISTRATION: _preregistration(plan, frozen)}
    if entry := folder.ledger.find(event):
        require_frozen_files(path, entry)
    else:
        folder.add_files(event, files, also=[name], digest=plan.digest, standing=frozen["standing"])
    # It stays out of the ledger and the manifest, since uploads and copies often drop hidden files.
    if not os.path.lexists(path / GIT_ATTRIBUTES):
        write_file(path / GIT_ATTRIBUTES, f"{NO_CONVERSION}\n")
    for look in frozen["earlier_looks"]:
        folder.ledger.record("earlier_look", subject=look["digest"], **look)
    for index, cell in enumerate(plan.cells):
        if cell.answers is not None:
            folder.add_bundle(cell.answers, "sampled", index)
    remember_inputs(plan.digest, plan.draft.places)
    return frozen


def same_study(plan: Plan, run: Path, follows: Path | None) -> Frozen:
    """The frozen record of a run folder, provided that it is this plan's. Otherwise an `IntegrityError`."""
    frozen = read_frozen(run)
    if frozen["digest"] != plan.digest:
        changed = sorted(frozen.get("failures", {}).keys() ^ plan.failures.keys())
        if changed and frozen["identity"].get("models") == plan.identity.get("models"):
            raise other_failures(run, changed)
        raise another_study(plan, run, _first_difference(frozen["identity"], plan.identity))
    require_following(frozen, run, follows)
    return frozen


def another_study(plan: Plan, run: Path, difference: str) -> IntegrityError:
    """The error for a folder that holds a study which differs from the plan in this setting, or in `INPUT_DATA`."""
    first = plan.first_primary
    if difference == INPUT_DATA and first.answers is not None and first.source.own_code:
        difference = f"the {first.source.own_code.name} or {INPUT_DATA}"
    return IntegrityError(
        f"{run} holds a different study: {difference} differs. "
        f"Use a new --out folder, with --follows {run} if this study builds on it."
    )


def other_failures(run: Path, models: list[str]) -> IntegrityError:
    """The error for a folder in which these models failed and now do not, or the other way round."""
    return IntegrityError(
        f"{run} holds a different study: {listed(models)} failed there or fails now, but not both. "
        f"Use a new --out folder, with --follows {run} if this study builds on it."
    )


def require_following(frozen: Frozen, run: Path, follows: Path | None) -> None:
    """Refuse to resume a run as one that follows another, if it was not frozen so."""
    if follows is None:
        return
    followed = read_frozen(follows)
    if frozen["follows"] not in (followed["digest"], (followed.get("earlier") or followed)["digest"]):
        raise IntegrityError(f"{run} was frozen without following {follows}. Use a new --out folder.")


def require_frozen_files(run: Path, entry: Json) -> None:
    """Refuse a folder in which a file of the freeze no longer has the hash that the ledger's `entry` gives it."""
    for name, digest in entry["data"]["files"].items():
        require_unchanged(run / name, digest, "changed after the freeze. Use a new --out folder.")


def study_text(document: dict[str, Json]) -> str:
    """A study as the text of a TOML file, which has no way to write a null."""

    def without_nulls(value: Json) -> Json:
        """A JSON value with every key whose value is null dropped from its nested tables."""
        if isinstance(value, dict):
            return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
        return value

    return tomlkit.dumps(without_nulls(document))


def methods_paragraph(plan: Plan) -> str:
    """The plan in words, as a paper's methods section would give it."""
    first = plan.first_primary
    sentences = [
        f"We tested {plan.method.tests} with latentcert {RELEASE}.",
        _data_sentence(first.inventory),
        plan.method.describe(first.cell),
        first.inventory.methods,
    ]
    if plan.study.models:
        sentences.append(
            f"{len(plan.study.models)} models were judged so on the same episodes, with intervals that were widened "
            f"for their number, and ranked by the figure {plan.method.ranked_by}. A model counted as tied with the "
            "best unless another led it in a paired comparison over independent units, with Bonferroni's correction."
        )
    elif len(plan.cells) > 1:
        axes = dict.fromkeys(axis for cell in plan.cells for axis in cell.settings)
        sentences.append(
            f"The study was a sweep of {len(plan.cells)} cells, over {', '.join(axes)}; this describes the cell "
            f"{label(first.settings)}. Each claim has the weakest verdict among "
            f"{sum(cell.primary for cell in plan.cells)} of them, and the metrics are means over "
            f"{len(plan.replicates)}."
        )
    return " ".join(filter(None, sentences))


def _data_sentence(inventory: Inventory[Any]) -> str:
    """The methods paragraph's sentences on the model and the sizes of the splits."""
    name = inventory.provenance.get("model")
    model = f"The model was {name}. " if name else ""
    parts = list(inventory.counts.values())
    kind = next((kind for kind in ("entities", "units") if parts and all(kind in held for held in parts)), None)
    if kind is None:
        return model.strip()
    train, dev, test, *_ = (held[kind] for held in parts)
    if inventory.all_seen and kind == "entities":  # Cross-fitting keeps every entity in `train`.
        return f"{model}There were {train:,} {kind}."
    return f"{model}The training, development and test splits held {train:,}, {dev:,} and {test:,} {kind}."


def _frozen_record(plan: Plan, follows: Path | None, record: bool, earlier: Frozen | None) -> Frozen:
    """The content of `frozen.json`. A study that an earlier release froze keeps the standing that it had."""
    if earlier:
        followed, standing = earlier["follows"], earlier["standing"]
        looks = [look["digest"] for look in earlier["earlier_looks"]]
        origin = {"release": frozen_release(earlier)} | {k: earlier[k] for k in ("digest", "standing", "identity")}
    else:
        followed, origin = read_frozen(follows)["digest"] if follows else None, None
        looks = earlier_looks(plan.digest, [cell.inventory for cell in plan.cells]) if record else []
        looks += [followed] if followed and followed not in looks else []
        standing = "unrecorded" if not record else "outcome_aware" if looks else "first_look"
    return {
        "format": 2,
        "digest": plan.digest,
        "time": now(),
        "standing": standing,
        "follows": followed,
        "earlier_looks": [{"digest": digest} for digest in looks],
        "earlier": origin,
        "diagnostics": plan.diagnostics,
        "settings": [cell.settings for cell in plan.cells],
        "study": _with_every_default(plan),
        "identity": plan.identity,
    } | ({"failures": dict(plan.failures)} if plan.study.models else {})


def _with_every_default(plan: Plan) -> dict[str, Json]:
    """The study with its defaults written out. Its inputs, and what differs among cells, stay as it gave them."""
    document: dict[str, Json] = plan.study.model_dump(mode="json") | {"release": RELEASE}
    source = plan.first_primary.source.settings
    tables = {
        "source": [c.source.settings.as_json(*source.paths, *source.hub_names, exclude_none=True) for c in plan.cells],
        "protocol": [c.cell.protocol.as_json(exclude_none=True) for c in plan.cells],
        "gates": [c.cell.gates.as_json(exclude_none=True) for c in plan.cells],
    }
    for name, (first, *others) in tables.items():
        shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
        document[name] = document[name] | shared
    return {key: value for key, value in document.items() if key not in ("sweep", "primary", "models") or value}


def _preregistration(plan: Plan, frozen: Frozen) -> str:
    """The text that an author posts on a registry before opening the test rows."""
    first, study = plan.first_primary, frozen["study"]
    source = {key: value for key, value in study["source"].items() if key not in first.source.settings.paths}
    protocol = study["protocol"] | {key: d for key, d in first.array_digests.items() if key in study["protocol"]}
    counts = [
        f"- {part}: {', '.join(f'{count:,} {what}' for what, count in held.items())}"
        for part, held in first.inventory.counts.items()
    ]
    sections = {
        f"Preregistration of a {plan.study.certificate} study": [
            *([f"Title: {' '.join(study['title'].splitlines())}"] if study["title"] else []),
            f"Digest: {frozen['digest']}",
            f"Rules: those of latentcert {RELEASE}",
            f"Frozen: {frozen['time']}, by the author's clock",
            f"Standing: {frozen['standing']}. {_STANDINGS[frozen['standing']]}",
        ],
        "Claims (the last is the headline)": [f"- {rule.name}: {rule.question}" for rule in plan.method.rules],
        "Method": textwrap.wrap(methods_paragraph(plan), 100),
        f"Data (the first primary cell of {len(plan.cells)})" if len(plan.cells) > 1 else "Data": counts,
        "Settings": [study_text(study | {"source": source, "protocol": protocol}).strip()],
        "Checking the result": [
            "The digest covers the settings, gates, splits and the content of every input.",
            f"latentcert audit RUN --digest {frozen['digest']}",
        ],
    }
    text = "\n\n".join("\n".join([title, "=" * len(title), *lines]) for title, lines in sections.items())
    return f"{plain_lines(text)}\n"


def _first_difference(old: Json, new: Json, name: str = "study") -> str:
    """The dotted name of the first setting in which two identities differ, or `INPUT_DATA`."""
    if name in ("inputs", "parts", "answers"):
        return INPUT_DATA
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and name == "cells":
        return next((_first_difference(a, b) for a, b in zip(old, new, strict=True) if a != b), name)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if old.get(key) != new.get(key):
                return _first_difference(old.get(key), new.get(key), key if name == "study" else f"{name}.{key}")
    return name
