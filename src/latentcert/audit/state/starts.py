"""The starts from which a model is rolled out, with their frames and units, found afresh in a stored part."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from latentcert.audit.forest import Forest
from latentcert.checks.arrays import Array

_FEW_UNITS, _BLOCK_STRIDE = 10, 2**20


@dataclass(frozen=True)
class Starts:
    """Some starts of one part."""

    part: Forest
    rows: Array
    """For each, the rows of its context and then of each step. Past the episode's end, the last is repeated."""
    valid: Array
    """Whether each step lies within the episode: (starts, horizon)."""

    @classmethod
    def following(
        cls,
        part: Forest,
        firsts: Array,
        history: int,
        horizon: int,
        usable: Array | bool = True,
        claimed: Array | None = None,
    ) -> "Starts":
        """The starts whose first steps end in the rows `firsts`, and that go on through `usable` rows.

        Any branch may be followed, so it is the one in the `claimed` rows (starts, horizon), or else the first.
        """
        child, steps = np.full(len(part.parent), -1), np.flatnonzero(part.plain & usable & (part.parent >= 0))
        parents, first = np.unique(part.parent[steps], return_index=True)
        child[parents] = steps[first]
        rows, valid = [firsts], [np.ones(len(firsts), bool)]
        for _ in range(history):
            rows.insert(0, part.parent[rows[0]])
        for step in range(1, horizon):
            after = child[rows[-1]]
            if claimed is not None and len(claimed) == len(firsts):
                named = claimed[:, step].clip(0, len(child) - 1)
                after = np.where(np.isin(named, steps) & (part.parent[named] == rows[-1]), named, after)
            valid.append(after >= 0)
            rows.append(np.where(valid[-1], after, rows[-1]))
        return cls(part, np.column_stack(rows), np.column_stack(valid))

    def __len__(self) -> int:
        """The number of starts."""
        return len(self.rows)

    def __getitem__(self, which: slice | Array) -> "Starts":
        """The starts that a slice, a mask or an index picks."""
        return Starts(self.part, self.rows[which], self.valid[which])

    @property
    def path(self) -> Array:
        """Each start's own row, and then that of each step."""
        return self.rows[:, -self.valid.shape[1] - 1 :]

    @property
    def units(self) -> Array:
        """Each start's unit within its part."""
        return units_of(self.part, self.valid.shape[1])[self.path[:, 0]]


def units_of(part: Forest, horizon: int) -> Array:
    """Each row's unit. A part of a few long episodes is cut into blocks by depth."""
    count = len(np.unique(part.unit))
    if count >= _FEW_UNITS or count != np.sum(part.parent < 0):
        return part.unit
    return part.unit * _BLOCK_STRIDE + part.depth // max(25, 2 * horizon, len(part.unit) // 200)


def branches(part: Forest) -> bool:
    """Whether any row of a part has several children."""
    return bool(np.bincount(part.parent[part.parent >= 0], minlength=1).max() > 1)


def share_of(most: int, part: Forest, parts: Iterable[Forest]) -> int:
    """How many starts a part gives at most, where these `parts` share a bound by their rows."""
    return most * len(part.parent) // sum(len(each.parent) for each in parts) + 1


def most_starts(horizon: int, columns: int) -> int:
    """How many held-out starts are taken at most, for a state of that many columns."""
    return int(np.clip(1_500_000 // (horizon * columns), 400, 2400))
