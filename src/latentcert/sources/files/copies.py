"""Measurements that would pass substitution by themselves: a copied entity, or a column that two sensors share."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError, listed
from latentcert.sources.files.measurements import Measurements
from latentcert.sources.repeats import is_whole
from latentcert.work.digests import array_digest, row_fingerprints

_TWIN = 0.999999
_MOST_ENTITIES, _LEAST_ENTITIES, _LEAST_STANDING_OUT = 500, 8, 3


def refuse_copied_entities(entities: pl.DataFrame, measured: Sequence[Floats]) -> None:
    prints = np.bitwise_xor.reduce([row_fingerprints(each) * np.uint64(2 * i + 1) for i, each in enumerate(measured)])
    rows = entities.with_columns(content=prints)
    copies = rows.filter(pl.col("split").n_unique().over("content") > 1).sort("content", "entity")["entity"]
    if len(copies) and len(np.unique(prints)) > 1:
        raise InputError(
            f"Entities in different splits have the very same measurements: {listed(copies.to_list(), 20)}. "
            "Remove the copies, or give them one group in the entities table."
        )


def refuse_twin_columns(measured: Mapping[Measurements, Floats], exactly: bool) -> None:
    """Each array is (entities, queries, features), of the same entities and queries."""
    for (first, one), (second, other) in itertools.combinations(measured.items(), 2):
        for ours, theirs in (_equal if exactly else _correlated)(one, other):
            how = "value for value" if exactly else f"as {first.feature(ours)}, up to its scale and offset"
            raise InputError(
                f"{second.name}: {second.feature(theirs)} is also in {first.name}, {how}, so it is no measurement of "
                "this sensor. Remove it, or name it in the setting ignore. "
                "A clock, a row number or an id is the usual cause."
            )


def _equal(one: Floats, other: Floats) -> Iterator[tuple[int, int]]:
    ours, theirs = (
        {array_digest(each[:, :, c]): c for c in np.flatnonzero(np.ptp(each, axis=0).any(axis=0)).tolist()}
        for each in (one, other)
    )
    return ((ours[digest], column) for digest, column in theirs.items() if digest in ours)


def _correlated(one: Floats, other: Floats) -> Iterator[tuple[int, int]]:
    """Over entities: a column that only names the query tells nothing of them, and is no twin."""
    rows = evenly_spaced(len(one), _MOST_ENTITIES)
    both = is_whole(one[rows]) & is_whole(other[rows])
    if not (queries := both.sum(axis=0) >= _LEAST_ENTITIES).any():
        return iter(())

    def directions(measured: Floats) -> Floats:
        shifted = np.where(both[..., None], measured[rows], np.nan)[:, queries].astype(np.float64)
        shifted -= np.nanmedian(shifted, axis=0)
        # A flag that both sensors raise for one object is no clock, and could pass no test over entities.
        telling = (np.abs(shifted) > 0).any(axis=1).sum(axis=0) >= _LEAST_STANDING_OUT
        centred = telling * np.nan_to_num(shifted - np.nanmean(shifted, axis=0)).reshape(-1, measured.shape[2])
        lengths = np.linalg.norm(centred, axis=0)
        return centred / np.where(lengths > 0, lengths, 1.0)

    return ((a, b) for a, b in np.argwhere(np.abs(directions(one).T @ directions(other)) > _TWIN).tolist())
