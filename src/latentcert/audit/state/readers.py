"""The linear probes and reader of the state's variables, refitted from train."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.findings import Bounded, Findings
from latentcert.audit.forest import Forest
from latentcert.audit.inference import stream
from latentcert.audit.probes import PENALTIES, Probe, discriminant, hits
from latentcert.audit.ridge import Ridge, Span, Tall, behaves_alike, leeway, spans
from latentcert.audit.state.variables import Space, Variable, check_variables, state_matrix
from latentcert.checks.arrays import Array, Floats, Json

_CAP = 4.0
_ROUND = ("angle", "quaternion", "half_angle")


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
                part.decode(
                    scores[:, own], points, None if claimed is None or part.labels is None else claimed[:, place]
                )
                for place, (part, own) in enumerate(zip(self.parts, self.columns, strict=True))
            ]
        ).astype(np.float64)

    def bounded(self, points: Floats, drift: Floats | float, claimed: Array | None) -> Bounded:
        """Reads points that may each be off by `drift`. A `claimed` label stands where it ties with the best."""
        found = Bounded.within(self.read(points, claimed))
        for place, part in enumerate(self.parts):
            if part.labels is None:
                found.slack[:, place] = part.blur(points) + drift * np.linalg.norm(part.weights)
        return found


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

    def _penalties(self, stored: list[float], sample: tuple[Tall, Floats] | None, here: Findings) -> list[float]:
        """Checks the stored penalties. Returns each that the sample could have chosen, and else its own choice."""
        allowed = [[1e-3] if sample else list(PENALTIES)] * len(self.variables)
        if sample and sample[0].rows:
            losses = cache(partial(self._losses, *sample))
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

    def settle(
        self, stored: Reader, penalties: list[float], sample: tuple[Tall, Floats] | None, here: Findings
    ) -> Reader:
        """Compares a stored reader with its refit, and returns the one to go on from.

        The penalties must be those that a `sample` of points and their states chooses, where there is one.
        """
        chosen, span = self._penalties(penalties, sample, here), self.span(0)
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
            here.verified("Linear probes refitted from train: {}.")
            return stored
        return mine(0)


@dataclass(frozen=True)
class Sample:
    """Points to be read, each with the row of its part whose state it should be read as."""

    part: Forest
    points: Tall
    rows: Array


class Probes:
    """A site's checked variables, with their probe, its shuffled control and the linear reader."""

    def __init__(
        self,
        cell: Cell,
        facts: Json,
        train: Sample,
        dev: Sample,
        unshrunk: bool,
        here: Findings,
        projected: Tall | None = None,
    ) -> None:
        """Refits all three on `train`. The reader's weights may be `unshrunk`; `dev` chooses the others' penalties.

        `facts` has the stored `state`, `probes` and `probe_penalties`, and for closure its `quantities`.
        Any `projected` points take the place of the training points, for the reader alone.
        """
        self.variables = check_variables(train.part, train.rows, facts["state"], here)
        described = facts.get("quantities") or [
            {"name": each.name, "kind": "label" if each.labels else "number", "period": 0.0, "scale": 1.0}
            for each in self.variables
        ]
        self.space = Space(described, self.variables, here)
        # The columns of each angle and quaternion are fitted as further numbers, after the logged variables.
        self._round = self.space.by_column(np.array([each.kind in _ROUND for each in self.space.judged]))
        self._turned = [
            bool(entry.get("turned"))
            for entry, each in zip(described, self.space.judged, strict=True)
            for _ in each.logged
        ]
        scored = self.variables + [Variable(f"column {n}", None) for n in np.flatnonzero(self._round)]

        def targets(sample: Sample) -> Floats:
            """What the probes should read from each point of a sample."""
            states = self.states(sample.part)[sample.rows]
            return np.hstack([states, self.space.columns(states)[:, self._round]]) if self._round.any() else states

        span, states = spans(train.points), targets(train)
        order = stream(cell.seed, "permuted-labels").permutation(len(states))
        refit, sample = Refit(scored, span, states), (dev.points, targets(dev))
        reader = refit if projected is None else Refit(scored, spans(projected), states)
        self.readers: dict[str, Reader] = {}
        for kind, name, own, chosen_on in (
            ("true", "the true probe", refit, sample),
            ("permuted", "the permuted probe", Refit(scored, span, states[order]), sample),
            ("reader", "the reader", reader.unshrunk() if unshrunk else reader, None),
        ):
            arrays, entry = cell.bundle("fitted").arrays, facts["probes"][kind]
            stored = Reader(arrays[entry["centre"]], arrays[entry["weights"]], arrays[entry["bias"]], None, scored)
            self.readers[kind] = own.settle(stored, facts["probe_penalties"][kind], chosen_on, here.about(name))
        here.on_trust("The linear reader's penalties, and which variables are read as angles or quaternions.")

    def states(self, part: Forest) -> Floats:
        """Each row's state as the evidence gives it: standardised numbers, and the places of labels."""
        return state_matrix(self.variables, part)

    def read(self, kind: str, points: Tall, drift: float, claimed: Array | None) -> Bounded:
        """The readings of points by the probe of that kind. A `claimed` label stands where it ties with the best."""
        reader, count = self.readers[kind], len(self.variables)
        found = Bounded.within(np.zeros((points.rows, count)))
        for rows, block in points.blocks(len(reader.bias)):
            stored = None if claimed is None else claimed[rows]
            read = reader.bounded(block, drift, stored)
            found[rows] = Bounded(read.values[:, :count], read.slack[:, :count])
            if any(self._turned):
                columns = self.space.columns(found.values[rows])
                columns[:, self._round] = read.values[:, count:]
                found.values[rows, self._turned] = self.space.nearest(columns, stored)[:, self._turned]
        return found


def _choices(low: Floats, high: Floats) -> list[list[float]]:
    """Every penalty that could be chosen for each variable, if each loss lay anywhere between its bounds."""
    certain = high <= (1 + 1e-6) * low.min(axis=0) + 1e-12
    possible = low <= (1 + 1e-6) * high.min(axis=0) + 1e-12
    return [
        [PENALTIES[place] for place in np.flatnonzero(may) if not must[place + 1 :].any()]
        for must, may in zip(certain.T, possible.T, strict=True)
    ]
