"""The regression behind a map: its features, its targets and its solution."""

from collections.abc import Callable
from functools import cache

import numpy as np

from latentcert.audit.blocks import Tall, rows_of, take
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.inference import stream
from latentcert.audit.informative import displacements
from latentcert.audit.maps import Design, Map
from latentcert.audit.ridge import Pooled, Ridge, Span, spans
from latentcert.checks.arrays import Array, Floats


def design_for(part: Forest, site: Array, walks: Walks, with_state: bool) -> Design | None:
    inputs = part.inputs_of(walks)
    return None if inputs is None else design_of(rows_of(site, walks.source), inputs, with_state)


def design_of(sources: Tall, inputs: Floats, with_state: bool) -> Design:
    mean = sources.mean()
    scale = np.sqrt(sources.mean_square(mean) / sources.width) if with_state else 0.0
    deviation = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1.0)
    return Design(mean, np.array([scale]), inputs.mean(axis=0), deviation)


def features(part: Forest, site: Array, walks: Walks, design: Design | None) -> Tall:
    inputs = part.inputs_of(walks)
    if design is None or inputs is None:
        return rows_of(site, walks.source)

    def read(rows: slice) -> Floats:
        return design.features(take(site, walks.source[rows]), inputs[rows])

    return Tall(len(walks), read(slice(0, 0)).shape[1], read)


def with_noise(targets: Tall, span: Span, ratio: float, seed: int, name: str) -> Tall:
    random, size = stream(seed, "target-noise", name), ratio * np.sqrt(span.unit / targets.rows)

    def read(rows: slice) -> Floats:
        clean = targets.read(rows)
        return clean + size * random.standard_normal(clean.shape) @ span.axes @ span.axes.T

    return Tall(targets.rows, targets.width, read)


class Regression:
    """One regression, in each trial of `ridge.CUT_FACTORS`."""

    def __init__(
        self,
        span: Callable[[int], Span],
        targets: Callable[[Span], Tall],
        design: Design | None,
        known: tuple[Floats, Floats] | None = None,
    ) -> None:
        """`known` sums serve the first trial alone."""
        self.span, self.design = span, design
        self.ridge = cache(lambda trial: Ridge(span(trial), targets(span(trial)), None if trial else known))

    @classmethod
    def of(cls, part: Forest, site: Array, walks: Walks, design: Design | None) -> "Regression":
        return cls(spans(features(part, site, walks, design)), lambda _: displacements(site, walks), design)

    @classmethod
    def pooled(cls, site: Array, walks: Walks, parts: Pooled) -> "Regression | None":
        """On the starts of the walks that `parts` has summed. None where that would lose digits."""
        if not parts.usable:
            return None
        span, known = parts.sums(rows_of(site, walks.source))
        return cls(span, lambda _: displacements(site, walks), None, known) if span(0).clear else None

    def map(self, trial: int, penalty: float, rank: int | None) -> Map:
        ridge = self.ridge(trial)
        span, weights = ridge.span, ridge.weights(penalty)
        outputs, (kept,) = ridge.outputs(penalty, [rank])
        if kept is None:
            return Map(span.mean, span.axes, weights, ridge.intercept, self.design)
        return Map(span.mean, span.axes @ (weights @ outputs), outputs.T, ridge.intercept, self.design)
