"""Torch's files. They are pickles, so torch reads them, and only their tensors and lists."""

import importlib
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from latentcert.readers import limits
from latentcert.readers.archives import check_archive
from latentcert.readers.in_memory import UNNAMED, Loaders, comes_from, from_memory
from latentcert.schema.errors import InputError, missing_extra


def open_torch(path: Path, size: int, name: str) -> Loaders:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise missing_extra("torch", f"Reading {name}") from None
    zipped = zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            check_archive(archive, size, limits.ARRAYS_UNPACKED_BYTES, name, "Save it with torch.save.")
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
    if depth > limits.NESTING:
        raise InputError(f"{name}: the nesting passes the limit of {limits.NESTING}. Save a flat dict of tensors.")
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _leaves(value, name, depth + 1))
        elif isinstance(value, list | tuple) or comes_from(value, "torch", "Tensor"):
            yield str(key), value
