"""A study made definite: every cell's settings with all their defaults, the hashes of its inputs, and its cost."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.errors import InputError, listed, suggestion
from latentcert.inputs.arrays import first_non_finite, read_arrays
from latentcert.inputs.source import Inventory, Source
from latentcert.method import Cell, Method
from latentcert.runs.paths import with_short_names
from latentcert.runs.studies import Draft, find_method
from latentcert.stored.digests import array_digest, bundle_digest, json_digest
from latentcert.stored.files import load_bundle
from latentcert.study import (
    ProtocolSettings,
    SourceSettings,
    Study,
    dotted_keys,
    label,
    set_key,
    sweep_cells,
    validated,
)
from latentcert.workers.machine import MEMORY_SETTING, memory_bound, size_text, user_path
from latentcert.workers.progress import duration
from latentcert.workers.scheduler import Scheduler

RELEASE = metadata.version("latentcert")
MODEL_AXIS = "model"
"""The axis on which the cells of a study of several models differ."""

_MOST_GIVEN_VALUES = 2**26
_SECONDS_TO_START_AND_REPORT = 2.0


@dataclass(frozen=True, eq=False)
class PlannedCell:
    """One cell of a plan: its settings, and its source with the inputs checked and hashed."""

    settings: dict[str, Json]
    """The cell's values on the sweep's axes."""
    primary: bool
    source: Source[Any, Any]
    inventory: Inventory[Any]
    cell: Cell[Any, Any]
    answers: Bundle | None
    """What the user's own code answered to a sample of training rows, if any is on trial."""
    model: str | None = None
    """Its model's name, in a study of several."""
    place_of: Callable[[str], Path] | None = None
    """If its parts were set aside, gives the folder of the one with a digest. The source can then load nothing."""

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One part of the cell's data."""
        if self.place_of:
            return load_bundle(self.place_of(self.inventory.part_digests[part]))
        return self.source.load(part, scheduler)

    @property
    def array_digests(self) -> dict[str, str]:
        """The hash of each matrix that the protocol gives, by setting."""
        return {name: f"sha256:{array_digest(array)}" for name, array in self.cell.arrays.items()}

    @property
    def identity(self) -> dict[str, Json]:
        """All that can change this cell's claims."""
        source: SourceSettings = self.source.settings
        return {
            "seed": self.cell.seed,
            "primary": self.primary,
            "source": source.as_json(*source.paths, *source.hub_names, *source.incidental),
            "protocol": self.cell.protocol.as_json("diagnostics", *self.cell.arrays) | self.array_digests,
            "gates": self.cell.gates.as_json(),
            "inputs": self.inventory.identity,
            "parts": self.inventory.part_digests,
            "answers": None if self.answers is None else bundle_digest(self.answers),
            "counts": self.inventory.counts,
        } | ({} if self.model is None else {"model": self.model})


@dataclass(frozen=True)
class Plan:
    """A validated study, ready to be frozen and run."""

    draft: Draft
    """The study as written, but with each input by a short name, so that no path reaches a run folder."""
    study: Study
    method: Method[Any, Any]
    cells: list[PlannedCell]
    diagnostics: list[str]
    failures: Mapping[str, str] = field(default_factory=dict)
    """Among several models, the error of each that has no cell."""

    @cached_property
    def identity(self) -> dict[str, Json]:
        """All that can change the study's claims: the rules, the settings and the content of the inputs."""
        return {
            "format": 2,
            "release": RELEASE,
            "certificate": self.study.certificate,
            "unseal": self.study.unseal,
            "replicates": self.study.replicates,
            "cells": [cell.identity for cell in self.cells],
        } | ({"models": list(self.study.models)} if self.study.models else {})

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the study's identity, which an author posts to preregister it."""
        return json_digest(self.identity)

    @property
    def first_primary(self) -> PlannedCell:
        """The cell that figures and the methods paragraph describe."""
        return next(cell for cell in self.cells if cell.primary)

    @property
    def replicates(self) -> list[PlannedCell]:
        """The primary cells that repeat the first one. A run's metrics are means over them."""
        first = self.condition(self.first_primary)
        return [cell for cell in self.cells if cell.primary and self.condition(cell) == first]

    @property
    def notes(self) -> list[str]:
        """How the study and its inputs were understood, for a user to check."""
        return list(dict.fromkeys([*self.draft.notes, *(note for cell in self.cells for note in cell.inventory.notes)]))

    def led_by(self, cell: int) -> Self:
        """The plan with this cell as its only primary one, as a ranking of models leaves it."""
        return replace(self, cells=[replace(each, primary=at == cell) for at, each in enumerate(self.cells)])

    def condition(self, cell: PlannedCell) -> dict[str, Json]:
        """A cell's values on the axes that are not replicates."""
        return {key: value for key, value in cell.settings.items() if key not in self.study.replicates}


