"""Limits on size and nesting, far above real inputs, so that a wrong file cannot fill the memory."""

import stat
from pathlib import Path

from latentcert.schema.errors import InputError

TABLE_BYTES = 4 * 2**30
COLUMNS = 100_000
CELL_CHARACTERS = 10_000_000
TITLE_ROWS = 50
NESTING = 32
WORKBOOK_UNPACKED_BYTES = 2 * 2**30
SHEET_CELLS = 100_000_000
PARQUET_CELLS = 2_000_000_000
ARRAYS_UNPACKED_BYTES = 64 * 2**30
ARRAY_HEADER_BYTES = 16 * 2**20
ARCHIVE_MEMBERS = 100_000
HDF5_LINKS = 5_000_000
BATCH_BYTES = 2**30
"""Of what cannot be read in parts: an HDF5 chunk, or one observation."""
METADATA_BYTES = 2**28
PACKING_RATIO = 500
# A small array of zeros packs a thousandfold and harms nobody.
RATIO_APPLIES_FROM_BYTES = 2**28


def amount(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"


def check_file(path: Path, limit_bytes: int | None = None, advice: str = "Is it the right file?") -> int:
    """The size of a file that exists, can be read and is within the limit."""
    try:
        status = path.stat()
        regular = stat.S_ISREG(status.st_mode)
        if regular:
            path.open("rb").close()
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be opened: {first_line(error)}.") from None
    if not regular:
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise InputError(f"{path} is {kind}. Give the path of a file.")
    if limit_bytes is not None and status.st_size > limit_bytes:
        raise InputError(f"{path.name} is {amount(status.st_size)}; the limit is {amount(limit_bytes)}. {advice}")
    return status.st_size


def check_columns(count: int, name: str) -> None:
    if count > COLUMNS:
        raise InputError(f"{name} has {count:,} columns; the limit is {COLUMNS:,}. Save the numbers as an array.")


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160].rstrip(".")
