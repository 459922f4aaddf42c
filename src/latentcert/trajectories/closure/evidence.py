"""Per-row evidence: how far each prediction and each control lands from the natural endpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Protocol, TypedDict, runtime_checkable

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, norms
from latentcert.checks.check import Interval
from latentcert.checks.neighbours import has_neighbour
from latentcert.checks.resampling import figure_interval, widened
from latentcert.checks.ridge import probe_score
from latentcert.checks.spectrum import Matrix, cache_blocks
from latentcert.inputs.forest import CONTINUOUS, Forest, Moves, Word, lengths, take
from latentcert.trajectories.closure.algebra import Algebra
from latentcert.trajectories.closure.maps import ErrorMetric
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sites import SiteFit

ROUND_TRIP = "round_trip"
STORED = {1: "predicted/one_step", 2: "predicted/two_step"}
"""The names of a part's arrays of stored predictions, by their number of steps."""
_READ_BY = {"true": "read", "permuted": "permuted_read"}
_EMPTY = {"key": pl.String, "row": pl.Int64, "unit": pl.Int64, "moved": pl.Float64, "repeat": pl.Boolean}

Columns = dict[str, Array]


class Spread(TypedDict, total=False):
    """The arguments of `check` that say how uncertain a figure is."""

    interval: Interval
    units: int


@runtime_checkable
class Dynamics(Protocol):
    """A user's own predictor, which stands in for the fitted maps."""

    def step(self, h: Array, action: str | Array) -> Array:
        """Predict the next representations of h (n, width). `action` is one name, or (n, components) numbers."""


@dataclass(frozen=True)
class Endpoints:
    """Predicts where actions lead: by a user's live predictor, their stored predictions, or else the fitted maps."""

    fit: SiteFit
    dynamics: Dynamics | None = None
    stored: Forest | None = None
    """A part that holds the user's predictions of each row from its parent and grandparent."""
    recorded: dict[str, list[Floats]] = field(default_factory=dict)
    """What a live predictor returned, by use and in order, for the audit."""

    @property
    def from_user(self) -> bool:
        """Whether the predictions are the user's, live or stored, and not the fitted maps'."""
        return self.dynamics is not None or self.stored is not None

    def knows(self, action: str, kinds: tuple[str, ...] = ("action",)) -> bool:
        """Whether this action can be applied: by a live predictor, or else by a fitted map of one of these kinds."""
        return self.dynamics is not None or any((action,) in self.fit.maps[kind] for kind in kinds)

    def after(self, h: Floats, word: Word, inputs: Floats | None = None, use: str | None = None) -> Floats | None:
        """Predict where starts h end after a word's actions in turn. None if predictions are only stored.

        A live predictor's answer is recorded under `use`, if that is given.
        """
        if self.stored is not None:
            return None
        for step, action in enumerate(word):
            u = None if inputs is None else inputs[:, step]
            if self.dynamics is not None:
                h = self.dynamics.step(h, action if u is None else u)
            else:
                undo = self.fit.maps["undo"].get((action,)) if use == ROUND_TRIP and step else None
                h = (undo or self.fit.map(action))(h, u)
        if self.dynamics is not None and use:
            self.recorded.setdefault(use, []).append(h)
        return h

    def step_each(self, h: Floats, actions: Array) -> Floats:
        """Predict one step from each of h under its own action: labels (n,), or components (n, components).

        Stored predictions cannot be made again, so the fitted maps stand in for them.
        """
        ends, runnable = np.empty_like(h), replace(self, stored=None)
        if actions.ndim > 1:
            ends[:] = runnable.after(h, (CONTINUOUS,), actions[:, None])
            return ends
        for action in sorted(set(actions)):
            rows = actions == action
            ends[rows] = runnable.after(h[rows], (action,))
        return ends

    def observed(self, h: Floats, word: Word, moves: Moves, use: str | None = None) -> Floats | None:
        """The predicted ends of walks that are in the data. None if stored predictions do not cover their length."""
        if self.stored is None:
            return self.after(h, word, moves.inputs, use)
        predictions = self.stored.bundle.arrays.get(STORED.get(len(word), ""))
        return None if predictions is None else take(predictions, moves.target)

    def recordings(self) -> dict[str, Floats]:
        """All that the live predictor has returned, as one array for each use."""
        return {use: np.concatenate(blocks) for use, blocks in self.recorded.items()}


