"""`state_available`: can a linear probe read the state?"""

from functools import partial

import numpy as np
import polars as pl

from latentcert.claims.checks import check, untestable
from latentcert.closure.claims.shared import ChecksAndMetrics, Metrics
from latentcert.closure.evidence import as_columns, read_score
from latentcert.closure.forest import Forest
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit
from latentcert.numerics.spectrum import Matrix
from latentcert.schema.claim import Check


def probe_rows(held: Forest, site: str, fit: SiteFit, labels: list[str]) -> pl.DataFrame | None:
    """What both probes read from each natural representation. None without states."""
    states = held.states(labels)
    if states is None:
        return None
    rows = np.flatnonzero(held.ordinary)
    natural = Matrix.of(held.at(site), rows)
    return pl.DataFrame(
        {"row": rows}
        | as_columns("state", states[rows])
        | as_columns("read", fit.probes["true"].read(natural))
        | as_columns("permuted_read", fit.probes["permuted"].read(natural))
    )


def state_checks(
    cell: ClosureCell, held: Forest, rows: pl.DataFrame | None, train: Forest | None = None
) -> ChecksAndMetrics:
    """With `train`, each of its strata must be among the held rows too, so that leaving one out gains nothing."""
    if rows is None:
        return [untestable("probe", "There are no state labels. Add a state column, or state_* columns.")], {}
    checks, score, control = _probe_checks(cell, rows)
    metrics: Metrics = {"probe.accuracy": score, "probe.control": control}
    for column in cell.protocol.strata:
        tags = held.table[column].gather(rows["row"])
        for value in tags.drop_nulls().unique().sort():
            stratum, score, _ = _probe_checks(cell, rows.filter(tags.eq_missing(value)), {column: value})
            checks += stratum
            metrics[f"probe.{column}.{value}"] = score
        trained = set(train.table[column].filter(train.ordinary).drop_nulls().unique()) if train else set()
        for value in sorted(trained - set(tags.drop_nulls().unique())):
            absent = f'No test row has {column} "{value}", which protocol.strata gates. Hold some out.'
            checks.append(untestable("probe", absent, {column: value}, "ours"))
    return checks, metrics


def _probe_checks(
    cell: ClosureCell, rows: pl.DataFrame, stratum: dict[str, str] | None = None
) -> tuple[list[Check], float | None, float | None]:
    """The two checks, and the scores of the probe and of its control."""
    score, control = read_score(rows, "read"), read_score(rows, "permuted_read")
    lacks = "The state does not vary on the test rows. Hold out more states."
    gated = partial(check, origin="ours" if stratum else "paper", scope=stratum, lacks=lacks)
    unread = f"A linear probe cannot read the state{' in one stratum' if stratum else ''}"
    chance = f"{'In one stratum, the' if stratum else 'The'} probe does no better than one fitted on permuted labels"
    checks = [
        gated("probe", score, ">=", cell.gates.probe, fails=unread),
        gated("probe_over_permuted", score, ">", control, fails=chance),
    ]
    return checks, score, control
