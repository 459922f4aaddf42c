"""HTML pages: one file each, with no script and nothing fetched."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from latentcert.numerics.digits import digits_apart, number
from latentcert.report import reading, tables, text, wording
from latentcert.report.figures.svg import Drawing, draw_panels
from latentcert.schema.certificate import CertificateRecord, Dossier
from latentcert.schema.exhibits import Exhibit, Figure


@dataclass(frozen=True)
class Shown:
    """An exhibit under a name of its own, with its panels drawn."""

    exhibit: Exhibit
    drawings: list[Drawing]


def prepare(exhibits: Iterable[Exhibit], taken: set[tuple[str, str]]) -> list[Shown]:
    """Names are file stems and ids, so one that is in `taken` gets a number. Each is added to it."""
    shown = []
    for exhibit in exhibits:
        name, copy = exhibit.name, 1
        while (exhibit.kind, name) in taken:
            copy += 1
            name = f"{exhibit.name}-{copy}"
        taken.add((exhibit.kind, name))
        named = exhibit.model_copy(update={"name": name})
        shown.append(Shown(named, draw_panels(named) if isinstance(named, Figure) else []))
    return shown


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
    environment.globals.update(reading=reading, tables=tables, text=text, wording=wording)
    environment.globals.update(number=number, digits_apart=digits_apart)
    return environment


def certificate_page(
    certificate: CertificateRecord,
    dossier: Dossier,
    exhibits: list[Shown],
    diagnostics: dict[str, list[Shown]],
) -> str:
    template = _environment().get_template("certificate.html")
    return template.render(certificate=certificate, dossier=dossier, exhibits=exhibits, diagnostic_exhibits=diagnostics)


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
        exhibits=prepare(exhibits, set()),
        links=relative,
    )
