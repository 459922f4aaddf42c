"""How a table of observations was understood, in words, so that a misreading shows."""

import numpy as np
import polars as pl

from latentcert.readers.table import natural
from latentcert.schema.errors import listed
from latentcert.schema.study import GateSettings
from latentcert.sources.observations import BLOCKS, Observations

_SHOWN = 12
_LONG_EPISODE, _FEW_UNITS = 200, GateSettings().min_units


def understood(observations: Observations) -> list[str]:
    rows, sizes = observations.rows, observations.trees.unique_counts().to_numpy()
    kinds = ("tree", "rows") if observations.branches else ("episode", "frames")
    span = f"{sizes.min():,}" + (f" to {sizes.max():,}" if np.ptp(sizes) else "")
    read = f"Read {len(sizes):,} {kinds[0]}{'s' * (len(sizes) > 1)} of {span} {kinds[1]}, {rows.height:,} in all."
    notes = [" ".join([read, _actions(rows, observations.used), _state(rows)])]
    if observations.used:
        others = listed(observations.passed_over, len(observations.passed_over)) or "none"
        notes.append(f"Columns used: {listed(observations.used, 3 * _SHOWN)}. Passed over: {others}.")
    for kind, way in (
        ("action", "as whole numbers with no last axis"),
        ("state", 'as text that is no number, such as "v0", or with no last axis'),
    ):
        numbers = [column for column in rows.select(pl.col(f"^{kind}_.*$")) if column.dtype != pl.String]
        if numbers and all((column == column.round()).all() for column in numbers):
            notes.append(
                f"The {kind}s are all whole numbers, and were read as numbers, with an order and a scale. If they are "
                f'labels, give them {way}, or in a table as the column "{kind}".'
            )
        if kind in rows.columns and rows[kind].str.contains(r"^-?\d*\.\d*[1-9]").any():
            notes.append(
                f'The column "{kind}" holds fractions, and was read as labels. To read numbers, name it "{kind}_0".'
            )
    if np.median(sizes) >= _LONG_EPISODE and rows.filter(split="test")["unit"].n_unique() < _FEW_UNITS:
        notes.append(f"Test has under {_FEW_UNITS} independent episodes, which is too few for most checks. {BLOCKS}")
    return notes


def _actions(rows: pl.DataFrame, used: list[str]) -> str:
    if "action" in rows.columns:
        labels = rows["action"].drop_nulls().unique().sort().to_list()
        return f"The actions are {len(labels)} label{'s' * (len(labels) != 1)}: {listed(labels, _SHOWN)}."
    count = rows.select(pl.col("^action_.*$")).width
    given = [name for name in used if name.startswith("action_")]
    order = sorted(given, key=natural)
    taken = "" if order == given else f", in the order of their names and not the table's: {listed(order, _SHOWN)}"
    return f"The actions are numbers, with {count} component{'s' * (count > 1)}{taken}."


def _state(rows: pl.DataFrame) -> str:
    if "state" in rows.columns:
        return f"The state is one label, with {rows['state'].n_unique():,} values."
    variables = rows.select(pl.col("^state_.*$"))
    kinds = {
        "numbers": [column.name for column in variables if column.dtype != pl.String],
        "labels": [column.name for column in variables if column.dtype == pl.String],
    }
    described = "; ".join(f"as {kind}: {listed(names, _SHOWN)}" for kind, names in kinds.items() if names)
    return f"The state's variables are read {described}." if described else "There is no state."
