"""A held part's starts, and the tables of evidence that take no prediction: `probe`, `overlap` and `starts`."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.audit.blocks import small_blocks
from latentcert.audit.cell import Cell
from latentcert.audit.columns import as_frame
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Walks
from latentcert.audit.held import Held
from latentcert.audit.rollout.coordinates import Frames
from latentcert.audit.rollout.fit import Fit, has_readout
from latentcert.audit.rollout.linear import Rolled
from latentcert.audit.rollout.readings import Bounded, possible, read
from latentcert.audit.rollout.windows import repeats, starts, windows
from latentcert.audit.state.by_variable import ByVariable
from latentcert.audit.state.overlap import MOST_STARTS, Matching, surprises
from latentcert.checks.arrays import Array, Floats

Table = dict[str, Array | Bounded]


class Rows:
    """Each table is the stored one if it agrees with ours, and else ours."""

    def __init__(self, cell: Cell, fit: Fit, held: Held) -> None:
        self.cell, self.fit, self.held, self.part, self.train = cell, fit, held, held.part, held.known[0]
        self.history, self.horizon = cell.protocol["history"], cell.protocol["horizon"]
        self.frames = Frames(self.part.site(fit.site), fit.projection)
        self.pool, every = (starts(part, self.history + self.horizon, MOST_STARTS) for part in (self.train, self.part))
        self.kept = every[~repeats(self.part, every, self.train, fit.site, self.history)]
        self.repeats = len(every) - len(self.kept)
        self.settled: set[str] = set()
        self.blur = 1e-12 * fit.linear.size
        """How far rounding could move a true frame's coordinates."""

    def settle(self, name: str, columns: Table) -> pl.DataFrame:
        mine = as_frame({key: each.values if isinstance(each, Bounded) else each for key, each in columns.items()})
        slack = as_frame({key: each.slack for key, each in columns.items() if isinstance(each, Bounded)})
        self.settled.add(name)
        return self.held.settle(name, mine, {column.name: column.to_numpy() for column in slack})

    def about(self, name: str) -> Findings:
        return self.held.here.about(f"table {self.held.prefix}{name}")

    def taken(self, name: str, column: str, count: int) -> Array:
        """A whole column that came of the user's code."""
        found = self.held.stored(name, column, slice(0, count))
        if found is None:
            raise self.about(name).fatal(f"does not hold {count} rows of the column {column}")
        return found

    def taken_readings(self, probes: ByVariable, name: str, column: str, count: int, predicted: bool) -> Floats:
        found = self.taken(name, column, count).astype(np.float64)
        if found.shape != (count, len(probes.variables)) or not possible(probes.variables, found, predicted):
            raise self.about(name).fatal(f"the columns {column} do not hold readings of the variables")
        return found

    def states(self, probes: ByVariable, rows: Array) -> Bounded:
        return Bounded.within(probes.states(self.part)[rows], 1e-12)

    def read(self, probes: ByVariable, kind: str, name: str, column: str, rows: Array) -> Bounded:
        """The readings of true windows, by the probe of that kind."""
        if has_readout(self.cell) and kind != "permuted":
            return Bounded.within(self.taken_readings(probes, name, column, len(rows), predicted=False))
        reader = probes.readers[kind]
        return Bounded.joined(
            read(reader, points, self.blur, self.held.stored(name, column, block))
            for block, points in self.frames.windows(rows).blocks(len(reader.bias))
        )

    def probe(self, probes: ByVariable) -> pl.DataFrame:
        walks = windows(self.part, self.history)
        if not len(walks):
            return self.settle("probe", {})
        return self.settle(
            "probe",
            {
                "row": walks.end,
                "unit": self.part.unit[walks.end],
                "state": self.states(probes, walks.end),
                "read": self.read(probes, "true", "probe", "read", walks.rows),
                "permuted_read": self.read(probes, "permuted", "probe", "permuted_read", walks.rows),
            },
        )

    def _matching(self, probes: ByVariable, held: Array, pool: Array) -> Matching:
        """Of steps, each a line of its two rows."""
        states = probes.states(self.part)[held[:, 0]], probes.states(self.train)[pool[:, 0]]
        coding = self.fit.linear.coding
        actions = coding(self.part, held[:, 1]), coding(self.train, pool[:, 1])
        return Matching(probes.variables, states, actions, self.cell.seed)

    def overlap(self, probes: ByVariable) -> pl.DataFrame:
        held, pool = (windows(part, 2, MOST_STARTS) for part in (self.part, self.train))
        found, slack = self._matching(probes, held.rows, pool.rows).distances()
        columns: Table = {"row": held.end, "unit": self.part.unit[held.source]}
        return self.settle("overlap", columns | {name: Bounded(found[name], slack[name]) for name in found})

    def surprises(self) -> Bounded:
        """Of each kept start's actions to come, by start and then step."""
        coding, history = self.fit.linear.coding, self.history
        before = sliding_window_view(self.kept.rows[:, :-1], history, axis=1).reshape(-1, history)
        points = self.frames.windows(before), self.fit.known.windows(self.pool.rows[:, :history])
        actions = coding(self.part, self.kept.rows[:, history:].ravel()), coding(self.train, self.pool.rows[:, history])
        return Bounded.within(*surprises(points, actions, self.held.stored("steps", "surprise", slice(0, len(before)))))

    def starts(self) -> tuple[pl.DataFrame, Walks | None]:
        """Also gives each start's matched one, where there is a state."""
        probes, contexts = self.fit.probes, self.kept.rows[:, : self.history]
        columns: Table = {"row": contexts[:, -1], "unit": self.part.unit[contexts[:, -1]]}
        if probes is None:
            return self.settle("starts", columns), None
        first = slice(self.history - 1, self.history + 1)
        matching = self._matching(probes, self.kept.rows[:, first], self.pool.rows[:, first])
        matched = self.pool[matching.matched]
        columns |= {
            "matched_row": matched.end,
            "state": self.states(probes, contexts[:, -1]),
            "true_read": self.read(probes, "reader", "starts", "true_read", contexts),
        }
        return self.settle("starts", columns), matched

    def blocks(self, count: int, times: int = 1) -> Iterator[slice]:
        """Of starts, each of which is rolled out that many times."""
        probes, linear = self.fit.probes, self.fit.linear
        width = max(self.history * self.frames.width, len(linear.maps), len(probes.reader.bias) if probes else 0)
        return small_blocks(count, times * (self.history + self.horizon) * width)

    def roll(self, own: Walks, other: Walks | None = None) -> Rolled:
        """The linear dynamics from these starts, under their own actions or those of other starts, of the pool."""
        linear = self.fit.linear
        actions = linear.coding(self.part, own.rows[:, 1:])
        if other is not None:
            actions[:, self.history - 1 :] = linear.coding(self.train, other.rows[:, self.history :])
        return linear.roll(self.frames[own.rows[:, : self.history]], actions)
