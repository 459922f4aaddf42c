"""The probes and the checks of `state_available` where each variable is read and gated apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from latentcert.audit.blocks import Tall, rows_of
from latentcert.audit.cell import Cell
from latentcert.audit.columns import Columns, states_in
from latentcert.audit.figures import Stage, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest
from latentcert.audit.inference import stream
from latentcert.audit.probes import read_points
from latentcert.audit.ratios import ratio
from latentcert.audit.ridge import spans
from latentcert.audit.state.readers import Reader, Refit
from latentcert.audit.state.variables import check_variables, gated, scope_of, state_matrix
from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Origin

CLAIM = "state_available"
_COLUMNS = {"true": "read", "permuted": "permuted_read", "reader": "reader_read"}


@dataclass(frozen=True)
class Sample:
    """Points, and the row of their part whose state each should be read as."""

    points: Tall
    rows: Array


class ByVariable:
    def __init__(
        self, cell: Cell, facts: Json, train: Forest, dev: Forest, fitted_on: Sample, chosen_on: Sample, here: Findings
    ) -> None:
        """`facts` has the stored `state`, `probes` and `probe_penalties`. The samples are of `train` and `dev`."""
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
        """Where each row of a site is read by itself."""

        def sample(part: Forest) -> Sample:
            rows = np.flatnonzero(part.plain)
            return Sample(rows_of(part.site(site), rows), rows)

        return cls(cell, facts, train, dev, sample(train), sample(dev), here)

    def _settle(self, kind: str, refit: Refit, sample: Sample) -> None:
        arrays, entry = self._cell.bundle("fitted").arrays, self._facts["probes"][kind]
        stored = Reader(arrays[entry["centre"]], arrays[entry["weights"]], arrays[entry["bias"]], None, self.variables)
        about = self._here.about("the reader" if kind == "reader" else f"the {kind} probe")
        about.equal("its labels", entry["labels"], None)
        states = self.states(self._dev)[sample.rows]
        found = refit.settle(stored, self._facts["probe_penalties"][kind], sample.points, states, about)
        self.readers[kind] = found

    @property
    def reader(self) -> Reader:
        return self.readers["reader"]

    def check_reader(self, sample: Callable[[], Sample], unshrunk: bool = False) -> None:
        self._settle("reader", self._refit.unshrunk() if unshrunk else self._refit, sample())

    def states(self, part: Forest) -> Floats:
        return state_matrix(self.variables, part)

    def slack(self, column: str, size: float) -> float:
        name, _, place = column.rpartition("_")
        if name == "state" or self.variables[int(place)].labels:
            return 1e-12
        return max(reader.parts[int(place)].blur(np.full((1, 1), 10 * size))[0] for reader in self.readers.values())

    def columns(self, part: Forest, site: str, claimed: Callable[[str], Array | None] = lambda _: None) -> Columns:
        """The probe's table."""
        rows = np.flatnonzero(part.plain)
        found = {"row": rows, "state": self.states(part)[rows]}
        for kind, probe in self.readers.items():
            found[_COLUMNS[kind]] = read_points(probe, rows_of(part.site(site), rows), claimed(_COLUMNS[kind]))
        return found

    def judge(
        self, stage: Stage, part: Forest, rows: pl.DataFrame, origin: Origin, scope: dict[str, str]
    ) -> float | None:
        gates, units = self._cell.gates, part.unit[rows["row"].to_numpy()]
        state, read, permuted = (states_in(rows, name) for name in ("state", "read", "permuted_read"))
        scores, unseen = [], []
        for place in self.gated(part):
            variable, own, true = self.variables[place], scope | scope_of(self.variables, place), state[:, place]
            unseen.append(np.sum(~variable.seen(true)))
            if unseen[-1] / len(true) > gates["unseen_labels"]:
                stage.untestable(CLAIM, "probe", own, "ours")
                continue
            score, control = (variable.score(true, each[:, place], units) for each in (read, permuted))
            value = score.value()
            interval = None if value is None else score.interval()
            stage.check(CLAIM, "probe", value, ">=", gates["probe"], origin, own, interval=interval)
            stage.check(CLAIM, "probe_over_permuted", value, ">", control.value(), origin, own)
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
        seen = true >= 0
        common = 1.0 * (true == np.bincount(true[seen].astype(np.int64), minlength=1).argmax())
        gain = ratio((true == read) - common, seen - common, units)
        interval = None if gain.value() is None else gain.interval()
        gate = self._cell.gates["probe_gain"]
        stage.check(CLAIM, "probe_gain", gain.value(), ">=", gate, "ours", scope, interval=interval)


def _control(scores: list[tuple[float, float | None]], claimed: float | None) -> float | None:
    """That of the lowest score. An R² that is lowest but for rounding may have been taken for it."""
    if not scores:
        return None
    lowest, control = min(scores, key=lambda pair: pair[0])
    tied = [other for value, other in scores if abs(value - lowest) <= 1e-13]
    return next((other for other in tied if agrees(claimed, other)), control)
