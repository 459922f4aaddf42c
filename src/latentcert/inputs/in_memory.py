"""Making NumPy arrays from tensors, frames, lists and batches. A large result is kept on disk, memory-mapped."""

import math
import mmap
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.typing import DTypeLike

from latentcert.checks.arrays import Array, row_blocks
from latentcert.errors import InputError
from latentcert.inputs import files
from latentcert.inputs.tables.cells import is_saved_index
from latentcert.workers.machine import cache_folder

IN_MEMORY_BYTES = 2**26
"""An array that has to be copied goes to a temporary file once it is larger than this."""
BFLOAT16_EPSILON = 2.0**-7
Raw = tuple[Array, float | None]
"""An array, and the machine epsilon of the type that it was stored in, where its dtype no longer shows that."""
Loaders = dict[str, Callable[[], Raw]]
"""For each key of a file or mapping, a function that loads that array."""
UNNAMED = "latent"
"""The key of an array that was given no name."""


def from_memory(value: Any, name: str, depth: int = 0) -> Raw:
    """Convert a tensor, sparse matrix, data frame, masked array or nested list to a NumPy array."""
    if depth > files.NESTING:
        raise InputError(f"{name}: the nesting passes the limit of {files.NESTING}. Give a NumPy array.")
    if comes_from(value, "torch", "Tensor"):
        return from_tensor(value, name)
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        return value.toarray(), None
    if isinstance(value, pl.DataFrame):
        return _from_frame({column.name: column for column in value}.items(), name)
    if comes_from(value, "pandas", "DataFrame"):
        return _from_frame(value.items(), name)
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]) and value[0] is not None:
        return _stacked([from_memory(part, name, depth + 1) for part in value], name)
    if np.ma.isMaskedArray(value) and value.dtype.kind in "iufb":
        return np.where(np.ma.getmaskarray(value), np.nan, np.ma.getdata(value)), None
    try:
        values = value if isinstance(value, np.memmap) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise _uneven_rows(name) from None
    if values.dtype.name == "bfloat16":
        return widened(values, np.float32), BFLOAT16_EPSILON
    return _from_objects(values, name, depth) if values.dtype.kind == "O" else (values, None)


def from_tensor(tensor: Any, name: str) -> Raw:
    """Convert a torch tensor on any device to a dense NumPy array. Floats of under 32 bits are widened."""
    torch = sys.modules["torch"]
    try:
        tensor = tensor.detach().cpu()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            values = widened(tensor, np.float32, lambda rows: rows.float().numpy())
            return values, float(torch.finfo(tensor.dtype).eps)
        return tensor.numpy(force=True), None
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{name}: the tensor cannot be read ({files.first_line(error)}). Give a plain float tensor."
        ) from None


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """A dictionary or anything like one, such as a TensorDict or a cache of activations, as a mapping. Else None."""
    if isinstance(value, dict):
        return value
    is_like = callable(getattr(value, "keys", None)) and hasattr(value, "__getitem__")
    return _ByKeys(value) if is_like and not comes_from(value, "pandas", "DataFrame", "Series") else None


