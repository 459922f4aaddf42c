"""Parquet tables. A few kilobytes can stand for billions of cells, so the size is judged first."""

from pathlib import Path

import polars as pl

from latentcert.readers import limits
from latentcert.readers.grid import Grid
from latentcert.schema.errors import InputError


def read_parquet(path: Path, name: str) -> Grid:
    size = limits.check_file(path)
    try:
        # Given an open file, polars cannot take its name for a pattern or an address.
        with path.open("rb") as stream:
            scan = pl.scan_parquet(stream)
            check_extent(scan.select(pl.len()).collect().item(), len(scan.collect_schema()), size, name)
            frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(
            f"{name} cannot be read as Parquet ({limits.first_line(error)}). Copy or save it again."
        ) from None
    return Grid(frame.columns, frame.get_columns())


def check_extent(rows: int, columns: int, size: int, name: str) -> None:
    """The limit grows with the file, so that a large table of real measurements is never refused."""
    limits.check_columns(columns, name)
    allowed = max(limits.PARQUET_CELLS, limits.PACKING_RATIO * size)
    if rows * columns > allowed:
        raise InputError(
            f"{name} has {rows:,} rows and {columns:,} columns; the limit for a file of {limits.amount(size)} is "
            f"{allowed:,} cells. Keep only the rows and columns that the study needs."
        )
