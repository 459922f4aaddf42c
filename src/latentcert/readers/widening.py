"""Narrow numbers as float32 or float64. A large result lies on disk, as a float32 file does."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from latentcert.schema.base import Array
from latentcert.schema.bundle import row_blocks
from latentcert.work.folders import cache_folder

BFLOAT16_EPSILON = 2.0**-7
IN_MEMORY_BYTES = 2**26


def widened(values: Any, dtype: DTypeLike, convert: Callable[[Any], Array] = np.asarray) -> Array:
    """An array or a tensor in another type. `convert` gives any of its rows as NumPy can cast them."""
    size = math.prod(values.shape) * np.dtype(dtype).itemsize
    if size > IN_MEMORY_BYTES:
        # Where the disk is full or read-only, the memory may still do.
        with suppress(OSError):
            return _on_disk(values, dtype, size, convert)
    return np.asarray(convert(values), dtype)


def from_bfloat16(bits: Array) -> Array:
    """A bfloat16, here as a uint16, is the upper half of a float32."""
    return np.asarray(np.asarray(bits, np.uint32) << 16).view(np.float32)


def _on_disk(values: Any, dtype: DTypeLike, size: int, convert: Callable[[Any], Array]) -> Array:
    """The file has no name, so it goes with the array, even if the process is killed."""
    # The system's temporary folder is often held in memory.
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    # The run itself will need as much again.
    if size > shutil.disk_usage(folder).free / 2:
        raise OSError("too little room")
    with tempfile.TemporaryFile(dir=folder) as file:
        for rows in row_blocks(len(values), math.prod(values.shape[1:])):
            file.write(np.ascontiguousarray(convert(values[rows]), dtype).data)
        file.flush()
        # A worker would look for an np.memmap's file by its name.
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype).reshape(values.shape)
