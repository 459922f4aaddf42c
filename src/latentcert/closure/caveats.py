"""What a reader of closure's headline alone would wrongly conclude."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.claims.caveats import borderline
from latentcert.claims.findings import Findings
from latentcert.closure.claims.state import gated_variables
from latentcert.closure.evidence import SiteEvidence
from latentcert.closure.long_words import LENGTHS, word_rows
from latentcert.closure.sampling import BOUNDED
from latentcert.dynamics.last_action import add_last_action
from latentcert.schema.claim import Claim, Verdict


def add_caveats(evidence: SiteEvidence, claims: Mapping[str, Claim], found: Findings) -> None:
    """With the figures and evidence that they rest on."""
    found.caveats |= borderline(claims)
    if evidence.fit.state:
        train, held = evidence.evaluation.known[0], evidence.evaluation.held
        add_last_action(evidence.state, gated_variables(evidence), train, held, found)
    if claims["closure"].verdict != Verdict.SUPPORTED:
        return
    if claims["behaviour"].verdict == Verdict.NOT_SUPPORTED:
        worst = min(found.values_of("behaviour", "accuracy").values())
        found.caveats["behaviour"] = (
            f"The model itself gets as few as {worst:.0%} of its answers right, so the maps describe its "
            "representation and do not show that it can do the task."
        )
    if length := _first_miss(evidence, found):
        found.caveats["diverges"] = (
            f"After {length} steps in a row the error is over its gate, so what holds for two steps does not hold for "
            "long rollouts."
        )


def _first_miss(evidence: SiteEvidence, found: Findings) -> int | None:
    kept, tables = evidence.kept("steps")["row"].to_numpy(), []
    for length in LENGTHS[2:]:
        if (rows := word_rows(evidence.evaluation, kept, length, BOUNDED.probing_starts)) is None:
            break
        tables.append(rows)
        found.tables[f"words/{evidence.evaluation.site}"] = pl.concat(tables)
        with np.errstate(over="ignore"):
            error = evidence.metric.error(rows["map"].to_numpy(), rows["moved"].to_numpy())
        found.metrics[f"word_error.{length}"] = error
        if error is not None and error >= evidence.cell.gates.composition_error:
            return length
    return None
