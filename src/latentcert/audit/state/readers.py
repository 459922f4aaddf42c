"""Refits the linear readers of a state's variables, each with its own penalty."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from latentcert.audit.blocks import Tall
from latentcert.audit.findings import Findings
from latentcert.audit.probes import PENALTIES, Probe, discriminant, hits
from latentcert.audit.ridge import Ridge, Span, behaves_alike, leeway
from latentcert.audit.state.variables import Variable
from latentcert.checks.arrays import Array, Floats

_CAP = 4.0


@dataclass(frozen=True)
class Reader(Probe):
    """The variables' probes side by side. It reads one column for each."""

    variables: list[Variable]

    @cached_property
    def columns(self) -> list[slice]:
        """Of the scores, by variable."""
        ends = np.cumsum([0, *(each.width for each in self.variables)])
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def parts(self) -> list[Probe]:
        labels = [np.arange(len(each.labels)) if each.labels else None for each in self.variables]
        return [
            Probe(self.centre, self.weights[:, own], self.bias[own], each)
            for own, each in zip(self.columns, labels, strict=True)
        ]

    def decode(self, scores: Floats, points: Floats, claimed: Array | None) -> Array:
        return np.column_stack(
            [
                part.decode(scores[:, own], points, None if claimed is None else claimed[:, place])
                for place, (part, own) in enumerate(zip(self.parts, self.columns, strict=True))
            ]
        ).astype(np.float64)


class Refit:
    """Readers of these states of the training rows, in each trial of `ridge.CUT_FACTORS`."""

    def __init__(self, variables: list[Variable], span: Callable[[int], Span], states: Floats) -> None:
        self.variables, self.span = variables, span
        self.numbers = [place for place, each in enumerate(variables) if each.labels is None]
        targets = Tall(len(states), len(self.numbers), lambda rows: states[rows][:, self.numbers])
        self._ridge = cache(lambda trial: Ridge(span(trial), targets))
        self._discriminant = cache(lambda trial, place: discriminant(span(trial), states[:, place]))
        self._unshrunk = False

    def unshrunk(self) -> "Refit":
        """With each number's weights stretched to undo, over the training rows, what its penalty shrank."""
        other = copy(self)
        other._unshrunk = True
        return other

    def _of_numbers(self, trial: int, penalties: Floats) -> Probe:
        ridge, weights = self._ridge(trial), np.empty((len(self.span(trial).values), len(penalties)))
        for penalty in set(penalties):
            found = ridge.weights(penalty) * (ridge.slopes(penalty) if self._unshrunk else 1.0)
            weights[:, penalties == penalty] = found[:, penalties == penalty]
        return Probe(ridge.span.mean, ridge.span.axes @ weights, ridge.intercept, None)

    def reader(self, trial: int, penalties: list[float]) -> Reader:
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
        """The least and the most that rounding could make the mean loss, by penalty and variable."""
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
        """With the penalties that this sample chooses."""
        allowed = _choices(*self._losses(points, states, 0)) if points.rows else [[1e-3]] * len(self.variables)
        return self.reader(0, [choices[-1] for choices in allowed])

    def _penalties(self, stored: list[float], points: Tall, states: Floats, here: Findings) -> list[float]:
        """The stored ones where the rule could have chosen them."""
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
        """The stored reader if it agrees with a refit whose penalties are chosen on that sample, or else the refit."""
        chosen, span = self._penalties(penalties, points, states, here), self.span(0)
        mine = cache(lambda trial: self.reader(trial, chosen))
        reach = np.sqrt(span.values.sum() / span.data.rows) or 1.0

        def alike(places: list[int], size: float) -> bool:
            """A label's scores may be of any size, so each label is compared apart."""
            own = np.concatenate([np.arange(len(stored.bias))[stored.columns[place]] for place in places])

            def scores(reader: Reader) -> Callable[[Floats], Floats]:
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
    """For each variable, every penalty that the rule could choose if each loss lay anywhere between its bounds."""
    certain = high <= (1 + 1e-6) * low.min(axis=0) + 1e-12
    possible = low <= (1 + 1e-6) * high.min(axis=0) + 1e-12
    return [
        [PENALTIES[place] for place in np.flatnonzero(may) if not must[place + 1 :].any()]
        for must, may in zip(certain.T, possible.T, strict=True)
    ]
