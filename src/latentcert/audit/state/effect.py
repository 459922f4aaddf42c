"""The checks that predictions have an action's real effect: its slope, the actions' overlap, and what is missed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse, stats
from scipy.spatial.distance import cdist

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Interval, Near, Stage, accepted
from latentcert.audit.findings import Columns, close
from latentcert.audit.forest import Forest
from latentcert.audit.inference import ROUNDING, Summed, bounded_ratio, places, ratio, stream
from latentcert.audit.ridge import Tall, leeway, norms, predictions, small_blocks, squares
from latentcert.audit.state.readers import Variable, as_numbers
from latentcert.checks.arrays import Array, Floats
from latentcert.checks.records import Operator

MOST_STARTS = 10_000
_NEIGHBOURS, _MOST_OVERLAP_LABELS, _PENALTY = 5, 256, 1e-3
MOST_MISSED_LABELS = 64


@dataclass(frozen=True)
class OneHot:
    """Codes discrete actions as one-hot vectors."""

    names: list[str]

    def places(self, part: Forest, rows: Array) -> Array:
        """The place among the names of the action that led to each row; -1 for an unknown action."""
        return places(part.action.gather(rows.ravel()), self.names).reshape(rows.shape)

    def __call__(self, part: Forest, rows: Array) -> Floats:
        """The one-hot vector of the action that led to each row."""
        return 1.0 * (self.places(part, rows)[..., None] == np.arange(len(self.names)))


@dataclass(frozen=True)
class Standardised:
    """Codes continuous actions by standardising each component."""

    mean: Floats
    gain: Floats

    @classmethod
    def by(cls, known: Floats) -> "Standardised":
        """The coding that standardises these training actions. A constant component becomes 0."""
        return cls(known.mean(axis=0), np.where(np.ptp(known, axis=0) > 0, 1 / known.std(axis=0), 0.0))

    def __call__(self, part: Forest, rows: Array) -> Floats:
        """The standardised vector of the action that led to each row."""
        return (np.asarray(part.inputs)[rows] - self.mean) * self.gain


Coding = OneHot | Standardised


@dataclass(frozen=True)
class Contrast:
    """Held starts that were predicted twice: their true end states, and the readings under both actions."""

    variables: list[Variable]
    moving: list[int]
    """The places of the variables that move."""
    states: Floats
    own: Floats
    matched: Floats
    units: Array

    def _advantage(self, at: Floats) -> tuple[Floats, Floats]:
        """How much nearer `at` is to the own action's reading than to the matched one's, with the losses' size."""
        advantage, size = np.zeros((2, len(at)))
        for place in self.moving:
            variable, own, matched = self.variables[place], self.own[:, place], self.matched[:, place]
            seen = variable.seen(self.states[:, place])
            far, near = (seen * variable.loss(each, at[:, place]) for each in (matched, own))
            advantage += far - near
            # Equal readings cancel exactly, and so do the whole numbers of labels.
            size += (far + near) * (variable.labels is None) * (matched != own)
        return advantage, size

    def predicted(self) -> float:
        """The mean effect of the action that the predictions claim."""
        return float(self._advantage(self.own)[0].mean())

    def effect(self, reading: Floats) -> Summed:
        """The real effect of the action, as a share of the effect at that reading."""
        return bounded_ratio(*self._terms(reading), self.units)

    def _terms(self, reading: Floats) -> tuple[Floats, Floats, Floats]:
        """Each start's real effect and its effect at that reading, with the size of their losses."""
        (real, one), (predicted, other) = self._advantage(self.states), self._advantage(reading)
        return real, predicted, one + other

    @staticmethod
    def summed(steps: list["Contrast"]) -> Summed:
        """The real effect as a share of the predicted one, over several steps from the same starts."""
        real, predicted, size = np.sum([step._terms(step.own) for step in steps], axis=0)
        return bounded_ratio(real, predicted, size, steps[0].units)


