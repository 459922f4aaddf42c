"""`state_available`: can a linear probe read the state, on all test rows and in each gated stratum?"""

from collections.abc import Callable
from functools import partial

import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, check, untestable
from latentcert.closure.evidence import SiteEvidence, read_score
from latentcert.dynamics.availability import NO_STATE, Readings, availability_checks, on_rows
from latentcert.schema.base import Array

Stratum = dict[str, str] | None
ProbeChecks = Callable[[SiteEvidence, pl.DataFrame, Stratum], ChecksAndMetrics]


def state_checks(evidence: SiteEvidence, probe_checks: ProbeChecks, every_stratum: bool) -> ChecksAndMetrics:
    """With `every_stratum`, each of `train` must be among the held rows too, so that leaving one out gains nothing."""
    if (rows := evidence.tables.get("probe")) is None:
        return [untestable("probe", NO_STATE)], {}
    held, train = evidence.evaluation.held, evidence.evaluation.known[0]
    checks, metrics = probe_checks(evidence, rows, None)
    for column in evidence.cell.protocol.strata:
        tags = held.table[column].gather(rows["row"])
        for value in tags.drop_nulls().unique().sort():
            stratum, figures = probe_checks(evidence, rows.filter(tags.eq_missing(value)), {column: value})
            checks += stratum
            metrics[f"probe.{column}.{value}"] = figures["probe.accuracy"]
        trained = set(train.table[column].filter(train.ordinary).drop_nulls().unique()) if every_stratum else set()
        for value in sorted(trained - set(tags.drop_nulls().unique())):
            absent = f'No test row has {column} "{value}", which protocol.strata gates. Hold some out.'
            checks.append(untestable("probe", absent, {column: value}, "ours"))
    return checks, metrics


def pooled_probe_checks(evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
    score, control = read_score(rows, "read"), read_score(rows, "permuted_read")
    lacks = "The state does not vary on the test rows. Hold out more states."
    gated = partial(check, origin="ours" if stratum else "paper", scope=stratum, lacks=lacks)
    unread = f"A linear probe cannot read the state{on_rows(stratum)}"
    chance = f"The probe reads the state{on_rows(stratum)} no better than one fitted on shuffled states"
    checks = [
        gated("probe", score, ">=", evidence.cell.gates.probe, measure="probe score", fails=unread),
        gated("probe_over_permuted", score, ">", control, measure="score against shuffled states", fails=chance),
    ]
    return checks, {"probe.accuracy": score, "probe.control": control}


def variable_probe_checks(evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
    state, cell = evidence.state, evidence.cell
    readings = Readings.of(state, rows, evidence.evaluation.held.units[rows["row"].to_numpy()])
    return availability_checks(state, gated_variables(evidence), readings, cell.gates, cell.seed, stratum)


def gated_variables(evidence: SiteEvidence) -> Array:
    return evidence.evaluation.held.gated_variables(evidence.state, evidence.truth)
