"""Text and numbers made fit to show. Every format passes a user's text through `plain` first."""

import json
import re

from latentcert.numerics.digits import number
from latentcert.schema.base import Json

Cell = str | int | float | None

MISSING = "–"
_BREAKS = re.compile("\r\n|[\t\n\r\u2028\u2029]")
# Controls, marks that reorder the text around them, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def plain(text: str) -> str:
    """One harmless line. Controls are spelled out, not dropped, so that two names never merge."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], _BREAKS.sub(" ", text))


def cell_text(value: Cell) -> str:
    if value is None:
        return MISSING
    return plain(value) if isinstance(value, str) else number(value)


def setting_cell(value: Json) -> Cell:
    """A study's setting as a table's cell. Numbers stay numbers."""
    if value is None or type(value) in (str, int, float):
        return value
    return json.dumps(value, ensure_ascii=False)


def numeric_columns(rows: list[list[Cell]], width: int) -> list[bool]:
    """Which columns hold no text, and so are set flush right."""
    textual = {column for row in rows for column, value in enumerate(row) if isinstance(value, str)}
    return [column not in textual for column in range(width)]
