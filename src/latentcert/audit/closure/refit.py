"""Refits every map of a site, with its selection on dev, and compares each with the stored one by what it does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.closure.arguments import held_out, values_of
from latentcert.audit.closure.scales import Scales, dev_sample, direct_pairs
from latentcert.audit.findings import Findings, brief, close
from latentcert.audit.forest import Forest, Walks, Word, displacements, joined
from latentcert.audit.inference import stream
from latentcert.audit.ridge import (
    Design,
    Map,
    Pooled,
    Ridge,
    Span,
    Tall,
    behaves_alike,
    first_lowest,
    leeway,
    norms,
    rows_of,
    spans,
    squares,
    stored_map,
    take,
)
from latentcert.checks.arrays import Array, Floats, Json

_CANCELLED = 1e-4
Choice = tuple[float, int | None]
"""A penalty and a rank."""
_MAPS = "Maps refitted from train, with their selection on dev: {}."
_PARTS = "The maps from shared parts, which are scored as stored, and that no held-out step went into a `held_out` map."


def design_for(part: Forest, site: Array, walks: Walks, with_state: bool) -> Design | None:
    """The features of the map of a continuous action on these walks; None for discrete actions."""
    inputs = part.inputs_of(walks)
    return None if inputs is None else design_of(rows_of(site, walks.source), inputs, with_state)


def design_of(sources: Tall, inputs: Floats, with_state: bool) -> Design:
    """The means and scales that standardise the starts and the action vectors of a continuous map."""
    mean = sources.mean()
    scale = np.sqrt(sources.mean_square(mean) / sources.width) if with_state else 0.0
    deviation = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1.0)
    return Design(mean, np.array([scale]), inputs.mean(axis=0), deviation)


def features(part: Forest, site: Array, walks: Walks, design: Design | None) -> Tall:
    """The inputs of a map's regression, one row for each walk."""
    inputs = part.inputs_of(walks)
    if design is None or inputs is None:
        return rows_of(site, walks.source)

    def read(rows: slice) -> Floats:
        """The features of a block of walks."""
        return design.features(take(site, walks.source[rows]), inputs[rows])

    return Tall(len(walks), read(slice(0, 0)).shape[1], read)


def with_noise(targets: Tall, span: Span, ratio: float, seed: int, name: str) -> Tall:
    """The targets of a regression, with the protocol's seeded noise added within the span of its inputs."""
    random, size = stream(seed, "target-noise", name), ratio * np.sqrt(span.unit / targets.rows)

    def read(rows: slice) -> Floats:
        """A block of noisy targets. Blocks must be read once, in order."""
        clean = targets.read(rows)
        return clean + size * random.standard_normal(clean.shape) @ span.axes @ span.axes.T

    return Tall(targets.rows, targets.width, read)


class Regression:
    """The ridge regression behind one map, in each of the trials that gauge its rounding."""

    def __init__(
        self,
        span: Callable[[int], Span],
        targets: Callable[[Span], Tall],
        design: Design | None,
        known: tuple[Floats, Floats] | None = None,
    ) -> None:
        """Sets up the regression. Its `known` sums, if any, serve the first trial alone."""
        self.span, self.design = span, design
        self.ridge = cache(lambda trial: Ridge(span(trial), targets(span(trial)), None if trial else known))

    @classmethod
    def of(cls, part: Forest, site: Array, walks: Walks, design: Design | None) -> "Regression":
        """The regression of these walks' displacements on their features."""
        return cls(spans(features(part, site, walks, design)), lambda _: displacements(site, walks), design)

    @classmethod
    def pooled(cls, site: Array, walks: Walks, parts: Pooled) -> "Regression | None":
        """The regression on all the walks that `parts` has summed; None where pooling would lose digits."""
        if not parts.usable:
            return None
        span, known = parts.sums(rows_of(site, walks.source))
        return cls(span, lambda _: displacements(site, walks), None, known) if span(0).clear else None

    def map(self, trial: int, penalty: float, rank: int | None) -> Map:
        """The fitted map at a penalty and a rank, in one trial."""
        ridge = self.ridge(trial)
        span, weights = ridge.span, ridge.weights(penalty)
        outputs, (kept,) = ridge.outputs(penalty, [rank])
        if kept is None:
            return Map(span.mean, span.axes, weights, ridge.intercept, self.design)
        return Map(span.mean, span.axes @ (weights @ outputs), outputs.T, ridge.intercept, self.design)


