"""Tables that are not delimited text: workbooks, Parquet, JSON Lines, and frames or lists in memory."""

import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from latentcert.errors import InputError, listed
from latentcert.inputs import files as limits
from latentcert.inputs.files import check_archive, read_utf8
from latentcert.inputs.in_memory import comes_from, from_tensor
from latentcert.inputs.tables.cells import Grid, Naming, as_text, from_array, from_values, normalise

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


def read_parquet(path: Path, name: str) -> Grid:
    size = limits.check_file(path)
    try:
        # Given an open file, polars cannot take its name for a pattern or an address.
        with path.open("rb") as stream:
            scan = pl.scan_parquet(stream)
            check_extent(scan.select(pl.len()).collect().item(), len(scan.collect_schema()), size, name)
            frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet ({limits.first_line(error)}). Copy or save it again."
        ) from None
    return Grid(frame.columns, frame.get_columns())


def check_extent(rows: int, columns: int, size: int, name: str) -> None:
    """The limit grows with the file, so that a large table of real measurements is never refused."""
    limits.check_columns(columns, name)
    allowed = max(limits.PARQUET_CELLS, limits.PACKING_RATIO * size)
    if rows * columns > allowed:
        raise InputError(
            f"{name} has {rows:,} rows and {columns:,} columns; the limit for a file of {limits.amount(size)} is "
            f"{allowed:,} cells. Keep only the rows and columns that the study needs."
        )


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
