"""Narrow numbers as float32 or float64. A large result lies on disk, as a float32 file does."""

import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from latentcert.readers import spool
from latentcert.schema.base import Array
from latentcert.schema.bundle import row_blocks
from latentcert.work.folders import cache_folder

BFLOAT16_EPSILON = 2.0**-7


def widened(values: Any, dtype: DTypeLike, convert: Callable[[Any], Array] = np.asarray) -> Array:
    """An array or a tensor in another type. `convert` gives any of its rows as NumPy can cast them."""
    size = math.prod(values.shape) * np.dtype(dtype).itemsize
    if size > spool.IN_MEMORY_BYTES:
        # Where the disk is full or read-only, the memory may still do.
        with suppress(OSError):
            return _on_disk(values, dtype, size, convert)
    return np.asarray(convert(values), dtype)


def from_bfloat16(bits: Array) -> Array:
    """A bfloat16, here as a uint16, is the upper half of a float32."""
    return np.asarray(np.asarray(bits, np.uint32) << 16).view(np.float32)


def _on_disk(values: Any, dtype: DTypeLike, size: int, convert: Callable[[Any], Array]) -> Array:
    cache_folder().mkdir(parents=True, exist_ok=True)
    # The run itself will need as much again.
    if size > shutil.disk_usage(cache_folder()).free / 2:
        raise OSError("too little room")
    blocks = row_blocks(len(values), math.prod(values.shape[1:]))
    return spool.spooled(np.asarray(convert(values[rows]), dtype) for rows in blocks)
