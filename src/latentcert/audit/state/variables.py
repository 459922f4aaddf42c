"""The state's variables as train defines them, and the columns in which each is judged."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest
from latentcert.audit.inference import places, stream
from latentcert.checks.arrays import Array, Floats, Json

_MOST_ONE_HOT, _CODE_WIDTH = 48, 24
_PERIODS = (2 * np.pi, 360.0)
ROTATIONS = {"quaternion": 4, "half_angle": 2}
_FLAGS = ("is_noise", "reading_is_noise", "moves", "excusable", "exact", "unfinished", "flexible", "acted", "is_clock")


@dataclass(frozen=True)
class Variable:
    """One column of the logged state: a standardised number, or a label."""

    name: str
    labels: list[str] | None
    """The labels that training saw; None for a number."""
    mean: float = 0.0
    scale: float = 1.0

    def values(self, part: Forest) -> Floats:
        """The variable in each row of a part: standardised, or its label's place, with -1 for an unseen label."""
        column = part.variables[self.name]
        if self.labels is None:
            return (column.cast(pl.Float64).to_numpy() - self.mean) / self.scale
        return places(column, self.labels).astype(np.float64)

    @property
    def width(self) -> int:
        """The number of scores with which a probe reads the variable."""
        return len(self.labels) if self.labels else 1


def state_matrix(variables: list[Variable], part: Forest) -> Floats:
    """The values of all variables in a part: (rows, variables)."""
    return np.column_stack([variable.values(part) for variable in variables])


def changing(variables: list[Variable], part: Forest) -> Array:
    """Whether each variable differs across some step of a part."""
    states, steps = state_matrix(variables, part), part.walks(1, roots_only=False)
    return np.array([np.any((values[steps.end] - values[steps.source]) ** 2 > 1e-12) for values in states.T])


def check_variables(train: Forest, rows: Array, stored: list[Json], here: Findings) -> list[Variable]:
    """Describes the state's variables afresh from these rows of train, and checks the stored descriptions."""
    if not here.equal("the list of variables", [entry["name"] for entry in stored], train.variables.columns):
        raise here.fatal("its probes cannot be checked without their variables")
    found = []
    for column, entry in zip(train.variables, stored, strict=True):
        about = here.about(f"the variable {column.name}")
        with about.verifying("Variables of the state that were described afresh from train: {}."):
            found.append(_described(column.gather(rows), entry))
            for key, value in vars(found[-1]).items():
                about.equal(key, entry[key], value)
    return found


def _described(column: pl.Series, entry: Json) -> Variable:
    """A variable with the labels of a training column, or with its mean and scale."""
    if not column.dtype.is_numeric():
        return Variable(column.name, column.unique().sort().to_list())
    numbers = column.cast(pl.Float64).to_numpy()
    mean, scale, blur = numbers.mean(), numbers.std(), 1e-13 * np.abs(numbers).max()
    if scale <= 1e-12 * abs(mean):
        scale = max(abs(mean), 1.0)
    # What follows hinges on the last digits, so it goes on from the stored ones where they agree.
    mine = {"mean": mean, "scale": scale}
    settled = {key: float(entry[key] if agrees(entry[key], Near(each, blur)) else each) for key, each in mine.items()}
    return Variable(column.name, None, **settled)


@dataclass(frozen=True)
class Judged:
    """A variable as the checks judge it: a row of the table `variables`. A rotation joins several of the log's."""

    name: str
    kind: str
    period: float
    scale: float
    logged: list[Variable]
    first: int
    """The place in the state of the first of `logged`."""
    is_noise: bool
    reading_is_noise: bool
    moves: bool
    excusable: bool
    exact: bool
    unfinished: bool
    flexible: bool
    acted: bool
    is_clock: bool

    @property
    def places(self) -> slice:
        """The places in the state of its logged variables."""
        return slice(self.first, self.first + len(self.logged))

    def columns(self, states: Floats) -> Floats:
        """The variable's columns, from states whose last axis has all the logged variables."""
        own = states[..., self.places]
        if self.kind == "label":
            return label_codes(self.logged[0].width)[own[..., 0].astype(np.int64)]
        if self.kind == "number":
            return own
        raw = own * [each.scale for each in self.logged] + [each.mean for each in self.logged]
        if self.kind == "angle":
            turned = 2 * np.pi * raw / self.period
            return np.concatenate([np.cos(turned), np.sin(turned)], axis=-1) / self.scale
        return (raw[..., :, None] * raw[..., None, :]).reshape(*raw.shape[:-1], raw.shape[-1] ** 2) / self.scale

    def numbers(self, columns: Floats) -> Floats:
        """The standardised numbers nearest to these rows of the variable's columns, with any turn or sign."""
        if self.kind == "number":
            return columns
        if self.kind == "angle":
            raw = np.arctan2(columns[:, 1:], columns[:, :1]) * self.period / (2 * np.pi)
        else:
            outer = columns.reshape(-1, len(self.logged), len(self.logged))
            raw = np.linalg.eigh(outer + outer.swapaxes(1, 2))[1][..., -1]
        return (raw - [each.mean for each in self.logged]) / [each.scale for each in self.logged]


