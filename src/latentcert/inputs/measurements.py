"""Reading one modality's measurements of entities, from a table or an array, and combining their repeats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import LARGEST_VALUE, Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError, listed
from latentcert.inputs.arrays import SUFFIXES, read_arrays, sibling_names, split_pick
from latentcert.inputs.encoders import LEAST_SAMPLES, SPECTRUM, encode
from latentcert.inputs.fingerprints import row_fingerprints
from latentcert.inputs.splits import LABELS
from latentcert.inputs.tables.table import Table, read_table

EMBEDDING = [""]
"""The list of queries of a modality that has one measurement of each entity, whatever the query."""

_KEYS = ("entity", "query", "repeat")
_TIME = "time"
_MOST_HOLES_PER_ROW, _SHOWN = 20, 20
_OUTLIER_RANGES, _MOST_FOR_A_RANGE = 20, 5_000
_NUMBER = r"[-+−]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"
_MEASURED = (
    rf"^(?:{_NUMBER}\s*[^\d\s.,:/-]\D{{0,12}}\d?|\(?{_NUMBER}\s*[-+]\s*{_NUMBER}[ij]\)?|[\[(]\s*{_NUMBER}.*[\])])$"
)
"""Matches a number with a unit, a complex number, or a list of numbers."""


@dataclass(frozen=True, eq=False)
class Measurements:
    """What one modality measured: a vector of features for each entity, query and repeat."""

    name: str
    entities: list[str]
    queries: list[str]
    """The names of the queries, or `EMBEDDING` where each entity has one measurement."""
    repeats: list[int]
    values: Floats
    """(entities, queries, repeats, features); not finite where nothing was measured."""
    places: tuple[Table, Array] | None = None
    """The table that the values came from, if any, and each measurement's row in it, or −1."""
    recordings: Array | None = None
    """Where the features were encoded, the fingerprint of each raw recording: (entities, queries, repeats)."""

    def feature(self, column: int) -> str:
        """What messages call a feature: its column's name in the table, or else its number."""
        if self.places is None or self.recordings is not None:
            return f"feature {column}"
        return f'the column "{feature_columns(self.places[0], _KEYS)[column]}"'

    def notes(self, labels: Sequence[str] = ()) -> list[str]:
        """Notes for the user on which columns were read, beside these `labels`, and on any extreme value."""
        table = self.places[0] if self.places else None
        keys = (*_KEYS, _TIME) if table is not None and _is_series(table) else _KEYS
        columns = [] if table is None else passed_over(table, (*keys, *labels), feature_columns(table, keys))
        return columns + self._outlier_note()

    def _outlier_note(self) -> list[str]:
        """A note on the value that lies furthest outside the usual range of its feature, if that is very far."""
        whole = is_whole(self.values)
        values = self.values[whole]
        if not len(values):
            return []
        low, high = np.quantile(values[evenly_spaced(len(values), _MOST_FOR_A_RANGE)], [0.05, 0.95], axis=0)
        far = np.maximum(values.max(axis=0) - high, low - values.min(axis=0)) / np.where(high > low, high - low, np.inf)
        column = int(far.argmax())
        if far[column] <= _OUTLIER_RANGES:
            return []
        entity, query, _ = np.argwhere(whole)[np.abs(values[:, column] - low[column]).argmax()]
        of_query = "" if self.queries == EMBEDDING else f', query "{self.queries[query]}"'
        return [
            f'In {self.name}, entity "{self.entities[entity]}"{of_query} has a value in {self.feature(column)} that '
            f"lies {far[column]:,.0f} times the usual range outside it. If that marks a lost value, leave it empty."
        ]

    def take(self, entities: Sequence[str], queries: Sequence[str], repeat: int) -> Floats:
        """One repeat of the named measurements, (entities, queries, features). NaN for any that does not exist."""
        rows, columns, (layer,) = self._positions(entities, queries, [repeat])
        values = self.values[rows[:, None], columns, layer]
        values[(rows < 0)[:, None] | (columns < 0) | (layer < 0)] = np.nan
        return values

    def _positions(self, entities: Sequence[str], queries: Sequence[str], repeats: Sequence[int]) -> list[Array]:
        """The indices of the named entities, queries and repeats along the axes of `values`; −1 for unknown ones."""
        asked = EMBEDDING * len(queries) if self.queries == EMBEDDING else queries
        return [_indices(entities, self.entities), _indices(asked, self.queries), _indices(repeats, self.repeats)]

    @cached_property
    def _measured(self) -> Array:
        """Which (entity, query, repeat) have a complete measurement. Index −1 along any axis gives False."""
        # The padding answers for what this modality lacks altogether.
        return np.pad(is_whole(self.values), (0, 1))

    def present(self, entities: Sequence[str], queries: Sequence[str], repeats: Sequence[int]) -> Array:
        """Which of the named (entity, query) have at least one finite value, in one of these repeats."""
        return np.any([np.isfinite(self.take(entities, queries, repeat)).any(axis=2) for repeat in repeats], axis=0)

    def holes(self, entities: Sequence[str], queries: Sequence[str], repeats: Sequence[int]) -> dict[str, str]:
        """Find the entities that lack some query in all of these repeats, each with a message on its first gap."""
        rows, columns, layers = self._positions(entities, queries, repeats)
        whole, holes = self._measured[np.ix_(rows, columns, layers)].any(axis=2), {}
        for index in np.flatnonzero(~whole.all(axis=1)).tolist():
            query = int(np.argmin(whole[index]))
            what = f'entity "{entities[index]}"' + ("" if self.queries == EMBEDDING else f', query "{queries[query]}"')
            what += f", repeat {' and '.join(map(str, repeats))}" if len(self.repeats) > 1 else ""
            known = min(rows[index], columns[query], layers[0]) >= 0
            row = self.places[1][rows[index], columns[query], layers[0]] if self.places and known else -1
            place = self.places[0].place(row) if self.places and row >= 0 else self.name
            lack = (
                "has an empty or non-finite value" if row >= 0 or (known and not self.places) else "has no measurement"
            )
            holes[entities[index]] = f"{place}: {what} {lack}."
        return holes


