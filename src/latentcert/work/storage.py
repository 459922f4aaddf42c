"""Bundles and files on disk. Each is published by one rename, so none is ever seen half-written."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy

from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle, Rows, row_blocks

DRAFT_PREFIX = ".draft-"
_OWN_FILE_BYTES = 2**23
_INDEX = "bundle.json"
_PACKED = "arrays.safetensors"


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex}")


def write_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def json_text(value: Json) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


@contextmanager
def published(folder: Path) -> Iterator[Path]:
    """Yield a draft folder that becomes `folder` on success. If another writer got there first, it wins."""
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_array(path: Path, array: Array | Rows) -> None:
    """Write a `.npy` file in C order, a block of rows at a time."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(array.shape)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in row_blocks(len(array), math.prod(array.shape[1:])):
            file.write(np.ascontiguousarray(array[block]).tobytes())


def save_bundle(bundle: Bundle, folder: Path) -> None:
    """Files are numbered, because names may be a user's text. `bundle.json` says which is which."""
    with published(folder) as draft:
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


def load_facts(folder: Path) -> dict[str, Json]:
    return read_json(folder / _INDEX)["facts"]


def load_bundle(folder: Path) -> Bundle:
    """Large arrays come back memory-mapped."""
    index = read_json(folder / _INDEX)
    packed = safetensors.numpy.load_file(folder / _PACKED) if _PACKED in index["arrays"].values() else {}
    return Bundle(
        arrays={
            name: packed[name] if file == _PACKED else np.load(folder / file, mmap_mode="r")
            for name, file in index["arrays"].items()
        },
        tables={name: pl.read_parquet(folder / file, glob=False) for name, file in index["tables"].items()},
        facts=index["facts"],
    )
