"""Reading a user's arrays, from a file or from memory."""

import math
import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from latentcert.checks.arrays import LARGEST_VALUE, Array, row_blocks
from latentcert.errors import InputError, listed, suggestion
from latentcert.inputs.array_files import SUFFIXES, open_file
from latentcert.inputs.files import first_line
from latentcert.inputs.in_memory import UNNAMED, Loaders, Raw, from_memory, widened

# The colon must follow an extension, so that of a Windows drive never matches.
_PICK = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})):(.+)", re.IGNORECASE)
_FLOAT64_EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class StoredArray:
    values: Array
    """Float32, float64 or text, in native byte order. It may be memory-mapped and read-only."""
    precision: float
    """The machine epsilon of the type in which the values were stored."""
    name: str
    """What messages call it."""


def read_arrays(origin: object, name: str) -> dict[str, StoredArray]:
    """The arrays at a path or in memory, by key. A lone array without a name has the key "latent"."""
    loaders, picked, name = _open(origin, name)
    if not loaders:
        raise InputError(f"{name} holds no arrays. Save at least one in it.")
    if picked is not None:
        if picked not in loaders:
            raise InputError(f'{name} has no array "{picked}". {suggestion(picked, loaders)}')
        return {picked: _stored(*loaders[picked](), f"{name}:{picked}")}
    # "arr_0" is what numpy.savez calls an array that was given no name.
    if list(loaders) in ([UNNAMED], ["arr_0"]):
        return {UNNAMED: _stored(*next(iter(loaders.values()))(), name)}
    return {key: _stored(*load(), f"{name}:{key}") for key, load in loaders.items()}


def read_as_stored(path: Path, name: str) -> Array:
    """The one array at a path, in its own type, for where whole numbers are labels."""
    loaders, picked, name = _open(path, name)
    if picked is not None and picked not in loaders:
        raise InputError(f'{name} has no array "{picked}". {suggestion(picked, loaders)}')
    if picked is None and len(loaders) != 1:
        raise InputError(f'{name} holds {listed(list(loaders)) or "no array"}. Pick one, as in "{name}:key".')
    return loaders[picked or next(iter(loaders))]()[0]


def sibling_names(origin: object, key: str) -> list[str] | None:
    """The array `key` of the same file or mapping as names, or None if there is none."""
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
    """The index of the first NaN or infinity, found without holding more than a block of rows."""
    if values.dtype.kind != "f":
        return None
    if values.ndim == 0:
        return None if np.isfinite(values) else ()
    largest = LARGEST_VALUE if values.dtype.itemsize > 4 else np.inf
    for rows in row_blocks(len(values), math.prod(values.shape[1:])):
        finite = np.abs(values[rows]) < largest
        if not finite.all():
            row, *rest = map(int, np.unravel_index(finite.argmin(), finite.shape))
            return (rows.start + row, *rest)
    return None


def split_pick(path: Path) -> tuple[Path, str | None]:
    """The file and the key of a path like file.npz:key."""
    match = _PICK.fullmatch(str(path))
    if match is None or os.path.isfile(path):  # noqa: PTH113 (never raises, unlike Path.is_file)
        return path, None
    return Path(match[1]), match[2].replace(os.sep, "/")


def _open(origin: object, name: str) -> tuple[Loaders, str | None, str]:
    if isinstance(origin, str | os.PathLike):
        path, picked = split_pick(Path(origin))
        if picked is not None:
            name = name.removesuffix(f":{picked}")
        return open_file(path, name), picked, name
    if isinstance(origin, Mapping):
        return {str(key): partial(_from_mapping, origin, key, name) for key in origin}, None, name
    return {UNNAMED: partial(from_memory, origin, name)}, None, name


def _from_mapping(arrays: Mapping[object, object], key: object, name: str) -> Raw:
    try:
        value = arrays[key]
    except ValueError as error:
        # What numpy.load returns reads each array only now.
        raise InputError(f"{name}:{key} cannot be read ({first_line(error)}). Save it as numbers or text.") from None
    return from_memory(value, f"{name}:{key}")


def _stored(values: Array, precision: float | None, name: str) -> StoredArray:
    kind = values.dtype.kind
    if kind in "UST":
        text = _decoded(values, name)
        return StoredArray(text.astype(text.dtype.newbyteorder("="), copy=False), _FLOAT64_EPSILON, name)
    if kind in "iub":
        return StoredArray(widened(values, np.float64), _FLOAT64_EPSILON, name)
    if kind != "f":
        raise InputError(f"{name} has the type {values.dtype}. Give real numbers, such as float32.")
    precision = max(precision or float(np.finfo(values.dtype).eps), _FLOAT64_EPSILON)
    dtype = np.float32 if values.itemsize <= 4 else np.float64
    return StoredArray(values if values.dtype == dtype else widened(values, dtype), precision, name)


def _decoded(values: Array, name: str) -> Array:
    if values.dtype.kind == "T":
        return np.array(values.tolist(), str)
    try:
        return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values
    except UnicodeDecodeError:
        raise InputError(f"{name} holds bytes that are not UTF-8. Save the names as text.") from None
