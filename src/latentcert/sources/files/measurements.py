"""One modality's measurements, from a table or an array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from latentcert.readers.array_files import SUFFIXES
from latentcert.readers.arrays import read_arrays, sibling_names, split_pick
from latentcert.readers.table import Table
from latentcert.readers.tables import read_table
from latentcert.schema.base import Array, Floats
from latentcert.schema.errors import InputError, listed

_KEYS = ("entity", "query", "repeat")
_DESCRIPTIVE = ("category", "group", "split")
_MOST_HOLES_PER_ROW = 20
_NUMBER = r"[-+−]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"
_MEASURED = (
    rf"^(?:{_NUMBER}\s*[^\d\s.,:/-]\D{{0,12}}\d?|\(?{_NUMBER}\s*[-+]\s*{_NUMBER}[ij]\)?|[\[(]\s*{_NUMBER}.*[\])])$"
)
"""A number with a unit, a complex number, or a list of numbers."""


@dataclass(frozen=True)
class Measurements:
    name: str
    entities: list[str]
    queries: list[str]
    repeats: list[int]
    values: Floats
    """(entities, queries, repeats, features); not finite where nothing was measured."""
    places: tuple[Table, Array] | None = None
    """For a table: it, and each measurement's row in it, or −1."""

    def feature(self, column: int) -> str:
        return f'the column "{feature_columns(self.places[0], _KEYS)[column]}"' if self.places else f"feature {column}"

    def notes(self, strict: bool) -> list[str]:
        table = self.places[0] if self.places else None
        return [] if table is None else passed_over(table, _KEYS, feature_columns(table, _KEYS), strict)

    def take(self, entities: Sequence[str], queries: Sequence[str], repeat: int) -> Floats:
        rows, columns = _positions(entities, self.entities), _positions(queries, self.queries)
        return self.values[rows[:, None], columns, self.repeats.index(repeat)]

    def holes(self, entities: Sequence[str], queries: Sequence[str]) -> dict[str, str]:
        """For each entity that lacks a measurement, a description of the first."""
        rows, columns = _positions(entities, self.entities), _positions(queries, self.queries)
        # The padding answers for the entities and queries that this modality lacks altogether.
        whole = np.pad((np.abs(self.values) < np.float64(1e100)).all(axis=3), ((0, 1), (0, 1), (0, 0)))[
            rows[:, None], columns
        ]
        holes = {}
        for index in np.flatnonzero(~whole.all(axis=(1, 2))).tolist():
            query, repeat = np.argwhere(~whole[index])[0]
            what = f'entity "{entities[index]}", query "{queries[query]}"'
            what += f", repeat {self.repeats[repeat]}" if len(self.repeats) > 1 else ""
            known = rows[index] >= 0 and columns[query] >= 0
            row = self.places[1][rows[index], columns[query], repeat] if self.places and known else -1
            place = self.places[0].place(row) if self.places and row >= 0 else self.name
            lack = (
                "has an empty or non-finite value" if row >= 0 or (known and not self.places) else "has no measurement"
            )
            holes[entities[index]] = f"{place}: {what} {lack}."
        return holes


def _positions(wanted: Sequence[str], known: Sequence[str]) -> Array:
    index = {name: position for position, name in enumerate(known)}
    return np.array([index.get(name, -1) for name in wanted], np.int64)


def read_measurements(
    origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None
) -> Measurements:
    if isinstance(origin, Path):
        is_array = split_pick(origin)[0].suffix.lower() in SUFFIXES
    else:
        is_array = getattr(origin, "ndim", 0) > 2 or (isinstance(origin, Mapping) and "queries" in origin)
    if is_array:
        return _from_array(origin, name)
    return _from_table(read_table(origin, name, expected=_KEYS, columns=columns, encoding=encoding))


def feature_columns(table: Table, keys: Sequence[str]) -> list[str]:
    """The numeric columns other than the keys."""
    features = [c for c in table.starting("") if c not in (*keys, *_DESCRIPTIVE) and table.is_numeric(c)]
    if not features:
        raise InputError(f"{table.name} has no numeric column beside {listed(list(keys))}. Add the features.")
    return features


