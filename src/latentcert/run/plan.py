"""A study made definite: every cell's settings, the hashes of its inputs, and its cost."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from latentcert.checks.arrays import Floats, Json
from latentcert.errors import InputError, listed, suggestion
from latentcert.inputs.arrays import first_non_finite, read_arrays, split_pick
from latentcert.inputs.source import IN_MEMORY, Inventory, Source
from latentcert.method import Cell, Method
from latentcert.run.studies import Draft, find_method, find_source, newest_version
from latentcert.stored.digests import array_digest, json_digest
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

_MOST_VALUES = 2**26


def given_arrays(protocol: ProtocolSettings) -> dict[str, Any]:
    """The settings that hold a matrix or its path, and not one of their words."""
    return {name: value for name, words in protocol.arrays.items() if (value := getattr(protocol, name)) not in words}


def read_given(protocol: ProtocolSettings, source: Source[Any, Any]) -> dict[str, Floats]:
    arrays = {}
    for key, value in given_arrays(protocol).items():
        origin, name = source.locate(value) if isinstance(value, str) else (value, key)
        try:
            arrays[key] = _matrix(origin, name)
        except InputError as error:
            raise InputError(f"protocol.{key} takes {listed(protocol.arrays[key])} or an array. {error}") from None
    return arrays


def _matrix(origin: object, name: str) -> Floats:
    first, *others = read_arrays(origin, name).values()
    values = first.values
    if others:
        raise InputError(f'{name} holds several arrays. Pick one, as in "{first.name}".')
    if values.dtype.kind != "f" or values.ndim not in (1, 2) or not 0 < values.size <= _MOST_VALUES:
        raise InputError(
            f"{name} has the shape {values.shape} and the type {values.dtype}. "
            f"Give a matrix of at most {_MOST_VALUES:,} numbers."
        )
    if (place := first_non_finite(values)) is not None:
        raise InputError(f"{name} has {values[place]} at {place}. Give finite numbers.")
    return np.array(values, np.float64, order="C").reshape(len(values), -1)


@dataclass(frozen=True, eq=False)
class PlannedCell:
    settings: dict[str, Json]
    """Its values on the sweep's axes."""
    primary: bool
    source: Source[Any, Any]
    inventory: Inventory[Any]
    cell: Cell[Any, Any]

    @property
    def array_digests(self) -> dict[str, str]:
        return {name: f"sha256:{array_digest(array)}" for name, array in self.cell.arrays.items()}

    def identity(self, version: int) -> dict[str, Json]:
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
            "counts": self.inventory.counts,
        }


@dataclass(frozen=True)
class Plan:
    study: Study
    version: int
    method: Method[Any, Any]
    cells: list[PlannedCell]
    diagnostics: list[str]

    @cached_property
    def identity(self) -> dict[str, Json]:
        return {
            "format": self.study.format,
            # The digests of version 1 were fixed before there were versions.
            **({"method_version": self.version} if self.version > 1 else {}),
            "certificate": self.study.certificate,
            "unseal": self.study.unseal,
            "replicates": self.study.replicates,
            "cells": [cell.identity(self.version) for cell in self.cells],
        }

    @cached_property
    def digest(self) -> str:
        return json_digest(self.identity)

    @property
    def first_primary(self) -> PlannedCell:
        return next(cell for cell in self.cells if cell.primary)

    @property
    def methods(self) -> str:
        first = self.first_primary
        software = f"latentcert {metadata.version('latentcert')} (method version {self.version})"
        opening = f"We tested {self.method.tests} with {software}."
        return " ".join(
            filter(
                None,
                [
                    opening,
                    _data_sentence(first.inventory),
                    self.method.describe(first.cell),
                    first.inventory.methods,
                    self._sweep_sentence,
                ],
            )
        )

    @property
    def _sweep_sentence(self) -> str:
        if len(self.cells) == 1:
            return ""
        axes = list(dict.fromkeys(axis for cell in self.cells for axis in cell.settings))
        return (
            f"The study was a sweep of {len(self.cells)} cells, over {', '.join(axes)}; this describes the cell "
            f"{label(self.first_primary.settings)}. Each claim has the weakest verdict among "
            f"{sum(cell.primary for cell in self.cells)} of them, "
            f"and the metrics are means over {len(self.replicates)}."
        )

    def condition(self, cell: PlannedCell) -> dict[str, Json]:
        """A cell's values on the axes that are not replicates."""
        return {key: value for key, value in cell.settings.items() if key not in self.study.replicates}

    @property
    def replicates(self) -> list[PlannedCell]:
        """The primary cells that repeat the first one. A run's metrics are means over them."""
        first = self.condition(self.first_primary)
        return [cell for cell in self.cells if cell.primary and self.condition(cell) == first]


