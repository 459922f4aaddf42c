"""Drawing each kind of panel on Matplotlib axes: dots, lines, a grid, arrows, and margins to gates."""

import math
from collections import defaultdict

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, Normalize, TwoSlopeNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import offset_copy

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Arrows, Dots, Grid, Lines, Margin, Margins, Panel, Series
from latentcert.checks.reasons import digits_apart, number
from latentcert.checks.records import Verdict
from latentcert.report.figures import style
from latentcert.report.figures.style import (
    BAND,
    BLUE,
    FONT_SIZE,
    INK,
    LINE_HEIGHT,
    MUTED,
    RULE,
    WIDTH,
    Style,
    add_heading,
    gate_style,
    height_of,
    scale_axis,
    series_styles,
    width_of,
    wrap,
)
from latentcert.report.text import VERDICTS

_PADDING = 24.0
"""About what the layout puts between a panel's edges, its labels and its plot, in either direction."""
_CATEGORY_ROOM, _GRID_LABEL_ROOM, _MEASURE_ROOM = 118.0, 100.0, 160.0
_LINES_HEIGHT, _ARROWS_HEIGHT = 160.0, 190.0
_MOST_MARKERS_ON_A_LINE = 16
_MOST_VECTOR_CELLS = 900
_SHADES = 48
"""Matplotlib would embed a colour bar of 50 shades or more as a bitmap."""
_SMALL_FONT, _NUMBER_ROOM = 8.0, 46.0

_GREY = "#d5dae0"
_OUTCOME_COLOURS = [BLUE, style.ORANGE, _GREY, style.GREEN, style.YELLOW, INK, style.PURPLE, style.SKY, style.VERMILION]
_VERDICT_FILLS = dict(zip(Verdict, [BLUE, style.ORANGE, style.PURPLE, _GREY], strict=True))
_VERDICT_INKS = dict(zip(Verdict, ["#00619a", "#ad4700", "#8c3f72", MUTED], strict=True))
_MARGIN_MARKS: dict[bool | None, Style] = {
    True: {"color": BLUE, "marker": "o", "markeredgewidth": 0},
    None: {"color": _VERDICT_INKS[Verdict.UNTESTABLE], "marker": "s", "markerfacecolor": "white", "markeredgewidth": 1},
    False: {"color": style.VERMILION, "marker": "D", "markeredgewidth": 0},
}
_VALUE_INKS = {True: INK, None: _VERDICT_INKS[Verdict.UNTESTABLE], False: _VERDICT_INKS[Verdict.NOT_SUPPORTED]}
_TRUE_STEP: Style = {"color": INK, "linewidth": 1.0, "marker": "o", "markersize": 4.5, "markerfacecolor": "white"}
_PREDICTED_STEP: Style = {"color": BLUE, "linewidth": 1.6, "marker": ">", "markersize": 4.5}


def draw_panel(axes: Axes, panel: Panel) -> float:
    """Draw a panel of any kind, and return the height that its figure needs for everything to be legible."""
    match panel:
        case Dots():
            return _draw_dots(axes, panel)
        case Lines():
            return _draw_lines(axes, panel)
        case Grid():
            return _draw_grid(axes, panel)
        case Arrows():
            return _draw_arrows(axes, panel)
        case Margins():
            return _draw_margins(axes, panel)


