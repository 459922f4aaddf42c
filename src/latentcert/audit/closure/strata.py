"""The claim `state_available`, on all of a part's rows and in each stratum."""

import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Forest
from latentcert.audit.state.by_variable import CLAIM, ByVariable


def state_available(
    stage: Stage, cell: Cell, readout: ByVariable | None, part: Forest, table: pl.DataFrame, train: Forest | None = None
) -> None:
    """`table` has the probe's reads of `part`. With `train`, each of its strata must be there."""
    if readout is None or table.is_empty():
        stage.untestable(CLAIM, "probe")
        return
    stage.measure("probe.accuracy", readout.judge(stage, part, table, "paper", {}))
    for column in cell.protocol["strata"]:
        tags = part.text(column).gather(table["row"])
        present = set(tags.drop_nulls().unique())
        due = set() if train is None else set(train.text(column).filter(train.plain).drop_nulls().unique())
        for tag in sorted(present | due):
            if tag in present:
                score = readout.judge(stage, part, table.filter(tags == tag), "ours", {column: tag})
                stage.measure(f"probe.{column}.{tag}", score)
            else:
                stage.untestable(CLAIM, "probe", {column: tag}, "ours")
