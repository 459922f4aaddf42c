"""A table as CSV, for a spreadsheet."""

import csv
import io
import re

from latentcert.report.text import Cell, plain
from latentcert.schema.exhibits import Table

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _csv_cell(value: Cell) -> Cell:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def table_csv(table: Table) -> str:
    """Numbers keep every digit; a null is an empty field."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_csv_cell, table.columns))
    writer.writerows(map(_csv_cell, row) for row in table.rows)
    return stream.getvalue()