def endpoints_for(fit: SiteFit, forest: Forest, live_model: object) -> Endpoints:
    """What is judged at the primary site: the live predictor, else stored predictions, else the fitted maps."""
    if isinstance(live_model, Dynamics):
        return Endpoints(fit, dynamics=live_model)
    return Endpoints(fit, stored=forest if STORED[1] in forest.bundle.arrays else None)


@dataclass(frozen=True)
class SiteEvaluation:
    """Makes one site's tables of evidence, by comparing its predictions with the rows of a held-out part."""

    site: str
    fit: SiteFit
    endpoints: Endpoints
    algebra: Algebra
    labels: list[str]
    known: tuple[Forest, ...]
    """The parts whose starts a held start must not repeat. The first is `train`."""
    held: Forest
    """The part that is judged: `test`, or `dev` in a rehearsal."""

    @property
    def array(self) -> Array:
        """The held rows' representations at the site, as (rows, width)."""
        return self.held.at(self.site)

    @cached_property
    def states(self) -> Array | None:
        """Each held row's state as an index into `labels`, or as (rows, k) numbers. None if it is neither."""
        return self.held.states(self.labels)

    @cached_property
    def truth(self) -> Array | None:
        """Each held row's true state (rows, variables), encoded as the probes give it. None without a state."""
        return self.fit.state.encode(self.held.table) if self.fit.state else None

    @cached_property
    def repeats(self) -> Array:
        """A mask of the held rows whose step begins at a start that `train` or `dev` has for the same action."""
        repeats = np.zeros(len(self.held), bool)
        searched: dict[bytes, Array] = {}
        for forest in self.known:
            for action, moves in self.held.steps().items():
                if action in self.fit.scored and (known := forest.steps().get(action)):
                    key = moves.start.tobytes() + b"|" + known.start.tobytes()
                    if key not in searched:
                        starts = Matrix.of(self.array, moves.start)
                        searched[key] = has_neighbour(
                            starts, forest.at(self.site), known.start, self.fit.scales.repeat_radius
                        )
                    repeats[moves.target] |= searched[key]
            searched.clear()
        return repeats

    def probe_rows(self) -> pl.DataFrame | None:
        """The table of each held row's true state, and what each probe reads there. None without a state."""
        if (probes := self.fit.probes) is None or self.truth is None:
            return None
        state, rows = probes.space.state, np.flatnonzero(self.held.ordinary)
        natural, columns = Matrix.of(self.array, rows), state.as_columns("state", self.truth[rows])
        for probe, name in _READ_BY.items():
            blocks = [probes.read(natural.read(block), probe) for block in natural.slices()]
            columns |= state.as_columns(name, np.concatenate([self.truth[:0], *blocks]))
        return pl.DataFrame({"row": rows, "unit": self.held.units[rows]} | columns)

    def step_rows(self) -> pl.DataFrame:
        """The table of held steps, with the distance of each prediction and control from the natural endpoint."""
        return self.rows(self.held.walks(1), self._step_columns)

    def path_rows(self) -> pl.DataFrame:
        """The table of held two-step paths, with the distance of each prediction and control from the natural end."""
        return self.rows(self.held.paths(), self._path_columns)

    def rows(
        self, walks: Mapping[Word, Moves], columns: Callable[[Word, Moves, Floats, Floats], Columns]
    ) -> pl.DataFrame:
        """A table with a row for each walk of scored actions.

        `columns` makes the further columns from a word, a block of its walks, their starts and their natural ends.
        """
        blocks: list[Columns] = []
        keys, relative = [], self.fit.scales.metric("relative")
        for word, every in walks.items():
            if not all(action in self.fit.target_means for action in word):
                continue
            width = self.array.shape[1] * (1 if every.inputs is None else 1 + every.inputs[0].size)
            for block in cache_blocks(len(every), width):
                moves = every[block]
                shared = {
                    "row": moves.target.astype(np.int64),
                    "unit": self.held.units[moves.start],
                    "moved": relative.divisors(lengths(self.array, moves), word),
                    "repeat": self.repeats[moves.rows[:, 1]],
                }
                if self.fit.state and self.truth is not None:
                    shared |= self.fit.state.as_columns("state", self.truth[moves.target])
                made = columns(word, moves, take(self.array, moves.start), take(self.array, moves.target))
                blocks.append(shared | made)
                keys.append(pair_name(word))
        if not blocks:
            return pl.DataFrame(schema=_EMPTY)
        # With many actions a word has a walk or two, so a frame for each would cost more than its arithmetic.
        sizes = [len(block["row"]) for block in blocks]
        table = {"key": pl.Series(keys).gather(np.repeat(np.arange(len(keys)), sizes))}
        # A column that only some blocks have, such as the direct map's, is null in the others.
        for name in dict.fromkeys(name for block in blocks for name in block):
            has = np.repeat([name in block for block in blocks], sizes)
            values = pl.Series(np.concatenate([block[name] for block in blocks if name in block]))
            table[name] = values if has.all() else values.gather(pl.Series(has.cumsum() - 1).set(pl.Series(~has), None))
        return pl.DataFrame(table)

    def _read(self, name: str, ends: Floats | None) -> Columns:
        """The state read from predicted endpoints, as columns. Empty without predictions or probes."""
        probes = self.fit.probes
        return {} if ends is None or probes is None else probes.space.state.as_columns(name, probes.read(ends))

    def _step_columns(self, word: Word, moves: Moves, h: Floats, natural: Floats) -> Columns:
        """For some steps of one action: each predictor's distance from the natural end, and the state that is read."""
        (action,), fit, u = word, self.fit, moves.input(0)
        ends = {
            "map": self.endpoints.observed(h, word, moves, "one_step"),
            "identity": h,
            "random": fit.map(action, "random")(h, u),
            "translation": fit.map(action, "translation")(h, u),
            "target_mean": fit.target_means[action],
        }
        if shared := fit.maps["shared"].get(()):
            other = fit.scored[(fit.scored.index(action) + 1) % len(fit.scored)]
            # A continuous action's wrong twin is its reflection in the mean action.
            design = fit.map(action).design
            mirrored = None if u is None or design is None else 2 * design.input_mean - u
            ends |= {"shared": shared(h), "wrong_action": fit.map(other)(h, mirrored)}
            if self.endpoints.dynamics is not None:
                inputs = None if mirrored is None else mirrored[:, None]
                ends["wrong_action"] = self.endpoints.after(h, (other,), inputs, "wrong_action")
        if self.endpoints.from_user:
            ends["fitted"] = fit.map(action)(h, u)
        columns = _distances(ends, natural) | self._read("read", ends["map"])
        if self.states is not None and self.states.ndim == 1 and u is None:
            columns["seen"] = np.isin(self.states[moves.start], self._trained_states[action])
        return columns

    @cached_property
    def _trained_states(self) -> dict[str, Array]:
        """For each action, the states from which `train` takes it."""
        states = self.known[0].states(self.labels)
        return {} if states is None else {a: np.unique(states[m.start]) for a, m in self.known[0].steps().items()}

    def _path_columns(self, word: Word, moves: Moves, h: Floats, natural: Floats) -> Columns:
        """For some paths of one pair: each predictor's distance, the states read, and what is known of the order."""
        (a, b), fit, inputs = word, self.fit, moves.inputs
        composed = self.endpoints.observed(h, word, moves, "two_step")
        first, second = (None, None) if inputs is None else (inputs[:, :1], inputs[:, 1:])
        last = self.endpoints.after(h, (b,), second, "last")
        turned = None if last is None else self.endpoints.after(last, (a,), first, "reversed")
        ends = {"map": composed, "reversed": turned, "last": last}
        if shared := fit.maps["shared"].get(()):
            ends["shared"] = shared(shared(h))
        if self.endpoints.from_user:
            ends["fitted"] = Endpoints(fit).after(h, word, inputs)
        columns: Columns = {}
        if direct := fit.maps["direct"].get(word):
            ends["direct"] = direct(h, moves.all_inputs)
            columns |= _distances({"direct_gap": composed}, ends["direct"])
        labelled = None if self.states is None or self.states.ndim > 1 else self.states
        starts, stops = (None, None) if labelled is None else (labelled[moves.start], labelled[moves.target])
        matters = self.algebra.order_matters(a, b, starts, stops, len(moves))
        low, high = sorted(fit.scored.index(action) for action in word)
        return {
            **_distances(ends, natural),
            **columns,
            **self._read("read", composed),
            **self._read("reversed_read", ends["reversed"]),
            "order_matters": matters & (inputs is None),
            "overwrites": np.full(len(moves), self.algebra.overwrites(a, b)),
            "unordered": np.full(len(moves), low * len(fit.scored) + high),
        }


