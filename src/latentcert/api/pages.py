"""Pages that lie outside a run. Each replaces only an earlier page of its own kind."""

import os
from collections.abc import Callable
from pathlib import Path

from latentcert.schema.errors import InputError

_OPENING_BYTES = 2**17


def require_replaceable(file: Path, what: str, is_ours: Callable[[bytes], bool]) -> None:
    """Refuse a file that exists, unless `is_ours` knows its opening."""
    if not os.path.lexists(file):
        return
    if file.is_file() and not file.is_symlink():
        with file.open("rb") as stream:
            if is_ours(stream.read(_OPENING_BYTES)):
                return
    raise InputError(f"{file} exists, and is no {what} that latentcert wrote. Move it, or choose another place.")


def require_page_or_nothing(page: Path, title: str) -> None:
    heading = f'<p class="eyebrow">latentcert</p>\n<h1>{title}</h1>'.encode()

    def is_ours(opening: bytes) -> bool:
        return opening.startswith(b"<!doctype html>") and heading in opening.replace(b"\r", b"")

    require_replaceable(page, f'page "{title}"', is_ours)
