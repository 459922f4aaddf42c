"""Reading a study from a file, a preset or a dictionary, with the changes asked for."""

import os
import pkgutil
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentcert import papers as builtin
from latentcert.checks.arrays import Json
from latentcert.errors import InputError, suggestion
from latentcert.inputs.files import read_text
from latentcert.inputs.source import Source
from latentcert.method import Method
from latentcert.stored.folder import STUDY
from latentcert.study import dotted_keys, set_key
from latentcert.workers.machine import user_path

_STUDY_BYTES = 2**22
_DEEPEST = 16


@dataclass(frozen=True)
class Draft:
    """A study as written, before it is checked."""

    document: dict[str, Json]
    name: str
    """What messages call it."""
    folders: tuple[Path, ...]
    """Where its relative paths are looked for, in order."""
    attachments: Mapping[str, Any] = field(default_factory=dict)
    """Objects in memory that stand in for files."""
    run_folder: Path | None = None
    """Where a `study.toml` lies, since it may be a frozen run's own."""


def presets() -> dict[str, str]:
    """The text of each preset, by name."""
    files = Path(builtin.__file__).parent.glob("presets/*.toml")
    found = {file.stem: file.read_text("utf-8") for file in files}
    return dict(sorted(found.items()))


def read_study(study: str | os.PathLike[str] | Mapping[str, Json], changes: Mapping[str, Json]) -> Draft:
    folders: tuple[Path, ...] = (Path.cwd(),)
    run_folder = None
    if isinstance(study, Mapping):
        name, document = "the study", _plain(study)
    elif not user_path(study).is_file() and str(study) in presets():
        name, document = f"preset {study}", tomllib.loads(presets()[str(study)])
    else:
        path = user_path(study)
        path = path / STUDY if path.is_dir() else path
        if not path.is_file():
            raise InputError(f'"{study}" is no study file and no preset. {suggestion(str(study), presets())}')
        name, document = path.name, _parse(read_text(path, _STUDY_BYTES), path.name)
        # A path typed on the command line may be relative to where it was typed.
        typed = any(key.startswith(("source", "protocol")) for key in changes)
        folders = (path.absolute().parent, *(folders if typed else ()))
        run_folder = path.parent if path.name == STUDY else None
    _refuse_deep(document, name)
    _refuse_deep(dict(changes), "--set")
    for key, value in changes.items():
        set_key(document, key, _plain(value))
        _pin_axis(document, key, _plain(value))
    return Draft(document, name, folders, run_folder=run_folder)


def parse_changes(assignments: Iterable[str]) -> dict[str, Json]:
    """`dotted.key=VALUE` pairs. A value is TOML, or else plain text."""
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f'--set "{assignment}" has no key and value. Write --set dotted.key=VALUE.')
        try:
            changes[key.strip()] = _parse(f"value = {text}", "--set")["value"]
        except InputError:
            changes[key.strip()] = text
    return changes


def _pin_axis(document: dict[str, Json], key: str, value: Json) -> None:
    """A key that is set stops being swept; otherwise the sweep would silently undo the change."""
    sweep, primary = document.get("sweep"), document.get("primary")
    if isinstance(sweep, list) and all(isinstance(table, dict) for table in sweep):
        tables = [dotted_keys(table) for table in sweep]
        document["sweep"] = [table | ({key: [value]} if key in table else {}) for table in tables]
    if isinstance(primary, dict) and key in dotted_keys(primary):
        document["primary"] = dotted_keys(primary) | {key: value}


def _plain(value: Any, depth: int = 0) -> Json:
    """A copy in the types that TOML has, so that tuples, paths and NumPy's numbers mean what they seem to."""
    if depth > _DEEPEST:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner, depth + 1) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _parse(text: str, name: str) -> dict[str, Json]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not valid TOML: {error}. Put text in straight quotes, and use / in paths."
        ) from None


def _refuse_deep(value: Json, name: str, depth: int = 0) -> None:
    if depth > _DEEPEST:
        raise InputError(f"{name} nests more than {_DEEPEST} levels deep. No setting needs that; flatten it.")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_deep(inner, name, depth + 1)


SOURCES = {
    "closure": {
        "files": "trajectories.closure.source:ClosureFiles",
        "prompts": "trajectories.closure.prompts:Prompts",
        "alchemy": "papers.alchemy:Alchemy",
        "carrier": "papers.carrier:Carrier",
        "learned": "papers.learned.source:Learned",
    },
    "rollout": {"files": "trajectories.rollout.source:RolloutFiles", "pendulum": "papers.pendulum:Pendulum"},
    "substitution": {
        "files": "substitution.source:SubstitutionFiles",
        "haptic": "papers.haptic.source:Haptic",
        "haptic-synthetic": "papers.haptic.synthetic:SyntheticHaptic",
    },
    "execution": {
        "files": "execution.source:ExecutionFiles",
        "oscillator": "papers.oscillator:Oscillator",
        "proposition": "papers.oscillator:Proposition",
    },
}


def method_versions(certificate: str) -> Mapping[int, Method[Any, Any]]:
    if certificate not in SOURCES:
        raise InputError(f'unknown certificate "{certificate}". {suggestion(certificate, SOURCES)}')
    package = f"trajectories.{certificate}" if certificate in ("closure", "rollout") else certificate
    return dict.fromkeys((1, 2), pkgutil.resolve_name(f"latentcert.{package}.method:METHOD"))


def newest_version(certificate: str) -> int:
    return max(method_versions(certificate))


def find_method(certificate: str, version: int) -> Method[Any, Any]:
    if version not in (versions := method_versions(certificate)):
        raise InputError(
            f"method_version is {version}, and this latentcert has {' and '.join(map(str, versions))} for "
            f"{certificate}. Choose one of those, or upgrade latentcert."
        )
    return versions[version]


def find_source(certificate: str, kind: object) -> type[Source[Any, Any]]:
    kinds = SOURCES[certificate]
    if kind is None:
        raise InputError(f'[source] has no kind. Add kind = "files", or one of: {", ".join(kinds)}.')
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f'source.kind "{kind}" is no source of {certificate}. {suggestion(str(kind), kinds)}')
    return pkgutil.resolve_name(f"latentcert.{kinds[kind]}")
