"""Reading a study from a file, a preset or a dictionary, and finding the rules, source and files that it names."""

import os
import pkgutil
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentcert.checks.arrays import Json
from latentcert.errors import InputError, suggestion
from latentcert.inputs.arrays import split_pick
from latentcert.inputs.files import read_text
from latentcert.inputs.source import IN_MEMORY, Source
from latentcert.method import Method
from latentcert.runs.history import remembered_inputs
from latentcert.stored.folder import FROZEN, STUDY
from latentcert.stored.studies import RETIRED, upgraded_study
from latentcert.study import dotted_keys, set_key
from latentcert.workers.machine import user_path

_STUDY_BYTES = 2**22
_DEEPEST = 16

CERTIFICATES = {
    "closure": "latentcert.trajectories.closure.method:METHOD",
    "rollout": "latentcert.trajectories.rollout.method:METHOD",
    "planning": "latentcert.trajectories.planning.method:METHOD",
    "substitution": "latentcert.substitution.method:METHOD",
    "execution": "latentcert.execution.method:METHOD",
}
USER_SOURCES = {
    "closure": {
        "files": "latentcert.trajectories.closure.source:ClosureFiles",
        "prompts": "latentcert.trajectories.closure.prompts:Prompts",
    },
    "rollout": {"files": "latentcert.trajectories.rollout.source:RolloutFiles"},
    "planning": {"files": "latentcert.trajectories.planning.source:PlanningFiles"},
    "substitution": {"files": "latentcert.substitution.source:SubstitutionFiles"},
    "execution": {"files": "latentcert.execution.source:ExecutionFiles"},
}


@dataclass(frozen=True)
class Catalogue:
    """The built-in sources and presets that a study may name, besides a user's own files."""

    sources: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By certificate and kind, each source as "module:Class", so that it is imported only when a study uses it."""
    presets: Mapping[str, str] = field(default_factory=dict)
    """The text of each preset, by name."""

    def kinds(self, certificate: str) -> dict[str, str]:
        """Every source of a certificate, by its `kind`."""
        return {**USER_SOURCES[certificate], **self.sources.get(certificate, {})}

    def source(self, certificate: str, kind: object) -> type[Source[Any, Any]]:
        """The class of the source that a study's `source.kind` names."""
        kinds = self.kinds(certificate)
        if kind is None:
            raise InputError(f'[source] has no kind. Add kind = "files", or one of: {", ".join(kinds)}.')
        if not isinstance(kind, str) or kind not in kinds:
            raise InputError(f'source.kind "{kind}" is no source of {certificate}. {suggestion(str(kind), kinds)}')
        return pkgutil.resolve_name(kinds[kind])


@dataclass(frozen=True)
class Draft:
    """A study as written, before it is validated."""

    document: dict[str, Json]
    name: str
    """What messages call the study."""
    catalogue: Catalogue
    folders: tuple[Path, ...]
    """Where its relative paths are looked for, in order."""
    places: Mapping[str, str] = field(default_factory=dict)
    """The whole path of each input that the document gives by a short name."""
    attachments: Mapping[str, Any] = field(default_factory=dict)
    """Objects in memory that stand in for files."""
    notes: tuple[str, ...] = ()
    """What was dropped from a file of an earlier release."""
    models: Mapping[str, Callable[[], "Draft"]] = field(default_factory=dict)
    """For several models that were given in Python: by name, a function that loads each one's own draft."""

    def locate(self, name: str) -> str | None:
        """The whole path of an input that the study names, or None if there is no such file."""
        if name.startswith(IN_MEMORY):
            return name
        paths = [folder / user_path(self.places.get(name, name)) for folder in self.folders]
        return next((str(path) for path in paths if split_pick(path)[0].exists()), None)


def find_method(certificate: str) -> Method[Any, Any]:
    """The rules of the certificate with this name."""
    if certificate not in CERTIFICATES:
        raise InputError(f'unknown certificate "{certificate}". {suggestion(certificate, CERTIFICATES)}')
    return pkgutil.resolve_name(CERTIFICATES[certificate])


