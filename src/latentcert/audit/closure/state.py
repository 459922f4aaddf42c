"""Closure's checks on the state: its level at each site, and the evidence on its change at the primary one."""

from collections.abc import Sequence

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.closure.site import readable, state_available
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Forest, spread_evenly
from latentcert.audit.ridge import small_blocks, take
from latentcert.audit.state.checks import StateChecks
from latentcert.audit.state.evidence import Evidence
from latentcert.audit.state.readers import Probes
from latentcert.audit.state.recognised import check_recognised
from latentcert.audit.state.skill import skill
from latentcert.audit.state.starts import Starts, most_starts, share_of
from latentcert.audit.state.variables import Space
from latentcert.checks.arrays import Array

_CLAIMS = {1: "one_step", 2: "composition"}
_FOLDS = 3
_MOST_LABELS = 8


class State:
    """What a site's state shows on a held part. The site's steps must have been recomputed, to mark the repeats."""

    def __init__(self, stage: Stage, cell: Cell, rows: SiteRows) -> None:
        """Adds the checks of `state_available`, and the metrics of the checks on the state where those are made."""
        self.stage, self.cell, self.rows, probes = stage, cell, rows, rows.site.probes
        self._width = probes.space.width if probes else 1
        evidence = self._evidence(probes) if probes and rows.on_trial and rows.site.scored else None
        excusable = [each.excusable for each in evidence.space.judged] if evidence else None
        state_available(stage, cell, rows.site, rows.part, rows.probe(), excusable, rows.train)
        self.readable = readable(stage)
        self._checks = StateChecks(stage, cell.gates, evidence) if evidence else None
        if self._checks:
            self._checks.measure("", {step: f"{_CLAIMS[step]}.captured" for step in self._checks.steps})
            skill(stage, self._checks.evidence, rows.held.required("starts"), cell.gates["models"])
            if self.readable:
                self._checks.shown()

    def check(self, step: int) -> None:
        """Adds the checks on the state to the claim of walks with that many steps, if the state is readable."""
        claim, checks = _CLAIMS[step], self._checks
        if checks and step == 1:
            checks.effect(claim if self.readable else None, "one_step.", [step])
        if self.readable and checks and step in checks.steps:
            checks.change(claim, [step])
            if step > 1:
                checks.suspects(claim, "effect", [step])
        elif self.readable:
            self.stage.untestable(claim, "captured", origin="ours")

    def _starts(self, part: Forest, horizon: int, claimed: Array | None = None, among: Sequence[Forest] = ()) -> Starts:
        """An evenly spread sample of a part's starts, along the actions that have a training step.

        An open part shares the bound on starts with the others that it is `among`.
        """
        actions = list(self.rows.train.steps)
        firsts = np.sort(part.steps_of(actions).end)
        if part is self.rows.part:
            firsts = firsts[~self.rows.repeat[firsts]]
        known = part.action.is_in(actions).fill_null(False).to_numpy()
        most = most_starts(horizon, self._width)
        firsts = firsts[spread_evenly(len(firsts), share_of(most, part, among) if among else most)]
        return Starts.following(part, firsts, 1, horizon, known, claimed)

    def _evidence(self, probes: Probes) -> Evidence | None:
        """The evidence on the state, held to the parts; None where too few units are left to make the checks."""
        rows, held, least = self.rows, self.rows.held, self.cell.gates["min_units"]
        imitated = bool(rows.given)
        crossed = imitated and (bool(held.prefix) or not held.known[-1].bundle.under("predicted"))
        opened = [] if crossed else held.known[-1:] if imitated else held.known

        def units(part: Forest, step: int) -> int:
            """The number of units whose starts reach that step."""
            starts = self._starts(part, step)
            return len(np.unique(part.unit[starts.path[starts.valid[:, -1], 0]]))

        if units(rows.part, 1) < least:
            return None
        spans = units(rows.part, 2), sum(units(part, 2) for part in opened or [rows.part])
        horizon = 2 if min(spans) >= least and (not imitated or "two_step" in rows.given) else 1
        names = [f"row_{step}" for step in range(1, horizon + 1)]
        starts = self._starts(rows.part, horizon, held.required("starts").select(names).to_numpy())
        columns = {"row": starts.path[:, 0], "unit": rows.part.unit[starts.path[:, 0]]}
        held.settle_columns("starts", columns | dict(zip(names, starts.path.T[1:], strict=True)))
        space = Space(held.required("variables").to_dicts(), probes.variables, held.here)
        held.here.equal("table variables: the list of kinds", space.kinds, probes.space.kinds)
        truth = probes.states(rows.part)[starts.path]
        evidence = Evidence(held, space, truth, starts.valid, columns["unit"], _FOLDS if crossed else 1)
        check_recognised(held, evidence, [self._starts(part, horizon, among=opened) for part in opened])
        for block in small_blocks(len(starts), max(rows.map_width, len(probes.readers["reader"].bias))):
            self._hold(evidence, probes, starts[block], block)
        return evidence

    def _hold(self, evidence: Evidence, probes: Probes, starts: Starts, block: slice) -> None:
        """Holds some starts' stored readings to their true frames and, but for a live predictor's, predicted ones."""
        rows, reader, blur = self.rows, probes.readers["reader"], 1e-11 * self.rows.size
        predicted = take(rows.points, starts.path[:, 0])
        evidence.hold("state/read", evidence.read[block, 0], reader, predicted, blur)
        for step, (ends, valid) in enumerate(zip(starts.path.T[1:], starts.valid.T, strict=True)):
            evidence.hold(
                "state/read", evidence.read[block, step + 1][valid], reader, take(rows.points, ends[valid]), blur
            )
            if rows.given:
                predicted = take(rows.given["two_step" if step else "one_step"], ends)
            elif not rows.live:
                predicted = rows.site.maps.apply(predicted, rows.part, ends)
            if not rows.live:
                evidence.hold("state/predicted", evidence.predicted[block, step][valid], reader, predicted[valid], blur)

    def short_of_steps(self) -> set[str]:
        """The scored actions with too few training steps for a fitted map that is on trial to be held to account."""
        rows, probes = self.rows, self.rows.site.probes
        size = sum(min(each.width, _MOST_LABELS) for each in probes.variables) if probes else 0
        components = 0 if rows.part.inputs is None else rows.part.inputs.shape[1]
        needed = max(self.cell.gates["min_units"], 2 * min(size, rows.site.scales.source_rank) * (1 + components))
        return {action for action in rows.site.scored if len(rows.train.steps[action]) < needed and not rows.own}
