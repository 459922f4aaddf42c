"""The guards of `one_step` and `composition`, which judge predictions by the state that is read from them."""

from functools import cache

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.rows import SiteRows, Walked
from latentcert.audit.figures import Interval, Stage
from latentcert.audit.findings import Columns, Slack, as_frame, stacked, states_in
from latentcert.audit.forest import Walks, spread_evenly
from latentcert.audit.inference import bounded_ratio, places, ratio
from latentcert.audit.ridge import rows_of, small_blocks, take
from latentcert.audit.state.change import ByVariable, Change, guard_change, measure_captured, moving_places
from latentcert.audit.state.effect import (
    MOST_STARTS,
    Contrast,
    Matching,
    OneHot,
    Standardised,
    Surprised,
    actions_are_free,
    guard_effect,
    missed_effect,
    overlap_figures,
    surprises,
    taken_widely,
)
from latentcert.audit.state.readers import scope_of
from latentcert.checks.arrays import Array, Floats

_BY_LENGTH = {1: ("effects", "one_step", "matched"), 2: ("later_effects", "two_step", "matched_later")}
"""By length of walk: the names of its table, and of the predictions under the own and the matched action."""
_DELAYED = 0.05


def effects_tables(rows: SiteRows, readout: ByVariable, steps: Walked, seed: int) -> dict[str, pl.DataFrame]:
    """Recomputes the tables `effects` and `later_effects`: each start's end under its own and a matched action.

    They are keyed by the claim whose walks they follow. `composition` has none where no step can be followed.
    """
    part, scored = rows.part, rows.site.scored
    chosen = np.flatnonzero(~steps["repeat"])[spread_evenly(len(steps.kept), MOST_STARTS)]
    held, pool = part.steps_of(scored)[chosen], rows.train.steps_of(scored)
    pool = pool[spread_evenly(len(pool), MOST_STARTS)]
    train, site = rows.train, rows.site.name
    coding = OneHot(scored) if train.inputs is None else Standardised.by(train.inputs[pool.end])
    states = readout.states(part)[held.source], readout.states(train)[pool.source]
    actions = coding(part, held.end), coding(train, pool.end)
    matching = Matching(readout.variables, states, actions, seed)
    shared, slacks = matching.distances()
    claimed = rows.stored("effects", "surprise", slice(0, len(held)))
    sources = rows_of(part.site(site), held.source), rows_of(train.site(site), pool.source)
    shared["surprise"], slack = surprises(sources, actions, claimed)
    shared |= {"unit": part.unit[held.source], "matched_row": pool.end[matching.matched]}

    def settle(starts: Array, walks: Walks, places: Array) -> pl.DataFrame:
        """Builds the table of these walks, and compares it with the stored one."""
        columns = {name: values[starts] for name, values in shared.items()} | {"row": walks.end}
        mine = as_frame(columns | _readings(rows, readout, walks, places, columns["matched_row"]))
        own: dict[str, Slack] = {name: each[starts] for name, each in slacks.items()}
        own |= {name: slack for name in mine.columns if name.startswith("surprise_")}
        return rows.settle(_BY_LENGTH[walks.length][0], mine, rows.slacks(mine) | own)

    every = part.paths_of(scored)
    begun, first = np.unique(every.rows[:, 1], return_index=True)
    followed = np.flatnonzero(np.isin(held.end, begun) & (not rows.given))
    places = first[np.searchsorted(begun, held.end[followed])]
    tables = {
        "one_step": settle(np.arange(len(held)), held, chosen),
        "composition": settle(followed, every[places], places),
    }
    return {claim: table for claim, table in tables.items() if table.height}


def _readings(rows: SiteRows, readout: ByVariable, walks: Walks, places: Array, matched: Array) -> Columns:
    """The state that is read from each walk's predicted end, under its own and under its matched first action.

    `places` are the walks' places in their own table, and `matched` are rows of `train`.
    """
    table, own_name, matched_name = _BY_LENGTH[walks.length]
    maps, reader, blocks = rows.site.maps, readout.reader, []
    inputs = 1 if rows.part.inputs is None else 1 + rows.part.inputs.shape[1]
    for block in small_blocks(len(walks), max(inputs * rows.points.shape[1], len(reader.bias))):
        some = walks[block]
        if rows.live:
            own, other = take(rows.returned(own_name), places[block]), take(rows.returned(matched_name), block)
        else:
            own = maps.follow(rows.part, rows.site.name, some)
            other = maps.apply(take(rows.points, some.source), rows.train, matched[block])
            if walks.length > 1:
                other = maps.apply(other, rows.part, some.end)
        on_trial = take(rows.given[own_name], some.end) if rows.given else own
        ends = {"read": on_trial, "own_read": own, "matched_read": other}
        blocks.append({name: reader.read(end, rows.stored(table, name, block)) for name, end in ends.items()})
    return stacked(blocks)


