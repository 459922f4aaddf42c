"""What all panels share: their width, colours, markers, wrapped labels, legends and numeric axes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator, SymmetricalLogLocator

from latentcert.checks.exhibits import Series
from latentcert.checks.reasons import number
from latentcert.errors import plain

Style = dict[str, Any]
"""Keyword arguments of a Matplotlib line."""

WIDTH = 324.0
"""The width of every panel, which a phone shows without shrinking it."""
FONT, FONT_SIZE, LINE_HEIGHT = "DejaVu Sans", 9.5, 12.0
INK, MUTED, RULE, BAND = "#1c2430", "#55606e", "#dfe3e8", "#f4f6f8"
# Okabe and Ito's palette. Its yellow is too faint for a mark on white.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
YELLOW = "#f0e442"

RC_PARAMS: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "latentcert",
    "text.parse_math": False,
    "text.color": INK,
    "font.family": FONT,
    "font.size": FONT_SIZE,
    "figure.constrained_layout.h_pad": 4 / 72,
    "figure.constrained_layout.w_pad": 4 / 72,
    "axes.facecolor": "none",
    "axes.labelcolor": MUTED,
    "axes.titley": 1.0,  # Left to itself, Matplotlib measures every axis again to place a title that we never set.
    "grid.color": RULE,
    "grid.linewidth": 0.7,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0.4,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.4,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "xtick.bottom": False,
    "xtick.major.size": 0,
    "xtick.major.pad": 5,
    "xtick.labelcolor": MUTED,
    "ytick.left": False,
    "ytick.major.size": 0,
    "ytick.major.pad": 5,
    "ytick.labelcolor": MUTED,
}

_ROLE_COLOURS = {
    "subject": [BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY],
    "control": ["#737d8a", "#b98a2c", "#5e9fc4", "#b27d9b", "#4f9c87"],
    "truth": ["#000000"],
}
_MARKERS = ["o", "s", "^", "D", "v", "P", "X", "<", ">", "p", "*", "h"]
_DASHES = ["solid", (0, (4, 1.5)), (0, (1, 1.3)), (0, (5, 1.5, 1, 1.5)), (0, (2.5, 2.5))]
_GATE_DASHES = [(0, (5, 3)), (0, (1, 2)), (0, (7, 2, 1, 2)), (0, (2, 4))]
_TEXT_ROOM = WIDTH - 12
_BOLD_WIDENING = 1.16
_AXIS_MARGIN = 0.06
_MOST_TICKS = 5
_SMALLEST, _LARGEST = 1e-323, 1e308


def series_styles(series: list[Series], *, joined: bool) -> list[Style]:
    """A line style for each series. Each has its own marker, so colour is never the only difference."""
    seen: Counter[str] = Counter()
    styles = []
    for index, one in enumerate(series):
        rank, control = seen[one.role], one.role == "control"
        seen[one.role] += 1
        colour = _ROLE_COLOURS[one.role][rank % len(_ROLE_COLOURS[one.role])]
        # Only a subject or the truth is drawn solid.
        dashes = _DASHES[1 + rank % 4] if control else _DASHES[rank % 5]
        styles.append(
            {
                "color": colour,
                "marker": _MARKERS[index % len(_MARKERS)],
                "markersize": (4.5 if joined else 5.5) + (0.8 if one.role == "subject" else 0),
                "markerfacecolor": "white" if control else colour,
                "markeredgewidth": 1.0 if control else 0.5,
                "linestyle": dashes if joined else "none",
                "linewidth": 1.8 if one.role == "subject" else 1.1,
                "zorder": {"control": 3, "truth": 4, "subject": 5}[one.role],
            }
        )
    return styles


def gate_style(index: int) -> Style:
    """The style of a panel's `index`-th threshold line. Thresholds differ by their dashes."""
    return {"color": "#39424e", "linewidth": 1.0, "linestyle": _GATE_DASHES[index % 4], "zorder": 2}


def wrap(text: str, room: float, most_lines: int = 1) -> str:
    """The text, made harmless and broken into lines no wider than `room`.

    What does not fit is cut from the middle of the last line, as long names often differ at their end.
    Matplotlib's own wrapping breaks only at spaces and at the figure's edge.
    """
    rest = plain(text).strip()
    lines: list[str] = []
    while (count := _count_fitting(rest, room)) < len(rest):
        if len(lines) == most_lines - 1:
            half = (room - width_of("…")) / 2
            rest = f"{rest[: _count_fitting(rest, half)]}…{rest[-_count_fitting(rest[::-1], half) :]}"
            break
        breaks = [match.end() for match in re.finditer(r"[ _/,-]", rest[:count]) if match.end() > count / 3]
        cut = breaks[-1] if breaks and rest[count] != " " else count
        lines.append(rest[:cut].rstrip())
        rest = rest[cut:].lstrip()
    return "\n".join([*lines, rest])


def width_of(*labels: str) -> float:
    """The width of the widest line among the labels, at the usual font size."""
    lines = [line for label in labels for line in label.split("\n")]
    return FONT_SIZE * max((sum(map(_character_width, line)) for line in lines), default=0.0)


def height_of(*labels: str) -> float:
    """The height of the tallest of the labels, at the usual font size."""
    return LINE_HEIGHT * max((len(label.splitlines()) for label in labels), default=0)


def _count_fitting(text: str, room: float) -> int:
    """How many leading characters of the text fit in a width of `room`; at least one."""
    for count, character in enumerate(text):
        room -= FONT_SIZE * _character_width(character)
        if room < -1e-6:
            return max(count, 1)
    return len(text)


