"""How well the last action alone tells the state."""

import polars as pl

from latentcert.audit.columns import as_frame
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Forest
from latentcert.audit.state.by_variable import ByVariable

_GATE = 0.95


def last_action(stage: Stage, readout: ByVariable, train: Forest, held: Forest) -> set[str]:
    """Measures it, for discrete actions, and gives the caveat if that is due."""

    def outcomes(part: Forest) -> pl.DataFrame:
        rows = part.walks(1, roots_only=False).end
        return as_frame({"state": readout.states(part)[rows][:, readout.gated(held)] + 0.0}).with_columns(
            action=part.action.gather(rows)
        )

    known, own = outcomes(train), outcomes(held)
    if own.is_empty():
        return set()
    counted = known.group_by(known.columns).len().sort(-pl.col("len").cast(pl.Int64), *known.columns)
    usual = counted.unique("action", keep="first")
    accuracy = own.join(usual, on=own.columns, how="semi").height / own.height
    stage.measure("last_action.accuracy", accuracy)
    return {"last_action"} if accuracy >= _GATE else set()
