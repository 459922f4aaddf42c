"""Numbers as different countries write them. Only a form like 1,234 needs its neighbours to be understood."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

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
