"""The claim `state_available`."""

import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.columns import states_in
from latentcert.audit.closure.forest import Forest
from latentcert.audit.figures import Near, Stage
from latentcert.audit.probes import score
from latentcert.schema.claim import Origin


def state_available(stage: Stage, cell: Cell, part: Forest, table: pl.DataFrame, train: Forest | None = None) -> None:
    """`table` has the probe's reads of `part`. With `train`, which is for test, each of its strata must be there."""
    if table.is_empty():
        stage.untestable("state_available", "probe")
        return

    def judge(rows: pl.DataFrame, origin: Origin, scope: dict[str, str]) -> tuple[float | None, float | None]:
        true, control = (score(states_in(rows, "state"), states_in(rows, name)) for name in ("read", "permuted_read"))
        stage.check("state_available", "probe", true, ">=", cell.gates["probe"], origin, scope)
        gate = None if control is None else Near(control, 1e-12)
        stage.check("state_available", "probe_over_permuted", true, ">", gate, origin, scope)
        return true, control

    for name, value in zip(("accuracy", "control"), judge(table, "paper", {}), strict=True):
        stage.measure(f"probe.{name}", value)
    for column in cell.protocol["strata"]:
        tags = part.text(column).gather(table["row"])
        present = set(tags.drop_nulls().unique())
        due = set() if train is None else set(train.text(column).filter(train.plain).drop_nulls().unique())
        for tag in sorted(present | due):
            if tag in present:
                stage.measure(f"probe.{column}.{tag}", judge(table.filter(tags == tag), "ours", {column: tag})[0])
            else:
                stage.untestable("state_available", "probe", {column: tag}, "ours")
