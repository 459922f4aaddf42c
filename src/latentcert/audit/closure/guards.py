"""Version 2's own rules for predictions: they are judged by the change of each variable, and figures have intervals."""

from functools import cache

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.effects import effects_tables
from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.columns import states_in
from latentcert.audit.figures import Interval, Stage
from latentcert.audit.inference import places
from latentcert.audit.ratios import bounded_ratio, ratio
from latentcert.audit.state.by_variable import ByVariable
from latentcert.audit.state.change import Change, guard_change, measure_captured, moving_places
from latentcert.audit.state.effect import Contrast, guard_effect
from latentcert.audit.state.missed import Surprised, missed, taken_widely
from latentcert.audit.state.overlap import actions_are_free, overlap_figures
from latentcert.audit.state.variables import scope_of
from latentcert.checks.arrays import Array, Floats

_DELAYED = 0.05


class Guards:
    """Adds the guards of `one_step` and `composition`, which judge predictions by the state that is read from them."""

    def __init__(
        self, stage: Stage, cell: Cell, rows: SiteRows, probe: pl.DataFrame, steps: Walked, paths: Walked
    ) -> None:
        """`probe`, `steps` and `paths` are the site's tables of those names."""
        self.stage, self.cell, self.rows, self.probe, self.steps, self.paths = stage, cell, rows, probe, steps, paths
        self.site, self.test, self.gates = rows.site, rows.part, cell.gates
        self.state_available = stage.passes("state_available")
        self._changed = cache(self._changes)
        self._readout = self.site.readout
        self._variables = self._readout.variables if self._readout else []
        self._gated = self._readout.gated(self.test) if self._readout else []

    def check(self, claim: str, rows: Walked) -> None:
        if self._readout:
            self._level(claim, rows)
            self._change(claim)
            if claim == "one_step" and rows.has("shared"):
                self._effect(self._readout)
        waived = self.stage.passes("one_step", "guard_effect")
        if rows.has("shared"):
            self.stage.measure(f"{claim}.shared_ratio", rows.ratio_to("shared"))
        controls = {"guard_action": "wrong_action"} if self.rows.live else {}
        for name, control in (controls | {"guard_shared": "shared"}).items():
            if rows.has(control) and not waived:
                value, gate = rows.ratio_to(control), self.gates["shared_ratio"]
                interval = None if value is None else self._ratio_interval(rows, control)
                self.stage.check(claim, name, value, "<", gate, "ours", interval=interval)

    def _level(self, claim: str, rows: Walked) -> None:
        values = []
        for place in self._gated:
            score = self._variables[place].score(rows["state"][:, place], rows["read"][:, place], rows["unit"])
            if (value := score.value()) is None:
                continue
            values.append(value)
            if self.state_available:
                scope, interval = scope_of(self._variables, place), score.interval()
                self.stage.check(
                    claim, "guard_state", value, ">=", self.gates["probe"], "ours", scope, interval=interval
                )
        self.stage.measure(f"{claim}.probe", min(values, default=None))

    def _at(self, column: str, rows: Array) -> Floats:
        """What the probe's table has for these rows of the part."""
        return states_in(self.probe, column)[np.searchsorted(self.probe["row"].to_numpy(), rows)]

    def _ends(self, claim: str, rows: Array) -> Array:
        """The start and the end of the walks that end in these rows."""
        above = self.test.parent[rows]
        return np.column_stack([above if claim == "one_step" else self.test.parent[above], rows])

    def _changes(self, claim: str) -> tuple[list[Change], list[int]]:
        """Over the claim's kept rows: that of each variable, and the places of those that move."""
        rows = (self.steps if claim == "one_step" else self.paths).kept
        states, readings = (self._at(column, self._ends(claim, rows["row"])) for column in ("state", "reader_read"))
        changes = [
            Change(variable, states[..., place], readings[..., place], rows["read"][:, place], rows["unit"], self.cell)
            for place, variable in enumerate(self._variables)
        ]
        return changes, moving_places(self.stage, self.cell, f"{claim}.captured", changes)

    def _change(self, claim: str) -> None:
        stage, (changes, moving) = self.stage, self._changed(claim)
        measure_captured(stage, f"{claim}.captured", changes, moving)
        if self.state_available:
            guard_change(stage, self.cell, claim, "guard_change", changes, moving)
            for action in self.site.hidden if claim == "one_step" else ():
                stage.untestable(claim, "guard_change", {"action": action}, "ours")

    def _contrast(self, claim: str, table: pl.DataFrame) -> Contrast:
        states = self._at("state", table["row"].to_numpy())
        own, matched = states_in(table, "own_read"), states_in(table, "matched_read")
        return Contrast(self._variables, self._changed(claim)[1], states, own, matched, table["unit"].to_numpy())

    def _effect(self, readout: ByVariable) -> None:
        stage, gates = self.stage, self.gates
        interval: Interval | None = None
        tables = effects_tables(self.rows, readout, self.steps, self.cell.seed)
        judged = dict(list(tables.items())[:1])
        first = chosen = self._contrast("one_step", tables["one_step"])
        if first.moving:
            if "composition" in tables:
                later = self._contrast("composition", tables["composition"])
                if later.moving and first.predicted() < _DELAYED * later.predicted():
                    chosen, judged = later, tables
            effect = chosen.effect(states_in(list(judged.values())[-1], "read"))
            interval = effect.interval()
            figures = overlap_figures(tables["one_step"], states_in(tables["one_step"], "surprise"))
            stage.measure("one_step.effect", effect.value())
            stage.measure("one_step.effect.steps", len(judged))
            for name, figure in figures.items():
                stage.measure(f"one_step.{name}", figure)
            interval = stage.measure_interval("one_step.effect", interval)
            if not actions_are_free(figures, self.cell) or len(np.unique(chosen.units)) < gates["min_units"]:
                interval = None
            elif self.rows.given:
                fitted = chosen.effect(chosen.own).interval()
                enough = fitted is not None and fitted[0] >= gates["effect_low"]
                if fitted and fitted[0].allows(gates["effect_low"]):
                    enough = not stage.claimed.stands_in("one_step", "guard_effect", {})
                interval = interval if enough else None
        if self.state_available:
            guard_effect(stage, self.cell, "one_step", "guard_effect", interval)
        self._missed(judged)

    def _missed(self, tables: dict[str, pl.DataFrame]) -> None:
        judged: Array | slice = slice(None)
        if self.test.inputs is None:
            first = tables["one_step"]
            taken = places(self.test.action.gather(first["row"]), self.site.scored)
            judged = taken_widely(taken, first["unit"].to_numpy(), len(self.site.scored), self.cell)
        walks = []
        for claim, table in tables.items():
            ends, units = self._ends(claim, table["row"].to_numpy()), table["unit"].to_numpy()
            (start, end), read = self._at("reader_read", ends.T), states_in(table, "read")
            walks.append(Surprised(states_in(table, "surprise")[:, judged], (start, end), (start, read), units))
        value = missed(self._variables, walks, self.cell)
        self.stage.measure("one_step.missed", value)
        if self.state_available and value is not None:
            self.stage.check("one_step", "guard_missed", value, "<", self.gates["missed_effect"], "ours")

    def _ratio_interval(self, rows: Walked, control: str) -> Interval | None:
        every, floor = np.ones(len(rows), bool), self.site.scales.floor
        (ours, weights), (theirs, _) = (rows.summands(column, "rms", every).T for column in ("map", control))
        return ratio(ours + floor * weights, theirs + floor * weights, rows["unit"]).interval()

    def order_gain(self, rows: Walked) -> tuple[float | None, Interval | None]:
        ours, theirs = np.zeros((2, len(rows)))
        for place in self._gated:
            for total, name in ((ours, "read"), (theirs, "reversed_read")):
                total += self._variables[place].loss(rows["state"][:, place], rows[name][:, place])
        if all(variable.labels for variable in self._variables):
            gained = np.subtract(ours == 0, theirs == 0, dtype=float)
            gain = bounded_ratio(gained, np.ones(len(rows)), np.zeros(len(rows)), rows["unit"])
        else:
            gain = bounded_ratio(theirs - ours, theirs, theirs + ours, rows["unit"])
        return gain.value(), gain.interval()
