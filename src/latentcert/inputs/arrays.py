"""Reading a user's arrays, from memory or from .npy, .npz, safetensors, torch and HDF5 files.

Each origin is opened as a loader for each of its keys, so that only what is asked for is read.
"""

import importlib
import json
import math
import os
import pickle
import re
import struct
import tokenize
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from latentcert.checks.arrays import LARGEST_VALUE, Array, row_blocks
from latentcert.errors import InputError, listed, missing_extra, suggestion
from latentcert.inputs import files
from latentcert.inputs.in_memory import (
    BFLOAT16_EPSILON,
    UNNAMED,
    Loaders,
    Raw,
    as_mapping,
    comes_from,
    from_bfloat16,
    from_memory,
    spooled,
    widened,
)
from latentcert.stored.blocks import read_blocks

HDF5_SUFFIXES = (".h5", ".hdf5")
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
# The colon must follow an extension, so that of a Windows drive never matches.
_PICK = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})):(.+)", re.IGNORECASE)
_FLOAT64_EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class StoredArray:
    """A user's array as floats or text, with the precision in which it was stored."""

    values: Array
    """Float32, float64 or text, in native byte order. It may be memory-mapped and read-only."""
    precision: float
    """The machine epsilon of the type in which the values were stored."""
    name: str
    """What messages call the array."""
    given_as: np.dtype[Any] | None = None
    """The type that its numbers had, if they were widened: whole numbers, truth values or float16."""


def read_arrays(origin: object, name: str) -> dict[str, StoredArray]:
    """Read the arrays at a path or in memory, by key. A lone array without a name has the key "latent"."""
    loaders, picked, name = _open(origin, name)
    if not loaders:
        raise InputError(f"{name} holds no arrays. Save at least one in it.")
    if picked is not None:
        _require_key(loaders, picked, name)
        return {picked: _as_stored_array(*loaders[picked](), f"{name}:{picked}")}
    # "arr_0" is what numpy.savez calls an array that was given no name.
    if list(loaders) in ([UNNAMED], ["arr_0"]):
        return {UNNAMED: _as_stored_array(*next(iter(loaders.values()))(), name)}
    return {key: _as_stored_array(*load(), f"{name}:{key}") for key, load in loaders.items()}


def read_as_stored(path: Path, name: str) -> Array:
    """Read the one array at a path without converting it to floats, so that whole numbers can serve as labels."""
    loaders, picked, name = _open(path, name)
    if picked is not None:
        _require_key(loaders, picked, name)
    elif len(loaders) != 1:
        raise InputError(f'{name} holds {listed(list(loaders)) or "no array"}. Pick one, as in "{name}:key".')
    return loaders[picked or next(iter(loaders))]()[0]


def sibling_names(origin: object, key: str) -> list[str] | None:
    """Read a list of names from the array `key` of a file or mapping. None if it has no such array."""
    is_path = isinstance(origin, str | os.PathLike)
    loaders, _, name = _open(origin, split_pick(Path(str(origin)))[0].name if is_path else "arrays")
    if key not in loaders:
        return None
    values, _ = loaders[key]()
    if values.ndim != 1:
        raise InputError(f"{name}:{key} has the shape {values.shape}. Give a flat list of names.")
    if values.dtype.kind not in "USTiuf":
        raise InputError(f"{name}:{key} has the type {values.dtype}. Give the names as text or whole numbers.")
    if values.dtype.kind == "f":
        return [str(value).removesuffix(".0") for value in values]
    return [unicodedata.normalize("NFC", str(value).strip()) for value in _decoded(values, f"{name}:{key}").tolist()]


def first_non_finite(values: Array) -> tuple[int, ...] | None:
    """The index of the first NaN, infinity or overflowing value, or None. Only a block of rows is held at a time."""
    if values.dtype.kind != "f":
        return None
    if values.ndim == 0:
        return None if np.isfinite(values) else ()
    for rows, block in read_blocks(values):
        finite = np.abs(block) < LARGEST_VALUE if values.dtype.itemsize > 4 else np.isfinite(block)
        if not finite.all():
            row, *rest = map(int, np.unravel_index(finite.argmin(), finite.shape))
            return (rows.start + row, *rest)
    return None


def split_pick(path: Path) -> tuple[Path, str | None]:
    """Split a path like file.npz:key into the file and the key, which is None if the path has none."""
    match = _PICK.fullmatch(str(path))
    if match is None or os.path.isfile(path):  # noqa: PTH113 (never raises, unlike Path.is_file)
        return path, None
    return Path(match[1]), match[2].replace(os.sep, "/")