def make_plan(draft: Draft, scheduler: Scheduler) -> Plan:
    """Validate a study, and check and hash its inputs, sealed rows too. Only a user's own code is fitted."""
    try:
        method = find_method(validated(Study, draft.document).certificate)
        draft = with_short_names(draft, method)
        study = validated(Study, draft.document)
        axes = sweep_cells(study)
        settled = [_settle(draft, method, settings) for settings in axes]
        primary = [_is_primary(study, settings, *each) for settings, each in zip(axes, settled, strict=True)]
        if not any(primary):
            raise InputError(f"[primary] ({label(study.primary)}) matches no cell. Use values that the sweep has.")
        diagnostics = _diagnostics(method, settled[0][1].protocol.diagnostics)
    except InputError as error:
        raise InputError(f"{draft.name}: {error}") from None
    cells, known = [], dict[str, tuple[Source[Any, Any], Inventory[Any]]]()
    for settings, is_primary, (unread, cell) in zip(axes, primary, settled, strict=True):
        # A source never sees the gates, so cells that differ only in those read and hash their data once.
        key = repr([(name, value) for name, value in settings.items() if not name.startswith("gates.")])
        if key not in known:
            known[key] = unread, unread.inventory(scheduler)
        source, inventory = known[key]
        source.protocol = inventory.protocol
        cell = replace(cell, protocol=inventory.protocol, live_model=source.live_model())
        if method.validate:
            method.validate(cell, inventory.widths)
        answers = source.sampled_answers(cell, scheduler)
        cells.append(PlannedCell(settings, is_primary, source, inventory, cell, answers))
    return Plan(draft, study, method, cells, diagnostics)


def expected_seconds(plan: Plan) -> float:
    """Roughly how long the plan takes with one worker and nothing cached, a user's own code aside."""
    sources = [cell.source for cell in plan.cells]
    shared = _SECONDS_TO_START_AND_REPORT + type(sources[0]).preparing_seconds(sources)
    return shared + sum(cell.inventory.cost.seconds for cell in plan.cells)


def cost_line(plan: Plan) -> str:
    """A sentence that gives the plan's expected time, memory and disk."""
    costs, seconds = [cell.inventory.cost for cell in plan.cells], expected_seconds(plan)
    return (
        f"Expected with one worker, nothing cached and your own code aside: about {duration(seconds)}, "
        f"{size_text(max(cost.memory_bytes for cost in costs))} of memory a worker, and "
        f"{size_text(sum(cost.disk_bytes for cost in costs))} of disk."
    )


def too_large(plan: Plan, scheduler: Scheduler) -> str | None:
    """Why the study would not fit in this machine's memory, and what to cut. None if it fits."""
    if scheduler.ray and len(plan.cells) > 1:  # They run on other machines.
        return None
    costs, on_gpu = [cell.inventory.cost for cell in plan.cells], scheduler.device != "cpu"
    sizes = sorted(((cost.memory_bytes - on_gpu * cost.model_bytes, cost.cut) for cost in costs), reverse=True)
    needed, bound = sum(size for size, _ in sizes[: scheduler.workers]), memory_bound()
    if needed <= bound:
        return None
    cut = "Use fewer workers" if sizes[0][0] <= bound else sizes[0][1]
    return (
        f"This study needs about {size_text(needed)} of memory, and there is {size_text(bound)}. {cut}, or set "
        f"{MEMORY_SETTING}=inf to try all the same."
    )


