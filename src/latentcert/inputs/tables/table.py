"""Reading a user's table, from a file or from memory, and its columns as text, numbers or truth values."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NoReturn

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError, suggestion
from latentcert.inputs import files
from latentcert.inputs.arrays import SUFFIXES as ARRAY_SUFFIXES
from latentcert.inputs.tables.cells import (
    Grid,
    Naming,
    NumberFormat,
    ambiguous,
    as_text,
    blank,
    from_values,
    is_plain,
    marked_missing,
    parse_numbers,
    tidy_numbers,
)
from latentcert.inputs.tables.formats import read_delimited, read_json_lines, read_memory, read_parquet, read_workbook

# With the words of German, French, Spanish and Dutch spreadsheets.
_TRUE = ("true", "t", "yes", "y", "on", "1", "wahr", "ja", "vrai", "oui", "verdadero", "waar")
_FALSE = ("false", "f", "no", "n", "off", "0", "falsch", "nein", "faux", "non", "falso", "onwaar")
_POINT_ZERO = r"^(-?[0-9]+)[.,]0+$"
_INVISIBLE = "[\u200b\u2060\ufeff]"
_ODD_SPACE = "[\u00a0\u2007\u202f\u200b\u2060\ufeff]"
_CHARACTERS_SHOWN = 60
_NOT_TABLES = (*ARRAY_SUFFIXES, ".xls", ".ods", ".pkl", ".gz", ".zip", ".feather")
_TOTALS = ("total", "totals", "grand total", "summe", "gesamt")


@dataclass(frozen=True, eq=False)
class Table:
    """A user's table under our column names. Its methods convert a column, or refuse it with the row at fault."""

    name: str
    cells: pl.DataFrame
    rows: Array
    """The number under which the user sees each row."""
    delimiter: str = ""
    """Empty unless the table was delimited text."""
    headers: Sequence[str] = ()
    """The names that the user wrote, those of ignored columns too."""

    @property
    def columns(self) -> list[str]:
        """The names of the table's columns, in their order in the file."""
        return self.cells.columns

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, column: str) -> bool:
        """Whether the table has a column of this name."""
        return column in self._by_name

    def starting(self, prefix: str) -> list[str]:
        """The names of the columns that start with a prefix, in natural order: x2 before x10."""
        return sorted((column for column in self.columns if column.startswith(prefix)), key=natural)

    def require(self, *columns: str) -> None:
        """Refuse the table if it lacks one of these columns, and suggest the nearest name."""
        for column in columns:
            if not self.has(column):
                raise InputError(
                    f'{self.name} has no column "{column}". {suggestion(column, self.columns)} '
                    f'Rename yours, or map it with the setting columns = {{ "your name" = "{column}" }}.'
                )

    def place(self, index: int) -> str:
        """Where a row stands, for messages, such as "data.csv, row 12". `index` counts from 0."""
        return f"{self.name}, row {self.rows[index]}"

    def text(self, column: str, *, required: bool = False, verbatim: bool = False) -> pl.Series:
        """A column as text, null where empty. It is trimmed unless `verbatim`; `required` refuses an empty cell."""
        cells = as_text(self._column(column))
        if not verbatim:
            # Some systems save é as two characters. A name must match itself across files.
            cells = cells.str.strip_chars().str.normalize("NFC")
        cells = _nulled(cells, cells == "")
        if required and cells.has_nulls():
            self._refuse(column, cells.is_null(), "")
        return cells

    def names(self, column: str) -> pl.Series:
        """A column of identifiers as text, without what differs between ways of saving it."""
        return _as_names(self.text(column))

    def ids(self, *columns: str) -> list[pl.Series]:
        """Columns that refer to one another, such as id and parent, as text in which one thing has one name.

        "3.0" matches "3". Where a later column has no blanks, a marker such as NA is one, unless the first has it as a
        name.
        """
        ids = [self.text(column) for column in columns]
        for position, cells in enumerate(ids[1:], start=1):
            if not cells.has_nulls() and (marked := marked_missing(cells)).any():
                ids[position] = _nulled(cells, marked & ~_among(cells, ids[0]))
        joined = _as_names(pl.concat(ids))
        ids = [joined.slice(place * len(self), len(self)).alias(column) for place, column in enumerate(columns)]
        for position, cells in enumerate(ids):
            if len(ids) > 1 and cells.str.contains(_POINT_ZERO).all():
                others = pl.concat(ids[:position] + ids[position + 1 :])
                whole = cells.str.replace(_POINT_ZERO, "${1}")
                if not _among(cells, others).any() and _among(whole, others).any():
                    ids[position] = whole
        return ids

    def numbers(self, columns: Sequence[str], *, finite: bool = True) -> Floats:
        """Columns as floats, (rows, columns). A missing or infinite value is refused if `finite`, and is else NaN."""
        values = np.empty((len(self), len(columns)))
        for position, column in enumerate(columns):
            numbers = self._floats(column).to_numpy()
            absent = ~np.isfinite(numbers)
            if finite and absent.any():
                self._refuse(column, absent, "is not a finite number. Correct it, or remove the row.")
            values[:, position] = np.where(absent, np.nan, numbers)
        return values

    def integers(self, column: str) -> Array:
        """A column as int64. Refuses a cell that is no whole number, or too large to be exact."""
        cells = self._column(column)
        if cells.dtype == pl.String or cells.dtype.is_integer():
            exact = cells.cast(pl.Int64, strict=False)
            if not exact.has_nulls():
                return exact.to_numpy(writable=True)
        values = self.numbers([column])[:, 0]
        if (broken := values != np.round(values)).any():
            self._refuse(column, broken, "is not a whole number. Correct it.")
        if (huge := np.abs(values) > 2**53).any():
            self._refuse(column, huge, "is too large to be held exactly. Use smaller numbers.")
        return values.astype(np.int64)

    def booleans(self, column: str, *, empty: bool | None = None) -> Array:
        """A column as booleans, from words such as true, yes or 1. Refuses any other cell, unless `empty` fills it."""
        words = self.text(column).str.to_lowercase().str.replace(_POINT_ZERO, "${1}")
        words = words if empty is None else words.fill_null(str(empty).lower())
        known = words.is_in(_TRUE + _FALSE).fill_null(False)
        if not known.all():
            self._refuse(column, ~known, "is neither true nor false. Write true or false, or 1 or 0.")
        return words.is_in(_TRUE).to_numpy(writable=True)

    def is_numeric(self, column: str) -> bool:
        """Whether most of a column's filled cells are numbers, so that one typing slip does not hide a feature."""
        self.require(column)
        cells = self._by_name[column]
        if cells.dtype != pl.String:
            return cells.dtype.is_numeric() and not blank(cells).all()
        if cells.cast(pl.Float64, strict=False).is_finite().sum() > len(cells) / 2:
            return True
        filled = cells.filter(~marked_missing(cells))
        return parse_numbers(tidy_numbers(filled)).count() > len(filled) / 2

    @cached_property
    def _by_name(self) -> dict[str, pl.Series]:
        """The table's columns by name, for quick look-up in a wide table."""
        return self.cells.to_dict()

    @cached_property
    def _number_format(self) -> NumberFormat:
        """What the whole table shows of its decimal marks and thousands separators."""
        return NumberFormat(self.cells, self.delimiter)

    def _column(self, column: str) -> pl.Series:
        """A column as it was read. Refuses one that is absent, or holds lists or objects."""
        self.require(column)
        cells = self._by_name[column]
        if not is_plain(cells):
            raise InputError(f'{self.name}: the column "{column}" holds lists or objects. Give each value a column.')
        return cells

    def _floats(self, column: str) -> pl.Series:
        """A column as floats, null where missing. Refuses text that is no number."""
        cells = self._column(column)
        if cells.dtype.is_numeric():
            return cells.cast(pl.Float64)
        cells = as_text(cells)
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() == cells.null_count() and self._number_format.points_are_decimal:
            return values
        cells = tidy_numbers(cells)
        values = parse_numbers(cells, "".join(m for m in ".," if self._means_thousand(column, cells, m)))
        if values.has_nulls() and (wrong := values.is_null() & ~marked_missing(cells)).any():
            self._refuse(column, wrong, "is not a number. Write it like -1.5, with no unit or remark.")
        return values

    def _means_thousand(self, column: str, cells: pl.Series, mark: str) -> bool:
        """Whether `mark` separates thousands in a column. Refuses a cell like 1,234 if nothing settles that."""
        doubtful = ambiguous(cells, mark)
        if not doubtful.any():
            return False
        if (thousand := self._number_format.means_thousand(cells, mark)) is None:
            shown = cells.filter(doubtful)[0]
            self._refuse(
                column,
                doubtful,
                f"could mean {shown.replace(mark, '')} or {shown.replace(mark, '.')}. "
                "Save the table with decimal points throughout, and without thousands separators.",
            )
        return thousand

    def _refuse(self, column: str, wrong: pl.Series | Array, complaint: str) -> NoReturn:
        """Raise an `InputError` that quotes the first of a column's `wrong` cells, with its row and the complaint."""
        indices = np.flatnonzero(np.asarray(wrong))
        index = int(indices[0])
        value = self._by_name[column][index]
        shown = "" if value is None else str(value).strip()
        if len(shown) > _CHARACTERS_SHOWN:
            shown = shown[:_CHARACTERS_SHOWN] + "…"
        fault = f'"{shown}" in the column "{column}" {complaint}'
        if not shown or not complaint:
            fault = f'the column "{column}" is empty. Fill it in, or remove the row.'
        count = f" {len(indices):,} rows are affected." if len(indices) > 1 else ""
        raise InputError(f"{self.place(index)}: {fault}{count}")