class _ByKeys(Mapping[Any, Any]):
    """A mapping over an object that has `keys`, whatever iterating over the object itself would give."""

    def __init__(self, held: Any) -> None:
        self._held, self._keys = held, list(held.keys())

    def __getitem__(self, key: Any) -> Any:
        return self._held[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def comes_from(value: object, library: str, *types: str) -> bool:
    """Whether a value is an instance of one of a library's named classes. The library is never imported for this."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in types))


def _from_objects(values: Array, name: str, depth: int) -> Raw:
    """Convert an array of Python objects to text or floats. Blanks among numbers become NaN."""
    items = values.ravel().tolist()
    if all(isinstance(item, str) for item in items):
        return values.astype(str), None
    if values.ndim == 1 and isinstance(items[0], np.ndarray | list | tuple):
        return from_memory(items, name, depth + 1)
    blanks = ("NoneType", "NAType") if values.ndim else ()
    numbers = [np.nan if type(item).__name__ in blanks else item for item in items]
    for item in numbers:
        if not isinstance(item, int | float | np.number | np.bool_):
            raise InputError(
                f"{name} holds a {type(item).__name__} where a number should be. "
                "Give a NumPy array, a tensor, a numeric frame or nested lists of numbers."
            )
    return np.array(numbers, np.float64).reshape(values.shape), None


def _from_frame(items: Any, name: str) -> Raw:
    """Convert a data frame's (label, column) pairs to one numeric array, leaving out a saved index."""
    columns = []
    for label, column in items:
        if is_saved_index(str(label)):
            continue
        values, precision = from_memory(column, f'{name}: the column "{label}"')
        if values.dtype.kind not in "iufb":
            raise InputError(f'{name}: the column "{label}" is not numeric. Pass only the numeric columns.')
        columns.append((values, precision))
    if not columns:
        raise InputError(f"{name} has no columns. Give one for each dimension.")
    values, precision = _stacked(columns, name)
    # A lone column of vectors is already the matrix.
    return values[0] if len(columns) == 1 and values.ndim > 2 else np.moveaxis(values, 0, 1), precision


def _stacked(parts: list[Raw], name: str) -> Raw:
    """Stack arrays of one shape along a new first axis. The result has the precision of the coarsest."""
    if len({(values.shape, values.dtype.kind in "iufb") for values, _ in parts}) > 1:
        raise _uneven_rows(name)
    epsilons = [
        precision or float(np.finfo(values.dtype).eps) for values, precision in parts if values.dtype.kind == "f"
    ]
    return np.stack([values for values, _ in parts]), max(epsilons, default=None)


def _uneven_rows(name: str) -> InputError:
    """The error for nested lists whose rows differ in length or type."""
    return InputError(f"{name}: the rows differ in length or type. Give the same count of numbers in each.")


def widened(values: Any, dtype: DTypeLike, convert: Callable[[Any], Array] = np.asarray) -> Array:
    """Convert an array or tensor to `dtype`, on disk if the result is large. `convert` turns its rows into NumPy."""
    size = math.prod(values.shape) * np.dtype(dtype).itemsize
    if size > IN_MEMORY_BYTES:
        # Where the disk is full or read-only, the memory may still do.
        with suppress(OSError):
            return _widened_on_disk(values, dtype, size, convert)
    return np.asarray(convert(values), dtype)


def _widened_on_disk(values: Any, dtype: DTypeLike, size: int, convert: Callable[[Any], Array]) -> Array:
    """Convert an array to `dtype` block by block into a temporary file. Raises `OSError` if the disk lacks room."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    # The run itself will need as much again.
    if size > shutil.disk_usage(cache_folder()).free / 2:
        raise OSError("too little room")
    blocks = row_blocks(len(values), math.prod(values.shape[1:]))
    return spooled(np.asarray(convert(values[rows]), dtype) for rows in blocks)


def from_bfloat16(bits: Array) -> Array:
    """Float32 values from the bits of bfloat16 values, given as uint16: they are a float32's upper half."""
    return np.asarray(np.asarray(bits, np.uint32) << 16).view(np.float32)


def spooled(batches: Iterable[Array]) -> Array:
    """Concatenate batches of rows into one array, on disk if it is large."""
    with ExitStack() as stack:
        spool = Spool(stack)
        for batch in batches:
            spool.add(batch)
        return spool.array()


class Spool:
    """Collects batches of rows into one array, which moves to a temporary file once it is large.

    The file has no name, so it vanishes with the array, even if the process is killed. `stack` closes it.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._rows = stack, 0
        self._held: list[Array] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def add(self, batch: Array) -> None:
        """Append a copy of a batch of rows, in the dtype of the first batch."""
        if not self._held:
            self._held.append(np.empty((0, *batch.shape[1:]), batch.dtype))
        self._held.append(np.array(batch, self._held[0].dtype, order="C"))
        self._rows, self._bytes = self._rows + len(batch), self._bytes + self._held[-1].nbytes
        if self._bytes > IN_MEMORY_BYTES:
            if self._file is None:
                # The system's temporary folder is often held in memory.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = self._stack.enter_context(tempfile.TemporaryFile(dir=cache_folder()))  # noqa: SIM115
            self._file.writelines(held.data for held in self._held[1:])
            del self._held[1:]

    def array(self) -> Array:
        """All the rows added so far, as one array."""
        if self._file is None:
            return np.concatenate(self._held)
        self._file.flush()
        # A worker would look for an np.memmap's file by its name.
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, self._held[0].dtype).reshape(self._rows, *self._held[0].shape[1:])
