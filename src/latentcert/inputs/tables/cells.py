"""The cells of a table: finding its header, and reading text and numbers as people write them."""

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


@dataclass(frozen=True, eq=False)
class Grid:
    headers: list[str]
    columns: list[pl.Series]
    rows: Array | None = None
    """The number under which the user sees each row, if not 1, 2, 3 and so on."""
    delimiter: str = ""


def is_plain(cells: pl.Series) -> bool:
    """Whether each cell is one value, and not a list, a record or bytes."""
    return not (cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary))


def blank(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        return (cells.str.strip_chars() == "").fill_null(True)
    return cells.is_nan().fill_null(True) if cells.dtype.is_float() else cells.is_null()


def as_text(cells: pl.Series) -> pl.Series:
    """Plain cells as text. A whole number has no ".0", and NaN is how pandas writes a blank."""
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String)


def from_values(values: Sequence[Any]) -> pl.Series:
    """A column whose type is decided by all of its values. A mixed one becomes text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {str}:
        return pl.Series(values=values, dtype=pl.String)
    if kinds == {float}:
        return pl.Series(values=values, dtype=pl.Float64)
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if any(isinstance(value, list | tuple | Mapping) for value in values):
        # Such a column may lie unused beside ours, so only its use is refused.
        return pl.Series(values=[None if value is None else [] for value in values], dtype=pl.List(pl.Null))
    return pl.Series(values=[_written(value) for value in values], dtype=pl.String)


def from_array(values: np.ndarray[Any, Any]) -> pl.Series:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "iufb" or np.ma.isMaskedArray(values):
        return from_values((values.astype(str) if values.dtype.kind in "mM" else values).tolist())
    unusual = values.dtype.kind == "f" and values.itemsize not in (4, 8)
    return pl.Series(values=values.astype(np.float64 if unusual else values.dtype.newbyteorder("=")))


def is_missing(value: object) -> bool:
    """None, NaN, or the blank of pandas or of a masked array."""
    blanks = ("NoneType", "NAType", "NaTType", "MaskedConstant")
    return type(value).__name__ in blanks or (isinstance(value, float) and math.isnan(value))


def _written(value: object) -> str | None:
    if is_missing(value):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


IGNORED = "(ignored)"
"""A column that is renamed to this is dropped."""
_PANDAS_UNNAMED = re.compile(r"unnamed:_\d+(\.\d+)?")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def normalise(header: str) -> str:
    """Lower case, with underscores for spaces and hyphens. NumPy starts a header with "#"."""
    bare = unicodedata.normalize("NFC", header).strip().lstrip("\ufeff").removeprefix("# ")
    return "_".join(bare.lower().split()).replace("-", "_")


def is_saved_index(header: str) -> bool:
    """What pandas and polars call the row numbers of a frame that was saved with them."""
    name = normalise(header)
    return name in ("", "unnamed:_0") or bool(_PANDAS_INDEX.fullmatch(name)) or name.startswith("unnamed:_0.")


class Naming:
    """The columns that we look for, and what the user calls them."""

    def __init__(self, expected: Collection[str], columns: Mapping[str, str]) -> None:
        self._plain = {normalise(name) for name in expected if not name.endswith("*")}
        self._prefixes = tuple(normalise(name[:-1]) for name in expected if name.endswith("*"))
        self._renamed = {normalise(theirs): normalise(ours) for theirs, ours in columns.items()}

    def ours(self, header: str) -> str:
        name = normalise(header)
        return self._renamed.get(name, name)

    def matches(self, row: Sequence[str | None]) -> int:
        """How many of the expected names and patterns this row holds."""
        names = {self.ours(cell) for cell in row if cell}
        patterns = sum(any(name.startswith(prefix) for name in names) for prefix in self._prefixes)
        return len(names & self._plain) + patterns

    def likeness(self, row: Sequence[str | None]) -> tuple[int, int]:
        """Greatest for the header. With nothing recognised, the fullest row serves to name what is there."""
        matches = self.matches(row)
        filled = sum(bool(cell and cell.strip()) for cell in row)
        return matches, min(filled, 2) if matches else filled

    def apply(self, columns: Sequence[pl.Series], headers: Sequence[str], name: str) -> pl.DataFrame:
        """The columns under our names, less the empty unnamed ones and a saved index."""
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


MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")

_OTHER = {".": ",", ",": "."}
_LEAD = "[1-9][0-9]{0,2}"
_EXPONENT = "([eE][+-]?[0-9]+)?"


def tidy(cells: pl.Series) -> pl.Series:
    """Text without padding, typographic minus signs, or spaces and apostrophes between thousands."""
    cells = cells.str.strip_chars().str.replace_all("−", "-", literal=True)
    spaced = cells.str.contains(rf"^[+-]?{_LEAD}([\s'’][0-9]{{3}})+([.,][0-9]+)?$").fill_null(False)
    return cells.str.replace_all(r"[\s'’]", "").zip_with(spaced, cells) if spaced.any() else cells


def missing(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase().is_in(MISSING).fill_null(True)


def ambiguous(cells: pl.Series, mark: str) -> pl.Series:
    """Where `mark` could be a decimal mark or could set off a thousand."""
    return cells.str.contains(rf"^[+-]?{_LEAD}[{mark}][0-9]{{3}}$").fill_null(False)


def parse(cells: pl.Series, thousands: str = "") -> pl.Series:
    """Tidy text as Float64, null if no number. An ambiguous mark is decimal unless in `thousands`."""
    for mark in _OTHER:
        grouped = _grouped(cells, mark)
        if mark in thousands:
            grouped |= ambiguous(cells, mark)
        if grouped.any():
            cells = cells.str.replace_all(mark, "", literal=True).zip_with(grouped, cells)
    return cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


@dataclass(frozen=True, eq=False)
class Convention:
    """What a whole table shows of how its numbers are written."""

    table: pl.DataFrame
    delimiter: str

    @cached_property
    def points_are_decimal(self) -> bool:
        """Whether 1.234 is beyond doubt: nothing suggests a country that writes a thousand so."""
        if self.delimiter in ("", ","):
            return True
        return not any(cells.str.contains(",", literal=True).any() for cells in self.table)

    def means_thousand(self, cells: pl.Series, mark: str) -> bool | None:
        """Settles forms like 1,234 by the rest of the column, or else of the table. None if nothing does."""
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
        return _decimal_marks(tidy(cells) for cells in self.table if cells.dtype == pl.String)


def _decimal_marks(columns: Iterable[pl.Series]) -> set[str]:
    """The decimal marks that some cell uses beyond doubt."""
    marks: set[str] = set()
    for cells in columns:
        for mark in set(_OTHER) - marks:
            if (_fraction(cells, mark) & ~ambiguous(cells, mark)).any() or _grouped(cells, _OTHER[mark]).any():
                marks.add(mark)
    return marks


def _fraction(cells: pl.Series, mark: str) -> pl.Series:
    return cells.str.contains(rf"^[+-]?[0-9]*[{mark}][0-9]+{_EXPONENT}$").fill_null(False)


def _grouped(cells: pl.Series, mark: str) -> pl.Series:
    """Where `mark` can only set off thousands: it comes twice, or before the other mark."""
    group, fraction = f"([{mark}][0-9]{{3}})", f"([{_OTHER[mark]}][0-9]+)"
    return cells.str.contains(rf"^[+-]?{_LEAD}({group}{{2,}}|{group}+{fraction})$").fill_null(False)
