"""Holds a planning cell's problems to the stored log, and recomputes each attempt's outcome from its path."""

from collections import Counter

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.forest import Forest, Held
from latentcert.audit.state.starts import units_of
from latentcert.audit.state.variables import Variable
from latentcert.checks.arrays import Array, Floats

PLANNERS = ("model", "reference", "blind")
_BEYOND = 0.05


class Problems:
    """The problems of a held part, with the three planners' paths on each."""

    def __init__(self, cell: Cell, held: Held, variables: list[Variable]) -> None:
        """Reads the evidence. `variables` are the state's, as train describes them."""
        self.cell, self.held, self.table = cell, held, held.required("problems")
        self.horizon, self.tolerance = cell.protocol["horizon"], cell.protocol["tolerance"]
        named = {each.name: each for each in variables}
        self.goal = [named[name] for name in cell.protocol["goal"]]
        self.shape = (self.table.height, len(self.goal) or 1)
        self.targets, self.periods = held.array("targets", self.shape), held.array("periods", (len(self.goal),))
        steps = (self.shape[0], 2 * self.horizon + 1, self.shape[1])
        self.paths = {planner: held.array(f"{planner}/paths", steps) for planner in PLANNERS}
        for each, period in zip(self.goal, self.periods, strict=True):
            possible = (0,) if each.labels else (0, 2 * np.pi, 360)
            held.here.require(period in possible, f'periods: {period} is no whole turn of "{each.name}"')

    def distance(self, first: Floats, second: Floats) -> Floats:
        """The distances between results, which lie along the last axis. From NaN it is NaN."""
        gaps = np.abs(first - second)
        for place, (each, period) in enumerate(zip(self.goal, self.periods, strict=True)):
            gap = gaps[..., place]
            if period:
                gaps[..., place] = np.minimum(gap % period, period - gap % period)
            elif _is_text(each):
                gaps[..., place] = 2 * self.tolerance * np.sign(gap)
        return np.linalg.norm(gaps, axis=-1)

    def require(self, holds: Array, text: str) -> None:
        """Faults the problems of which something does not hold."""
        if not holds.all():
            self.held.here.fault(
                f'{text}, in {np.sum(~holds)} problems, first "{self.table["id"][int(holds.argmin())]}"'
            )

    def outcomes(self, units: Array) -> pl.DataFrame:
        """Recomputes the table `problems` from the paths, given each problem's unit."""
        lost = self.table["lost"].to_numpy()
        found = {planner: self._outcome(planner, lost & (planner == "model")) for planner in PLANNERS}
        found["model"] = np.where(lost, np.min(list(found.values()), axis=0), found["model"])
        return self.held.settle_columns(
            "problems", {"id": self.table["id"].to_numpy(), "unit": units, "lost": lost} | found
        )

    def _outcome(self, planner: str, lost: Array) -> Floats:
        """One planner's outcomes, after a check that its attempts begin and end where they must."""
        path, name, last = self.paths[planner], f"{self.held.prefix}{planner}/paths", 2 * self.horizon
        lengths = self.held.array(f"{planner}/lengths", self.shape[:1]).astype(np.int64)
        ended = np.take_along_axis(path, np.minimum(np.arange(last + 1), lengths[:, None])[..., None], axis=1)
        self.require((path == ended).all(axis=(1, 2)), f"{name} moves after the attempt's end")
        start = self.paths["blind"][:, 0] if self.goal else 0.0
        self.require((path[:, 0] == start).all(axis=1), f"{name} does not begin at the problem's start")
        due, outcome = np.full(len(path), last), path[:, -1, 0]
        if self.goal:
            near = self.distance(path, self.targets[:, None]) <= self.tolerance
            self.require(~near[:, 0], f"{name} begins within the tolerance of its goal")
            due, outcome = np.where(near.any(axis=1), near.argmax(axis=1), last), 1.0 * near.any(axis=1)
        may_end = is_simulated(self.cell) or _terminated(self.held.known[0]).any()
        in_time = (lengths >= 0) & (lengths <= due) & ((lengths == due) | lost | may_end)
        self.require(in_time, f"{name} does not end at its goal or its last step")
        return outcome

    def twin(self, planner: str) -> Floats:
        """The twin's two results for each of a planner's attempts, which must be NaN where it left the log's range."""
        name, train = f"stand_in/twin/{planner}", self.held.known[0]
        found = self.held.array(name, (self.shape[0], 2, self.shape[1]), nan=True)
        if train.inputs is not None:
            logged, steps = train.inputs[train.parent >= 0], np.arange(2 * self.horizon)
            low, high = logged.min(axis=0), logged.max(axis=0)
            margin = _BEYOND * (high - low) + 1e-6 * np.abs(logged).max(axis=0)
            actions = self.held.array(f"{planner}/actions", (len(found), len(steps), len(low)), nan=True)
            taken = steps < self.held.array(f"{planner}/lengths", self.shape[:1])[:, None]
            left = (((actions < low - margin) | (actions > high + margin)).any(axis=2) & taken).any(axis=1)
            text = f"{self.held.prefix}{name} has a result for an action beyond the log's"
            self.require(~left | np.isnan(found).all(axis=(1, 2)), text)
        return found

    def hold_to_the_log(self) -> Array:
        """Holds the problems to the part's windows, and returns their units."""
        part, count = self.held.part, self.table.height
        ids = part.table["id"]
        rows = self.table["id"].replace_strict(ids, np.arange(len(ids)), default=-1).to_numpy()
        starts, ends, earned = windows_of(self.cell, part)
        results = self._results(ends) if self.goal else earned[:, None]
        mine = np.isin(starts, rows)
        # In a tree a start has several windows, and any of them will do.
        pairs = pl.DataFrame({"row": rows}).with_row_index("problem")
        pairs = pairs.join(pl.DataFrame({"row": starts[mine], "window": np.flatnonzero(mine)}), on="row")
        problem, window = pairs["problem"].to_numpy(), pairs["window"].to_numpy()
        slack, uses = 1e-6 * np.abs(results).max(axis=0, initial=0), Counter(rows)
        same = (np.abs(self.targets[problem] - results[window]) <= slack).all(axis=1)
        with self.held.here.verifying("Problems whose start and target are those of the stored rows: {}.", count):
            once = np.bincount(problem, minlength=count) >= [uses[row] for row in rows]
            self.require(once, "the id starts no window of the log, or is repeated")
            self.require(np.isin(np.arange(count), problem[same]), "the target is not the logged plan's result")
            if self.goal:
                gaps = np.abs(self.paths["blind"][:, 0] - self._results(rows))
                self.require((gaps <= slack).all(axis=1), "the start is not the logged state")
        return units_of(part, self.horizon)[rows]

    def _results(self, rows: Array) -> Floats:
        """The goal's variables in these rows of the part."""
        part = self.held.part
        columns = [each.values(part) if _is_text(each) else part.variables[each.name].cast(float) for each in self.goal]
        return np.column_stack(columns)[rows]


