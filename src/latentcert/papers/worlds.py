"""Finite worlds, built in or from a user's table, and their trees of one and two actions."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self, TypeVar

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, suggestion
from latentcert.inputs.observations import Observations
from latentcert.inputs.tables.table import Table, read_table
from latentcert.trajectories.closure.settings import ClosureProtocol
from latentcert.trajectories.closure.source import require_known

T = TypeVar("T")
_MODULUS = 11
NO_ACTION = -1
"""Stands for an action's number where there is none."""

_COLUMNS = ("state", "action", "next_state")
# The least leaves states to fit on, to select on and to hold out. Every pair of actions gets a map of its own.
_SIZES = {"states": (6, 4_096), "actions": (2, 64)}


@dataclass(frozen=True, eq=False)
class World:
    """A finite set of named states, and actions that each take every state to one next state."""

    states: tuple[str, ...]
    actions: tuple[str, ...]
    table: Array
    """(states, actions): the state that each action leads to."""

    @classmethod
    def of(cls, states: Sequence[T], name: Callable[[T], str], actions: Mapping[str, Callable[[T], T]]) -> Self:
        """Build a world from its states, a function that names them, and each action as a function on states."""
        index = {state: number for number, state in enumerate(states)}
        table = np.array([[index[act(state)] for act in actions.values()] for state in states])
        return cls(tuple(map(name, states)), tuple(actions), table)

    def after(self, starts: Array, words: Array) -> Array:
        """The state in which each word ends. starts (n,), words (n, length) → (n,)"""
        for actions in words.T:
            starts = self.table[starts, actions]
        return starts

    def commuting(self) -> list[list[str]]:
        """The names of each pair of actions whose two orders end alike from every state."""
        return [
            [self.actions[a], self.actions[b]]
            for a, b in itertools.combinations(range(len(self.actions)), 2)
            if np.array_equal(self.table[self.table[:, a], b], self.table[self.table[:, b], a])
        ]

    def undoing(self) -> Array:
        """For each action, the number of the first action that undoes it, or `NO_ACTION`."""
        stay = np.arange(len(self.states))[:, None]
        undoes = np.array([(self.table[ends] == stay).all(axis=0) for ends in self.table.T])
        return np.where(undoes.any(axis=1), undoes.argmax(axis=1), NO_ACTION)

    def inverses(self) -> dict[str, str]:
        """The name of each action that can be undone → the name of the action that undoes it."""
        return {self.actions[a]: self.actions[b] for a, b in enumerate(self.undoing()) if b != NO_ACTION}


@cache
def symmetric(size: int) -> World:
    """The world of the permutations of `size` items, named by their digits, in which each action swaps two places."""

    def swap(i: int, j: int) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        """The action that exchanges the items at places i and j."""
        return lambda order: tuple(order[{i: j, j: i}.get(place, place)] for place in range(size))

    swaps = {f"swap_{i + 1}{j + 1}": swap(i, j) for i, j in itertools.combinations(range(size), 2)}
    return World.of(list(itertools.permutations(range(size))), lambda order: "".join(str(i + 1) for i in order), swaps)


@cache
def lattice() -> World:
    """The world of the points of Z11², under four translations, a swap, a negation and four shears."""

    def affine(
        xx: int, xy: int, yx: int, yy: int, dx: int = 0, dy: int = 0
    ) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        """The action that takes a point through a 2 × 2 matrix and then shifts it, modulo `_MODULUS`."""
        return lambda p: ((xx * p[0] + xy * p[1] + dx) % _MODULUS, (yx * p[0] + yy * p[1] + dy) % _MODULUS)

    actions = {"swap": affine(0, 1, 1, 0), "negate": affine(-1, 0, 0, -1)}
    for name, sign in (("plus", 1), ("minus", -1)):
        actions |= {
            f"x_{name}_1": affine(1, 0, 0, 1, dx=sign),
            f"y_{name}_1": affine(1, 0, 0, 1, dy=sign),
            f"x_{name}_y": affine(1, sign, 0, 1),
            f"y_{name}_x": affine(1, 0, sign, 1),
        }
    points = list(itertools.product(range(_MODULUS), repeat=2))
    return World.of(points, lambda p: f"x{p[0]}y{p[1]}", dict(sorted(actions.items())))


WORLDS: dict[str, Callable[[], World]] = {
    "s4": lambda: symmetric(4),
    "s5": lambda: symmetric(5),
    "z11": lattice,
}