def read_study(
    study: str | os.PathLike[str] | Mapping[str, Json], changes: Mapping[str, Json], catalogue: Catalogue | None = None
) -> Draft:
    """Read a study from a file, a folder that holds one, a preset's name or a dictionary, and set `changes` in it."""
    catalogue = catalogue or Catalogue()
    if isinstance(study, Mapping):
        draft = Draft(_as_toml_types(study), "the study", catalogue, (Path.cwd(),))
    elif not user_path(study).is_file() and str(study) in catalogue.presets:
        draft = Draft(tomllib.loads(catalogue.presets[str(study)]), f"preset {study}", catalogue, (Path.cwd(),))
    else:
        draft = _read_file(study, changes, catalogue)
    _refuse_deep(draft.document, draft.name)
    _refuse_deep(dict(changes), "--set")
    for key, value in changes.items():
        set_key(draft.document, key, _as_toml_types(value))
        _pin_axis(draft.document, key, _as_toml_types(value))
    refuse_retired(dotted_keys(draft.document))
    return draft


def refuse_retired(keys: Iterable[str]) -> None:
    """Refuse a setting that only an earlier release had, and say what took its place."""
    for key in keys:
        if key in RETIRED:
            raise InputError(f'"{key}" no longer exists. {RETIRED[key]}')


def parse_changes(assignments: Iterable[str]) -> dict[str, Json]:
    """The values that `--set dotted.key=VALUE` options give, by key. A value is TOML, or else plain text."""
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


def study_file(study: str | os.PathLike[str]) -> Path:
    """The study file that a path stands for: itself, or the `study.toml` in a folder."""
    path = user_path(study)
    return path / STUDY if path.is_dir() else path


def _read_file(study: str | os.PathLike[str], changes: Mapping[str, Json], catalogue: Catalogue) -> Draft:
    """Read a study file, upgrading one that an earlier release wrote."""
    path = study_file(study)
    if not path.is_file():
        raise InputError(f'"{study}" is no study file and no preset. {suggestion(str(study), catalogue.presets)}')
    document, notes = _parse(read_text(path, _STUDY_BYTES), path.name), list[str]()
    _refuse_deep(document, path.name)
    if (certificate := str(document.get("certificate"))) in CERTIFICATES:
        document, notes = upgraded_study(document, find_method(certificate).gates_type().model_dump())
    # A path typed on the command line may be relative to where it was typed.
    typed = any(key.startswith(("source", "protocol")) for key in changes)
    folders = (path.absolute().parent, *([Path.cwd()] if typed else []))
    remembered = remembered_inputs(path.parent) if (path.parent / FROZEN).is_file() else {}
    places = {name: place for name, place in remembered.items() if name not in map(str, changes.values())}
    return Draft(document, path.name, catalogue, folders, places, notes=tuple(notes))


def _pin_axis(document: dict[str, Json], key: str, value: Json) -> None:
    """Fix a swept key at the value that was set, which the sweep would otherwise silently undo."""
    sweep, primary = document.get("sweep"), document.get("primary")
    if isinstance(sweep, list) and all(isinstance(table, dict) for table in sweep):
        tables = [dotted_keys(table) for table in sweep]
        document["sweep"] = [table | ({key: [value]} if key in table else {}) for table in tables]
    if isinstance(primary, dict) and key in dotted_keys(primary):
        document["primary"] = dotted_keys(primary) | {key: value}


def _as_toml_types(value: Any, depth: int = 0) -> Json:
    """A copy in the types that TOML has, so that tuples, paths and NumPy's numbers mean what they seem to."""
    if depth > _DEEPEST:
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_toml_types(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_toml_types(inner, depth + 1) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _parse(text: str, name: str) -> dict[str, Json]:
    """Parse TOML, with an error that names the file and the commonest causes."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not valid TOML: {error}. Put text in straight quotes, and use / in paths."
        ) from None


def _refuse_deep(value: Json, name: str, depth: int = 0) -> None:
    """Refuse tables and lists that nest far deeper than any setting does."""
    if depth > _DEEPEST:
        raise InputError(f"{name} nests more than {_DEEPEST} levels deep. No setting needs that; flatten it.")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_deep(inner, name, depth + 1)
