"""The type in which a user gave some columns of a table, which reading them as text or floats loses."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.inputs.in_memory import comes_from
from latentcert.inputs.tables.table import Table

_SAMPLED_CELLS = 100


def given_type(table: Table, origin: Any, columns: Sequence[str], renamed: Mapping[str, str]) -> np.dtype[Any] | None:
    """The NumPy type that holds these columns, or None where the table does not say, as a CSV file does not.

    `origin` is what the table was read from, and `renamed` maps its names to ours.
    """
    dtypes = [table.cells[column].dtype for column in columns if table.has(column)]
    if table.delimiter or not dtypes:
        return None
    if all(dtype.is_integer() or dtype.is_float() for dtype in dtypes):
        return np.result_type(*(pl.Series([0]).cast(dtype).to_numpy().dtype for dtype in dtypes))
    header = next((theirs for theirs, ours in renamed.items() if ours == "action"), "action")
    return np.dtype(str) if dtypes == [pl.String] and columns[0] == "action" and _is_text(origin, header) else None


def _is_text(origin: Any, header: str) -> bool:
    """Whether a column that was read as text was given so, and not as Python numbers with a None among them."""
    if isinstance(origin, Mapping | pl.DataFrame) or comes_from(origin, "pandas", "DataFrame"):
        return header in origin and any(isinstance(cell, str) for cell in islice(origin[header], _SAMPLED_CELLS))
    return isinstance(origin, Path) and origin.suffix.lower() in (".parquet", ".pq")
