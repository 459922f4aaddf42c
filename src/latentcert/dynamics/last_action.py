"""The caveat `last_action`: a state that the last action names needs no tracking."""

import polars as pl

from latentcert.claims.findings import Findings
from latentcert.dynamics.forest import Forest
from latentcert.dynamics.state import State
from latentcert.schema.base import Array

_NAMED_SHARE = 0.95


def add_last_action(state: State, gated: Array, train: Forest, held: Forest, found: Findings) -> None:
    if held.inputs is not None:
        return
    names = [variable.name for variable, is_gated in zip(state, gated, strict=True) if is_gated]

    def outcomes(forest: Forest) -> pl.DataFrame:
        return forest.table.filter(forest.ordinary & (forest.parent >= 0)).select("action", *names)

    counted, rows = outcomes(train).group_by("action", *names).len(), outcomes(held)
    commonest = counted.sort(-pl.col("len").cast(pl.Int64), *names).unique("action", keep="first")
    named = rows.join(commonest, on=["action", *names], how="semi")
    share = found.metrics["last_action.accuracy"] = named.height / rows.height if rows.height else None
    if share is not None and share >= _NAMED_SHARE:
        found.caveats["last_action"] = (
            f"The last action alone names the state in {share:.0%} of the test rows, so a model that only copies it "
            "would pass: this is no evidence that a state is tracked."
        )
