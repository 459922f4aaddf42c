"""Text files, however an editor or a spreadsheet encoded them."""

import codecs
import re
from pathlib import Path

from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name

from latentcert.readers.limits import check_file
from latentcert.schema.errors import InputError

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_UTF8_LETTER = re.compile(rb"[\xc3-\xc5\xce-\xd1][\x80-\xbf]|[\xe2-\xe9][\x80-\xbf]{2}")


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
    if not data.isascii() or b"\0" in data:
        data = _decode(data, path.name, encoding).lstrip("\ufeff").encode()
    if b"\0" in data:
        raise InputError(f"{path.name} is not a text file. Check its extension, or save it as UTF-8 text.")
    if b"\r" in data:
        # Python's csv module writes two returns on Windows unless told not to.
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _decode(data: bytes, name: str, given: str | None) -> str:
    declared = (
        given or next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None) or _bare_utf16(data)
    )
    try:
        return data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        fault = error.start
    # Reading a partly UTF-8 file as Windows-1252 would silently garble its names.
    if declared is None and (b"\0" in data or not _UTF8_LETTER.search(data)):
        try:
            return data.decode("latin-1" if b"\0" in data else "cp1252")
        except UnicodeDecodeError as error:
            fault = error.start
    line = data.count(b"\n", 0, fault) + 1
    raise InputError(
        f"{name}, line {line}: the byte 0x{data[fault]:02X} does not fit the encoding of the rest. "
        "Save the file as UTF-8."
    )


def _bare_utf16(data: bytes) -> str | None:
    """Without a mark, UTF-16 shows as a zero in every other byte."""
    even, odd = data[0:2000:2], data[1:2000:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
            return encoding
    return None
