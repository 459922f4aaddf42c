"""Refits every map of a site, and compares each with the stored one by what it does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from latentcert.audit.blocks import rows_of, take
from latentcert.audit.cell import Cell
from latentcert.audit.closure.bounds import dev_sample, direct_pairs
from latentcert.audit.closure.grid import Choice, Grid
from latentcert.audit.closure.regression import Regression, design_for, with_noise
from latentcert.audit.closure.scales import Scales
from latentcert.audit.findings import Findings, brief
from latentcert.audit.forest import Forest, Walks, Word, joined
from latentcert.audit.inference import stream
from latentcert.audit.informative import displacements
from latentcert.audit.maps import Design, Map, stored_map
from latentcert.audit.ridge import Pooled, Span, behaves_alike, leeway
from latentcert.audit.tables import close
from latentcert.checks.arrays import Array, Floats, Json

_MAPS = "Maps refitted from train, with their selection on dev: {}."


@dataclass
class Maps:
    """Each map is the stored one if it agrees with the refit, and else the refit."""

    by_name: dict[tuple[str, Word], Map] = field(default_factory=dict)
    target_means: dict[str, Floats] = field(default_factory=dict)
    dev_error: dict[str, float] = field(default_factory=dict)
    """Each action's lowest."""

    def get(self, kind: str, *word: str) -> Map | None:
        return self.by_name.get((kind, word))

    def action(self, name: str) -> Map:
        return self.by_name["action", (name,)]

    def apply(self, points: Floats, part: Forest, rows: Array) -> Floats:
        """To each point, the action that led to its row of the part."""
        ends = np.empty_like(points)
        for name in (actions := part.action.gather(rows)).unique():
            chosen = (actions == name).to_numpy()
            ends[chosen] = self.action(name)(points[chosen], None if part.inputs is None else part.inputs[rows[chosen]])
        return ends

    def follow(self, part: Forest, site: str, walks: Walks) -> Floats:
        """The walks' predicted endpoints, in a closed loop."""
        points = take(part.site(site), walks.source)
        for rows in walks.rows.T[1:]:
            points = self.apply(points, part, rows)
        return points


class MapAudit:
    def __init__(self, cell: Cell, name: str, train: Forest, dev: Forest, scales: Scales, here: Findings) -> None:
        self.cell, self.train, self.dev, self.scales, self.here = cell, train, dev, scales, here
        self.site, self.arrays = train.site(name), cell.bundle("fitted").arrays
        self.facts = cell.bundle("fitted").facts["sites"][name]
        self.entries = {(entry["kind"], tuple(entry["word"])): entry for entry in self.facts["maps"]}
        protocol = cell.protocol
        ranks = [None if rank == "full" else rank for rank in protocol["ranks"]]
        self.grid = Grid(protocol["penalties"], ranks, protocol["error"] == "relative", scales, dev, dev.site(name))
        self.maps, self._pooled = Maps(), Pooled()
        self._pooled.usable = train.inputs is None and not protocol["target_noise"]

    def run(self, scored: list[str], scaffold: str | None) -> Maps:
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
        extra = len(self.facts["maps"]) - len(self.maps.by_name)
        self.here.require(not extra, f"holds {extra} maps that the method does not fit")
        return self.maps

    def _entry(self, kind: str, word: Word) -> tuple[Json, Findings]:
        about = self.here.about(f"the {kind} map {list(word)}")
        if (kind, word) not in self.entries:
            raise about.fatal("is missing")
        return self.entries[kind, word], about

    def _selected(self, kind: str, word: Word, walks: Walks, held: Walks) -> tuple[Regression, float, int | None]:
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
            return cache(lambda trial: grid.errors(regression, trial, held, step_size))

        grid, choice, stored = self.grid, (entry["penalty"], entry["rank"]), np.array(entry["dev_errors"], float)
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

    def _choice(
        self, grid: Grid, on_dev: Callable[[int], Floats], choice: Choice, stored: Floats | None, here: Findings
    ) -> tuple[Choice, Floats]:
        """The choice and each rank's lowest error: as stored if dev bears them out, and else as recomputed."""
        errors, highest = on_dev(0)
        lowest = errors.min(axis=0, initial=np.inf)
        claimed = lowest if stored is None else stored

        def faults(slack: Floats) -> list[str]:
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
        self._settle(kind, word, regression.span(0), cache(partial(regression.map, penalty=penalty, rank=rank)))

    def _settle(self, kind: str, word: Word, span: Span, mine: Callable[[int], Map]) -> None:
        """`mine` gives the refitted map in each trial."""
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
    if stored is None or mine is None:
        return stored is mine
    return (
        (not mine.state_scale.any() or close(stored.state_mean, mine.state_mean, 1e-12 * size))
        and close(stored.state_scale, mine.state_scale)
        and close(stored.input_mean, mine.input_mean, 1e-12 * mine.input_scale)
        and close(stored.input_scale, mine.input_scale)
    )
