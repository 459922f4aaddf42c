"""Tall matrices, read a block of rows at a time and widened to float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks


def small_blocks(rows: int, width: int) -> Iterator[slice]:
    """Blocks whose temporaries stay in the processor's cache, while leaving a matrix product rows enough."""
    return row_blocks(rows, max(width, min(8 * width, 4096)))


@dataclass(frozen=True)
class Tall:
    rows: int
    width: int
    read: Callable[[slice], Floats]

    def blocks(self, beside: int = 0) -> Iterator[tuple[slice, Floats]]:
        """`beside` is the width of whatever else is made for each row."""
        return ((rows, self.read(rows)) for rows in small_blocks(self.rows, max(self.width, beside)))

    def mean(self) -> Floats:
        # Summing departures from one row keeps a constant column exactly constant.
        first = self.read(slice(0, 1))[0]
        return first + sum((block - first).sum(axis=0) for _, block in self.blocks()) / self.rows

    def mean_square(self, about: Floats | float = 0.0) -> float:
        return float(sum(squares(block - about).sum() for _, block in self.blocks())) / self.rows


def take(array: Array, rows: Array | slice) -> Floats:
    return array[rows].astype(np.float64)


def rows_of(array: Array, rows: Array) -> Tall:
    return Tall(len(rows), array.shape[1], lambda block: take(array, rows[block]))


def squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def norms(rows: Floats) -> Floats:
    return np.sqrt(squares(rows))
