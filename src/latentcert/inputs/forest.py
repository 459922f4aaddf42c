"""The dataset of trajectories: observations that form trees, with a representation at each site."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json, Rows, norms
from latentcert.checks.spectrum import Matrix
from latentcert.errors import InputError, suggestion
from latentcert.inputs.state import State, state_columns

CONTINUOUS = "all"
"""The one key under which steps with continuous actions are pooled."""
SCAFFOLD = "tag_scaffold"
"""Rows with a value in this column are prompts that undo an action. Only `inverse` uses them."""
REWARD, TERMINATED = "reward", "terminated"
"""Optional columns: the reward for arriving at a row, null at a root; and whether the world ended the episode there."""
MOST_ACTIONS, MOST_STATES = 256, 20_000
Word = tuple[str, ...]
"""A sequence of actions, by their labels."""

_LASTING_STEPS = 4
_BETWEEN_LABELS = "\x1f"


@dataclass(frozen=True)
class Moves:
    """A set of walks of one length from ancestors to descendants in a forest, as row numbers."""

    rows: Array
    """(walks, length + 1): each walk's start, then the row after each of its actions."""
    inputs: Floats | None = None
    """The actions along each walk, (walks, length, components), if they are continuous."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | Array) -> Self:
        return type(self)(self.rows[which], None if self.inputs is None else self.inputs[which])

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        """Concatenate several sets of walks of the same length."""
        inputs = [moves.inputs for moves in each if moves.inputs is not None]
        return cls(np.concatenate([moves.rows for moves in each]), np.concatenate(inputs) if inputs else None)

    @property
    def start(self) -> Array:
        """The row at which each walk starts."""
        return self.rows[:, 0]

    @property
    def target(self) -> Array:
        """The row at which each walk ends."""
        return self.rows[:, -1]

    def input(self, step: int) -> Floats | None:
        """Each walk's continuous action at one step, (walks, components). None for discrete actions."""
        return None if self.inputs is None else self.inputs[:, step]

    @property
    def all_inputs(self) -> Floats | None:
        """Each walk's continuous actions end to end, (walks, length × components). None for discrete actions."""
        return None if self.inputs is None else self.inputs.reshape(len(self), -1)


