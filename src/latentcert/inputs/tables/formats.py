"""Reading each format of table into a `Grid`: delimited text, xlsx, Parquet, JSON Lines, and objects in memory."""

import csv
import io
import itertools
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from latentcert.errors import InputError, listed
from latentcert.inputs import files
from latentcert.inputs.in_memory import comes_from, from_tensor
from latentcert.inputs.tables.cells import Grid, Naming, as_text, from_array, from_values, normalise

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++')
_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([\t -~])"?[,;\t]*\n', re.IGNORECASE)
_HEAD_BYTES = 2**23
_HEADER_LINES = 8
_BATCH_CELLS = 2**20


@dataclass(frozen=True)
class _Dialect:
    """How a delimited file is laid out. Lines are numbered from 1."""

    delimiter: str
    padded: bool
    """Whether spaces follow each delimiter, and are no part of the cell."""
    headers: list[str]
    header_line: int
    body_line: int


def read_delimited(path: Path, name: str, naming: Naming, encoding: str | None) -> Grid:
    """Read a CSV, TSV or other delimited text file, with every cell as text."""
    data = files.read_utf8(path, files.TABLE_BYTES, "Save it as Parquet.", encoding).removesuffix(b"\x1a")
    # The csv module's own limit on a cell is process-wide, and too small for a long prompt.
    previous = csv.field_size_limit(files.CELL_CHARACTERS)
    try:
        dialect = _find_dialect(data, name, naming)
        return _read_with_polars(data, dialect) or _read_row_by_row(data, dialect, name)
    finally:
        csv.field_size_limit(previous)


def _find_dialect(data: bytes, name: str, naming: Naming) -> _Dialect:
    """Find the header line and delimiter of a text table: the pair that yields most of the expected column names."""
    head = itertools.islice(io.BytesIO(data[:_HEAD_BYTES]), files.TITLE_ROWS + _HEADER_LINES)
    lines = [line.decode(errors="replace") for line in head]
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None

    def best(delimiters: str) -> _Dialect | None:
        """The dialect with one of these delimiters whose header fits best, or None for an empty file."""
        dialects = (
            _dialect_at(lines, index, delimiter)
            for index in range(bool(declared), min(len(lines), files.TITLE_ROWS + 1))
            for delimiter in delimiters
            if lines[index].strip()
        )
        return max(dialects, key=lambda dialect: naming.likeness(dialect.headers), default=None)

    dialect = best(declared[1] if declared else _DELIMITERS)
    if dialect is None:
        raise InputError(f"{name} is empty. It needs a header and at least one row.")
    if len(dialect.headers) == 1 and not naming.matches(dialect.headers):
        spaced = best(" ")
        if spaced and naming.matches(spaced.headers):
            dialect = spaced
    files.check_columns(len(dialect.headers), name)
    return dialect


def _dialect_at(lines: list[str], index: int, delimiter: str) -> _Dialect:
    """The dialect that a text table would have if line `index`, from 0, were its header, split at `delimiter`."""
    line = lines[index]
    padded = delimiter == " " or 0 < line.count(delimiter) == line.count(delimiter + " ")
    reader = csv.reader(lines[index : index + _HEADER_LINES], delimiter=delimiter, skipinitialspace=padded)
    try:
        headers = next(reader)
    except csv.Error:
        # This line is no header. If it is data, its fault is named when the rows are read.
        headers = [""]
    return _Dialect(delimiter, padded, headers, index + 1, index + 1 + reader.line_num)


def _offset(data: bytes, line: int) -> int:
    """The byte offset at which a line starts. Lines are numbered from 1."""
    stream = io.BytesIO(data)
    return sum(map(len, itertools.islice(stream, line - 1)))


def _read_with_polars(data: bytes, dialect: _Dialect) -> Grid | None:
    """Parse delimited text quickly. Returns None unless its quoting is standard and every row fits the header."""
    if dialect.padded:
        return None
    data = data[_offset(data, dialect.header_line) :]
    quoted = b'"' in data
    if quoted and not _quotes_are_standard(data, dialect.delimiter):
        return None
    width = len(dialect.headers)
    schema = {f"column_{position + 1}": pl.String for position in range(width)}
    try:
        frame = pl.read_csv(data, has_header=False, separator=dialect.delimiter, schema=schema)
    except pl.exceptions.PolarsError:
        return None

    def inside_cells(character: str) -> pl.Series:
        """How often a character occurs within the cells of each row."""
        return frame.select(pl.sum_horizontal(pl.all().str.count_matches(character, literal=True))).to_series()

    # Polars pads a short row without a word; the count of delimiters gives it away.
    tail = data[-4096:]
    empty_lines = max(len(tail) - len(tail.rstrip(b"\n")) - 1, 0)
    delimiters = data.count(dialect.delimiter.encode()) - (inside_cells(dialect.delimiter).sum() if quoted else 0)
    if delimiters != (width - 1) * (frame.height - empty_lines):
        return None
    lines = dialect.header_line + np.arange(1, frame.height)
    if quoted:
        lines += inside_cells("\n").cum_sum().to_numpy()[:-1]
    return Grid(dialect.headers, frame.slice(1).get_columns(), lines, dialect.delimiter)


