"""The form in which a user gave some columns of a table: as vectors, or in a type that text and floats lose."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from latentcert.errors import InputError
from latentcert.inputs import files
from latentcert.inputs.in_memory import comes_from
from latentcert.inputs.tables.table import Table

_SAMPLED_CELLS = 100
_NUMBER = r"[-+]?[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?"
_WRITTEN_VECTOR = rf"^\s*(\[\s*{_NUMBER}([,\s]+{_NUMBER})*\s*\])?\s*$"


def with_vectors_spread(table: Table, kinds: Sequence[str]) -> Table:
    """The table with a column for each component of the vectors in columns of these kinds: "state" gives "state_0", …

    A vector of fractions that was saved as text, such as "[0.5, 1.0]", counts too.
    """
    columns = []
    for cells in table.cells:
        vectors = _vectors(cells) if cells.name.partition("_")[0] in kinds else None
        if vectors is None:
            columns.append(cells)
            continue
        sizes = vectors.list.len()
        width = int(sizes.drop_nulls()[0])
        files.check_columns(width, table.name)
        if len(uneven := (sizes != width).arg_true()):
            raise InputError(
                f'{table.place(uneven[0])}: the vector in "{cells.name}" has {sizes[uneven[0]]} components, and the '
                f"first has {width}. Give all one length."
            )
        columns += [vectors.list.get(index).alias(f"{cells.name}_{index}") for index in range(width)]
    if len(names := [column.name for column in columns]) > len(set(names)):
        raise InputError(f"{table.name} has a column of vectors, and columns for its components too. Delete either.")
    return replace(table, cells=pl.DataFrame(columns))


def _vectors(cells: pl.Series) -> pl.Series | None:
    """A column as lists of numbers, or None if it holds anything else."""
    if cells.null_count() == len(cells):
        return None
    if cells.dtype == pl.String:
        if (
            not cells.head(_SAMPLED_CELLS).str.contains(r"\[.*\.").any()
            or not cells.str.contains(_WRITTEN_VECTOR).all()
        ):
            return None
        lists = cells.str.extract_all(_NUMBER).cast(pl.List(pl.Float64))
        return pl.select(pl.when(lists.list.len() > 0).then(lists)).to_series()
    lists = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
    return lists if isinstance(lists.dtype, pl.List) and lists.dtype.inner.is_numeric() else None


def given_type(table: Table, origin: Any, columns: Sequence[str], renamed: Mapping[str, str]) -> np.dtype[Any] | None:
    """The NumPy type that holds these columns, or None where the table does not say, as a CSV file does not.

    `origin` is what the table was read from, and `renamed` maps its names to ours.
    """
    dtypes = [table.cells[column].dtype for column in columns if table.has(column)]
    if table.delimiter or not dtypes:
        return None
    if all(dtype.is_integer() or dtype.is_float() for dtype in dtypes):
        return np.result_type(*(pl.Series([0]).cast(dtype).to_numpy().dtype for dtype in dtypes))
    return (
        np.dtype(str)
        if dtypes == [pl.String] and columns[0] == "action" and is_text(origin, renamed, "action")
        else None
    )


def is_text(origin: Any, renamed: Mapping[str, str], column: str) -> bool:
    """Whether a column that was read as text was given so, and not as Python numbers with a None among them."""
    header = next((theirs for theirs, ours in renamed.items() if ours == column), column)
    if isinstance(origin, Mapping | pl.DataFrame) or comes_from(origin, "pandas", "DataFrame"):
        return header in origin and any(isinstance(cell, str) for cell in islice(origin[header], _SAMPLED_CELLS))
    return isinstance(origin, Path) and origin.suffix.lower() in (".parquet", ".pq")
