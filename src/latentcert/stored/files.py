"""Bundles and files on disk. Each is published by one rename, so none is ever seen half-written."""

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy

from latentcert.checks.arrays import Array, Bundle, Json, Rows
from latentcert.stored.blocks import read_bytes

_OWN_FILE_BYTES = 2**23
_INDEX = "bundle.json"
_PACKED = "arrays.safetensors"
_BUNDLE_FILE = re.compile(r"bundle\.json|arrays\.safetensors|array-\d+\.npy|table-\d+\.parquet")
_DRAFT = re.compile(r"\.draft-[0-9a-f]{32}")


def _draft_in(folder: Path) -> Path:
    """Return an unused path in a folder, at which to write something before renaming it into place."""
    return folder / f".draft-{uuid.uuid4().hex}"


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that killed writers left in a folder that nobody else is writing."""
    for entry in list(folder.glob(".draft-*")):
        if _DRAFT.fullmatch(entry.name):
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def remove_if_empty(folder: Path) -> None:
    """Remove a folder if it exists and is empty."""
    with suppress(OSError):
        folder.rmdir()


def write_file(path: Path, content: str | bytes) -> None:
    """Write a file whole or not at all, making its folder if need be. Text is written as UTF-8."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_in(path.parent)
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def json_text(value: Json) -> str:
    """Return a value as the indented JSON that a run's files hold. NaN and infinity are errors."""
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def read_json(path: Path) -> Json:
    """Return the value that a JSON file holds."""
    return json.loads(path.read_bytes())


@contextmanager
def published(folder: Path, last: str) -> Iterator[Path]:
    """Yield a draft folder whose files become those of `folder` on success.

    A folder that exists keeps its other files, and is whole once it has `last`. The first writer of that wins.
    """
    draft = _draft_in(folder if folder.is_dir() else folder.parent)
    draft.mkdir(parents=True)
    try:
        yield draft
        if not folder.is_dir():
            try:
                draft.rename(folder)
                return
            except OSError:
                if not folder.is_dir():
                    raise
        if not (folder / last).exists():
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == last):
                entry.replace(folder / entry.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_array(path: Path, array: Array | Rows) -> None:
    """Write a `.npy` file in C order, a block of rows at a time."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(array.shape)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(read_bytes(array))


def save_bundle(bundle: Bundle, folder: Path) -> None:
    """Write a bundle to a folder. `bundle.json` lists its files, which are numbered as names may be a user's text."""
    with published(folder, _INDEX) as draft:
        arrays: dict[str, str] = {}
        packed: dict[str, Array] = {}
        for number, (name, array) in enumerate(bundle.arrays.items()):
            if math.prod(array.shape) * array.dtype.itemsize > _OWN_FILE_BYTES:
                arrays[name] = f"array-{number}.npy"
                write_array(draft / arrays[name], array)
            else:
                # safetensors writes memory as it lies, which scrambles any other order.
                packed[name] = np.array(array[:] if isinstance(array, Rows) else array, order="C")
                arrays[name] = _PACKED
        if packed:
            (draft / _PACKED).write_bytes(safetensors.numpy.save(packed))
        tables = {name: f"table-{number}.parquet" for number, name in enumerate(bundle.tables)}
        for name, file in tables.items():
            with (draft / file).open("wb") as stream:
                bundle.tables[name].write_parquet(stream)
        index = {"arrays": arrays, "tables": tables, "facts": bundle.facts}
        (draft / _INDEX).write_bytes(json_text(index).encode())


def holds_bundle(folder: Path) -> bool:
    """Return whether a folder holds a completely written bundle."""
    return (folder / _INDEX).is_file()


def bundle_files(folder: Path) -> set[str]:
    """Return the names of the files that make up the bundle in a folder."""
    index = read_json(folder / _INDEX)
    return {_INDEX, *index["arrays"].values(), *index["tables"].values()}


def remove_bundle(folder: Path) -> None:
    """Remove a bundle's files, known by their names since its index may be damaged. Other files in the folder stay."""
    for file in list(folder.glob("*")):
        if _BUNDLE_FILE.fullmatch(file.name):
            file.unlink(missing_ok=True)
    remove_if_empty(folder)


def load_facts(folder: Path) -> dict[str, Json]:
    """Read a stored bundle's JSON facts, without its arrays or tables."""
    return read_json(folder / _INDEX)["facts"]


def load_tables(folder: Path, names: Collection[str]) -> dict[str, pl.DataFrame]:
    """Read those of a stored bundle's tables that have these names."""
    files = read_json(folder / _INDEX)["tables"]
    return {name: pl.read_parquet(folder / file, glob=False) for name, file in files.items() if name in names}


def load_bundle(folder: Path) -> Bundle:
    """Read the bundle in a folder. Large arrays come back memory-mapped."""
    index = read_json(folder / _INDEX)
    packed = safetensors.numpy.load_file(folder / _PACKED) if _PACKED in index["arrays"].values() else {}
    return Bundle(
        arrays={
            name: packed[name] if file == _PACKED else np.load(folder / file, mmap_mode="r")
            for name, file in index["arrays"].items()
        },
        tables=load_tables(folder, index["tables"]),
        facts=index["facts"],
    )
