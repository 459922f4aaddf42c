"""Recomputes the tables `effects` and `later_effects`: what each start would have come to under another action."""

import numpy as np
import polars as pl

from latentcert.audit.blocks import rows_of, small_blocks, take
from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.columns import Columns, as_frame, stacked
from latentcert.audit.forest import Walks, spread_evenly
from latentcert.audit.state.actions import OneHot, Standardised
from latentcert.audit.state.by_variable import ByVariable
from latentcert.audit.state.overlap import MOST_STARTS, Matching, surprises
from latentcert.audit.tables import Slack
from latentcert.checks.arrays import Array

_BY_LENGTH = {1: ("effects", "one_step", "matched"), 2: ("later_effects", "two_step", "matched_later")}
"""The table, and the predictions under the own and the matched action."""


def effects_tables(rows: SiteRows, readout: ByVariable, steps: Walked, seed: int) -> dict[str, pl.DataFrame]:
    """By the claim whose walks they follow. There is none for `composition` where no step can be followed."""
    part, scored = rows.part, rows.site.scored
    chosen = np.flatnonzero(~steps["repeat"])[spread_evenly(len(steps.kept), MOST_STARTS)]
    held, pool = part.steps_of(scored)[chosen], rows.train.steps_of(scored)
    pool = pool[spread_evenly(len(pool), MOST_STARTS)]
    train, site = rows.train, rows.site.name
    coding = OneHot(scored) if train.inputs is None else Standardised.by(train.inputs[pool.end])
    states = readout.states(part)[held.source], readout.states(train)[pool.source]
    actions = coding(part, held.end), coding(train, pool.end)
    matching = Matching(readout.variables, states, actions, seed)
    shared, slacks = matching.distances()
    claimed = rows.stored("effects", "surprise", slice(0, len(held)))
    sources = rows_of(part.site(site), held.source), rows_of(train.site(site), pool.source)
    shared["surprise"], slack = surprises(sources, actions, claimed)
    shared |= {"unit": part.unit[held.source], "matched_row": pool.end[matching.matched]}

    def settle(starts: Array, walks: Walks, places: Array) -> pl.DataFrame:
        columns = {name: values[starts] for name, values in shared.items()} | {"row": walks.end}
        mine = as_frame(columns | _readings(rows, readout, walks, places, columns["matched_row"]))
        own: dict[str, Slack] = {name: each[starts] for name, each in slacks.items()}
        own |= {name: slack for name in mine.columns if name.startswith("surprise_")}
        return rows.settle(_BY_LENGTH[walks.length][0], mine, rows.slacks(mine) | own)

    every = part.paths_of(scored)
    begun, first = np.unique(every.rows[:, 1], return_index=True)
    followed = np.flatnonzero(np.isin(held.end, begun) & (not rows.given))
    places = first[np.searchsorted(begun, held.end[followed])]
    tables = {
        "one_step": settle(np.arange(len(held)), held, chosen),
        "composition": settle(followed, every[places], places),
    }
    return {claim: table for claim, table in tables.items() if table.height}


def _readings(rows: SiteRows, readout: ByVariable, walks: Walks, places: Array, matched: Array) -> Columns:
    """`places` are the walks' in their own table, and `matched` are rows of `train`."""
    table, own_name, matched_name = _BY_LENGTH[walks.length]
    maps, reader, blocks = rows.site.maps, readout.reader, []
    inputs = 1 if rows.part.inputs is None else 1 + rows.part.inputs.shape[1]
    for block in small_blocks(len(walks), max(inputs * rows.points.shape[1], len(reader.bias))):
        some = walks[block]
        if rows.live:
            own, other = take(rows.returned(own_name), places[block]), take(rows.returned(matched_name), block)
        else:
            own = maps.follow(rows.part, rows.site.name, some)
            other = maps.apply(take(rows.points, some.source), rows.train, matched[block])
            if walks.length > 1:
                other = maps.apply(other, rows.part, some.end)
        on_trial = take(rows.given[own_name], some.end) if rows.given else own
        ends = {"read": on_trial, "own_read": own, "matched_read": other}
        blocks.append({name: reader.read(end, rows.stored(table, name, block)) for name, end in ends.items()})
    return stacked(blocks)