@dataclass(frozen=True)
class SiteEvidence:
    """One site's tables of evidence, from which its claims are checked."""

    cell: ClosureCell
    evaluation: SiteEvaluation
    tables: Mapping[str, pl.DataFrame]
    """The tables by name, such as `probe`, `steps` and `paths`."""
    cache: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The tables without their repeats, once they have been asked for."""

    @property
    def fit(self) -> SiteFit:
        """The site's scales, maps and probes."""
        return self.evaluation.fit

    @cached_property
    def metric(self) -> ErrorMetric:
        """The error that the protocol gates, on the site's scales."""
        return self.fit.scales.metric(self.cell.protocol.error)

    def without_repeats(self, table: str) -> pl.DataFrame:
        """The named table of evidence, without the rows whose start repeats a known one."""
        if table not in self.cache:
            self.cache[table] = without_repeats(self.tables[table])
        return self.cache[table]

    def interval(self, figure: Callable[..., Floats], terms: Sequence[Array], rows: pl.DataFrame) -> Spread:
        """The bootstrap interval, over the rows' units, of a figure computed from the sums of per-row terms."""
        interval = figure_interval(figure, terms, rows["unit"].to_numpy(), self.cell.seed)
        return {"interval": widened(interval, self.cell.gates.tail), "units": rows["unit"].n_unique()}

    def error_interval(self, rows: pl.DataFrame, column: str = "map", metric: ErrorMetric | None = None) -> Spread:
        """The bootstrap interval of one column's overall error, by default in the protocol's metric."""
        return self.interval(np.divide, (metric or self.metric).terms(rows, column), rows)