def read_table(
    origin: object,
    name: str,
    *,
    expected: Collection[str],
    columns: Mapping[str, str] = MappingProxyType({}),
    encoding: str | None = None,
) -> Table:
    """Read the table at a path or in memory, which messages call `name`.

    `expected` holds our column names, plain or as a pattern like "action_*", and finds the header. `columns` maps the
    user's names to ours. `encoding` is that of a text file, where the user names one.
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
    table = Table(name, cells, rows, grid.delimiter, grid.headers)
    _check_cell_lengths(table)
    if grid.rows is not None:
        _check_no_totals(table)
    return table


def natural(column: str) -> tuple[list[str | int], str]:
    """A sort key that orders the digits within names by their value: x2 before x10."""
    parts = re.split(r"([0-9]+)", column)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], column


def _nulled(cells: pl.Series, unwanted: pl.Series) -> pl.Series:
    """A column with its `unwanted` cells set to null."""
    if not unwanted.any():
        return cells
    return pl.select(pl.when(~unwanted).then(cells).alias(cells.name)).to_series()


def _as_names(cells: pl.Series) -> pl.Series:
    """Identifiers with plain spaces. If all are whole numbers, "12.0", "1 200" and "1.2e+1" become plain digits."""
    if cells.str.contains(_ODD_SPACE).any():
        cells = cells.str.replace_all(_INVISIBLE, "").str.replace_all(_ODD_SPACE, " ").str.strip_chars()
    are_digits = cells.str.contains(r"^-?[0-9]+$")
    if are_digits.all() or not cells.str.contains(r"^-?[0-9][0-9 .,'’]*([eE]\+[0-9]+)?$").all():
        return cells
    # Beside 999, the cell 1.000 is a thousand.
    thousands = "".join(mark for mark in ".," if are_digits.any() and ambiguous(cells, mark).any())
    numbers = parse_numbers(tidy_numbers(cells), thousands)
    if numbers.null_count() > cells.null_count() or not ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all():
        return cells
    return cells.zip_with(are_digits.fill_null(True), numbers.cast(pl.Int64).cast(pl.String))


def _among(cells: pl.Series, others: pl.Series) -> pl.Series:
    """Which cells of a column hold a value that also occurs in `others`."""
    return cells.is_in(others.drop_nulls().implode()).fill_null(False)


def _read_file(path: Path, name: str, naming: Naming, encoding: str | None) -> Grid:
    """Read a table's file in the format that its extension names. An unknown extension means delimited text."""
    files.check_file(path)
    suffix = path.suffix.lower()
    if suffix in _NOT_TABLES:
        raise InputError(f"{name}: a {suffix} file is not read as a table. Use CSV, TSV, Parquet, JSON Lines or xlsx.")
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, name)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, name, naming)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(path, name, encoding)
    return read_delimited(path, name, naming, encoding)


