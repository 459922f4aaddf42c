"""Parquet tables. A few kilobytes can stand for billions of cells, so the size is judged first."""

import io
import os
from pathlib import Path
from typing import IO, Any

import polars as pl

from latentcert.schema.errors import InputError
from latentcert.sources.reading import limits
from latentcert.sources.reading.grid import Grid

_VALUE_BYTES = 8
_ADVICE = "Keep only the rows and columns that the study needs."
# The numbers of the footer's fields, and of the types in Thrift's compact protocol.
_ROW_GROUPS, _CHUNKS, _CHUNK_FACTS, _VALUES, _UNPACKED = 4, 1, 3, 5, 6
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


def read_parquet(path: Path, name: str) -> Grid:
    size = limits.check_file(path)

    def check(unpacked: int) -> None:
        limits.check_unpacked(
            unpacked, size, limits.PARQUET_UNPACKED_BYTES, limits.PARQUET_RATIO_APPLIES_FROM_BYTES, name, _ADVICE
        )

    try:
        # Given an open file, polars cannot take its name for a pattern or an address.
        with path.open("rb") as stream:
            limits.check_columns(len(pl.read_parquet_schema(stream)), name)
            check(_declared_bytes(stream))
            stream.seek(0)
            frame = pl.read_parquet(stream)
    except InputError:
        raise
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, LookupError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet ({limits.first_line(error)}). Copy or save it again."
        ) from None
    # Repeated text is stored once, in the file and in the frame, but is copied as soon as it is used.
    check(sum(map(_text_bytes, frame)))
    return Grid(frame.columns, frame.get_columns())


def _text_bytes(cells: pl.Series) -> int:
    if cells.dtype in (pl.Categorical, pl.Enum):
        cells = cells.cast(pl.String)
    if cells.dtype not in (pl.String, pl.Binary):
        return 0
    return int(cells.cast(pl.Binary).bin.size().cast(pl.UInt64).sum())


def _declared_bytes(stream: IO[bytes]) -> int:
    """What the footer says that the columns unpack to. Polars does not tell."""
    stream.seek(-8, os.SEEK_END)
    length = int.from_bytes(stream.read(4), "little")
    stream.seek(-8 - length, os.SEEK_END)
    footer = _thrift(io.BytesIO(stream.read(length)), _STRUCT)
    chunks = (chunk[_CHUNK_FACTS] for group in footer.get(_ROW_GROUPS, ()) for chunk in group[_CHUNKS])
    return sum(max(_VALUE_BYTES * chunk[_VALUES], chunk[_UNPACKED]) for chunk in chunks)


def _thrift(stream: IO[bytes], kind: int, depth: int = 0) -> Any:
    """Integers, lists, and structs as dicts by field number. Other values are passed over."""
    if kind in (_I16, _I32, _I64):
        return _signed(stream)
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY):
        return stream.read(_varint(stream) if kind == _BINARY else 8 if kind == _DOUBLE else 1)
    if depth > limits.NESTING or kind not in (_LIST, _SET, _STRUCT):
        raise ValueError("its footer is damaged")
    if kind != _STRUCT:
        count, inner = divmod(stream.read(1)[0], 16)
        return [_thrift(stream, inner, depth + 1) for _ in range(_varint(stream) if count == 15 else count)]
    fields, number = {}, 0
    while head := stream.read(1)[0]:
        step, inner = divmod(head, 16)
        number = number + step if step else _signed(stream)
        # A field's type already says true or false.
        if inner not in (_TRUE, _FALSE):
            fields[number] = _thrift(stream, inner, depth + 1)
    return fields


def _varint(stream: IO[bytes]) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift


def _signed(stream: IO[bytes]) -> int:
    value = _varint(stream)
    return value >> 1 ^ -(value & 1)