class Forest:
    """One split of a dataset of trajectories: a table of observations, and their representations at each site.

    The table's `parent` is a row number, or −1 for a root. With `roots_only`, walks start at roots alone.
    """

    def __init__(self, bundle: Bundle, roots_only: bool) -> None:
        self.bundle = bundle
        self.roots_only = roots_only
        self.table = bundle.tables["observations"]
        self.sites: list[str] = bundle.facts["sites"]
        self.parent: Array = self.table["parent"].to_numpy()
        self._action_codes: dict[tuple[str, ...], Array] = {}
        self._walks: dict[tuple[int, bool], dict[Word, Moves]] = {}

    def __len__(self) -> int:
        return self.table.height

    def has(self, column: str) -> bool:
        """Whether the table of observations has a column of this name."""
        return column in self.table.columns

    def at(self, site: str) -> Array:
        """The representations at a site, (rows, width)."""
        return self.bundle.arrays[f"site/{site}"]

    def rounding(self, site: str, norm: float) -> float:
        """The size of the rounding error that a site's stored dtype puts on a representation of this norm."""
        return self.bundle.facts["precision"][site] / 2 * norm

    def numbers(self, prefix: str) -> Floats | None:
        """The columns that start with `prefix` as one array, in the order of their names. None if there are none."""
        names = sorted(name for name in self.table.columns if name.startswith(prefix))
        return np.column_stack([self.table[name].to_numpy() for name in names]) if names else None

    @cached_property
    def inputs(self) -> Floats | None:
        """The continuous action that led to each row, (rows, components). None if the actions are labels."""
        return self.numbers("action_")

    @property
    def combinations(self) -> Mapping[str, Mapping[str, str]]:
        """For actions with arguments, the values by name of every label in any split. Otherwise empty."""
        return self.bundle.facts.get("combinations", {})

    @cached_property
    def units(self) -> Array:
        """Each row's independent unit, such as its episode, numbered from 1 in the order of the units' names."""
        return self.table["unit"].rank("dense").to_numpy().astype(np.int64)

    @cached_property
    def ordinary(self) -> Array:
        """Which rows are ordinary observations, and not prompts that undo an action."""
        return self.table[SCAFFOLD].is_null().to_numpy() if self.has(SCAFFOLD) else np.ones(len(self), bool)

    @cached_property
    def label(self) -> pl.Series | None:
        """Each row's whole state joined into one label. None unless all its variables are labels."""
        states = self.table.select(state_columns(self.table))
        if set(states.dtypes) != {pl.String}:
            return None
        return states.select(pl.concat_str(pl.all(), separator=_BETWEEN_LABELS)).to_series()

    def states(self, labels: Sequence[str]) -> Array | None:
        """Each row's whole state: its label's index in `labels` (−1 if absent), or (rows, k) if all are numbers.

        None if there is no state, if it mixes labels and numbers, or if it is labels and `labels` is empty.
        """
        if self.label is not None:
            return _codes(self.label, labels) if labels else None
        return None if pl.String in self.table.select(state_columns(self.table)).dtypes else self.numbers("state_")

    def action_codes(self, names: tuple[str, ...]) -> Array:
        """Each row's discrete action as its index in `names`, or −1. Cached, since every batch asks for it."""
        if names not in self._action_codes:
            self._action_codes[names] = self.codes("action", names)
        return self._action_codes[names]

    def fitted_state(self, rows: Array) -> State | None:
        """Describe the state's variables from these training rows and the forest's walks. None if there is no state."""
        steps = self.ordinary_walks(1)
        candidates = map(self.ordinary_walks, range(_LASTING_STEPS, 1, -1))
        longer = next(filter(len, candidates), steps[:0])
        return State.of(self.table, rows, steps, longer, self.bundle.facts.get("names", {}))

    def gated_variables(self, state: State, truth: Floats) -> Array:
        """Which state variables the checks must judge: those that change in training or in this forest's steps.

        `truth` holds the encoded true state of each row.
        """
        steps = self.ordinary_walks(1)
        return state.changing(truth[steps[:, 0]], truth[steps[:, 1]])

    def ordinary_walks(self, length: int) -> Array:
        """The rows of every walk of `length` steps through ordinary rows, (walks, length + 1), ordered by last row."""
        rows = self.lineage(np.flatnonzero(self.ordinary), length)
        return rows[self.ordinary[rows].all(axis=1)]

    def codes(self, column: str, names: Sequence[str]) -> Array:
        """Each row's value in a text column as its index in `names`, or −1."""
        return _codes(self.table[column], names)

    def depths(self, most: int) -> Array:
        """How many actions lie between each row and its root, counted up to `most`."""
        depths, above = np.zeros(len(self), np.int64), self.parent
        for _ in range(most):
            depths += above >= 0
            above = np.where(above >= 0, self.parent[above], -1)
        return depths

    def lineage(self, targets: Array, length: int) -> Array:
        """Each target row with its `length` nearest ancestors, oldest first. Targets with fewer are left out."""
        rows = targets[:, None]
        for _ in range(length):
            rows = np.column_stack([self.parent[rows[:, 0]], rows])
            rows = rows[rows[:, 0] >= 0]
        return rows

    def walks(self, length: int, anywhere: bool = False) -> dict[Word, Moves]:
        """The walks of `length` steps, grouped by their actions in sorted order. `anywhere` lifts `roots_only`."""
        from_roots = self.roots_only and not anywhere
        if (length, from_roots) not in self._walks:
            rows = self.ordinary_walks(length)
            self._walks[length, from_roots] = self.by_word(rows[self.parent[rows[:, 0]] < 0] if from_roots else rows)
        return self._walks[length, from_roots]

    def by_word(self, rows: Array) -> dict[Word, Moves]:
        """Group walks, as rows (walks, length + 1), by their sequence of actions. Continuous ones form one group."""
        length = rows.shape[1] - 1
        if not len(rows):
            return {}
        if self.inputs is not None:
            return {(CONTINUOUS,) * length: Moves(rows, self.inputs[rows[:, 1:]])}
        names = self.action_names
        codes = self.action_codes(names)[rows[:, 1:]]
        order = np.lexsort(codes.T[::-1])
        rows, codes = rows[order], codes[order]
        firsts = [0, *(np.flatnonzero(np.diff(codes, axis=0).any(axis=1)) + 1).tolist()]
        spans = zip(codes[firsts].tolist(), itertools.pairwise([*firsts, len(rows)]), strict=True)
        return {tuple(names[code] for code in word): Moves(rows[a:b]) for word, (a, b) in spans}

    @cached_property
    def action_names(self) -> tuple[str, ...]:
        """The labels of the discrete actions that occur, sorted."""
        return tuple(self.table["action"].drop_nulls().unique().sort())

    def steps(self, anywhere: bool = False) -> dict[str, Moves]:
        """The walks of one step, grouped by their action. `anywhere` lifts `roots_only`."""
        return {word[0]: moves for word, moves in self.walks(1, anywhere).items()}

    def paths(self) -> dict[Word, Moves]:
        """The walks of two steps whose two actions differ, grouped by those actions."""
        if self.inputs is None:
            return {word: moves for word, moves in self.walks(2).items() if word[0] != word[1]}
        distinct = {word: m[(m.input(0) != m.input(1)).any(axis=1)] for word, m in self.walks(2).items()}  # type: ignore[union-attr]
        return {word: moves for word, moves in distinct.items() if len(moves)}

    def undoing(self, scaffold: str | None) -> dict[str, Moves]:
        """The steps whose prompt undoes an action in the wording named `scaffold`, grouped by action."""
        if scaffold is None or not self.has(SCAFFOLD):
            return {}
        rows = np.flatnonzero(self.table[SCAFFOLD].eq_missing(scaffold).to_numpy())
        return {word[0]: moves for word, moves in self.by_word(self.lineage(rows, 1)).items()}


