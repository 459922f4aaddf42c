"""Text files, however an editor or a spreadsheet encoded them."""

import codecs
from pathlib import Path

from charset_normalizer import from_bytes
from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name

from latentcert.readers.limits import check_file
from latentcert.schema.errors import InputError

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
