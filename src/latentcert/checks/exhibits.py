"""Figures and tables as data. A certificate says what to show; the report decides how."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from latentcert.checks.arrays import finite
from latentcert.checks.records import Record, Verdict


class Series(Record):
    """One set of marks. A null value is a gap."""

    name: str
    values: list[float | None]
    x: list[float] = Field(default_factory=list)
    """For `Lines`, the position of each value."""
    role: Literal["subject", "control", "truth"] = "subject"
    """What is on trial, what it is compared with, or what was measured."""


class Gate(Record):
    """A threshold or reference level on the value axis."""

    label: str
    value: float


class Dots(Record):
    """One row a category, with one mark a series, along a horizontal value axis."""

    kind: Literal["dots"] = "dots"
    title: str = ""
    axis: str
    categories: list[str]
    series: list[Series]
    gates: list[Gate] = Field(default_factory=list)
    log: bool = False


class Lines(Record):
    """Curves over a numeric axis."""

    kind: Literal["lines"] = "lines"
    title: str = ""
    x_axis: str
    axis: str
    series: list[Series]
    gates: list[Gate] = Field(default_factory=list)
    marks: list[Gate] = Field(default_factory=list)
    """Places on the horizontal axis."""
    log_x: bool = False
    log: bool = False


class Grid(Record):
    """A matrix of values. With `legend`, each value is an index into it; a null cell is blank."""

    kind: Literal["grid"] = "grid"
    title: str = ""
    axis: str = ""
    rows: list[str]
    columns: list[str]
    values: list[list[float | None]]
    legend: list[str] = Field(default_factory=list)


Point = tuple[float, float]


class Arrows(Record):
    """Steps in a plane whose axes have one scale: from each start to its true end, and to its predicted one."""

    kind: Literal["arrows"] = "arrows"
    title: str = ""
    axis: str
    """What the plane is."""
    points: list[Point]
    """Others, which show where the steps lie."""
    starts: list[Point]
    ends: list[Point]
    predicted: list[Point]


class Margin(Record):
    """The checks of one kind, each by how far it lies on the passing side of its gate."""

    label: str
    value: str
    gate: str
    """As text, those of the worst check. Where none was computed, `value` says so."""
    margins: list[tuple[float, bool]]
    """Each check's, with whether it passed. The worst is first."""
    interval: tuple[float, float] | None = None
    """The worst check's, as margins."""


class ClaimMargins(Record):
    name: str
    verdict: Verdict
    side_branch: bool
    rows: list[Margin]


class Margins(Record):
    """Gated values, a row each, on scales that put all their gates on one line."""

    kind: Literal["margins"] = "margins"
    title: str = ""
    axis: str = "gated values"
    claims: list[ClaimMargins]


Panel = Annotated[Dots | Lines | Grid | Arrows | Margins, Field(discriminator="kind")]


class Figure(Record):
    """Panels under one title."""

    kind: Literal["figure"] = "figure"
    name: str
    """A file stem of our choosing, never a user's text."""
    title: str
    caption: str
    panels: list[Panel]


Row = list[str | int | float | None]


class Table(Record):
    """Rows under one title."""

    kind: Literal["table"] = "table"
    name: str
    """A file stem of our choosing, never a user's text."""
    title: str
    caption: str = ""
    columns: list[str]
    rows: list[Row]


Exhibit = Annotated[Figure | Table, Field(discriminator="kind")]


def series(name: str, values: Iterable[float | None], x: Iterable[float] = (), role: str = "subject") -> Series:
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
    """The first series is on trial and the others are its controls. An empty series is dropped."""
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
