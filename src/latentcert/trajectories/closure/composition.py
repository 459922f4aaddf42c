"""The claim `composition`: do two maps, applied in turn, land where the two actions do?"""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats
from latentcert.checks.check import NOT_FINITE, ChecksAndMetrics, Metrics, beats, check, joined, untestable
from latentcert.checks.resampling import bootstrap_interval, effect_size, sign_flip_p
from latentcert.trajectories.closure.evidence import SiteEvidence, Spread, pair_name
from latentcert.trajectories.closure.guards import drift_guards

_LEAST_DIVISOR, _LARGEST_RATIO = 1e-12, 1e6
_NEEDS_CALLABLE = "Predictions of observed walks cannot be run in another order. Give the predictor as a callable."


def composition_checks(evidence: SiteEvidence, readable: bool) -> ChecksAndMetrics:
    """The checks and metrics of `composition` on two-step paths: error < `composition_error`, controls and guards."""
    fit, metric, rows = evidence.fit, evidence.metric, evidence.without_repeats("paths")
    error = metric.overall(rows, "map")
    if error is None:
        return [untestable("error", _why_no_error(evidence.tables["paths"], rows))], {}
    made = check(
        "error",
        error,
        "<",
        evidence.cell.gates.composition_error,
        origin="paper",
        measure="two-step error",
        fails="Two predicted steps in a row land too far from where the real ones do",
        **evidence.error_interval(rows),
    )
    metrics: Metrics = {
        "composition.relative": fit.scales.metric("relative").overall(rows, "map"),
        "composition.nrmse": fit.scales.metric("nrmse").overall(rows, "map"),
        "composition.paths": rows.height,
    }
    for name in ("direct", "reversed", "last", "shared", "fitted"):
        metrics[f"composition.control.{name}"] = metric.overall(rows, name)
    return joined(
        ([made], metrics),
        _direct_checks(evidence),
        _order_checks(evidence, readable),
        _overwrite_checks(evidence),
        drift_guards(evidence, "composition", readable),
    )


def _why_no_error(paths: pl.DataFrame, rows: pl.DataFrame) -> str:
    """The reason, with advice, why no two-step error could be computed from these paths."""
    if not paths.height:
        return (
            "The test rows hold no path of two distinct actions that each change the state. "
            "Add trees that are two steps deep, or a second such action."
        )
    if rows.height and "map" not in rows.columns:
        return "Only one-step predictions were given. Add two_step_predictions, or give the predictor as a callable."
    return "Every two-step test path begins at a train or dev start, or does not move. Hold out new starts."


def _direct_checks(evidence: SiteEvidence) -> ChecksAndMetrics:
    """Check that the error of the composed maps against a directly fitted two-action map < `direct_gap`.

    A direct map that has too few paths to be determined, and is the less accurate, is left out.
    """
    fit, metric, rows = evidence.fit, evidence.metric, evidence.without_repeats("paths")
    composed, direct = metric.by_key(rows, "map"), metric.by_key(rows, "direct")
    paths = {pair_name(word): fitted.rows for word, fitted in fit.maps["direct"].items()}
    kept = [key for key in direct if paths[key] > fit.scales.source_rank or direct[key] <= composed[key]]
    rows = rows.filter(pl.col("key").is_in(kept))
    gap = metric.overall(rows, "direct_gap") if kept else None
    metrics: Metrics = {"composition.direct_gap": gap, "composition.left_out.direct_pairs": len(composed) - len(kept)}
    # An affine map is no standard for a user's predictor.
    if gap is None or evidence.evaluation.endpoints.from_user:
        return [], metrics
    fails = "The composed maps are far from a map fitted on the two actions directly"
    gate, spread = evidence.cell.gates.direct_gap, evidence.error_interval(rows, "direct_gap")
    made = check("direct_gap", gap, "<", gate, origin="paper", measure="gap to a direct map", fails=fails, **spread)
    return [made], metrics


