"""Checks a run's frozen record: its digest, and that what it says outside the digest agrees with what is inside."""

import itertools
import tomllib
from typing import Any

import numpy as np

from latentcert.audit.findings import Findings, brief
from latentcert.audit.folder import Folder, directions_digest, json_digest
from latentcert.checks.arrays import Json

FROZEN, REFROZEN = "frozen.json", "refrozen.json"
STUDY_FILES = {FROZEN: "study.toml", REFROZEN: "refrozen-study.toml"}
"""For each frozen record, the study file that is written beside it."""


def check_digest(frozen: Json, posted: str | None, here: Findings) -> str:
    """Recomputes and returns the study's digest, and compares it with the stored and the posted one."""
    digest, earlier = json_digest(frozen["identity"]), frozen.get("earlier")
    with here.verifying("The study's digest is that of its frozen identity."):
        here.equal("the digest", frozen["digest"], digest)
    given = None if posted is None else posted.strip().lower().removeprefix("sha256:")
    if given is None:
        here.on_trust("That the study was fixed before its test rows were seen: that takes a posted digest.")
    elif earlier and given == json_digest(earlier["identity"]):
        here.verified("The posted digest is the one that an earlier release gave this study.")
        if changed := _changed_settings(earlier["identity"], frozen["identity"]):
            here.on_trust(f"That the release alone changed these since the digest was posted: {', '.join(changed)}.")
    elif here.require(given == digest, f"the study's digest is {digest}, not the posted {posted}"):
        here.verified("It is the posted digest.")
    return digest


def _changed_settings(old: Json, new: Json) -> list[str]:
    """The names of the settings that two identities both have, with different values in some cell."""
    changed = {"replicates"} if old["replicates"] != new["replicates"] else set()
    for before, after in zip(old["cells"], new["cells"], strict=False):
        changed |= {"primary"} if before["primary"] != after["primary"] else set()
        for section in ("source", "protocol", "gates", "parts"):
            first, second = before[section] or {}, after[section] or {}
            changed |= {f"{section}.{key}" for key in first.keys() & second.keys() if first[key] != second[key]}
    return sorted(changed)


def check_earlier(folder: Folder, name: str, frozen: Json, findings: Findings) -> None:
    """Checks that the study which an earlier release froze, if one did, is the one that this record continues."""
    here, earlier, identity = findings.about(name).about("earlier"), frozen.get("earlier"), frozen["identity"]
    if not earlier:
        here.require(name == FROZEN, f"is null, though the study was frozen before in {FROZEN}")
        return
    old = earlier["identity"]
    with here.verifying("The study that an earlier release froze has the same seeds and inputs."):
        here.equal("the digest", earlier["digest"], json_digest(old))
        for key in ("certificate", "unseal"):
            here.equal(key, old[key], identity[key])
        here.equal("each cell's seed", *([cell["seed"] for cell in each["cells"]] for each in (old, identity)))
        for before, cell in zip(old["cells"], identity["cells"], strict=False):
            if cell["answers"] is None:
                here.equal("each cell's inputs", before["inputs"], cell["inputs"])
        if name == REFROZEN:
            original = folder.json(FROZEN)
            for key in ("digest", "identity", "standing"):
                here.require(earlier[key] == original[key], f"its {key} is not that of {FROZEN}")
            looks = [{look["digest"] for look in each["earlier_looks"]} for each in (original, frozen)]
            here.require(looks[0] <= looks[1], f"an earlier look of {FROZEN} was dropped")


def check_study(folder: Folder, name: str, frozen: Json, findings: Findings) -> None:
    """Checks that the study, as the frozen record `name` and its study file write it out, agrees with the identity."""
    here, study, identity = findings.about(name), frozen["study"], frozen["identity"]
    with findings.verifying("The study as written, and its sweep, agree with the identity."):
        here.require(frozen["format"] in (1, 2), f"the format {brief(frozen['format'])} is not one that can be read")
        here.equal("the format", frozen["format"], identity["format"])
        here.equal("the study's release", study.get("release"), identity.get("release"))
        for key in ("certificate", "unseal", "replicates"):
            here.equal(f"the study's {key}", study[key], identity[key])
        _check_sweep(frozen, here)
        _check_models(frozen, here)
        for number, (settings, cell) in enumerate(zip(frozen["settings"], identity["cells"], strict=True)):
            _check_cell(study, settings, cell, here.about(f"cell {number}"))
        with findings.guard(STUDY_FILES[name]):
            written = tomllib.loads(folder.text(STUDY_FILES[name]))
            differing = sorted(key for key in written.keys() | study.keys() if written.get(key) != study.get(key))
            findings.about(STUDY_FILES[name]).require(not differing, f"differs from {name} in {brief(differing)}")
        with findings.guard("preregistration.txt"):
            quoted = (frozen if name == FROZEN else folder.json(FROZEN))["digest"] in folder.text("preregistration.txt")
            findings.about("preregistration.txt").require(quoted, "does not give the study's digest")


