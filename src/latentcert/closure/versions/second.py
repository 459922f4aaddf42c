"""Version 2 also asks of each variable of the state: does it change as it should, and because of the action?"""

import numpy as np
import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, all_pass, joined
from latentcert.closure.claims.composition import direct_checks, order_checks, variable_order_gain
from latentcert.closure.claims.effect import effect_guards, effect_tables
from latentcert.closure.claims.guards import (
    TABLES,
    blind_guards,
    change_guards,
    unfelt_actions,
    variable_state_guards,
    walk_changes,
)
from latentcert.closure.claims.state import Stratum, variable_probe_checks
from latentcert.closure.endpoints import Endpoints
from latentcert.closure.evidence import SiteEvidence
from latentcert.closure.probes import with_variable_probes
from latentcert.closure.sampling import BOUNDED
from latentcert.closure.settings import ClosureGates
from latentcert.closure.sites import SiteFit
from latentcert.closure.versions.first import FirstRules, gating
from latentcert.dynamics.forest import Forest

_JITTER = 0.05


class SecondRules(FirstRules):
    intervals = True
    flips = True
    sampling = BOUNDED
    stored_note = (
        "Stored predictions cannot be made again under another action. So their effect is measured only along the "
        "differences that the fitted maps predict between actions. Nor can latentcert tell whether they were made "
        "without seeing the frames that they predict. Give the predictor as a callable for the whole test."
    )

    def least_share(self, gates: ClosureGates) -> float:
        return gates.least_step

    def idle_actions(self, train: Forest) -> list[str]:
        """A measured state jitters even under an action that does nothing."""
        if (state := train.fitted_state(np.flatnonzero(train.ordinary))) is None:
            return []
        states = state.encode(train.table)
        losses = {action: state.losses(states[m.start], states[m.target]) for action, m in train.steps().items()}
        jitter = _JITTER**2 * np.vstack(list(losses.values())).mean(axis=0) * [v.labels is None for v in state]
        return [action for action, each in losses.items() if (each.mean(axis=0) <= jitter).all()]

    def with_probes(
        self, endpoints: Endpoints, train: Forest, dev: Forest, site: str, labels: list[str], seed: int
    ) -> SiteFit:
        return with_variable_probes(endpoints, train, dev, site, seed)

    def further_tables(self, evidence: SiteEvidence) -> dict[str, pl.DataFrame | None]:
        return effect_tables(evidence)

    def probe_checks(self, evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
        return variable_probe_checks(evidence, rows, stratum)

    def direct(self, evidence: SiteEvidence) -> ChecksAndMetrics:
        # An affine map is no standard for a user's predictor.
        return gating(direct_checks(evidence), not evidence.evaluation.endpoints.own)

    def order(self, evidence: SiteEvidence, available: bool) -> ChecksAndMetrics:
        # States that seldom recur imply an order for a stray path or two, which must not leave a study untestable.
        least_units = 1 if evidence.cell.protocol.commuting is not None else evidence.cell.gates.min_units
        return order_checks(evidence, available, variable_order_gain, least_units)

    def guards(self, evidence: SiteEvidence, claim: str, available: bool) -> ChecksAndMetrics:
        blind = blind_guards(evidence, claim)
        if not evidence.fit.state or not evidence.kept("steps").height:
            return blind
        if "guards" not in evidence.shared:
            read = (name for name, table in TABLES.items() if "read_0" in evidence.tables[table].columns)
            changes = {name: walk_changes(evidence, name) for name in read}
            evidence.shared["guards"] = changes, *effect_guards(evidence, changes)
        found, effect, missed = evidence.shared["guards"]
        on_state = joined(variable_state_guards(evidence, claim), change_guards(evidence, claim, found[claim]))
        if claim == "one_step":
            on_state = joined(on_state, (unfelt_actions(evidence), {}), effect, missed)
        # Beside a large drift, an action-blind map is nearly as good as an exact one.
        waived = available and bool(effect[0]) and all_pass(effect[0])
        return joined(gating(on_state, available), gating(blind, not waived))