def _open(origin: object, name: str) -> tuple[Loaders, str | None, str]:
    """Open a path or an object in memory as (its loaders by key, the key that the path picks, its name)."""
    if isinstance(origin, str | os.PathLike):
        path, picked = split_pick(Path(origin))
        if picked is not None:
            name = name.removesuffix(f":{picked}")
        return _open_file(path, name), picked, name
    if (arrays := as_mapping(origin)) is not None:
        return {str(key): partial(_from_mapping, arrays, key, name) for key in arrays}, None, name
    return {UNNAMED: partial(from_memory, origin, name)}, None, name


def _require_key(loaders: Loaders, key: str, name: str) -> None:
    """Refuse a key that names none of the arrays, and suggest the nearest."""
    if key not in loaders:
        raise InputError(f'{name} has no array "{key}". {suggestion(key, loaders)}')


def _from_mapping(arrays: Mapping[object, object], key: object, name: str) -> Raw:
    """Load the array under one key of a dictionary, or of what `numpy.load` returned."""
    try:
        value = arrays[key]
    except ValueError as error:
        # What numpy.load returns reads each array only now.
        raise InputError(
            f"{name}:{key} cannot be read ({files.first_line(error)}). Save it as numbers or text."
        ) from None
    return from_memory(value, f"{name}:{key}")


def _as_stored_array(values: Array, precision: float | None, name: str) -> StoredArray:
    """Convert an array to float32, float64 or text, and note the precision of the type that it had."""
    kind = values.dtype.kind
    if kind in "UST":
        text = _decoded(values, name)
        return StoredArray(text.astype(text.dtype.newbyteorder("="), copy=False), _FLOAT64_EPSILON, name)
    if kind in "iub":
        return StoredArray(widened(values, np.float64), _FLOAT64_EPSILON, name, values.dtype.newbyteorder("="))
    if kind != "f":
        raise InputError(f"{name} has the type {values.dtype}. Give real numbers, such as float32.")
    precision = max(precision or float(np.finfo(values.dtype).eps), _FLOAT64_EPSILON)
    dtype = np.float32 if values.itemsize <= 4 else np.float64
    given_as = np.dtype(np.float16) if values.itemsize < 4 else None
    return StoredArray(values if values.dtype == dtype else widened(values, dtype), precision, name, given_as)


def _decoded(values: Array, name: str) -> Array:
    """An array of bytes or variable-width strings as fixed-width text. Any other array is returned as it is."""
    if values.dtype.kind == "T":
        return np.array(values.tolist(), str)
    try:
        return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values
    except UnicodeDecodeError:
        raise InputError(f"{name} holds bytes that are not UTF-8. Save the names as text.") from None


