"""Which row of a table of observations follows which: by ids and parents, or by episodes and their steps or clock."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.clocks import CLOCKS, tells_order
from latentcert.inputs.forest import runs_of
from latentcert.inputs.tables.table import Table


def read_lineage(table: Table) -> tuple[pl.Series, Array]:
    """Each row's id and its parent's row (−1 for a root), from the columns id and parent, or episode and step."""
    if not table.has("parent") and (table.has("episode") or table.has("step")):
        return _lineage_of_episodes(table)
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


def _lineage_of_episodes(table: Table) -> tuple[pl.Series, Array]:
    """Each row's id, "episode/step", and the row of the step before it. Refuses a gap in an episode's steps."""
    table.text("episode", required=True)
    episodes = table.names("episode")
    codes = episodes.rank("dense").to_numpy()
    if table.has("step"):
        steps = table.integers("step")
    elif (clock := read_clock(table)) and tells_order(clock[1], codes):
        ranks = pl.DataFrame({"time": clock[1], "episode": codes}).select(
            pl.col("time").rank("ordinal").over("episode")
        )
        steps = ranks.to_series().to_numpy().astype(np.int64) - 1
    else:
        counts = runs_of(episodes.to_numpy(), table.place)[1]
        steps = np.arange(len(table)) - np.repeat(np.cumsum(counts) - counts, counts)
    ids = episodes + "/" + pl.Series(steps).cast(pl.String)
    _refuse_repeats(table, ids, "episode and step")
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
    """Refuse a table in which two rows have the same id."""
    if len(repeats := (~ids.is_first_distinct()).arg_true()):
        raise InputError(
            f'{table.place(repeats[0])}: the {what} "{ids[repeats[0]]}" is used twice. Give each row its own.'
        )


def find_roots(table: Table, ids: pl.Series, parent: Array) -> Array:
    """The row of each row's root. Refuses parents that form a cycle."""
    above = np.where(parent < 0, np.arange(len(parent)), parent)
    # Every pass doubles the generations climbed, so only a cycle is left after this many.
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


def read_clock(table: Table, but: Sequence[str] = ()) -> tuple[str, Array] | None:
    """The name and the values of the column that most surely holds each row's time, if there is one."""
    for name in (name for name in CLOCKS if table.has(name) and name not in but):
        cells = table.cells[name]
        if (cells.dtype.is_temporal() or cells.dtype.is_integer()) and not cells.has_nulls():
            return name, cells.to_physical().to_numpy()
        with suppress(InputError):
            return name, table.numbers([name])[:, 0]
    return None
