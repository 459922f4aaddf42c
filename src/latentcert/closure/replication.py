"""What replicates of a closure study show together. They are set side by side, never pooled as units."""

from collections.abc import Sequence
from statistics import fmean, stdev

from latentcert.closure.diagnostics.across_sites import replicated_causal_depth
from latentcert.method.contract import Outcome, Summary
from latentcert.schema.exhibits import Row, Table

_SHOWN = (
    "probe.accuracy",
    "behaviour.accuracy",
    "causal.effect",
    "one_step.{error}",
    "composition.{error}",
    "composition.direct_gap",
    "composition.order_advantage",
    "composition.order_dz",
    "commutativity.auroc",
    "commutativity.dz",
    "inverse.error",
)
_MOST_COLUMNS = 6


def summarise_replicates(outcomes: Sequence[Outcome]) -> Summary:
    replicates = [outcome for outcome in outcomes if outcome.averaged]
    summary = Summary()
    if len(replicates) < 2:
        return summary
    shown = replicates if len(replicates) <= _MOST_COLUMNS else []
    rows: list[Row] = []
    for name in (pattern.format(error=replicates[0].protocol.error) for pattern in _SHOWN):
        if all(name in o.result.metrics for o in replicates):
            values = [o.result.metrics[name] for o in replicates]
            rows.append([name, fmean(values), stdev(values), *values[: len(shown)]])
    if rows:
        caption = "Each replicate's figure is at its own primary site. The SD is the sample SD across replicates."
        columns = ["figure", "mean", "SD", *(o.replicate for o in shown)]
        summary.exhibits.append(
            Table(name="replicates", title="Replicates", caption=caption, columns=columns, rows=rows)
        )
    depths = [d for o in replicates if (d := o.result.diagnostics.get("causal_depth")) and d.status == "done"]
    if len(depths) == len(replicates) and all(d.metrics.keys() == depths[0].metrics.keys() for d in depths):
        summary.diagnostics["causal_depth"] = replicated_causal_depth(depths)
    return summary
