"""Numbers as different countries write them. Only a form like 1,234 needs its neighbours to be understood."""

from collections.abc import Iterable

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


def decimal_marks(columns: Iterable[pl.Series]) -> set[str]:
    """The decimal marks that some cell uses beyond doubt."""
    marks: set[str] = set()
    for cells in columns:
        for mark in set(_OTHER) - marks:
            if (_fraction(cells, mark) & ~ambiguous(cells, mark)).any() or _grouped(cells, _OTHER[mark]).any():
                marks.add(mark)
    return marks


def groups_thousands(cells: pl.Series, mark: str) -> bool:
    return bool(_grouped(cells, mark).any())


def parse(cells: pl.Series, thousands: str = "") -> pl.Series:
    """Tidy text as Float64, null if no number. An ambiguous mark is decimal unless in `thousands`."""
    for mark in _OTHER:
        grouped = _grouped(cells, mark)
        if mark in thousands:
            grouped |= ambiguous(cells, mark)
        if grouped.any():
            cells = cells.str.replace_all(mark, "", literal=True).zip_with(grouped, cells)
    return cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _fraction(cells: pl.Series, mark: str) -> pl.Series:
    return cells.str.contains(rf"^[+-]?[0-9]*[{mark}][0-9]+{_EXPONENT}$").fill_null(False)


def _grouped(cells: pl.Series, mark: str) -> pl.Series:
    """Where `mark` can only set off thousands: it comes twice, or before the other mark."""
    group, fraction = f"([{mark}][0-9]{{3}})", f"([{_OTHER[mark]}][0-9]+)"
    return cells.str.contains(rf"^[+-]?{_LEAD}({group}{{2,}}|{group}+{fraction})$").fill_null(False)
