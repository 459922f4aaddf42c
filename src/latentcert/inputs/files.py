"""Opening a user's file safely: as text, a zip archive or HDF5, and within the limits on its size."""

import codecs
import itertools
import math
import os
import re
import stat
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes
from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, missing_extra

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
"""The limit on what cannot be read in parts: an HDF5 chunk, or one observation."""
METADATA_BYTES = 2**28
PACKING_RATIO = 500
"""How many times its own size a compressed file may unpack to."""
RATIO_APPLIES_FROM_BYTES = 2**28
"""Below this, `PACKING_RATIO` is waived: a small array of zeros packs a thousandfold and harms nobody."""

_LOCAL_HEADER = struct.Struct("<26xHH")
_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]{1,10})"[^>/]*>')
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_HDF5_CACHE_BYTES = 2**26
_HDF5_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError)


def check_file(path: Path, limit_bytes: int | None = None, advice: str = "Is it the right file?") -> int:
    """The size of a file in bytes. Refuses one that is missing, unreadable, no regular file, or over the limit."""
    try:
        status = path.stat()
        regular = stat.S_ISREG(status.st_mode)
        if regular:
            with path.open("rb") as stream:
                start = stream.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be opened: {first_line(error)}.") from None
    if not regular:
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise InputError(f"{path} is {kind}. Give the path of a file.")
    if start == _LFS_POINTER:
        raise InputError(
            f"{path} is a pointer of Git LFS, and not the file itself. Fetch the files, with `git lfs pull`."
        )
    if limit_bytes is not None and status.st_size > limit_bytes:
        raise InputError(f"{path.name} is {amount(status.st_size)}; the limit is {amount(limit_bytes)}. {advice}")
    return status.st_size


def check_columns(count: int, name: str) -> None:
    """Refuse a table that has more columns than the limit."""
    if count > COLUMNS:
        raise InputError(f"{name} has {count:,} columns; the limit is {COLUMNS:,}. Save the numbers as an array.")


def amount(size: int) -> str:
    """A number of bytes in words, such as "1.5 GiB" or "8 bytes"."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"


def first_line(error: BaseException) -> str:
    """The first line of an exception's message, cut short enough to quote in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160].rstrip(".")


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text, with no byte-order mark and with every line ended by a line feed."""
    return read_utf8(path, limit_bytes).decode()


def read_utf8(
    path: Path, limit_bytes: int, advice: str = "Is it the right file?", encoding: str | None = None
) -> bytes:
    """A text file as UTF-8 bytes, with no byte-order mark and with every line ended by a line feed."""
    check_file(path, limit_bytes, advice)
    data = path.read_bytes()
    if encoding or not data.isascii() or b"\0" in data:
        known = encoding or _unmarked_utf16(data)
        data = _as_utf8(data, path.name, [known] if known else _USUAL_ENCODINGS)
    if b"\0" in data:
        raise _not_text(path.name)
    if b"\r" in data:
        # Python's csv module writes two returns on Windows unless told not to.
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def codec_name(encoding: str) -> str:
    """The name by which charset_normalizer knows a text encoding, given any of Python's names for it."""
    try:
        name = iana_name(codecs.lookup(encoding).name.removesuffix("-sig"), strict=False)
    except (LookupError, ValueError):
        name = ""
    if name not in IANA_SUPPORTED:
        raise ValueError(f'"{encoding}" is not a known encoding. Give a name such as "windows-1251" or "shift-jis"')
    return name


def _as_utf8(data: bytes, name: str, encodings: list[str]) -> bytes:
    """Convert text to UTF-8 from whichever of the encodings fits it, or refuse it with the first bad line."""
    # With no sample to judge, a byte-order mark decides, and else UTF-8 comes first. Judged by how much it looks
    # like prose, a table loses: "±0.1" in UTF-8 is read as "Â±0.1", and "¡sí!" in Windows-1252 is refused.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False).best()
    if match is not None:
        return str(match).lstrip("\ufeff").encode()
    if b"\0" in data:
        raise _not_text(name)
    line = data.decode(encodings[0], "replace").partition("\ufffd")[0].count("\n") + 1
    raise InputError(
        f"{name}, line {line}: the text is not in {' or '.join(encodings)}. "
        "Save the file as UTF-8 or, if it is a table, give its encoding in source.encoding."
    )


def _unmarked_utf16(data: bytes) -> str | None:
    """The encoding of UTF-16 text that has no byte-order mark, or None for any other data.

    It shows as a zero in every other byte, which charset_normalizer takes for valid UTF-8.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return None
    even, odd = data[0:2000:2], data[1:2000:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
            return encoding
    return None


def _not_text(name: str) -> InputError:
    """The error for a file whose bytes are not text."""
    return InputError(
        f"{name} is not a text file, or not in the encoding that was expected. "
        "Check its extension and source.encoding, or save it as UTF-8 text."
    )


def check_archive(archive: zipfile.ZipFile, size: int, limit_bytes: int, name: str, advice: str) -> None:
    """Refuse a zip archive of `size` bytes that has too many members or would unpack too far. Nothing is unpacked."""
    members = archive.infolist()
    if len(members) > ARCHIVE_MEMBERS:
        raise InputError(f"{name} has {len(members):,} members; the limit is {ARCHIVE_MEMBERS:,}. {advice}")
    unpacked = sum(member.file_size for member in members if member.compress_type != zipfile.ZIP_STORED)
    if unpacked > limit_bytes:
        raise InputError(f"{name} unpacks to {amount(unpacked)}; the limit is {amount(limit_bytes)}. {advice}")
    if unpacked > max(RATIO_APPLIES_FROM_BYTES, PACKING_RATIO * size):
        raise InputError(
            f"{name} unpacks to {unpacked // size:,} times its size; the limit is {PACKING_RATIO}. {advice}"
        )


def seek_content(archive: IO[bytes], header_offset: int) -> int:
    """Move to the first byte of a zip member's data, past its local header, and return that offset."""
    archive.seek(header_offset)
    return archive.seek(sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size))), os.SEEK_CUR)


