"""What every diagnostic works with: the study's data and fits, and short ways to say what it found."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, norms, rms
from latentcert.checks.check import any_fail
from latentcert.checks.exhibits import Exhibit, Figure, Panel
from latentcert.checks.findings import Findings, measured
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.forest import Forest, Moves, lengths, take
from latentcert.method import Explanation, NotApplicable
from latentcert.stored.records import Diagnostic, Finding
from latentcert.trajectories.closure.evidence import SiteEvaluation, without_repeats
from latentcert.trajectories.closure.maps import STILL, ActionMap, ErrorMetric, MapFitter
from latentcert.trajectories.closure.scoring import ScoringContext
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sites import SiteFit
from latentcert.trajectories.closure.subspace import ProjectedForest

MOST_ROWS = 2_000
"""The most steps of one action in one part that a diagnostic uses. Of more, it takes an even sample."""


@dataclass(frozen=True)
class Steps:
    """A sample of one action's steps, in memory."""

    before: Floats
    after: Floats
    inputs: Floats | None
    rows: Array
    """(steps, 2): the row numbers of each step's start and end in its part."""

    @classmethod
    def of(cls, array: Array, moves: Moves, most: int = MOST_ROWS) -> "Steps":
        """Read an even sample of at most `most` of these walks from a site's array."""
        moves = moves[evenly_spaced(len(moves), most)]
        return cls(take(array, moves.start), take(array, moves.target), moves.all_inputs, moves.rows[:, [0, -1]])

    @classmethod
    def joined(cls, each: Sequence["Steps"]) -> "Steps":
        """Concatenate several samples of steps into one."""
        inputs = [steps.inputs for steps in each if steps.inputs is not None]
        before, after, rows = (np.concatenate([getattr(s, name) for s in each]) for name in ("before", "after", "rows"))
        return cls(before, after, np.concatenate(inputs) if inputs else None, rows)

    def __len__(self) -> int:
        """The number of steps."""
        return len(self.before)

    def __getitem__(self, which: slice | Array) -> "Steps":
        """The steps that a slice, mask or index array picks."""
        return Steps(
            self.before[which], self.after[which], None if self.inputs is None else self.inputs[which], self.rows[which]
        )

    @property
    def moved(self) -> Floats:
        """The length of each step."""
        return norms(self.after - self.before)

    def stacked(self) -> tuple[Floats, Moves]:
        """The starts and ends as one array, with walks that point into it, as a `MapFitter` takes them."""
        rows = np.arange(2 * len(self)).reshape(2, -1).T
        return np.vstack([self.before, self.after]), Moves(rows, None if self.inputs is None else self.inputs[:, None])


ByAction = Mapping[str, Steps]
Predict = Callable[[Floats, Floats | None], Floats]
"""A map from starts, and their continuous actions if any, to predicted endpoints."""


