"""Strides and blocks, on the rows of `Observations`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.dynamics.forest import MOST_ACTIONS, roots_and_depths, subforest
from latentcert.dynamics.parts import bare_forest
from latentcert.method.contract import SPLITS
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError
from latentcert.sources.episodes.values import joined_label
from latentcert.sources.observations import Observations, renumbered

_ACTIONS = pl.selectors.matches("^action(_.*)?$")


def _kept(observations: Observations, rows: pl.DataFrame, kept: Array) -> Observations:
    return replace(
        observations,
        rows=subforest(rows, kept),
        places=observations.places[kept],
        trees=observations.trees.gather(kept),
    )


def strided(observations: Observations, stride: int) -> Observations:
    """Every `stride`-th frame from each root, with the actions between joined, the earliest first."""
    rows = observations.rows
    depths = roots_and_depths(rows["parent"].to_numpy())[1]
    if depths.max() < stride:
        raise InputError(f"stride is {stride}, and the longest episode has {depths.max()} steps. Lower it.")
    kept = np.flatnonzero(depths % stride == 0)
    walks = bare_forest(rows).lineage(kept, stride)
    ends, parent = walks[:, -1], np.full(rows.height, -1)
    parent[ends] = walks[:, 0]
    between = [column.gather(step) for step in walks[:, 1:].T for column in rows.select(_ACTIONS)]
    if "action" not in rows.columns:
        joined = renumbered("action_", {f"action_{index}": column for index, column in enumerate(between)})
    elif all(column.equals(between[0]) for column in between):
        joined = {"action": between[0]}
    else:
        joined = {"action": pl.Series([joined_label(word) for word in zip(*between, strict=True)])}
        if (count := joined["action"].n_unique()) > MOST_ACTIONS:
            raise InputError(
                f"With stride {stride}, the actions between two frames form {count:,} different words; the limit is "
                f"{MOST_ACTIONS}. Lower the stride, or give the actions as one-hot numbers."
            )
    led_by = pl.Series(np.searchsorted(ends, np.arange(rows.height))).set(pl.Series(parent < 0), None)
    rows = rows.drop(_ACTIONS).with_columns(parent=parent, **{n: column.gather(led_by) for n, column in joined.items()})
    if not observations.branches:
        rows = rows.with_columns(id=observations.trees + "/" + pl.Series(depths // stride).cast(pl.String))
    return _kept(observations, rows, kept)


def in_blocks(observations: Observations, count: int, shares: Sequence[int]) -> Observations:
    """The recordings, in their order, as `count` episodes: the first for `train`, and the last for `test`.

    Where one split gives way to the next within a recording, a block's worth of frames is left out.
    """
    rows, name = observations.rows, observations.name
    if observations.branches:
        raise InputError(f"{name} has rows with several children, and blocks cuts only recordings. Leave it out.")
    for column in (column for column in ("split", "group", "unit") if column in observations.used):
        raise InputError(f'blocks makes the splits and units itself, and {name} has "{column}". Drop either.')
    roots, depths = roots_and_depths(rows["parent"].to_numpy())
    order = np.lexsort((depths, roots))
    recordings = np.split(order, np.flatnonzero(np.diff(roots[order])) + 1)
    if count < len(recordings):
        raise InputError(f"blocks is {count}, and there are {len(recordings):,} episodes already. Leave it out.")
    edges = np.round(np.cumsum(shares)[:-1] / sum(shares) * count)
    split_of = np.searchsorted(np.minimum(edges, count - 1), np.arange(count), side="right")
    block, first = np.full(rows.height, -1), 0
    for recording, share in zip(
        recordings, _apportioned(count, np.array([len(each) for each in recordings])), strict=True
    ):
        own = np.arange(first, first := first + share)
        slots = np.insert(own, np.flatnonzero(np.diff(split_of[own])) + 1, -1)
        block[recording] = slots[np.arange(len(recording)) * len(slots) // len(recording)]
    if np.median(np.bincount(block[block >= 0], minlength=count)) < 2:
        raise InputError(
            f"blocks is {count:,}, which leaves no step within a block of {rows.height:,} frames. Lower it."
        )
    parent = rows["parent"].to_numpy()
    cut = (parent < 0) | (block != block[parent])
    names = "block " + pl.Series(block).cast(pl.String).str.zfill(len(str(count)))
    rows = rows.with_columns(
        *(column.set(pl.Series(cut), None) for column in rows.select(_ACTIONS)),
        parent=np.where(cut, -1, parent),
        group=names,
        unit=names,
        split=pl.Series(SPLITS).gather(split_of[block]),
    )
    return _kept(replace(observations, trees=names), rows, np.flatnonzero(block >= 0))


def _apportioned(count: int, sizes: Array) -> Array:
    """One each, and the rest so that the blocks are as even as they can be."""
    shares = 1 + (count - len(sizes)) * sizes // sizes.sum()
    for _ in range(count - shares.sum()):
        shares[np.argmax(sizes / shares)] += 1
    return shares