def is_simulated(cell: Cell) -> bool:
    """Whether the loop was closed in the user's simulator."""
    return "simulator" in cell.identity["inputs"]


def windows_of(cell: Cell, part: Forest) -> tuple[Array, Array, Floats]:
    """The start row, the end row and the summed reward of each window of a part that could be a problem."""
    protocol, found = cell.protocol, []
    rewards, cut = part.text("reward").cast(float).to_numpy(), _terminated(part) & (not protocol["goal"])
    starts = ends = np.arange(len(part.parent))
    earned = np.zeros(len(ends))
    for step in range(1, protocol["horizon"] + 1):
        keep = part.depth[starts] >= protocol["history"]
        starts, ends, earned = part.parent[starts][keep], ends[keep], (earned + rewards[starts])[keep]
        whole = cut[ends] | (step == protocol["horizon"])
        found.append((starts[whole], ends[whole], earned[whole]))
    starts, ends, earned = map(np.concatenate, zip(*found, strict=True))
    return starts, ends, earned


def _terminated(part: Forest) -> Array:
    """Whether the world ended an episode in each row."""
    return part.text("terminated").cast(int).fill_null(0).to_numpy() > 0


def _is_text(variable: Variable) -> bool:
    """Whether a variable is a label, and some training label is no whole number."""
    return any(not label.removeprefix("-").isdecimal() for label in variable.labels or ())
