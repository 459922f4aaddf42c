"""Who descends from whom, in a table of observations."""

import numpy as np
import polars as pl

from latentcert.readers.datasets.base import runs_of
from latentcert.readers.table import Table
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError


def read_lineage(table: Table) -> tuple[pl.Series, Array]:
    """Each row's id, and its parent's row (−1 for a root)."""
    if not table.has("parent") and (table.has("episode") or table.has("step")):
        return _from_episodes(table)
    table.require("id", "parent")
    table.text("id", required=True)
    ids, parents = table.ids("id", "parent")
    _refuse_repeats(table, ids, "id")
    known = pl.DataFrame({"name": ids}).with_row_index("row")
    rows = pl.DataFrame({"name": parents}).join(known, on="name", how="left", maintain_order="left")["row"]
    if len(orphans := (rows.is_null() & parents.is_not_null()).arg_true()):
        raise InputError(
            f'{table.place(orphans[0])}: the parent "{parents[orphans[0]]}" is no row\'s id. '
            "Add that row, or leave the parent empty for a root."
        )
    return ids, rows.cast(pl.Int64).fill_null(-1).to_numpy()


def _from_episodes(table: Table) -> tuple[pl.Series, Array]:
    episodes = table.text("episode", required=True)
    if table.has("step"):
        steps = table.integers("step")
    else:
        counts = runs_of(episodes.to_numpy(), table.place)[1]
        steps = np.arange(len(table)) - np.repeat(np.cumsum(counts) - counts, counts)
    ids = episodes + "/" + pl.Series(steps).cast(pl.String)
    _refuse_repeats(table, ids, "episode and step")
    codes = episodes.rank("dense").to_numpy()
    order = np.lexsort((steps, codes))
    follows = codes[order[1:]] == codes[order[:-1]]
    later, earlier = order[1:][follows], order[:-1][follows]
    if len(gaps := np.flatnonzero(steps[later] - steps[earlier] != 1)):
        row, before = int(later[gaps[0]]), int(earlier[gaps[0]])
        raise InputError(
            f'{table.place(row)}: episode "{episodes[row]}" jumps from step {steps[before]} to {steps[row]}. '
            "Add the missing steps, or start a new episode here."
        )
    parent = np.full(len(table), -1)
    parent[later] = earlier
    return ids, parent


def _refuse_repeats(table: Table, ids: pl.Series, what: str) -> None:
    if len(repeats := (~ids.is_first_distinct()).arg_true()):
        raise InputError(
            f'{table.place(repeats[0])}: the {what} "{ids[repeats[0]]}" is used twice. Give each row its own.'
        )


def find_roots(table: Table, ids: pl.Series, parent: Array) -> Array:
    """Each row's root. Every pass doubles the generations climbed, so a long episode takes few."""
    above = np.where(parent < 0, np.arange(len(parent)), parent)
    for _ in range(len(parent).bit_length()):
        if (parent[above] < 0).all():
            break
        above = above[above]
    if len(lost := np.flatnonzero(parent[above] >= 0)):
        row = int(above[lost[0]])
        raise InputError(
            f'{table.place(row)}: "{ids[row]}" is its own ancestor, so the parents form a cycle. '
            "Leave the parent of a tree's first observation empty."
        )
    return above
