"""A figure's panels as SVG: one each for the page, and all together for a file."""

import io
import re
import warnings
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import matplotlib.style
from matplotlib.backends.backend_svg import FigureCanvasSVG

from latentcert.report.figures.arrows import draw_arrows
from latentcert.report.figures.charts import draw_dots, draw_lines
from latentcert.report.figures.grids import draw_grid
from latentcert.report.figures.lettering import FONT
from latentcert.report.figures.sheet import WIDTH, Sheet
from latentcert.report.text import plain
from latentcert.schema.exhibits import Arrows, Dots, Figure, Lines, Panel

_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "latentcert", "font.family": FONT}
_XLINK = "http://www.w3.org/1999/xlink"
_GAP = 18.0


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
    sheet = Sheet()
    if isinstance(panel, Dots):
        draw_dots(sheet, panel)
    elif isinstance(panel, Lines):
        draw_lines(sheet, panel)
    elif isinstance(panel, Arrows):
        draw_arrows(sheet, panel)
    else:
        draw_grid(sheet, panel)
    figure, stream = sheet.finish(), io.StringIO()
    # `savefig` would draw it twice.
    FigureCanvasSVG(figure).print_svg(stream, metadata={"Date": None})  # type: ignore[no-untyped-call]
    return Drawing(_embeddable(stream.getvalue(), prefix), round(figure.get_figheight() * 72), label)


def draw_panels(figure: Figure) -> list[Drawing]:
    """The user's own matplotlib settings neither reach the drawing nor are changed by it."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # Text stays text, so the reader's fonts supply what ours lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        return [
            _draw(panel, f"{figure.name}-{index}", f"{figure.title}: {panel.title or panel.axis}")
            for index, panel in enumerate(figure.panels)
        ]


def figure_svg(title: str, drawings: list[Drawing]) -> str:
    """A file of its own, with the panels two or three abreast."""
    abreast = 3 if len(drawings) % 3 == 0 else 2
    parts, top = [], 0.0
    for start in range(0, len(drawings), abreast):
        row = drawings[start : start + abreast]
        parts += [one.element(f'x="{place * (WIDTH + _GAP):g}" y="{top:g}" ') for place, one in enumerate(row)]
        top += max(one.height for one in row) + _GAP
    width = max(min(abreast, len(drawings)), 1) * (WIDTH + _GAP) - _GAP
    height = max(top - _GAP, 1)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="{_XLINK}" '
        f'width="{width:g}pt" height="{height:g}pt" viewBox="0 0 {width:g} {height:g}">\n'
        f'<title>{escape(plain(title))}</title>\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
