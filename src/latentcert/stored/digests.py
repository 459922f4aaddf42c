"""Hashes of content. They never depend on a file's format, a path or an array's memory order."""

import hashlib
from pathlib import Path

import numpy as np
import polars as pl
import rfc8785

from latentcert.checks.arrays import Array, Bundle, Json, Rows
from latentcert.stored.blocks import read_bytes

_TEXT_BLOCK = 100_000


def json_digest(value: Json) -> str:
    """Return the SHA-256, in hexadecimal, of a JSON value's RFC 8785 canonical form."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def content_digest(content: bytes) -> str:
    """Return the SHA-256 of some bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def array_digest(array: Array | Rows) -> str:
    """Return the SHA-256 of an array: of the text `dtype|shape|`, and then its values in C order."""
    shape = ",".join(str(size) for size in array.shape)
    digest = hashlib.sha256(f"{array.dtype.name}|{shape}|".encode())
    if not array.shape:
        digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()
    for content in read_bytes(array):
        digest.update(content)
    return digest.hexdigest()


def _column_digest(nulls: pl.Series, column: pl.Series) -> str:
    """Return the SHA-256 of a column: of which rows were null, and then its values as UTF-8 text or float64."""
    digest = hashlib.sha256(nulls.to_numpy().astype(np.uint8).tobytes())
    if column.dtype == pl.String:
        digest.update(column.str.len_bytes().to_numpy().astype("<i8").tobytes())
        for start in range(0, len(column), _TEXT_BLOCK):
            digest.update("".join(column.slice(start, _TEXT_BLOCK).to_list()).encode())
    else:
        digest.update(column.to_numpy().astype("<f8").tobytes())
    return digest.hexdigest()


def table_digest(table: pl.DataFrame) -> str:
    """Return the SHA-256 of a table of text, numbers or booleans. The order of its columns does not count."""
    filled = table.select(pl.col(pl.String).fill_null(""), pl.exclude(pl.String).cast(pl.Float64).fill_null(0.0))
    nulls = table.select(pl.all().is_null()).get_columns()
    return json_digest({each.name: _column_digest(each, filled.get_column(each.name)) for each in nulls})


def bundle_digest(bundle: Bundle) -> str:
    """Return the SHA-256 of a bundle: of its facts, and the digests of its arrays and tables."""
    return json_digest(
        {
            "arrays": {name: array_digest(array) for name, array in bundle.arrays.items()},
            "tables": {name: table_digest(table) for name, table in bundle.tables.items()},
            "facts": bundle.facts,
        }
    )