@dataclass(frozen=True)
class Grid:
    """The penalties and ranks that a map may have, and the error on dev by which one pair is chosen."""

    penalties: list[float]
    ranks: list[int | None]
    relative: bool
    scales: Scales
    dev: Forest
    site: Array

    def errors(self, regression: Regression, trial: int, walks: Walks, step_size: float = 0.0) -> Floats:
        """The dev errors by penalty and rank, and the most that rounding could make them; empty without rows."""
        divisors = self.scales.divisors(self.site, walks, step_size)
        if self.relative:
            moves = self.scales.moves(divisors)
            walks, divisors = walks[moves], divisors[moves]
        if not len(walks) or not (self.relative or self.scales.variance > 0):
            return np.empty((2, 0, 0))
        ridge, wanted = regression.ridge(trial), displacements(self.site, walks)
        totals = np.zeros((2, len(self.penalties), len(self.ranks)))
        outputs = [ridge.outputs(penalty, self.ranks) for penalty in self.penalties]
        for rows, block in features(self.dev, self.site, walks, regression.design).blocks(wanted.width):
            coordinates, target = ridge.span.coordinates(block), wanted.read(rows) - ridge.intercept
            size = squares(target)
            for p, penalty in enumerate(self.penalties):
                full = ridge.predict(coordinates, penalty)
                missed = _misses(full, target, *outputs[p])
                missed = np.array([missed, missed + 1e-14 * (squares(full) + size)])
                totals[:, p] += np.sum(np.sqrt(missed) / divisors[rows] if self.relative else missed, axis=2)
        return totals / len(walks) if self.relative else np.sqrt(totals / len(walks) / self.scales.variance)

    def error_of(self, stored: Map, walks: Walks, step_size: float) -> Floats:
        """The dev error of one map, as an array of one entry; empty without rows."""
        missed = norms(stored(take(self.site, walks.source)) - take(self.site, walks.end))
        if not self.relative:
            return np.sqrt([np.mean(missed**2) / self.scales.variance] if len(walks) and self.scales.variance else [])
        divisors = self.scales.divisors(self.site, walks, step_size)
        moves = self.scales.moves(divisors)
        return np.array([np.mean(missed[moves] / divisors[moves])] if moves.any() else [])

    def choices(self, errors: Floats, slack: Floats | float) -> list[Choice]:
        """Every penalty and rank that dev could select if each error were off by its slack."""
        if not errors.size:
            return [(min(self.penalties, key=lambda penalty: abs(np.log(penalty) - np.log(1e-3))), self.ranks[-1])]
        places = first_lowest(errors.ravel(), np.ravel(slack))
        return [(self.penalties[place // len(self.ranks)], self.ranks[place % len(self.ranks)]) for place in places]


def _misses(full: Floats, target: Floats, axes: Floats, kept: list[int | None]) -> Floats:
    """The squared distances of predictions from their targets, by rank and row, on each count of axes in `kept`.

    Each is a sum of squares: of the miss along the kept axes, and of the target along the rest and outside them all.
    """
    miss, along, whole = full - target, target @ axes, squares(target)
    outside = whole - squares(along)
    # Where the axes hold nearly all of a target, that difference has lost its digits.
    lost = np.flatnonzero(outside < _CANCELLED * whole)
    outside[lost] = squares(target[lost] - along[lost] @ axes.T)
    miss_along = miss @ axes
    return np.array(
        [squares(miss) if k is None else squares(miss_along[:, :k]) + squares(along[:, k:]) + outside for k in kept]
    )


@dataclass
class Maps:
    """A site's checked maps. Each is the stored one if that agrees with the refit, and else the refit."""

    by_name: dict[tuple[str, Word], Map] = field(default_factory=dict)
    target_means: dict[str, Floats] = field(default_factory=dict)
    dev_error: dict[str, float] = field(default_factory=dict)
    """Each action's lowest error on dev."""

    @property
    def held_out(self) -> list[str]:
        """The combinations that are held out, in sorted order."""
        return [word[0] for kind, word in self.by_name if kind == "held_out"]

    def get(self, kind: str, *word: str) -> Map | None:
        """The map of one `kind`, such as "action", for the actions of `word`; None if there is none."""
        return self.by_name.get((kind, word))

    def action(self, name: str) -> Map:
        """The map that was fitted on one action's steps."""
        return self.by_name["action", (name,)]

    def apply(self, points: Floats, part: Forest, rows: Array) -> Floats:
        """Moves each point by the map of the action that led to its row of the part."""
        ends = np.empty_like(points)
        actions = part.action.gather(rows)
        for name in actions.unique():
            chosen = (actions == name).to_numpy()
            ends[chosen] = self.action(name)(points[chosen], None if part.inputs is None else part.inputs[rows[chosen]])
        return ends

    def follow(self, part: Forest, site: str, walks: Walks) -> Floats:
        """The walks' predicted ends, each step starting from the last prediction."""
        points = take(part.site(site), walks.source)
        for rows in walks.rows.T[1:]:
            points = self.apply(points, part, rows)
        return points


class MapAudit:
    """Refits the maps of one site, and compares them with the stored ones."""

    def __init__(self, cell: Cell, name: str, train: Forest, dev: Forest, scales: Scales, here: Findings) -> None:
        """Reads the stored maps of the site `name`."""
        self.cell, self.train, self.dev, self.scales, self.here = cell, train, dev, scales, here
        self.site, self.arrays = train.site(name), cell.bundle("fitted").arrays
        self.facts = cell.bundle("fitted").facts["sites"][name]
        self.entries = {(entry["kind"], tuple(entry["word"])): entry for entry in self.facts["maps"]}
        protocol = cell.protocol
        ranks = [None if rank == "full" else rank for rank in protocol["ranks"]]
        self.grid = Grid(protocol["penalties"], ranks, protocol["error"] == "relative", scales, dev, dev.site(name))
        self.maps, self._pooled = Maps(), Pooled()
        self._values, self._primary = values_of(train), cell.bundle("fitted").facts["primary"] == name
        self._pooled.usable = train.inputs is None and not protocol["target_noise"]

    def run(self, scored: list[str], scaffold: str | None) -> Maps:
        """Checks every map that is due, and that there is no other. Returns the checked maps."""
        train, dev = self.train, self.dev
        for action, walks in train.steps.items():
            regression, penalty, rank = self._selected("action", (action,), walks, dev.steps_of([action]))
            if action in scored:
                self._controls(action, walks, regression, penalty, rank)
                self._pooled.add(regression.ridge(0))
        if len(scored) > 1 or (scored and train.inputs is not None):
            self._selected("shared", (), train.steps_of(scored), dev.steps_of(scored))
        for word in direct_pairs(train.paths, scored, self.cell.seed):
            self._selected("direct", word, train.paths[word], dev.paths.get(word, joined([], 2)))
        held = dev.undoings(scaffold)
        for action, walks in train.undoings(scaffold).items():
            self._selected("undo", (action,), walks, held.get(action, joined([])))
        for label in held_out(self._values, train.steps, scored if self._primary else [], self.cell.seed):
            self._as_stored("held_out", (label,), 0)
        extra = len(self.facts["maps"]) - len(self.maps.by_name)
        self.here.require(not extra, f"holds {extra} maps that the method does not fit")
        return self.maps

    def _entry(self, kind: str, word: Word) -> tuple[Json, Findings]:
        """The stored description of a map, and the findings that name it. A missing map is a fault."""
        about = self.here.about(f"the {kind} map {list(word)}")
        if (kind, word) not in self.entries:
            raise about.fatal("is missing")
        return self.entries[kind, word], about

    def _selected(self, kind: str, word: Word, walks: Walks, held: Walks) -> tuple[Regression, float, int | None]:
        """Checks a map whose penalty and rank are chosen on dev. Returns its regression and that choice."""
        entry, here = self._entry(kind, word)
        design = None if kind == "shared" else design_for(self.train, self.site, walks, with_state=True)
        pooled = Regression.pooled(self.site, walks, self._pooled) if kind == "shared" else None
        regression = pooled or Regression.of(self.train, self.site, walks, design)
        ratio, clean = self.cell.protocol["target_noise"], displacements(self.site, walks)
        if ratio and self.train.inputs is None:
            regression = Regression(
                regression.span, lambda span: with_noise(clean, span, ratio, self.cell.seed, "|".join(word)), None
            )
        step_size = np.sqrt(np.mean(self.scales.divisors(self.site, walks, 0) ** 2)) if self.scales.least_share else 0.0
        held = dev_sample(held, self.cell.seed)

        def on_dev(grid: Grid) -> Callable[[int], Floats]:
            """The function from a trial to the grid's dev errors."""
            return cache(lambda trial: grid.errors(regression, trial, held, step_size))

        grid, choice, stored = self.grid, (entry["penalty"], entry["rank"]), np.array(entry["dev_errors"], float)
        if kind == "action" and self._values and choice[0] is None:
            self._check_dev_error(word, self._as_stored(kind, word, len(walks)), held, step_size)
            if ("random", word) in self.entries:
                entry, here = self._entry("random", word)
                choice, _ = self._choice(grid, on_dev(grid), (entry["penalty"], entry["rank"]), None, here)
            return regression, *choice
        with here.verifying(_MAPS):
            if kind == "direct":
                first = replace(grid, ranks=grid.ranks[-1:])
                (penalty, _), _ = self._choice(first, on_dev(first), (choice[0], grid.ranks[-1]), None, here)
                grid = replace(grid, penalties=[penalty])
            choice, lowest = self._choice(grid, on_dev(grid), choice, stored, here)
            self._settle_regression(kind, word, regression, *choice)
        if kind == "action" and lowest.size:
            self.maps.dev_error[word[0]] = lowest.min()
        return regression, *choice

    def _as_stored(self, kind: str, word: Word, rows: int) -> Map:
        """Takes a map from shared parts as evidence, since it has no closed form. `rows` are its own steps."""
        entry, here = self._entry(kind, word)
        here.equal("the number of training rows", entry["rows"], rows)
        here.equal("the penalty, rank and design", [entry["penalty"], entry["rank"], entry["design"]], [None] * 3)
        here.on_trust(_PARTS)
        self.maps.by_name[kind, word] = stored_map(entry, self.arrays)
        return self.maps.by_name[kind, word]

    def _check_dev_error(self, word: Word, stored: Map, held: Walks, step_size: float) -> None:
        """Checks the error on dev that is stored with an action's map from shared parts."""
        entry, here = self._entry("action", word)
        theirs, mine = np.array(entry["dev_errors"], float), self.grid.error_of(stored, held, step_size)
        text = f"has the dev errors {brief(theirs.tolist())}, recomputed as {brief(mine.tolist())}"
        same = here.require(close(theirs, mine, 1e-7), text)
        if mine.size:
            self.maps.dev_error[word[0]] = (theirs if same else mine)[0]

    def _choice(
        self, grid: Grid, on_dev: Callable[[int], Floats], choice: Choice, stored: Floats | None, here: Findings
    ) -> tuple[Choice, Floats]:
        """The penalty and rank, with each rank's lowest error: as stored if dev bears them out, else recomputed."""
        errors, highest = on_dev(0)
        lowest = errors.min(axis=0, initial=np.inf)
        claimed = lowest if stored is None else stored

        def faults(slack: Floats) -> list[str]:
            """What is wrong with the stored choice, if each dev error may be off by its slack."""
            allowed, found = grid.choices(errors, slack), []
            if choice not in allowed:
                found.append(f"has the penalty and rank {choice}, but dev selects {brief(allowed[:1])}")
            if not close(claimed, lowest, slack.max(axis=0, initial=0)):
                found.append(f"has the dev errors {brief(claimed.tolist())}, recomputed as {brief(lowest.tolist())}")
            return found

        blur = 1e-13 * self.scales.norm / self.scales.displacement if self.scales.displacement else 0.0
        slack = 1e-9 * errors + (highest - errors) + blur
        if faults(slack) and (found := faults(slack + leeway(on_dev).max(axis=(0, 2), initial=0)[:, None])):
            for text in found:
                here.fault(text)
            return grid.choices(errors, 0.0)[0], lowest
        return choice, claimed

    def _controls(self, action: str, walks: Walks, regression: Regression, penalty: float, rank: int | None) -> None:
        """Checks an action's controls: its random map, its translation and its mean target."""
        shuffled = displacements(self.site, walks[stream(self.cell.seed, "random-map", action).permutation(len(walks))])
        entry, here = self._entry("random", (action,))
        with here.verifying(_MAPS):
            here.equal("the penalty and rank", (entry["penalty"], entry["rank"]), (penalty, rank))
            self._settle_regression(
                "random", (action,), Regression(regression.span, lambda _: shuffled, regression.design), penalty, rank
            )
        with here.verifying(_MAPS):
            design = design_for(self.train, self.site, walks, with_state=False)
            if design is None:
                noisy, width = self.cell.protocol["target_noise"], self.site.shape[1]
                mean = displacements(self.site, walks).mean() if noisy else regression.ridge(0).intercept
                shift = Map(np.zeros(width), np.empty((width, 0)), np.empty((0, width)), mean)
                self._settle("translation", (action,), regression.span(0), lambda _: shift)
            else:
                on_inputs = Regression.of(self.train, self.site, walks, design)
                self._settle_regression("translation", (action,), on_inputs, 1e-10, None)
        mine, stored = rows_of(self.site, walks.end).mean(), self.arrays[self.facts["target_means"][action]]
        same = close(stored, mine, 1e-12 * (self.scales.norm + self.scales.displacement))
        self.here.require(same, f'the target mean of "{action}" is not that of train')
        self.maps.target_means[action] = stored if same else mine

    def _settle_regression(
        self, kind: str, word: Word, regression: Regression, penalty: float, rank: int | None
    ) -> None:
        """Compares a stored map with the regression's at that penalty and rank."""
        self._settle(kind, word, regression.span(0), cache(partial(regression.map, penalty=penalty, rank=rank)))

    def _settle(self, kind: str, word: Word, span: Span, mine: Callable[[int], Map]) -> None:
        """Compares a stored map with the refit that `mine` gives in each trial, and keeps the one to use."""
        entry, here = self._entry(kind, word)
        here.equal("the number of training rows", entry["rows"], span.data.rows)
        stored, design = stored_map(entry, self.arrays), mine(0).design
        size = self.scales.norm + self.scales.displacement
        same = _same_design(stored.design, design, size) and stored.centre.shape == span.mean.shape
        reach = 1.0 if design else self.scales.spread or size
        same = same and behaves_alike(
            stored.displacement, lambda trial: mine(trial).displacement, span, reach, size, here
        )
        here.require(same, "does not behave as its refit on train does")
        settled = stored if same else mine(0)
        # Merging costs as much as applying the map to a row for each dimension, so it pays only on tall data.
        self.maps.by_name[kind, word] = settled.merged() if span.data.rows > 4 * span.data.width else settled


def _same_design(stored: Design | None, mine: Design | None, size: float) -> bool:
    """Whether two continuous maps standardise their inputs alike, or neither is continuous."""
    if stored is None or mine is None:
        return stored is mine
    return (
        (not mine.state_scale.any() or close(stored.state_mean, mine.state_mean, 1e-12 * size))
        and close(stored.state_scale, mine.state_scale)
        and close(stored.input_mean, mine.input_mean, 1e-12 * mine.input_scale)
        and close(stored.input_scale, mine.input_scale)
    )