class DiagnosticContext(ScoringContext):
    """A scored study as a diagnostic sees it. Asking for what the study lacks raises `NotApplicable`."""

    @property
    def cell(self) -> ClosureCell:
        """The study's seed, protocol, gates and live model."""
        return self.opened.cell

    @property
    def site(self) -> str:
        """The name of the primary site."""
        return self.fitted.primary

    @property
    def fit(self) -> SiteFit:
        """The primary site's scales, maps and probes. It needs a scored action."""
        if not self.fitted.sites[self.site].scored:
            raise NotApplicable("No action was scored.")
        return self.fitted.sites[self.site]

    @cached_property
    def metric(self) -> ErrorMetric:
        """The error that the protocol gates, on the primary site's scales."""
        return self.fit.scales.metric(self.cell.protocol.error)

    @property
    def gate(self) -> float:
        """The gate on the one-step error."""
        return self.cell.gates.one_step_error

    @property
    def found(self) -> Findings:
        """The checks, metrics and evidence of the test stage. It needs opened test rows."""
        if "test" not in self.opened.earlier:
            raise NotApplicable("It needs the test rows, which stayed sealed.")
        return self.opened.earlier["test"]

    @property
    def test(self) -> Forest:
        """The test part. It needs opened test rows."""
        _ = self.found
        return self.parts["test"]

    def evaluation(self, site: str) -> SiteEvaluation:
        """The maker of one site's evidence on the test part. It needs opened test rows."""
        _ = self.found
        return super().evaluation(site)

    def projected(self, part: Bundle, roots_only: bool) -> Forest:
        """A further part as a forest, seen through the study's own subspaces."""
        return ProjectedForest(part, roots_only, self.fitted.subspaces)

    def failed(self, claim: str) -> bool:
        """Whether any check of this claim failed on the test rows."""
        return any_fail(self.found.checks[claim])

    def evidence(self, name: str, site: str | None = None) -> pl.DataFrame:
        """The table of test `steps` or `paths` that the claims were judged on, by default at the primary site."""
        rows = without_repeats(self.found.tables[f"{name}/{site or self.site}"])
        if not rows.height or "map" not in rows.columns:
            raise NotApplicable(f"There are no new test {name} with a prediction.")
        return rows

    def steps(self, part: str, site: str | None = None, most: int = MOST_ROWS) -> dict[str, Steps]:
        """A sample of each scored action's steps in one part; in `test`, of those that repeat no known start."""
        forest = self.test if part == "test" else self.parts[part]
        walks = {action: moves for action, moves in forest.steps().items() if action in self.fit.scored}
        if part == "test":
            new = self.evidence("steps", site)["row"].to_numpy()
            walks = {action: moves[np.isin(moves.target, new)] for action, moves in walks.items()}
        return {a: Steps.of(forest.at(site or self.site), moves, most) for a, moves in walks.items() if len(moves)}

    def paths(self) -> dict[tuple[str, ...], Moves]:
        """A sample of the two-step test paths that the claims were judged on, by pair of actions."""
        new = np.isin(np.arange(len(self.test)), self.evidence("paths")["row"].to_numpy())
        kept = {word: moves[new[moves.target]] for word, moves in self.test.paths().items()}
        return {word: moves[evenly_spaced(len(moves), MOST_ROWS)] for word, moves in kept.items() if len(moves)}

    def fitter(self, array: Floats, metric: ErrorMetric | None = None) -> MapFitter:
        """A fitter of maps on another array, by the study's protocol but without target noise."""
        if self.parts["train"].combinations:
            raise NotApplicable("It fits each action's map alone, and these actions' maps share their parts.")
        clean = self.cell.protocol.model_copy(update={"target_noise": 0.0})
        return MapFitter(array, clean, metric or self.metric, self.cell.seed)

    def select(self, train: Steps, dev: Steps | None, metric: ErrorMetric | None = None) -> ActionMap:
        """Fit one map on `train`, with the penalty and rank that do best on `dev`."""
        array, moves = train.stacked()
        return self.fitter(array, metric).select(moves, dev.stacked() if dev else None)

    def select_each(self, train: ByAction, dev: ByAction, metric: ErrorMetric | None = None) -> dict[str, ActionMap]:
        """Fit a map for each action that has training steps, choosing its penalty and rank on its `dev` steps."""
        return {action: self.select(steps, dev.get(action), metric) for action, steps in train.items() if len(steps)}

    def errors(
        self, maps: Mapping[str, Predict], held: ByAction, metric: ErrorMetric | None = None
    ) -> dict[str, float]:
        """The one-step error of each action's map on its `held` steps, where it has both."""
        errors = {
            action: (metric or self.metric).error(norms(maps[action](s.before, s.inputs) - s.after), s.moved, (action,))
            for action, s in held.items()
            if action in maps and len(s)
        }
        return {action: error for action, error in errors.items() if error is not None}

    def fresh_metric(self, train: ByAction) -> ErrorMetric:
        """The study's kind of error, on the scales of another representation's training steps."""
        pooled = Steps.joined(list(train.values()))
        return replace(
            self.metric,
            floor=STILL * rms(pooled.moved),
            variance=float(pooled.after.var(axis=0).sum()),
            step_sizes={action: rms(steps.moved) for action, steps in train.items() if len(steps)},
        )

    def fresh_errors(self, train: ByAction, dev: ByAction, held: ByAction) -> dict[str, float]:
        """Fit maps on another representation, and give each action's one-step error on that one's own scales."""
        metric = self.fresh_metric(train)
        return self.errors(self.select_each(train, dev, metric), held, metric)

    def path_error(self, distances: Callable[[tuple[str, ...], Moves], Floats | None]) -> float | None:
        """The two-step test error, as a mean over pairs of actions, of these distances from the paths' ends."""
        array = self.test.at(self.site)
        return mean(
            self.metric.error(found, lengths(array, moves), word)
            for word, moves in self.paths().items()
            if (found := distances(word, moves)) is not None
        )

    @property
    def maps(self) -> dict[str, ActionMap]:
        """Each scored action's fitted map at the primary site."""
        return {action: self.fit.map(action) for action in self.fit.scored}


def done(
    summary: str,
    metrics: Mapping[str, float | None],
    *exhibits: Exhibit,
    findings: Sequence[Finding] = (),
    label: str | None = None,
) -> Explanation:
    """The result of a diagnostic that ran: its summary, finite metrics, exhibits, findings and label."""
    diagnostic = Diagnostic(
        status="done", summary=summary, label=label, metrics=measured(metrics), findings=list(findings)
    )
    return Explanation(diagnostic, list(exhibits))


def finding(weight: float, text: str, advice: str) -> Finding:
    """A possible cause of the verdict, with advice. Its weight, clipped to 0 to 1, ranks it in the report."""
    return Finding(weight=min(max(weight, 0.0), 1.0), text=text, advice=advice)


def figure(name: str, title: str, caption: str, *panels: Panel) -> Figure:
    """A figure of these panels, for a diagnostic's result."""
    return Figure(name=name, title=title, caption=caption, panels=list(panels))


def required(value: float | None, lack: str = "No row moves enough to be scored.") -> float:
    """Return a value that was measured, or raise `NotApplicable` with the reason `lack` if it is None."""
    if value is None:
        raise NotApplicable(lack)
    return value


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
