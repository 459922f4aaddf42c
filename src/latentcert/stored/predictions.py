"""Stored rows of evidence, in the ids, words and units that the user gave."""

import numpy as np
import polars as pl

from latentcert.inputs.state import State, state_columns

_CODED = "^(row|unit|state(_.*)?|(.*_)?read(_.*)?|surprise_.*)$"


def item_name(*leading: pl.Expr) -> pl.Expr:
    """All that says which test item an observation is, so that it has one name in every run."""
    return pl.concat_str(*leading, pl.col("^(id|action.*|state.*)$").cast(pl.String), separator="|")


def as_predictions(rows: pl.DataFrame, observations: pl.DataFrame, state: State | None) -> pl.DataFrame:
    """Each row's own columns, the state read from its prediction, and then its figures."""
    given = observations[rows["row"]].select("id", "unit", pl.col("^action(_.*)?$"), *state_columns(observations))
    if state is not None and "read_0" in rows.columns:
        for variable, read in state.each(state.from_columns("read", rows)):
            if variable.labels is None:
                values = pl.Series(variable.decode(read))
            else:  # A rollout that diverged, or a readout's unknown label, is no label.
                values = pl.Series(variable.labels).gather(
                    pl.Series(read.astype(np.int64)).set(pl.Series(read < 0), None)
                )
            given = given.with_columns(values.alias(f"predicted_{variable.name}"))
    return given.hstack(rows.select(pl.exclude(_CODED)))
