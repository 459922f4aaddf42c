"""The coordinates in which states are compared: numbers on a line, angles on a circle, labels as corners.

Every variable gets columns in which the squared distance between two states is their loss. A number is standardised.
An angle and a quaternion are placed so that they never jump, with a total variance of 1. Two labels lie 1 apart.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.errors import listed
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State

Kind = Literal["number", "label", "angle", "quaternion", "half_angle"]

_ROTATIONS: dict[Kind, int] = {"quaternion": 4, "half_angle": 2}
"""How many variables make each. A half angle's cosine and sine are the quaternion of a turn about one axis."""
_PERIODS = (2 * np.pi, 360.0)
_MOST_CORNERS = 48
_CODE_WIDTH = 24
_MOST_STEPS = 50_000


@dataclass(frozen=True)
class Quantity:
    """What is judged as one variable: a variable of the state, or the four or two that make a rotation."""

    name: str
    kind: Kind
    variables: tuple[int, ...]
    """Its places among the state's variables."""
    period: float = 0.0
    """One whole turn of an angle, in its own units."""
    scale: float = 1.0
    """The spread on the training rows of an angle's or a quaternion's columns."""


@dataclass(frozen=True)
class Space:
    """A state's variables as columns of numbers."""

    state: State
    quantities: tuple[Quantity, ...]

    @classmethod
    def of(cls, state: State, steps: Floats) -> Self:
        """Find a state's angles and quaternions by their jumps in `steps`: encoded states, (n, 2, variables)."""
        given = steps * [variable.scale for variable in state] + [variable.mean for variable in state]
        is_number, names = [variable.labels is None for variable in state], [variable.name for variable in state]
        found, place = [], 0
        while place < len(state):
            spans = ((kind, slice(place, place + size), size) for kind, size in _ROTATIONS.items())
            fitting = ((kind, at) for kind, at, size in spans if is_number[at] == [True] * size)
            kind, at = next((each for each in fitting if _is_quaternion(given[..., each[1]])), (None, slice(0)))
            if kind is not None:
                name, spread = f"{names[place]} to {names[at.stop - 1]}", _spread(_outer(given[:, 0, at]))
                found.append(Quantity(name, kind, tuple(range(place, at.stop)), scale=spread))
            elif is_number[place] and (period := _period(given[..., place])):
                spread = _spread(_circle(given[:, 0, place], period))
                found.append(Quantity(names[place], "angle", (place,), period, spread))
            else:
                found.append(Quantity(names[place], "number" if is_number[place] else "label", (place,)))
            place += len(found[-1].variables)
        return cls(state, tuple(found))

    @classmethod
    def of_forest(cls, state: State, train: Forest) -> Self:
        """Find a state's angles and quaternions by their jumps in the steps of the training episodes."""
        return cls.of(state, encoded_steps(state, train))

    def __len__(self) -> int:
        return len(self.quantities)

    @cached_property
    def owner(self) -> Array:
        """For each column, the place of the quantity that it belongs to."""
        blank = np.zeros((1, len(self.state)))
        return np.repeat(np.arange(len(self)), [self._columns(each, blank).shape[1] for each in self.quantities])

    @cached_property
    def is_label(self) -> Array:
        """Which columns belong to a label."""
        return np.array([quantity.kind == "label" for quantity in self.quantities])[self.owner]

    def embed(self, states: Floats) -> Floats:
        """Encoded states (..., variables) as columns (..., columns)."""
        flat = states.reshape(-1, states.shape[-1])
        columns = np.hstack([self._columns(quantity, flat) for quantity in self.quantities])
        return columns.reshape(*states.shape[:-1], -1)

    def nearest(self, columns: Floats) -> Floats:
        """The encoded states (n, variables) whose columns are nearest to these (n, columns)."""
        states = np.empty((len(columns), len(self.state)))
        for place, quantity in enumerate(self.quantities):
            own, variables = columns[:, self.owner == place], [self.state.variables[v] for v in quantity.variables]
            if quantity.kind == "label":
                own = (own @ _corners(len(variables[0].labels or ()))[:-1].T).argmax(axis=1)[:, None]
            elif quantity.kind != "number":
                given = _angle(own, quantity.period) if quantity.kind == "angle" else _quaternion(own)
                own = (given - [each.mean for each in variables]) / [each.scale for each in variables]
            states[:, quantity.variables] = own
        return states

    def rounded(self, place: int, columns: Floats) -> Floats:
        """The columns of the label that is nearest to each of these points, for the quantity at `place`."""
        corners = _corners(len(self.state.variables[self.quantities[place].variables[0]].labels or ()))[:-1]
        return corners[(columns @ corners.T).argmax(axis=-1)]

    def notes(self) -> list[str]:
        """A note for each kind of variable that was recognised by its jumps."""
        kinds = {"angle": "on the circle, as an angle", "quaternion": "as a rotation"}
        kinds["half_angle"] = "as a rotation about one axis"
        named = {how: [each.name for each in self.quantities if each.kind == kind] for kind, how in kinds.items()}
        return [f"Judged {how}: {listed(names)}." for how, names in named.items() if names]

    def called(self, place: int) -> str:
        """What messages call a quantity: its name in quotes, or "the state" if it is the only one."""
        return f'"{self.quantities[place].name}"' if len(self) > 1 else "the state"

    def scope(self, place: int) -> dict[str, str]:
        """The scope of a check on one quantity: its name, or nothing if it is the only one."""
        return {"variable": self.quantities[place].name} if len(self) > 1 else {}

    def _columns(self, quantity: Quantity, states: Floats) -> Floats:
        """One quantity's columns for encoded states (n, variables)."""
        values, variables = states[:, quantity.variables], [self.state.variables[v] for v in quantity.variables]
        if quantity.kind == "number":
            return values
        if quantity.kind == "label":
            return _corners(len(variables[0].labels or ()))[values[:, 0].astype(np.int64)]
        given = values * [each.scale for each in variables] + [each.mean for each in variables]
        return (_circle(given[:, 0], quantity.period) if quantity.kind == "angle" else _outer(given)) / quantity.scale


