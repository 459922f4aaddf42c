"""How series and gates look. Colour is never the only difference between two of them."""

from collections import Counter

from latentcert.checks.exhibits import Series
from latentcert.report.figures.sheet import Style

# Okabe and Ito's palette. Its yellow is too faint for a mark on white.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
YELLOW = "#f0e442"

_COLOURS = {
    "subject": [BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY],
    "control": ["#737d8a", "#b98a2c", "#5e9fc4", "#b27d9b", "#4f9c87"],
    "truth": ["#000000"],
}
_MARKERS = ["o", "s", "^", "D", "v", "P", "X", "<", ">", "p", "*", "h"]
_DASHES = ["solid", (0, (4, 1.5)), (0, (1, 1.3)), (0, (5, 1.5, 1, 1.5)), (0, (2.5, 2.5))]
_GATE_DASHES = [(0, (5, 3)), (0, (1, 2)), (0, (7, 2, 1, 2)), (0, (2, 4))]


def series_styles(series: list[Series], *, joined: bool) -> list[Style]:
    seen: Counter[str] = Counter()
    styles = []
    for index, one in enumerate(series):
        rank, control = seen[one.role], one.role == "control"
        seen[one.role] += 1
        colour = _COLOURS[one.role][rank % len(_COLOURS[one.role])]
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
    return {"color": "#39424e", "linewidth": 1.0, "linestyle": _GATE_DASHES[index % 4], "zorder": 2}
