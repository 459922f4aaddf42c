"""The tables of a closure report."""

import numpy as np

from latentcert.claims.findings import Findings
from latentcert.closure.evidence import without_repeats
from latentcert.closure.fitted import Fitted
from latentcert.closure.metrics import ERROR_NAMES
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit
from latentcert.numerics.inference import benjamini_hochberg, bootstrap_interval, unit_means
from latentcert.schema.exhibits import Exhibit, Row, Table


def map_table(cell: ClosureCell, fit: SiteFit) -> list[Exhibit]:
    maps = {action: fit.map(action) for action in fit.scored}
    return [
        Table(
            name="fitted-maps",
            title="The fitted maps",
            caption="Penalty and rank were chosen on dev, and each map was fitted on train alone. "
            "The search for them finds a dev error only to about 1e-7.",
            columns=["action", "training steps", "penalty", "rank", f"dev {ERROR_NAMES[cell.protocol.error]}"],
            rows=[[a, m.rows, m.penalty, m.rank or "full", min(m.dev_errors, default=None)] for a, m in maps.items()],
        )
    ]


def action_table(cell: ClosureCell, fitted: Fitted, found: Findings) -> list[Exhibit]:
    metric = fitted.sites[fitted.primary].scales.metric(cell.protocol.error)
    steps = without_repeats(found.tables[f"steps/{fitted.primary}"])
    errors = metric.by_key(steps, "map")
    p_values = {name: found.values_of("one_step", f"beats_{name}") for name in ("identity", "random", "translation")}
    adjusted = [benjamini_hochberg([each.get(action) for action in errors]) for each in p_values.values()]
    rows: list[Row] = []
    for index, (action, error) in enumerate(errors.items()):
        own = steps.filter(key=action)
        own = own.filter(metric.counts(own["moved"].to_numpy()))
        losses = unit_means(metric.losses(own["map"].to_numpy(), own["moved"].to_numpy()), own["unit"].to_numpy())
        low, high = metric.finish(np.array(bootstrap_interval(losses, cell.seed))).tolist()
        rows.append([action, own.height, len(losses), error, low, high, *(column[index] for column in adjusted)])
    caption = (
        "The 95% interval is a percentile bootstrap over units. Each q is a sign-flip p against that control, adjusted "
        "across actions by Benjamini–Hochberg; it is blank where the control is waived."
    )
    columns = ["action", "steps", "units", ERROR_NAMES[metric.kind], "low", "high", *(f"q {name}" for name in p_values)]
    return [Table(name="actions", title="Each action", caption=caption, columns=columns, rows=rows)] if rows else []
