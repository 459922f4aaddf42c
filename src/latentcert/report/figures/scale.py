"""Where a value lies along an axis, and where the ticks go."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from latentcert.checks.reasons import number

_MARGIN = 0.06


@dataclass(frozen=True)
class Scale:
    """Positions are the values, or their logarithms."""

    limits: tuple[float, float]
    ticks: list[float]
    labels: list[str]
    floor: float | None = None
    """On a log axis, the position set apart for values that have no logarithm."""

    def place(self, value: float | None) -> float:
        if value is None:
            return math.nan
        if self.floor is None:
            return value
        return math.log10(value) if value > 0 else self.floor


def _padded(low: float, high: float) -> tuple[float, float]:
    margin = _MARGIN * (high - low)
    return low - margin, high + margin


def _labels(ticks: Sequence[float]) -> list[str]:
    """The fewest figures that state every tick exactly."""
    tolerance = 1e-3 * (ticks[-1] - ticks[0])
    for digits in range(3, 17):
        labels = [number(tick, digits) for tick in ticks]
        if all(abs(float(label) - tick) <= tolerance for label, tick in zip(labels, ticks, strict=True)):
            break
    return labels


def _linear(low: float, high: float, whole: bool, from_zero: bool) -> Scale:
    if from_zero and 0 < low < 0.6 * high:
        low = 0.0
    if high - low <= max(1e-9 * abs(high), 1e-200):
        low, high = min(low, 0.0), max(high, 0.0)
        high = high if high - low > 1e-200 else 1.0
    start, end = _padded(low, high)
    # The locator works near 1, since it takes a very small span for no span at all.
    unit = 1.0 if whole else 10.0 ** math.floor(math.log10(high - low))
    locator = MaxNLocator(nbins=5, steps=[1, 2, 2.5, 5, 10], integer=whole, min_n_ticks=2)
    ticks = [float(tick) * unit for tick in locator.tick_values(start / unit, end / unit)]
    ticks = [0.0 if abs(tick) < 1e-9 * (high - low) else tick for tick in ticks if start <= tick <= end]
    return Scale((start, end), ticks, _labels(ticks))


def _logarithmic(values: list[float]) -> Scale:
    positive = [math.log10(value) for value in values if value > 0]
    low, high = min(positive), max(positive)
    if high - low < 1:
        low, high = (low + high) / 2 - 0.5, (low + high) / 2 + 0.5
    start, end = _padded(low, high)
    decades = range(math.floor(start), math.ceil(end) + 1)
    stride = math.ceil((end - start) / 5)
    multiples = (1, 3) if end - start < 2.5 else (1,)
    marks = [
        (decade + math.log10(m), m * 10.0**decade) for decade in decades if decade % stride == 0 for m in multiples
    ]
    ticks = {place: number(value) for place, value in marks if start <= place <= end}
    floor = low - 0.3 * (high - low)
    if len(positive) < len(values):
        ticks = {floor: "≤ 0" if min(values) < 0 else "0"} | ticks
        start, end = _padded(floor, high)
    return Scale((start, end), list(ticks), list(ticks.values()), floor)


def scale_for(values: Iterable[float | None], log: bool, *, from_zero: bool = True) -> Scale:
    present = [value for value in values if value is not None] or [0.0]
    if log and max(present) > 0:
        return _logarithmic(present)
    whole = not from_zero and all(value == round(value) for value in present)
    return _linear(min(present), max(present), whole, from_zero)
