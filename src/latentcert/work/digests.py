"""Hashes of content. They never depend on a file's format, a path or an array's memory order."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl
import rfc8785

from latentcert.schema.base import Array, Json
from latentcert.schema.bundle import Bundle, Rows, row_blocks

_TEXT_BLOCK = 100_000


def json_digest(value: Json) -> str:
    """SHA-256 of the RFC 8785 canonical form."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def array_digest(array: Array | Rows) -> str:
    """SHA-256 of `dtype|shape|`, then the values in C order."""
    shape = ",".join(str(size) for size in array.shape)
    digest = hashlib.sha256(f"{array.dtype.name}|{shape}|".encode())
    if not array.shape:
        digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()
    for block in row_blocks(len(array), math.prod(array.shape[1:])):
        digest.update(np.ascontiguousarray(array[block]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _column_digest(column: pl.Series) -> str:
    digest = hashlib.sha256(column.is_null().to_numpy().astype(np.uint8).tobytes())
    if column.dtype == pl.String:
        text = column.fill_null("")
        digest.update(text.str.len_bytes().to_numpy().astype("<i8").tobytes())
        for start in range(0, len(text), _TEXT_BLOCK):
            digest.update("".join(text.slice(start, _TEXT_BLOCK).to_list()).encode())
    else:
        digest.update(column.cast(pl.Float64).fill_null(0.0).to_numpy().astype("<f8").tobytes())
    return digest.hexdigest()


def table_digest(table: pl.DataFrame) -> str:
    """Columns hold text, numbers or booleans. Their order does not count."""
    return json_digest({column.name: _column_digest(column) for column in table.get_columns()})


def bundle_digest(bundle: Bundle) -> str:
    return json_digest(
        {
            "arrays": {name: array_digest(array) for name, array in bundle.arrays.items()},
            "tables": {name: table_digest(table) for name, table in bundle.tables.items()},
            "facts": bundle.facts,
        }
    )


def fingerprint(content: bytes | str) -> int:
    """64 bits that stand for one observation in the record of looks."""
    data = content.encode() if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def fingerprints(texts: Iterable[str]) -> Array:
    return np.fromiter(map(fingerprint, texts), np.uint64)


def mixed(keys: Array) -> Array:
    """SplitMix64's finaliser: a one-to-one scrambling of uint64, after which sums of keys do not collide."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def row_keys(array: Array | Rows) -> Array:
    """Like `row_fingerprints` and far quicker, but with other values. The record of looks holds both kinds."""
    width = math.prod(array.shape[1:])
    keys, weights = np.empty(len(array), np.uint64), mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    for block in row_blocks(len(array), width):
        with np.errstate(over="ignore"):
            rows = np.asarray(array[block], np.float32) + np.float32(0)  # Adding zero drops the sign of −0.
        keys[block] = np.einsum("ij,j->i", rows.reshape(len(rows), width).view(np.uint32), weights)
    return mixed(keys)


def row_fingerprints(array: Array | Rows) -> Array:
    """One fingerprint a row. Values are rounded to float32, so saving at another precision hides no look."""
    prints = np.empty(len(array), np.uint64)
    for block in row_blocks(len(array), math.prod(array.shape[1:])):
        with np.errstate(over="ignore"):
            rows = np.asarray(array[block], np.float32)
        prints[block] = [fingerprint(row.tobytes()) for row in rows]
    return prints
