"""Small helpers for arrays, and the `Bundle` in which arrays, tables and facts travel together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Json = Any

LARGEST_VALUE = 1e100
"""The size from which a value counts as infinite, because sums of its fourth powers would overflow."""
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Bundle:
    """Named arrays, tables and JSON facts. An array is a NumPy array or, before it is stored, `Rows`."""

    arrays: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    facts: dict[str, Json] = field(default_factory=dict)

    def in_memory(self) -> "Bundle":
        """A copy of the bundle in which every lazy `Rows` has been read into a NumPy array."""
        return replace(self, arrays={n: a[:] if isinstance(a, Rows) else a for n, a in self.arrays.items()})

    def under(self, prefix: str) -> dict[str, Array]:
        """The arrays named `prefix/...`, without the prefix."""
        start = f"{prefix}/"
        return {name[len(start) :]: array for name, array in self.arrays.items() if name.startswith(start)}


def prefixed(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    """The arrays renamed to `prefix/name`, which `Bundle.under` undoes."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


@dataclass(frozen=True)
class Rows:
    """Chosen rows of a possibly memory-mapped array. Nothing is read until it is indexed."""

    array: Array
    index: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the chosen rows would have as an array."""
        return (len(self.index), *self.array.shape[1:])

    @property
    def ndim(self) -> int:
        """The number of axes of the underlying array."""
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type of the underlying array."""
        return self.array.dtype

    def __len__(self) -> int:
        """The number of chosen rows."""
        return len(self.index)

    def __getitem__(self, rows: slice | Array) -> Array:
        """Read some of the chosen rows into memory, by their positions among the chosen."""
        return np.asarray(self.array[self.index[rows]])


def row_blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices that cover `rows` rows of this width in blocks of about four million values, to bound memory."""
    size = max(1, _BLOCK_VALUES // max(width, 1))
    for start in range(0, rows, size):
        yield slice(start, min(start + size, rows))


@lru_cache(maxsize=1)
def identity(size: int) -> Floats:
    """The identity matrix. It is the same array each time, so that the maps which hold it store it once."""
    matrix = np.eye(size)
    matrix.flags.writeable = False
    return matrix


def rms(values: Floats) -> float:
    """The root mean square of all the values."""
    return float(np.sqrt(np.square(values).mean()))


def norms(vectors: Floats) -> Floats:
    """The Euclidean length of each row: (n, d) → (n,)."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def finite(value: float | None) -> float | None:
    """The value as a plain float, or None where it is no finite number."""
    return float(value) if value is not None and math.isfinite(value) else None
