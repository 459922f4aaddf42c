"""The study file: its tables, how they are validated, and the cells of its sweep."""

import itertools
import json
import math
from collections.abc import Mapping
from typing import ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from latentcert.checks.arrays import Json
from latentcert.checks.records import Seed, Settings
from latentcert.errors import InputError, suggestion

Unseal = Literal["if-ready", "always", "never"]
M = TypeVar("M", bound=BaseModel)

MOST_CELLS = 5_000
_SWEPT_TABLES = ("source.", "protocol.", "gates.")


class Study(Settings):
    """A study file. The source's kind and the certificate say what its three tables may hold."""

    format: Literal[1] = 1
    """The version of the study file's layout."""
    release: str | None = None
    """The release of latentcert that wrote this file, if one did. The installed release always judges the study."""
    certificate: str
    """`closure`, `rollout`, `planning`, `substitution` or `execution`."""
    title: str = ""
    """Shown at the top of the report."""
    seed: Seed = 0
    """Fixes splits, controls and generated data."""
    unseal: Unseal = "if-ready"
    """Open the test rows if the development claims hold (`if-ready`), `always`, or `never`."""
    source: dict[str, Json]
    """Where the data comes from."""
    protocol: dict[str, Json] = Field(default_factory=dict)
    """The method's settings."""
    gates: dict[str, Json] = Field(default_factory=dict)
    """Thresholds that differ from the defaults."""
    models: dict[str, dict[str, Json]] = Field(default_factory=dict)
    """To rank several models: by each one's name, the keys of `source` that are its own."""
    sweep: list[dict[str, Json]] = Field(default_factory=list)
    """Tables of `"dotted.key" = [values]`. Each gives one cell a combination; the cells are their union."""
    replicates: list[str] = Field(default_factory=lambda: ["seed"])
    """The sweep's axes that repeat one experiment. Figures are averaged over them."""
    primary: dict[str, Json] = Field(default_factory=dict)
    """Axis values that pick the cells on which the certificate's own claims rest. Default: every cell."""


class SourceSettings(Settings):
    """The base of every `[source]` table."""

    paths: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a path, or a table of paths. A study's digest covers their content and not the path."""
    hub_names: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a folder or else a name on a model hub."""
    incidental: ClassVar[tuple[str, ...]] = ()
    """The other fields that a study's digest leaves out, since the data that they lead to is hashed."""

    kind: str
    """Which source this is."""


class ProtocolSettings(Settings):
    """The base of every `[protocol]` table."""

    arrays: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The fields that hold a matrix or its path, each with the words that it may hold instead."""

    diagnostics: Literal["all", "cheap"] | list[str] = "cheap"
    """Which diagnostics to run: `cheap`, `all` or a list of names. They never change a claim."""


def validated(model: type[M], table: Mapping[str, Json], name: str = "") -> M:
    """The table as an instance of `model`, or an `InputError` that names each wrong key as the study file does."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        # A misspelt key is also a missing one; the spelling is the more useful to hear first.
        for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
            opening, detail = _describe(model, problem, name)
            problems.setdefault(opening, []).append(detail)
        lines = (f"{key} {', or '.join(dict.fromkeys(why))}" for key, why in problems.items())
        raise InputError("\n".join(lines)) from None


def _describe(model: type[BaseModel], problem: ErrorDetails, name: str) -> tuple[str, str]:
    """One of pydantic's errors as two phrases: which key is wrong, and what it should be."""
    path = [name] if name else []
    about = ""
    for step in map(str, problem["loc"]):
        if problem["type"] == "extra_forbidden" and step == problem["loc"][-1]:
            return f'unknown key "{".".join([*path, step])}".', suggestion(step, model.model_fields)
        if field := model.model_fields.get(step):
            path.append(step)
            about = field.description or ""
            options = (field.annotation, *get_args(field.annotation))
            model = next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), model)
    key = ".".join(path)
    if problem["type"] == "missing":
        return f'"{key}" is missing.', f"Add it: {about}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return f"[{key}]:", message
    return f'"{key}" is {problem["input"]!r:.60}, but', message


def set_key(document: dict[str, Json], dotted: str, value: Json) -> None:
    """Set a dotted key, such as `protocol.site`, in a study's nested tables."""
    *tables, last = dotted.split(".")
    for name in tables:
        document = document.setdefault(name, {})
        if not isinstance(document, dict):
            raise InputError(f'Cannot set "{dotted}": "{name}" is a value, not a table. Set it whole.')
    document[last] = value


def dotted_keys(table: Mapping[str, Json], prefix: str = "") -> dict[str, Json]:
    """Flatten nested tables to dotted keys, so that `protocol.site` means the same with and without quotes."""
    flat: dict[str, Json] = {}
    for key, value in table.items():
        flat |= dotted_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def sweep_cells(study: Study) -> list[dict[str, Json]]:
    """For each cell of the study's sweep, its value on every axis. Without a sweep there is one cell, with no axes."""
    tables = [dotted_keys(table) for table in study.sweep] or [{}]
    for key, values in (axis for table in tables for axis in table.items()):
        if (key != "seed" and not key.startswith(_SWEPT_TABLES)) or key in ("source.kind", "protocol.diagnostics"):
            raise InputError(f'[[sweep]] cannot vary "{key}". Sweep seed, or a key of source, protocol or gates.')
        if not isinstance(values, list) or not values:
            raise InputError(f'[[sweep]] "{key}" is {values!r}. Give a list of one or more values.')
    total = sum(math.prod(map(len, table.values())) for table in tables)
    if total > MOST_CELLS:
        raise InputError(f"[[sweep]] makes {total:,} cells; the limit is {MOST_CELLS:,}. Split the study.")
    cells = [dict(zip(t, values, strict=True)) for t in tables for values in itertools.product(*t.values())]
    return list({json.dumps(cell, sort_keys=True, default=str): cell for cell in cells}.values())


def label(settings: dict[str, Json]) -> str:
    """A cell's values on the sweep's axes as text, such as `seed=1, protocol.site=h2`."""
    return ", ".join(f"{key}={value}" for key, value in settings.items())
