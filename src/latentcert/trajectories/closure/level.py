"""The paper's part of `state_available`: does a linear probe read the state, on all held rows and in each stratum?"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.checks.check import ChecksAndMetrics, untestable
from latentcert.checks.records import Check
from latentcert.trajectories.availability import Readings, probe_checks
from latentcert.trajectories.closure.evidence import SiteEvidence
from latentcert.trajectories.probes import NO_STATE


def level_checks(
    evidence: SiteEvidence, excusable: Array | None = None, every_stratum: bool = True
) -> ChecksAndMetrics:
    """The checks of the linear probe. `excusable` variables need not be read; by default, those that never change.

    With `every_stratum`, a stratum of `train` that the held rows lack is untestable, so leaving it out gains nothing.
    """
    rows, probes = evidence.tables.get("probe"), evidence.fit.probes
    if rows is None or probes is None:
        return [untestable("probe", NO_STATE)], {}
    if not rows.height:
        return [untestable("probe", "There are no test rows to read. Hold some out.")], {}
    space, held, train = probes.space, evidence.evaluation.held, evidence.evaluation.known[0]
    if excusable is None:
        changes = [any(space.state.variables[v].changes for v in each.variables) for each in space.quantities]
        excusable = np.logical_not(changes)

    def checked(own: pl.DataFrame, stratum: dict[str, str] | None) -> ChecksAndMetrics:
        """The checks on some rows of the table. A linear probe is never unfinished: it is what the claim is about."""
        truth, read, permuted = (space.state.from_columns(name, own) for name in ("state", "read", "permuted_read"))
        readings, finished = Readings(truth, read, permuted, own["unit"].to_numpy()), np.zeros(len(space), bool)
        return probe_checks(space, readings, excusable, finished, evidence.cell.gates, "A linear probe", stratum)

    checks, metrics = checked(rows, None)
    for column in evidence.cell.protocol.strata:
        tags = held.table[column].gather(rows["row"])
        for value in tags.drop_nulls().unique().sort():
            stratum, figures = checked(rows.filter(tags.eq_missing(value)), {column: value})
            checks += stratum
            metrics[f"probe.{column}.{value}"] = figures.get("probe.accuracy")
        trained = set(train.table[column].filter(train.ordinary).drop_nulls().unique()) if every_stratum else set()
        for value in sorted(trained - set(tags.drop_nulls().unique())):
            absent = f'No test row has {column} "{value}", which protocol.strata gates. Hold some out.'
            checks.append(untestable("probe", absent, {column: value}, "ours"))
    return checks, metrics


def is_readable(checks: Sequence[Check]) -> bool:
    """Whether every check of the linear probe among these has a value that meets its gate, whatever its interval.

    Only then does it mean anything to read the state from a prediction.
    """
    return all(
        made.value is not None and (made.value > made.threshold if made.op == ">" else made.value >= made.threshold)
        for made in checks
        if made.name.startswith("probe")
    )
