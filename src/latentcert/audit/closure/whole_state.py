"""Version 1's own rules: the state is read as a whole, and a prediction is judged by its level."""

from collections.abc import Callable

import numpy as np
import polars as pl

from latentcert.audit.blocks import rows_of
from latentcert.audit.cell import Cell
from latentcert.audit.closure.dynamics import Dynamics
from latentcert.audit.closure.errors import Walked
from latentcert.audit.columns import states_in
from latentcert.audit.figures import Near, Stage, difference
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.inference import stream
from latentcert.audit.probes import Labelled, Probe, score, settle_probe
from latentcert.audit.ridge import spans
from latentcert.audit.state.readout import CLAIM, Readout, Sample
from latentcert.checks.arrays import Array, Json
from latentcert.checks.records import Origin


def changes_at_all(train: Forest, steps: Walks) -> bool:
    return any(column.gather(steps.source).ne_missing(column.gather(steps.end)).any() for column in train.variables)


class WholeState(Readout):
    def __init__(self, cell: Cell, site: str, facts: Json, train: Forest, dev: Forest, here: Findings) -> None:
        fitted, self._gate = cell.bundle("fitted"), cell.gates["probe"]
        rows = np.flatnonzero(train.plain)
        span = spans(rows_of(train.site(site), rows))
        order = stream(cell.seed, "permuted-labels").permutation(len(rows))
        held, self.probes = Labelled(dev.site(site), np.flatnonzero(dev.plain), self.states(dev)[dev.plain]), {}
        for kind, given in (("true", rows), ("permuted", rows[order])):
            stored = Probe(**{key: array and fitted.arrays[array] for key, array in facts["probes"][kind].items()})
            penalty, about = facts["probe_penalties"][kind], here.about(f"the {kind} probe")
            self.probes[kind] = settle_probe(stored, penalty, span, self.states(train)[given], held, about)

    @property
    def reader(self) -> Probe:
        return self.probes["true"]

    def check_reader(self, sample: Callable[[], Sample]) -> None:
        """The probe itself reads predictions."""

    def states(self, part: Forest) -> Array:
        return np.asarray(part.states)

    def slack(self, column: str, size: float) -> float:
        if column.startswith("state"):
            return 1e-11 * size
        return max(probe.blur(np.full((1, 1), 10 * size))[0] for probe in self.probes.values())

    def judge(
        self, stage: Stage, part: Forest, rows: pl.DataFrame, origin: Origin, scope: dict[str, str]
    ) -> float | None:
        true, control = (score(states_in(rows, "state"), states_in(rows, name)) for name in ("read", "permuted_read"))
        stage.check(CLAIM, "probe", true, ">=", self._gate, origin, scope)
        gate = None if control is None else Near(control, 1e-12)
        stage.check(CLAIM, "probe_over_permuted", true, ">", gate, origin, scope)
        if not scope:
            stage.measure("probe.control", control)
        return true


class ByLevel(Dynamics):
    def _guards(self, claim: str, rows: Walked) -> None:
        for name, control in self._ratios(claim, rows).items():
            self.stage.check(claim, name, rows.ratio_to(control), "<", self.gates["shared_ratio"], "ours")
        level = score(rows["state"], rows["read"]) if rows.has("read") else None
        self.stage.measure(f"{claim}.probe", level)
        if self.state_available:
            self.stage.check(claim, "guard_state", level, ">=", self.gates["probe"], "ours")

    def _interval(self, rows: Walked, kind: str, column: str, less: str | None = None) -> None:
        return None

    def _gap_gates(self) -> bool:
        return True

    def _order_gates(self, ordered: Walked) -> bool:
        return len(ordered) > 0

    def _order_gain(self, rows: Walked) -> tuple[float | None, None]:
        return difference(score(rows["state"], rows["read"]), score(rows["state"], rows["reversed_read"])), None
