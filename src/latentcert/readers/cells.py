"""Columns of any type as text, and Python values as columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl


def is_plain(cells: pl.Series) -> bool:
    """Whether each cell is one value, and not a list, a record or bytes."""
    return not (cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary))


def blank(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        return (cells.str.strip_chars() == "").fill_null(True)
    return cells.is_nan().fill_null(True) if cells.dtype.is_float() else cells.is_null()


def as_text(cells: pl.Series) -> pl.Series:
    """Plain cells as text. A whole number has no ".0", and NaN is how pandas writes a blank."""
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String)


def from_values(values: Sequence[Any]) -> pl.Series:
    """A column whose type is decided by all of its values. A mixed one becomes text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {str}:
        return pl.Series(values=values, dtype=pl.String)
    if kinds == {float}:
        return pl.Series(values=values, dtype=pl.Float64)
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if any(isinstance(value, list | tuple | Mapping) for value in values):
        # Such a column may lie unused beside ours, so only its use is refused.
        return pl.Series(values=[None if value is None else [] for value in values], dtype=pl.List(pl.Null))
    return pl.Series(values=[_written(value) for value in values], dtype=pl.String)


def from_array(values: np.ndarray[Any, Any]) -> pl.Series:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "iufb" or np.ma.isMaskedArray(values):
        return from_values((values.astype(str) if values.dtype.kind in "mM" else values).tolist())
    unusual = values.dtype.kind == "f" and values.itemsize not in (4, 8)
    return pl.Series(values=values.astype(np.float64 if unusual else values.dtype.newbyteorder("=")))


def is_missing(value: object) -> bool:
    """None, NaN, or the blank of pandas or of a masked array."""
    blanks = ("NoneType", "NAType", "NaTType", "MaskedConstant")
    return type(value).__name__ in blanks or (isinstance(value, float) and math.isnan(value))


def _written(value: object) -> str | None:
    if is_missing(value):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
