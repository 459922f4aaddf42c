"""Test trees known by their actions and states, so that a look at them outlives the representation."""

import math

import numpy as np
import polars as pl

from latentcert.dynamics.state import state_columns
from latentcert.schema.base import Array, Floats
from latentcert.sources.fingerprints import holders, seen_again
from latentcert.work.digests import fingerprints, mixed, row_keys

_UNIQUE_BITS = 32
_BASE = np.uint64(0x9E3779B97F4A7C15)


def tree_fingerprints(rows: pl.DataFrame, groups: Array, test: Array) -> Array:
    """Of each test tree that chance would not draw again, and likewise of the test trees as a whole."""
    parent = rows["parent"].to_numpy()
    actions = _keys(rows, sorted(name for name in rows.columns if name.partition("_")[0] == "action"))
    states = _keys(rows, state_columns(rows))
    root, paths = _paths(parent, mixed(mixed(actions) + states + _BASE))
    trees, roots = np.zeros(len(parent), np.uint64), parent < 0
    np.add.at(trees, root, mixed(paths))
    bits = np.bincount(root, _action_bits(actions, parent) + _state_bits(states, groups, roots), len(parent))
    trees, bits, groups, test = trees[roots], bits[roots], groups[roots], test[roots]

    held_by = holders(trees, groups)
    unique = (bits >= _UNIQUE_BITS) & (held_by == 1)
    # Under a nearly fixed policy, actions are less random than their frequencies say. Long trees then recur.
    if (seen_again(held_by) & (bits >= _UNIQUE_BITS)).any():
        unique[:] = False
    together = np.where(unique, bits, _surprisal(trees))[test].sum() - _log2_orders(trees[test])
    whole = mixed(trees[test]).sum(keepdims=True)
    return np.concatenate([trees[unique & test], whole if together >= _UNIQUE_BITS else whole[:0]])


def _keys(rows: pl.DataFrame, names: list[str]) -> Array:
    """One key a row for these columns' values, whatever the columns are called."""
    keys = np.zeros(rows.height, np.uint64)
    for column in (rows[name] for name in names):
        if column.dtype == pl.String:
            labels = column.drop_nulls().unique()
            values = column.replace_strict(labels, fingerprints(labels), default=0, return_dtype=pl.UInt64).to_numpy()
        else:
            values = row_keys(column.fill_null(0.0).to_numpy())
        keys = mixed(keys * _BASE + values)
    return keys


def _paths(parent: Array, keys: Array) -> tuple[Array, Array]:
    """Each row's root, and a polynomial hash of the keys from there down. Every pass doubles the generations."""
    is_root = parent < 0
    above = np.where(is_root, np.arange(len(parent)), parent)
    paths, power = np.where(is_root, np.uint64(0), keys), np.where(is_root, np.uint64(1), _BASE)
    while not is_root[above].all():
        paths, power, above = paths + power * paths[above], power * power[above], above[above]
    return above, paths + power * keys[above]


def _surprisal(keys: Array) -> Floats:
    """−log₂ of each key's frequency among these."""
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.log2(len(keys) / counts)[which]


def _action_bits(actions: Array, parent: Array) -> Floats:
    """Where a tree branches, its actions were listed and not drawn."""
    drawn, bits = parent >= 0, np.zeros(len(parent))
    drawn[drawn] = np.bincount(parent[drawn])[parent[drawn]] == 1
    bits[drawn] = _surprisal(actions[drawn])
    return bits


def _state_bits(states: Array, groups: Array, roots: Array) -> Floats:
    """Where states recur, the world is small, and they may all follow from the root's and the actions."""
    held_by, bits = holders(states, groups), np.zeros(len(states))
    if not seen_again(held_by).any():
        bits = np.where(held_by == 1, _surprisal(states), 0.0)
    bits[roots] = np.maximum(bits[roots], _surprisal(states[roots]))
    return bits


def _log2_orders(keys: Array) -> float:
    """Of how many distinct orders these have. A split is a set, so their order tells nothing."""
    counts = np.unique(keys, return_counts=True)[1]
    return (math.lgamma(len(keys) + 1) - sum(math.lgamma(count + 1) for count in counts[counts > 1])) / math.log(2)
