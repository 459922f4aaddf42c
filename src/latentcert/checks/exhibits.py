"""Figures and tables as data. A certificate says what to show; the report decides how."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from latentcert.checks.arrays import finite
from latentcert.checks.records import Record, Verdict

Point = tuple[float, float]
Row = list[str | int | float | None]


class Series(Record):
    """One named set of values in a panel. A null value is a gap."""

    name: str
    values: list[float | None]
    x: list[float] = Field(default_factory=list)
    """For `Lines`, the position of each value."""
    low: list[float | None] = Field(default_factory=list, exclude_if=lambda ends: not ends)
    """The low end of each value's interval, if they have any."""
    high: list[float | None] = Field(default_factory=list, exclude_if=lambda ends: not ends)
    role: Literal["subject", "control", "truth"] = "subject"
    """What is on trial, what it is compared with, or what was measured."""


class Gate(Record):
    """A threshold or reference level on the value axis."""

    label: str
    value: float


class Dots(Record):
    """A dot plot: a row for each category and a mark for each series, along a horizontal value axis."""

    kind: Literal["dots"] = "dots"
    title: str = ""
    axis: str
    categories: list[str]
    series: list[Series]
    gates: list[Gate] = Field(default_factory=list)
    log: bool = False


class Lines(Record):
    """A panel of curves over a numeric axis."""

    kind: Literal["lines"] = "lines"
    title: str = ""
    x_axis: str
    axis: str
    series: list[Series]
    gates: list[Gate] = Field(default_factory=list)
    marks: list[Gate] = Field(default_factory=list)
    """Labelled positions on the horizontal axis."""
    log_x: bool = False
    log: bool = False


class Grid(Record):
    """A panel that shows a matrix of values. With `legend`, each value is an index into it; a null cell is blank."""

    kind: Literal["grid"] = "grid"
    title: str = ""
    axis: str = ""
    rows: list[str]
    columns: list[str]
    values: list[list[float | None]]
    legend: list[str] = Field(default_factory=list)
    gate: float | None = Field(default=None, exclude_if=lambda gate: gate is None)
    """A threshold about which the colours turn, from the passing side's to the failing side's."""
    higher_passes: bool = Field(default=True, exclude_if=bool)


class Arrows(Record):
    """A panel of steps in a plane, from each start to its true and its predicted end. Both axes share a scale."""

    kind: Literal["arrows"] = "arrows"
    title: str = ""
    axis: str
    """A label that says what the plane is."""
    points: list[Point]
    """Background points, which show where the steps lie in the data."""
    starts: list[Point]
    ends: list[Point]
    predicted: list[Point]


class Margin(Record):
    """A row of a `Margins` panel: how far each check of one kind lies on the passing side of its gate."""

    label: str
    value: str
    """The worst check's value as text, or a remark that none was computed."""
    gate: str
    """The worst check's gate as text."""
    margins: list[tuple[float, bool | None]]
    """Each check's margin and whether it passed (null if it is undecided), the worst first."""
    interval: tuple[float, float] | None = None
    """The ends of the worst check's interval, as margins."""


class ClaimMargins(Record):
    """One claim's verdict and rows in a `Margins` panel."""

    name: str
    verdict: Verdict
    side_branch: bool
    rows: list[Margin]


class Margins(Record):
    """A panel of every gated value by claim, on scales that put all the gates on one line."""

    kind: Literal["margins"] = "margins"
    title: str = ""
    axis: str = "gated values"
    claims: list[ClaimMargins]


Panel = Annotated[Dots | Lines | Grid | Arrows | Margins, Field(discriminator="kind")]


class Figure(Record):
    """A figure of a report: panels under one title and caption."""

    kind: Literal["figure"] = "figure"
    name: str
    """A file stem of our choosing, never a user's text."""
    title: str
    caption: str
    panels: list[Panel]


class Table(Record):
    """A table of a report: named columns and rows under one title."""

    kind: Literal["table"] = "table"
    name: str
    """A file stem of our choosing, never a user's text."""
    title: str
    caption: str = ""
    columns: list[str]
    rows: list[Row]


Exhibit = Annotated[Figure | Table, Field(discriminator="kind")]


def series(name: str, values: Iterable[float | None], x: Iterable[float] = (), role: str = "subject") -> Series:
    """Build a `Series` from any numbers. A value that is not finite becomes a gap."""
    return Series.model_validate(
        {"name": name, "values": [finite(v) for v in values], "x": [float(v) for v in x], "role": role}
    )


def dots(
    axis: str,
    categories: Sequence[str],
    values: Mapping[str, Sequence[float | None]],
    gate: float | None = None,
    title: str = "",
) -> Dots:
    """Build a dot plot whose first series is on trial and whose others are controls. An empty series is dropped."""
    drawn = [
        series(name, each, role="control" if index else "subject") for index, (name, each) in enumerate(values.items())
    ]
    return Dots(
        title=title,
        axis=axis,
        categories=list(categories),
        series=[each for each in drawn if any(value is not None for value in each.values)],
        gates=[] if gate is None else [Gate(label="gate", value=gate)],
    )
