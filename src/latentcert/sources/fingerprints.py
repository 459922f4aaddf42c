"""What a user's test data is known by in the record of looks, so that fresh data is not mistaken for it."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from latentcert.schema.base import Array
from latentcert.schema.bundle import Rows
from latentcert.sources.base import Coincidences
from latentcert.work.digests import fingerprints, row_fingerprints, row_keys

ANY_MODEL = "any model"
"""In place of the weights, for a prompt that any model may have read."""
_FEW = 3
_LEAST_TOGETHER = 4


def unshared(test: Array, others: Array) -> Array:
    """Which test rows are not also among the others."""
    return ~np.isin(row_keys(test), row_keys(others))


def name_fingerprints(entities: Sequence[str], queries: Sequence[str]) -> Array:
    """Of each named entity under each query or word. Any other data set may have the same bare numbers."""
    asked = {query if _is_name(query) else "" for query in queries}
    return fingerprints(f"names|{entity}|{query}" for entity in entities if _is_name(entity) for query in asked)


def _is_name(text: str) -> bool:
    return any(character.isalpha() for character in text)


def holders(keys: Array, groups: Array) -> Array:
    """For each row, how many groups have its key."""
    repeated, held_by = pl.Series(keys).is_duplicated().to_numpy(), np.ones(len(keys), np.uint32)
    table = pl.DataFrame({"key": keys[repeated], "group": groups[repeated]})
    held_by[repeated] = table.select(pl.col("group").n_unique().over("key")).to_series().to_numpy()
    return held_by


def seen_again(held_by: Array) -> Array:
    """The rows that a few groups share. By Good and Turing, they tell how often a row of one group will recur.

    A fixed reset or an absorbing state is shared by many, and says nothing of the other rows.
    """
    return (held_by > 1) & (held_by <= _FEW)


def site_fingerprints(sites: Iterable[Rows], groups: Array, test: Array) -> tuple[Array, list[Coincidences]]:
    """Of the test rows that are in no other split, and those of them that fresh data may hold too."""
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
