"""Telling a data set's format from its files, and opening it."""

import os
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from latentcert.errors import InputError
from latentcert.inputs import files
from latentcert.inputs.arrays import HDF5_SUFFIXES
from latentcert.inputs.datasets.columnar import MINARI_FILE, MINARI_METADATA, Columnar, Minari
from latentcert.inputs.datasets.dataset import Dataset, find_files, read_metadata
from latentcert.inputs.datasets.layouts import Stored
from latentcert.inputs.datasets.lerobot import INFO, LeRobot
from latentcert.inputs.datasets.stores import (
    ZARR_GROUPS,
    Hdf5Store,
    MemmapStore,
    MemoryStore,
    NpzStore,
    Shelf,
    Store,
    ZarrStore,
)
from latentcert.inputs.in_memory import as_mapping
from latentcert.workers.machine import user_path

_FORMATS = (
    "Give an HDF5 or .npz file, or a folder of those; a zarr store; a Minari or LeRobot folder; a saved TensorDict or "
    "replay buffer; or a dictionary of arrays."
)
_OTHER_FILES = (".csv", ".tsv", ".parquet", ".xlsx", ".jsonl", ".json", ".npy", ".pt", ".pth", ".pkl", ".safetensors")


@contextmanager
def open_dataset(origin: Any, observation: str, action: str, only: Collection[str]) -> Iterator[Dataset]:
    """Open a data set that has these two keys. Episodes other than `only`, if it names any, need not be whole."""
    with ExitStack() as stack:
        if isinstance(origin, str | os.PathLike):
            yield _from_path(user_path(origin), observation, action, only, stack)
            return
        many = isinstance(origin, list | tuple)
        if any(as_mapping(each) is None for each in (origin if many else [origin])) or (many and not origin):
            raise InputError(f"The data set is a {type(origin).__name__} that cannot be read. {_FORMATS}")
        stores = [MemoryStore(each, f"the data/{i}") for i, each in enumerate(origin)] if many else []
        yield Stored(stores or [MemoryStore(origin, "the data")], "the data", observation, action)


def _from_path(path: Path, observation: str, action: str, only: Collection[str], stack: ExitStack) -> Dataset:
    """Open the data set in a file or a folder."""
    shelf = Shelf(stack)

    def stored(*stores: Store) -> Stored:
        """The data set in these stores."""
        return Stored(stores, stores[0].name if len(stores) == 1 else path.name, observation, action)

    if not path.is_dir():
        dataset = stored(_file_store(path, path.name, shelf))
        return Minari(dataset, path.parent) if path.name == MINARI_FILE else dataset
    if any((path / name).is_file() for name in ZARR_GROUPS):
        return stored(ZarrStore(path, path.name, shelf))
    for folder in (path / "data", path):
        if (folder / MINARI_FILE).is_file():
            return Minari(stored(Hdf5Store(folder / MINARI_FILE, MINARI_FILE, shelf)), folder)
        if (folder / MINARI_METADATA).is_file() and (parts := find_files(folder, "[0-9]*/part-*")):
            return Minari(Columnar(folder, parts, None), folder)
    for folder in (path / "storage", path):
        if "_type" in read_metadata(folder / "meta.json"):
            return stored(MemmapStore(folder, path.name))
    if (path / INFO).is_file() or find_files(path, "data/**/*.parquet"):
        return LeRobot(path, only, stack)
    if paths := find_files(path, *(f"**/*{suffix}" for suffix in (".npz", *HDF5_SUFFIXES))):
        return stored(*(_file_store(each, f"{path.name}/{each.relative_to(path).as_posix()}", shelf) for each in paths))
    raise InputError(f"{path} holds no data set that can be read. {_FORMATS}")


def _file_store(path: Path, name: str, shelf: Shelf) -> Store:
    """Open one file as a store. One of no known kind is taken for HDF5, which has many extensions."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FILES:
        raise InputError(
            f"{name} is not read as a data set. {_FORMATS} A table or a single array goes straight to certify_*."
        )
    if suffix == ".zip":
        files.check_file(path)
        if not zipfile.is_zipfile(path):
            raise InputError(f"{name} is cut short or damaged (it is no zip file). Copy it again.")
        return ZarrStore(path, name, shelf)
    return NpzStore(path, name, shelf) if suffix == ".npz" else Hdf5Store(path, name, shelf)