def read_measurements(
    origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None, encoder: Any = None
) -> Measurements:
    """Read one modality's measurements from a table or an array, in a file or in memory, and encode any raw ones."""
    if isinstance(origin, Path):
        is_array = split_pick(origin)[0].suffix.lower() in SUFFIXES
    else:
        is_plain = (isinstance(origin, np.ndarray) and origin.dtype.kind in "fiu") or hasattr(origin, "detach")
        is_array = is_plain or getattr(origin, "ndim", 0) > 2 or (isinstance(origin, Mapping) and "queries" in origin)
    if is_array:
        return _from_array(origin, name, encoder)
    return _from_table(
        read_table(origin, name, expected=(*_KEYS, *LABELS), columns=columns, encoding=encoding), encoder
    )


def _encoded(raw: Measurements, encoder: Any, given_as: np.dtype[Any] | None = None, like: Any = None) -> Measurements:
    """Measurements whose values are raw recordings (entities, queries, repeats, ...), with their features instead."""
    leading, shape = raw.values.shape[:3], raw.values.shape[3:]
    recordings = raw.values.reshape(-1, *shape)
    try:
        features = encode(encoder, recordings, raw.name, given_as, like)
    except Exception as error:
        error.add_note(f"{raw.name} was read as (entity, query, repeat) = {leading}, with recordings of shape {shape}.")
        raise
    return replace(raw, values=features.reshape(*leading, -1), recordings=row_fingerprints(recordings).reshape(leading))


def _is_series(table: Table) -> bool:
    """Whether a table has time series: a `time` column, and several rows for each measurement."""
    return table.has(_TIME) and 2 * table.cells.n_unique([key for key in _KEYS if table.has(key)]) <= len(table)


