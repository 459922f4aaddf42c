"""Reading a large array from end to end, with as few copies as its layout allows."""

import math
from collections.abc import Iterator

import numpy as np

from latentcert.checks.arrays import Array, Rows, row_blocks


def cached_blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows so small that several passes over each stay in the processor's cache."""
    return row_blocks(rows, 16 * width)


def read_blocks(array: Array | Rows) -> Iterator[tuple[slice, Array]]:
    """Yield each small block's place and its rows, which must not be changed: consecutive rows are not copied."""
    for block in cached_blocks(len(array), math.prod(array.shape[1:])):
        if isinstance(array, Rows) and (np.diff(index := array.index[block]) == 1).all():
            yield block, np.asarray(array.array[index[0] : index[-1] + 1])
        else:
            yield block, np.asarray(array[block])


def read_bytes(array: Array | Rows) -> Iterator[memoryview]:
    """Yield the bytes of an array's values in C order, a block at a time."""
    return (np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data for _, rows in read_blocks(array))
