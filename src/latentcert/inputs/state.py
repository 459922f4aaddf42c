"""A state: a list of variables, each a number or a label, as the training rows show them.

States, true or read, are arrays (rows, variables). A number is standardised. A label is its place among those of the
training rows, or `UNSEEN`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Form
from latentcert.errors import listed

UNSEEN = -1
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_STILL, _ROUNDING = 1e-6, 1e-12


def state_columns(table: pl.DataFrame) -> list[str]:
    return ["state"] if "state" in table.columns else sorted(n for n in table.columns if n.startswith("state_"))


def as_given(labels: Sequence[str]) -> Array:
    """Labels are kept as text, whole numbers too."""
    return np.array(labels).astype(np.int64 if all(map(WHOLE_NUMBER.fullmatch, labels)) else str)


@dataclass(frozen=True)
class Variable:
    name: str
    labels: list[str] | None = None
    """Sorted. None for a number."""
    commonest: int = 0
    """The best guess with nothing to go on: a label's place, or a number's mean, which is zero."""
    mean: float = 0.0
    scale: float = 1.0
    changes: bool = False
    """Whether any training step changes it."""
    lasting: float = 1.0
    """The share of its mean squared step that adds up over steps: 1 for a random walk, 0 for noise in measuring."""

    @classmethod
    def of(cls, column: pl.Series) -> Self:
        if column.dtype == pl.String:
            counts = column.rename("label").value_counts().sort("label")
            return cls(column.name, counts["label"].to_list(), int(counts["count"].to_numpy().argmax()))
        values = column.to_numpy()
        mean, spread = float(values.mean()), float(values.std())
        return cls(column.name, mean=mean, scale=spread if spread > _ROUNDING * abs(mean) else max(abs(mean), 1.0))

    @property
    def score_name(self) -> str:
        return "R²" if self.labels is None else "accuracy"

    @property
    def score_form(self) -> Form:
        return "number" if self.labels is None else "percent"

    def encode(self, column: pl.Series) -> Floats:
        if self.labels is None:
            return (column.to_numpy() - self.mean) / self.scale
        places = column.replace_strict(self.labels, range(len(self.labels)), default=UNSEEN, return_dtype=pl.Int64)
        return places.to_numpy().astype(np.float64)

    def decode(self, values: Floats) -> Array:
        return values * self.scale + self.mean if self.labels is None else as_given(self.labels)[values.astype(int)]

    def known(self, values: Floats) -> Array:
        return np.ones(len(values), bool) if self.labels is None else values != UNSEEN

    def loss(self, one: Floats | float, other: Floats) -> Floats:
        """The squared distance between standardised numbers, or between one-hot labels."""
        return np.square(one - other) if self.labels is None else 2.0 * np.not_equal(one, other)

    def differs(self, one: Floats, other: Floats) -> Array:
        return self.loss(one, other) > _STILL**2


@dataclass(frozen=True)
class State:
    variables: tuple[Variable, ...]

    @classmethod
    def of(cls, table: pl.DataFrame, rows: Array, steps: Array, longer: Array) -> Self | None:
        """From the training `rows`. `steps`, and the `longer` walks of one length, are row numbers."""
        variables = []
        for name in state_columns(table):
            variable = Variable.of(table[name].gather(rows))
            values = variable.encode(table[name])
            one, several = ((values[walks[:, 0]], values[walks[:, -1]]) for walks in (steps, longer))
            variable = replace(variable, changes=bool(variable.differs(*one).any()))
            if variable.changes and len(longer):
                growth = (variable.loss(*several).mean() / variable.loss(*one).mean() - 1) / (longer.shape[1] - 2)
                variable = replace(variable, lasting=float(np.clip(growth, 0, 1)))
            variables.append(variable)
        return cls(tuple(variables)) if variables else None

    @classmethod
    def from_facts(cls, facts: list[dict[str, Json]]) -> Self:
        return cls(tuple(Variable(**each) for each in facts))

    def to_facts(self) -> list[dict[str, Json]]:
        return [asdict(variable) for variable in self.variables]

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    @property
    def widths(self) -> list[int]:
        """Each variable's columns, once labels are one-hot."""
        return [len(variable.labels) if variable.labels else 1 for variable in self]

    def encode(self, table: pl.DataFrame) -> Floats:
        return np.column_stack([variable.encode(table[variable.name]) for variable in self])

    def decode(self, states: Floats) -> Array:
        """In the user's own units and words. One label has no last axis."""
        columns = [variable.decode(values) for variable, values in self.each(states)]
        if all(variable.labels is None for variable in self):
            return np.column_stack(columns)
        return columns[0] if len(columns) == 1 else np.column_stack([column.astype(object) for column in columns])

    def each(self, *states: Floats) -> Iterator[tuple[Any, ...]]:
        """Each variable, with its column of each array."""
        return ((variable, *(values[:, index] for values in states)) for index, variable in enumerate(self))

    def losses(self, one: Floats, other: Floats) -> Floats:
        return np.column_stack([variable.loss(a, b) for variable, a, b in self.each(one, other)])

    def changing(self, starts: Floats, ends: Floats) -> Array:
        """Which variables change in training or in these steps. If none does, all stand in."""
        changes = np.array([v.changes or v.differs(a, b).any() for v, a, b in self.each(starts, ends)])
        return changes | ~changes.any()

    def scope(self, variable: Variable) -> dict[str, str]:
        return {"variable": variable.name} if len(self) > 1 else {}

    def called(self, variable: Variable) -> str:
        return f'"{variable.name}"' if len(self) > 1 else "the state"

    def notes(self) -> list[str]:
        still = [variable.name for variable in self if not variable.changes]
        return [f"No training step changes {listed(still)}."] if still and len(self) > 1 else []

    def features(self, states: Floats, most_labels: int) -> Floats:
        """Numbers as they are, and one-hot labels. A variable with more labels than `most_labels` is left out."""
        columns = [
            values[:, None] if variable.labels is None else values[:, None] == np.arange(len(variable.labels))
            for variable, values in self.each(states)
            if len(variable.labels or ()) <= most_labels
        ]
        return np.hstack([np.empty((len(states), 0)), *columns])

    def as_columns(self, name: str, states: Floats) -> dict[str, Array]:
        """For a table of evidence: `name_0`, `name_1`, …, with whole numbers for labels."""
        return {
            f"{name}_{index}": values if variable.labels is None else values.astype(np.int64)
            for index, (variable, values) in enumerate(self.each(states))
        }

    def from_columns(self, name: str, rows: pl.DataFrame) -> Floats:
        return rows.select(pl.col(f"{name}_{index}").cast(pl.Float64) for index in range(len(self))).to_numpy()
