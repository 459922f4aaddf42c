"""A figure's panels as SVG: one each for the page, and all together for a file."""

import io
import re
import warnings
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

from matplotlib.backends.backend_svg import FigureCanvasSVG

from latentcert.checks.exhibits import Figure, Panel
from latentcert.errors import plain
from latentcert.report.figures.layout import GAP, draw_figure, in_rows, own_style
from latentcert.report.figures.lettering import FONT
from latentcert.report.figures.sheet import WIDTH

_XLINK = "http://www.w3.org/1999/xlink"


@dataclass(frozen=True)
class Drawing:
    body: str
    height: float
    label: str

    def element(self, placement: str = "") -> str:
        return (
            f'<svg {placement}width="{WIDTH:g}" height="{self.height:g}" '
            f'viewBox="0 0 {WIDTH:g} {self.height:g}" stroke-linejoin="round" '
            f'role="img" aria-label={quoteattr(plain(self.label))}>{self.body}</svg>'
        )


def _embeddable(document: str, prefix: str) -> str:
    """The content of an SVG document, with ids that no other drawing has and no page-wide style.

    It is edited as a tree, so that a label which looks like an id is left alone.
    """
    root = ElementTree.fromstring(document)
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2]
        if node.tag == "g":
            node.attrib.pop("id", None)
        if "id" in node.attrib:
            node.set("id", f"{prefix}-{node.get('id')}")
        if link := node.attrib.pop(f"{{{_XLINK}}}href", None):
            node.set("xlink:href", re.sub("^#", f"#{prefix}-", link))
        for name, value in node.attrib.items():
            # Verdana has nearly the widths of the font that the layout was measured in.
            value = value.replace(f"'{FONT}'", f"'{FONT}', Verdana, sans-serif")
            node.set(name, value.replace("url(#", f"url(#{prefix}-"))
    kept = [node for node in root if node.tag != "metadata" and node.find("style") is None]
    return "".join(ElementTree.tostring(node, encoding="unicode") for node in kept)


def _draw(panel: Panel, prefix: str, label: str) -> Drawing:
    figure, stream = draw_figure([panel]), io.StringIO()
    # `savefig` would draw it twice.
    FigureCanvasSVG(figure).print_svg(stream, metadata={"Date": None})  # type: ignore[no-untyped-call]
    return Drawing(_embeddable(stream.getvalue(), prefix), round(figure.get_figheight() * 72), label)


def draw_panels(figure: Figure) -> list[Drawing]:
    with own_style(), warnings.catch_warnings():
        # Text stays text, so the reader's fonts supply what ours lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        return [
            _draw(panel, f"{figure.name}-{index}", f"{figure.title}: {panel.title or panel.axis}")
            for index, panel in enumerate(figure.panels)
        ]


def figure_svg(title: str, drawings: list[Drawing]) -> str:
    """A file of its own."""
    rows, width = in_rows(drawings)
    parts, top = [], 0.0
    for row in rows:
        parts += [one.element(f'x="{place * (WIDTH + GAP):g}" y="{top:g}" ') for place, one in enumerate(row)]
        top += max(one.height for one in row) + GAP
    height = max(top - GAP, 1)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="{_XLINK}" '
        f'width="{width:g}pt" height="{height:g}pt" viewBox="0 0 {width:g} {height:g}">\n'
        f'<title>{escape(plain(title))}</title>\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
