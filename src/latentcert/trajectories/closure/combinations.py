"""How the errors of actions with arguments are checked, where most combinations have only a few test steps."""

from typing import Literal

import polars as pl
import scipy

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
    """Search these steps for combinations whose error reaches the gate beyond chance, and give each of them a check.

    That takes `min_units` units, or else so many that reach the gate that T × their binomial tail ≤ `alpha`, among T
    combinations, at the other combinations' rate of such units. So a rare one can refute, and seldom by chance.
    """
    metric, gates = evidence.metric, evidence.cell.gates
    if "map" not in rows.columns or not (errors := metric.by_key(rows, "map")):
        return []
    counted = rows.filter(metric.counts(rows["moved"].to_numpy()))
    losses = counted.with_columns(loss=metric.losses(counted["map"].to_numpy(), counted["moved"].to_numpy()))
    cells = losses.group_by("key", "unit").agg(pl.col("loss").mean())
    misses, checks = metric.finish(cells["loss"].to_numpy()) >= gates.one_step_error, []
    for action in (action for action, error in errors.items() if error >= gates.one_step_error):
        own = (cells["key"] == action).to_numpy()
        rate = (misses[~own].sum() + 0.5) / ((~own).sum() + 1)
        chance = scipy.special.bdtrc(misses[own].sum() - 1, own.sum(), rate)
        if own.sum() >= gates.min_units or len(errors) * chance <= gates.alpha:
            checks.append(
                error_check(evidence, rows.filter(key=action), f'{stepped} of "{action}"', {"action": action})
            )
    return checks


def error_check(
    evidence: SiteEvidence,
    rows: pl.DataFrame,
    stepped: str,
    scope: dict[str, str],
    origin: Literal["paper", "ours"] = "ours",
) -> Check:
    """Check that the error of these steps, which the reason calls `stepped`, is under `one_step_error`."""
    return check(
        "error",
        evidence.metric.overall(rows, "map"),
        "<",
        evidence.cell.gates.one_step_error,
        origin=origin,
        scope=scope,
        measure="error",
        fails=f"{stepped} lands too far from where the real one does",
        **evidence.error_interval(rows),
    )