def cell_study(study: Json, settings: dict[str, Json]) -> dict[str, Json]:
    """The study's settings, with one cell's values on the sweep's axes filled in."""
    for key, value in settings.items():
        study = _with(study, key.split("."), value)
    return study


def _with(table: Json, keys: list[str], value: Json) -> Any:
    """A copy of nested tables, with a value set where the keys lead."""
    return {**table, keys[0]: _with(table.get(keys[0]) or {}, keys[1:], value)} if keys else value


def _check_sweep(frozen: Json, here: Findings) -> None:
    """Checks that the frozen cells are just the combinations of the study's sweep."""
    cells = frozen["settings"]
    covered: set[int] = set()
    for table in frozen["study"].get("sweep") or [{}]:
        found: dict[str, list[int]] = {}
        for number, settings in enumerate(cells):
            found.setdefault(json_digest([settings.get(axis) for axis in table]), []).append(number)
        for values in itertools.product(*table.values()):
            if json_digest(values) not in found:
                here.fault(f"no cell has the sweep's combination {brief(dict(zip(table, values, strict=True)))}")
                return
            covered.update(found[json_digest(values)])
    here.require(cells and len(covered) == len(cells), "the cells are not those of the study's sweep")


def _check_models(frozen: Json, here: Findings) -> None:
    """Checks that the gate `models` allows for every model, and that each has a cell like the first, or failed."""
    names, cells = frozen["identity"].get("models", []), frozen["identity"]["cells"]
    enough = all(cell["gates"].get("models", 1) >= max(len(names), 1) for cell in cells)
    here.require(enough, "the gate models is under the number of models")
    here.equal("the study's models", sorted(frozen["study"].get("models", [])), sorted(set(names)))
    own, failures = [cell["model"] for cell in cells if "model" in cell], frozen.get("failures", {})
    here.equal("the list of the cells' models", own, [name for name in names if name not in failures])
    here.equal("the list of failures", sorted(failures), sorted(set(names) - set(own)))
    if names:
        here.equal("the list of settings", frozen["settings"], [{"model": name} for name in own])
        here.require(len(own) == len(set(own)), "names a model twice")
        for number, cell in enumerate(cells):
            about = here.about(f"cell {number}")
            for key in ("seed", "counts"):
                about.require(cell[key] == cells[0][key], f"differs from the first model in its {key}")
            about.require(not cell["protocol"].get("early_stop"), "may stop early, though it is one of several models")


def _check_cell(study: Json, settings: dict[str, Json], cell: Json, here: Findings) -> None:
    """Checks one cell's identity against the study as written: its seed, settings, and whether it is primary."""
    written = cell_study(study, settings)
    here.equal("the study's seed", written["seed"], cell["seed"])
    directions = written["protocol"].get("subspace")
    if _stands_for(cell["protocol"].get("subspace"), directions):
        cell = _with(cell, ["protocol", "subspace"], directions)
    # The identity leaves out paths, and the study leaves out what is null or differs between cells.
    for section in ("source", "protocol", "gates"):
        for key, value in written[section].items():
            if key in cell[section] or (section != "source" and key != "diagnostics"):
                here.equal(f"the study's {section}.{key}", value, cell[section].get(key))
    chosen = all(_value(written | cell, settings, axis) == value for axis, value in study.get("primary", {}).items())
    here.equal("whether it is primary", cell["primary"], chosen)


def _stands_for(frozen: Json, written: Json) -> bool:
    """Whether the identity holds the digest of a subspace's directions, which the study writes out or points to."""
    if isinstance(written, list):
        return frozen == directions_digest(np.array(written))
    return written not in (None, "whole", "closed") and str(frozen).startswith("sha256:")


def _value(cell: Json, settings: dict[str, Json], axis: str) -> Json:
    """A cell's value on an axis of the sweep, which is the study's own where the axis does not pass through it."""
    if axis in settings:
        return settings[axis]
    for key in axis.split("."):
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell


def expected_standing(frozen: Json, recorded: bool, late_look: bool, here: Findings) -> str:
    """The certificate's standing, given whether every opening was recorded and whether a look came to light later."""
    inherited = (frozen.get("earlier") or {}).get("standing", "first_look")
    if frozen["standing"] == "unrecorded":
        return "unrecorded"
    aware = inherited == "first_look" and (frozen["follows"] or frozen["earlier_looks"])
    standing = "outcome_aware" if aware else inherited
    here.equal("the standing", frozen["standing"], standing)
    if not recorded:
        return "unrecorded"
    return "outcome_aware" if late_look else standing
