"""The state's variables, and the linear readers of them, refitted from train."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import polars as pl

from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.inference import ROUNDING, Summed, places, ratio
from latentcert.audit.probes import PENALTIES, Probe, discriminant, hits
from latentcert.audit.ridge import Ridge, Span, Tall, behaves_alike, leeway
from latentcert.checks.arrays import Array, Floats, Json

SAME = 1e-12
"""The largest loss between values that do not differ."""
_CAP = 4.0
STATE_GATES = {
    "probe": 0.8,
    "probe_gain": 0.5,
    "unseen_labels": 0.2,
    "shown_change": 0.5,
    "captured": 0.5,
    "overlap": 0.1,
    "effect_low": 0.5,
    "effect_high": 2.0,
    "missed_effect": 0.5,
}


@dataclass(frozen=True)
class Variable:
    """One variable of the state: a standardised number, or a label."""

    name: str
    labels: list[str] | None
    """The labels that training saw; None for a number."""
    commonest: int = 0
    mean: float = 0.0
    scale: float = 1.0
    changes: bool = False
    lasting: float = 1.0

    def values(self, part: Forest) -> Floats:
        """The variable in each row of a part: standardised, or its label's place, with -1 for an unseen label."""
        column = part.variables[self.name]
        if self.labels is None:
            return (column.cast(pl.Float64).to_numpy() - self.mean) / self.scale
        return places(column, self.labels).astype(np.float64)

    def loss(self, one: Floats, other: Floats | float) -> Floats:
        """The squared difference between two numbers, or 2 where two labels differ."""
        return (one - other) ** 2 if self.labels is None else 2.0 * (one != other)

    def across(self, values: Floats, walks: Walks) -> Floats:
        """The loss between the variable at the start and at the end of each walk."""
        return self.loss(values[walks.source], values[walks.end])

    def seen(self, values: Floats) -> Array:
        """Whether each value is a number, or a label that training saw."""
        return (values >= 0) | (self.labels is None)

    @property
    def width(self) -> int:
        """The number of scores with which a probe reads the variable."""
        return len(self.labels) if self.labels else 1

    def score(self, true: Floats, read: Floats, units: Array) -> Summed:
        """How well the variable is read: the accuracy over the labels that training saw, or R²."""
        if self.labels is not None:
            return ratio(true == read, self.seen(true), units)
        centre = true.mean()

        def explained(missed: Floats, first: Floats, second: Floats, rows: Floats) -> tuple[Floats, Floats]:
            """R² from the sums over rows, and how far rounding could move it."""
            variance = second / rows - (first / rows) ** 2
            share = missed / rows / variance
            doubt = ROUNDING * (1 + share * (second / rows + centre**2) / variance)
            return np.where(variance > SAME, 1 - share, np.nan), doubt

        return Summed(
            [self.loss(true, read), true - centre, (true - centre) ** 2, np.ones(len(true))], units, explained
        )


def state_matrix(variables: list[Variable], part: Forest) -> Floats:
    """The values of all variables in a part: (rows, variables)."""
    return np.column_stack([variable.values(part) for variable in variables])


def as_numbers(variables: list[Variable], states: Floats, most_labels: int) -> Floats:
    """States as numbers and one-hot labels, without the variables that have over `most_labels` labels."""
    columns = [
        values[:, None] == np.arange(each.width) if each.labels else values[:, None]
        for each, values in zip(variables, states.T, strict=True)
        if each.width <= most_labels
    ]
    return np.hstack([np.empty((len(states), 0)), *columns])


def gated(variables: list[Variable], held: Forest) -> list[int]:
    """The places of the variables that are checked: those that change in train or the held part, or else all."""
    steps = held.walks(1, roots_only=False)
    found = [
        n for n, each in enumerate(variables) if each.changes or (each.across(each.values(held), steps) > SAME).any()
    ]
    return found or list(range(len(variables)))


def scope_of(variables: list[Variable], place: int) -> dict[str, str]:
    """The scope of one variable's check, which names it only where there are several."""
    return {"variable": variables[place].name} if len(variables) > 1 else {}