def forest_part(
    observations: pl.DataFrame,
    sites: Mapping[str, Array | Rows],
    precision: Mapping[str, float],
    model: str | None = None,
    arrays: Mapping[str, Array | Rows] | None = None,
    **facts: Json,
) -> Bundle:
    """Bundle a table of observations and each site's representations as one split, which `Forest` reads.

    `model` says what made the representations, where that is known. Optional facts: `notes` for the user; `measures`,
    figures of the world's own to add to the metrics; `answers`, the names of the columns of the array `answer_logits`;
    `names`, the user's own for the state columns; `combinations`, as `Forest` gives them.
    """
    return Bundle(
        {f"site/{site}": array for site, array in sites.items()} | dict(arrays or {}),
        {"observations": observations},
        {"sites": list(sites), "precision": dict(precision), "model": model, **facts},
    )


def bare_forest(observations: pl.DataFrame, roots_only: bool = False) -> Forest:
    """A forest with no representations, for questions about the trees alone."""
    return Forest(forest_part(observations, {}, {}), roots_only)


def subforest(table: pl.DataFrame, rows: Array) -> pl.DataFrame:
    """Select whole trees from a table of observations, in the order of `rows`, and renumber their parents."""
    # The extra last entry keeps a root's −1 as it is.
    renumbered = np.full(table.height + 1, -1)
    renumbered[rows] = np.arange(len(rows))
    return table[rows].with_columns(parent=renumbered[table["parent"].to_numpy()[rows]])


def roots_and_depths(parent: Array) -> tuple[Array, Array]:
    """Each row's root, and its number of steps from that root, given each row's parent."""
    above, depths = np.where(parent < 0, np.arange(len(parent)), parent), (parent >= 0).astype(np.int64)
    # Every pass doubles the generations climbed, so a long episode takes few.
    while (parent[above] >= 0).any():
        above, depths = above[above], depths + depths[above]
    return above, depths


def leaves(parent: Array) -> Array:
    """Which rows have no child, given each row's parent."""
    return np.bincount(parent[parent >= 0], minlength=len(parent)) == 0


def runs_of(ids: Array, place: Callable[[int], str]) -> tuple[Array, Array]:
    """The episodes of a flat log, given each row's id: their ids in order, and their lengths.

    An id that returns after others is refused, and `place` names its row.
    """
    starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][: len(ids)])
    first = np.unique(ids[starts], return_index=True)[1]
    if len(again := np.setdiff1d(np.arange(len(starts)), first)):
        row = int(starts[again[0]])
        raise InputError(
            f'{place(row)}: the episode "{ids[row]}" returns after others. Give each episode an id of its own, '
            "and keep its rows together, in time order."
        )
    return ids[starts], np.diff(np.r_[starts, len(ids)])


def _codes(values: pl.Series, names: Sequence[str]) -> Array:
    """Each value's index in `names`, or −1 if it is not among them."""
    codes = values.replace_strict(names, range(len(names)), default=-1, return_dtype=pl.Int64)
    return codes.to_numpy().astype(np.int64)


def all_rows(walks: Iterable[Moves], length: int) -> Array:
    """The row numbers of several sets of walks of `length` steps, as one array (walks, length + 1)."""
    return np.concatenate([np.empty((0, length + 1), np.int64), *(moves.rows for moves in walks)])


def take(array: Array, rows: Array) -> Floats:
    """The given rows of an array, as float64."""
    return np.asarray(array[rows], np.float64)


def displacements(array: Array, moves: Moves) -> Matrix:
    """How far each walk moves the representation: the row at its end less that at its start, read in blocks."""
    return Matrix(
        len(moves), array.shape[1], lambda block: take(array, moves.target[block]) - array[moves.start[block]]
    )


def lengths(array: Array, moves: Moves) -> Floats:
    """Each walk's scale for a relative error: the larger of the norms of its net displacement and its first step."""
    walks = [moves, *([Moves(moves.rows[:, :2])] if moves.rows.shape[1] > 2 else [])]
    longest = np.zeros(len(moves))
    for matrix in (displacements(array, walk) for walk in walks):
        for block in matrix.slices():
            longest[block] = np.maximum(longest[block], norms(matrix.read(block)))
    return longest


def require_site(site: str | None, sites: Sequence[str]) -> None:
    """Refuse a `protocol.site` that is not one of the source's sites, and suggest the nearest."""
    if site is not None and site not in sites:
        raise InputError(f'protocol.site is "{site}", which the source lacks. {suggestion(site, sites)}')
