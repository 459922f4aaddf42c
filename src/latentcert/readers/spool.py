"""An array that is gathered batch by batch. A large one lies on disk, and is mapped."""

import mmap
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO

import numpy as np

from latentcert.schema.base import Array
from latentcert.work.folders import cache_folder

IN_MEMORY_BYTES = 2**26


class Spool:
    """Its file has no name, so it goes with the array, even if the process is killed. `files` closes it."""

    def __init__(self, files: ExitStack) -> None:
        self._files, self._rows = files, 0
        self._held: list[Array] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def add(self, batch: Array) -> None:
        """It is copied, in the type of the first."""
        if not self._held:
            self._held.append(np.empty((0, *batch.shape[1:]), batch.dtype))
        self._held.append(np.array(batch, self._held[0].dtype, order="C"))
        self._rows, self._bytes = self._rows + len(batch), self._bytes + self._held[-1].nbytes
        if self._bytes > IN_MEMORY_BYTES:
            if self._file is None:
                # The system's temporary folder is often held in memory.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = self._files.enter_context(tempfile.TemporaryFile(dir=cache_folder()))  # noqa: SIM115
            self._file.writelines(held.data for held in self._held[1:])
            del self._held[1:]

    def array(self) -> Array:
        if self._file is None:
            return np.concatenate(self._held)
        self._file.flush()
        # A worker would look for an np.memmap's file by its name.
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, self._held[0].dtype).reshape(self._rows, *self._held[0].shape[1:])


def spooled(batches: Iterable[Array]) -> Array:
    with ExitStack() as files:
        spool = Spool(files)
        for batch in batches:
            spool.add(batch)
        return spool.array()