def check_variables(train: Forest, rows: Array, stored: list[Json], here: Findings) -> list[Variable]:
    """Describes the state's variables afresh from these rows of train, and checks the stored descriptions."""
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
    """A variable with the labels of a training column, or with its mean and scale."""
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
    """The stored figure if it agrees with the recomputed one, since what follows hinges on its last digits."""
    return float(stored if agrees(stored, mine) else mine)


@dataclass(frozen=True)
class Reader(Probe):
    """The probes of all the state's variables side by side, which read one column for each."""

    variables: list[Variable]

    @cached_property
    def columns(self) -> list[slice]:
        """The slice of the scores that belongs to each variable."""
        ends = np.cumsum([0, *(each.width for each in self.variables)])
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def parts(self) -> list[Probe]:
        """Each variable's own probe."""
        labels = [np.arange(len(each.labels)) if each.labels else None for each in self.variables]
        return [
            Probe(self.centre, self.weights[:, own], self.bias[own], each)
            for own, each in zip(self.columns, labels, strict=True)
        ]

    def decode(self, scores: Floats, points: Floats, claimed: Array | None) -> Array:
        """Turns scores into one reading for each variable."""
        return np.column_stack(
            [
                part.decode(scores[:, own], points, None if claimed is None else claimed[:, place])
                for place, (part, own) in enumerate(zip(self.parts, self.columns, strict=True))
            ]
        ).astype(np.float64)


