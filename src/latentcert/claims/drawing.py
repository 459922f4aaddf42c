"""Short ways to declare the commonest exhibits."""

from collections.abc import Iterable, Mapping, Sequence

from latentcert.claims.checks import finite
from latentcert.schema.exhibits import Dots, Gate, Series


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
