"""The sheet of an xlsx workbook that holds our columns."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from latentcert.readers import limits
from latentcert.readers.archives import check_archive
from latentcert.readers.cells import as_text
from latentcert.readers.grid import Grid
from latentcert.readers.headers import Naming, normalise
from latentcert.schema.errors import InputError, listed

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]{1,10})"[^>/]*>')
_ADVICE = "Save the sheet as CSV."


def read_workbook(path: Path, name: str, naming: Naming) -> Grid:
    size = limits.check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, size, limits.WORKBOOK_UNPACKED_BYTES, name, _ADVICE)
            for member in archive.namelist():
                if "worksheets/" in member:
                    _check_extent(archive, member, name)
        book = fastexcel.read_excel(path.read_bytes())
        sheet, header, cells = _choose_sheet(book, name, naming)
        numbers = _load(book, sheet, "float")
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        fastexcel.FastExcelError,
    ) as error:
        raise InputError(
            f"{name} cannot be read as an xlsx workbook ({limits.first_line(error)}). "
            "Save it again as xlsx without a password, or as CSV."
        ) from None
    columns = [_exact(text, values)[header + 1 :] for text, values in zip(cells, numbers, strict=True)]
    return Grid([cell or "" for cell in cells.row(header)], columns, np.arange(header + 1, cells.height) + 1)


def _check_extent(archive: zipfile.ZipFile, member: str, name: str) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell far away could fill the memory."""
    rows = columns = 0
    block = b""
    with archive.open(member) as stream:
        while fresh := stream.read(2**22):
            block = block[-256:] + fresh
            if found := _FILLED_CELL.findall(block):
                rows = max(rows, *(int(row) for _, row in found))
                columns = max(columns, *map(_column_number, {letters for letters, _ in found}))
            if rows * columns > limits.SHEET_CELLS:
                raise InputError(
                    f"{name}: a sheet spans {rows:,} rows and {columns:,} columns; the limit is "
                    f"{limits.SHEET_CELLS:,} cells. Delete stray cells, or save the sheet as CSV."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _load(book: Any, sheet: str, dtype: str) -> pl.DataFrame:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()


def _choose_sheet(book: Any, name: str, naming: Naming) -> tuple[str, int, pl.DataFrame]:
    """The sheet whose header is most like ours, the index of that header, and the sheet's cells as text."""
    candidates: dict[tuple[int, bool, bool], list[tuple[str, int, pl.DataFrame]]] = {}
    for sheet in book.sheet_names:
        loaded = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="string")
        if loaded.width == 0:
            continue
        cells = loaded.to_polars()
        head = cells.head(limits.TITLE_ROWS + 1).rows()
        likeness = [naming.likeness(row) for row in head]
        header = likeness.index(max(likeness))
        namesake = normalise(sheet) == normalise(Path(name).stem)
        rank = (likeness[header][0], loaded.visible == "visible", namesake)
        candidates.setdefault(rank, []).append((sheet, header, cells))
    if not candidates:
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    best = max(candidates)
    if best[0] and len(candidates[best]) > 1:
        raise InputError(
            f"{name}: the sheets {listed([sheet for sheet, _, _ in candidates[best]])} fit equally well. "
            "Save the one you mean as a file of its own."
        )
    return candidates[best][0]


def _exact(text: pl.Series, values: pl.Series) -> pl.Series:
    """As text, a numeric cell comes rounded to nine decimals; as a number, "007" comes as 7."""
    rounded = (text.cast(pl.Float64, strict=False) != values).fill_null(False)
    return as_text(values).zip_with(rounded, text)