class Refit:
    """Refits readers of the training rows' states, with any penalties and in each trial of rounding."""

    def __init__(self, variables: list[Variable], span: Callable[[int], Span], states: Floats) -> None:
        """Sets up the regressions of numbers and the discriminants of labels, which are fitted when needed."""
        self.variables, self.span = variables, span
        self.numbers = [place for place, each in enumerate(variables) if each.labels is None]
        targets = Tall(len(states), len(self.numbers), lambda rows: states[rows][:, self.numbers])
        self._ridge = cache(lambda trial: Ridge(span(trial), targets))
        self._discriminant = cache(lambda trial, place: discriminant(span(trial), states[:, place]))
        self._unshrunk = False

    def unshrunk(self) -> "Refit":
        """A copy whose numbers' weights are stretched to undo, over the training rows, what the penalty shrank."""
        other = copy(self)
        other._unshrunk = True
        return other

    def _of_numbers(self, trial: int, penalties: Floats) -> Probe:
        """The joint probe of the numeric variables, each with its own penalty."""
        ridge, weights = self._ridge(trial), np.empty((len(self.span(trial).values), len(penalties)))
        for penalty in set(penalties):
            found = ridge.weights(penalty) * (ridge.slopes(penalty) if self._unshrunk else 1.0)
            weights[:, penalties == penalty] = found[:, penalties == penalty]
        return Probe(ridge.span.mean, ridge.span.axes @ weights, ridge.intercept, None)

    def reader(self, trial: int, penalties: list[float]) -> Reader:
        """The reader with these penalties, one for each variable."""
        parts = {}
        if self.numbers:
            joint = self._of_numbers(trial, np.array(penalties)[self.numbers])
            parts = {place: (joint.weights[:, [n]], joint.bias[[n]]) for n, place in enumerate(self.numbers)}
        for place in set(range(len(penalties))) - parts.keys():
            probe = self._discriminant(trial, place)(penalties[place])
            parts[place] = probe.weights, probe.bias
        weights, bias = zip(*(parts[place] for place in sorted(parts)), strict=True)
        return Reader(self.span(0).mean, np.hstack(weights), np.hstack(bias), None, self.variables)

    def _losses(self, points: Tall, states: Floats, trial: int) -> Floats:
        """The least and the most that rounding could make the mean loss on a sample, by penalty and variable."""
        found = np.zeros((2, len(PENALTIES), len(self.variables)))
        readers = [self.reader(trial, [penalty] * len(self.variables)) for penalty in PENALTIES]
        for rows, block in points.blocks(len(readers[0].bias)):
            for number, (penalty, reader) in enumerate(zip(PENALTIES, readers, strict=True)):
                if self.numbers:
                    own = [reader.columns[place].start for place in self.numbers]
                    read = (block - reader.centre) @ reader.weights[:, own] + reader.bias[own]
                    missed = np.abs(read - states[rows][:, self.numbers])
                    blurred = np.clip([missed - 1e-12, missed + 1e-12], 0, np.sqrt(_CAP))
                    found[:, number, self.numbers] += np.sum(blurred**2, axis=1)
                for place, part in enumerate(reader.parts):
                    if part.labels is not None:
                        right = hits(part, penalty, block, states[rows, place])
                        found[:, number, place] += 2 * (len(block) - right[::-1])
        return found / points.rows

    def selected(self, points: Tall, states: Floats) -> Reader:
        """The reader with the penalties that this sample chooses."""
        allowed = _choices(*self._losses(points, states, 0)) if points.rows else [[1e-3]] * len(self.variables)
        return self.reader(0, [choices[-1] for choices in allowed])

    def _penalties(self, stored: list[float], points: Tall, states: Floats, here: Findings) -> list[float]:
        """Checks the stored penalties. Returns each that the sample could have chosen, and else its own choice."""
        allowed = [[1e-3]] * len(self.variables)
        if points.rows:
            losses = cache(partial(self._losses, points, states))
            allowed = _choices(*losses(0))
            if not all(map(list.__contains__, allowed, stored)):
                slack = leeway(losses).max(axis=0)
                # A label's loss moves in whole rows, and so takes no margin.
                whole = [each.labels is not None for each in self.variables]
                slack = np.where(whole, np.abs([losses(1) - losses(0), losses(2) - losses(0)]).max(axis=(0, 1)), slack)
                allowed = _choices(losses(0)[0] - slack, losses(0)[1] + slack)
        for variable, penalty, choices in zip(self.variables, stored, allowed, strict=True):
            here.require(
                penalty in choices, f"has the penalty {penalty} for {variable.name}, but dev selects {choices[-1]}"
            )
        return [
            penalty if penalty in choices else choices[-1] for penalty, choices in zip(stored, allowed, strict=True)
        ]

    def settle(self, stored: Reader, penalties: list[float], points: Tall, states: Floats, here: Findings) -> Reader:
        """Compares a stored reader with the refit that a sample chooses, and returns the one to go on from."""
        chosen, span = self._penalties(penalties, points, states, here), self.span(0)
        mine = cache(lambda trial: self.reader(trial, chosen))
        reach = np.sqrt(span.values.sum() / span.data.rows) or 1.0

        def alike(places: list[int], size: float) -> bool:
            """Whether the stored reader's scores of these variables behave as the refit's do."""
            own = np.concatenate([np.arange(len(stored.bias))[stored.columns[place]] for place in places])

            def scores(reader: Reader) -> Callable[[Floats], Floats]:
                """The function that gives a reader's scores of the compared variables."""
                return Probe(reader.centre, reader.weights[:, own], reader.bias[own], None).scores

            return behaves_alike(scores(stored), lambda trial: scores(mine(trial)), span, reach, size, here)

        # A lone label wins whatever its score, which is only rounding.
        groups = [([place], 0.0) for place, each in enumerate(self.variables) if each.width > 1]
        groups += [(self.numbers, 1.0)] * bool(self.numbers)
        if chosen == penalties and here.require(
            (stored.weights.shape, stored.bias.shape) == (mine(0).weights.shape, mine(0).bias.shape)
            and all(alike(*group) for group in groups),
            "does not behave as its refit on train does",
        ):
            here.verified("Probes refitted from train, with their selection on dev: {}.")
            return stored
        return mine(0)


def _choices(low: Floats, high: Floats) -> list[list[float]]:
    """Every penalty that could be chosen for each variable, if each loss lay anywhere between its bounds."""
    certain = high <= (1 + 1e-6) * low.min(axis=0) + 1e-12
    possible = low <= (1 + 1e-6) * high.min(axis=0) + 1e-12
    return [
        [PENALTIES[place] for place in np.flatnonzero(may) if not must[place + 1 :].any()]
        for must, may in zip(certain.T, possible.T, strict=True)
    ]
