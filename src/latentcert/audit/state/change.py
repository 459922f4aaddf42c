"""The checks that a representation holds the state, and that predictions capture its change."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage, agrees, in_doubt
from latentcert.audit.findings import Columns, Findings, as_frame, states_in
from latentcert.audit.forest import Forest
from latentcert.audit.inference import ROUNDING, Paired, Summed, bounded_ratio, ratio, stream
from latentcert.audit.probes import read_points
from latentcert.audit.ridge import Tall, rows_of, spans
from latentcert.audit.state.readers import SAME, Reader, Refit, Variable, check_variables, gated, scope_of, state_matrix
from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Origin

STATE_AVAILABLE = "state_available"
_COLUMNS = {"true": "read", "permuted": "permuted_read", "reader": "reader_read"}
_LEAST_LASTING = 0.1
_GATE = 0.95


@dataclass(frozen=True)
class Sample:
    """Points to be read, each with the row of its part whose state it should be read as."""

    points: Tall
    rows: Array


class ByVariable:
    """A site's checked probes and reader of the state's variables, with the checks of `state_available`."""

    def __init__(
        self, cell: Cell, facts: Json, train: Forest, dev: Forest, fitted_on: Sample, chosen_on: Sample, here: Findings
    ) -> None:
        """Refits the true and the permuted probe, on a sample of `train` with penalties chosen on one of `dev`.

        `facts` has the stored `state`, `probes` and `probe_penalties`.
        """
        self._cell, self._facts, self._dev, self._here = cell, facts, dev, here
        self.variables = check_variables(train, fitted_on.rows, self._facts["state"], here)
        self.gated = cache(lambda part: gated(self.variables, part))
        self.readers: dict[str, Reader] = {}
        span, states = spans(fitted_on.points), self.states(train)[fitted_on.rows]
        order = stream(cell.seed, "permuted-labels").permutation(len(states))
        self._refit = Refit(self.variables, span, states)
        self._settle("true", self._refit, chosen_on)
        self._settle("permuted", Refit(self.variables, span, states[order]), chosen_on)

    @classmethod
    def of_rows(cls, cell: Cell, site: str, facts: Json, train: Forest, dev: Forest, here: Findings) -> "ByVariable":
        """Refits the probes of a site whose rows are read one by one, and not in windows."""

        def sample(part: Forest) -> Sample:
            """All of a part's rows without a scaffold, as points to be read."""
            rows = np.flatnonzero(part.plain)
            return Sample(rows_of(part.site(site), rows), rows)

        return cls(cell, facts, train, dev, sample(train), sample(dev), here)

    def _settle(self, kind: str, refit: Refit, sample: Sample) -> None:
        """Compares the stored probe of that kind with its refit, and keeps the one to use."""
        arrays, entry = self._cell.bundle("fitted").arrays, self._facts["probes"][kind]
        stored = Reader(arrays[entry["centre"]], arrays[entry["weights"]], arrays[entry["bias"]], None, self.variables)
        about = self._here.about("the reader" if kind == "reader" else f"the {kind} probe")
        about.equal("its labels", entry["labels"], None)
        states = self.states(self._dev)[sample.rows]
        found = refit.settle(stored, self._facts["probe_penalties"][kind], sample.points, states, about)
        self.readers[kind] = found

    @property
    def reader(self) -> Reader:
        """The probe that reads predictions."""
        return self.readers["reader"]

    def check_reader(self, sample: Callable[[], Sample], unshrunk: bool = False) -> None:
        """Refits the probe that reads predictions, with its penalties chosen on that sample."""
        self._settle("reader", self._refit.unshrunk() if unshrunk else self._refit, sample())

    def states(self, part: Forest) -> Floats:
        """Each row's state as the evidence gives it: standardised numbers, and the places of labels."""
        return state_matrix(self.variables, part)

    def slack(self, column: str, size: float) -> float:
        """How far rounding could move a numbered column of states or readings, where the points have that size."""
        name, _, place = column.rpartition("_")
        if name == "state" or self.variables[int(place)].labels:
            return 1e-12
        return max(reader.parts[int(place)].blur(np.full((1, 1), 10 * size))[0] for reader in self.readers.values())

    def columns(self, part: Forest, site: str, claimed: Callable[[str], Array | None] = lambda _: None) -> Columns:
        """Recomputes the columns of the table `probe`: each row's state, and every probe's reading of it."""
        rows = np.flatnonzero(part.plain)
        found = {"row": rows, "state": self.states(part)[rows]}
        for kind, probe in self.readers.items():
            found[_COLUMNS[kind]] = read_points(probe, rows_of(part.site(site), rows), claimed(_COLUMNS[kind]))
        return found

    def judge(
        self, stage: Stage, part: Forest, rows: pl.DataFrame, origin: Origin, scope: dict[str, str]
    ) -> float | None:
        """Adds the checks of `state_available` on these rows of the probe's table, and returns the lowest score.

        A stratum has a `scope`.
        """
        gates, units = self._cell.gates, part.unit[rows["row"].to_numpy()]
        state, read, permuted = (states_in(rows, name) for name in ("state", "read", "permuted_read"))
        scores, unseen = [], []
        for place in self.gated(part):
            variable, own, true = self.variables[place], scope | scope_of(self.variables, place), state[:, place]
            unseen.append(np.sum(~variable.seen(true)))
            if unseen[-1] / len(true) > gates["unseen_labels"]:
                stage.untestable(STATE_AVAILABLE, "probe", own, "ours")
                continue
            score, control = (variable.score(true, each[:, place], units) for each in (read, permuted))
            value = score.value()
            interval = None if value is None else score.interval()
            stage.check(STATE_AVAILABLE, "probe", value, ">=", gates["probe"], origin, own, interval=interval)
            stage.check(STATE_AVAILABLE, "probe_over_permuted", value, ">", control.value(), origin, own)
            if value is not None:
                scores.append((value, control.value()))
            if not scope and variable.labels:
                self._gain(stage, true, read[:, place], units, own)
        if not scope:
            for place, variable in enumerate(self.variables if len(self.variables) > 1 else ()):
                stage.measure(f"probe.{variable.name}", variable.score(state[:, place], read[:, place], units).value())
            stage.measure("probe.left_out.unseen", max(unseen))
            stage.measure("probe.control", _control(scores, stage.claimed.metrics.get("probe.control")))
        return min((value for value, _ in scores), default=None)

    def _gain(self, stage: Stage, true: Floats, read: Floats, units: Array, scope: dict[str, str]) -> None:
        """Adds the check that the probe gains enough over always guessing the commonest label."""
        seen = true >= 0
        common = 1.0 * (true == np.bincount(true[seen].astype(np.int64), minlength=1).argmax())
        gain = ratio((true == read) - common, seen - common, units)
        interval = None if gain.value() is None else gain.interval()
        gate = self._cell.gates["probe_gain"]
        stage.check(STATE_AVAILABLE, "probe_gain", gain.value(), ">=", gate, "ours", scope, interval=interval)


