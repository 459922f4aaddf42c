"""Version 1: predictions are judged by their distance in the representation, and by the level of the state."""

import polars as pl

from latentcert.claims.checks import ChecksAndMetrics, joined
from latentcert.closure.claims.composition import (
    composition_checks,
    direct_checks,
    order_checks,
    overwrite_checks,
    pooled_order_gain,
)
from latentcert.closure.claims.guards import blind_guards, pooled_state_guard
from latentcert.closure.claims.one_step import one_step_checks
from latentcert.closure.claims.state import Stratum, pooled_probe_checks, state_checks
from latentcert.closure.endpoints import Endpoints
from latentcert.closure.evidence import SiteEvidence
from latentcert.closure.probes import with_pooled_probes
from latentcert.closure.sampling import UNBOUNDED
from latentcert.closure.settings import ClosureGates
from latentcert.closure.sites import SiteFit
from latentcert.dynamics.forest import Forest


class FirstRules:
    intervals = False
    flips = False
    sampling = UNBOUNDED
    stored_note = (
        "Stored predictions cannot be made again under the wrong action, so a nonlinear predictor that ignores the "
        "action could pass. Give it as a callable to test that."
    )

    def least_share(self, gates: ClosureGates) -> float:
        return 0.0

    def idle_actions(self, train: Forest) -> list[str]:
        return [action for action, moves in train.steps().items() if train.keeps_state(moves)]

    def with_probes(
        self, endpoints: Endpoints, train: Forest, dev: Forest, site: str, labels: list[str], seed: int
    ) -> SiteFit:
        return with_pooled_probes(endpoints.fit, train, dev, site, labels, seed)

    def further_tables(self, evidence: SiteEvidence) -> dict[str, pl.DataFrame | None]:
        return {}

    def probe_checks(self, evidence: SiteEvidence, rows: pl.DataFrame, stratum: Stratum) -> ChecksAndMetrics:
        return pooled_probe_checks(evidence, rows, stratum)

    def state_available(self, evidence: SiteEvidence, every_stratum: bool = True) -> ChecksAndMetrics:
        return state_checks(evidence, self.probe_checks, every_stratum)

    def one_step(self, evidence: SiteEvidence, available: bool) -> ChecksAndMetrics:
        return joined(one_step_checks(evidence), self.guards(evidence, "one_step", available))

    def composition(self, evidence: SiteEvidence, available: bool) -> ChecksAndMetrics:
        checks, metrics = composition_checks(evidence)
        if not metrics:
            return checks, metrics
        return joined(
            (checks, metrics),
            self.direct(evidence),
            self.order(evidence, available),
            overwrite_checks(evidence),
            self.guards(evidence, "composition", available),
        )

    def direct(self, evidence: SiteEvidence) -> ChecksAndMetrics:
        return direct_checks(evidence)

    def order(self, evidence: SiteEvidence, available: bool) -> ChecksAndMetrics:
        return order_checks(evidence, available, pooled_order_gain, least_units=1)

    def guards(self, evidence: SiteEvidence, claim: str, available: bool) -> ChecksAndMetrics:
        on_state = gating(pooled_state_guard(evidence, claim), available and evidence.kept("steps").height > 0)
        return joined(blind_guards(evidence, claim), on_state)


def gating(found: ChecksAndMetrics, gates: bool) -> ChecksAndMetrics:
    """The figures are reported either way."""
    return found if gates else ([], found[1])
