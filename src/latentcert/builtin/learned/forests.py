"""Which start states each part holds, and the trees that grow from them."""

import math
from functools import lru_cache

import numpy as np
import polars as pl

from latentcert.builtin.finite.trees import Trees, grow_trees
from latentcert.builtin.finite.worlds import NO_ACTION, World
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array
from latentcert.sources.observations import Observations, user_table


def start_states(world: World, seed: int, part: str) -> Array:
    """A third of the states are held out, and a tenth of the rest are `dev`."""
    order = stream(seed, "learned-states").permutation(len(world.states))
    held = len(order) // 3
    fitting = held + math.ceil((len(order) - held) / 10)
    return np.sort({"test": order[:held], "dev": order[held:fitting], "train": order[fitting:]}[part])


@lru_cache(maxsize=16)
def part_trees(world: World, seed: int, part: str, paths: int) -> tuple[Array, Trees]:
    """Each row's start state, and the trees."""
    starts = start_states(world, seed, part)
    trees = grow_trees(world, starts, [f"s{start}" for start in starts], paths, stream(seed, "learned-paths", part))
    trees = _with_round_trips(trees, world)
    return starts[trees.root], trees


def _with_round_trips(trees: Trees, world: World) -> Trees:
    """Add each action's undoing where a tree lacks it. `inverse` asks whether the model follows those words."""
    undo = world.undoing()
    first, second = trees.word.T
    steps = np.flatnonzero((first != NO_ACTION) & (second == NO_ACTION) & (undo[first] != NO_ACTION))
    rows = user_table(trees.table, "train")
    ids = rows["id"].gather(steps) + "/" + pl.Series(undo[first[steps]]).cast(pl.String)
    new = ~ids.is_in(rows["id"].implode()).to_numpy()
    steps = steps[new]
    back = undo[first[steps]]
    state = world.table[trees.state[steps], back]
    added = rows[steps].with_columns(
        id=ids.filter(new),
        parent=pl.col("id"),
        action=pl.Series(world.actions).gather(back),
        state=pl.Series(world.states).gather(state),
    )
    table, order = Observations.read(pl.concat([rows, added]), "the world", 0).part("train")
    return Trees(
        table,
        np.concatenate([trees.root, trees.root[steps]])[order],
        np.concatenate([trees.word, np.column_stack([first[steps], back])])[order],
        np.concatenate([trees.state, state])[order],
    )
