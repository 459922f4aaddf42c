"""Dot plots and line plots."""

import math

from latentcert.checks.exhibits import Dots, Lines
from latentcert.checks.reasons import number
from latentcert.report.figures.lettering import LEADING, width_of, wrap
from latentcert.report.figures.marks import gate_style, series_styles
from latentcert.report.figures.scale import Scale, scale_for
from latentcert.report.figures.sheet import BAND, EDGE, MUTED, RULE, WIDTH, Key, Sheet, Style

RIGHT = WIDTH - 12
_LABEL_ROOM = 118.0
_LINES_HEIGHT = 160.0
_MARKERS_ON_A_LINE = 16


def _keys(panel: Dots | Lines, styles: list[Style]) -> list[Key]:
    keys = [Key(one.name, style) for one, style in zip(panel.series, styles, strict=True) if one.name]
    for index, gate in enumerate([*panel.gates, *(panel.marks if isinstance(panel, Lines) else ())]):
        stated = any(character.isdigit() for character in gate.label)
        keys.append(Key(gate.label if stated else f"{gate.label} ({number(gate.value)})", gate_style(index)))
    return keys


def _value_scale(panel: Dots | Lines) -> Scale:
    values = [value for one in panel.series for value in one.values]
    return scale_for([*values, *(gate.value for gate in panel.gates)], panel.log)


def _along(scale: Scale, tick: float, start: float, end: float) -> float:
    low, high = scale.limits
    return start + (end - start) * (tick - low) / (high - low)


def _tick_row(sheet: Sheet, scale: Scale, left: float) -> None:
    """The labels of a horizontal axis, leaving out any that would touch its neighbour."""
    free = 0.0
    for tick, label in zip(scale.ticks, scale.labels, strict=True):
        half = width_of(label) / 2
        x = min(_along(scale, tick, left, RIGHT), WIDTH - half)
        if x - half >= free:
            sheet.write(x, sheet.top + 9, label, ha="center", color=MUTED)
            free = x + half + 5
    sheet.top += LEADING + 6


def _say_if_empty(sheet: Sheet, panel: Dots | Lines, left: float, height: float) -> None:
    if all(value is None for one in panel.series for value in one.values):
        sheet.write((left + RIGHT) / 2, sheet.top - height / 2, "No values", ha="center", color=MUTED)


def draw_dots(sheet: Sheet, panel: Dots) -> None:
    scale, styles = _value_scale(panel), series_styles(panel.series, joined=False)
    count = len(panel.categories)
    labels = [wrap(name, _LABEL_ROOM, 3 if count <= 25 else 2) for name in panel.categories]
    left = EDGE + 12 + max((width_of(line) for lines in labels for line in lines), default=0)
    # Series are staggered within a row, so that equal values do not hide one another.
    stagger = 3.5 if count <= 25 else 1.5
    spread = stagger * max(len(styles) - 1, 0)
    row = max(14 + spread, 5 + (LEADING - 1) * max(map(len, labels), default=1), 48 / max(count, 1))
    height = row * max(count, 1)

    sheet.heading(panel.title, _keys(panel, styles))
    if height > 400:
        _tick_row(sheet, scale, left)
    for index, lines in enumerate(labels):
        for place, line in enumerate(lines):
            y = sheet.top + row * (index + 0.5) + (LEADING - 1) * (place - (len(lines) - 1) / 2)
            sheet.write(left - 6, y, line, ha="right")
    axes = sheet.plot(left, RIGHT, height)
    axes.set(xlim=scale.limits, ylim=(height, 0))
    bands = [row * (index + 0.5) for index in range(0, count, 2)]
    axes.hlines(bands, *scale.limits, color=BAND, linewidth=row, zorder=0)
    axes.vlines(scale.ticks, 0, height, color=RULE, linewidth=0.7, zorder=1)
    axes.axhline(height, color=MUTED, linewidth=0.7, clip_on=False)
    for index, gate in enumerate(panel.gates):
        axes.axvline(scale.place(gate.value), **gate_style(index))
    for index, (one, style) in enumerate(zip(panel.series, styles, strict=True)):
        xs = [scale.place(value) for value in one.values[:count]]
        axes.plot(xs, [row * (at + 0.5) + stagger * index - spread / 2 for at in range(len(xs))], **style)
    _say_if_empty(sheet, panel, left, height)
    _tick_row(sheet, scale, left)
    sheet.paragraph(_axis_name(panel.axis, scale), centre=(left + RIGHT) / 2)


def _axis_name(name: str, scale: Scale) -> str:
    return name if scale.floor is None else f"{name} (log scale)"


def draw_lines(sheet: Sheet, panel: Lines) -> None:
    positions = [one.x or [float(at) for at in range(len(one.values))] for one in panel.series]
    across = scale_for((x for xs in positions for x in xs), panel.log_x, from_zero=False)
    scale, styles = _value_scale(panel), series_styles(panel.series, joined=True)
    name = wrap(_axis_name(panel.axis, scale), _LINES_HEIGHT + 10, 3)
    left = EDGE + LEADING * len(name) + 10 + max(map(width_of, scale.labels), default=0)

    sheet.heading(panel.title, _keys(panel, styles))
    sheet.top += 4
    top, bottom = sheet.top, sheet.top + _LINES_HEIGHT
    for place, line in enumerate(name):
        sheet.write(EDGE + LEADING * (place + 0.5), (top + bottom) / 2, line, ha="center", rotation=90, color=MUTED)
    for tick, label in zip(scale.ticks, scale.labels, strict=True):
        sheet.write(left - 5, _along(scale, tick, bottom, top), label, ha="right", color=MUTED)
    axes = sheet.plot(left, RIGHT, _LINES_HEIGHT)
    axes.set(xlim=across.limits, ylim=scale.limits)
    axes.hlines(scale.ticks, *across.limits, color=RULE, linewidth=0.7, zorder=1)
    axes.vlines(across.ticks, *scale.limits, color=BAND, linewidth=0.9, zorder=0)
    axes.axhline(scale.limits[0], color=MUTED, linewidth=0.7, clip_on=False)
    for index, gate in enumerate(panel.gates):
        axes.axhline(scale.place(gate.value), **gate_style(index))
    for index, mark in enumerate(panel.marks, start=len(panel.gates)):
        axes.axvline(across.place(mark.value), **gate_style(index))
    for one, xs, style in zip(panel.series, positions, styles, strict=True):
        points = list(zip(xs, one.values, strict=False))
        marked = _marked([value for _, value in points])
        axes.plot(
            [across.place(x) for x, _ in points],
            [scale.place(y) for _, y in points],
            markevery=marked,
            **style,
        )
    _say_if_empty(sheet, panel, left, _LINES_HEIGHT)
    _tick_row(sheet, across, left)
    sheet.paragraph(_axis_name(panel.x_axis, across), centre=(left + RIGHT) / 2)


def _marked(values: list[float | None]) -> list[int]:
    """A dense curve gets a few markers. A value between two gaps has no line, so it always gets one."""
    stride = math.ceil(len(values) / _MARKERS_ON_A_LINE)
    padded = [None, *values, None]
    return [at for at in range(len(values)) if at % stride == 0 or padded[at] is padded[at + 2] is None]
