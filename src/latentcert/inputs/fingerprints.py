"""What a user's test data is known by in the record of looks, so that fresh data is not mistaken for it."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Rows
from latentcert.inputs.source import Coincidences
from latentcert.inputs.state import state_columns
from latentcert.stored.blocks import read_blocks

ANY_MODEL = "any model"
"""Stands in place of a model's weights, in the fingerprint of a prompt whatever model read it."""
_FEW = 3
_LEAST_TOGETHER = 4
_UNIQUE_BITS = 32
_BASE = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(content: bytes | str) -> int:
    """64 bits that stand for one observation in the record of looks."""
    data = content.encode() if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def fingerprints(texts: Iterable[str]) -> Array:
    """The fingerprint of each text."""
    return np.fromiter(map(fingerprint, texts), np.uint64)


def mixed(keys: Array) -> Array:
    """Scramble uint64 keys one to one (SplitMix64's finaliser), so that sums of keys do not collide."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def row_keys(array: Array | Rows) -> Array:
    """A quick 64-bit hash of each row of an array, at float32 precision."""
    width = math.prod(array.shape[1:])
    keys, weights = np.empty(len(array), np.uint64), mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    for block, values in read_blocks(array):
        with np.errstate(over="ignore"):
            rows = np.asarray(values, np.float32) + np.float32(0)  # Adding zero drops the sign of −0.
        keys[block] = np.einsum("ij,j->i", rows.reshape(len(rows), width).view(np.uint32), weights)
    return mixed(keys)


def row_fingerprints(array: Array | Rows) -> Array:
    """One fingerprint a row. Values are rounded to float32, so saving at another precision hides no look."""
    prints = np.empty(len(array), np.uint64)
    for block, values in read_blocks(array):
        with np.errstate(over="ignore"):
            rows = np.asarray(values, np.float32)
        prints[block] = [fingerprint(row.tobytes()) for row in rows]
    return prints


def unshared(test: Array, others: Array) -> Array:
    """A mask of the test rows that are not also among the other rows."""
    return ~np.isin(row_keys(test), row_keys(others))


def name_fingerprints(entities: Sequence[str], queries: Sequence[str]) -> Array:
    """A fingerprint for each named entity under each query or word. Bare numbers are no names, so they get none."""
    asked = {query if _is_name(query) else "" for query in queries}
    return fingerprints(f"names|{entity}|{query}" for entity in entities if _is_name(entity) for query in asked)


def _is_name(text: str) -> bool:
    """Whether an identifier has a letter, and so is unlikely to be another data set's too."""
    return any(character.isalpha() for character in text)


def holders(keys: Array, groups: Array) -> Array:
    """For each row, the number of groups that have a row with its key."""
    repeated, held_by = pl.Series(keys).is_duplicated().to_numpy(), np.ones(len(keys), np.uint32)
    table = pl.DataFrame({"key": keys[repeated], "group": groups[repeated]})
    held_by[repeated] = table.select(pl.col("group").n_unique().over("key")).to_series().to_numpy()
    return held_by


def seen_again(held_by: Array) -> Array:
    """A mask of the rows that just a few groups share, which shows a world so small that fresh data repeats it.

    A fixed reset or an absorbing state is shared by many groups, and says nothing of the other rows.
    """
    return (held_by > 1) & (held_by <= _FEW)


def site_fingerprints(sites: Iterable[Rows], groups: Array, test: Array) -> tuple[Array, list[Coincidences]]:
    """Fingerprints of the test rows that are in no other split, and which of them fresh data may hold by chance."""
    prints, coincidences = [], []
    for values in sites:
        keys = row_keys(values)
        own = test & (holders(keys, test) == 1) & pl.Series(keys).is_first_distinct().to_numpy()
        prints.append(row_fingerprints(Rows(values.array, values.index[own])))
        if (again := seen_again(holders(keys, groups))).any():
            # Pairs of groups within this data far outnumber the pairs between two test splits of its size.
            by_chance = _LEAST_TOGETHER + len(np.unique(keys[again & test]))
            coincidences.append(Coincidences(prints[-1], min(by_chance, max(len(prints[-1]), _LEAST_TOGETHER))))
    return np.concatenate(prints), coincidences


