"""Between arrays and the columns of an evidence table, where a state may take several."""

import re

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array

Columns = dict[str, Array]


def states_in(table: pl.DataFrame, name: str) -> Array:
    """A column of labels, or the numbered columns of a state's variables."""
    if name in table.columns:
        return table[name].to_numpy()
    # A query costs far more than a look-up, and this is done for each pair of actions.
    count = sum(1 for _ in filter(re.compile(rf"{name}_\d+").fullmatch, table.columns))
    return pl.DataFrame([table[f"{name}_{number}"] for number in range(count)]).to_numpy()


def stacked(pieces: list[Columns]) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]} if pieces else {}


def as_frame(columns: Columns) -> pl.DataFrame:
    flat: Columns = {}
    for name, values in columns.items():
        flat |= {name: values} if values.ndim == 1 else {f"{name}_{n}": column for n, column in enumerate(values.T)}
    return pl.DataFrame({name: values.tolist() if values.dtype == object else values for name, values in flat.items()})
