"""The digests that the manual's page on the run folder defines."""

import hashlib
import math

import numpy as np
import polars as pl
import rfc8785

from latentcert.checks.arrays import Array, Bundle, Json, row_blocks


def json_digest(value: Json) -> str:
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def array_digest(array: Array) -> str:
    state = hashlib.sha256(f"{array.dtype.name}|{','.join(map(str, array.shape))}|".encode())
    rows = np.atleast_1d(array)
    for block in row_blocks(len(rows), math.prod(rows.shape[1:])):
        state.update(rows[block].astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return state.hexdigest()


def directions_digest(directions: Array) -> str:
    """As a study's identity holds it."""
    return f"sha256:{array_digest(directions.astype(np.float64).reshape(len(directions), -1))}"


def column_digest(column: pl.Series) -> str:
    state = hashlib.sha256(column.is_null().to_numpy().astype(np.uint8).tobytes())
    if column.dtype == pl.String:
        text = column.fill_null("")
        state.update(text.str.len_bytes().to_numpy().astype("<i8").tobytes())
        for start in range(0, len(text), 50_000):
            state.update(text.slice(start, 50_000).str.join("").item().encode())
    else:
        state.update(column.cast(pl.Float64).fill_null(0).to_numpy().astype("<f8").tobytes())
    return state.hexdigest()


def table_digest(table: pl.DataFrame) -> str:
    return json_digest({column.name: column_digest(column) for column in table})


def bundle_digest(bundle: Bundle) -> str:
    arrays = {name: array_digest(array) for name, array in bundle.arrays.items()}
    tables = {name: table_digest(table) for name, table in bundle.tables.items()}
    return json_digest({"arrays": arrays, "tables": tables, "facts": bundle.facts})