def _order_checks(evidence: SiteEvidence, readable: bool) -> ChecksAndMetrics:
    """Check that two steps beat their reversed order, and that the probe gains `order_probe_gain` over it.

    They gate only on paths where the order is known to matter, and the second only if the state is `readable`.
    """
    cell, metric, rows = evidence.cell, evidence.metric, evidence.without_repeats("paths")
    rows = rows.filter(metric.counts(rows["moved"].to_numpy()))
    # States that seldom recur imply an order for a stray path or two, which must not leave a study untestable.
    least_units = 1 if cell.protocol.commuting is not None else cell.gates.min_units
    gated = rows.filter("order_matters")["unit"].n_unique() >= least_units
    if "reversed" not in rows.columns:
        return [untestable("beats_reversed", _NEEDS_CALLABLE)] if gated else [], {}
    # Where no order is known to matter, the figures are reported over all paths and gate nothing.
    rows = rows.filter("order_matters") if gated else rows
    unit = "unordered" if rows["unordered"].n_unique() >= cell.gates.min_units else "unit"
    advantages = metric.advantages(rows, "reversed", unit)
    gain, spread = _order_gain(evidence, rows)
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
    fails = "Two steps in the right order are not shown to predict better than in the reverse order"
    checks = [
        beats(
            "beats_reversed",
            advantages,
            cell.gates,
            cell.seed,
            origin="paper",
            control="the reverse order",
            fails=fails,
        )
    ]
    if readable:
        fails = "The probe reads the end state about as well from the reversed order"
        checks.append(
            check(
                "order_probe_gain",
                gain,
                ">=",
                cell.gates.order_probe_gain,
                origin="paper",
                measure="gain over the reverse order",
                fails=fails,
                **spread,
            )
        )
    return checks, metrics


def _order_gain(evidence: SiteEvidence, rows: pl.DataFrame) -> tuple[float | None, Spread]:
    """How much better the end state is read from the right order than from the reversed one, with an interval.

    Labels count as right only all together, since the order of two actions may matter to just one of them. With numbers
    it is the share of the reversed order's loss that is avoided: a slow state has a high R² either way.
    """
    evaluation = evidence.evaluation
    if evidence.fit.probes is None or evaluation.truth is None:
        return None, {}
    space = evidence.fit.probes.space
    state, ones = space.state, np.ones(rows.height)
    gated = evaluation.held.gated_variables(state, evaluation.truth)
    truth, *read = (state.from_columns(name, rows) for name in ("state", "read", "reversed_read"))
    if all(variable.labels is not None for variable in state):
        right, wrong = (1.0 * (each != truth)[:, gated].any(axis=1) for each in read)
        terms = [wrong - right, ones, ones]
    else:
        counted = np.array([gated[list(each.variables)].any() for each in space.quantities])[space.owner]
        right, wrong = (np.square(space.embed(each) - space.embed(truth))[:, counted].sum(axis=1) for each in read)
        terms = [wrong - right, wrong, ones]
    return float(_bounded_ratio(*np.sum(terms, axis=1))), evidence.interval(_bounded_ratio, terms, rows)


def _bounded_ratio(above: Floats, below: Floats, rows: Floats) -> Floats:
    """The ratio of two sums over so many `rows`, clipped so that a divisor of zero gives no NaN."""
    return np.clip(above / np.maximum(below, _LEAST_DIVISOR * rows), -_LARGEST_RATIO, _LARGEST_RATIO)


def _overwrite_checks(evidence: SiteEvidence) -> ChecksAndMetrics:
    """Check that error(both maps) − error(last map) ≤ `overwrite_slack`, where the last action overwrites the first."""
    cell, metric, rows = evidence.cell, evidence.metric, evidence.without_repeats("paths").filter("overwrites")
    composed, last = metric.overall(rows, "map"), metric.overall(rows, "last")
    if composed is None:
        return [], {}
    cost, spread = None, Spread()
    if last is not None:
        (ours, weights), (alone, _) = metric.terms(rows, "map"), metric.terms(rows, "last")
        cost, spread = composed - last, evidence.interval(np.divide, [ours - alone, weights], rows)
    fails = "Where the last action overwrites the first, its map alone does better than composing both"
    made = check(
        "overwrite_cost",
        cost,
        "<=",
        cell.gates.overwrite_slack,
        origin="ours",
        measure="cost of an overwritten step",
        fails=fails,
        lacks=_NEEDS_CALLABLE if cost is None else NOT_FINITE,
        **spread,
    )
    return [made], {"composition.overwrite_cost": cost}
