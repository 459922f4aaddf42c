"""Small helpers for arrays, and the `Bundle` in which arrays, tables and facts travel together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Json = Any


LARGEST_VALUE = 1e100
"""Past it, sums of squares of squares overflow, so such a value is as good as infinite."""
_BLOCK_VALUES = 2**22


def row_blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices over `rows` rows, each of about four million values, so that memory stays flat."""
    size = max(1, _BLOCK_VALUES // max(width, 1))
    for start in range(0, rows, size):
        yield slice(start, min(start + size, rows))


@dataclass(frozen=True)
class Rows:
    """Chosen rows of a possibly memory-mapped array. Nothing is read until it is indexed."""

    array: Array
    index: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.index), *self.array.shape[1:])

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | Array) -> Array:
        return np.asarray(self.array[self.index[rows]])


@dataclass(frozen=True)
class Bundle:
    """Named arrays, tables and JSON facts. An array is a NumPy array or, before it is stored, `Rows`."""

    arrays: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    facts: dict[str, Json] = field(default_factory=dict)

    def in_memory(self) -> "Bundle":
        return replace(self, arrays={n: a[:] if isinstance(a, Rows) else a for n, a in self.arrays.items()})

    def under(self, prefix: str) -> dict[str, Array]:
        """The arrays named `prefix/...`, without the prefix."""
        start = f"{prefix}/"
        return {name[len(start) :]: array for name, array in self.arrays.items() if name.startswith(start)}


def prefixed(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    """The inverse of `Bundle.under`."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def norms(vectors: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


_ROUNDING = 1e-5
"""What another machine may change, as a share of an array's largest value."""


def same_answers(again: Array, stored: Array) -> bool:
    tolerance = _ROUNDING * np.abs(stored).max(initial=1e-6)
    return again.shape == stored.shape and np.allclose(again, stored, rtol=0, atol=tolerance)


def finite(value: float | None) -> float | None:
    """The value as a plain float, or None where it is no finite number."""
    return float(value) if value is not None and math.isfinite(value) else None
