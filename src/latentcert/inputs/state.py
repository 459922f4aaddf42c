"""The true state of a system: a list of variables, each a number or a label, as the training rows show them.

Encoded states, true or predicted, are arrays (rows, variables). A number is standardised. A label is its index among
those of the training rows, or `UNSEEN`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Form
from latentcert.errors import listed

UNSEEN = -1
"""The code of a label that no training row has."""
WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")

_STILL, _ROUNDING = 1e-6, 1e-12


@dataclass(frozen=True)
class Variable:
    """One variable of the state, a number or a label, with its statistics on the training rows."""

    name: str
    labels: list[str] | None = None
    """The labels of the training rows, sorted. None for a number."""
    commonest: int = 0
    """The best constant guess, encoded: the commonest label's index, or a number's mean, which is zero."""
    mean: float = 0.0
    scale: float = 1.0
    changes: bool = False
    """Whether any training step changes the variable."""
    lasting: float = 1.0
    """The share of the mean squared step that adds up over steps: 1 for a random walk, 0 for noise in measuring."""

    @classmethod
    def of(cls, column: pl.Series) -> Self:
        """Describe a variable from its training values: a text column's labels, or a number's mean and scale."""
        if column.dtype == pl.String:
            counts = column.rename("label").value_counts().sort("label")
            return cls(column.name, counts["label"].to_list(), int(counts["count"].to_numpy().argmax()))
        values = column.to_numpy()
        mean, spread = float(values.mean()), float(values.std())
        return cls(column.name, mean=mean, scale=spread if spread > _ROUNDING * abs(mean) else max(abs(mean), 1.0))

    @property
    def score_name(self) -> str:
        """The name of the score for predictions of this variable: R² for a number, accuracy for a label."""
        return "R²" if self.labels is None else "accuracy"

    @property
    def score_form(self) -> Form:
        """How the variable's score is printed: R² as a number, accuracy as a percentage."""
        return "number" if self.labels is None else "percent"

    def encode(self, column: pl.Series) -> Floats:
        """Encode a column of this variable: numbers are standardised, and labels become indices or `UNSEEN`."""
        if self.labels is None:
            return (column.to_numpy() - self.mean) / self.scale
        places = column.replace_strict(self.labels, range(len(self.labels)), default=UNSEEN, return_dtype=pl.Int64)
        return places.to_numpy().astype(np.float64)

    def decode(self, values: Floats) -> Array:
        """Turn encoded values of this variable back into the user's own units or labels."""
        return values * self.scale + self.mean if self.labels is None else as_given(self.labels)[values.astype(int)]

    def known(self, values: Floats) -> Array:
        """Which encoded values can be predicted at all: every number, and the labels that training saw."""
        return np.ones(len(values), bool) if self.labels is None else values != UNSEEN

    def loss(self, one: Floats | float, other: Floats) -> Floats:
        """The squared distance between standardised numbers, or between one-hot labels."""
        return np.square(one - other) if self.labels is None else 2.0 * np.not_equal(one, other)

    def differs(self, one: Floats, other: Floats) -> Array:
        """Where two arrays of encoded values differ by more than rounding."""
        return self.loss(one, other) > _STILL**2


