"""Measuring and wrapping labels."""

import re
import unicodedata
from functools import cache

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from latentcert.errors import plain

FONT = "DejaVu Sans"
SIZE = 9.5
LEADING = 12.0


@cache
def _advance(character: str) -> float:
    """In ems. Beyond our font's scripts the reader's fonts take over, so a full em is allowed."""
    if unicodedata.combining(character):
        return 0.0
    if ord(character) >= 0x500 and not 0x2000 <= ord(character) < 0x2300:
        return 1.0
    font = FontProperties(family=FONT, size=100, style="normal", weight="normal")
    # Between two bars, a character's side bearings are measured with its ink.
    both, bars = (text_to_path.get_text_width_height_descent(s, font, False)[0] for s in (f"|{character}|", "||"))
    return (both - bars) / 100


def width_of(text: str) -> float:
    return SIZE * sum(map(_advance, text))


def _fitting(text: str, room: float) -> int:
    """How many leading characters fit; at least one."""
    for count, character in enumerate(text):
        room -= width_of(character)
        if room < -1e-6:
            return max(count, 1)
    return len(text)


def wrap(text: str, room: float, most: int) -> list[str]:
    """At most `most` lines. What is cut comes from the middle, as long names often differ at the end."""
    rest = plain(text).strip()
    lines: list[str] = []
    while (count := _fitting(rest, room)) < len(rest):
        if len(lines) == most - 1:
            half = (room - width_of("…")) / 2
            head = rest[: _fitting(rest, half)]
            return [*lines, f"{head}…{rest[-_fitting(rest[::-1], half) :]}"]
        breaks = [match.end() for match in re.finditer(r"[ _/,-]", rest[:count]) if match.end() > count / 3]
        cut = breaks[-1] if breaks and rest[count] != " " else count
        lines.append(rest[:cut].rstrip())
        rest = rest[cut:].lstrip()
    return [*lines, rest] if rest else lines
