"""Panels, two or three abreast, in one matplotlib figure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import matplotlib.style
from matplotlib.figure import Figure

from latentcert.checks.exhibits import Arrows, Dots, Lines, Margins, Panel
from latentcert.report.figures.arrows import draw_arrows
from latentcert.report.figures.charts import draw_dots, draw_lines
from latentcert.report.figures.grids import draw_grid
from latentcert.report.figures.lettering import FONT
from latentcert.report.figures.margins import draw_margins
from latentcert.report.figures.sheet import WIDTH, Sheet

T = TypeVar("T")

GAP = 18.0
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "latentcert", "font.family": FONT}


@contextmanager
def own_style() -> Iterator[None]:
    """The user's matplotlib settings neither reach the drawing nor are changed by it."""
    with matplotlib.style.context(["default", _SETTINGS]):
        yield


def in_rows(panels: Sequence[T]) -> tuple[list[Sequence[T]], float]:
    """The rows, and the width of the widest."""
    abreast = 3 if len(panels) % 3 == 0 else 2
    rows = [panels[start : start + abreast] for start in range(0, len(panels), abreast)]
    return rows, max(min(abreast, len(panels)), 1) * (WIDTH + GAP) - GAP


def draw_figure(panels: Sequence[Panel]) -> Figure:
    with own_style():
        figure, top = Figure(dpi=72), 0.0
        sheets: list[Sheet] = []
        rows, width = in_rows(panels)
        for row in rows:
            drawn = [_draw(Sheet(figure, at * (WIDTH + GAP), top), panel) for at, panel in enumerate(row)]
            sheets, top = [*sheets, *drawn], top + max(sheet.height for sheet in drawn) + GAP
    height = max(top - GAP, 1)
    figure.set_size_inches(width / 72, height / 72)
    for sheet in sheets:
        sheet.finish(width, height)
    return figure


def _draw(sheet: Sheet, panel: Panel) -> Sheet:
    if isinstance(panel, Dots):
        draw_dots(sheet, panel)
    elif isinstance(panel, Lines):
        draw_lines(sheet, panel)
    elif isinstance(panel, Arrows):
        draw_arrows(sheet, panel)
    elif isinstance(panel, Margins):
        draw_margins(sheet, panel)
    else:
        draw_grid(sheet, panel)
    return sheet
