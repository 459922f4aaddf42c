"""Trees whose logged actions do nothing: permuted ones, and random ones that the representation remembers."""

from dataclasses import replace

import numpy as np
import polars as pl

from latentcert.dynamics.forest import SCAFFOLD, Moves, displacements
from latentcert.dynamics.pool import Pool
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError

PERMUTED_ACTIONS = "Action labels are permuted among the steps."
REMEMBERED_ACTIONS = (
    "The actions are drawn at random, and a code of the last one is appended to the representation. "
    "The state stays as it was, so the actions do nothing to it."
)
_LOUDER = 10.0
"""The code's RMS step over the latent's. The latent's own motion is then a small error, which is the temptation."""
_LEAST_ACTIONS = 4
"""With fewer, an action follows itself so often that the code is still, and tempts no method."""


def with_permuted_actions(pool: Pool, rng: np.random.Generator) -> Pool:
    table = pool.table
    actions, rows = table.select(pl.col("^action(_.*)?$")), np.arange(table.height)
    steps = np.flatnonzero(table.select((pl.col("parent") >= 0) & _ordinary(table)).to_series())
    if actions[steps].n_unique() < 2:
        raise InputError(
            "There is one action, so permuting action labels breaks nothing. Calibration needs two or more."
        )
    rows[steps] = rng.permutation(steps)
    return replace(pool, table=table.with_columns(actions[rows]))


def _ordinary(table: pl.DataFrame) -> pl.Expr:
    return pl.col(SCAFFOLD).is_null() if SCAFFOLD in table.columns else pl.lit(True)


def with_remembered_actions(pool: Pool, rng: np.random.Generator) -> Pool:
    """A root's code is random too."""
    table = pool.table
    if components := [name for name in table.columns if name.startswith("action_")]:
        code = rng.standard_normal((table.height, len(components)))
        actions = [pl.Series(name, values) for name, values in zip(components, code.T, strict=True)]
    else:
        count = max(table["action"].drop_nulls().n_unique(), _LEAST_ACTIONS)
        drawn = rng.integers(count, size=table.height)
        code, actions = 1.0 * (drawn[:, None] == np.arange(count)), [pl.Series("action", drawn).cast(pl.String)]
    parent = table["parent"].to_numpy()
    steps = Moves(np.column_stack([parent, np.arange(table.height)])[parent >= 0])

    def rms_step(values: Floats) -> float:
        return float(np.sqrt(displacements(values, steps).scatter(np.zeros(values.shape[1]))))

    return replace(
        pool,
        table=table.with_columns(column.set(pl.Series(parent < 0), None) for column in actions),
        values=np.hstack([pool.values, _LOUDER * rms_step(pool.values) / rms_step(code) * code]),
    )
