"""HDF5 files. One may point at other files, or declare far more than it holds, so both are judged first."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from latentcert.readers import limits
from latentcert.readers.in_memory import Loaders, Raw
from latentcert.readers.spool import spooled
from latentcert.schema.base import Array
from latentcert.schema.bundle import row_blocks
from latentcert.schema.errors import InputError, missing_extra

SUFFIXES = (".h5", ".hdf5")
_CHUNK_CACHE_BYTES = 2**26
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError)


@contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{place} is cut short, damaged, or no HDF5 ({limits.first_line(error)}). Copy or save it again."
        ) from None


@contextmanager
def opened(path: Path, name: str) -> Iterator[Any]:
    """The file, once it is known to have no link to another."""
    try:
        import h5py
    except ImportError:
        raise missing_extra("hdf5", f"Reading {name}") from None
    with suppress(ImportError):
        import_module("hdf5plugin")  # It registers Blosc and Zstandard, which images are often packed with.
    limits.check_file(path)
    with reading(name):
        file = h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
    with file:
        count = iter(range(limits.HDF5_LINKS))

        def fault(key: bytes, link: Any) -> str | None:
            if next(count, None) is None:
                return f"{name} has over {limits.HDF5_LINKS:,} entries, which is the limit. Keep only what is needed."
            is_own = link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
            return None if is_own else _elsewhere(f"{name}:{key.decode(errors='replace')}")

        with reading(name):
            if found := file.id.links.visit(fault, info=True):
                raise InputError(found)
        yield file


def _elsewhere(place: str) -> str:
    return (
        f"{place} is a link to another file, which is never followed. Copy its data into this file, or give that one."
    )


def is_group(entry: Any) -> bool:
    return hasattr(entry, "visititems")


def dataset_keys(group: Any) -> list[str]:
    keys: list[str] = []
    group.visititems(lambda key, entry: keys.append(key) if hasattr(entry, "chunks") else None)
    return keys


def check_datasets(datasets: Sequence[Any], place: str, streamed: bool = False) -> None:
    """What is `streamed` is never held, so only a size that would take hours counts against it."""
    total = 0
    for dataset in datasets:
        if dataset.is_virtual or dataset.external:
            raise InputError(_elsewhere(place))
        shape, size = dataset.shape or (), dataset.dtype.itemsize
        if (least := size * max(math.prod(shape[1:]), math.prod(dataset.chunks or ()))) > limits.BATCH_BYTES:
            raise InputError(
                f"{place} has rows or chunks of {limits.amount(least)}; the limit is "
                f"{limits.amount(limits.BATCH_BYTES)}. Save it in smaller ones."
            )
        total += size * math.prod(shape)
    held = datasets[0].file.id.get_filesize()
    allowed = max(limits.ARRAYS_UNPACKED_BYTES if streamed else limits.RATIO_APPLIES_FROM_BYTES, held)
    if total > max(allowed, min(limits.PACKING_RATIO * held, math.inf if streamed else limits.ARRAYS_UNPACKED_BYTES)):
        raise InputError(
            f"{place} declares {limits.amount(total)} in a file of {limits.amount(held)}, which is past the limit. "
            "Check that it was written to its end, or save it uncompressed."
        )


def read_rows(dataset: Any, rows: slice, place: str) -> Array:
    with reading(f"{place}, from row {rows.start},"):
        return dataset[rows]


def open_arrays(path: Path, name: str) -> Loaders:
    with opened(path, name) as file, reading(name):
        return {key: partial(_load, path, name, key) for key in dataset_keys(file)}


def _load(path: Path, name: str, key: str) -> Raw:
    with opened(path, name) as file:
        dataset, place = file[key], f"{name}:{key}"
        check_datasets([dataset], place)
        if dataset.dtype.kind == "O" or not dataset.size or not dataset.ndim:
            with reading(place):
                values = np.asarray(dataset[()])
            if values.dtype.kind == "O" and not all(isinstance(item, bytes) for item in values.flat):
                raise InputError(f"{place} has rows of unequal size. Save it as one array of numbers or of text.")
            return values.astype(bytes) if values.dtype.kind == "O" else values, None
        blocks = row_blocks(len(dataset), math.prod(dataset.shape[1:]))
        return spooled(read_rows(dataset, rows, place) for rows in blocks), None
