"""The state as a list of variables, each a standardised number or a label."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.inference import places
from latentcert.audit.ratios import ROUNDING, Summed, ratio
from latentcert.checks.arrays import Array, Floats, Json

SAME = 1e-12
"""The largest loss between values that do not differ."""


@dataclass(frozen=True)
class Variable:
    name: str
    labels: list[str] | None
    """None for a number."""
    commonest: int = 0
    mean: float = 0.0
    scale: float = 1.0
    changes: bool = False
    lasting: float = 1.0

    def values(self, part: Forest) -> Floats:
        column = part.variables[self.name]
        if self.labels is None:
            return (column.cast(pl.Float64).to_numpy() - self.mean) / self.scale
        return places(column, self.labels).astype(np.float64)

    def loss(self, one: Floats, other: Floats | float) -> Floats:
        return (one - other) ** 2 if self.labels is None else 2.0 * (one != other)

    def across(self, values: Floats, walks: Walks) -> Floats:
        return self.loss(values[walks.source], values[walks.end])

    def seen(self, values: Floats) -> Array:
        return (values >= 0) | (self.labels is None)

    @property
    def width(self) -> int:
        return len(self.labels) if self.labels else 1

    def score(self, true: Floats, read: Floats, units: Array) -> Summed:
        """Accuracy over the labels that training saw, or R²."""
        if self.labels is not None:
            return ratio(true == read, self.seen(true), units)
        centre = true.mean()

        def explained(missed: Floats, first: Floats, second: Floats, rows: Floats) -> tuple[Floats, Floats]:
            variance = second / rows - (first / rows) ** 2
            share = missed / rows / variance
            doubt = ROUNDING * (1 + share * (second / rows + centre**2) / variance)
            return np.where(variance > SAME, 1 - share, np.nan), doubt

        return Summed(
            [self.loss(true, read), true - centre, (true - centre) ** 2, np.ones(len(true))], units, explained
        )


def state_matrix(variables: list[Variable], part: Forest) -> Floats:
    return np.column_stack([variable.values(part) for variable in variables])


def as_numbers(variables: list[Variable], states: Floats, most_labels: int) -> Floats:
    """The numbers and the one-hot labels, without the variables that have more labels than that."""
    columns = [
        values[:, None] == np.arange(each.width) if each.labels else values[:, None]
        for each, values in zip(variables, states.T, strict=True)
        if each.width <= most_labels
    ]
    return np.hstack([np.empty((len(states), 0)), *columns])


def gated(variables: list[Variable], held: Forest) -> list[int]:
    """Their places."""
    steps = held.walks(1, roots_only=False)
    found = [
        n for n, each in enumerate(variables) if each.changes or (each.across(each.values(held), steps) > SAME).any()
    ]
    return found or list(range(len(variables)))


def scope_of(variables: list[Variable], place: int) -> dict[str, str]:
    return {"variable": variables[place].name} if len(variables) > 1 else {}


def check_variables(train: Forest, rows: Array, stored: list[Json], here: Findings) -> list[Variable]:
    """`rows` are those that give the variables their values."""
    if not here.equal("the list of variables", [entry["name"] for entry in stored], train.variables.columns):
        raise here.fatal("its probes cannot be checked without their variables")
    steps = train.walks(1, roots_only=False)
    longest = next(filter(len, (train.walks(length, roots_only=False) for length in (4, 3, 2))), None)
    found = []
    for column, entry in zip(train.variables, stored, strict=True):
        about = here.about(f"the variable {column.name}")
        with about.verifying("Variables of the state that were described afresh from train: {}."):
            variable = _coding(column.gather(rows), entry)
            values = variable.values(train)
            one = variable.across(values, steps)
            if (one > SAME).any():
                variable = replace(variable, changes=True)
                if longest:
                    growth = variable.across(values, longest).mean() / one.mean()
                    lasting = np.clip((growth - 1) / (longest.length - 1), 0, 1)
                    variable = replace(variable, lasting=_settled(entry["lasting"], Near(lasting, 1e-9)))
            found.append(variable)
            for key, value in vars(variable).items():
                about.equal(key, entry[key], value)
    return found


def _coding(column: pl.Series, entry: Json) -> Variable:
    if not column.dtype.is_numeric():
        labels = column.unique().sort().to_list()
        return Variable(column.name, labels, commonest=int(np.bincount(places(column, labels)).argmax()))
    numbers = column.cast(pl.Float64).to_numpy()
    mean, scale, blur = numbers.mean(), numbers.std(), 1e-13 * np.abs(numbers).max()
    if scale <= 1e-12 * abs(mean):
        scale = max(abs(mean), 1.0)
    mean, scale = _settled(entry["mean"], Near(mean, blur)), _settled(entry["scale"], Near(scale, blur))
    return Variable(column.name, None, mean=mean, scale=scale)


def _settled(stored: float, mine: float) -> float:
    """The stored figure if it agrees, since what follows hinges on its last digits."""
    return float(stored if agrees(stored, mine) else mine)
