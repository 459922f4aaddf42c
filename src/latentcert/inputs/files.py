"""Opening a user's file as text or as a zip archive, within limits on its size."""

import codecs
import os
import stat
import struct
import zipfile
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes
from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name

from latentcert.errors import InputError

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


_LOCAL_HEADER = struct.Struct("<26xHH")


def check_archive(archive: zipfile.ZipFile, size: int, limit_bytes: int, name: str, advice: str) -> None:
    """Judges an archive of `size` bytes by its directory, before any member is unpacked."""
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
    """Moves to a member's first byte. Its own header may be longer than its entry in the directory says."""
    archive.seek(header_offset)
    return archive.seek(sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size))), os.SEEK_CUR)


_USUAL = ["utf_8", "utf_16", "utf_32", "cp1252"]


def codec_name(encoding: str) -> str:
    """The one name, of the many that Python takes, by which charset_normalizer knows a text encoding."""
    try:
        name = iana_name(codecs.lookup(encoding).name.removesuffix("-sig"), strict=False)
    except (LookupError, ValueError):
        name = ""
    if name not in IANA_SUPPORTED:
        raise ValueError(f'"{encoding}" is not a known encoding. Give a name such as "windows-1251" or "shift-jis"')
    return name


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text, with no byte-order mark and with every line ended by a line feed."""
    return read_utf8(path, limit_bytes).decode()


def read_utf8(
    path: Path, limit_bytes: int, advice: str = "Is it the right file?", encoding: str | None = None
) -> bytes:
    """As `read_text`, but as UTF-8, so that a large plain file is never copied."""
    check_file(path, limit_bytes, advice)
    data = path.read_bytes()
    if encoding or not data.isascii() or b"\0" in data:
        known = encoding or _bare_utf16(data)
        data = _as_utf8(data, path.name, [known] if known else _USUAL)
    if b"\0" in data:
        raise _not_text(path.name)
    if b"\r" in data:
        # Python's csv module writes two returns on Windows unless told not to.
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _as_utf8(data: bytes, name: str, encodings: list[str]) -> bytes:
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


def _not_text(name: str) -> InputError:
    return InputError(
        f"{name} is not a text file, or not in the encoding that was expected. "
        "Check its extension and source.encoding, or save it as UTF-8 text."
    )


def _bare_utf16(data: bytes) -> str | None:
    """Without a mark, UTF-16 shows as a zero in every other byte. The library takes that for valid UTF-8."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return None
    even, odd = data[0:2000:2], data[1:2000:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
            return encoding
    return None