def pair_name(word: Word) -> str:
    """The `key` of a word of actions in tables of evidence, such as "a → b"."""
    return " → ".join(word)


def without_repeats(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows of evidence that claims are judged on: those whose start repeats no known one."""
    return rows.filter(~pl.col("repeat"))


def read_score(rows: pl.DataFrame, name: str) -> float | None:
    """The mean score over variables of the readings in the columns `name_0`, `name_1`, …. None without any."""
    read, truth = (rows.select(pl.col(rf"^{prefix}_\d+$")) for prefix in (name, "state"))
    if not read.width or not truth.width:
        return None
    if not any(kind.is_integer() for kind in truth.dtypes):
        return probe_score(read.to_numpy(), truth.to_numpy())
    scores = []
    for pair in zip(read, truth, strict=True):
        # Labels are scored as a vector, and numbers as a matrix.
        score = probe_score(*(c.to_numpy() if c.dtype.is_integer() else c.to_numpy()[:, None] for c in pair))
        if score is not None:
            scores.append(score)
    return fmean(scores) if scores else None


def _distances(ends: Mapping[str, Floats | None], natural: Floats | None) -> Columns:
    """For each named set of predicted endpoints that exists, every row's distance from `natural`."""
    return {
        name: norms(np.subtract(end, natural)) for name, end in ends.items() if end is not None and natural is not None
    }
