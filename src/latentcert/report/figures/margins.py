"""Gated values on either side of one line."""

import numpy as np

from latentcert.checks.exhibits import ClaimMargins, Margin, Margins
from latentcert.checks.records import Verdict
from latentcert.report.figures.lettering import SIZE, width_of, wrap
from latentcert.report.figures.marks import BLUE, VERMILION
from latentcert.report.figures.sheet import BAND, EDGE, INK, MUTED, WIDTH, Sheet, Style
from latentcert.report.text import VERDICTS

_SIZE, _ROW, _HEADING = 8.0, 12.0, 16.0
_LEFT, _RIGHT, _VALUE = 152.0, 238.0, 277.0
_TONES = dict(zip(Verdict, ["#00619a", "#ad4700", "#8c3f72", MUTED], strict=True))
_MARKS: dict[bool, Style] = {True: {"color": BLUE, "marker": "o"}, False: {"color": VERMILION, "marker": "D"}}


def _fitted(text: str, room: float) -> float:
    """The size at which a figure fits its column."""
    return min(_SIZE, SIZE * room / max(width_of(text), 1.0))


def draw_margins(sheet: Sheet, panel: Margins) -> None:
    middle, y = (_LEFT + _RIGHT) / 2, sheet.top + _ROW / 2
    for x, word, side in ((middle - 4, "fails", "right"), (middle + 4, "passes", "left"), (_VALUE, "value", "right")):
        sheet.write(x, y, word, ha=side, fontsize=_SIZE, color=MUTED)
    sheet.write(_VALUE + 5, y, "gate", fontsize=_SIZE, color=MUTED)
    sheet.top += _ROW - 2
    for claim in panel.claims:
        _heading(sheet, claim)
        if claim.rows:
            _rows(sheet, claim.rows)


def _heading(sheet: Sheet, claim: ClaimMargins) -> None:
    term, y = VERDICTS[claim.verdict], sheet.top + _HEADING / 2 + 1
    name = "".join(wrap(claim.name, _LEFT - 30, 1))
    sheet.write(EDGE, y, f"{term.symbol} {name}", weight="bold", fontsize=9, color=_TONES[claim.verdict])
    word = term.word.lower() + " (side branch)" * claim.side_branch
    sheet.write(_LEFT, y, word, fontsize=_SIZE, color=_TONES[claim.verdict], style="italic")
    sheet.top += _HEADING


def _rows(sheet: Sheet, rows: list[Margin]) -> None:
    top, height = sheet.top, _ROW * len(rows)
    axes = sheet.plot(_LEFT, _RIGHT, height)
    # The hyperbolic tangent keeps a value that is far from its gate in view.
    axes.set(xlim=(-1.1, 1.1), ylim=(len(rows) - 0.5, -0.5))
    axes.hlines(range(len(rows)), -1.1, 1.1, color=BAND, linewidth=_ROW - 2, zorder=0)
    axes.axvline(0, color=INK, linewidth=1, zorder=2)
    marks: dict[tuple[bool, bool], list[tuple[float, int]]] = {}
    for at, row in enumerate(rows):
        y = top + _ROW * (at + 0.5)
        sheet.write(EDGE + 10, y, "".join(wrap(row.label, (_LEFT - EDGE - 12) * SIZE / _SIZE, 1)), fontsize=_SIZE)
        if not row.margins:
            sheet.write(_RIGHT + 4, y, row.value, fontsize=_SIZE, color=_TONES[Verdict.UNTESTABLE])
            continue
        passed = row.margins[0][1]
        tone = INK if passed else _TONES[Verdict.NOT_SUPPORTED]
        sheet.write(_VALUE, y, row.value, ha="right", fontsize=_fitted(row.value, _VALUE - _RIGHT - 2), color=tone)
        sheet.write(_VALUE + 5, y, row.gate, fontsize=_fitted(row.gate, WIDTH - _VALUE - 6), color=MUTED)
        if row.interval:
            axes.plot(np.tanh(row.interval), [at, at], color=_MARKS[passed]["color"], linewidth=2, zorder=4)
        for index, (margin, passes) in enumerate(row.margins):
            marks.setdefault((index == 0, passes), []).append((round(float(np.tanh(margin)), 2), at))
    for (first, passes), points in sorted(marks.items()):
        size = {"markersize": 5, "zorder": 5} if first else {"markersize": 2.8, "alpha": 0.5, "zorder": 3}
        xs, ys = zip(*dict.fromkeys(points), strict=True)
        axes.plot(xs, ys, linestyle="none", markeredgewidth=0, **_MARKS[passes], **size)