def _draw_dots(axes: Axes, panel: Dots) -> float:
    """Draw a row for each category with a dot for each series, and return the panel's height."""
    count, styles = len(panel.categories), series_styles(panel.series, joined=False)
    labels = [wrap(name, _CATEGORY_ROOM, 3 if count <= 25 else 2) for name in panel.categories]
    # Series are staggered within a row, so that equal values do not hide one another.
    stagger = 3.5 if count <= 25 else 1.5
    row_height = max(14 + stagger * (len(styles) - 1), 4 + height_of(*labels), 48 / max(count, 1))
    plot_height, plot_width = row_height * max(count, 1), WIDTH - _PADDING - width_of(*labels)

    log = scale_axis(axes.xaxis, _plotted_values(panel), panel.log, plot_width)
    axis_name = wrap(_axis_name(panel.axis, log), plot_width, 4)
    axes.set(xlabel=axis_name, ylim=(max(count, 1) - 0.5, -0.5), axisbelow=True)
    axes.tick_params("x", gridOn=True, labeltop=plot_height > 400)
    _label_rows(axes, labels)
    edges, shaded = np.arange(count + 1) - 0.5, np.arange(count + 1) % 2 == 0
    axes.fill_betweenx(edges, shaded, step="post", transform=axes.get_yaxis_transform(), color=BAND, lw=0, zorder=0)
    for index, gate in enumerate(panel.gates):
        axes.axvline(gate.value, **gate_style(index))
    for index, (one, line_style) in enumerate(zip(panel.series, styles, strict=True)):
        values = np.array(one.values[:count], dtype=float)
        shift = (index - (len(styles) - 1) / 2) * stagger / row_height
        axes.plot(values, np.arange(len(values)) + shift, **line_style)
        if one.low:
            axes.hlines(np.arange(count) + shift, *_interval_bars(one), **_bar_style(line_style))
    _say_if_empty(axes, panel)
    heading = add_heading(axes, panel.title, _legend_keys(panel, styles), swatch=16)
    return heading + plot_height + height_of(axis_name) + LINE_HEIGHT + _PADDING


def _draw_lines(axes: Axes, panel: Lines) -> float:
    """Draw a curve for each series, and return the panel's height."""
    positions = [one.x or [float(at) for at in range(len(one.values))] for one in panel.series]
    styles, plot_width = series_styles(panel.series, joined=True), WIDTH - 90
    log_x = scale_axis(axes.xaxis, (x for xs in positions for x in xs), panel.log_x, plot_width, from_zero=False)
    log_y = scale_axis(axes.yaxis, _plotted_values(panel), panel.log, _LINES_HEIGHT)
    x_name = wrap(_axis_name(panel.x_axis, log_x), plot_width, 3)
    axes.set(xlabel=x_name, ylabel=wrap(_axis_name(panel.axis, log_y), _LINES_HEIGHT, 3), axisbelow=True)
    axes.grid()
    for index, gate in enumerate(panel.gates):
        axes.axhline(gate.value, **gate_style(index))
    for index, mark in enumerate(panel.marks, start=len(panel.gates)):
        axes.axvline(mark.value, **gate_style(index))
    for one, xs, line_style in zip(panel.series, positions, styles, strict=True):
        values = one.values[: len(xs)]
        axes.plot(xs[: len(values)], np.array(values, dtype=float), markevery=_marked_points(values), **line_style)
        if one.low:
            axes.vlines(xs, *_interval_bars(one), **_bar_style(line_style))
    _say_if_empty(axes, panel)
    heading = add_heading(axes, panel.title, _legend_keys(panel, styles))
    return heading + _LINES_HEIGHT + height_of(x_name) + LINE_HEIGHT + _PADDING


def _interval_bars(one: Series) -> Floats:
    """The low and the high ends of a series' intervals, with NaN for a gap."""
    return np.array([one.low, one.high], dtype=float)


def _bar_style(line_style: Style) -> Style:
    """The style of the bars that go with a series in this style."""
    return {"color": line_style["color"], "linewidth": 1.0, "zorder": line_style["zorder"] - 0.5}


def _plotted_values(panel: Dots | Lines) -> list[float | None]:
    """Everything that a panel's value axis must hold: its series' values and intervals, and its gates."""
    values = (value for one in panel.series for value in (*one.values, *one.low, *one.high))
    return [*values, *(gate.value for gate in panel.gates)]


def _axis_name(name: str, log: bool) -> str:
    """An axis's label, which says so if the scale is logarithmic."""
    return f"{name} (log scale)" if log else name


def _legend_keys(panel: Dots | Lines, styles: list[Style]) -> list[tuple[Artist, str]]:
    """The legend's entry for each named series, and for each threshold with its value."""
    keys = [(line_style, one.name) for one, line_style in zip(panel.series, styles, strict=True) if one.name]
    for index, gate in enumerate([*panel.gates, *(panel.marks if isinstance(panel, Lines) else ())]):
        stated = any(character.isdigit() for character in gate.label)
        keys.append((gate_style(index), gate.label if stated else f"{gate.label} ({number(gate.value)})"))
    return [(Line2D([], [], **line_style), label) for line_style, label in keys]