def _from_table(table: Table, encoder: Any) -> Measurements:
    """Read measurements from a table with a row for each entity, query and repeat, and perhaps for each time."""
    table.require("entity")
    repeats = table.integers("repeat") if table.has("repeat") else np.zeros(len(table), np.int64)
    keys = [
        table.text("entity", required=True),
        table.text("query", required=True) if table.has("query") else pl.Series(EMBEDDING * len(table)),
        pl.Series(repeats),
    ]
    names = [key.unique().sort().to_list() for key in keys]
    shape = tuple(map(len, names))
    if np.prod(shape, dtype=float) > _MOST_HOLES_PER_ROW * len(table):
        raise InputError(
            f"{table.name} has {len(table):,} rows for {shape[0]:,} entities, {shape[1]:,} queries and "
            f"{shape[2]:,} repeats. Every entity needs every query and repeat: "
            "check that those columns hold shared names."
        )
    slots = np.ravel_multi_index([key.rank("dense").to_numpy() - 1 for key in keys], shape)
    if _is_series(table):
        values, rows = _series(table, slots, shape)
        series = Measurements(table.name, names[0], names[1], names[2], values, (table, rows))
        return _encoded(series, encoder or (SPECTRUM if values.shape[3] >= LEAST_SAMPLES else np.asarray))
    if len(again := (~pl.Series(slots).is_first_distinct()).arg_true()):
        table.require("query")
        raise InputError(
            f'{table.place(again[0])}: entity "{keys[0][again[0]]}", query "{keys[1][again[0]]}" is measured twice. '
            "If the rows differ in a second setting, such as a load, join both settings into one query column, as in "
            '"10 mm/s, 2 N". If they are the same measurement, number them in a repeat column, or remove one. '
            "A time series needs a column named time."
        )
    numbers = table.numbers(feature_columns(table, _KEYS), finite=False)
    rows = np.full(shape, -1)
    rows.flat[slots] = np.arange(len(table))
    values = numbers[rows]
    values[rows < 0] = np.nan
    measured = Measurements(table.name, names[0], names[1], names[2], values, (table, rows))
    return measured if encoder is None else _encoded(measured, encoder)


def _series(table: Table, slots: Array, shape: tuple[int, ...]) -> tuple[Floats, Array]:
    """A table's series as (entities, queries, repeats, time, channels), and the first row of each, or −1."""
    times = table.numbers([_TIME])[:, 0]
    order = np.lexsort([times, slots])
    filled, starts, lengths = np.unique(slots[order], return_index=True, return_counts=True)
    usual = int(np.bincount(lengths).argmax())
    if (odd := np.flatnonzero(lengths != usual)).size:
        raise InputError(
            f"{table.place(order[starts[odd[0]]])}: the series that starts here has {lengths[odd[0]]} samples, and "
            f"most have {usual}. Cut or resample them all to one length."
        )
    samples = order.reshape(-1, usual)
    if (twice := samples[:, 1:][np.diff(times[samples]) == 0]).size:
        raise InputError(f"{table.place(twice[0])}: this series has that time twice. Number its repeats in a column.")
    numbers = table.numbers(feature_columns(table, (*_KEYS, _TIME)), finite=False)
    values, rows = np.full((*shape, usual, numbers.shape[1]), np.nan), np.full(shape, -1)
    values[np.unravel_index(filled, shape)], rows.flat[filled] = numbers[samples], samples[:, 0]
    return values, rows


def _from_array(origin: object, name: str, encoder: Any) -> Measurements:
    """Read measurements from an array (entity, [query, [repeat,]] feature), and any names stored beside it.

    With an encoder, a recording may have several axes in place of the features. One query then counts as none.
    """
    arrays = {key: stored for key, stored in read_arrays(origin, name).items() if key not in ("entities", "queries")}
    if len(arrays) != 1:
        raise InputError(f'{name} holds {listed(list(arrays)) or "only names"}. Pick one array, as in "file.npz:name".')
    (stored,) = arrays.values()
    given = stored.values.ndim
    values = np.expand_dims(stored.values, {2: (1, 2), 3: (2,)}.get(given, ()))
    if values.ndim < 4 or (values.ndim > 4 and encoder is None) or values.dtype.kind != "f" or not values.size:
        raise InputError(
            f"{stored.name} has shape {stored.values.shape}. "
            "Give numbers as (entity, query, repeat, feature), or (entity, feature). Images or waveforms with "
            'more axes need an encoder, such as "spectrum".'
        )
    axes = []
    for key, size in zip(("entities", "queries")[: given - 1], values.shape, strict=False):
        names = sibling_names(origin, key) or [str(index) for index in range(size)]
        if len(set(names)) != size or len(names) != size:
            raise InputError(
                f"{stored.name} has {size} {key}, and its array {key} has {len(set(names))} different names "
                f"in {len(names)}. Give each its own."
            )
        axes.append(names)
    queries = EMBEDDING if given == 2 or (encoder is not None and axes[1] == ["0"]) else axes[1]
    measured = Measurements(stored.name, axes[0], queries, list(range(values.shape[2])), values)
    return measured if encoder is None else _encoded(measured, encoder, stored.given_as, origin)


def feature_columns(table: Table, keys: Sequence[str]) -> list[str]:
    """The names of a table's numeric columns other than the keys, in natural order. Refuses a table with none."""
    features = [c for c in table.starting("") if c not in (*keys, *LABELS) and table.is_numeric(c)]
    if not features:
        raise InputError(f"{table.name} has no numeric column beside {listed(list(keys))}. Add the features.")
    return features