def _open_file(path: Path, name: str) -> Loaders:
    """Open an array file of any format as a loader for each array in it."""
    size = files.check_file(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{name} is not an array file. Save it as .npy, .npz, .safetensors, .pt or .h5.")
    if suffix in HDF5_SUFFIXES:
        return _open_hdf5(path, name)
    with reading(name):
        if suffix == ".safetensors":
            return _open_safetensors(path, size, name)
        if suffix in (".pt", ".pth"):
            return _open_torch(path, size, name)
        with path.open("rb") as stream:
            start = stream.read(2)
        if start[:1] == pickle.PROTO:
            raise InputError(f"{name} is a pickle, which is never loaded. Save the array with numpy.save.")
        return _open_npz(path, size, name) if start == b"PK" else {UNNAMED: partial(_load_npy, path, size, name)}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn the errors of a damaged or oversized array file within the block into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{name} does not fit in memory. Save it as .npy, which is read in place.") from None
    except _DAMAGE as error:
        raise InputError(
            f"{name} is damaged, or is not what its extension says ({files.first_line(error)}). Copy or save it again."
        ) from None


def _check_size(shape: tuple[int, ...], dtype: np.dtype[Any], available: int, name: str) -> None:
    """Refuse an array whose declared shape needs more bytes than its file has."""
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or needed > available:
        raise InputError(
            f"{name} is cut short: the shape {shape} needs {needed:,} bytes; it has {max(available, 0):,}. "
            "Copy or save it again."
        )


def _mapped(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"]) -> Array:
    """Memory-map, read-only, the array that starts at a byte offset in a file."""
    if math.prod(shape) * dtype.itemsize == 0:
        return np.empty(shape, dtype)
    return np.memmap(path, dtype, "r", offset, shape, order)


def _raw_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape that a .npy header declares, whether the order is Fortran's, and the dtype."""
    formats = np.lib.format
    first = formats.read_magic(stream) == (1, 0)
    return (formats.read_array_header_1_0 if first else formats.read_array_header_2_0)(stream)


def _npy_header(stream: IO[bytes], size: int, name: str) -> tuple[tuple[int, ...], np.dtype[Any], Literal["C", "F"]]:
    """Read the shape, dtype and memory order from a .npy header. Refuses object arrays and cut files."""
    shape, fortran, dtype = _raw_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds Python objects, which are never unpickled. "
            "Save it again after .astype(float), or .astype(str) for names."
        )
    _check_size(shape, dtype, size - stream.tell(), name)
    return shape, dtype, "F" if fortran else "C"


def _load_npy(path: Path, size: int, name: str) -> Raw:
    """Memory-map the array of a .npy file."""
    with reading(name), path.open("rb") as stream:
        header = _npy_header(stream, size, name)
        return _mapped(path, stream.tell(), *header), None


def _open_npz(path: Path, size: int, name: str) -> Loaders:
    """Open a .npz archive as a loader for each array in it."""
    with zipfile.ZipFile(path) as archive:
        members = _members(archive, size, name)
    return {key: partial(_load_member, path, member, f"{name}:{key}") for key, member in members.items()}


def npz_members(path: Path, name: str) -> dict[str, tuple[tuple[int, ...], Callable[[], Raw]]]:
    """The shape of each array of a .npz archive, and its loader. Only the headers are read."""
    size, found = files.check_file(path), {}
    with reading(name), zipfile.ZipFile(path) as archive:
        for key, member in _members(archive, size, name).items():
            with archive.open(member) as stream:
                found[key] = _raw_header(stream)[0], partial(_load_member, path, member, f"{name}:{key}")
    return found  # type: ignore[return-value]


def _members(archive: zipfile.ZipFile, size: int, name: str) -> dict[str, zipfile.ZipInfo]:
    """The members of a .npz archive that are arrays, by key. Refuses an archive that would unpack too far."""
    files.check_archive(archive, size, files.ARRAYS_UNPACKED_BYTES, name, "Save it uncompressed, with numpy.savez.")
    return {m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")}


def _load_member(path: Path, member: zipfile.ZipInfo, name: str) -> Raw:
    """Load one array of a .npz archive: memory-mapped if it is uncompressed, and else into memory."""
    with reading(name), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        header = _npy_header(stream, member.file_size, name)
        if member.compress_type != zipfile.ZIP_STORED:
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False), None
        with path.open("rb") as whole:
            return _mapped(path, files.seek_content(whole, member.header_offset) + stream.tell(), *header), None


def _open_safetensors(path: Path, size: int, name: str) -> Loaders:
    """Open a safetensors file as a loader for each tensor. The library's own would copy them, and lacks bfloat16."""
    with path.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        if length > min(size - 8, files.ARRAY_HEADER_BYTES):
            raise ValueError(f"its header claims {length:,} bytes")
        entries = dict(json.loads(stream.read(length)))
    entries.pop("__metadata__", None)
    return {
        key: partial(_load_safetensor, path, entry, 8 + length, size, f"{name}:{key}") for key, entry in entries.items()
    }


def _load_safetensor(path: Path, entry: Any, start: int, size: int, name: str) -> Raw:
    """Memory-map one tensor of a safetensors file, given its header entry. Bfloat16 is widened to float32."""
    with reading(name):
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


def _open_torch(path: Path, size: int, name: str) -> Loaders:
    """Open a file from `torch.save` as a loader for each tensor. No other object is unpickled."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise missing_extra("torch", f"Reading {name}") from None
    zipped = zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            files.check_archive(archive, size, files.ARRAYS_UNPACKED_BYTES, name, "Save it with torch.save.")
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
    return {key: partial(from_memory, value, f"{name}:{key}") for key, value in _tensors(content, name)}


def _tensors(content: Mapping[Any, Any], name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and lists of a nested dictionary under dotted keys, and skip lone values such as the epoch."""
    if depth > files.NESTING:
        raise InputError(f"{name}: the nesting passes the limit of {files.NESTING}. Save a flat dict of tensors.")
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _tensors(value, name, depth + 1))
        elif isinstance(value, list | tuple) or comes_from(value, "torch", "Tensor"):
            yield str(key), value


def _open_hdf5(path: Path, name: str) -> Loaders:
    """Open an HDF5 file as a loader for each dataset in it."""
    with files.open_hdf5(path, name) as file, files.reading_hdf5(name):
        return {key: partial(_load_dataset, path, name, key) for key in files.dataset_keys(file)}


def _load_dataset(path: Path, name: str, key: str) -> Raw:
    """Load one dataset of an HDF5 file, in blocks of rows so that a large one can go to disk."""
    with files.open_hdf5(path, name) as file:
        dataset, place = file[key], f"{name}:{key}"
        files.check_datasets([dataset], place)
        if dataset.dtype.kind == "O" or not dataset.size or not dataset.ndim:
            with files.reading_hdf5(place):
                values = np.asarray(dataset[()])
            if values.dtype.kind == "O" and not all(isinstance(item, bytes) for item in values.flat):
                raise InputError(f"{place} has rows of unequal size. Save it as one array of numbers or of text.")
            return values.astype(bytes) if values.dtype.kind == "O" else values, None
        blocks = row_blocks(len(dataset), math.prod(dataset.shape[1:]))
        return spooled(files.read_rows(dataset, rows, place) for rows in blocks), None