def _marked_points(values: list[float | None]) -> list[int]:
    """The indices of a curve's points that get a marker: a few, and each that lies between two gaps."""
    stride = math.ceil(len(values) / _MOST_MARKERS_ON_A_LINE)
    padded = [None, *values, None]
    return [at for at in range(len(values)) if at % stride == 0 or padded[at] is padded[at + 2] is None]


def _say_if_empty(axes: Axes, panel: Dots | Lines) -> None:
    """Write "No values" across a plot whose series hold none."""
    if all(value is None for one in panel.series for value in one.values):
        axes.text(0.5, 0.5, "No values", transform=axes.transAxes, ha="center", va="center", color=MUTED)


def _label_rows(axes: Axes, labels: list[str], every: int = 1) -> None:
    """Name the rows of a plot, whose centres are at 0, 1, 2..., along its left side."""
    axes.set_yticks(range(0, len(labels), every), labels[::every], color=INK)


def _draw_grid(axes: Axes, panel: Grid) -> float:
    """Draw a matrix as coloured cells, with their values where those fit, and return the panel's height."""
    fills, symbols = _outcome_looks(panel.legend)
    keys = [(Patch(color=fills[at]), f"{label} ({symbols[at]})") for at, label in enumerate(panel.legend)]
    heading = add_heading(axes, panel.title, keys, swatch=10)
    values = np.array(panel.values, dtype=float)
    if np.isnan(values).all():
        axes.set_axis_off()
        axes.text(0, 0.5, "No values", va="center", color=MUTED)
        return heading + _PADDING
    rows, columns = values.shape
    row_labels = [wrap(name, _GRID_LABEL_ROOM) for name in panel.rows]
    plot_width = WIDTH - _PADDING - width_of(*row_labels)
    cell_width = plot_width / columns
    cell_height = min(max(cell_width, 14 if rows <= 40 else 240 / rows), 24)

    colours, norm = _colour_scale(values, fills) if panel.gate is None else _gated_scale(values, panel)
    if values.size <= _MOST_VECTOR_CELLS:
        edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
        cells = axes.pcolormesh(*edges, values, cmap=colours, norm=norm, edgecolors="white", linewidth=0.8)
        if min(cell_width, cell_height) >= 9:
            _write_cells(axes, values, colours(norm(values)), symbols, cell_width)
    else:
        # One pixel a cell: as shapes, a large grid would take megabytes.
        cells = axes.imshow(values, cmap=colours, norm=norm, interpolation="none", aspect="auto")  # type: ignore[assignment]
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    _label_rows(axes, row_labels, every=math.ceil(LINE_HEIGHT / cell_height))
    axis_name = wrap(panel.axis, plot_width, 3)
    height = heading + cell_height * rows + _label_columns(axes, panel.columns, cell_width) + height_of(axis_name)
    if panel.legend:
        axes.set_xlabel(axis_name)
        return height + _PADDING
    low, high = cells.get_clim()
    shape = {"aspect": plot_width / 7, "fraction": 10 / (cell_height * rows), "pad": 5 / (cell_height * rows)}
    bar = axes.figure.colorbar(cells, location="bottom", label=axis_name, **shape)
    bar.solids.set(edgecolor="face", linewidth=0.4)  # type: ignore[union-attr]
    bar.set_ticks([low, high], labels=[number(end, digits_apart(low, high)) for end in (low, high)])
    if panel.gate is not None:
        ends = [f"≤ {number(low)}" if np.nanmin(values) < low else number(low), f"gate {number(panel.gate)}"]
        ends.append(f"≥ {number(high)}" if np.nanmax(values) > high else number(high))
        bar.set_ticks([low, panel.gate, high], labels=ends)
        bar.minorticks_off()
    bar.outline.set_visible(False)
    return height + 2 * _PADDING


def _outcome_looks(names: list[str]) -> tuple[list[str], list[str]]:
    """The colour and the symbol of each outcome in a grid. Verdicts keep their own, and other outcomes are lettered."""
    verdicts = [name.upper().replace(" ", "_") for name in names]
    if all(name in Verdict.__members__ for name in verdicts):
        return [_VERDICT_FILLS[Verdict(v)] for v in verdicts], [VERDICTS[Verdict(v)].symbol for v in verdicts]
    places = range(len(names))
    return [_OUTCOME_COLOURS[at % len(_OUTCOME_COLOURS)] for at in places], [chr(ord("a") + at % 26) for at in places]