def passed_over(table: Table, keys: Sequence[str], features: Sequence[str], strict: bool) -> list[str]:
    """A note that names the columns which are neither. If `strict`, one that looks like a measurement is refused."""
    used = {*keys, *features}
    others = [column for column in table.columns if column not in used]
    for column in (column for column in others if strict and column not in _DESCRIPTIVE):
        cells = table.cells[column]
        if cells.dtype == pl.String:
            # A label such as "10 Hz" goes with its entity or its query, and a measurement does not.
            named = any(
                table.cells.n_unique([key, column]) == table.cells.n_unique([key]) for key in keys if table.has(key)
            )
            found = cells.str.strip_chars().str.contains(_MEASURED).fill_null(False)
            what = f'holds "{cells.filter(found)[0][:40]}"' if found.sum() > len(cells) / 2 and not named else ""
        else:
            what = "holds lists or objects" if cells.dtype.is_nested() else ""
        if what:
            raise InputError(
                f'{table.name}: the column "{column}" {what}, and a feature must be one real number with no unit. '
                f'Give each number a column of its own, or leave it out with the setting ignore = ["{column}"].'
            )
    return [f"In {table.name}, these columns were passed over: {listed(others, len(others))}."] if others else []


def _from_table(table: Table) -> Measurements:
    table.require("entity", "query")
    repeats = table.integers("repeat") if table.has("repeat") else np.zeros(len(table), np.int64)
    keys = [table.text("entity", required=True), table.text("query", required=True), pl.Series(repeats)]
    names = [key.unique().sort().to_list() for key in keys]
    shape = tuple(map(len, names))
    if np.prod(shape, dtype=float) > _MOST_HOLES_PER_ROW * len(table):
        raise InputError(
            f"{table.name} has {len(table):,} rows for {shape[0]:,} entities, {shape[1]:,} queries and "
            f"{shape[2]:,} repeats. Every entity needs every query and repeat: "
            "check that those columns hold shared names."
        )
    slots = np.ravel_multi_index([key.rank("dense").to_numpy() - 1 for key in keys], shape)
    if len(again := (~pl.Series(slots).is_first_distinct()).arg_true()):
        raise InputError(
            f'{table.place(again[0])}: entity "{keys[0][again[0]]}", query "{keys[1][again[0]]}" is measured twice. '
            "Remove one row, or number them in a repeat column."
        )
    numbers = table.numbers(feature_columns(table, _KEYS), finite=False)
    rows = np.full(shape, -1)
    rows.flat[slots] = np.arange(len(table))
    values = numbers[rows]
    values[rows < 0] = np.nan
    return Measurements(table.name, names[0], names[1], names[2], values, (table, rows))


def _from_array(origin: object, name: str) -> Measurements:
    arrays = {key: stored for key, stored in read_arrays(origin, name).items() if key not in ("entities", "queries")}
    if len(arrays) != 1:
        raise InputError(f'{name} holds {listed(list(arrays)) or "only names"}. Pick one array, as in "file.npz:name".')
    (stored,) = arrays.values()
    values = stored.values[:, :, None] if stored.values.ndim == 3 else stored.values
    if values.ndim != 4 or values.dtype.kind != "f" or not values.size:
        raise InputError(
            f"{stored.name} has shape {stored.values.shape}. Give numbers as (entity, query, repeat, feature)."
        )
    axes = []
    for key, size in zip(("entities", "queries"), values.shape, strict=False):
        names = sibling_names(origin, key) or [str(index) for index in range(size)]
        if len(set(names)) != size or len(names) != size:
            raise InputError(
                f"{stored.name} has {size} {key}, and its array {key} has {len(set(names))} different names "
                f"in {len(names)}. Give each its own."
            )
        axes.append(names)
    return Measurements(stored.name, axes[0], axes[1], list(range(values.shape[2])), values)
