"""Putting a figure's panels together: in a Matplotlib figure for a user, or as SVG for a page and a file."""

import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import matplotlib.figure
import matplotlib.style
from matplotlib.backends.backend_svg import FigureCanvasSVG

from latentcert.checks.exhibits import Figure, Panel
from latentcert.errors import plain
from latentcert.report.figures.panels import draw_panel
from latentcert.report.figures.style import FONT, RC_PARAMS, WIDTH

T = TypeVar("T")

_GAP = 18.0
_POINTS_AN_INCH = 72
_XLINK = "http://www.w3.org/1999/xlink"


def draw_figure(panels: Sequence[Panel]) -> matplotlib.figure.Figure:
    """The panels in one Matplotlib figure, two or three abreast. The user's Matplotlib settings play no part."""
    with matplotlib.style.context(["default", RC_PARAMS]):
        return _draw(panels)


def _draw(panels: Sequence[Panel]) -> matplotlib.figure.Figure:
    """The panels in a figure just large enough for them, drawn under the Matplotlib settings now in force."""
    rows = _in_rows(panels) or [[]]
    columns, heights = max(len(rows[0]), 1), [1.0] * len(rows)
    figure = matplotlib.figure.Figure(dpi=_POINTS_AN_INCH, layout="constrained")
    grid = figure.add_gridspec(len(rows), columns)
    for row, row_panels in enumerate(rows):
        for column, panel in enumerate(row_panels):
            place = grid[row, column]
            axes = figure.add_subplot(place) if len(panels) == 1 else figure.add_subfigure(place).add_subplot()
            heights[row] = max(heights[row], round(draw_panel(axes, panel)))
    grid.set_height_ratios(heights)
    figure.set_size_inches(WIDTH * columns / _POINTS_AN_INCH, sum(heights) / _POINTS_AN_INCH)
    return figure


@dataclass(frozen=True)
class PanelSvg:
    """One panel as SVG elements, which a page or a file can hold beside others."""

    body: str
    height: float
    label: str
    """What a screen reader says of the panel."""

    def element(self, placement: str = "") -> str:
        """The panel as an `<svg>` element. `placement` holds further attributes, each followed by a space."""
        return (
            f'<svg {placement}width="{WIDTH:g}" height="{self.height:g}" '
            f'viewBox="0 0 {WIDTH:g} {self.height:g}" stroke-linejoin="round" '
            f'role="img" aria-label={quoteattr(plain(self.label))}>{self.body}</svg>'
        )


def panel_svgs(figure: Figure) -> list[PanelSvg]:
    """Each panel of a figure as its own SVG, so that a narrow page can stack them."""
    svgs = []
    with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        # Text stays text, so the viewer's fonts supply what ours lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from|Matplotlib currently does not support")
        for index, panel in enumerate(figure.panels):
            drawn, stream = _draw([panel]), io.StringIO()
            # `savefig` would draw it twice.
            FigureCanvasSVG(drawn).print_svg(stream, metadata={"Date": None})  # type: ignore[no-untyped-call]
            body = _embeddable(stream.getvalue(), f"{figure.name}-{index}")
            height = round(drawn.get_figheight() * _POINTS_AN_INCH)
            svgs.append(PanelSvg(body, height, f"{figure.title}: {panel.title or panel.axis}"))
    return svgs


def figure_svg(title: str, panels: list[PanelSvg]) -> str:
    """The text of an SVG file that holds the panels, two or three abreast."""
    rows = _in_rows(panels)
    elements, top = [], 0.0
    for row in rows:
        elements += [one.element(f'x="{at * (WIDTH + _GAP):g}" y="{top:g}" ') for at, one in enumerate(row)]
        top += max(one.height for one in row) + _GAP
    width, height = max(map(len, rows), default=1) * (WIDTH + _GAP) - _GAP, max(top - _GAP, 1)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="{_XLINK}" '
        f'width="{width:g}pt" height="{height:g}pt" viewBox="0 0 {width:g} {height:g}">\n'
        f'<title>{escape(plain(title))}</title>\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(elements)
        + "\n</svg>\n"
    )


def _in_rows(panels: Sequence[T]) -> list[Sequence[T]]:
    """The panels in rows of three, if that fills every row, or else of two."""
    abreast = 3 if len(panels) % 3 == 0 else 2
    return [panels[start : start + abreast] for start in range(0, len(panels), abreast)]


def _embeddable(document: str, prefix: str) -> str:
    """The content of an SVG document, with `prefix` before each id and without its page-wide style.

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