def _control(scores: list[tuple[float, float | None]], claimed: float | None) -> float | None:
    """The permuted probe's score for the variable with the lowest true score, or for one that ties with it."""
    if not scores:
        return None
    lowest, control = min(scores, key=lambda pair: pair[0])
    tied = [other for value, other in scores if abs(value - lowest) <= 1e-13]
    return next((other for other in tied if agrees(claimed, other)), control)


class Change:
    """One variable's change over some walks: how much of it true frames show, and how much predictions capture."""

    def __init__(
        self, variable: Variable, states: Floats, readings: Floats, predicted: Floats, units: Array, cell: Cell
    ) -> None:
        """Takes each walk's losses. `states` and the true frames' `readings` have columns for its start and end."""
        end, seen = states[:, 1], variable.seen(states[:, 1])
        still, blind, true, ours, common = (
            seen * variable.loss(end, each) for each in (states[:, 0], *readings.T, predicted, variable.commonest)
        )
        blind = blind if blind.sum() <= common.sum() else common
        unmoved = still if still.sum() <= common.sum() else common
        least, visible = unmoved.sum(), blind.sum() - true.sum()
        self.variable, self._units = variable, units
        self._blind, self._true, self._ours, self._common = blind, true, ours, common
        bar = cell.gates["shown_change"] * least
        only_noise = variable.lasting < _LEAST_LASTING and (visible < bar or true.sum() > bar)
        self.differing = 0 if only_noise else len(np.unique(units[still > SAME]))
        """The number of units in which the variable changes; 0 if its changes are only noise."""
        self.shown = visible / least if least else 1.0
        terms = (blind - true, unmoved, blind + true + unmoved, units)
        self._shown_ratio = bounded_ratio(*(each[seen] for each in terms)) if least else None
        self.ratio = bounded_ratio(*(each[seen] for each in (*self._terms(blind), units)))
        self.captured = self.ratio.value() if visible > 0 else None

    def _terms(self, baseline: Floats) -> tuple[Floats, Floats, Floats]:
        """Each walk's gain over a baseline by the prediction and by the true frame, with the size of their losses."""
        return baseline - self._ours, baseline - self._true, baseline + self._true + self._ours

    def surely_shown(self) -> float:
        """The share of the change that true frames show, or the low end of its interval where that is lower."""
        interval = self._shown_ratio.interval() if self._shown_ratio else None
        return interval[0].through(lambda end: min(self.shown, end)) if interval else self.shown

    @staticmethod
    def summed(steps: list["Change"]) -> Summed:
        """The share of one variable's change that is captured over several steps from the same starts."""
        predicted, true, size = np.sum([step._terms(step._blind) for step in steps], axis=0)
        return bounded_ratio(predicted, true, size, steps[0]._units)

    def kept(self, cell: Cell) -> Summed | None:
        """How much of the variable's level the predictions hold. None on few units, or where true frames lack it."""
        if len(np.unique(self._units)) < cell.gates["min_units"]:
            return None
        constant = self._common.sum()
        if constant <= SAME * len(self._units) or constant - self._true.sum() < cell.gates["probe"] * constant:
            return None
        return bounded_ratio(*self._terms(self._common), self._units)

    def moves(self, cell: Cell, claimed: bool | None) -> bool | None:
        """Whether true ends read better than a blind guess; `claimed` where rounding or draws could decide it."""
        least, alpha = cell.gates["min_units"], cell.gates["alpha"]
        p = Paired.of(self._blind, self._true, self._units).p(least) if self.differing >= least else None
        if p is None:
            return False
        faint = 0 < np.abs(self._blind - self._true).sum() <= ROUNDING * self._blind.sum()
        exact = getattr(p, "slack", None) == 0
        return claimed if faint or (in_doubt(p, alpha) and not exact) else bool(p <= alpha)