def make_plan(draft: Draft, scheduler: Scheduler) -> Plan:
    """Check and hash the study's inputs, sealed rows too. Nothing is written, and only a user's own code is fitted."""
    try:
        study = validated(Study, draft.document)
        version = study.method_version or newest_version(study.certificate)
        method = find_method(study.certificate, version)
        axes = sweep_cells(study)
        drafts = [_settle(draft, version, settings) for settings in axes]
        primary = [
            _is_primary(study, version, on, cell, source) for on, (source, cell) in zip(axes, drafts, strict=True)
        ]
        if not any(primary):
            raise InputError(f"[primary] ({label(study.primary)}) matches no cell. Use values that the sweep has.")
        diagnostics = _diagnostics(method, drafts[0][1].protocol.diagnostics)
    except InputError as error:
        raise InputError(f"{draft.name}: {error}") from None
    cells, known = [], dict[str, tuple[Source[Any, Any], Inventory[Any]]]()
    for settings, is_primary, (fresh, cell) in zip(axes, primary, drafts, strict=True):
        # A source never sees the gates, so cells that differ only in those read and hash their data once.
        if (key := repr([(k, v) for k, v in settings.items() if not k.startswith("gates.")])) not in known:
            known[key] = fresh, fresh.inventory(scheduler)
        source, inventory = known[key]
        source.protocol = inventory.protocol
        settled = replace(cell, protocol=inventory.protocol, live_model=source.live_model())
        if method.require_widths:
            method.require_widths(settled, inventory.widths)
        if answers := source.sampled_answers(settled, scheduler):
            inventory = replace(inventory, identity=inventory.identity | {"answers": answers})
        cells.append(PlannedCell(settings, is_primary, source, inventory, settled))
    return Plan(study, version, method, cells, diagnostics)


def _settle(draft: Draft, version: int, settings: dict[str, Json]) -> tuple[Source[Any, Any], Cell[Any, Any]]:
    document = copy.deepcopy({key: value for key, value in draft.document.items() if key != "sweep"})
    for key, value in settings.items():
        set_key(document, key, value)
    study = validated(Study, document)
    method, kind = find_method(study.certificate, version), find_source(study.certificate, study.source.get("kind"))
    source = _with_paths_found(validated(kind.settings_type, study.source, "source"), draft.folders)
    protocol = validated(method.protocol_type, {**kind.protocol_defaults, **study.protocol}, "protocol")
    gates = validated(method.gates_type, study.gates, "gates")
    found = {name: _found(value, draft.folders, draft.folders[0]) for name, value in given_arrays(protocol).items()}
    protocol = protocol.model_copy(update=found)
    provider = kind(source, protocol, study.seed, draft.attachments)
    return provider, Cell(study.seed, study.unseal, protocol, gates, arrays=read_given(protocol, provider))


def _with_paths_found(settings: SourceSettings, folders: tuple[Path, ...]) -> SourceSettings:
    found = {name: _found(getattr(settings, name), folders, folders[0]) for name in settings.paths}
    return settings.model_copy(
        update=found | {name: _found(getattr(settings, name), folders, None) for name in settings.hub_names}
    )


def _found(value: Json, folders: tuple[Path, ...], otherwise: Path | None) -> Json:
    if isinstance(value, dict):
        return {name: _found(inner, folders, otherwise) for name, inner in value.items()}
    if not isinstance(value, str) or value.startswith(IN_MEMORY):
        return value
    path = user_path(value)
    for folder in folders:
        file = folder / path
        if split_pick(file)[0].exists():
            return str(file)
    return str(otherwise / path) if otherwise else value


def _is_primary(
    study: Study, version: int, axes: dict[str, Json], cell: Cell[Any, Any], source: Source[Any, Any]
) -> bool:
    tables = {"source": source.settings, "protocol": cell.protocol, "gates": cell.gates}
    values = dotted_keys({"seed": cell.seed} | {name: table.as_json() for name, table in tables.items()})
    # A matrix's path is picked as the sweep wrote it, and not as it was found.
    values |= {key: value for key, value in axes.items() if key.removeprefix("protocol.") in cell.arrays}
    wanted = dotted_keys(study.primary)
    for key in [*wanted, *study.replicates]:
        if key not in values:
            raise InputError(f'"{key}", in primary or replicates, is no setting. {suggestion(key, values)}')
    for key in study.replicates:
        if key in wanted:
            raise InputError(f'[primary] picks one value of "{key}", but every replicate counts. Remove it.')
    return all(values[key] == value for key, value in wanted.items())


def _diagnostics(method: Method[Any, Any], wanted: str | list[str]) -> list[str]:
    if isinstance(wanted, str):
        return list(method.diagnostics if wanted == "all" else method.cheap)
    for name in wanted:
        if name not in method.diagnostics:
            raise InputError(f'protocol.diagnostics names "{name}". {suggestion(name, method.diagnostics)}')
    return [name for name in method.diagnostics if name in wanted]


def _data_sentence(inventory: Inventory[Any]) -> str:
    model = f"The model was {name}. " if (name := inventory.provenance.get("model")) else ""
    parts = list(inventory.counts.values())
    kind = next((kind for kind in ("entities", "units") if parts and all(kind in held for held in parts)), None)
    if kind is None:
        return model.strip()
    train, dev, test, *_ = (held[kind] for held in parts)
    if inventory.all_seen:
        return f"{model}There were {train:,} {kind}."
    return f"{model}The training, development and test splits held {train:,}, {dev:,} and {test:,} {kind}."


_START_AND_REPORT = 2.0


def expected_seconds(plan: Plan) -> float:
    sources = [cell.source for cell in plan.cells]
    shared = _START_AND_REPORT + type(sources[0]).preparing_seconds(sources)
    return shared + sum(cell.inventory.cost.seconds for cell in plan.cells)


def cost_line(plan: Plan) -> str:
    costs, seconds = [cell.inventory.cost for cell in plan.cells], expected_seconds(plan)
    return (
        f"Expected with one worker, nothing cached and your own code aside: about {duration(seconds)}, "
        f"{size_text(max(cost.memory_bytes for cost in costs))} of memory a worker, and "
        f"{size_text(sum(cost.disk_bytes for cost in costs))} of disk."
    )


def too_large(plan: Plan, scheduler: Scheduler) -> str | None:
    """Why the study would not fit in this machine's memory, and what to cut."""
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