def read_world(origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None) -> World:
    """Read a world from a table of `state`, `action` and `next_state`, which must have every state and action.

    States and actions are sorted by name, so that the order of the rows changes nothing.
    """
    table = read_table(origin, name, expected=_COLUMNS, columns=columns, encoding=encoding)
    table.require(*_COLUMNS)
    _, action, _ = (table.text(column, required=True) for column in _COLUMNS)
    state, target = table.ids("state", "next_state")
    states, actions = state.unique().sort().to_list(), action.unique().sort().to_list()
    if len(unknown := (~target.is_in(states).fill_null(False)).arg_true()):
        row = unknown[0]
        written = table.text("next_state")[row]
        raise InputError(
            f'{table.place(row)}: the next_state "{written}" is an unknown state: no row starts from it. '
            f"{suggestion(written, states)} Correct it, or add that state's rows."
        )
    _require_function(table, pl.DataFrame({"state": state, "action": action, "target": target}))
    for (kind, (least, most)), names in zip(_SIZES.items(), (states, actions), strict=True):
        if not least <= len(names) <= most:
            raise InputError(f"{name} has {len(names):,} {kind}. Give a world with {least} to {most:,}.")

    transitions = np.full((len(states), len(actions)), -1, np.int64)
    source, move, end = (
        cells.replace_strict(names, range(len(names))).to_numpy()
        for cells, names in ((state, states), (action, actions), (target, states))
    )
    transitions[source, move] = end
    if len(gaps := np.argwhere(transitions < 0)):
        raise InputError(
            f'{name} is incomplete: no row says where the action "{actions[gaps[0, 1]]}" leads from the state '
            f'"{states[gaps[0, 0]]}" ({len(gaps):,} of {transitions.size:,} rows are missing). Add a row for every '
            "state and action; where an action does nothing, repeat the state as its next_state."
        )
    return World(tuple(states), tuple(actions), transitions)


def _require_function(table: Table, rows: pl.DataFrame) -> None:
    """Refuse a table in which one action leads from one state to two different states."""
    rows = rows.with_row_index("first").with_columns(
        pl.col("first").first().over("state", "action"), earlier=pl.col("target").first().over("state", "action")
    )
    if len(clashes := (rows["target"] != rows["earlier"]).arg_true()):
        first, state, action, target, earlier = rows.row(clashes[0])
        raise InputError(
            f'{table.place(clashes[0])}: the table is not a function. The action "{action}" leads from "{state}" to '
            f'"{target}" here, and to "{earlier}" in row {table.rows[first]}. Keep one of the two rows.'
        )


@dataclass(frozen=True)
class Trees:
    """A part's table of observations, with each row's tree, word and state as numbers."""

    table: pl.DataFrame
    root: Array
    """For each row, the index of its tree among the starts."""
    word: Array
    """(rows, 2): each row's actions, padded with `NO_ACTION`."""
    state: Array
    """For each row, the number of the state that its word leads to."""


def grow_trees(world: World, starts: Array, names: Sequence[str], paths: int, rng: np.random.Generator) -> Trees:
    """Grow a tree from each start state, with every action and at most `paths` two-step paths.

    The start states are the groups.
    """
    count = len(world.actions)
    pairs = np.array(list(itertools.permutations(range(count), 2)), np.int64)
    paths = min(paths, len(pairs))
    # One shuffled deck of all pairs is dealt out again and again, so each pair is about as frequent.
    hands = np.resize(rng.permutation(len(pairs)), (len(starts), paths))
    dealt = hands[rng.permutation(len(starts))]
    short = np.column_stack([np.arange(NO_ACTION, count), np.full(count + 1, NO_ACTION)])
    word = np.concatenate([np.broadcast_to(short, (len(starts), count + 1, 2)), pairs[dealt]], axis=1).reshape(-1, 2)
    root = np.repeat(np.arange(len(starts)), count + 1 + paths)
    state = starts[root]
    for actions in word.T:
        state = np.where(actions == NO_ACTION, state, world.table[state, actions])

    first, second = (pl.Series(actions).replace(NO_ACTION, None) for actions in word.T)
    tree, states = pl.Series(names, dtype=pl.String).gather(root), pl.Series(world.states)
    one = tree + "/" + first.cast(pl.String)
    two = one + "/" + second.cast(pl.String)
    rows = pl.select(
        id=pl.coalesce(two, one, tree),
        parent=pl.when(second.is_not_null()).then(one).when(first.is_not_null()).then(tree),
        action=pl.Series(world.actions).gather(second.fill_null(first)),
        state=states.gather(state),
        group=states.gather(starts[root]),
        split=pl.lit("train"),
    )
    table, order = Observations.read(rows, "the world", 0).part("train")
    return Trees(table, root[order], word[order], state[order])


def with_algebra(protocol: ClosureProtocol, world: World) -> ClosureProtocol:
    """Fill in the protocol's commuting pairs and inverses from the world, where the study does not give them."""
    known = {"commuting": world.commuting(), "inverses": dict(sorted(world.inverses().items()))}
    settled = protocol.model_copy(update={key: value for key, value in known.items() if getattr(protocol, key) is None})
    require_known(pl.DataFrame({"action": world.actions}), "the world", settled)
    return settled