def _settle(draft: Draft, method: Method[Any, Any], axes: dict[str, Json]) -> tuple[Source[Any, Any], Cell[Any, Any]]:
    """Validate the tables of the cell with these values on the sweep's axes, and make its source, still unread."""
    document = copy.deepcopy({key: value for key, value in draft.document.items() if key != "sweep"})
    for key, value in axes.items():
        set_key(document, key, value)
    study = validated(Study, document)
    kind = draft.catalogue.source(study.certificate, study.source.get("kind"))
    settings = validated(kind.settings_type, study.source, "source")
    protocol = validated(method.protocol_type, {**kind.protocol_defaults, **study.protocol}, "protocol")
    gates = validated(method.gates_type, study.gates, "gates")
    paths = {name: _whole_path(draft, getattr(settings, name)) for name in settings.paths}
    folders = {name: draft.places.get(getattr(settings, name), getattr(settings, name)) for name in settings.hub_names}
    source = kind(settings.model_copy(update=paths | folders), protocol, study.seed, draft.attachments)
    return source, Cell(study.seed, study.unseal, protocol, gates, arrays=_given_matrices(draft, protocol, source))


def _whole_path(draft: Draft, value: Json) -> Json:
    """A path setting, or a table of them, as whole paths. A missing file is put beside the study, to be reported."""
    if isinstance(value, dict):
        return {name: _whole_path(draft, inner) for name, inner in value.items()}
    if not isinstance(value, str):
        return value
    return draft.locate(value) or str(Path(draft.folders[0], user_path(value)))


def _given_matrices(draft: Draft, protocol: ProtocolSettings, source: Source[Any, Any]) -> dict[str, Floats]:
    """Read each matrix that the protocol gives in its own text, in a file or in memory."""
    matrices = {}
    for key, words in protocol.arrays.items():
        value = getattr(protocol, key)
        if value in words:
            continue
        try:
            matrices[key] = _matrix(
                *source.locate(_whole_path(draft, value)) if isinstance(value, str) else (value, key)
            )
        except InputError as error:
            raise InputError(f"protocol.{key} takes {listed(words)} or an array. {error}") from None
    return matrices


def _matrix(origin: object, name: str) -> Floats:
    """Read one matrix of finite numbers from a file or an object. A vector becomes one column."""
    first, *others = read_arrays(origin, name).values()
    values = first.values
    if others:
        raise InputError(f'{name} holds several arrays. Pick one, as in "{first.name}".')
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or not 0 < values.size <= _MOST_GIVEN_VALUES:
        raise InputError(
            f"{name} has the shape {values.shape} and the type {values.dtype}. "
            f"Give a matrix of at most {_MOST_GIVEN_VALUES:,} numbers."
        )
    if (place := first_non_finite(values)) is not None:
        raise InputError(f"{name} has {values[place]} at {place}. Give finite numbers.")
    return np.array(values, np.float64, order="C").reshape(len(values), -1)


def _is_primary(study: Study, axes: dict[str, Json], source: Source[Any, Any], cell: Cell[Any, Any]) -> bool:
    """Whether the cell matches the study's `[primary]` table, so that the certificate's own claims rest on it."""
    tables = {"source": source.settings, "protocol": cell.protocol, "gates": cell.gates}
    values = dotted_keys({"seed": cell.seed} | {name: table.as_json() for name, table in tables.items()})
    # A path is picked as the sweep wrote it, and not as it was found.
    values |= {key: value for key, value in axes.items() if isinstance(value, str)}
    wanted = dotted_keys(study.primary)
    for key in [*wanted, *study.replicates]:
        if key not in values:
            raise InputError(f'"{key}", in primary or replicates, is no setting. {suggestion(key, values)}')
    for key in study.replicates:
        if key in wanted:
            raise InputError(f'[primary] picks one value of "{key}", but every replicate counts. Remove it.')
    return all(values[key] == value for key, value in wanted.items())


def _diagnostics(method: Method[Any, Any], wanted: str | list[str]) -> list[str]:
    """The names of the diagnostics that `protocol.diagnostics` asks for, in the method's order."""
    if isinstance(wanted, str):
        return list(method.diagnostics if wanted == "all" else method.cheap)
    for name in wanted:
        if name not in method.diagnostics:
            raise InputError(f'protocol.diagnostics names "{name}". {suggestion(name, method.diagnostics)}')
    return [name for name in method.diagnostics if name in wanted]
