"""Takes a rollout cell through its stages, and recomputes its sealed claims and metrics from their rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
import polars as pl

from latentcert.audit.cell import SHARED_GATES, Cell, Method, Rule
from latentcert.audit.figures import Claimed, Interval, Near, Stage, agrees, slack_of
from latentcert.audit.findings import states_in
from latentcert.audit.forest import (
    INFORMATIVE_GATES,
    TEST,
    Forest,
    Held,
    add_rehearsal,
    check_forests,
    informative,
    spread_evenly,
)
from latentcert.audit.inference import Summed
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.rollout.fit import Fit, check_fit, has_model, has_readout
from latentcert.audit.rollout.rows import Rows, choices_table, steps_table
from latentcert.audit.state.change import ByVariable, Change, guard_change, last_action, measure_captured, moving_places
from latentcert.audit.state.effect import (
    MOST_MISSED_LABELS,
    Contrast,
    OneHot,
    Surprised,
    actions_are_free,
    guard_effect,
    missed_effect,
    overlap_figures,
    taken_widely,
)
from latentcert.audit.state.readers import STATE_GATES, as_numbers, scope_of
from latentcert.checks.arrays import Floats

AVAILABLE, CHANGE, EFFECT = "state_available", "state_change", "action_effect"
_STAND_INS = {AVAILABLE: "probe", CHANGE: "change", EFFECT: "effect"}
_TABLES = ("probe", "starts", "steps", "overlap", "choices")
_MOST_STEPS = 16
_PARTS = (AVAILABLE, CHANGE, EFFECT)
_RULES = {"informative": Rule(DEVELOPMENT), **dict.fromkeys(_PARTS, Rule(TEST)), "rollout": Rule(TEST, parts=_PARTS)}


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    """Recomputes a rollout cell, and yields each stage with its name."""
    parts = {name: _read_part(cell, name) for name in cell.parts}
    check_forests(cell, parts)
    train, dev = parts["train"], parts["dev"]
    if not _has_start(cell, train):
        raise cell.about("loaded", "train").fatal("has no window of `history` + `horizon` frames")
    with cell.about("fitted").reading():
        fit = check_fit(cell, train, dev)
    development = informative(cell, **fit.sizes)
    with cell.about("scored", DEVELOPMENT).reading():
        if cell.unseal == "never" and _has_start(cell, dev):
            add_rehearsal(_RULES, development, _score(cell, fit, Held.rehearsal(cell, parts)))
    yield DEVELOPMENT, development
    if TEST not in parts:
        return
    with cell.about("scored", TEST).reading():
        stage = _score(cell, fit, Held.test(cell, parts))
        if fit.probes and train.inputs is None:
            stage.caveats = last_action(stage, fit.probes, train, parts[TEST])
    yield TEST, stage


def _read_part(cell: Cell, name: str) -> Forest:
    """Reads one of a cell's parts as a forest of plain trees."""
    here = cell.about("loaded", name)
    with here.reading():
        part = Forest(cell.bundle("loaded", name), [], roots_only=False)
        if not part.plain.all() or (part.parent[part.root] != -1).any():
            raise here.fatal("its observations are not plain trees")
    return part


def _has_start(cell: Cell, part: Forest) -> bool:
    """Whether a part has a window of `history` + `horizon` frames."""
    return bool(part.depth.max(initial=0) >= cell.protocol["history"] + cell.protocol["horizon"] - 1)


def _score(cell: Cell, fit: Fit, held: Held) -> Stage:
    """Recomputes the sealed stage of a held part, and notes what came of the user's own code."""
    if has_model(cell):
        held.here.on_trust(
            "What the user's model predicted: its errors, readings, divergence and choices are scored as stored. "
            "Those under a start's own actions were recomputed for the 16 starts, at most, whose frames are stored."
        )
    if has_readout(cell):
        held.here.on_trust("What the user's readout returned: all its readings are scored as stored.")
    return score(Rows(cell, fit, held))


def score(rows: Rows) -> Stage:
    """Recomputes the sealed claims and the metrics of a held part, from its rows."""
    stage, probes = Stage(claimed=rows.held.claimed), rows.fit.probes
    stage.measure("starts", len(rows.kept))
    stage.measure("left_out.repeats", rows.repeats)
    if probes and (table := rows.probe(probes)).height:
        stage.measure("probe.accuracy", probes.judge(stage, rows.part, table, "ours", {}))
    if len(rows.kept):
        starts, matched = rows.starts()
        steps = steps_table(rows, matched)
        _latent(stage, steps, choices_table(rows))
        if probes:
            judged = _Judged(stage, rows, probes, starts, steps.partition_by("step"))
            judged.effect(judged.change())
            judged.missed()
    for claim, name in _STAND_INS.items():
        if claim not in stage.checks:
            stage.untestable(claim, name, origin="ours")
    for name in _TABLES:
        if name not in rows.settled:
            rows.settle(name, {})
    return stage