def passed_over(table: Table, keys: Sequence[str], features: Sequence[str]) -> list[str]:
    """A note on which columns of a table are read as features and which are not.

    An unread column that looks like a measurement, such as numbers with a unit, is refused.
    """
    used = {*keys, *features}
    others = [column for column in table.columns if column not in used]
    for column in others:
        what = "" if column in LABELS else _unreadable_measurement(table, column, keys)
        if what:
            raise InputError(
                f'{table.name}: the column "{column}" {what}, and a feature must be one real number with no unit. '
                f'Give each number a column of its own, or leave it out with the setting ignore = ["{column}"].'
            )
    left = f" These columns were passed over: {listed(others, len(others))}." if others else ""
    return [f"In {table.name}, the numbers read are {listed(features, _SHOWN)}.{left}"]


def _unreadable_measurement(table: Table, column: str, keys: Sequence[str]) -> str:
    """Words on what a column holds, if it looks like measurements that are no plain numbers; else ""."""
    cells = table.cells[column]
    if cells.dtype != pl.String:
        return "holds lists or objects" if cells.dtype.is_nested() else ""
    # A label such as "10 Hz" goes with its entity or its query, and a measurement does not.
    named = any(table.cells.n_unique([key, column]) == table.cells.n_unique([key]) for key in keys if table.has(key))
    found = cells.str.strip_chars().str.contains(_MEASURED).fill_null(False)
    return f'holds "{cells.filter(found)[0][:40]}"' if found.sum() > len(cells) / 2 and not named else ""


def _indices(wanted: Sequence[object], known: Sequence[object]) -> Array:
    """Each wanted name's index in `known`, or −1."""
    index = {name: position for position, name in enumerate(known)}
    return np.array([index.get(name, -1) for name in wanted], np.int64)


def is_whole(measured: Floats) -> Array:
    """Which measurements are complete: every feature along the last axis is finite."""
    return np.asarray((np.abs(measured) < np.float64(LARGEST_VALUE)).all(axis=-1))


def mean_of_present(repeats: Sequence[Floats]) -> Floats:
    """Average each measurement over the repeats in which it is complete. NaN where it is complete in none."""
    if len(repeats) == 1:
        return np.asarray(repeats[0], np.float64)
    present = [is_whole(each)[..., None] for each in repeats]
    total = sum(np.where(there, each, 0.0).astype(np.float64) for each, there in zip(repeats, present, strict=True))
    with np.errstate(invalid="ignore"):
        return total / np.sum(present, axis=0)


def first_present(repeats: Sequence[Floats]) -> Floats:
    """Take each measurement from the first repeat in which it is complete, or else from the last repeat."""
    first = reduce(lambda kept, later: np.where(is_whole(kept)[..., None], kept, later), repeats)
    return np.asarray(first, np.float64)


def repeat_share(repeats: Sequence[Floats]) -> float:
    """The share of the variance among entities' averaged measurements that is due to which repeats each has.

    Each repeat is (entities, queries, features). A repeat's effect is how it differs from an entity's others, so that
    true differences between the entities that lost it and the rest do not count.
    """
    present, mean = np.stack([is_whole(each) for each in repeats], axis=-1), mean_of_present(repeats)
    # What every repeat lost takes the other entities' mean, and so adds to neither variance.
    known = present.any(axis=-1, keepdims=True)
    mean = np.where(known, mean, np.where(known, mean, 0.0).sum(axis=0) / np.maximum(known.sum(axis=0), 1))
    weights = present / np.maximum(present.sum(axis=-1, keepdims=True), 1)
    design = np.eye(len(repeats)) * present.sum(axis=0)[:, None] - np.einsum("eqr,eqs->qrs", present, weights)
    sums = np.stack([np.where(is_whole(each)[..., None], each - mean, 0.0).sum(axis=0) for each in repeats], axis=1)
    effects = np.linalg.pinv(design, rtol=1e-9, hermitian=True) @ sums
    spread = mean.std(axis=(0, 1))
    shifted, whole = (
        (each.var(axis=0)[:, spread > 0] / spread[spread > 0] ** 2).sum()
        for each in (np.einsum("eqr,qrf->eqf", weights, effects), mean)
    )
    return round(min(float(shifted / whole), 1.0), 4) if whole else 0.0
