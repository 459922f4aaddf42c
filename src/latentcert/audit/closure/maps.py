"""Affine maps: applying them, and fitting one with its selection on dev."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from latentcert.audit.closure.forest import Forest, Walks, take
from latentcert.audit.closure.scales import Scales, displacements, reach
from latentcert.audit.inference import stream
from latentcert.audit.ridge import Ridge, Source, Span, rows_of, spans, squares
from latentcert.schema.base import Array, Floats, Json


@dataclass(frozen=True)
class Design:
    """The features of a continuous action's map."""

    state_mean: Floats
    state_scale: Floats
    input_mean: Floats
    input_scale: Floats

    def features(self, states: Floats, inputs: Floats) -> Floats:
        v = (inputs - self.input_mean) / self.input_scale
        if not self.state_scale.any():
            return v
        z = (states - self.state_mean) / self.state_scale
        return np.hstack([z, v, *(column[:, None] * z for column in v.T)])


@dataclass(frozen=True)
class Map:
    centre: Floats
    left: Floats
    right: Floats
    bias: Floats
    design: Design | None = None

    def displacement(self, features: Floats) -> Floats:
        return (features - self.centre) @ self.left @ self.right + self.bias

    def __call__(self, states: Floats, inputs: Floats | None = None) -> Floats:
        if self.design is None or inputs is None:
            return states + self.displacement(states)
        return states + self.displacement(self.design.features(states, inputs))


def stored_map(entry: Json, arrays: dict[str, Array]) -> Map:
    design = entry["design"] and Design(**{key: arrays[name] for key, name in entry["design"].items()})
    return Map(**{key: arrays[name] for key, name in entry["displacement"].items()}, design=design)


def design_for(part: Forest, site: Array, walks: Walks, with_state: bool) -> Design | None:
    inputs = part.inputs_of(walks)
    if inputs is None:
        return None
    sources = rows_of(site, walks.source)
    mean = sources.mean()
    scale = (np.sqrt(sources.mean_square(mean) / sources.width) or 1.0) if with_state else 0.0
    deviation = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1.0)
    return Design(mean, np.array([scale]), inputs.mean(axis=0), deviation)


def features(part: Forest, site: Array, walks: Walks, design: Design | None) -> Source:
    inputs = part.inputs_of(walks)
    if design is None or inputs is None:
        return rows_of(site, walks.source)

    def read(rows: slice) -> Floats:
        return design.features(take(site, walks.source[rows]), inputs[rows])

    return Source(len(walks), read(slice(0, 0)).shape[1], read)


def with_noise(targets: Source, span: Span, ratio: float, seed: int, name: str) -> Source:
    random, size = stream(seed, "target-noise", name), ratio * np.sqrt(span.unit / targets.rows)

    def read(rows: slice) -> Floats:
        clean = targets.read(rows)
        return clean + size * random.standard_normal(clean.shape) @ span.axes @ span.axes.T

    return Source(targets.rows, targets.width, read)


class Refit:
    """One regression, in each trial of `ridge.CUT_FACTORS`."""

    def __init__(self, span: Callable[[int], Span], targets: Callable[[Span], Source], design: Design | None) -> None:
        self.span, self.design = span, design
        self.ridge = cache(lambda trial: Ridge(span(trial), targets(span(trial))))

    @classmethod
    def of(cls, part: Forest, site: Array, walks: Walks, design: Design | None) -> "Refit":
        return cls(spans(features(part, site, walks, design)), lambda _: displacements(site, walks), design)

    def map(self, trial: int, penalty: float, rank: int | None) -> Map:
        ridge = self.ridge(trial)
        weights = ridge.weights(penalty)
        (outputs,) = ridge.outputs(weights, [rank])
        if outputs is None:
            return Map(ridge.span.mean, ridge.span.axes, weights, ridge.intercept, self.design)
        return Map(ridge.span.mean, ridge.span.axes @ (weights @ outputs.T), outputs, ridge.intercept, self.design)


@dataclass(frozen=True)
class Grid:
    """The choices of penalty and rank, and the protocol's error on dev by which one is chosen."""

    penalties: list[float]
    ranks: list[int | None]
    relative: bool
    scales: Scales
    dev: Forest
    site: Array

    def errors(self, refit: Refit, trial: int, walks: Walks) -> Floats:
        """Two tables by penalty and rank, empty where no row can be scored: the errors, and the most that they
        could be if each squared distance came from inner products, and so were good only to rounding.
        """
        divisors = reach(self.site, walks)
        if self.relative:
            moves = self.scales.moves(divisors)
            walks, divisors = walks[moves], divisors[moves]
        if not len(walks) or not (self.relative or self.scales.variance > 0):
            return np.empty((2, 0, 0))
        ridge, wanted = refit.ridge(trial), displacements(self.site, walks)
        totals = np.zeros((2, len(self.penalties), len(self.ranks)))
        outputs = [ridge.outputs(ridge.weights(penalty), self.ranks) for penalty in self.penalties]
        for rows, block in features(self.dev, self.site, walks, refit.design).blocks(wanted.width):
            coordinates, target = ridge.span.coordinates(block), wanted.read(rows) - ridge.intercept
            for p, penalty in enumerate(self.penalties):
                full = coordinates @ ridge.weights(penalty)
                blur = np.outer([0, 1e-14], squares(full) + squares(target))
                at_full_rank = squares(full - target)
                for r, axes in enumerate(outputs[p]):
                    missed = blur + (at_full_rank if axes is None else squares(full @ axes.T @ axes - target))
                    totals[:, p, r] += np.sum(np.sqrt(missed) / divisors[rows] if self.relative else missed, axis=1)
        return totals / len(walks) if self.relative else np.sqrt(totals / len(walks) / self.scales.variance)

    def choices(self, errors: Floats, slack: Floats | float) -> list[tuple[float, int | None]]:
        """Every choice that the rule could make if each error were off by its slack."""
        if not errors.size:
            return [(min(self.penalties, key=lambda penalty: abs(np.log(penalty) - np.log(1e-3))), self.ranks[-1])]
        low, high = (errors - slack).ravel(), (errors + slack).ravel()
        certain = np.flatnonzero(high <= low.min() + 1e-6)
        possible = np.flatnonzero(low <= high.min() + 1e-6)
        places = possible[possible <= certain.min(initial=len(low))]
        return [(self.penalties[place // len(self.ranks)], self.ranks[place % len(self.ranks)]) for place in places]
