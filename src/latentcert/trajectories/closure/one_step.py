"""The claim `one_step`, and its tables: does each action's map carry unseen starts to their natural endpoints?"""

import numpy as np
import polars as pl

from latentcert.checks.check import ChecksAndMetrics, Metrics, beats, joined, untestable
from latentcert.checks.exhibits import Exhibit, Row, Table
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check
from latentcert.checks.resampling import benjamini_hochberg, bootstrap_interval, sign_flip_p, unit_means
from latentcert.trajectories.closure.combinations import action_groups, combination_checks, error_check
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence, without_repeats
from latentcert.trajectories.closure.guards import drift_guards, starved_actions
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
    checks = [_error_check(evidence, action, rows) for action, rows in groups.items()]
    kept, needed = evidence.without_repeats("steps"), evidence.cell.gates.min_units
    by_action = {action: without_repeats(rows) for action, rows in groups.items()}
    units = {action: evidence.metric.units(rows) for action, rows in by_action.items()}
    tested = [action for action, count in units.items() if count >= needed]
    starved, _ = starved_actions(evidence)
    # A map that fails for want of steps must not raise the adjusted p-values of those that have enough.
    for is_starved in (False, True):
        checks += _control_checks(evidence, {a: by_action[a] for a in tested if (a in starved) == is_starved})
    # An action with too few units for a test against a control shares one with all the others.
    if any(0 < count < needed for count in units.values()):
        checks += _control_checks(evidence, {None: kept})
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


def _error_check(evidence: SiteEvidence, action: str, steps: pl.DataFrame) -> Check:
    """Check that one action's error < `one_step_error`."""
    rows, scope = without_repeats(steps), {"action": action}
    if not evidence.metric.by_key(rows, "map"):
        lacks = (
            f'Every test start of "{action}" repeats a train or dev start, or does not move. Hold out new ones.'
            if steps.height
            else f'The action "{action}" has no test step. Hold some out.'
        )
        return untestable("error", lacks, scope)
    return error_check(evidence, rows, _stepped(evidence, action), scope, "paper")


def _stepped(evidence: SiteEvidence, action: str | None) -> str:
    """What messages call a prediction of this action, or with None of any action."""
    is_named = action is not None and evidence.evaluation.held.inputs is None
    return f'A predicted step of "{action}"' if is_named else "A predicted step"


def _control_checks(evidence: SiteEvidence, steps: dict[str | None, pl.DataFrame]) -> list[Check]:
    """Check that the predictions of each action's steps, or under None of all steps, beat each control.

    The actions' sign-flip tests against one control are adjusted together, by Benjamini–Hochberg. The random and
    translation controls are waived where a translation meets the gate itself.
    """
    cell, metric, checks = evidence.cell, evidence.metric, []
    shifted = {action: metric.overall(rows, "translation") for action, rows in steps.items()}
    waived = {action for action, error in shifted.items() if error is not None and error < cell.gates.one_step_error}
    for name, (control, spelt) in _UNBEATEN.items():
        gains = {a: metric.advantages(rows, name) for a, rows in steps.items() if name == "identity" or a not in waived}
        p_values = {action: sign_flip_p(each, cell.seed) for action, each in gains.items() if action is not None}
        adjusted = dict(zip(p_values, benjamini_hochberg(list(p_values.values())), strict=True))
        checks += [
            beats(
                f"beats_{name}",
                advantages,
                cell.gates,
                cell.seed,
                origin="ours" if action is None else "paper",
                scope={} if action is None else {"action": action},
                control=control,
                fails=f"{_stepped(evidence, action)} is not shown to be better than {spelt}",
                adjusted=None if action is None else adjusted[action],
            )
            for action, advantages in gains.items()
        ]
    return checks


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
    adjusted = {name: found.values_of("one_step", f"beats_{name}") for name in _UNBEATEN}
    rows: list[Row] = []
    for action, error in errors.items():
        own = steps.filter(key=action)
        own = own.filter(metric.counts(own["moved"].to_numpy()))
        losses = unit_means(metric.losses(own["map"].to_numpy(), own["moved"].to_numpy()), own["unit"].to_numpy())
        low, high = metric.finish(np.array(bootstrap_interval(losses, cell.seed))).tolist()
        rows.append([action, own.height, len(losses), error, low, high, *(q.get(action) for q in adjusted.values())])
    caption = (
        "The 95% interval is a percentile bootstrap over units. Each q is a sign-flip p against that control, adjusted "
        "across actions by Benjamini–Hochberg; it is blank where the control is waived, or the action is rare."
    )
    columns = ["action", "steps", "units", ERROR_NAMES[metric.kind], "low", "high", *(f"q {name}" for name in adjusted)]
    return [Table(name="actions", title="Each action", caption=caption, columns=columns, rows=rows)] if rows else []
