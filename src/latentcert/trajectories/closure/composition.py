"""`composition`: do two maps, applied in turn, land where the two actions do?"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Floats, norms
from latentcert.checks.check import ChecksAndMetrics, Interval, Metrics, beats, check, untestable
from latentcert.checks.resampling import (
    auroc,
    bootstrap_interval,
    effect_size,
    evenly_spaced,
    rank_test_p,
    sign_flip_p,
    unit_means,
)
from latentcert.inputs.forest import take
from latentcert.trajectories.change import bounded_ratio, overall_ratio
from latentcert.trajectories.closure.evidence import (
    SiteEvaluation,
    SiteEvidence,
    pair_name,
    read_score,
    without_repeats,
)
from latentcert.trajectories.closure.probes import gated_variables
from latentcert.trajectories.closure.settings import ClosureCell, Sampling

OrderGain = Callable[[SiteEvidence, pl.DataFrame], tuple[float | None, Interval]]

_NEEDS_CALLABLE = "Predictions of observed walks cannot be run in another order. Give the predictor as a callable."


def composition_checks(evidence: SiteEvidence) -> ChecksAndMetrics:
    """The error alone. Where it has no metrics, there is nothing else to check."""
    cell, fit, metric, paths, rows = (
        evidence.cell,
        evidence.fit,
        evidence.metric,
        evidence.tables["paths"],
        evidence.kept("paths"),
    )
    error = metric.overall(rows, "map")
    if error is None:
        return [untestable("error", _why_no_error(paths, rows))], {}
    fails = "Two predicted steps in a row land too far from where the real ones do"
    checks = [
        check(
            "error",
            error,
            "<",
            cell.gates.composition_error,
            origin="paper",
            measure="two-step error",
            fails=fails,
            interval=evidence.error_interval(rows),
        )
    ]
    metrics: Metrics = {
        "composition.relative": fit.scales.metric("relative").overall(rows, "map"),
        "composition.nrmse": fit.scales.metric("nrmse").overall(rows, "map"),
        "composition.paths": rows.height,
    }
    for name in ("direct", "reversed", "last", "shared", "fitted"):
        metrics[f"composition.control.{name}"] = metric.overall(rows, name)
    return checks, metrics


def _why_no_error(paths: pl.DataFrame, rows: pl.DataFrame) -> str:
    if not paths.height:
        return (
            "The test rows hold no path of two distinct actions that each change the state. "
            "Add trees that are two steps deep, or a second such action."
        )
    if rows.height and "map" not in rows.columns:
        return "Only one-step predictions were given. Add two_step_predictions, or give the predictor as a callable."
    return "Every two-step test path begins at a train or dev start, or does not move. Hold out new starts."


def direct_checks(evidence: SiteEvidence) -> ChecksAndMetrics:
    """A direct map that has too few paths to be determined, and is the less accurate, is no yardstick."""
    fit, metric, rows = evidence.fit, evidence.metric, evidence.kept("paths")
    composed, direct = metric.by_key(rows, "map"), metric.by_key(rows, "direct")
    paths = {pair_name(word): fitted.rows for word, fitted in fit.maps["direct"].items()}
    kept = [key for key in direct if paths[key] > fit.scales.source_rank or direct[key] <= composed[key]]
    rows = rows.filter(pl.col("key").is_in(kept))
    gap = metric.overall(rows, "direct_gap") if kept else None
    metrics: Metrics = {"composition.direct_gap": gap, "composition.left_out.direct_pairs": len(composed) - len(kept)}
    if gap is None:
        return [], metrics
    fails = "The composed maps are far from a map fitted on the two actions directly"
    gate, interval = evidence.cell.gates.direct_gap, evidence.error_interval(rows, "direct_gap")
    return [
        check(
            "direct_gap", gap, "<", gate, origin="paper", measure="gap to a direct map", fails=fails, interval=interval
        )
    ], metrics


def pooled_order_gain(evidence: SiteEvidence, rows: pl.DataFrame) -> tuple[float | None, Interval]:
    right, wrong = read_score(rows, "read"), read_score(rows, "reversed_read")
    return None if right is None or wrong is None else right - wrong, None


def variable_order_gain(evidence: SiteEvidence, rows: pl.DataFrame) -> tuple[float | None, Interval]:
    """Labels count as right only all together, since the order of two actions may matter to just one of them.

    With numbers it is the share of the reversed order's loss that is avoided: a slow state has a high R² either way.
    """
    if (state := evidence.fit.state) is None:
        return None, None
    truth, gated = state.from_columns("state", rows), gated_variables(evidence)
    right, wrong = (state.losses(state.from_columns(n, rows), truth)[:, gated] for n in ("read", "reversed_read"))
    if all(variable.labels is not None for variable in state):
        terms: list[Floats] = [np.subtract(wrong.any(axis=1), right.any(axis=1), dtype=float), np.ones(rows.height)]
    else:
        terms = [(wrong - right).sum(axis=1), wrong.sum(axis=1)]
    terms.append(np.ones(rows.height))
    return overall_ratio(terms), evidence.interval(bounded_ratio, terms, rows)


def order_checks(
    evidence: SiteEvidence, state_available: bool, order_gain: OrderGain, least_units: int
) -> ChecksAndMetrics:
    """They gate where order matters on paths of at least `least_units` units."""
    cell, metric, rows = evidence.cell, evidence.metric, evidence.kept("paths")
    rows = rows.filter(metric.counts(rows["moved"].to_numpy()))
    gated = rows.filter("order_matters")["unit"].n_unique() >= least_units
    if "reversed" not in rows.columns:
        return [untestable("beats_reversed", _NEEDS_CALLABLE)] if gated else [], {}
    # Where no order is known to matter, the figures are reported over all paths and gate nothing.
    rows = rows.filter("order_matters") if gated else rows
    unit = "unordered" if rows["unordered"].n_unique() >= cell.gates.min_units else "unit"
    advantages = metric.advantages(rows, "reversed", unit)
    gain, interval = order_gain(evidence, rows)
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
    if state_available:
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
                interval=interval,
            )
        )
    return checks, metrics


def overwrite_checks(evidence: SiteEvidence) -> ChecksAndMetrics:
    cell, metric, rows = evidence.cell, evidence.metric, evidence.kept("paths").filter("overwrites")
    composed, last = metric.overall(rows, "map"), metric.overall(rows, "last")
    if composed is None:
        return [], {}
    cost, interval = None, None
    if last is not None:
        (ours, weights), (alone, _) = metric.terms(rows, "map"), metric.terms(rows, "last")
        cost, interval = composed - last, evidence.interval(np.divide, [ours - alone, weights], rows)
    fails = "Where the last action overwrites the first, its map alone does better than composing both"
    made = check(
        "overwrite_cost",
        cost,
        "<=",
        cell.gates.overwrite_slack,
        origin="ours",
        measure="cost of an overwritten step",
        fails=fails,
        lacks=_NEEDS_CALLABLE,
        interval=interval,
    )
    return [made], {"composition.overwrite_cost": cost}


def commutator_rows(
    cell: ClosureCell, evaluation: SiteEvaluation, steps: pl.DataFrame, sampling: Sampling
) -> pl.DataFrame | None:
    """Each pair's commutator at each new test start."""
    matched, commute = cell.protocol.matched_pairs, evaluation.algebra.commute
    pairs = (
        list(dict.fromkeys((a, other) for a, *others in matched for other in others))
        if matched
        else sampling.commutators(list(itertools.combinations(evaluation.fit.scored, 2)), commute, cell.seed)
    )
    starts = np.unique(evaluation.held.parent[without_repeats(steps)["row"].to_numpy()])
    starts = starts[evenly_spaced(len(starts), sampling.probing_starts)]
    if not pairs or not len(starts) or not all(evaluation.endpoints.knows(a) for pair in pairs for a in pair):
        return None
    h, after = take(evaluation.array, starts), evaluation.endpoints.after
    single = {action: after(h, (action,)) for action in sorted({a for pair in pairs for a in pair})}
    frames = []
    for a, b in pairs:
        first, second = single[a], single[b]
        if first is None or second is None:
            return None
        one, other = np.asarray(after(first, (b,))), np.asarray(after(second, (a,)))
        # Two actions that undo each other end where they began, which would leave nothing to divide by.
        size = np.maximum(norms(one - h) + norms(other - h), norms(first - h) + norms(second - h)) / 2
        commutator = norms(one - other) / np.maximum(size, max(evaluation.fit.scales.metric("relative").floor, 1e-300))
        frame = pl.DataFrame({"row": starts, "unit": evaluation.held.units[starts], "commutator": commutator})
        frames.append(frame.with_columns(a=pl.lit(a), b=pl.lit(b), commute=pl.lit(commute(a, b), pl.Boolean)))
    return pl.concat(frames)