@dataclass(frozen=True)
class State:
    """The variables of a system's state, which together encode, decode and compare arrays of states."""

    variables: tuple[Variable, ...]

    @classmethod
    def of(
        cls, table: pl.DataFrame, rows: Array, steps: Array, longer: Array, names: Mapping[str, str] = {}
    ) -> Self | None:
        """Describe a table's state columns from its training `rows`. None if it has no such column.

        `steps` are the row numbers of walks of one step, and `longer` those of walks of several, all of one length.
        `names` has the user's own name for any column that has one.
        """
        variables = []
        for name in state_columns(table):
            variable = Variable.of(table[name].gather(rows).alias(names.get(name, name)))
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
        """Rebuild a state's description from the JSON that `to_facts` made."""
        return cls(tuple(Variable(**each) for each in facts))

    def to_facts(self) -> list[dict[str, Json]]:
        """The description of each variable as JSON, for storing with a fit."""
        return [asdict(variable) for variable in self.variables]

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    @property
    def widths(self) -> list[int]:
        """How many columns each variable takes once labels are one-hot."""
        return [len(variable.labels) if variable.labels else 1 for variable in self]

    def encode(self, table: pl.DataFrame) -> Floats:
        """Encode a table's state columns as an array (rows, variables)."""
        return np.column_stack(
            [variable.encode(table[name]) for variable, name in zip(self, state_columns(table), strict=True)]
        )

    def decode(self, states: Floats) -> Array:
        """Turn encoded states back into the user's own units and labels. A state of one label has no last axis."""
        columns = [variable.decode(values) for variable, values in self.each(states)]
        if all(variable.labels is None for variable in self):
            return np.column_stack(columns)
        return columns[0] if len(columns) == 1 else np.column_stack([column.astype(object) for column in columns])

    def each(self, *states: Floats) -> Iterator[tuple[Any, ...]]:
        """Yield each variable together with its column of each of the given arrays of states."""
        return ((variable, *(values[:, index] for values in states)) for index, variable in enumerate(self))

    def losses(self, one: Floats, other: Floats) -> Floats:
        """The squared distance between two arrays of encoded states, for each row and variable."""
        return np.column_stack([variable.loss(a, b) for variable, a, b in self.each(one, other)])

    def changing(self, starts: Floats, ends: Floats) -> Array:
        """Which variables change in training, or between `starts` and `ends`. If none does, all are marked."""
        changes = np.array([v.changes or v.differs(a, b).any() for v, a, b in self.each(starts, ends)])
        return changes | ~changes.any()

    def scope(self, variable: Variable) -> dict[str, str]:
        """The scope of a check on one variable: its name, or nothing if the state has no other variable."""
        return {"variable": variable.name} if len(self) > 1 else {}

    def called(self, variable: Variable) -> str:
        """What messages call a variable: its name in quotes, or "the state" if it is the only one."""
        return f'"{variable.name}"' if len(self) > 1 else "the state"

    def notes(self) -> list[str]:
        """A note that names the variables which no training step changes, if the state has several."""
        still = [variable.name for variable in self if not variable.changes]
        return [f"No training step changes {listed(still)}."] if still and len(self) > 1 else []

    def features(self, states: Floats, most_labels: int) -> Floats:
        """Encoded states as inputs to a regression, with labels one-hot. A variable over `most_labels` is left out."""
        columns = [
            values[:, None] if variable.labels is None else values[:, None] == np.arange(len(variable.labels))
            for variable, values in self.each(states)
            if len(variable.labels or ()) <= most_labels
        ]
        return np.hstack([np.empty((len(states), 0)), *columns])

    def as_columns(self, name: str, states: Floats) -> dict[str, Array]:
        """Encoded states as the table columns `name_0`, `name_1`, …, with whole numbers for labels."""
        return {
            f"{name}_{index}": values if variable.labels is None else values.astype(np.int64)
            for index, (variable, values) in enumerate(self.each(states))
        }

    def from_columns(self, name: str, rows: pl.DataFrame) -> Floats:
        """Read encoded states back from the table columns `name_0`, `name_1`, … that `as_columns` made."""
        return rows.select(pl.col(f"{name}_{index}").cast(pl.Float64) for index in range(len(self))).to_numpy()


def state_columns(table: pl.DataFrame) -> list[str]:
    """The names of a table's state columns: `state` alone, or else every `state_*`, sorted."""
    return ["state"] if "state" in table.columns else sorted(n for n in table.columns if n.startswith("state_"))


def as_given(labels: Sequence[str]) -> Array:
    """Labels as an array: of integers if all are whole numbers, and else of text."""
    return np.array(labels).astype(np.int64 if all(map(WHOLE_NUMBER.fullmatch, labels)) else str)
