"""How the errors of actions with arguments are checked, where most combinations have only a few test steps."""

import numpy as np
import polars as pl

from latentcert.checks.check import check
from latentcert.checks.records import Check
from latentcert.inputs.combinations import value_name
from latentcert.trajectories.closure.evidence import SiteEvaluation, SiteEvidence


def action_groups(evaluation: SiteEvaluation) -> dict[str, list[str]]:
    """What is checked as one action, with its scored labels: each plain action, or each value such as "verb=pour"."""
    combinations, groups = evaluation.held.combinations, dict[str, list[str]]()
    for action in evaluation.fit.scored:
        for name in [value_name(*value) for value in combinations[action].items()] if combinations else [action]:
            groups.setdefault(name, []).append(action)
    return dict(sorted(groups.items()))


def combination_checks(evidence: SiteEvidence, rows: pl.DataFrame, stepped: str) -> list[Check]:
    """Check the error of each combination that has `min_units` units in these rows, or else that stands out.

    One stands out if all its steps reach the gate, in n ≥ 2 units, and T qⁿ ≤ `alpha`. Here q is the share of all steps
    that reach it, and T the number of combinations. So a rare one can refute, but seldom by chance.
    """
    metric, gates = evidence.metric, evidence.cell.gates
    if "map" not in rows.columns or not (rows := rows.filter(metric.counts(rows["moved"].to_numpy()))).height:
        return []
    misses = metric.finish(metric.losses(rows["map"].to_numpy(), rows["moved"].to_numpy())) >= gates.one_step_error
    each, checks = rows.with_columns(misses=misses).partition_by("key", as_dict=True), []
    for (action,), own in each.items():
        units = own["unit"].n_unique()
        stands_out = units > 1 and own["misses"].all() and len(each) * np.mean(misses) ** units <= gates.alpha
        if units >= gates.min_units or stands_out:
            checks.append(error_check(evidence, own, f'{stepped} of "{action}"', {"action": str(action)}))
    return checks


def error_check(evidence: SiteEvidence, rows: pl.DataFrame, stepped: str, scope: dict[str, str]) -> Check:
    """Check that the error of these steps, which the reason calls `stepped`, is under `one_step_error`."""
    return check(
        "error",
        evidence.metric.overall(rows, "map"),
        "<",
        evidence.cell.gates.one_step_error,
        origin="ours",
        scope=scope,
        measure="error",
        fails=f"{stepped} lands too far from where the real one does",
        **evidence.error_interval(rows),
    )
