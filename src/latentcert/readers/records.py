"""Tables made of Python objects: JSON Lines, data frames, and dicts and lists in memory."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.readers import limits
from latentcert.readers.cells import from_array, from_values
from latentcert.readers.grid import Grid
from latentcert.readers.headers import Naming
from latentcert.readers.in_memory import comes_from, from_tensor
from latentcert.readers.text import read_utf8
from latentcert.schema.errors import InputError

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++')


def read_json_lines(path: Path, name: str, encoding: str | None) -> Grid:
    """Python parses each line, since a reader with typed columns would round long ids or guess a type."""
    data = read_utf8(path, limits.TABLE_BYTES, "Save it as Parquet.", encoding)
    lines: list[int] = []

    def records() -> Iterable[Any]:
        for number, line in enumerate(map(bytes.decode, io.BytesIO(data)), start=1):
            if line.strip():
                lines.append(number)
                yield _parse_record(line, f"{name}, row {number}")

    grid = _from_records(records(), name)
    return Grid(grid.headers, grid.columns, np.array(lines, np.int64))


def _parse_record(line: str, place: str) -> dict[str, Any]:
    if line.count("[") + line.count("{") > limits.NESTING:
        depth = 0
        for bracket in _NOT_BRACKETS.sub("", line):
            depth += 1 if bracket in "[{" else -1
            if depth > limits.NESTING:
                raise InputError(f"{place}: the nesting passes the limit of {limits.NESTING}. Flatten the row.")
    try:
        record = _DECODER.decode(line.lstrip("\ufeff"))
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else limits.first_line(error)
        raise InputError(f"{place} is not valid JSON ({cause}). Write one whole object on each line.") from None
    if not isinstance(record, dict):
        raise InputError(f'{place} is not a JSON object. Write one on each line, such as {{"id": "a"}}.')
    return record


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in itertools.pairwise(keys) if key == following)
        raise ValueError(f'the key "{repeated}" comes twice')
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def read_memory(origin: Any, name: str, naming: Naming) -> Grid:
    if isinstance(origin, pl.LazyFrame):
        origin = origin.collect()
    if isinstance(origin, pl.DataFrame):
        return Grid(origin.columns, origin.get_columns())
    if comes_from(origin, "pandas", "DataFrame"):
        levels = [(level, label) for level, label in enumerate(origin.index.names) if label is not None]
        present = {naming.ours(str(label)) for label in origin.columns}
        index = [
            (label, origin.index.get_level_values(level))
            for level, label in levels
            if naming.matches([str(label)]) and naming.ours(str(label)) not in present
        ]
        return _from_columns([*origin.items(), *index], name)
    if isinstance(origin, np.ndarray) and origin.dtype.names:
        return _from_columns([(field, origin[field]) for field in origin.dtype.names], name)
    if isinstance(origin, Mapping):
        return _from_columns(list(origin.items()), name)
    if isinstance(origin, list | tuple):
        return _from_records(origin, name)
    raise InputError(
        f"{name} is a {type(origin).__name__}, not a table. "
        "Give a path, a polars or pandas frame, a dict of columns or a list of dicts."
    )


def _from_records(records: Iterable[Any], name: str) -> Grid:
    columns: dict[Any, list[Any]] = {}
    for count, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, row {count + 1} is a {type(record).__name__}. Give each row as a dict.")
        for key in record:
            if key not in columns:
                columns[key] = [None] * count
                limits.check_columns(len(columns), name)
        for key, values in columns.items():
            values.append(record.get(key))
    return _from_columns(list(columns.items()), name)


def _from_columns(items: Sequence[tuple[Any, Any]], name: str) -> Grid:
    headers = [str(header) for header, _ in items]
    columns = [_column(values, f'{name}: the column "{header}"') for header, values in items]
    for header, cells in zip(headers, columns, strict=True):
        if len(cells) != len(columns[0]):
            raise InputError(
                f'{name}: the column "{header}" has {len(cells)} values, but "{headers[0]}" has '
                f"{len(columns[0])}. Give every column one value for each row."
            )
    return Grid(headers, columns)


def _column(values: Any, place: str) -> pl.Series:
    if isinstance(values, pl.Series):
        return values
    if comes_from(values, "torch", "Tensor"):
        values, _ = from_tensor(values, place)
    elif comes_from(values, "pandas", "Series", "Index"):
        # Through NumPy, a nullable integer column would become floats and lose its long ids.
        native = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iufb"
        values = values.to_numpy() if native else values.astype(object).tolist()
    try:
        if isinstance(values, np.ndarray) and values.ndim:
            return from_array(values)
        if isinstance(values, Sequence) and not isinstance(values, str | bytes):
            return from_values(list(values))
    except UnicodeError:
        raise InputError(f"{place} holds text that is not valid Unicode. Remove the broken characters.") from None
    raise InputError(f"{place} is a {type(values).__name__}. Give a list or an array, with one value a row.")
