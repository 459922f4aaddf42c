"""Samples of steps that are small enough to refit many times."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latentcert.dynamics.forest import Moves, take
from latentcert.numerics.norms import norms
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Array, Floats

MOST_ROWS = 2_000
"""Of one action in one part. Diagnostics take an even sample of more."""


@dataclass(frozen=True)
class Steps:
    """A sample of one action's steps, in memory."""

    before: Floats
    after: Floats
    inputs: Floats | None
    rows: Array
    """(steps, 2): where they lie in their part."""

    @classmethod
    def of(cls, array: Array, moves: Moves, most: int = MOST_ROWS) -> "Steps":
        moves = moves[evenly_spaced(len(moves), most)]
        return cls(take(array, moves.start), take(array, moves.target), moves.all_inputs, moves.rows[:, [0, -1]])

    @classmethod
    def joined(cls, each: Sequence["Steps"]) -> "Steps":
        inputs = [steps.inputs for steps in each if steps.inputs is not None]
        before, after, rows = (np.concatenate([getattr(s, name) for s in each]) for name in ("before", "after", "rows"))
        return cls(before, after, np.concatenate(inputs) if inputs else None, rows)

    def __len__(self) -> int:
        return len(self.before)

    def __getitem__(self, which: slice | Array) -> "Steps":
        return Steps(
            self.before[which], self.after[which], None if self.inputs is None else self.inputs[which], self.rows[which]
        )

    @property
    def moved(self) -> Floats:
        return norms(self.after - self.before)

    def stacked(self) -> tuple[Floats, Moves]:
        """As an array of their own, with walks that point into it."""
        rows = np.arange(2 * len(self)).reshape(2, -1).T
        return np.vstack([self.before, self.after]), Moves(rows, None if self.inputs is None else self.inputs[:, None])


ByAction = Mapping[str, Steps]
