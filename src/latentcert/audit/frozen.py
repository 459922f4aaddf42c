"""Checks `frozen.json`: its digest, and that what it says outside the digest agrees with what is inside."""

import itertools
import tomllib
from typing import Any

import numpy as np

from latentcert.audit.digests import directions_digest, json_digest
from latentcert.audit.findings import Findings, brief
from latentcert.audit.folder import Folder
from latentcert.checks.arrays import Json

FROZEN = "frozen.json"


def check_digest(frozen: Json, posted: str | None, findings: Findings) -> str:
    here = findings.about(FROZEN)
    digest = json_digest(frozen["identity"])
    with findings.verifying("The study's digest is that of its frozen identity."):
        here.equal("the digest", frozen["digest"], digest)
    if posted is None:
        findings.on_trust("That the study was fixed before its test rows were seen: that takes a posted digest.")
    elif here.require(
        posted.strip().lower().removeprefix("sha256:") == digest,
        f"the study's digest is {digest}, not the posted {posted}",
    ):
        findings.verified("It is the posted digest.")
    return digest


def method_version(frozen: Json) -> int:
    return frozen["identity"].get("method_version", 1)


def check_study(folder: Folder, frozen: Json, findings: Findings) -> None:
    here, study, identity = findings.about(FROZEN), frozen["study"], frozen["identity"]
    with findings.verifying("The study as written, and its sweep, agree with the identity."):
        here.equal("the format", frozen["format"], 1)
        here.equal("the study's method_version", study.get("method_version", 1), method_version(frozen))
        for key in ("certificate", "unseal", "replicates"):
            here.equal(f"the study's {key}", study[key], identity[key])
        _check_sweep(frozen, here)
        for number, (settings, cell) in enumerate(zip(frozen["settings"], identity["cells"], strict=True)):
            _check_cell(study, settings, cell, here.about(f"cell {number}"))
        with findings.guard("study.toml"):
            written = tomllib.loads(folder.text("study.toml"))
            differing = sorted(key for key in written.keys() | study.keys() if written.get(key) != study.get(key))
            findings.about("study.toml").require(not differing, f"differs from {FROZEN} in {brief(differing)}")
        with findings.guard("preregistration.txt"):
            quoted = frozen["digest"] in folder.text("preregistration.txt")
            findings.about("preregistration.txt").require(quoted, "does not give the study's digest")


def cell_study(study: Json, settings: dict[str, Json]) -> dict[str, Json]:
    """The study with one cell's values on the sweep's axes."""
    for key, value in settings.items():
        study = _with(study, key.split("."), value)
    return study


def _with(table: Json, keys: list[str], value: Json) -> Any:
    return {**table, keys[0]: _with(table.get(keys[0]) or {}, keys[1:], value)} if keys else value


def _check_sweep(frozen: Json, here: Findings) -> None:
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


def _check_cell(study: Json, settings: dict[str, Json], cell: Json, here: Findings) -> None:
    written = cell_study(study, settings)
    here.equal("the study's seed", written["seed"], cell["seed"])
    if _stands_for(cell["protocol"].get("subspace"), directions := written["protocol"].get("subspace")):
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
    """A cell that an axis does not pass through has the study's own value on it."""
    if axis in settings:
        return settings[axis]
    for key in axis.split("."):
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell


def expected_standing(frozen: Json, recorded: bool, findings: Findings) -> str:
    """The certificate's standing, given whether every opening was recorded."""
    standing = "outcome_aware" if frozen["follows"] or frozen["earlier_looks"] else "first_look"
    if frozen["standing"] == "unrecorded":
        return "unrecorded"
    findings.about(FROZEN).equal("the standing", frozen["standing"], standing)
    return standing if recorded else "unrecorded"