@cache
def _character_width(character: str) -> float:
    """A character's width in ems. Beyond our font's scripts the viewer's fonts take over, so a full em is allowed."""
    if unicodedata.combining(character):
        return 0.0
    if ord(character) >= 0x500 and not 0x2000 <= ord(character) < 0x2300:
        return 1.0
    font = FontProperties(family=FONT, size=100, style="normal", weight="normal")
    # Between two bars, a character's side bearings are measured with its ink.
    both, bars = (text_to_path.get_text_width_height_descent(s, font, False)[0] for s in (f"|{character}|", "||"))
    return (both - bars) / 100


def add_heading(axes: Axes, title: str, keys: Sequence[tuple[Artist, str]] = (), swatch: float = 24) -> float:
    """Put a title and a legend of (artist, label) pairs above the axes, and return the height that they need."""
    title = wrap(title, _TEXT_ROOM / _BOLD_WIDENING, 3)
    if not title and not keys:
        return 0.0
    labels = [wrap(label, _TEXT_ROOM - swatch - 4) for _, label in keys]
    widest_first = sorted((width_of(label) + swatch + 16 for label in labels), reverse=True)
    columns = max((n for n in range(1, len(keys) + 1) if sum(widest_first[:n]) <= WIDTH), default=1)
    # The legend carries the title, since constrained layout would draw a figure's title over it.
    legend = axes.figure.legend(
        [artist for artist, _ in keys],
        ["label"] * len(keys),
        loc="outside upper left",
        ncols=columns,
        handlelength=swatch / FONT_SIZE,
        title=title,
        title_fontproperties={"weight": "bold"},
        alignment="left",
    )
    # Given at the start, a label that begins with an underscore is dropped by Matplotlib before 3.10.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return height_of(title) + 14 * math.ceil(len(keys) / columns) + 8


def scale_axis(axis: Axis, values: Iterable[float | None], log: bool, room: float, from_zero: bool = True) -> bool:
    """Give a numeric axis, about `room` long, limits that hold the values and ticks whose labels do not touch.

    Returns whether it is logarithmic, which it cannot be without a positive value.
    """
    present = [value for value in values if value is not None] or [0.0]
    if log and max(present) > 0:
        _scale_logarithmically(axis, present, room)
        return True
    low, high = min(present), max(present)
    if from_zero and 0 < low < 0.6 * high:
        low = 0.0
    if high - low <= max(1e-9 * abs(high), 1e-200):
        low, high = min(low, 0.0), max(high, 0.0)
        high = high if high - low > 1e-200 else 1.0
    span = high - low
    digits = 3 + max(0, math.ceil(math.log10(max(-low, high) / span)))
    formatter = FuncFormatter(lambda tick, _: number(tick if abs(tick) > 1e-9 * span else 0.0, digits))
    whole = not from_zero and all(value == round(value) for value in present)
    locator = MaxNLocator(_MOST_TICKS, steps=[1, 2, 2.5, 5, 10], integer=whole)
    widest = width_of(*formatter.format_ticks(list(locator.tick_values(low, high))))
    locator.set_params(nbins=_tick_count(axis, room, widest))
    axis.set(major_locator=locator, major_formatter=formatter)
    _set_limits(axis, low, high)
    return False


def _scale_logarithmically(axis: Axis, values: list[float], room: float) -> None:
    """Make an axis logarithmic over at least a decade. Where a value has no logarithm, it is linear around zero."""
    low, high = min(values), max(values)
    sizes = [abs(value) for value in values if value]
    decades = math.log10(max(sizes)) - math.log10(min(sizes))
    count = _tick_count(axis, room, width_of("0.0001"))
    set_scale = axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale
    locator: Locator
    if low > 0:
        widening = 10 ** max(0.0, (1 - decades) / 2)
        low, high = low / widening, high * widening
        set_scale("log")
        locator = LogLocator(subs=(1, 3)) if 2 * decades < count - 1 else LogLocator(numticks=count + 1)
    else:
        # Matplotlib overflows on a wider range than this, so anything smaller is drawn at zero.
        least = 10.0 ** math.floor(math.log10(max(min(sizes), max(sizes) * 1e-100, 1e-300)))
        set_scale("symlog", linthresh=least, linscale=max(1, min(decades, 100) / 2))
        locator = SymmetricalLogLocator(base=10, linthresh=least)
        locator.set_params(numticks=max(count - 1, 3))
    # A diverging model's error can be so large that the next tick, or the margin, is beyond any float.
    with np.errstate(over="ignore"):
        start, end = _set_limits(axis, low, high)
        ticks = [float(tick) for tick in locator.tick_values(start, end) if start <= tick <= end]
    axis.set_ticks(ticks, [number(tick) for tick in ticks])
    axis.set_minor_locator(NullLocator())


def _tick_count(axis: Axis, room: float, label_width: float) -> int:
    """How many intervals between ticks fit on an axis of length `room`, whose labels are so wide."""
    needed = label_width + 6 if axis is axis.axes.xaxis else 2 * LINE_HEIGHT
    return max(2, min(_MOST_TICKS, int(room // needed)))


def _set_limits(axis: Axis, low: float, high: float) -> tuple[float, float]:
    """Fix an axis's limits a little beyond `low` and `high`, and return them."""
    transform = axis.get_transform()
    start, end = transform.transform([low, high])
    margin = _AXIS_MARGIN * (end - start)
    limits = transform.inverted().transform([start - margin, end + margin])
    set_limits = axis.axes.set_xlim if axis is axis.axes.xaxis else axis.axes.set_ylim
    return set_limits(*np.clip(limits, _SMALLEST if axis.get_scale() == "log" else -_LARGEST, _LARGEST))
