"""The array formats. Each is opened as named loaders, so that only what is asked for is read."""

import json
import math
import pickle
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from latentcert.readers import hdf5, limits
from latentcert.readers.archives import check_archive, seek_content
from latentcert.readers.in_memory import UNNAMED, Loaders, Raw
from latentcert.readers.torch_files import open_torch
from latentcert.readers.widening import BFLOAT16_EPSILON, from_bfloat16, widened
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", *hdf5.SUFFIXES)

_SAFETENSORS_TYPES = {
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    "BF16": "<u2",
    "BOOL": "?",
}
_DAMAGE = (
    *(ValueError, TypeError, LookupError, EOFError, OSError, RuntimeError, OverflowError, SyntaxError),
    *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_UNCOMPRESSED = "Save it uncompressed, with numpy.savez."


def open_file(path: Path, name: str) -> Loaders:
    size = limits.check_file(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{name} is not an array file. Save it as .npy, .npz, .safetensors, .pt or .h5.")
    if suffix in hdf5.SUFFIXES:
        return hdf5.open_arrays(path, name)
    with _reading(name):
        if suffix == ".safetensors":
            return _open_safetensors(path, size, name)
        if suffix in (".pt", ".pth"):
            return open_torch(path, size, name)
        with path.open("rb") as stream:
            start = stream.read(2)
        if start[:1] == pickle.PROTO:
            raise InputError(f"{name} is a pickle, which is never loaded. Save the array with numpy.save.")
        return _open_npz(path, size, name) if start == b"PK" else {UNNAMED: partial(_load_npy, path, size, name)}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{name} does not fit in memory. Save it as .npy, which is read in place.") from None
    except _DAMAGE as error:
        raise InputError(
            f"{name} is damaged, or is not what its extension says ({limits.first_line(error)}). Copy or save it again."
        ) from None


def _check_size(shape: tuple[int, ...], dtype: np.dtype[Any], available: int, name: str) -> None:
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or needed > available:
        raise InputError(
            f"{name} is cut short: the shape {shape} needs {needed:,} bytes; it has {max(available, 0):,}. "
            "Copy or save it again."
        )


def _mapped(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"]) -> Array:
    if math.prod(shape) * dtype.itemsize == 0:
        return np.empty(shape, dtype)
    return np.memmap(path, dtype, "r", offset, shape, order)


def _npy_header(stream: IO[bytes], size: int, name: str) -> tuple[tuple[int, ...], np.dtype[Any], Literal["C", "F"]]:
    formats = np.lib.format
    first = formats.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds Python objects, which are never unpickled. "
            "Save it again after .astype(float), or .astype(str) for names."
        )
    _check_size(shape, dtype, size - stream.tell(), name)
    return shape, dtype, "F" if fortran else "C"


def _load_npy(path: Path, size: int, name: str) -> Raw:
    with _reading(name), path.open("rb") as stream:
        header = _npy_header(stream, size, name)
        return _mapped(path, stream.tell(), *header), None


def _open_npz(path: Path, size: int, name: str) -> Loaders:
    with zipfile.ZipFile(path) as archive:
        check_archive(archive, size, limits.ARRAYS_UNPACKED_BYTES, name, _UNCOMPRESSED)
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")}
    return {key: partial(_load_member, path, member, f"{name}:{key}") for key, member in members.items()}


def _load_member(path: Path, member: zipfile.ZipInfo, name: str) -> Raw:
    with _reading(name), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        header = _npy_header(stream, member.file_size, name)
        if member.compress_type != zipfile.ZIP_STORED:
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False), None
        with path.open("rb") as whole:
            return _mapped(path, seek_content(whole, member.header_offset) + stream.tell(), *header), None


def _open_safetensors(path: Path, size: int, name: str) -> Loaders:
    """Read here because the library's NumPy loader copies every array and has no bfloat16."""
    with path.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        if length > min(size - 8, limits.ARRAY_HEADER_BYTES):
            raise ValueError(f"its header claims {length:,} bytes")
        entries = dict(json.loads(stream.read(length)))
    entries.pop("__metadata__", None)
    return {
        key: partial(_load_safetensor, path, entry, 8 + length, size, f"{name}:{key}") for key, entry in entries.items()
    }


def _load_safetensor(path: Path, entry: Any, start: int, size: int, name: str) -> Raw:
    with _reading(name):
        stored, shape, (begin, end) = entry["dtype"], tuple(map(int, entry["shape"])), entry["data_offsets"]
        if stored not in _SAFETENSORS_TYPES:
            raise InputError(f"{name} has the type {stored}, which is not read. Save it as float32 or bfloat16.")
        dtype = np.dtype(_SAFETENSORS_TYPES[stored])
        _check_size(shape, dtype, size - start - begin, name)
        if begin < 0 or end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError("its offsets do not fit its shape")
        values = _mapped(path, start + begin, shape, dtype, "C")
        if stored != "BF16":
            return values, None
        return widened(values, np.float32, from_bfloat16), BFLOAT16_EPSILON
