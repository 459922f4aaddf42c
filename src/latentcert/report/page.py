"""HTML pages: one file each, with no script and nothing fetched."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from latentcert.checks import reasons
from latentcert.checks.exhibits import Exhibit, Figure
from latentcert.checks.reasons import digits_apart, number
from latentcert.errors import InputError, plain
from latentcert.report import tables, text
from latentcert.report import text as reading
from latentcert.report import text as wording
from latentcert.report.exhibits import named_apart
from latentcert.report.figures.svg import Drawing, draw_panels
from latentcert.stored.records import CertificateRecord, Dossier

_SHORT_TABLE = 12


@dataclass(frozen=True)
class Shown:
    """An exhibit with its panels drawn."""

    exhibit: Exhibit
    drawings: list[Drawing]

    @property
    def is_long_table(self) -> bool:
        return not isinstance(self.exhibit, Figure) and len(self.exhibit.rows) > _SHORT_TABLE


def prepare(exhibits: Iterable[Exhibit]) -> list[Shown]:
    return [Shown(exhibit, draw_panels(exhibit) if isinstance(exhibit, Figure) else []) for exhibit in exhibits]


def _printable(value: object) -> object:
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("latentcert.report"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(reasons=reasons, reading=reading, tables=tables, text=text, wording=wording)
    environment.globals.update(number=number, digits_apart=digits_apart)
    return environment


def certificate_page(
    certificate: CertificateRecord,
    dossier: Dossier,
    gates: Shown,
    exhibits: list[Shown],
    diagnostics: dict[str, list[Shown]],
) -> str:
    template = _environment().get_template("certificate.html")
    return template.render(
        certificate=certificate, dossier=dossier, gates=gates, exhibits=exhibits, diagnostic_exhibits=diagnostics
    )


def exhibit_page(
    title: str,
    introduction: str,
    warnings: list[str],
    exhibits: list[Exhibit],
    links: Sequence[tuple[str, str, str]] = (),
) -> str:
    """A page of exhibits in the report's style. A link is a label, a relative URL and a description."""
    # With its colon quoted, a folder's name cannot be taken for a scheme.
    relative = [(label, quote(href, safe="/#%"), description) for label, href, description in links]
    template = _environment().get_template("exhibits.html")
    return template.render(
        title=title,
        introduction=introduction,
        warnings=warnings,
        exhibits=prepare(named_apart(exhibits, set())),
        links=relative,
    )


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