def guard_effect(stage: Stage, cell: Cell, claim: str, name: str, interval: Interval | None) -> None:
    """Adds the checks that the effect's interval lies between its two gates, or a stand-in without an interval."""
    if interval is None:
        stage.untestable(claim, name, origin="ours")
        return
    (low, high), least, most = interval, cell.gates["effect_low"], cell.gates["effect_high"]
    bounds: tuple[tuple[str, float | None, Operator, float], ...] = (
        ("lower", low if low >= least else high if high < least else None, ">=", least),
        ("upper", high if high <= most else low if low > most else None, "<=", most),
    )
    for bound, end, op, gate in bounds:
        stage.check(claim, name, end, op, gate, "ours", {"bound": bound}, interval=None if end is None else interval)


class Matching:
    """Matches each held start with a training start in a like state, and finds how far states decide actions."""

    def __init__(
        self, variables: list[Variable], states: tuple[Floats, Floats], actions: tuple[Floats, Floats], seed: int
    ) -> None:
        """Draws the matches. `states` and the coded `actions` are each of the held starts, and of the training pool."""
        self._variables, self._states, (self._own, self._known) = variables, states, actions
        self._near, self.matched = self._neighbours(stream(seed, "matched-actions").random(len(self._own)))
        """For each held start, the place in the pool of the start whose action is matched with it."""

    def _neighbours(self, draws: Floats) -> tuple[Floats, Array]:
        """Each held start's neighbours' mean action, and the place in the pool of the neighbour that is drawn."""
        (starts, pool), numeric = self._states, np.array([each.labels is None for each in self._variables])
        last = min(_NEIGHBOURS, len(pool)) - 1
        means, drawn = np.empty_like(self._own), np.empty(len(starts), np.int64)
        for rows in small_blocks(len(starts), 4 * len(pool)):
            distances = cdist(starts[rows][:, numeric], pool[:, numeric], "sqeuclidean")
            for place in np.flatnonzero(~numeric):
                distances += self._variables[place].loss(starts[rows, place, None], pool[:, place])
            near = distances <= np.partition(distances, last, axis=1)[:, [last]] + 1e-9
            counts = near.sum(axis=1)
            means[rows] = near @ self._known / counts[:, None]
            chosen = np.cumsum(counts) - counts + (counts * draws[rows]).astype(np.int64)
            drawn[rows] = np.flatnonzero(near)[chosen] % len(pool)
        return means, drawn

    def _from_state(self) -> Callable[[int], Floats]:
        """Regresses actions on states, and returns the function from a trial to the held actions' guesses."""

        def features(states: Floats) -> Tall:
            """States as numbers and one-hot labels."""

            def read(rows: slice) -> Floats:
                """The features of a block of states."""
                return as_numbers(self._variables, states[rows], _MOST_OVERLAP_LABELS)

            return Tall(len(states), read(slice(0, 0)).shape[1], read)

        held, pool = map(features, self._states)
        if not pool.width:
            return lambda _: self._known.mean(axis=0, keepdims=True)
        return predictions(pool, self._known, held, _PENALTY)

    def distances(self) -> tuple[Columns, Columns]:
        """Each held action's squared distance from the three guesses, and how far rounding could move it."""
        ridge = self._from_state()
        guesses = {"mean": self._own.mean(axis=0), "ridge": ridge(0), "neighbours": self._near}
        found = {name: squares(self._own - guess) for name, guess in guesses.items()}
        slack, doubt = 1e-11 * (1 + squares(self._own)), norms(leeway(ridge))
        return found, dict.fromkeys(found, slack) | {"ridge": slack + doubt * (2 * np.sqrt(found["ridge"]) + doubt)}


def surprises(points: tuple[Tall, Tall], actions: tuple[Floats, Floats], claimed: Array | None) -> tuple[Floats, float]:
    """What a ridge regression on the representation does not predict of the held actions, with its slack.

    `points` and `actions` are each of the held starts, and of the training pool.
    """
    (held, pool), (own, known) = points, actions
    guess = predictions(pool, known, held, _PENALTY)
    found = own - guess(0)
    slack = 1e-10 * (1 + np.abs(guess(0)).max())
    # Further trials are dear on a wide site, so they are made only if the claim needs them.
    return found, slack if claimed is None or close(claimed, found, slack) else slack + leeway(guess).max()