def _colour_scale(values: Floats, outcome_fills: list[str]) -> tuple[Colormap, Normalize]:
    """A grid's colours and their range: one for each outcome, red to blue if values have both signs, else blues."""
    if outcome_fills:
        return ListedColormap(outcome_fills), Normalize(-0.5, len(outcome_fills) - 0.5)
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if low < 0 < high:
        return colormaps["RdBu"].resampled(_SHADES - 1), Normalize(-max(-low, high), max(-low, high))
    # The palest blues are left out, so that only a null cell looks blank.
    blues = ListedColormap(colormaps["Blues"](np.linspace(0.15, 1, _SHADES)))
    # A scale from zero keeps values that are nearly equal from looking far apart.
    return blues, Normalize(min(low, 0.0), max(high, 0.0) if low or high else 1.0)


def _gated_scale(values: Floats, panel: Grid) -> tuple[Colormap, Normalize]:
    """Blues on the passing side of a grid's gate and oranges on the other, deeper with the distance from it.

    The range is set by the gate, so that one wild value does not pale all the rest.
    """
    gate, shades = panel.gate or 0.0, np.linspace(0.2, 0.85, _SHADES // 2)
    under, over = ("Oranges", "Blues") if panel.higher_passes else ("Blues", "Oranges")
    colours = ListedColormap(np.vstack([colormaps[under](shades[::-1]), colormaps[over](shades)]))
    high = max(1.0, float(np.nanmax(values))) if panel.higher_passes else 3 * gate
    return colours, TwoSlopeNorm(gate, 0.0 if gate > 0 else gate - 1, high if high > gate else gate + 1)


def _write_cells(axes: Axes, values: Floats, fills: Floats, symbols: list[str], cell_width: float) -> None:
    """Write each cell's value or symbol on it, in ink that stands out from its fill, if all of them fit."""
    present = {place: float(value) for place, value in np.ndenumerate(values) if not np.isnan(value)}
    texts = {place: symbols[int(value)] if symbols else number(value, 2) for place, value in present.items()}
    if 0.9 * width_of(*texts.values()) > cell_width - 1:
        return
    for (row, column), text in texts.items():
        ink = "white" if np.dot(fills[row, column, :3], (0.3, 0.59, 0.11)) < 0.5 else INK
        axes.text(column, row, text, ha="center", va="center_baseline", fontsize=8.5, color=ink, in_layout=False)


def _label_columns(axes: Axes, names: list[str], cell_width: float) -> float:
    """Name a grid's columns, upright if they are long and only every few if narrow, and return the names' height."""
    labels = [wrap(name, _GRID_LABEL_ROOM) for name in names]
    longest = width_of(*labels)
    level = longest + 4 <= max(cell_width, 24)
    every = math.ceil((longest + 4 if level else LINE_HEIGHT) / cell_width)
    axes.set_xticks(range(0, len(labels), every), labels[::every], color=INK, rotation=0 if level else 90)
    return LINE_HEIGHT if level else longest


def _draw_arrows(axes: Axes, panel: Arrows) -> float:
    """Draw true and predicted steps in a plane, and return the panel's height."""
    points, starts, ends, predicted = (
        np.reshape(each, (-1, 2)) for each in (panel.points, panel.starts, panel.ends, panel.predicted)
    )
    axes.plot(*points.T, linestyle="none", marker="o", markersize=3, color=RULE, zorder=1)
    steps = np.stack([starts, ends, np.full_like(starts, np.nan)], axis=1).reshape(-1, 2)
    axes.plot(*steps.T, markevery=(1, 3), zorder=3, **_TRUE_STEP)
    # An arrow's tip does not count towards the limits, so a wild prediction does not shrink all else to a dot.
    moves = predicted - starts
    axes.quiver(*starts.T, *moves.T, color=BLUE, angles="xy", scale_units="xy", scale=1, width=0.005, zorder=2)
    axis_name = wrap(panel.axis, WIDTH - _PADDING, 3)
    axes.set(aspect="equal", adjustable="datalim", xticks=[], yticks=[], xlabel=axis_name)
    keys = [(Line2D([], [], **_TRUE_STEP), "true step"), (Line2D([], [], **_PREDICTED_STEP), "predicted step")]
    return add_heading(axes, panel.title, keys) + _ARROWS_HEIGHT + height_of(axis_name) + _PADDING / 2


def _draw_margins(axes: Axes, panel: Margins) -> float:
    """Draw each claim's checks on either side of one line, as a table with marks, and return the panel's height."""
    rows = [row for claim in panel.claims for row in claim.rows]
    scale = _SMALL_FONT / FONT_SIZE
    label_width = scale * _MEASURE_ROOM + 14
    value_width = min(scale * width_of("value", *(row.value for row in rows if row.margins)), _NUMBER_ROOM) + 4
    # Each column is at a share of the plot's width plus some points, so it follows the plot in the layout.
    columns: dict[str, tuple[float, float]] = {
        "claim": (0, -label_width),
        "measure": (0, 10 - label_width),
        "plot": (0, 0),
        "fails": (0.5, -4),
        "passes": (0.5, 4),
        "beside": (1, 4),
        "value": (1, value_width),
        "gate": (1, value_width + 5),
    }

    def write(column: str, y: float, text: str, color: str = INK, **font: str | float) -> None:
        """Draw one cell's text in a column of the table, at height `y`."""
        x, points = columns[column]
        shifted = offset_copy(axes.get_yaxis_transform(), axes.figure, x=points, units="points")  # type: ignore[arg-type]
        side = "right" if column in ("value", "fails") else "left"
        # A number that needs many digits to differ from its gate is set smaller, never cut.
        room = _NUMBER_ROOM if column in ("value", "gate") else WIDTH
        size = min(_SMALL_FONT, FONT_SIZE * room / max(width_of(text), 1))
        options: Style = {"fontsize": size, "color": color, "ha": side, "va": "center_baseline", **font}
        axes.text(x, y, text, transform=shifted, **options)

    for column in ("fails", "passes", "value", "gate"):
        write(column, 0, column, MUTED)
    y, placed = 0.0, {}
    for claim in panel.claims:
        y += 1.25
        term, ink = VERDICTS[claim.verdict], _VERDICT_INKS[claim.verdict]
        write("claim", y, f"{term.symbol} {wrap(claim.name, label_width - 30)}", ink, weight="bold", fontsize=9)
        write("plot", y, term.word.lower() + " (side branch)" * claim.side_branch, ink, style="italic")
        for row in claim.rows:
            y += 1
            placed[y] = row
            write("measure", y, wrap(row.label, _MEASURE_ROOM))
            if row.margins:
                _, passed = row.margins[0]
                write("value", y, row.value, _VALUE_INKS[passed])
                write("gate", y, row.gate, MUTED)
            else:
                write("beside", y, row.value, _VERDICT_INKS[Verdict.UNTESTABLE])
    axes.set(xlim=(-1.1, 1.1), ylim=(y + 0.5, -0.5))
    axes.set_axis_off()
    _mark_margins(axes, placed)
    return LINE_HEIGHT * (y + 1) + 8


def _mark_margins(axes: Axes, rows: dict[float, Margin]) -> None:
    """Draw each row's band, gate, interval and marks, at the height that is its key. The worst mark is large."""
    heights = np.array(list(rows))
    axes.hlines(heights, -1.1, 1.1, color=BAND, linewidth=LINE_HEIGHT - 2, zorder=0)
    axes.vlines(np.zeros_like(heights), heights - 0.5, heights + 0.5, color=INK, linewidth=1, zorder=2)
    marks: dict[tuple[bool, bool | None], list[tuple[float, float]]] = defaultdict(list)
    for y, row in rows.items():
        # The hyperbolic tangent keeps a value that is far from its gate in view.
        for index, (margin, passed) in enumerate(row.margins):
            marks[index == 0, passed].append((round(math.tanh(margin), 2), y))
        if row.interval:
            _, passed = row.margins[0]
            axes.plot(np.tanh(row.interval), [y, y], color=_MARGIN_MARKS[passed]["color"], linewidth=2, zorder=4)
    for (worst, passed), points in marks.items():
        size = {"markersize": 5, "zorder": 5} if worst else {"markersize": 2.8, "alpha": 0.5, "zorder": 3}
        xs, ys = zip(*dict.fromkeys(points), strict=True)
        axes.plot(xs, ys, linestyle="none", **_MARGIN_MARKS[passed], **size)
