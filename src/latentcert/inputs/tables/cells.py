"""Interpreting a table's cells, whatever its format: column names, blanks, and numbers as people write them."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.files import check_columns

IGNORED = "(ignored)"
"""A column that is renamed to this is dropped."""

_PANDAS_UNNAMED = re.compile(r"unnamed:_\d+(\.\d+)?")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_MISSING_MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_OTHER_MARK = {".": ",", ",": "."}
_LEADING_DIGITS = "[1-9][0-9]{0,2}"
_EXPONENT = "([eE][+-]?[0-9]+)?"


@dataclass(frozen=True, eq=False)
class Grid:
    """A table as its file has it, before its columns are renamed and its empty rows dropped."""

    headers: list[str]
    columns: list[pl.Series]
    rows: Array | None = None
    """The number under which the user sees each row, if not 1, 2, 3 and so on."""
    delimiter: str = ""
    """What separated the cells, if the table was delimited text."""


class Naming:
    """Matches a table's headers to the column names that a source expects, through the user's renamings."""

    def __init__(self, expected: Collection[str], columns: Mapping[str, str]) -> None:
        self._plain = {normalise(name) for name in expected if not name.endswith("*")}
        self._prefixes = tuple(normalise(name[:-1]) for name in expected if name.endswith("*"))
        self._renamed = {normalise(theirs): normalise(ours) for theirs, ours in columns.items()}

    def ours(self, header: str) -> str:
        """The name that a header stands for, once it is normalised and the user's renaming is applied."""
        name = normalise(header)
        return self._renamed.get(name, name)

    def matches(self, row: Sequence[str | None]) -> int:
        """How many of the expected column names and patterns a row of cells holds."""
        names = {self.ours(cell) for cell in row if cell}
        patterns = sum(any(name.startswith(prefix) for name in names) for prefix in self._prefixes)
        return len(names & self._plain) + patterns

    def likeness(self, row: Sequence[str | None]) -> tuple[int, int]:
        """A sort key for how much a row looks like the header: by its expected names, then by its filled cells."""
        matches = self.matches(row)
        filled = sum(bool(cell and cell.strip()) for cell in row)
        return matches, min(filled, 2) if matches else filled

    def apply(self, columns: Sequence[pl.Series], headers: Sequence[str], name: str) -> pl.DataFrame:
        """Make a frame of the columns under our names, without ignored columns, empty unnamed ones or a saved index."""
        check_columns(len(headers), name)
        kept: dict[str, pl.Series] = {}
        written: dict[str, str] = {}
        for position, (header, cells) in enumerate(zip(headers, columns, strict=True), start=1):
            ours = self.ours(header)
            if ours == IGNORED or _PANDAS_INDEX.fullmatch(ours):
                continue
            if not ours or _PANDAS_UNNAMED.fullmatch(ours):
                if kept and not (empty := blank(cells)).all():
                    raise InputError(
                        f'{name}: column {position} holds "{cells.filter(~empty)[0]}" but has no header. '
                        "Name the column or delete it."
                    )
                continue
            if ours in kept:
                raise InputError(
                    f'{name}: the columns "{written[ours]}" and "{header}" both mean "{ours}". Rename or delete one.'
                )
            kept[ours], written[ours] = cells, header
        return pl.DataFrame(kept)


def normalise(header: str) -> str:
    """A header in lower case, with underscores for spaces and hyphens, and without NumPy's leading "# "."""
    bare = unicodedata.normalize("NFC", header).strip().lstrip("\ufeff").removeprefix("# ")
    return "_".join(bare.lower().split()).replace("-", "_")


def is_saved_index(header: str) -> bool:
    """Whether a header is one that pandas or polars gives to a frame's saved row numbers, such as "Unnamed: 0"."""
    name = normalise(header)
    return name in ("", "unnamed:_0") or bool(_PANDAS_INDEX.fullmatch(name)) or name.startswith("unnamed:_0.")


def is_plain(cells: pl.Series) -> bool:
    """Whether each cell of a column is one value, and not a list, a record or bytes."""
    return not (cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary))


def blank(cells: pl.Series) -> pl.Series:
    """Which cells of a column are null, NaN or only white space."""
    if cells.dtype == pl.String:
        return (cells.str.strip_chars() == "").fill_null(True)
    return cells.is_nan().fill_null(True) if cells.dtype.is_float() else cells.is_null()


def as_text(cells: pl.Series) -> pl.Series:
    """Convert a column to text. A whole number has no ".0", and NaN, which is pandas' blank, becomes null."""
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String)


def from_values(values: Sequence[Any]) -> pl.Series:
    """Make a column from Python values. It is floats if all of them are, and else text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {str}:
        return pl.Series(values=values, dtype=pl.String)
    if kinds == {float}:
        return pl.Series(values=values, dtype=pl.Float64)
    if (vectors := _from_vectors(values)) is not None:
        return vectors
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if any(isinstance(value, list | tuple | Mapping) for value in values):
        # Such a column may lie unused beside ours, so only its use is refused.
        return pl.Series(values=[None if value is None else [] for value in values], dtype=pl.List(pl.Null))
    return pl.Series(values=[_cell_text(value) for value in values], dtype=pl.String)


def _from_vectors(values: Sequence[Any]) -> pl.Series | None:
    """A column of lists, if the values that are not missing are all vectors of numbers, of one length."""
    filled = [row for row, value in enumerate(values) if not is_missing(value)]
    if not filled or not all(
        isinstance(values[row], list | tuple) or getattr(values[row], "ndim", 0) for row in filled
    ):
        return None
    try:
        vectors = np.stack([np.ravel(values[row]) for row in filled])
    except (ValueError, TypeError, RuntimeError):
        return None
    if vectors.dtype.kind not in "iuf" or vectors.itemsize < 4 * (vectors.dtype.kind == "f") or not vectors.size:
        return None
    places = pl.repeat(None, len(values), dtype=pl.Int64, eager=True).scatter(filled, range(len(filled)))
    return pl.Series(vectors).arr.to_list().gather(places)


def from_array(values: np.ndarray[Any, Any]) -> pl.Series:
    """Make a column from a NumPy array. Numbers and booleans stay such, and dates become text."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "iufb" or np.ma.isMaskedArray(values):
        return from_values((values.astype(str) if values.dtype.kind in "mM" else values).tolist())
    unusual = values.dtype.kind == "f" and values.itemsize not in (4, 8)
    return pl.Series(values=values.astype(np.float64 if unusual else values.dtype.newbyteorder("=")))


