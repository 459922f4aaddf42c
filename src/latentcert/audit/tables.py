"""Compares recomputed rows and arrays with the stored ones."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.audit.findings import Findings, brief
from latentcert.checks.arrays import Array, Floats

Slack = float | Floats


def close(stored: Array, mine: Array, slack: Slack = 0.0, relative: float = 1e-9) -> bool:
    return np.shape(stored) == np.shape(mine) and bool(_within(stored, mine, slack, relative).all())


def _within(stored: Array, mine: Array, slack: Slack, relative: float) -> Array:
    near = np.isfinite(mine) & (np.abs(stored - mine) <= slack + relative * np.abs(mine))
    return near | (stored == mine) | (np.isnan(stored) & np.isnan(mine))


def settle_table(
    name: str,
    tables: Mapping[str, pl.DataFrame],
    mine: pl.DataFrame,
    slack: Slack | Mapping[str, Slack],
    here: Findings,
) -> pl.DataFrame:
    """The stored table if it agrees with ours, or else ours.

    Later figures are taken from the stored rows because, on exact data, a p-value hinges on their last digits.
    """
    here = here.about(f"table {name}")
    if name not in tables:
        here.require(mine.is_empty(), "is missing")
        return mine
    stored = tables[name]
    if not here.equal("the number of rows", stored.height, mine.height) or mine.is_empty():
        return mine
    sound = here.equal("the set of columns", sorted(stored.columns), sorted(mine.columns))
    for column in mine:
        if column.name not in stored.columns:
            continue
        theirs = stored[column.name]
        if column.dtype.is_float() and theirs.dtype.is_numeric():
            allowed = slack.get(column.name, 0.0) if isinstance(slack, Mapping) else slack
            same = _within(theirs.to_numpy(), column.to_numpy(), allowed, 1e-9)
        else:
            same = theirs.eq_missing(column).to_numpy()
        if not same.all():
            row, sound = int(np.argmin(same)), False
            here.fault(
                f"column {column.name} differs in {np.sum(~same)} rows; "
                f"row {row} is {brief(theirs[row])}, recomputed as {brief(column[row])}"
            )
    if not sound:
        return mine
    here.verified("Rows of evidence recomputed: {}.", mine.height)
    return stored
