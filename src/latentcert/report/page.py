"""HTML pages: one file each, with no script and nothing fetched."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from latentcert.claims import reasons
from latentcert.numerics.digits import digits_apart, number
from latentcert.report import reading, tables, text, wording
from latentcert.report.exhibits import named_apart
from latentcert.report.figures.svg import Drawing, draw_panels
from latentcert.schema.certificate import CertificateRecord, Dossier
from latentcert.schema.exhibits import Exhibit, Figure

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
    return text.plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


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
