"""True and predicted steps in a plane."""

import numpy as np

from latentcert.checks.exhibits import Arrows
from latentcert.report.figures.marks import BLUE
from latentcert.report.figures.sheet import EDGE, INK, RULE, WIDTH, Key, Sheet, Style

_HEIGHT, _MARGIN = 190.0, 1.1
_TRUE: Style = {"color": INK, "linewidth": 1.0, "marker": "o", "markersize": 4.5, "markerfacecolor": "white"}
_PREDICTED: Style = {"color": BLUE, "linewidth": 1.6, "marker": ">", "markersize": 4.5}


def draw_arrows(sheet: Sheet, panel: Arrows) -> None:
    points, starts, ends, predicted = (
        np.reshape(each, (-1, 2)) for each in (panel.points, panel.starts, panel.ends, panel.predicted)
    )
    sheet.heading(panel.title, [Key("true step", _TRUE), Key("predicted step", _PREDICTED)])
    size, shown = np.array([WIDTH - 2 * EDGE, _HEIGHT]), np.vstack([points, starts, ends])
    # A wild prediction leaves the frame, and does not shrink all else to a dot.
    centre = (shown.min(axis=0) + shown.max(axis=0)) / 2
    half = size * (_MARGIN * (np.ptp(shown, axis=0) / size).max() or 1.0) / 2
    axes = sheet.plot(EDGE, WIDTH - EDGE, _HEIGHT)
    axes.set(xlim=(centre[0] - half[0], centre[0] + half[0]), ylim=(centre[1] - half[1], centre[1] + half[1]))
    axes.plot(*points.T, linestyle="none", marker="o", markersize=3, color=RULE, zorder=1)
    steps = np.stack([starts, ends, np.full_like(starts, np.nan)], axis=1).reshape(-1, 2)
    axes.plot(*steps.T, markevery=(1, 3), zorder=3, **_TRUE)
    axes.quiver(
        *starts.T, *(predicted - starts).T, color=BLUE, angles="xy", scale_units="xy", scale=1, width=0.005, zorder=2
    )
    sheet.top += 4
    sheet.paragraph(panel.axis, centre=WIDTH / 2)