def guard_change(
    stage: Stage,
    cell: Cell,
    claim: str,
    name: str,
    changes: list[Change],
    moving: list[int],
    scope: dict[str, str] | None = None,
    intervals: bool = True,
) -> None:
    """Adds the checks that predictions capture each moving variable's change, or their stand-ins.

    `changes` has one for each variable, and `moving` the places of those that move. Without `intervals` the checks
    carry none.
    """
    variables, before = [change.variable for change in changes], len(stage.checks.get(claim, []))
    least_shown, gate = cell.gates["shown_change"], cell.gates["captured"]
    for place, change in enumerate(changes):
        if not change.differing:
            continue
        own, lasting = scope_of(variables, place) | (scope or {}), change.variable.lasting
        shown = change.surely_shown() if place in moving else change.shown
        hidden = shown < least_shown * lasting
        if place in moving and in_doubt(shown, least_shown * lasting):
            hidden = stage.claimed.stands_in(claim, name, own)
        if lasting >= _LEAST_LASTING and hidden:
            stage.untestable(claim, name, own, "ours")
        elif place in moving:
            interval = change.ratio.interval() if intervals and change.captured is not None else None
            stage.check(claim, name, change.captured, ">=", gate, "ours", own, interval=interval)
        elif shown >= least_shown and change.captured is not None and change.captured < gate:
            stage.untestable(claim, name, own, "ours")
    if len(stage.checks.get(claim, [])) == before:
        stage.untestable(claim, name, scope, "ours")


def _metric(metric: str, changes: list[Change], place: int) -> str:
    """The name of a variable's metric, which ends in the variable's own where there are several."""
    return f"{metric}.{changes[place].variable.name}" if len(changes) > 1 else metric


def moving_places(stage: Stage, cell: Cell, metric: str, changes: list[Change]) -> list[int]:
    """The places of the variables that move. Where that is in doubt, one moves if the evidence has its `metric`."""
    claimed = stage.claimed.metrics
    return [place for place, each in enumerate(changes) if each.moves(cell, _metric(metric, changes, place) in claimed)]


def measure_captured(stage: Stage, metric: str, changes: list[Change], moving: list[int]) -> None:
    """Records the captured share of each moving variable's change, and the lowest of them."""
    captured = {_metric(metric, changes, place): changes[place].captured for place in moving}
    lowest = min((value for value in captured.values() if value is not None), default=None)
    for name, value in (captured | {metric: lowest}).items():
        stage.measure(name, value)


def last_action(stage: Stage, readout: ByVariable, train: Forest, held: Forest) -> set[str]:
    """Records how well the last discrete action alone tells the state, and returns the caveat if that is due."""

    def outcomes(part: Forest) -> pl.DataFrame:
        """A table of each step's action, and the state in which it ends."""
        rows = part.walks(1, roots_only=False).end
        return as_frame({"state": readout.states(part)[rows][:, readout.gated(held)] + 0.0}).with_columns(
            action=part.action.gather(rows)
        )

    known, own = outcomes(train), outcomes(held)
    if own.is_empty():
        return set()
    counted = known.group_by(known.columns).len().sort(-pl.col("len").cast(pl.Int64), *known.columns)
    usual = counted.unique("action", keep="first")
    accuracy = own.join(usual, on=own.columns, how="semi").height / own.height
    stage.measure("last_action.accuracy", accuracy)
    return {"last_action"} if accuracy >= _GATE else set()