def label_codes(count: int) -> Floats:
    """The columns of each of that many labels, and in the last line those of an unseen one."""
    if count <= _MOST_ONE_HOT:
        codes = np.eye(count) / np.sqrt(2)
    else:
        codes = stream(0, "label-codes").choice([-1.0, 1.0], (count, _CODE_WIDTH)) / np.sqrt(2 * _CODE_WIDTH)
    return np.vstack([codes, np.zeros(codes.shape[1])])


class Space:
    """The judged variables side by side, with the columns that belong to each."""

    def __init__(self, rows: list[Json], variables: list[Variable], here: Findings) -> None:
        """Reads the stored descriptions, and checks that they cover the logged variables with kinds that fit them."""
        self.variables, self.judged, first = variables, list[Judged](), 0
        for row in rows:
            logged = variables[first : first + ROTATIONS.get(row["kind"], 1)]
            flags = {flag: bool(row.get(flag)) for flag in _FLAGS}
            self.judged.append(Judged(row["name"], row["kind"], row["period"], row["scale"], logged, first, **flags))
            if not _is_possible(self.judged[-1]):
                raise here.fatal(f'the variable "{row["name"]}" is not the {row["kind"]} in that place of the state')
            first += len(logged)
        if first != len(variables):
            raise here.fatal(f"judges {first} of the state's {len(variables)} variables")
        self._widths = [each.columns(np.zeros(first)).shape[-1] for each in self.judged]
        ends = np.cumsum([0, *self._widths])
        self.slices = list(map(slice, ends, ends[1:]))
        self.width = int(ends[-1])
        self.kinds = [(each.kind, each.period, each.scale) for each in self.judged]

    def columns(self, states: Floats) -> Floats:
        """All the columns of these states, along the last axis."""
        return np.concatenate([each.columns(states) for each in self.judged], axis=-1)

    def summed(self, columns: Floats) -> Floats:
        """Sums the last axis within each variable."""
        return np.add.reduceat(columns, [own.start for own in self.slices], axis=-1)

    def by_column(self, values: Array) -> Array:
        """Repeats each variable's value, along the last axis, over its columns."""
        return np.repeat(values, self._widths, axis=-1)

    def labels(self, columns: Floats) -> Floats:
        """States that have the labels nearest to these rows of columns, and 0 for every number."""
        found = np.zeros((len(columns), len(self.variables)))
        for each, own in zip(self.judged, self.slices, strict=True):
            if each.kind == "label":
                found[:, each.first] = np.argmax(columns[:, own] @ label_codes(each.logged[0].width)[:-1].T, axis=1)
        return found

    def nearest(self, columns: Floats, claimed: Floats | None) -> Floats:
        """The states nearest to these rows of columns. A `claimed` one stands wherever it is as near."""
        found = self.labels(columns)
        for each, own in zip(self.judged, self.slices, strict=True):
            if each.kind != "label":
                found[:, each.places] = each.numbers(columns[:, own])
            if each.kind != "number" and claimed is not None:
                theirs, ours = (
                    np.sum((each.columns(state) - columns[:, own]) ** 2, axis=1) for state in (claimed, found)
                )
                found[:, each.places] = np.where((theirs <= ours + 1e-9)[:, None], claimed, found)[:, each.places]
        return found

    def excusing(self, excusable: list[bool]) -> "Space":
        """A copy in which just these variables are `excusable`."""
        other = copy(self)
        other.judged = [replace(each, excusable=flag) for each, flag in zip(self.judged, excusable, strict=True)]
        return other

    def scope(self, place: int) -> dict[str, str]:
        """The scope of one variable's check, which names it only where there are several."""
        return {"variable": self.judged[place].name} if len(self.judged) > 1 else {}


def _is_possible(judged: Judged) -> bool:
    """Whether a row of the table `variables` fits the logged variables in its place."""
    names, numeric = [each.name for each in judged.logged], all(each.labels is None for each in judged.logged)
    if judged.kind in ROTATIONS:
        return len(names) == ROTATIONS[judged.kind] and numeric and judged.scale > 0 and names[0] in judged.name
    fits = {
        "label": not numeric,
        "number": numeric,
        "angle": numeric and judged.period in _PERIODS and judged.scale > 0,
    }
    return names == [judged.name] and fits.get(judged.kind, False)