class Guards:
    """Adds the guards of `one_step` and `composition`, which judge predictions by the state that is read from them."""

    def __init__(
        self, stage: Stage, cell: Cell, rows: SiteRows, probe: pl.DataFrame, steps: Walked, paths: Walked
    ) -> None:
        """Keeps the site's recomputed tables `probe`, `steps` and `paths`."""
        self.stage, self.cell, self.rows, self.probe, self.steps, self.paths = stage, cell, rows, probe, steps, paths
        self.site, self.test, self.gates = rows.site, rows.part, cell.gates
        self.state_available = stage.passes("state_available")
        self._changed = cache(self._changes)
        self._readout = self.site.readout
        self._variables = self._readout.variables if self._readout else []
        self._gated = self._readout.gated(self.test) if self._readout else []

    def check(self, claim: str, rows: Walked) -> None:
        """Adds all the guards of one claim, given its kept rows."""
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
        """Adds `guard_state`: each variable can be read from the predicted ends."""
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
        """The values in a column of the probe's table, for these rows of the part."""
        return states_in(self.probe, column)[np.searchsorted(self.probe["row"].to_numpy(), rows)]

    def _ends(self, claim: str, rows: Array) -> Array:
        """The first and the last row of the claim's walks that end in these rows."""
        above = self.test.parent[rows]
        return np.column_stack([above if claim == "one_step" else self.test.parent[above], rows])

    def _changes(self, claim: str) -> tuple[list[Change], list[int]]:
        """Each variable's change over the claim's kept walks, and the places of the variables that move."""
        rows = (self.steps if claim == "one_step" else self.paths).kept
        states, readings = (self._at(column, self._ends(claim, rows["row"])) for column in ("state", "reader_read"))
        changes = [
            Change(variable, states[..., place], readings[..., place], rows["read"][:, place], rows["unit"], self.cell)
            for place, variable in enumerate(self._variables)
        ]
        return changes, moving_places(self.stage, self.cell, f"{claim}.captured", changes)

    def _change(self, claim: str) -> None:
        """Adds `guard_change`: the predictions capture each moving variable's change."""
        stage, (changes, moving) = self.stage, self._changed(claim)
        measure_captured(stage, f"{claim}.captured", changes, moving)
        if self.state_available:
            guard_change(stage, self.cell, claim, "guard_change", changes, moving)
            for action in self.site.hidden if claim == "one_step" else ():
                stage.untestable(claim, "guard_change", {"action": action}, "ours")

    def _contrast(self, claim: str, table: pl.DataFrame) -> Contrast:
        """Reads a table of effects as the true states and the readings under both actions."""
        states = self._at("state", table["row"].to_numpy())
        own, matched = states_in(table, "own_read"), states_in(table, "matched_read")
        return Contrast(self._variables, self._changed(claim)[1], states, own, matched, table["unit"].to_numpy())

    def _effect(self, readout: ByVariable) -> None:
        """Adds `guard_effect` and `guard_missed`: the predicted effect of an action is its real one."""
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
        """Adds `guard_missed`: no action, or component of one, explains the predictions' mistakes."""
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
        value = missed_effect(self._variables, walks, self.cell)
        self.stage.measure("one_step.missed", value)
        if self.state_available and value is not None:
            self.stage.check("one_step", "guard_missed", value, "<", self.gates["missed_effect"], "ours")

    def _ratio_interval(self, rows: Walked, control: str) -> Interval | None:
        """The bootstrap interval of the ratio of the map's RMS distance to a control's."""
        every, floor = np.ones(len(rows), bool), self.site.scales.floor
        (ours, weights), (theirs, _) = (rows.summands(column, "rms", every).T for column in ("map", control))
        return ratio(ours + floor * weights, theirs + floor * weights, rows["unit"]).interval()

    def order_gain(self, rows: Walked) -> tuple[float | None, Interval | None]:
        """How much better the state is read from the true order's prediction than the reverse's, with its interval."""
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
