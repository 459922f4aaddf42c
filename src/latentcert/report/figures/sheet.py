"""A panel's surface, filled from the top down: title, key, plot, axis name."""

from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, Bbox

from latentcert.report.figures.lettering import LEADING, SIZE, width_of, wrap

WIDTH = 324.0
EDGE = 4.0
INK, MUTED, RULE, BAND = "#1c2430", "#55606e", "#dfe3e8", "#f4f6f8"

Style = dict[str, Any]


class Key(NamedTuple):
    label: str
    style: Style
    symbol: str = ""
    """Written over the swatch."""
    symbol_colour: str = INK


class Sheet:
    """Coordinates are points from its top left corner, at (x, y) in the figure. `top` is the first free line."""

    def __init__(self, figure: Figure, x: float, y: float) -> None:
        self.figure, self.top = figure, EDGE
        # The figure's size is known only at the end, when `finish` moves everything into place.
        self._shares = Affine2D().translate(x, y)
        self._points = self._shares + figure.transFigure
        self._plots: list[tuple[Axes, float, float, float, float]] = []

    def write(self, x: float, y: float, text: str, **style: Any) -> None:
        """One line, centred on the height `y`. Text is never read as mathematics."""
        style = {"color": INK, "fontsize": SIZE, "rotation_mode": "anchor", **style}
        drop = 0.35 * style["fontsize"]
        x, y = (x + drop, y) if "rotation" in style else (x, y + drop)
        self.figure.text(x, y, text, transform=self._points, parse_math=False, va="baseline", **style)

    def paragraph(self, text: str, *, centre: float | None = None, bold: bool = False) -> None:
        room = WIDTH - 2 * EDGE
        for line in wrap(text, room / 1.16 if bold else room, 3):
            y = self.top + LEADING / 2
            if centre is None:
                self.write(EDGE, y, line, weight="bold" if bold else "normal", color=INK if bold else MUTED)
            else:
                self.write(min(centre, WIDTH - EDGE - width_of(line) / 2), y, line, ha="center", color=MUTED)
            self.top += LEADING + 1

    def heading(self, title: str, keys: list[Key]) -> None:
        if title:
            self.paragraph(title, bold=True)
            self.top += 3
        x = EDGE
        for key in keys:
            swatch = 12.0 if key.style.get("linestyle") == "none" else 24.0
            label = "".join(wrap(key.label, WIDTH - 2 * EDGE - swatch - 4, 1))
            if x > EDGE and x + swatch + 4 + width_of(label) > WIDTH - EDGE:
                x, self.top = EDGE, self.top + LEADING + 2
            y = self.top + LEADING / 2
            xs = [x, x + swatch / 2, x + swatch]
            self.figure.add_artist(Line2D(xs, [y] * 3, transform=self._points, markevery=[1], **key.style))
            if key.symbol:
                self.write(xs[1], y, key.symbol, ha="center", fontsize=8, color=key.symbol_colour, zorder=9)
            self.write(x + swatch + 4, y, label)
            x += swatch + 4 + width_of(label) + 12
        if keys:
            self.top += LEADING + 6

    def plot(self, left: float, right: float, height: float) -> Axes:
        """Bare axes. Ticks are written by the caller, since matplotlib's cost most of a panel's time."""
        axes = self.figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        self._plots.append((axes, left, right, self.top, self.top + height))
        self.top += height
        return axes

    @property
    def height(self) -> int:
        return round(self.top + EDGE)

    def finish(self, width: float, height: float) -> None:
        """Places become shares of a figure of this size, so that they follow it to any size and resolution."""
        self._shares.scale(1 / width, -1 / height).translate(0, 1)
        for axes, left, right, top, bottom in self._plots:
            axes.set_position(Bbox(self._shares.transform([(left, bottom), (right, top)])))