def is_missing(value: object) -> bool:
    """Whether a Python value is None, NaN, or the blank of pandas or of a masked array."""
    blanks = ("NoneType", "NAType", "NaTType", "MaskedConstant")
    return type(value).__name__ in blanks or (isinstance(value, float) and math.isnan(value))


def _cell_text(value: object) -> str | None:
    """A Python value as the text of a cell, or None if it is missing."""
    if is_missing(value):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def tidy_numbers(cells: pl.Series) -> pl.Series:
    """Strip a text column of padding, typographic minus signs, and spaces or apostrophes between thousands."""
    cells = cells.str.strip_chars().str.replace_all("−", "-", literal=True)
    spaced = cells.str.contains(rf"^[+-]?{_LEADING_DIGITS}([\s'’][0-9]{{3}})+([.,][0-9]+)?$").fill_null(False)
    return cells.str.replace_all(r"[\s'’]", "").zip_with(spaced, cells) if spaced.any() else cells


def marked_missing(cells: pl.Series) -> pl.Series:
    """Which cells of a text column are empty, or hold a marker such as NA or null."""
    return cells.str.strip_chars().str.to_lowercase().is_in(_MISSING_MARKERS).fill_null(True)


def ambiguous(cells: pl.Series, mark: str) -> pl.Series:
    """Which cells are like "1,234", where `mark` could be a decimal mark or a thousands separator."""
    return cells.str.contains(rf"^[+-]?{_LEADING_DIGITS}[{mark}][0-9]{{3}}$").fill_null(False)


def parse_numbers(cells: pl.Series, thousands: str = "") -> pl.Series:
    """Parse tidied text as floats, null where it is no number. An ambiguous mark is decimal unless in `thousands`."""
    for mark in _OTHER_MARK:
        grouped = _grouped(cells, mark)
        if mark in thousands:
            grouped |= ambiguous(cells, mark)
        if grouped.any():
            cells = cells.str.replace_all(mark, "", literal=True).zip_with(grouped, cells)
    return cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


@dataclass(frozen=True, eq=False)
class NumberFormat:
    """The evidence in a whole table on whether "." and "," are decimal marks or thousands separators."""

    table: pl.DataFrame
    delimiter: str

    @cached_property
    def points_are_decimal(self) -> bool:
        """Whether 1.234 can only be a decimal, because nothing in the table suggests decimal commas."""
        if self.delimiter in ("", ","):
            return True
        return not any(cells.str.contains(",", literal=True).any() for cells in self.table)

    def means_thousand(self, cells: pl.Series, mark: str) -> bool | None:
        """Whether `mark` separates thousands in a column's cells like 1,234. None if nothing in the table tells."""
        marks = _decimal_marks([cells])
        if len(marks) == 1 and _grouped(cells, mark).any():
            return True
        if marks:
            decimal = marks == {mark}
        elif mark == ".":
            decimal = self.points_are_decimal or self._marks != {","}
        elif self._marks:
            decimal = self._marks == {","}
        else:
            # Semicolons come with decimal commas, but 999 beside 1,000 still looks like counting.
            decimal = self.delimiter == ";" and not cells.str.contains(r"^[+-]?[0-9]{3}$").any()
        return False if decimal else None

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the table's text columns use beyond doubt."""
        return _decimal_marks(tidy_numbers(cells) for cells in self.table if cells.dtype == pl.String)


def _decimal_marks(columns: Iterable[pl.Series]) -> set[str]:
    """Which of "." and "," some cell of these columns uses, beyond doubt, as its decimal mark."""
    marks: set[str] = set()
    for cells in columns:
        for mark in set(_OTHER_MARK) - marks:
            if (_fraction(cells, mark) & ~ambiguous(cells, mark)).any() or _grouped(cells, _OTHER_MARK[mark]).any():
                marks.add(mark)
    return marks


def _fraction(cells: pl.Series, mark: str) -> pl.Series:
    """Which cells are a number with decimals after `mark`, such as 1,5 for a comma. Whole numbers are not."""
    return cells.str.contains(rf"^[+-]?[0-9]*[{mark}][0-9]+{_EXPONENT}$").fill_null(False)


def _grouped(cells: pl.Series, mark: str) -> pl.Series:
    """Which cells use `mark` as a thousands separator beyond doubt: it comes twice, or before the other mark."""
    group, fraction = f"([{mark}][0-9]{{3}})", f"([{_OTHER_MARK[mark]}][0-9]+)"
    return cells.str.contains(rf"^[+-]?{_LEADING_DIGITS}({group}{{2,}}|{group}+{fraction})$").fill_null(False)