def overlap_figures(distances: pl.DataFrame, surprises: Floats) -> dict[str, float]:
    """The shares of the actions' variance that the state and the representation leave open, by metric name."""
    mean, ridge, neighbours = (distances[name].to_numpy() for name in ("mean", "ridge", "neighbours"))
    if not mean.any():
        return {"overlap": 0.0, "overlap.low": 0.0, "unforetold": 0.0}
    guess = min(ridge, neighbours, key=np.sum)
    share, interval = guess.sum() / mean.sum(), ratio(guess, mean, distances["unit"].to_numpy()).interval()
    low = interval[0].through(lambda end: min(share, end)) if interval else share
    return {"overlap": share, "overlap.low": low, "unforetold": surprises.var(axis=0).sum() / mean.mean()}


def actions_are_free(figures: dict[str, float], cell: Cell) -> bool:
    """Whether neither the state nor the representation decides the actions, so that their effect can be told."""
    gate = cell.gates["overlap"]
    return accepted(figures["overlap.low"], None) >= gate and figures["unforetold"] >= gate / 10


@dataclass(frozen=True)
class Surprised:
    """Held starts at one step: the judged columns of their actions' surprises, and the reader's readings."""

    surprises: Floats
    true: tuple[Floats, Floats]
    """The true frames' readings, before the action and at the step."""
    predicted: tuple[Floats, Floats]
    units: Array


def taken_widely(actions: Array, units: Array, count: int, cell: Cell) -> Array:
    """Whether enough units take each of `count` discrete actions for it to be judged."""
    taken = np.unique(np.column_stack([actions, units])[actions >= 0], axis=0)[:, 0]
    return np.bincount(taken, minlength=count) >= cell.gates["min_units"]


def missed_effect(variables: list[Variable], steps: list[Surprised], cell: Cell) -> float | None:
    """The largest share of an action's effect that predictions surely miss; None if no action can be judged."""
    steps = [step for step in steps if len(np.unique(step.units)) >= cell.gates["min_units"]]
    count = sum(step.surprises.shape[1] for step in steps)
    if not count:
        return None
    level = cell.gates["alpha"] / (2 * count)
    miss, size, doubt = np.hstack([_misses(variables, step, level) for step in steps])
    divisor = np.maximum(size, max(size.max() / 4, 1e-6))
    return Near(np.max(miss / divisor), np.max(doubt * (1 + miss / divisor) / divisor))


def _misses(variables: list[Variable], step: Surprised, level: float) -> Floats:
    """For each column of surprises: the effect that is surely missed, its size, and the rounding in either."""
    start, true, origin, predicted = (
        as_numbers(variables, each, MOST_MISSED_LABELS) for each in (*step.true, *step.predicted)
    )
    columns = step.surprises
    found, (rows, width) = np.zeros((3, columns.shape[1])), start.shape
    if not width:
        return found
    index = np.unique(step.units, return_inverse=True)[1]
    units, reach = index.max() + 1, sum(map(norms, (start, true, origin, predicted)))
    t = stats.t.isf(level / width, units - 1)
    real, foreseen, mistakes = true - start, predicted - origin, (true - predicted) - (start - origin)
    for number, z in enumerate((columns - columns.mean(axis=0)).T):
        if (total := z @ z) <= 1e-12 * rows:
            continue
        weighed = sparse.csc_array((z, (index, np.arange(rows))))
        gap = z @ mistakes / total
        sums = weighed @ mistakes - np.outer(weighed @ z, gap)
        error = np.sqrt(units / (units - 1) * np.sum(sums**2, axis=0)) / total
        found[:, number] = (
            np.linalg.norm(np.maximum(np.abs(gap) - t * error, 0)),
            max(np.linalg.norm(z @ real), np.linalg.norm(z @ foreseen)) / total,
            ROUNDING * (1 + t) * (np.abs(z) @ reach) / total,
        )
    return found
