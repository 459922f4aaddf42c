"""Version 1: predictions are judged by their distance in the representation, and by the level of the state."""

import numpy as np
import polars as pl

from latentcert.checks.check import ChecksAndMetrics, all_pass, joined
from latentcert.inputs.forest import Forest
from latentcert.trajectories.closure.composition import (
    composition_checks,
    direct_checks,
    order_checks,
    overwrite_checks,
    pooled_order_gain,
    variable_order_gain,
)
from latentcert.trajectories.closure.evidence import Endpoints, SiteEvidence
from latentcert.trajectories.closure.guards import (
    TABLES,
    blind_guards,
    change_guards,
    effect_guards,
    effect_tables,
    pooled_state_guard,
    unfelt_actions,
    variable_state_guards,
    walk_changes,
)
from latentcert.trajectories.closure.one_step import one_step_checks
from latentcert.trajectories.closure.probes import (
    Stratum,
    pooled_probe_checks,
    state_checks,
    variable_probe_checks,
    with_pooled_probes,
    with_variable_probes,
)
from latentcert.trajectories.closure.settings import BOUNDED, UNBOUNDED, ClosureGates
from latentcert.trajectories.closure.sites import SiteFit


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
