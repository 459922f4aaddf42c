"""The array formats. Each is opened as named loaders, so that only what is asked for is read."""

import importlib
import json
import math
import pickle
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from latentcert.checks.arrays import Array, row_blocks
from latentcert.errors import InputError, missing_extra
from latentcert.inputs.files import (
    ARRAY_HEADER_BYTES,
    ARRAYS_UNPACKED_BYTES,
    BATCH_BYTES,
    HDF5_LINKS,
    NESTING,
    PACKING_RATIO,
    RATIO_APPLIES_FROM_BYTES,
    amount,
    check_archive,
    check_file,
    first_line,
    seek_content,
)
from latentcert.inputs.in_memory import (
    BFLOAT16_EPSILON,
    UNNAMED,
    Loaders,
    Raw,
    comes_from,
    from_bfloat16,
    from_memory,
    spooled,
    widened,
)


def open_torch(path: Path, size: int, name: str) -> Loaders:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise missing_extra("torch", f"Reading {name}") from None
    zipped = zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, size, ARRAYS_UNPACKED_BYTES, name, "Save it with torch.save.")
            # Mapping would take packed bytes for values.
            zipped = all(m.compress_type == zipfile.ZIP_STORED for m in archive.infolist())
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        raise InputError(
            f"{name} holds more than tensors, or is no torch file, and other objects are never unpickled. "
            "Save a tensor or a dict of tensors with torch.save."
        ) from None
    if not isinstance(content, Mapping):
        return {UNNAMED: partial(from_memory, content, name)}
    return {key: partial(from_memory, value, f"{name}:{key}") for key, value in _leaves(content, name)}


def _leaves(content: Mapping[Any, Any], name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Tensors and lists under dotted keys. A checkpoint's epoch and other lone values are passed over."""
    if depth > NESTING:
        raise InputError(f"{name}: the nesting passes the limit of {NESTING}. Save a flat dict of tensors.")
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _leaves(value, name, depth + 1))
        elif isinstance(value, list | tuple) or comes_from(value, "torch", "Tensor"):
            yield str(key), value


HDF5_SUFFIXES = (".h5", ".hdf5")
_CHUNK_CACHE_BYTES = 2**26
_DAMAGE_HDF5 = (OSError, RuntimeError, KeyError, ValueError, TypeError)


@contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE_HDF5 as error:
        raise InputError(
            f"{place} is cut short, damaged, or no HDF5 ({first_line(error)}). Copy or save it again."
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
    check_file(path)
    with reading(name):
        file = h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
    with file:
        count = iter(range(HDF5_LINKS))

        def fault(key: bytes, link: Any) -> str | None:
            if next(count, None) is None:
                return f"{name} has over {HDF5_LINKS:,} entries, which is the limit. Keep only what is needed."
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
        if (least := size * max(math.prod(shape[1:]), math.prod(dataset.chunks or ()))) > BATCH_BYTES:
            raise InputError(
                f"{place} has rows or chunks of {amount(least)}; the limit is "
                f"{amount(BATCH_BYTES)}. Save it in smaller ones."
            )
        total += size * math.prod(shape)
    held = datasets[0].file.id.get_filesize()
    allowed = max(ARRAYS_UNPACKED_BYTES if streamed else RATIO_APPLIES_FROM_BYTES, held)
    if total > max(allowed, min(PACKING_RATIO * held, math.inf if streamed else ARRAYS_UNPACKED_BYTES)):
        raise InputError(
            f"{place} declares {amount(total)} in a file of {amount(held)}, which is past the limit. "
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


SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", *HDF5_SUFFIXES)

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
    size = check_file(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{name} is not an array file. Save it as .npy, .npz, .safetensors, .pt or .h5.")
    if suffix in HDF5_SUFFIXES:
        return open_arrays(path, name)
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
            f"{name} is damaged, or is not what its extension says ({first_line(error)}). Copy or save it again."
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
        check_archive(archive, size, ARRAYS_UNPACKED_BYTES, name, _UNCOMPRESSED)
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
        if length > min(size - 8, ARRAY_HEADER_BYTES):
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
