"""What each format's reader hands over: cells under the headers as written."""

from dataclasses import dataclass

import polars as pl

from latentcert.schema.base import Array


@dataclass(frozen=True, eq=False)
class Grid:
    headers: list[str]
    columns: list[pl.Series]
    rows: Array | None = None
    """The number under which the user sees each row, if not 1, 2, 3 and so on."""
    delimiter: str = ""
