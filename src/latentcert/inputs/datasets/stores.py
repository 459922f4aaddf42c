"""Containers of named arrays, behind one interface: HDF5, zarr, .npz, saved TensorDicts, and dictionaries in memory."""

import itertools
import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, missing_extra
from latentcert.inputs import files
from latentcert.inputs.arrays import npz_members, reading
from latentcert.inputs.datasets.dataset import read_metadata
from latentcert.inputs.episodes.values import as_numpy
from latentcert.inputs.in_memory import as_mapping, from_bfloat16

Index = tuple[slice | int, ...]

ZARR_GROUPS = (".zgroup", "zarr.json")

_KEPT_ARRAYS, _KEPT_BYTES = 8, 2**24


class Store(ABC):
    """Named arrays. A key within a group is written "group/key"."""

    name: str
    kind: str
    shapes: dict[str, tuple[int, ...]]
    batch_axes: int | None = None
    """How many leading axes count steps, where the format says."""

    @abstractmethod
    def read(self, key: str, index: Index) -> Array:
        """Read a part of one array."""

    def check(self, keys: Sequence[str], place: str, streamed: bool) -> None:  # noqa: B027 (most have nothing to check)
        """Refuse these arrays, before any is read, if they are incomplete or past the limits."""


class Shelf:
    """What the stores of one data set share, so that few files are open and few arrays are in memory at a time."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack, self._open = stack, stack.enter_context(ExitStack())
        self._path: Path | None = None
        self._file: Any = None
        self.loaded: Callable[[Callable[[str], Array], str], Array] = lru_cache(_KEPT_ARRAYS)(
            lambda load, key: load(key)
        )

    def hdf5(self, path: Path, name: str) -> Any:
        """The open HDF5 file at this path. The one before it is closed."""
        if path != self._path:
            self._open.close()
            self._file, self._path = self._open.enter_context(files.open_hdf5(path, name)), path
        return self._file


class Hdf5Store(Store):
    """An HDF5 file."""

    kind = "HDF5"

    def __init__(self, path: Path, name: str, shelf: Shelf) -> None:
        self.name, self._file = name, partial(shelf.hdf5, path, name)
        file, links = self._file(), list[bytes]()
        with files.reading_hdf5(name):
            file.id.links.visit(links.append)
            entries = ((link.decode(errors="replace"), file.get(link)) for link in links)
            self.shapes = {key: entry.shape for key, entry in entries if getattr(entry, "shape", None) is not None}

    def read(self, key: str, index: Index) -> Array:
        """Read a part of one dataset. Each has a cache of its own, so none stays open for longer than it is read."""
        row = next((f", from row {each.start}," for each in index if isinstance(each, slice)), "")
        with files.reading_hdf5(f"{self.name}:{key}{row}"):
            return np.asarray(self._file()[key][index])

    def check(self, keys: Sequence[str], place: str, streamed: bool) -> None:
        """Refuse datasets that lie in other files, or declare too much."""
        with files.reading_hdf5(place):
            files.check_datasets([self._file()[key] for key in keys], place, streamed)


class NpzStore(Store):
    """A .npz archive. A compressed array is unpacked whole."""

    kind = ".npz"

    def __init__(self, path: Path, name: str, shelf: Shelf) -> None:
        self.name, self._shelf, self._members = name, shelf, npz_members(path, name)
        self.shapes = {key: shape for key, (shape, _) in self._members.items()}

    def read(self, key: str, index: Index) -> Array:
        """Read a part of one array."""
        return np.array(self._shelf.loaded(self._load, key)[index])

    def _load(self, key: str) -> Array:
        """One whole array."""
        return self._members[key][1]()[0]


class ZarrStore(Store):
    """A zarr group of format 2 or 3, in a folder or a zip file."""

    kind = "zarr"

    def __init__(self, path: Path, name: str, shelf: Shelf) -> None:
        try:
            import zarr
        except ImportError:
            raise missing_extra("zarr", f"Reading {name}") from None
        self.name, self._shelf = name, shelf
        with reading(name):
            self._has: Callable[[str], bool] = lambda chunk: (path / chunk).is_file()
            store: Any = zarr.storage.LocalStore(path, read_only=True)
            top = ""
            if path.is_file():
                with zipfile.ZipFile(path) as archive:
                    top = _top_group(archive.namelist(), name)
                    self._has = {each.removeprefix(top) for each in archive.namelist()}.__contains__
                store = shelf.stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
            members = zarr.open_group(store, mode="r", path=top.rstrip("/")).members(max_depth=files.NESTING)
            self._arrays: dict[str, Any] = {key: each for key, each in members if hasattr(each, "chunks")}
        self.shapes = {key: self._arrays[key].shape for key in sorted(self._arrays)}

    def read(self, key: str, index: Index) -> Array:
        """Read a part of one array. A small one is read whole, since each request has a high fixed cost."""
        array = self._arrays[key]
        if "pickle" in repr(array.metadata.to_dict() | {"attributes": None}).lower():
            raise InputError(f"{self.name}:{key} is pickled, and is never unpickled. Save it as numbers.")
        with reading(f"{self.name}:{key}"):
            return np.array((self._shelf.loaded(self._load, key) if array.nbytes <= _KEPT_BYTES else array)[index])

    def _load(self, key: str) -> Array:
        """One whole array."""
        return np.asarray(self._arrays[key][...])

    def check(self, keys: Sequence[str], place: str, streamed: bool) -> None:
        """Refuse an array of vectors or images that lacks the files of some rows, which zarr would read as zeros."""
        for key, array in ((key, self._arrays[key]) for key in keys):
            chunk = array.shards or array.chunks
            files.check_chunk(max(math.prod(chunk), math.prod(array.shape[1:])) * array.dtype.itemsize, place)
            if array.nbytes > files.ARRAYS_UNPACKED_BYTES and not streamed:
                limit = files.amount(files.ARRAYS_UNPACKED_BYTES)
                raise InputError(f"{place} has {files.amount(array.nbytes)}; the limit is {limit}. Give an encoder.")
            if math.prod(array.shape[1:]) < 2 or array.dtype == bool:
                continue
            first, *others = (range(-(-size // part)) for size, part in zip(array.shape, chunk, strict=True))
            for block in first:
                names = [f"{key}/{array.metadata.encode_chunk_key((block, *at))}" for at in itertools.product(*others)]
                if not any(map(self._has, names)):
                    raise InputError(
                        f"{self.name}/{names[0]} is missing, and with it the rows from {block * chunk[0]:,}. Copy the "
                        "store again. If those rows are truly all zero, save it with write_empty_chunks=True."
                    )


def _top_group(members: Sequence[str], name: str) -> str:
    """The folder of a zip file that holds its zarr group, with a closing slash. Empty if that is the top."""
    groups = {each.removesuffix(mark) for each in members for mark in ZARR_GROUPS if each.split("/")[-1] == mark}
    top = min(groups, key=len, default=None)
    if top is None or not all(each.startswith(top) for each in groups):
        raise InputError(f"{name} holds {'several' if groups else 'no'} zarr groups. Unpack it, and give the folder.")
    return top


class MemmapStore(Store):
    """A folder that `TensorDict.memmap` or a TorchRL replay buffer wrote. Nothing in it is unpickled."""

    kind = "TensorDict"

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        with reading(name):
            self._entries = dict(self._described(folder, 0))
            batch = read_metadata(folder / "meta.json")["shape"]
            self.batch_axes, self._rows = len(batch), batch[0] if batch else 0
            self.shapes = {key: tuple(map(int, entry["shape"])) for key, (_, entry) in self._entries.items()}
            if (stored := read_metadata(folder / "storage_metadata.json").get("len")) is not None:
                rows = self._filled_rows(int(stored), math.prod(batch[1:]))
                self.shapes = {key: (rows, *shape[1:]) for key, shape in self.shapes.items()}

    def _described(self, folder: Path, depth: int) -> Iterator[tuple[str, tuple[Path, dict[str, Any]]]]:
        """Yield the key, the file and the description of each tensor in a folder and those within it."""
        files.check_file(folder / "meta.json")
        for key, entry in read_metadata(folder / "meta.json").items():
            if not isinstance(entry, dict) or key != Path(key).name or key == ".." or entry.get("is_nested"):
                continue
            if "dtype" in entry:
                yield key, (folder / f"{key}.memmap", entry)
            elif entry.get("type") == "TensorDict" and depth < files.NESTING:
                yield from ((f"{key}/{inner}", each) for inner, each in self._described(folder / key, depth + 1))

    def _filled_rows(self, stored: int, width: int) -> int:
        """How many rows of a buffer are in use. `stored` counts single steps, or else whole rows of `width` steps."""
        rows = stored // width
        is_steps = stored > self._rows or not any(self.read(key, (slice(rows, rows + 1),)).any() for key in self.shapes)
        return rows if is_steps else stored

    def read(self, key: str, index: Index) -> Array:
        """Read a part of one tensor."""
        path, entry = self._entries[key]
        dtype = entry["dtype"].removeprefix("torch.")
        files.check_file(path)
        with reading(f"{self.name}/{key}.memmap"):
            mapped = np.memmap(path, "u2" if dtype == "bfloat16" else dtype, "r", shape=tuple(entry["shape"]))
            values = np.array(mapped[: self.shapes[key][0]][index] if mapped.ndim else mapped)
        return from_bfloat16(values) if dtype == "bfloat16" else values


class MemoryStore(Store):
    """A dictionary or a TensorDict of arrays, perhaps nested."""

    kind = "arrays in memory"

    def __init__(self, arrays: Any, name: str) -> None:
        self.name, self._arrays = name, dict(self._flattened(arrays, name, 0))
        self.shapes = {key: tuple(values.shape) for key, values in self._arrays.items()}
        self.batch_axes = len(arrays.batch_size) or None if hasattr(arrays, "batch_size") else None

    def _flattened(self, arrays: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        """Yield each array under its key. Lists become arrays, and text and other objects are passed over."""
        for key, value in (as_mapping(arrays) or {}).items():
            if as_mapping(value) is not None and depth < files.NESTING:
                yield from ((f"{key}/{inner}", each) for inner, each in self._flattened(value, name, depth + 1))
            elif isinstance(value, list | tuple | bool | int | float):
                yield str(key), as_numpy(value, f'{name}["{key}"]')
            elif hasattr(value, "shape") and hasattr(value, "dtype"):
                yield str(key), value

    def read(self, key: str, index: Index) -> Array:
        """Read a copy of a part of one array."""
        return np.array(as_numpy(self._arrays[key][index], f'{self.name}["{key}"]'))