def encoded_steps(state: State, train: Forest) -> Floats:
    """The encoded states before and after an even sample of a forest's steps: (steps, 2, variables)."""
    steps = train.ordinary_walks(1)
    steps = steps[evenly_spaced(len(steps), _MOST_STEPS)]
    return state.encode(train.table[steps.ravel()]).reshape(len(steps), 2, -1)


def per_variable(values: Floats, owner: Array) -> Floats:
    """Sum the last axis of `values` over the columns of each variable. `owner` gives each column's, in order."""
    return values if owner[-1] + 1 == len(owner) else np.add.reduceat(values, np.unique(owner, True)[1], axis=-1)


def _corners(labels: int) -> Floats:
    """A point for each label, and last the origin for one that training never saw.

    Few labels are the corners of a simplex. Many get random codes, which lie about as far apart in far fewer columns.
    """
    if labels <= _MOST_CORNERS:
        points = np.eye(labels)
    else:
        points = stream(0, "label-codes").choice([-1.0, 1.0], (labels, _CODE_WIDTH)) / np.sqrt(_CODE_WIDTH)
    return np.vstack([points, 0 * points[:1]]) / np.sqrt(2)


def _period(steps: Floats) -> float:
    """The turn of a number that wraps around like an angle in radians or degrees, or else 0. `steps` is (n, 2)."""
    change = np.abs(steps[:, 1] - steps[:, 0])
    span = np.diff(np.quantile(steps, [0.002, 0.998]))[0] if len(steps) else 0.0
    for period in _PERIODS:
        jumps = change > period / 2
        if span < 1.15 * period and jumps.any() and not jumps.all():
            wrapped, usual = np.abs(np.median(change[jumps]) - period), np.sqrt(np.square(change[~jumps]).mean())
            # An angle that seldom wraps fills little of its turn, so then its jumps must cross the usual seam.
            seam = np.abs(np.median(steps[jumps].mean(axis=1)) - np.array([0, period / 2])).min() < usual
            if wrapped < min(0.35 * period, 4 * usual) and (span > 0.75 * period or seam):
                return period
    return 0.0


def _is_quaternion(steps: Floats) -> bool:
    """Whether some numbers have length 1, and sometimes all change sign in one step. `steps` is (n, 2, 4 or 2)."""
    unit = np.abs(np.linalg.norm(steps, axis=-1) - 1) < 0.05
    agreement = (steps[:, 0] * steps[:, 1]).sum(axis=1)
    # A whole angle's cosine and sine change sign too, by a half turn. But then neither of them keeps one sign.
    if steps.shape[2] == 2 and not ((steps > -1e-6).all(axis=(0, 1)).any() and (agreement < -0.9).any()):
        return False
    return bool((agreement < -0.5).any() and unit.mean() > 0.9 and np.median(np.abs(agreement)) > 0.7)


def _spread(columns: Floats) -> float:
    """The root of the total variance of some columns, or 1 where they are constant."""
    return float(np.sqrt(columns.var(axis=0).sum())) or 1.0


def _circle(angles: Floats, period: float) -> Floats:
    """The cosine and sine of each angle."""
    turned = 2 * np.pi * angles / period
    return np.column_stack([np.cos(turned), np.sin(turned)])


def _angle(columns: Floats, period: float) -> Floats:
    """The angles (n, 1), within half a turn of zero, that have these cosines and sines."""
    return np.arctan2(columns[:, 1:], columns[:, :1]) * period / (2 * np.pi)


def _outer(quaternions: Floats) -> Floats:
    """Each quaternion's outer product with itself, which is the same for both signs."""
    return (quaternions[:, :, None] * quaternions[:, None]).reshape(-1, quaternions.shape[1] ** 2)


def _quaternion(columns: Floats) -> Floats:
    """The unit quaternions whose outer products are nearest to these."""
    size = math.isqrt(columns.shape[1])
    return np.linalg.eigh(columns.reshape(-1, size, size))[1][..., -1]
