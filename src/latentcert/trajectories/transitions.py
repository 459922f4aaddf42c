"""The one form in which episodes are judged: starts, each with the frames before it and those that follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.forest import Forest

LAGS = 3
"""How many earlier actions a learner is shown."""


@dataclass(frozen=True)
class Transitions:
    """Windows of one split's episodes, as row numbers of its forest. There is one for each step of the log."""

    forest: Forest
    context: Array
    """(starts, history): the frames that a model sees. The last is the start."""
    future: Array
    """(starts, horizon): the frames that follow. Past the end of an episode, its last frame is repeated."""
    valid: Array
    """(starts, horizon): whether each of those frames is real."""

    @classmethod
    def of(
        cls,
        forest: Forest,
        history: int,
        horizon: int,
        most: int,
        usable: Array | None = None,
        first: Array | None = None,
    ) -> Self:
        """At most `most` windows of a forest, spread evenly. Where it branches, each goes on down one branch.

        A window ends before a row that is not `usable`, and its first step leads to a row that `first` marks.
        """
        parent = forest.parent
        usable = forest.ordinary & (parent >= 0) & (True if usable is None else usable)
        ends = np.flatnonzero(usable & (True if first is None else first))
        ends = ends[parent[parent[ends]] < 0] if forest.roots_only else ends
        lineage = forest.lineage(ends, history)
        lineage = lineage[evenly_spaced(len(lineage), most)]
        # Any one child serves, so long as the choice does not follow the order of the actions' names.
        children, next_row = np.random.default_rng(0).permutation(np.flatnonzero(usable)), np.full(len(parent), -1)
        next_row[parent[children]] = children
        future, valid = [lineage[:, -1]], [np.ones(len(lineage), bool)]
        for _ in range(horizon - 1):
            valid.append(next_row[future[-1]] >= 0)
            future.append(np.where(valid[-1], next_row[future[-1]], future[-1]))
        return cls(forest, lineage[:, :-1], np.column_stack(future), np.column_stack(valid))

    def __len__(self) -> int:
        return len(self.context)

    def __getitem__(self, which: slice | Array) -> Self:
        return replace(self, context=self.context[which], future=self.future[which], valid=self.valid[which])

    @property
    def start(self) -> Array:
        """The row of each start."""
        return self.context[:, -1]

    @property
    def rows(self) -> Array:
        """(starts, history + horizon): the context and then the future."""
        return np.hstack([self.context, self.future])

    @property
    def earlier(self) -> Array:
        """(starts, LAGS): the rows up to each start, oldest first. Before an episode's first, that one is repeated."""
        rows = [self.start]
        for _ in range(LAGS - 1):
            above = self.forest.parent[rows[0]]
            rows.insert(0, np.where(above >= 0, above, rows[0]))
        return np.column_stack(rows)


@dataclass(frozen=True)
class ActionCode:
    """Actions as numbers: a label is one-hot, and components are standardised."""

    names: tuple[str, ...]
    """The labels. Empty for continuous actions."""
    mean: Floats
    scale: Floats
    combinations: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For actions with arguments, each label's values by name."""

    @classmethod
    def of(cls, forest: Forest, rows: Array) -> Self:
        """The code of the actions that led to these training rows."""
        if forest.inputs is None:
            names = tuple(forest.table["action"].gather(rows).drop_nulls().unique().sort())
            return cls(names, np.zeros(0), np.zeros(0), forest.combinations)
        taken = forest.inputs[rows]
        return cls((), taken.mean(axis=0), np.where(np.ptp(taken, axis=0) > 0, taken.std(axis=0), 1.0))

    def __call__(self, actions: Array) -> Floats:
        """Code labels (...) or components (..., components). A root's missing action, or a new label, is all zeros."""
        if not self.names:
            return np.nan_to_num((actions - self.mean) / self.scale)
        return (actions[..., None] == np.array(self.names, object)).astype(np.float64)

    def clauses(self) -> dict[str, Array]:
        """What may be said of a label, such as `"verb" is "pour"`, with a mask of the labels of which it is true."""
        if not self.combinations:
            return {f'the action is "{name}"': np.array(self.names) == name for name in self.names}
        own = [self.combinations[name] for name in self.names]
        values = sorted({value for each in own for value in each.items()})
        return {f'"{key}" is "{text}"': np.array([each.get(key) == text for each in own]) for key, text in values}

    def decode(self, coded: Floats) -> Array:
        """The actions that these codes stand for."""
        return np.array(self.names, object)[coded.argmax(axis=-1)] if self.names else coded * self.scale + self.mean


def actions_at(forest: Forest, rows: Array) -> Array:
    """The actions that led to these rows: labels in the rows' shape, or numbers with an axis of components."""
    if forest.inputs is not None:
        return forest.inputs[rows]
    return forest.table["action"].gather(rows.ravel()).to_numpy().reshape(rows.shape)
