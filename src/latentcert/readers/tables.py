"""Reading a user's table, from a file or from memory."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType

import numpy as np
import polars as pl

from latentcert.readers import hdf5, limits
from latentcert.readers.cells import blank, from_values
from latentcert.readers.delimited import read_delimited
from latentcert.readers.grid import Grid
from latentcert.readers.headers import Naming
from latentcert.readers.parquet import read_parquet
from latentcert.readers.records import read_json_lines, read_memory
from latentcert.readers.table import Table
from latentcert.readers.workbook import read_workbook
from latentcert.schema.errors import InputError

_NO_TABLES = (
    ".xls",
    ".ods",
    ".npy",
    ".npz",
    ".pt",
    ".pth",
    ".safetensors",
    ".pkl",
    ".gz",
    ".zip",
    ".feather",
    *hdf5.SUFFIXES,
)
_TOTALS = ("total", "totals", "grand total", "summe", "gesamt")


def read_table(
    origin: object,
    name: str,
    *,
    expected: Collection[str],
    columns: Mapping[str, str] = MappingProxyType({}),
    encoding: str | None = None,
) -> Table:
    """The table at a path or in memory, which messages call `name`.

    `expected` holds our column names, plain or as a pattern like "action_*", and finds the header.
    `columns` maps the user's names to ours. `encoding` is that of a text file, where the user names one.
    """
    naming = Naming(expected, columns)
    if isinstance(origin, str | os.PathLike):
        grid = _read_file(Path(origin), name, naming, encoding)
    else:
        grid = read_memory(origin, name, naming)
    cells = naming.apply([_simplified(column) for column in grid.columns], grid.headers, name)
    if cells.width == 0:
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    rows = np.arange(1, cells.height + 1) if grid.rows is None else grid.rows
    unwanted = _empty_rows(cells) | _repeated_headers(cells, grid.headers, naming)
    if unwanted.any():
        cells, rows = cells.filter(~unwanted), rows[~unwanted.to_numpy()]
    if cells.height == 0:
        raise InputError(f"{name} has a header but no rows. Add the data below it.")
    table = Table(name, cells, rows, grid.delimiter)
    _check_cell_lengths(table)
    if grid.rows is not None:
        _check_no_totals(table)
    return table


def _read_file(path: Path, name: str, naming: Naming, encoding: str | None) -> Grid:
    limits.check_file(path)
    suffix = path.suffix.lower()
    if suffix in _NO_TABLES:
        raise InputError(f"{name}: a {suffix} file is not read as a table. Use CSV, TSV, Parquet, JSON Lines or xlsx.")
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, name)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, name, naming)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(path, name, encoding)
    return read_delimited(path, name, naming, encoding)


def _simplified(cells: pl.Series) -> pl.Series:
    """Categories, bytes and Python objects as the values they stand for."""
    if cells.dtype in (pl.Categorical, pl.Enum, pl.Null):
        return cells.cast(pl.String)
    return from_values(cells.to_list()) if cells.dtype in (pl.Binary, pl.Object) else cells


def _empty_rows(cells: pl.DataFrame) -> pl.Series:
    empty = pl.repeat(True, cells.height, eager=True)
    for column in cells:
        empty &= blank(column)
        if not empty.any():
            break
    return empty


def _repeated_headers(cells: pl.DataFrame, headers: list[str], naming: Naming) -> pl.Series:
    """Joining files end to end leaves their headers among the rows."""
    written = {naming.ours(header): header for header in headers}
    repeated = pl.repeat(cells.width > 1, cells.height, eager=True)
    for column in cells:
        if not repeated.any():
            break
        same = column.dtype == pl.String and column.str.strip_prefix("\ufeff").eq_missing(written[column.name])
        repeated &= same
    return repeated


def _check_no_totals(table: Table) -> None:
    """A spreadsheet's closing row of sums would pass for one more observation."""
    labels = table.cells.to_series(0)
    label = labels[-1]
    if isinstance(label, str) and label.strip(" :").lower() in _TOTALS and (labels == label).sum() == 1:
        raise InputError(
            f'{table.place(len(table) - 1)}: "{label}" looks like a row of sums. '
            "Delete the row or, if it is data, move it up."
        )


def _check_cell_lengths(table: Table) -> None:
    for column in table.cells:
        if column.dtype == pl.String and (long := column.str.len_chars() > limits.CELL_CHARACTERS).any():
            raise InputError(
                f'{table.place(long.arg_true()[0])}: the cell in "{column.name}" is longer than the limit of '
                f"{limits.CELL_CHARACTERS:,} characters. Shorten it."
            )
