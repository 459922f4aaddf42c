"""A stored part as a forest, with its steps and paths."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.audit.inference import codes, places
from latentcert.audit.subspace import Subspace
from latentcert.checks.arrays import Array, Bundle, Floats

Word = tuple[str, ...]
CONTINUOUS = "all"


@dataclass(frozen=True)
class Walks:
    """Row numbers, one line a walk: the source, and then the row after each action."""

    rows: Array

    @property
    def source(self) -> Array:
        return self.rows[:, 0]

    @property
    def end(self) -> Array:
        return self.rows[:, -1]

    @property
    def length(self) -> int:
        return self.rows.shape[1] - 1

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | Array) -> "Walks":
        return Walks(self.rows[which])


def joined(walks: list[Walks], length: int = 1) -> Walks:
    return Walks(np.concatenate([np.empty((0, length + 1), np.int64), *(each.rows for each in walks)]))


def spread_evenly(count: int, most: int = 2000) -> Array:
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


def state_columns(table: pl.DataFrame) -> pl.DataFrame:
    names = ["state"] if "state" in table.columns else sorted(n for n in table.columns if n.startswith("state_"))
    return table.select(names)


def state_labels(table: pl.DataFrame) -> pl.Series | None:
    """Each row's state as one text, where all its variables are labels."""
    columns = state_columns(table)
    if not columns.width or any(dtype.is_numeric() for dtype in columns.dtypes):
        return None
    return columns.select(pl.concat_str(pl.all(), separator="\x1f")).to_series()


class Forest:
    def __init__(self, bundle: Bundle, labels: list[str], roots_only: bool) -> None:
        self.bundle, self.table, self.roots_only = bundle, bundle.tables["observations"], roots_only
        self.parent: Array = self.table["parent"].to_numpy()
        self.unit = codes(self.table["unit"]) + 1
        self.inputs = self._numbers("action_")
        self.variables = state_columns(self.table)
        names = state_labels(self.table)
        self.labels = places(names, labels) if labels and names is not None else None
        self.action = self.text("action") if self.inputs is None else pl.repeat(CONTINUOUS, len(self.unit), eager=True)
        self.plain: Array = self.text("tag_scaffold").is_null().to_numpy()
        self._coordinates: dict[str, Floats] = {}

    def within(self, subspaces: Mapping[str, Subspace]) -> "Forest":
        """The same part, in which each of these sites is its coordinates."""
        other = copy.copy(self)
        other._coordinates = {name: subspace.coordinates(self.site(name)) for name, subspace in subspaces.items()}
        return other

    def _numbers(self, prefix: str) -> Floats | None:
        names = sorted(name for name in self.table.columns if name.startswith(prefix))
        return self.table.select(names).to_numpy().astype(np.float64) if names else None

    def text(self, column: str) -> pl.Series:
        if column in self.table.columns:
            return self.table[column]
        return pl.repeat(None, self.table.height, dtype=pl.String, eager=True)

    def site(self, name: str) -> Array:
        return self._coordinates[name] if name in self._coordinates else self.bundle.arrays[f"site/{name}"]

    @cached_property
    def states(self) -> Array | None:
        """As one label, or as numbers in their own units."""
        return self._numbers("state_") if self.labels is None else self.labels

    def inputs_of(self, walks: Walks) -> Floats | None:
        """For continuous actions, each walk's vectors side by side."""
        return None if self.inputs is None else np.hstack([self.inputs[rows] for rows in walks.rows.T[1:]])

    @cached_property
    def depth(self) -> Array:
        # Each round doubles the reach, so a long trajectory costs a few passes, and a cycle is found.
        depth, above = (self.parent >= 0).astype(np.int64), self.parent.copy()
        for _ in range(len(depth).bit_length() + 1):
            climbing = np.flatnonzero(above >= 0)
            depth[climbing] += depth[above[climbing]]
            above[climbing] = above[above[climbing]]
        if (above >= 0).any():
            raise ValueError("the observations' parents form a cycle")
        return depth

    @cached_property
    def root(self) -> Array:
        """The row of each row's root."""
        above = np.where(self.parent < 0, np.arange(len(self.parent)), self.parent)
        for _ in range(int(self.depth.max(initial=0)).bit_length()):
            above = above[above]
        return above

    def walks(self, length: int, roots_only: bool, ends: Array | None = None) -> Walks:
        rows = [np.flatnonzero(self.plain) if ends is None else ends[self.plain[ends]]]
        for _ in range(length):
            above = self.parent[rows[0]]
            keep = (above >= 0) & self.plain[above]
            rows = [column[keep] for column in (above, *rows)]
        found = Walks(np.column_stack(rows))
        return found[self.parent[found.source] < 0] if roots_only else found

    def by_word(self, walks: Walks) -> Iterator[tuple[Word, Walks]]:
        names = pl.DataFrame({str(n): self.action.gather(rows) for n, rows in enumerate(walks.rows.T[1:])})
        groups = names.with_row_index().group_by(names.columns).agg("index").sort(names.columns)
        for word, members in zip(groups.drop("index").rows(), groups["index"], strict=True):
            yield word, walks[members.to_numpy()]

    @cached_property
    def steps(self) -> dict[str, Walks]:
        return {word[0]: walks for word, walks in self.by_word(self.walks(1, self.roots_only))}

    @cached_property
    def paths(self) -> dict[Word, Walks]:
        walks = self.walks(2, self.roots_only)
        if self.inputs is None:
            return {word: each for word, each in self.by_word(walks) if word[0] != word[1]}
        return dict(self.by_word(walks[(self.inputs[walks.rows[:, 1]] != self.inputs[walks.end]).any(axis=1)]))

    def steps_of(self, actions: list[str]) -> Walks:
        return joined([self.steps[action] for action in actions if action in self.steps])

    def paths_of(self, actions: list[str]) -> Walks:
        allowed = set(actions)
        return joined([walks for word, walks in self.paths.items() if allowed.issuperset(word)], 2)

    def undoings(self, scaffold: str | None) -> dict[str, Walks]:
        rows = np.flatnonzero(self.in_scaffold(scaffold) & (self.parent >= 0))
        return {word[0]: walks for word, walks in self.by_word(Walks(np.column_stack([self.parent[rows], rows])))}

    def in_scaffold(self, scaffold: str | None) -> Array:
        return self.text("tag_scaffold").eq_missing(scaffold).to_numpy() & ~self.plain

    @property
    def has_answers(self) -> bool:
        return "model_answer" in self.table.columns and self.text("answer").is_not_null().any()

    def accuracy(self, rows: Array) -> float | None:
        """Of the model's answers, on those of these rows that have a right one."""
        right = (self.text("model_answer") == self.text("answer")).gather(rows).drop_nulls()
        return float(right.to_numpy().mean()) if len(right) else None
