"""Matrices of values or of named outcomes."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, ListedColormap, Normalize, to_rgb

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Grid
from latentcert.checks.reasons import digits_apart, number
from latentcert.checks.records import Verdict
from latentcert.report.figures import marks
from latentcert.report.figures.lettering import LEADING, width_of, wrap
from latentcert.report.figures.sheet import EDGE, INK, MUTED, WIDTH, Key, Sheet
from latentcert.report.text import VERDICTS

_LABEL_ROOM = 100.0
_VECTOR_CELLS = 900
_PALETTE = [
    marks.BLUE,
    marks.ORANGE,
    "#d5dae0",
    marks.GREEN,
    marks.YELLOW,
    INK,
    marks.PURPLE,
    marks.SKY,
    marks.VERMILION,
]
_VERDICT_COLOURS = dict(zip(Verdict, [marks.BLUE, marks.ORANGE, marks.PURPLE, "#d5dae0"], strict=True))


def _ink_on(colour: tuple[float, ...]) -> str:
    return "white" if np.dot(colour[:3], (0.3, 0.59, 0.11)) < 0.5 else INK


def _outcome_keys(legend: list[str]) -> list[Key]:
    """Verdicts keep their symbols. Other outcomes are lettered."""
    names = [label.upper().replace(" ", "_") for label in legend]
    if all(name in Verdict.__members__ for name in names):
        looks = [(_VERDICT_COLOURS[Verdict(name)], VERDICTS[Verdict(name)].symbol) for name in names]
    else:
        looks = [(_PALETTE[index % len(_PALETTE)], chr(ord("a") + index % 26)) for index in range(len(legend))]
    swatch = {"marker": "s", "markersize": 10, "linestyle": "none"}
    return [
        Key(label, swatch | {"color": colour}, symbol, _ink_on(to_rgb(colour)))
        for label, (colour, symbol) in zip(legend, looks, strict=True)
    ]


def _shading(values: Floats, keys: list[Key]) -> tuple[Colormap, float, float]:
    if keys:
        return ListedColormap([key.style["color"] for key in keys]), -0.5, len(keys) - 0.5
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if low < 0 < high:
        return colormaps["RdBu"], -max(-low, high), max(-low, high)
    # A scale from zero keeps values that are nearly equal from looking far apart.
    low, high = min(low, 0.0), max(high, 0.0) if low or high else 1.0
    # The palest blues are left out, so that only a null cell looks blank.
    return ListedColormap(colormaps["Blues"](np.linspace(0.15, 1, 256))), low, high


def _column_labels(sheet: Sheet, columns: list[str], left: float, step: float) -> None:
    """Level where they fit, else on end; every few where the columns are narrower than a line."""
    labels = ["".join(wrap(name, _LABEL_ROOM, 1)) for name in columns]
    longest = max(map(width_of, labels))
    level = longest + 4 <= max(step, 24)
    for index in range(0, len(labels), math.ceil((longest + 4 if level else LEADING) / step)):
        x = left + step * (index + 0.5)
        if level:
            sheet.write(x, sheet.top + 9, labels[index], ha="center")
        else:
            sheet.write(x, sheet.top + 4, labels[index], ha="right", rotation=90)
    sheet.top += LEADING + 8 if level else longest + 10


def _colour_bar(sheet: Sheet, colours: Colormap, low: float, high: float, left: float, right: float) -> None:
    axes = sheet.plot(left, right, 7)
    axes.pcolormesh(np.linspace(0, 1, 48)[None], cmap=colours, edgecolors="face", linewidth=0.4)
    digits = digits_apart(low, high)
    sheet.write(left, sheet.top + 9, number(low, digits), color=MUTED)
    sheet.write(right, sheet.top + 9, number(high, digits), color=MUTED, ha="right")
    sheet.top += LEADING + 5


def draw_grid(sheet: Sheet, panel: Grid) -> None:
    keys = _outcome_keys(panel.legend)
    sheet.heading(panel.title, keys)
    values = np.array(panel.values, dtype=float)
    if np.isnan(values).all():
        sheet.paragraph("No values")
        return
    rows, columns = values.shape
    labels = ["".join(wrap(name, _LABEL_ROOM, 1)) for name in panel.rows]
    left, right = EDGE + 6 + max(map(width_of, labels), default=0), WIDTH - 12
    across = (right - left) / columns
    down = min(max(across, 14 if rows <= 40 else 240 / rows), 24)
    top = sheet.top = sheet.top + 4
    for index in range(0, len(labels), math.ceil(LEADING / down)):
        sheet.write(left - 5, top + down * (index + 0.5), labels[index], ha="right")

    colours, low, high = _shading(values, keys)
    norm = Normalize(low, high)
    axes = sheet.plot(left, right, down * rows)
    if values.size <= _VECTOR_CELLS:
        axes.pcolormesh(values, cmap=colours, norm=norm, edgecolors="white", linewidth=0.8)
    else:
        # One pixel a cell: as shapes, a large grid would take megabytes.
        axes.imshow(values, cmap=colours, norm=norm, interpolation="none", aspect="auto", extent=(0, columns, rows, 0))
    axes.set(xlim=(0, columns), ylim=(rows, 0))

    if values.size <= _VECTOR_CELLS and min(across, down) >= 9:
        present = [(row, column, float(value)) for (row, column), value in np.ndenumerate(values) if value == value]
        texts = [keys[int(value)].symbol if keys else number(value, 2) for _, _, value in present]
        if max(map(width_of, texts)) * 0.9 <= across - 1:
            for (row, column, value), text in zip(present, texts, strict=True):
                ink = _ink_on(colours((value - low) / (high - low)))
                x, y = left + across * (column + 0.5), top + down * (row + 0.5)
                sheet.write(x, y, text, ha="center", fontsize=8.5, color=ink)
    _column_labels(sheet, panel.columns, left, across)
    if not keys:
        _colour_bar(sheet, colours, low, high, left, right)
    sheet.paragraph(panel.axis, centre=(left + right) / 2)
