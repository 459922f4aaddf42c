"""The claim `one_step`, and its tables: does each action's map carry unseen starts to their natural endpoints?"""

import numpy as np
import polars as pl

from latentcert.checks.check import ChecksAndMetrics, Metrics, beats, check, joined, untestable
from latentcert.checks.exhibits import Exhibit, Row, Table
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.checks.resampling import benjamini_hochberg, bootstrap_interval, unit_means
from latentcert.trajectories.closure.combinations import action_groups, combination_checks
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence, without_repeats
from latentcert.trajectories.closure.guards import drift_guards
from latentcert.trajectories.closure.maps import ERROR_NAMES, ErrorMetric
from latentcert.trajectories.closure.on_the_state import too_many_repeats
from latentcert.trajectories.closure.settings import ClosureCell
from latentcert.trajectories.closure.sharing import HELD_OUT
from latentcert.trajectories.closure.sites import Fitted, SiteFit

CONTROLS = ("identity", "random", "translation", "shared", "target_mean", "wrong_action", "fitted")
_UNBEATEN = {
    "identity": ("staying put", "leaving the representation as it is"),
    "random": ("a shuffled map", "a map fitted on shuffled steps"),
    "translation": ("a plain shift", "adding the action's average step"),
}


def one_step_checks(evidence: SiteEvidence, readable: bool) -> ChecksAndMetrics:
    """The checks and metrics of `one_step` in the representation: each action's error and controls, and the guards."""
    evaluation, fit, steps = evidence.evaluation, evidence.fit, evidence.tables["steps"]
    groups = {name: steps.filter(pl.col("key").is_in(keys)) for name, keys in action_groups(evaluation).items()}
    checks = [made for action, rows in groups.items() for made in _action_checks(evidence, action, rows)]
    kept, needed = evidence.without_repeats("steps"), evidence.cell.gates.min_units
    if any(0 < evidence.metric.units(without_repeats(rows)) < needed for rows in groups.values()):
        checks += _control_checks(evidence, kept, "A predicted step", {})
    checks += combination_checks(evidence, kept.filter(~pl.col("key").is_in(list(groups))), "A predicted step")
    for action in evaluation.held.steps():
        if action not in fit.scored and action not in fit.left_out and (action,) not in fit.maps[HELD_OUT]:
            lacks = f'The action "{action}" has no training step, so it has no map. Put some in train.'
            checks.append(untestable("error", lacks, {"action": action}))
    if not fit.scored:
        checks.append(untestable("error", "No action both changes the state and moves the representation."))
    metrics = _metrics(evaluation, evidence.metric, steps, kept)
    if lacks := too_many_repeats(evidence, "steps"):
        checks = [made.model_copy(update={"note": lacks}) if made.passed is None else made for made in checks]
    return joined((checks, metrics), drift_guards(evidence, "one_step", readable))


def _action_checks(evidence: SiteEvidence, action: str, steps: pl.DataFrame) -> list[Check]:
    """Check that one action's error < `one_step_error`, and that its map beats the controls.

    An action with too few units for a test against a control shares one with all the others.
    """
    cell, metric, rows = evidence.cell, evidence.metric, without_repeats(steps)
    gate, scope = cell.gates.one_step_error, {"action": action}
    error = metric.overall(rows, "map")
    if error is None:
        lacks = (
            f'Every test start of "{action}" repeats a train or dev start, or does not move. Hold out new ones.'
            if steps.height
            else f'The action "{action}" has no test step. Hold some out.'
        )
        return [untestable("error", lacks, scope)]
    stepped = "A predicted step" if evidence.evaluation.held.inputs is not None else f'A predicted step of "{action}"'
    made = check(
        "error",
        error,
        "<",
        gate,
        origin="paper",
        scope=scope,
        measure="error",
        fails=f"{stepped} lands too far from where the real one does",
        **evidence.error_interval(rows),
    )
    is_rare = metric.units(rows) < cell.gates.min_units
    return [made, *([] if is_rare else _control_checks(evidence, rows, stepped, scope))]


def _control_checks(evidence: SiteEvidence, rows: pl.DataFrame, stepped: str, scope: dict[str, str]) -> list[Check]:
    """Check that the predictions of these steps, which messages call `stepped`, beat each control by a sign-flip test.

    The random and translation controls are waived where a translation meets the gate itself.
    """
    cell, metric = evidence.cell, evidence.metric
    translation = metric.overall(rows, "translation")
    waived = translation is not None and translation < cell.gates.one_step_error
    return [
        beats(
            f"beats_{name}",
            metric.advantages(rows, name),
            cell.gates,
            cell.seed,
            origin="paper" if scope else "ours",
            scope=scope,
            control=control,
            fails=f"{stepped} is not shown to be better than {spelt}",
        )
        for name, (control, spelt) in _UNBEATEN.items()
        if name == "identity" or not waived
    ]


def _metrics(evaluation: SiteEvaluation, metric: ErrorMetric, steps: pl.DataFrame, rows: pl.DataFrame) -> Metrics:
    """The `one_step.*` errors and counts. `steps` has all held steps, and `rows` those that repeat no known start."""
    relative = evaluation.fit.scales.metric("relative")
    metrics: Metrics = {
        "one_step.relative": relative.overall(rows, "map"),
        "one_step.nrmse": evaluation.fit.scales.metric("nrmse").overall(rows, "map"),
        "one_step.worst_action": max(metric.by_key(rows, "map").values(), default=None),
        **{f"one_step.control.{name}": metric.overall(rows, name) for name in CONTROLS},
        "one_step.steps": rows.height,
        "one_step.left_out.repeats": steps.height - rows.height,
        "one_step.left_out.still": int((~relative.counts(rows["moved"].to_numpy())).sum()),
        "one_step.left_out.actions": len(evaluation.fit.left_out),
    }
    if "seen" in rows.columns and rows.height:
        metrics["one_step.seen_share"] = float(rows["seen"].to_numpy().mean())
        metrics["one_step.unseen_error"] = metric.overall(rows.filter(~pl.col("seen")), "map")
    return metrics


def map_table(cell: ClosureCell, fit: SiteFit) -> list[Exhibit]:
    """The table of each action's fitted map: its training steps, penalty, rank and `dev` error."""
    maps = {action: fit.map(action) for action in fit.scored}
    return [
        Table(
            name="fitted-maps",
            title="The fitted maps",
            caption="Penalty and rank were chosen on dev, and each map was fitted on train alone. "
            "The search for them finds a dev error only to about 1e-7.",
            columns=["action", "training steps", "penalty", "rank", f"dev {ERROR_NAMES[cell.protocol.error]}"],
            rows=[
                [
                    a,
                    m.rows,
                    m.penalty,
                    m.rank or ("full" if m.penalty else "shared parts"),
                    min(m.dev_errors, default=None),
                ]
                for a, m in maps.items()
            ],
        )
    ]


def action_table(cell: ClosureCell, fitted: Fitted, found: Findings) -> list[Exhibit]:
    """The table of each action's test error, its interval, and its adjusted p-value against each control."""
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
        "across actions by Benjamini–Hochberg; it is blank where the control is waived, or the action is rare."
    )
    columns = ["action", "steps", "units", ERROR_NAMES[metric.kind], "low", "high", *(f"q {name}" for name in p_values)]
    return [Table(name="actions", title="Each action", caption=caption, columns=columns, rows=rows)] if rows else []
