"""Where a delimited file's header stands, and what separates its cells."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from latentcert.errors import InputError
from latentcert.inputs import files as limits
from latentcert.inputs.files import read_utf8
from latentcert.inputs.tables.cells import Grid, Naming

_DELIMITERS = ",;\t|"
_DECLARED = re.compile(r'"?sep=([\t -~])"?[,;\t]*\n', re.IGNORECASE)
_HEAD_BYTES = 2**23
_HEADER_LINES = 8


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    padded: bool
    """Spaces follow each delimiter, and are no part of the cell."""
    headers: list[str]
    header_line: int
    body_line: int


def find_dialect(data: bytes, name: str, naming: Naming) -> Dialect:
    head = itertools.islice(io.BytesIO(data[:_HEAD_BYTES]), limits.TITLE_ROWS + _HEADER_LINES)
    lines = [line.decode(errors="replace") for line in head]
    declared = _DECLARED.fullmatch(lines[0]) if lines else None

    def best(delimiters: str) -> Dialect | None:
        dialects = (
            _dialect_at(lines, index, delimiter)
            for index in range(bool(declared), min(len(lines), limits.TITLE_ROWS + 1))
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
    limits.check_columns(len(dialect.headers), name)
    return dialect


def _dialect_at(lines: list[str], index: int, delimiter: str) -> Dialect:
    line = lines[index]
    padded = delimiter == " " or 0 < line.count(delimiter) == line.count(delimiter + " ")
    reader = csv.reader(lines[index : index + _HEADER_LINES], delimiter=delimiter, skipinitialspace=padded)
    try:
        headers = next(reader)
    except csv.Error:
        # This line is no header. If it is data, its fault is named when the rows are read.
        headers = [""]
    return Dialect(delimiter, padded, headers, index + 1, index + 1 + reader.line_num)


_BATCH_CELLS = 2**20


def read_delimited(path: Path, name: str, naming: Naming, encoding: str | None) -> Grid:
    data = read_utf8(path, limits.TABLE_BYTES, "Save it as Parquet.", encoding).removesuffix(b"\x1a")
    # The csv module's own limit on a cell is process-wide, and too small for a long prompt.
    previous = csv.field_size_limit(limits.CELL_CHARACTERS)
    try:
        dialect = find_dialect(data, name, naming)
        return _read_regular(data, dialect) or _read_carefully(data, dialect, name)
    finally:
        csv.field_size_limit(previous)


def _offset(data: bytes, line: int) -> int:
    stream = io.BytesIO(data)
    return sum(map(len, itertools.islice(stream, line - 1)))


def _read_regular(data: bytes, dialect: Dialect) -> Grid | None:
    """None unless the quoting is standard and every row is as long as the header."""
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


def _read_carefully(data: bytes, dialect: Dialect, name: str) -> Grid:
    width = len(dialect.headers)
    schema = {str(position): pl.String for position in range(width)}
    records = _even_records(data, dialect, name)
    frames, lines = [pl.DataFrame(schema=schema)], []
    while batch := list(itertools.islice(records, max(1, _BATCH_CELLS // width))):
        lines += [line for line, _ in batch]
        frames.append(pl.DataFrame([row for _, row in batch], schema=schema, orient="row"))
    return Grid(dialect.headers, pl.concat(frames).get_columns(), np.array(lines, np.int64), dialect.delimiter)


def _even_records(data: bytes, dialect: Dialect, name: str) -> Iterator[tuple[int, list[str]]]:
    """Rows as wide as the header. They may differ from it only by trailing delimiters."""
    width = len(dialect.headers)
    named = max((position + 1 for position, header in enumerate(dialect.headers) if header.strip()), default=1)
    shortest_open, longest = None, (0, 0)
    for line, row in _records(data, dialect, name):
        if len(row) < named or (len(row) > width and "".join(row[width:]).strip()):
            raise _ragged(name, line, len(row), named, dialect.delimiter)
        # Where the last column may be blank, a spare delimiter could as well have split a cell in two.
        if not row[named - 1].strip():
            shortest_open = min(len(row), shortest_open or len(row))
        if len(row) > longest[0]:
            longest = (len(row), line)
        if shortest_open and longest[0] > max(shortest_open, width):
            raise _ragged(name, longest[1], longest[0], named, dialect.delimiter)
        yield line, row if len(row) == width else (row + [""] * width)[:width]


def _records(data: bytes, dialect: Dialect, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts."""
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
                f"{name}, row {line}: a cell is longer than the limit of {limits.CELL_CHARACTERS:,} "
                "characters. Look for a quotation mark that is never closed."
            ) from None
        raise InputError(
            f"{name}, row {line}: a cell opens with a quotation mark but does not end with one. "
            'Put the whole cell in quotation marks, and double those inside it ("").'
        ) from None


def _ragged(name: str, line: int, cells: int, wanted: int, delimiter: str) -> InputError:
    shown = {"\t": "a tab", " ": "a space"}.get(delimiter, f'"{delimiter}"')
    if cells < wanted:
        fix = f"Add {shown} for each empty cell, or delete the row if it is a note."
    else:
        fix = f"Put a cell that contains {shown} in quotation marks, or add the missing header."
        fix += " Decimal commas need semicolons between the cells." if delimiter == "," else ""
    count = "1 cell" if cells == 1 else f"{cells} cells"
    return InputError(f"{name}, row {line}: the row has {count}, but the header has {wanted}. {fix}")