def _quotes_are_standard(data: bytes, delimiter: str) -> bool:
    """Whether every quotation mark opens a cell, closes one, or is doubled inside one."""
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    allowed = np.zeros(256, bool)
    allowed[list(f'"\n{delimiter}'.encode())] = True
    # At either end of the file, clipping makes a mark its own neighbour.
    before, after = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
    return len(quotes) % 2 == 0 and bool(allowed[before].all() and allowed[after].all())


def _read_row_by_row(data: bytes, dialect: _Dialect, name: str) -> Grid:
    """Parse irregular delimited text with the csv module, which is slower but can name the line of a fault."""
    width = len(dialect.headers)
    schema = {str(position): pl.String for position in range(width)}
    records = _even_rows(data, dialect, name)
    frames, lines = [pl.DataFrame(schema=schema)], []
    while batch := list(itertools.islice(records, max(1, _BATCH_CELLS // width))):
        lines += [line for line, _ in batch]
        frames.append(pl.DataFrame([row for _, row in batch], schema=schema, orient="row"))
    return Grid(dialect.headers, pl.concat(frames).get_columns(), np.array(lines, np.int64), dialect.delimiter)


def _even_rows(data: bytes, dialect: _Dialect, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line, cells) for each row, fitted to the header's width. Only trailing delimiters may differ from it."""
    width = len(dialect.headers)
    named = max((position + 1 for position, header in enumerate(dialect.headers) if header.strip()), default=1)
    shortest_open, longest = None, (0, 0)
    for line, row in _rows(data, dialect, name):
        if len(row) < named or (len(row) > width and "".join(row[width:]).strip()):
            raise _ragged_row(name, line, len(row), named, dialect.delimiter)
        # Where the last column may be blank, a spare delimiter could as well have split a cell in two.
        if not row[named - 1].strip():
            shortest_open = min(len(row), shortest_open or len(row))
        if len(row) > longest[0]:
            longest = (len(row), line)
        if shortest_open and longest[0] > max(shortest_open, width):
            raise _ragged_row(name, longest[1], longest[0], named, dialect.delimiter)
        yield line, row if len(row) == width else (row + [""] * width)[:width]


def _rows(data: bytes, dialect: _Dialect, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (first line, cells) for each row of delimited text below the header that is not empty."""
    stream = io.BytesIO(data)
    stream.seek(_offset(data, dialect.body_line))
    reader = csv.reader(
        map(bytes.decode, stream), delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=True
    )
    line = dialect.body_line
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = dialect.body_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{name}, row {line}: a cell is longer than the limit of {files.CELL_CHARACTERS:,} "
                "characters. Look for a quotation mark that is never closed."
            ) from None
        raise InputError(
            f"{name}, row {line}: a cell opens with a quotation mark but does not end with one. "
            'Put the whole cell in quotation marks, and double those inside it ("").'
        ) from None


def _ragged_row(name: str, line: int, cells: int, wanted: int, delimiter: str) -> InputError:
    """The error for a row that has more or fewer cells than the header."""
    shown = {"\t": "a tab", " ": "a space"}.get(delimiter, f'"{delimiter}"')
    if cells < wanted:
        fix = f"Add {shown} for each empty cell, or delete the row if it is a note."
    else:
        fix = f"Put a cell that contains {shown} in quotation marks, or add the missing header."
        fix += " Decimal commas need semicolons between the cells." if delimiter == "," else ""
    count = "1 cell" if cells == 1 else f"{cells} cells"
    return InputError(f"{name}, row {line}: the row has {count}, but the header has {wanted}. {fix}")


def read_workbook(path: Path, name: str, naming: Naming) -> Grid:
    """Read the sheet of an xlsx workbook whose header best fits the expected columns, with every cell as text."""
    size = files.check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            files.check_archive(archive, size, files.WORKBOOK_UNPACKED_BYTES, name, "Save the sheet as CSV.")
            for member in archive.namelist():
                if "worksheets/" in member:
                    files.check_sheet(archive, member, name)
        book = fastexcel.read_excel(path.read_bytes())
        sheet, header, cells = _choose_sheet(book, name, naming)
        numbers = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="float").to_polars()
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, fastexcel.FastExcelError) as error:
        raise InputError(
            f"{name} cannot be read as an xlsx workbook ({files.first_line(error)}). "
            "Save it again as xlsx without a password, or as CSV."
        ) from None
    columns = [_unrounded(text, values)[header + 1 :] for text, values in zip(cells, numbers, strict=True)]
    return Grid([cell or "" for cell in cells.row(header)], columns, np.arange(header + 1, cells.height) + 1)


def _choose_sheet(book: Any, name: str, naming: Naming) -> tuple[str, int, pl.DataFrame]:
    """Find the sheet that best fits the expected columns. Returns its name, its header's row and its cells as text."""
    candidates: dict[tuple[int, bool, bool], list[tuple[str, int, pl.DataFrame]]] = {}
    for sheet in book.sheet_names:
        loaded = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="string")
        if loaded.width == 0:
            continue
        cells = loaded.to_polars()
        head = cells.head(files.TITLE_ROWS + 1).rows()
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


def _unrounded(text: pl.Series, values: pl.Series) -> pl.Series:
    """A sheet's column as text with every digit, from the same column read as text and as numbers.

    Neither will do alone: as text, a number comes rounded to nine decimals; as a number, "007" comes as 7.
    """
    rounded = (text.cast(pl.Float64, strict=False) != values).fill_null(False)
    return as_text(values).zip_with(rounded, text)


def read_parquet(path: Path, name: str) -> Grid:
    """Read a Parquet file, with its columns in their stored types."""
    size = files.check_file(path)
    try:
        # Given an open file, polars cannot take its name for a pattern or an address.
        with path.open("rb") as stream:
            scan = pl.scan_parquet(stream)
            files.check_parquet(scan.select(pl.len()).collect().item(), len(scan.collect_schema()), size, name)
            frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet ({files.first_line(error)}). Copy or save it again."
        ) from None
    return Grid(frame.columns, frame.get_columns())


def read_json_lines(path: Path, name: str, encoding: str | None) -> Grid:
    """Read a file with one JSON object a line. Python parses it, since typed readers round long ids or guess types."""
    data = files.read_utf8(path, files.TABLE_BYTES, "Save it as Parquet.", encoding)
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    lines: list[int] = []

    def records() -> Iterable[Any]:
        """Yield the object on each line that is not empty, and note the line's number."""
        for number, line in enumerate(map(bytes.decode, io.BytesIO(data)), start=1):
            if line.strip():
                lines.append(number)
                yield _parse_record(decoder, line, f"{name}, row {number}")

    grid = _from_records(records(), name)
    return Grid(grid.headers, grid.columns, np.array(lines, np.int64))


def _parse_record(decoder: json.JSONDecoder, line: str, place: str) -> dict[str, Any]:
    """Parse one line of JSON into a dictionary. Refuses deep nesting, bad syntax and anything but an object."""
    if line.count("[") + line.count("{") > files.NESTING:
        depth = 0
        for bracket in _NOT_BRACKETS.sub("", line):
            depth += 1 if bracket in "[{" else -1
            if depth > files.NESTING:
                raise InputError(f"{place}: the nesting passes the limit of {files.NESTING}. Flatten the row.")
    try:
        record = decoder.decode(line.lstrip("\ufeff"))
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else files.first_line(error)
        raise InputError(f"{place} is not valid JSON ({cause}). Write one whole object on each line.") from None
    if not isinstance(record, dict):
        raise InputError(f'{place} is not a JSON object. Write one on each line, such as {{"id": "a"}}.')
    return record


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dictionary from a JSON object's pairs. Raises `ValueError` if a key comes twice."""
    record = dict(pairs)
    if len(record) < len(pairs):
        repeated = min(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f'the key "{repeated}" comes twice')
    return record


def read_memory(origin: Any, name: str, naming: Naming) -> Grid:
    """Read a polars or pandas frame, a structured array, a dict of columns or a list of dicts as a table."""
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
    """Make a table from one dictionary for each row. A key that a row lacks is an empty cell."""
    columns: dict[Any, list[Any]] = {}
    for count, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"{name}, row {count + 1} is a {type(record).__name__}. Give each row as a dict.")
        for key in record:
            if key not in columns:
                columns[key] = [None] * count
                files.check_columns(len(columns), name)
        for key, values in columns.items():
            values.append(record.get(key))
    return _from_columns(list(columns.items()), name)


def _from_columns(items: Sequence[tuple[Any, Any]], name: str) -> Grid:
    """Make a table from (header, values) pairs. Refuses columns of unequal length."""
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
    """Convert a list, array, tensor or pandas series to a polars column."""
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