def _latent(stage: Stage, steps: pl.DataFrame, choices: pl.DataFrame) -> None:
    """Records, for each step, the error in the latent, the share that diverged, and the share of right choices."""
    for (step,), table in steps.partition_by("step", as_dict=True).items():
        error, staying, diverged = (table[name].to_numpy() for name in ("error", "staying", "diverged"))
        if diverged.any():
            stage.measure(f"diverged.{step}", diverged.mean())
        elif staying.any():
            stage.measure(f"latent_error.{step}", np.sqrt(error.sum() / staying.sum()))
        stage.measure(f"choice.{step}", choices.filter(step=step)["choice"].to_numpy().mean())
    stage.measure("choice", stage.metrics.get(f"choice.{steps['step'][-1]}"))


@dataclass(frozen=True)
class _Judged:
    """Adds the checks of `state_change` and `action_effect` to a stage, from the tables of kept starts."""

    stage: Stage
    rows: Rows
    probes: ByVariable
    starts: pl.DataFrame
    steps: list[pl.DataFrame]
    """One table for each step."""

    def _changes(self, step: pl.DataFrame) -> list[Change]:
        """Each variable's change from the start to one step."""
        states, readings = (
            np.stack([states_in(self.starts, name), states_in(step, name)], axis=1) for name in ("state", "true_read")
        )
        read, units = states_in(step, "read"), self.starts["unit"].to_numpy()
        return [
            Change(variable, states[..., place], readings[..., place], read[:, place], units, self.rows.cell)
            for place, variable in enumerate(self.probes.variables)
        ]

    def change(self) -> list[list[int]]:
        """Adds the checks of `state_change`. Returns, for each step, the places of the variables that move."""
        stage, cell, changes = self.stage, self.rows.cell, [self._changes(step) for step in self.steps]
        moving = [moving_places(stage, cell, f"captured.{number}", each) for number, each in enumerate(changes, 1)]
        if self._lacks_a_map():
            return self._moving_by_effect(changes, moving)
        self._reach(changes, moving)
        guard_change(stage, cell, CHANGE, "change", changes[-1], moving[-1], {"step": str(len(changes))})
        places = range(len(self.probes.variables))
        self._captures("throughout", {place: _throughout(place, changes, moving) for place in places})
        self._captures("kept", {place: changes[-1][place].kept(cell) for place in places if place not in moving[-1]})
        return moving

    def _moving_by_effect(self, changes: list[list[Change]], surely: list[list[int]]) -> list[list[int]]:
        """The variables that move at each step, where only the stored `effect` tells how doubtful tests fell."""
        doubtful = [
            (step, place)
            for step, each in enumerate(changes)
            for place, change in enumerate(each)
            if change.moves(self.rows.cell, None) is None
        ]
        subsets = (subset for size in range(len(doubtful) + 1) for subset in combinations(doubtful, size))
        for subset in islice(subsets, 4096):
            moving = [[*places, *(place for at, place in subset if at == step)] for step, places in enumerate(surely)]
            if agrees(self.stage.claimed.metrics.get("effect"), self._effect(moving).value() if any(moving) else None):
                return moving
        return surely

    def _reach(self, changes: list[list[Change]], moving: list[list[int]]) -> None:
        """Records what each step captures, and `reach`: the last step that passes before one fails."""
        stage, possible = self.stage, {(0, False)}
        for number, step in enumerate(zip(changes, moving, strict=True), 1):
            measure_captured(stage, f"captured.{number}", *step)
            # These checks are not stored, so one that random draws could decide is followed both ways.
            trials = [Stage(claimed=Claimed.outcome(CHANGE, held)) for held in (True, False)]
            for trial in trials:
                guard_change(trial, self.rows.cell, CHANGE, "change", *step, intervals=False)
            outcomes = [{check.as_check().passed for check in trial.checks[CHANGE]} for trial in trials]
            possible = {
                (number if passed == {True} and not ended else reach, ended or (reach > 0 and False in passed))
                for reach, ended in possible
                for passed in outcomes
            }
        reaches, claimed = {reach for reach, _ in possible}, stage.claimed.metrics.get("reach")
        stage.measure("reach", claimed if claimed in reaches else min(reaches))
        stage.measure("captured", stage.metrics.get(f"captured.{len(changes)}"))

    def _captures(self, name: str, ratios: dict[int, Summed | None]) -> None:
        """Adds a check of that name for each variable that has a ratio, and records the lowest as a metric."""
        cell, values = self.rows.cell, []
        for place, ratio in ratios.items():
            if ratio and (value := ratio.value()) is not None:
                scope, interval = scope_of(self.probes.variables, place), ratio.interval()
                self.stage.check(CHANGE, name, value, ">=", cell.gates["captured"], "ours", scope, interval=interval)
                values.append(value)
        self.stage.measure(name, min(values, default=None))

    def _lacks_a_map(self) -> bool:
        """Whether a kept start takes a discrete action for which the linear dynamics have no map."""
        rows, coding = self.rows, self.rows.fit.linear.coding
        if has_model(rows.cell) or not isinstance(coding, OneHot):
            return False
        return bool((coding.places(rows.part, rows.kept.rows[:, rows.history :]) < 0).any())

    def _effect(self, moving: list[list[int]]) -> Summed:
        """The slope of the real effect on the predicted one, summed over the steps and their moving variables."""
        units = self.starts["unit"].to_numpy()
        readings = ([states_in(step, name) for name in ("state", "read", "matched_read")] for step in self.steps)
        return Contrast.summed(
            [
                Contrast(self.probes.variables, places, states, own, matched, units)
                for places, (states, own, matched) in zip(moving, readings, strict=True)
            ]
        )

    def effect(self, moving: list[list[int]]) -> None:
        """Adds the checks that the actions' real effect is the predicted one, with the metrics of their overlap."""
        stage, cell, units = self.stage, self.rows.cell, self.starts["unit"].to_numpy()
        figures = overlap_figures(self.rows.overlap(self.probes), states_in(self.steps[0], "surprise"))
        interval: Interval | None = None
        if any(moving):
            effect = self._effect(moving)
            stage.measure("effect", effect.value())
            for name, figure in figures.items():
                stage.measure(name, figure)
            interval = stage.measure_interval("effect", effect.interval())
        testable = actions_are_free(figures, cell) and len(np.unique(units)) >= cell.gates["min_units"]
        guard_effect(stage, cell, EFFECT, "effect", interval if testable else None)

    def missed(self) -> None:
        """Adds the checks that no action, first or later, explains the predictions' mistakes."""
        cell, horizon, units = self.rows.cell, self.rows.horizon, self.starts["unit"].to_numpy()
        true = [states_in(table, "true_read") for table in (self.starts, *self.steps)]
        read = [true[0], *(states_in(table, "read") for table in self.steps)]
        # For each step whose action is judged, the last step at which it is.
        spans = {
            "missed": {1: horizon},
            "missed_step": {step: min(step + 1, horizon) for step in horizon - spread_evenly(horizon, _MOST_STEPS)},
        }
        for name, span in spans.items():
            steps = []
            for step, last in span.items():
                columns = self._surprises(step, true[step - 1])
                steps += [
                    Surprised(columns, (true[step - 1], true[end]), (read[step - 1], read[end]), units)
                    for end in range(step, last + 1)
                ]
            if (value := missed_effect(self.probes.variables, steps, cell)) is not None:
                # The fit that the surprises lose may have a condition number of 1e6.
                value = Near(value, slack_of(value) + 1e-9)
                self.stage.measure(name, value)
                self.stage.check(EFFECT, name, value, "<", cell.gates["missed_effect"], "ours")

    def _surprises(self, step: int, before: Floats) -> Floats:
        """The judged surprises of the action that leads to a step, less their fit on the readings before it."""
        rows, coding = self.rows, self.rows.fit.linear.coding
        readings = as_numbers(self.probes.variables, before, MOST_MISSED_LABELS)
        found = _unexplained(states_in(self.steps[step - 1], "surprise"), readings)
        if not isinstance(coding, OneHot):
            return found
        taken = coding.places(rows.part, rows.kept.rows[:, rows.history + step - 1])
        return found[:, taken_widely(taken, self.starts["unit"].to_numpy(), len(coding.names), rows.cell)]


def _throughout(place: int, changes: list[list[Change]], moving: list[list[int]]) -> Summed | None:
    """What is captured of a variable over the steps at which it moves; None if it moves only at the horizon."""
    if not any(place in places for places in moving[:-1]):
        return None
    return Change.summed([step[place] for step, places in zip(changes, moving, strict=True) if place in places])


def _unexplained(surprises: Floats, readings: Floats) -> Floats:
    """The surprises less their least-squares fit on the readings, where there are rows enough for one."""
    design = np.column_stack([np.ones(len(readings)), readings])
    if len(design) < 4 * design.shape[1]:
        return surprises
    return surprises - design @ np.linalg.lstsq(design, surprises, rcond=1e-6)[0]


ROLLOUT = Method(_RULES, (TEST,), SHARED_GATES | INFORMATIVE_GATES | STATE_GATES, _stages)
