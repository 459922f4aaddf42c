"""`composition`: do two maps, applied in turn, land where the two actions do?"""

import polars as pl

from latentcert.claims.checks import check, untestable
from latentcert.claims.controls import beats
from latentcert.closure.claims.shared import ChecksAndMetrics, Metrics, guards
from latentcert.closure.evidence import pair_name, read_score, without_repeats
from latentcert.closure.metrics import ErrorMetric
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit
from latentcert.numerics.inference import bootstrap_interval, effect_size, sign_flip_p

_NEEDS_CALLABLE = "Predictions of observed walks cannot be run in another order. Give the predictor as a callable."


def composition_checks(cell: ClosureCell, fit: SiteFit, paths: pl.DataFrame, state_available: bool) -> ChecksAndMetrics:
    metric = fit.scales.metric(cell.protocol.error)
    rows = without_repeats(paths)
    error = metric.overall(rows, "map")
    if error is None:
        return [untestable("error", _why_no_error(paths, rows))], {}
    fails = "Two maps applied in turn land too far from the natural two-step endpoint"
    checks = [check("error", error, "<", cell.gates.composition_error, origin="paper", fails=fails)]
    metrics: Metrics = {
        "composition.relative": fit.scales.metric("relative").overall(rows, "map"),
        "composition.nrmse": fit.scales.metric("nrmse").overall(rows, "map"),
        "composition.paths": rows.height,
    }
    for name in ("direct", "reversed", "last", "shared", "fitted"):
        metrics[f"composition.control.{name}"] = metric.overall(rows, name)
    for more_checks, more_metrics in (
        _direct(cell, fit, metric, rows),
        _order(cell, metric, rows, state_available),
        _overwriting(cell, metric, rows.filter("overwrites")),
        guards(cell.gates, metric, rows, state_available, "composition"),
    ):
        checks += more_checks
        metrics |= more_metrics
    return checks, metrics


def _why_no_error(paths: pl.DataFrame, rows: pl.DataFrame) -> str:
    if not paths.height:
        return "The test rows hold no path of two distinct actions. Add trees that are two steps deep."
    if rows.height and "map" not in rows.columns:
        return "Only one-step predictions were given. Add two_step_predictions, or give the predictor as a callable."
    return "Every two-step test path begins at a train or dev start, or does not move. Hold out new starts."


def _direct(cell: ClosureCell, fit: SiteFit, metric: ErrorMetric, rows: pl.DataFrame) -> ChecksAndMetrics:
    """A direct map that has too few paths to be determined, and is the less accurate, is no yardstick."""
    composed, direct = metric.by_key(rows, "map"), metric.by_key(rows, "direct")
    paths = {pair_name(word): fitted.rows for word, fitted in fit.maps["direct"].items()}
    kept = [key for key in direct if paths[key] > fit.scales.source_rank or direct[key] <= composed[key]]
    gap = metric.overall(rows.filter(pl.col("key").is_in(kept)), "direct_gap") if kept else None
    metrics: Metrics = {"composition.direct_gap": gap, "composition.left_out.direct_pairs": len(composed) - len(kept)}
    if gap is None:
        return [], metrics
    fails = "The composed maps are far from a map fitted on the two actions directly"
    return [check("direct_gap", gap, "<", cell.gates.direct_gap, origin="paper", fails=fails)], metrics


def _order(cell: ClosureCell, metric: ErrorMetric, rows: pl.DataFrame, state_available: bool) -> ChecksAndMetrics:
    rows = rows.filter(metric.counts(rows["moved"].to_numpy()))
    gated = bool(rows["order_matters"].any())
    if "reversed" not in rows.columns:
        return [untestable("beats_reversed", _NEEDS_CALLABLE)] if gated else [], {}
    # Where no order is known to matter, the figures are reported over all paths and gate nothing.
    rows = rows.filter("order_matters") if gated else rows
    unit = "unordered" if rows["unordered"].n_unique() >= cell.gates.min_units else "unit"
    advantages = metric.advantages(rows, "reversed", unit)
    right, wrong = read_score(rows, "read"), read_score(rows, "reversed_read")
    gain = None if right is None or wrong is None else right - wrong
    metrics: Metrics = {
        "composition.order_advantage": (metric.overall(rows, "reversed") or 0.0) - (metric.overall(rows, "map") or 0.0),
        "composition.order_p": sign_flip_p(advantages, cell.seed),
        "composition.order_dz": effect_size(advantages),
        "composition.order_probe_gain": gain,
    }
    if metric.kind == "relative":
        low, high = bootstrap_interval(advantages, cell.seed)
        metrics |= {"composition.order_advantage.low": low, "composition.order_advantage.high": high}
    if not gated:
        return [], metrics
    fails = "The right order does not beat the reversed order"
    checks = [beats("beats_reversed", advantages, cell.gates, cell.seed, origin="paper", fails=fails)]
    if state_available:
        fails = "The probe reads the end state about as well from the reversed order"
        checks.append(check("order_probe_gain", gain, ">=", cell.gates.order_probe_gain, origin="paper", fails=fails))
    return checks, metrics


def _overwriting(cell: ClosureCell, metric: ErrorMetric, rows: pl.DataFrame) -> ChecksAndMetrics:
    composed, last = metric.overall(rows, "map"), metric.overall(rows, "last")
    if composed is None:
        return [], {}
    cost = None if last is None else composed - last
    fails = "Where the last action overwrites the first, its map alone does better than composing both"
    made = check(
        "overwrite_cost", cost, "<=", cell.gates.overwrite_slack, origin="ours", fails=fails, lacks=_NEEDS_CALLABLE
    )
    return [made], {"composition.overwrite_cost": cost}
