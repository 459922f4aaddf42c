"""What every closure diagnostic works with."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.claims.checks import any_fail
from latentcert.claims.findings import Findings
from latentcert.closure.diagnostics.results import mean
from latentcert.closure.diagnostics.steps import MOST_ROWS, ByAction, Steps
from latentcert.closure.evidence import SiteEvaluation, without_repeats
from latentcert.closure.maps import ActionMap, MapFitter
from latentcert.closure.metrics import STILL, ErrorMetric
from latentcert.closure.scoring import ScoringContext
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit
from latentcert.closure.subspace import ProjectedForest
from latentcert.dynamics.forest import Forest, Moves, lengths
from latentcert.method.contract import NotApplicable
from latentcert.numerics.norms import norms, rms
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle

Predict = Callable[[Floats, Floats | None], Floats]


class DiagnosticContext(ScoringContext):
    @property
    def cell(self) -> ClosureCell:
        return self.opened.cell

    @property
    def site(self) -> str:
        return self.fitted.primary

    @property
    def fit(self) -> SiteFit:
        if not self.fitted.sites[self.site].scored:
            raise NotApplicable("No action was scored.")
        return self.fitted.sites[self.site]

    @cached_property
    def metric(self) -> ErrorMetric:
        return self.fit.scales.metric(self.cell.protocol.error)

    @property
    def gate(self) -> float:
        return self.cell.gates.one_step_error

    @property
    def found(self) -> Findings:
        if "test" not in self.opened.earlier:
            raise NotApplicable("It needs the test rows, which stayed sealed.")
        return self.opened.earlier["test"]

    @property
    def test(self) -> Forest:
        _ = self.found
        return self.parts["test"]

    def evaluation(self, site: str) -> SiteEvaluation:
        _ = self.found
        return super().evaluation(site)

    def seen(self, part: Bundle, roots_only: bool) -> Forest:
        """Further rows, through the study's own subspaces."""
        return ProjectedForest(part, roots_only, self.fitted.subspaces)

    def failed(self, claim: str) -> bool:
        return any_fail(self.found.checks[claim])

    def evidence(self, name: str, site: str | None = None) -> pl.DataFrame:
        """The `steps` or `paths` that the claims were judged on."""
        rows = without_repeats(self.found.tables[f"{name}/{site or self.site}"])
        if not rows.height or "map" not in rows.columns:
            raise NotApplicable(f"There are no new test {name} with a prediction.")
        return rows

    def steps(self, part: str, site: str | None = None, most: int = MOST_ROWS) -> dict[str, Steps]:
        """Each scored action's steps; in `test`, those that repeat no known start."""
        forest = self.test if part == "test" else self.parts[part]
        walks = {action: moves for action, moves in forest.steps().items() if action in self.fit.scored}
        if part == "test":
            new = self.evidence("steps", site)["row"].to_numpy()
            walks = {action: moves[np.isin(moves.target, new)] for action, moves in walks.items()}
        return {a: Steps.of(forest.at(site or self.site), moves, most) for a, moves in walks.items() if len(moves)}

    def paths(self) -> dict[tuple[str, ...], Moves]:
        new = np.isin(np.arange(len(self.test)), self.evidence("paths")["row"].to_numpy())
        kept = {word: moves[new[moves.target]] for word, moves in self.test.paths().items()}
        return {word: moves[evenly_spaced(len(moves), MOST_ROWS)] for word, moves in kept.items() if len(moves)}

    def fitter(self, array: Floats, metric: ErrorMetric | None = None) -> MapFitter:
        clean = self.cell.protocol.model_copy(update={"target_noise": 0.0})
        return MapFitter(array, clean, metric or self.metric, self.cell.seed, self.rules.sampling)

    def select(self, train: Steps, dev: Steps | None, metric: ErrorMetric | None = None) -> ActionMap:
        """A map by the study's own protocol."""
        array, moves = train.stacked()
        return self.fitter(array, metric).select(moves, dev.stacked() if dev else None)

    def select_each(self, train: ByAction, dev: ByAction, metric: ErrorMetric | None = None) -> dict[str, ActionMap]:
        return {action: self.select(steps, dev.get(action), metric) for action, steps in train.items() if len(steps)}

    def errors(
        self, maps: Mapping[str, Predict], held: ByAction, metric: ErrorMetric | None = None
    ) -> dict[str, float]:
        errors = {
            action: (metric or self.metric).error(norms(maps[action](s.before, s.inputs) - s.after), s.moved, (action,))
            for action, s in held.items()
            if action in maps and len(s)
        }
        return {action: error for action, error in errors.items() if error is not None}

    def fresh_metric(self, train: ByAction) -> ErrorMetric:
        """The study's error, on the scales of another representation."""
        pooled = Steps.joined(list(train.values()))
        return replace(
            self.metric,
            floor=STILL * rms(pooled.moved),
            variance=float(pooled.after.var(axis=0).sum()),
            step_sizes={action: rms(steps.moved) for action, steps in train.items() if len(steps)},
        )

    def fresh_errors(self, train: ByAction, dev: ByAction, held: ByAction) -> dict[str, float]:
        """The whole one-step protocol on another representation, which has its own scales."""
        metric = self.fresh_metric(train)
        return self.errors(self.select_each(train, dev, metric), held, metric)

    def path_error(self, predict: Callable[[tuple[str, ...], Moves], Floats | None]) -> float | None:
        array = self.test.at(self.site)
        ends = ((word, moves, predict(word, moves)) for word, moves in self.paths().items())
        return mean(
            self.metric.error(norms(end - array[moves.target]), lengths(array, moves), word)
            for word, moves, end in ends
            if end is not None
        )

    @property
    def maps(self) -> dict[str, ActionMap]:
        return {action: self.fit.map(action) for action in self.fit.scored}
