"""Where a delimited file's header stands, and what separates its cells."""

import csv
import io
import itertools
import re
from dataclasses import dataclass

from latentcert.readers import limits
from latentcert.readers.headers import Naming
from latentcert.schema.errors import InputError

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