def by_pair(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("a", "b", "commute", maintain_order=True).agg(pl.col("commutator").mean())


def commutativity_checks(cell: ClosureCell, rows: pl.DataFrame | None) -> ChecksAndMetrics:
    if rows is None:
        lacks = "It needs two or more discrete actions whose maps can be applied in any order, and new test starts."
        return [untestable("auroc", lacks)], {}
    if cell.protocol.matched_pairs:
        return _matched_checks(cell, rows, cell.protocol.matched_pairs)
    pairs = by_pair(rows)
    apart, together = (pairs.filter(commute=value)["commutator"].to_numpy() for value in (False, True))
    if not len(apart) or not len(together):
        lacks = (
            f"The test needs pairs of actions known to commute, and pairs known not to. It has {len(together)} "
            f"and {len(apart)}. Only a state of labels shows which is which. List the first in protocol.commuting."
        )
        return [untestable("auroc", lacks)], {}
    area, p = auroc(apart, together), rank_test_p(apart, together)
    metrics: dict[str, float | None] = {
        "commutativity.auroc": area,
        "commutativity.p": p,
        "commutativity.commuting": together.mean(),
        "commutativity.non_commuting": apart.mean(),
    }
    if 1 / math.comb(len(apart) + len(together), len(apart)) >= cell.gates.alpha:
        lacks = f"No ranking of {len(apart) + len(together)} pairs of actions could be significant. Add actions."
        return [untestable("rank_test", lacks, origin="ours")], metrics
    fails = "The maps' commutators do not set the pairs that commute apart from those that do not"
    return [
        check("auroc", area, ">=", cell.gates.commutator_auroc, origin="paper", measure="AUROC", fails=fails),
        check("rank_test", p, "<", cell.gates.alpha, origin="ours", measure="p of the ranking", form="p", fails=fails),
    ], metrics


def _matched_checks(cell: ClosureCell, rows: pl.DataFrame, triples: Sequence[Sequence[str]]) -> ChecksAndMetrics:
    groups = rows.partition_by("a", "b", as_dict=True)

    def commutators(position: int) -> Floats:
        """(triples, starts)"""
        return np.stack([groups[triple[0], triple[position]]["commutator"].to_numpy() for triple in triples])

    apart, together = commutators(1), commutators(2)
    differences = unit_means((apart - together).mean(axis=0), next(iter(groups.values()))["unit"].to_numpy())
    low, high = bootstrap_interval(differences, cell.seed)
    size = effect_size(differences)
    fails = "Actions on one entity are not shown to commute less than their matched actions on two"
    return [
        beats(
            "beats_matched", differences, cell.gates, cell.seed, origin="paper", control="matched pairs", fails=fails
        ),
        check(
            "effect_size",
            size,
            ">=",
            cell.gates.commutator_effect,
            origin="ours",
            measure="effect size",
            fails=fails,
            lacks="An effect size needs two or more units. Hold out more.",
        ),
    ], {
        "commutativity.auroc": auroc(apart.mean(axis=1), together.mean(axis=1)),
        "commutativity.commuting": together.mean(),
        "commutativity.non_commuting": apart.mean(),
        "commutativity.difference": differences.mean(),
        "commutativity.difference.low": low,
        "commutativity.difference.high": high,
        "commutativity.dz": size,
        "commutativity.share_positive": np.mean(apart > together),
    }
