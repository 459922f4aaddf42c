"""Rendering HTML pages, each one file with no script and nothing fetched, and guarding the files they replace."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from latentcert.checks.exhibits import Exhibit, Figure
from latentcert.checks.reasons import digits_apart, interval_text, measure_of, number, value_and_gate
from latentcert.checks.verdicts import falling_short, main_line
from latentcert.errors import InputError, plain
from latentcert.report import text
from latentcert.report.exhibits import named_apart, sweep_axes, sweep_claims
from latentcert.report.figures.layout import PanelSvg, panel_svgs
from latentcert.stored.records import CertificateRecord, Dossier

_SHORT_TABLE_ROWS = 12
_OPENING_BYTES = 2**17
_OPENING_PANELS = 3


@dataclass(frozen=True)
class DrawnExhibit:
    """A figure with the SVG of its panels, or a table with none."""

    exhibit: Exhibit
    panels: list[PanelSvg]

    @property
    def is_long_table(self) -> bool:
        """Whether the exhibit is a table of many rows, which the page puts after the others."""
        return not isinstance(self.exhibit, Figure) and len(self.exhibit.rows) > _SHORT_TABLE_ROWS


def draw_exhibits(exhibits: Iterable[Exhibit]) -> list[DrawnExhibit]:
    """The exhibits, with the panels of each figure drawn as SVG."""
    return [DrawnExhibit(exhibit, panel_svgs(exhibit) if isinstance(exhibit, Figure) else []) for exhibit in exhibits]


def certificate_page(
    certificate: CertificateRecord,
    dossier: Dossier,
    gates: DrawnExhibit,
    exhibits: list[DrawnExhibit],
    diagnostics: dict[str, list[DrawnExhibit]],
) -> str:
    """The HTML of a run's report, from its records and its drawn exhibits."""
    template = _environment().get_template("certificate.html")
    pictures, tables, evidence = _opening_and_rest(exhibits, dossier.opening.exhibits)
    return template.render(
        certificate=certificate,
        dossier=dossier,
        main_line=main_line(certificate.claims, certificate.headline),
        stop=falling_short(certificate.claims, certificate.headline),
        pictures=pictures,
        tables=tables,
        gates=gates,
        evidence=evidence,
        diagnostic_exhibits=diagnostics,
    )


def _opening_and_rest(exhibits: list[DrawnExhibit], names: Sequence[str]) -> tuple[list[DrawnExhibit], ...]:
    """The named figures, as far as their panels fill one row; the named tables; and all that is left."""
    pictures, tables, rest, room = list[DrawnExhibit](), list[DrawnExhibit](), list(exhibits), _OPENING_PANELS
    named = [drawn for name in dict.fromkeys(names) for drawn in exhibits if drawn.exhibit.name == name]
    for drawn in named:
        if isinstance(drawn.exhibit, Figure) and not room:
            continue
        shown, left = replace(drawn, panels=drawn.panels[:room]), replace(drawn, panels=drawn.panels[room:])
        (pictures if shown.panels else tables).append(shown)
        room -= len(shown.panels)
        rest[rest.index(drawn) : rest.index(drawn) + 1] = [left] if left.panels else []
    return pictures, tables, rest


def exhibit_page(
    title: str,
    introduction: str,
    warnings: list[str],
    exhibits: list[Exhibit],
    links: Sequence[tuple[str, str, str]] = (),
) -> str:
    """The HTML of a page of exhibits in the report's style. A link is a label, a relative URL and a description."""
    # With its colon quoted, a folder's name cannot be taken for a scheme.
    relative = [(label, quote(href, safe="/#%"), description) for label, href, description in links]
    template = _environment().get_template("exhibits.html")
    return template.render(
        title=title,
        introduction=introduction,
        warnings=warnings,
        exhibits=draw_exhibits(named_apart(exhibits, set())),
        links=relative,
    )


def _printable(value: object) -> object:
    """A value on its way into a template, with any control characters in its text spelled out."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    """The Jinja environment of the report's templates, which escapes everything that they print."""
    environment = Environment(
        loader=PackageLoader("latentcert.report"),
        autoescape=True,
        finalize=_printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, sweep_axes=sweep_axes, sweep_claims=sweep_claims)
    environment.globals.update(number=number, digits_apart=digits_apart, measure_of=measure_of)
    environment.globals.update(interval_text=interval_text, value_and_gate=value_and_gate)
    return environment


def require_page_or_nothing(page: Path, title: str) -> None:
    """Raise an `InputError` if anything lies at `page` but a page of ours with this title."""
    heading = f'<p class="eyebrow">latentcert</p>\n<h1>{title}</h1>'.encode()

    def is_ours(opening: bytes) -> bool:
        """Whether a file's first bytes are those of our page with this title."""
        return opening.startswith(b"<!doctype html>") and heading in opening.replace(b"\r", b"")

    require_replaceable(page, f'page "{title}"', is_ours)


def require_replaceable(file: Path, what: str, is_ours: Callable[[bytes], bool]) -> None:
    """Raise an `InputError` if `file` exists, unless `is_ours` says from its first bytes that we wrote it."""
    if not os.path.lexists(file):
        return
    if file.is_file() and not file.is_symlink():
        with file.open("rb") as stream:
            if is_ours(stream.read(_OPENING_BYTES)):
                return
    raise InputError(f"{file} exists, and is no {what} that latentcert wrote. Move it, or choose another place.")