def check_sheet(archive: zipfile.ZipFile, member: str, name: str) -> None:
    """Refuse an xlsx sheet that spans too many cells. It is loaded as a rectangle, so a stray cell can fill memory."""
    rows = columns = 0
    block = b""
    with archive.open(member) as stream:
        while fresh := stream.read(2**22):
            block = block[-256:] + fresh
            if found := _FILLED_CELL.findall(block):
                rows = max(rows, *(int(row) for _, row in found))
                columns = max(columns, *map(_column_number, {letters for letters, _ in found}))
            if rows * columns > SHEET_CELLS:
                raise InputError(
                    f"{name}: a sheet spans {rows:,} rows and {columns:,} columns; the limit is "
                    f"{SHEET_CELLS:,} cells. Delete stray cells, or save the sheet as CSV."
                )


def _column_number(letters: bytes) -> int:
    """The number of a spreadsheet column from its letters: A is 1, and AB is 28."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def check_parquet(rows: int, columns: int, size: int, name: str) -> None:
    """Refuse a Parquet or Arrow table that declares too many cells for a file of `size` bytes.

    The limit grows with the file, so that a large table of real measurements is never refused.
    """
    check_columns(columns, name)
    allowed = max(PARQUET_CELLS, PACKING_RATIO * size)
    if rows * columns > allowed:
        raise InputError(
            f"{name} has {rows:,} rows and {columns:,} columns; the limit for a file of {amount(size)} is "
            f"{allowed:,} cells. Keep only the rows and columns that the study needs."
        )


@contextmanager
def open_hdf5(path: Path, name: str) -> Iterator[Any]:
    """Open an HDF5 file for reading, and refuse one that links to another file or has too many entries."""
    try:
        import h5py
    except ImportError:
        raise missing_extra("hdf5", f"Reading {name}") from None
    with suppress(ImportError):
        import_module("hdf5plugin")  # It registers Blosc and Zstandard, which images are often packed with.
    check_file(path)
    with reading_hdf5(name):
        file = h5py.File(path, "r", rdcc_nbytes=_HDF5_CACHE_BYTES)
    with file:
        count = itertools.count(1)

        def fault(key: bytes, link: Any) -> str | None:
            """The message that refuses one link of the file, or None if the link is harmless."""
            if next(count) > HDF5_LINKS:
                return f"{name} has over {HDF5_LINKS:,} entries, which is the limit. Keep only what is needed."
            is_own = link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
            return None if is_own else _link_refusal(f"{name}:{key.decode(errors='replace')}")

        with reading_hdf5(name):
            if found := file.id.links.visit(fault, info=True):
                raise InputError(found)
        yield file


@contextmanager
def reading_hdf5(place: str) -> Iterator[None]:
    """Turn h5py's errors within the block into an `InputError` that names `place`."""
    try:
        yield
    except InputError:
        raise
    except _HDF5_DAMAGE as error:
        if re.search("unable to lock|already open for write", str(error)):
            raise InputError(
                f"{place} is locked, since the program that writes it still has it open. Close it there. If that "
                "program has crashed, run `h5clear -s` on the file."
            ) from None
        raise InputError(
            f"{place} is cut short, damaged, or no HDF5 ({first_line(error)}). Copy or save it again."
        ) from None


def _link_refusal(place: str) -> str:
    """The message for an HDF5 entry whose data lies in another file."""
    return (
        f"{place} is a link to another file, which is never followed. Copy its data into this file, or give that one."
    )


def dataset_keys(group: Any) -> list[str]:
    """The paths of all the datasets under an HDF5 group, at any depth."""
    keys: list[str] = []
    group.visititems(lambda key, entry: keys.append(key) if hasattr(entry, "chunks") else None)
    return keys


def check_chunk(size: int, place: str) -> None:
    """Refuse an array whose rows or chunks, which cannot be read in parts, have too many bytes."""
    if size > BATCH_BYTES:
        raise InputError(
            f"{place} has rows or chunks of {amount(size)}; the limit is {amount(BATCH_BYTES)}. Save smaller ones."
        )


def check_datasets(datasets: Sequence[Any], place: str, streamed: bool = False) -> None:
    """Refuse HDF5 datasets that are stored in other files, or declare far more data than their file can hold.

    What is `streamed` is never held in memory, so only a size that would take hours counts against it.
    """
    total = 0
    for dataset in datasets:
        if dataset.is_virtual or dataset.external:
            raise InputError(_link_refusal(place))
        shape, size = dataset.shape or (), dataset.dtype.itemsize
        check_chunk(size * max(math.prod(shape[1:]), math.prod(dataset.chunks or ())), place)
        total += size * math.prod(shape)
    held = datasets[0].file.id.get_filesize()
    allowed = max(ARRAYS_UNPACKED_BYTES if streamed else RATIO_APPLIES_FROM_BYTES, held)
    if total > max(allowed, min(PACKING_RATIO * held, math.inf if streamed else ARRAYS_UNPACKED_BYTES)):
        raise InputError(
            f"{place} declares {amount(total)} in a file of {amount(held)}, which is past the limit. "
            "Check that it was written to its end, or save it uncompressed."
        )


def read_rows(dataset: Any, rows: slice, place: str) -> Array:
    """Read a slice of an HDF5 dataset's rows. If they are damaged, the error names `place` and the first row."""
    with reading_hdf5(f"{place}, from row {rows.start},"):
        return dataset[rows]
