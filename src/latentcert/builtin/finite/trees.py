"""Trees of one and two actions in a finite world, as a table of observations."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.builtin.finite.worlds import NO_ACTION, World
from latentcert.closure.settings import ClosureProtocol
from latentcert.schema.base import Array
from latentcert.sources.closure_protocol import require_known
from latentcert.sources.observations import Observations


@dataclass(frozen=True)
class Trees:
    """A part's table, and for each of its rows what a source needs to make the representation."""

    table: pl.DataFrame
    root: Array
    """Its tree's number among the starts."""
    word: Array
    """(rows, 2): its actions, padded with `NO_ACTION`."""
    state: Array


def grow_trees(world: World, starts: Array, names: Sequence[str], paths: int, rng: np.random.Generator) -> Trees:
    """From each start: every action, and at most `paths` two-step paths. Start states are the groups."""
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
    """The protocol, told which actions commute and invert, unless the study says so itself."""
    known = {"commuting": world.commuting(), "inverses": dict(sorted(world.inverses().items()))}
    settled = protocol.model_copy(update={key: value for key, value in known.items() if getattr(protocol, key) is None})
    require_known(pl.DataFrame({"action": world.actions}), "the world", settled)
    return settled
