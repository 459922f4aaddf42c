"""Zip archives, as workbooks, arrays and recordings come in. None is ever extracted to disk."""

import os
import struct
import zipfile
from typing import IO

from latentcert.readers import limits
from latentcert.schema.errors import InputError

_LOCAL_HEADER = struct.Struct("<26xHH")


def check_archive(archive: zipfile.ZipFile, size: int, limit_bytes: int, name: str, advice: str) -> None:
    """Judges an archive of `size` bytes by its directory, before any member is unpacked."""
    members = archive.infolist()
    if len(members) > limits.ARCHIVE_MEMBERS:
        raise InputError(f"{name} has {len(members):,} members; the limit is {limits.ARCHIVE_MEMBERS:,}. {advice}")
    unpacked = sum(member.file_size for member in members if member.compress_type != zipfile.ZIP_STORED)
    if unpacked > limit_bytes:
        raise InputError(
            f"{name} unpacks to {limits.amount(unpacked)}; the limit is {limits.amount(limit_bytes)}. {advice}"
        )
    if unpacked > max(limits.RATIO_APPLIES_FROM_BYTES, limits.PACKING_RATIO * size):
        raise InputError(
            f"{name} unpacks to {unpacked // size:,} times its size; the limit is {limits.PACKING_RATIO}. {advice}"
        )


def seek_content(archive: IO[bytes], header_offset: int) -> int:
    """Moves to a member's first byte. Its own header may be longer than its entry in the directory says."""
    archive.seek(header_offset)
    return archive.seek(sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