def tree_fingerprints(rows: pl.DataFrame, groups: Array, test: Array) -> Array:
    """A fingerprint of each test tree, and of each beginning of one, that chance would not draw again.

    One more stands for the test trees as a whole.
    """
    trees, bits, root, paths, path_bits = _tree_keys(rows, groups)
    long, path_holders = path_bits >= _UNIQUE_BITS, holders(paths, groups)
    beginnings = paths[test & long & (path_holders == 1) & ~(seen_again(path_holders) & long).any()]
    roots = root == np.arange(len(root))
    trees, bits, groups, test = trees[roots], bits[roots], groups[roots], test[roots]

    held_by = holders(trees, groups)
    unique = (bits >= _UNIQUE_BITS) & (held_by == 1)
    # Under a nearly fixed policy, actions are less random than their frequencies say. Long trees then recur.
    if (seen_again(held_by) & (bits >= _UNIQUE_BITS)).any():
        unique[:] = False
    together = np.where(unique, bits, _surprisal(trees))[test].sum() - _log2_orders(trees[test])
    whole = mixed(trees[test]).sum(keepdims=True)
    return np.concatenate([trees[unique & test], beginnings, whole if together >= _UNIQUE_BITS else whole[:0]])


def part_fingerprints(part: Bundle) -> Array:
    """Fingerprints of a part of trajectories, by which a later study knows any of its trees among its test rows.

    A tree is known by its actions and states, a prompt by its text, and a tree too short for that by its last row.
    """
    rows = part.tables["observations"]
    trees, bits, root, paths, _ = _tree_keys(rows, rows["group"].rank("dense").to_numpy())
    roots, from_the_end = np.unique(root[::-1], return_index=True)
    last_rows = (len(root) - 1 - from_the_end)[bits[roots] < 2 * _UNIQUE_BITS]
    sites = [row_fingerprints(Rows(site, last_rows)) for site in part.under("site").values()]
    texts = fingerprints(f"{ANY_MODEL}|{text}" for text in (rows["text"] if "text" in rows.columns else ()))
    return np.concatenate([trees[roots], paths, *sites, texts])


def _tree_keys(rows: pl.DataFrame, groups: Array) -> tuple[Array, Array, Array, Array, Array]:
    """At each root's row, a hash of its tree's actions and states, and the bits of chance that they hold.

    Then, for every row: its root, and the hash and the bits of the path from there to the row.
    """
    parent = rows["parent"].to_numpy()
    actions = _keys(rows, sorted(name for name in rows.columns if name.partition("_")[0] == "action"))
    states = _keys(rows, state_columns(rows))
    bits = _action_bits(actions, parent) + _state_bits(states, groups, parent < 0)
    root, paths = _paths(parent, mixed(mixed(actions) + states + _BASE), _BASE)
    trees = np.zeros(len(parent), np.uint64)
    np.add.at(trees, root, mixed(paths))
    return trees, np.bincount(root, bits, len(parent)), root, paths, _paths(parent, bits, np.float64(1))[1]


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


def _paths(parent: Array, keys: Array, base: np.generic) -> tuple[Array, Array]:
    """Each row's root, and the keys from there down as a polynomial in `base`. Every pass doubles the generations."""
    is_root = parent < 0
    above = np.where(is_root, np.arange(len(parent)), parent)
    paths, power = np.where(is_root, 0, keys), np.where(is_root, 1, base)
    while not is_root[above].all():
        paths, power, above = paths + power * paths[above], power * power[above], above[above]
    return above, paths + power * keys[above]


def _surprisal(keys: Array) -> Floats:
    """For each key, −log₂ of its frequency among the keys."""
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.log2(len(keys) / counts)[which]


def _action_bits(actions: Array, parent: Array) -> Floats:
    """The bits of chance in each row's action. Where a tree branches, its actions were listed, and hold none."""
    drawn, bits = parent >= 0, np.zeros(len(parent))
    drawn[drawn] = np.bincount(parent[drawn])[parent[drawn]] == 1
    bits[drawn] = _surprisal(actions[drawn])
    return bits


def _state_bits(states: Array, groups: Array, roots: Array) -> Floats:
    """The bits of chance in each row's state. Where states recur, all but a root's may follow from the actions."""
    held_by, bits = holders(states, groups), np.zeros(len(states))
    if not seen_again(held_by).any():
        bits = np.where(held_by == 1, _surprisal(states), 0.0)
    bits[roots] = np.maximum(bits[roots], _surprisal(states[roots]))
    return bits


def _log2_orders(keys: Array) -> float:
    """Log₂ of the number of distinct orders in which these keys could come."""
    counts = np.unique(keys, return_counts=True)[1]
    return (math.lgamma(len(keys) + 1) - sum(math.lgamma(count + 1) for count in counts[counts > 1])) / math.log(2)