def _simplified(cells: pl.Series) -> pl.Series:
    """Convert a column of categories, bytes or Python objects to the plain values that they stand for."""
    if cells.dtype in (pl.Categorical, pl.Enum, pl.Null):
        return cells.cast(pl.String)
    return from_values(cells.to_list()) if cells.dtype in (pl.Binary, pl.Object) else cells


def _empty_rows(cells: pl.DataFrame) -> pl.Series:
    """Which rows of a frame are blank in every column."""
    empty = pl.repeat(True, cells.height, eager=True)
    for column in cells:
        empty &= blank(column)
        if not empty.any():
            break
    return empty


def _repeated_headers(cells: pl.DataFrame, headers: list[str], naming: Naming) -> pl.Series:
    """Which rows of a frame repeat its header, as happens when files are joined end to end."""
    written = {naming.ours(header): header for header in headers}
    repeated = pl.repeat(cells.width > 1, cells.height, eager=True)
    for column in cells:
        if not repeated.any():
            break
        same = column.dtype == pl.String and column.str.strip_prefix("\ufeff").eq_missing(written[column.name])
        repeated &= same
    return repeated


def _check_no_totals(table: Table) -> None:
    """Refuse a table whose last row is labelled as a total, since it would pass for one more observation."""
    labels = table.cells.to_series(0)
    label = labels[-1]
    if isinstance(label, str) and label.strip(" :").lower() in _TOTALS and (labels == label).sum() == 1:
        raise InputError(
            f'{table.place(len(table) - 1)}: "{label}" looks like a row of sums. '
            "Delete the row or, if it is data, move it up."
        )


def _check_cell_lengths(table: Table) -> None:
    """Refuse a table with a text cell that is longer than the limit."""
    for column in table.cells:
        if column.dtype == pl.String and (long := column.str.len_chars() > files.CELL_CHARACTERS).any():
            raise InputError(
                f'{table.place(long.arg_true()[0])}: the cell in "{column.name}" is longer than the limit of '
                f"{files.CELL_CHARACTERS:,} characters. Shorten it."
            )
