"""The claims `one_step`, `composition` and `inverse`, from their rows."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.forest import Forest
from latentcert.audit.closure.site import Site
from latentcert.audit.figures import Near, Stage, difference
from latentcert.schema.base import Json

_STEP_CONTROLS = ("identity", "random", "translation", "shared", "target_mean", "wrong_action", "fitted")
_PATH_CONTROLS = ("reversed", "last", "shared", "fitted")


@dataclass(frozen=True)
class Dynamics:
    stage: Stage
    site: Site
    train: Forest
    test: Forest
    gates: dict[str, Json]
    seed: int
    state_available: bool
    stored: Json
    """The evidence's checks by claim. They only settle what hinges on rounding."""

    def _errors(self, claim: str, rows: Walked, controls: tuple[str, ...]) -> None:
        for kind in ("relative", "nrmse"):
            self.stage.measure(f"{claim}.{kind}", rows.error(kind=kind))
        for control in filter(rows.has, controls):
            self.stage.measure(f"{claim}.control.{control}", rows.error(control))

    def _guard(self, claim: str, name: str, ratio: float | None) -> None:
        self.stage.check(claim, name, ratio, "<", self.gates["shared_ratio"], "ours")

    def _guards(self, claim: str, rows: Walked) -> None:
        if not len(rows):
            return
        if rows.has("shared"):
            ratio = rows.ratio_to("shared")
            self.stage.measure(f"{claim}.shared_ratio", ratio)
            self._guard(claim, "guard_shared", ratio)
        self.stage.measure(f"{claim}.probe", rows.probe())
        if self.state_available:
            self.stage.check(claim, "guard_state", rows.probe(), ">=", self.gates["probe"], "ours")

    def one_step(self, steps: Walked, live: bool) -> None:
        """`live` says that a callable predictor is on trial."""
        stage, kept = self.stage, steps.where(~steps["repeat"])
        by_action = kept.by_key()
        errors = {action: rows.error() for action, rows in by_action.items()}
        for action in [*self.site.scored, *(action for action in self.test.steps if action not in self.train.steps)]:
            if errors.get(action) is None:
                stage.untestable("one_step", "error", {"action": action})
            else:
                self._action(action, by_action[action])
        if "one_step" not in stage.checks:
            stage.untestable("one_step", "error")
        if live and len(kept) and kept.has("wrong_action"):
            self._guard("one_step", "guard_action", kept.ratio_to("wrong_action"))
        self._guards("one_step", kept)
        self._errors("one_step", kept, _STEP_CONTROLS)
        stage.measure("one_step.worst_action", max((e for e in errors.values() if e is not None), default=None))
        stage.measure("one_step.steps", len(kept))
        stage.measure("one_step.left_out.repeats", len(steps) - len(kept))
        stage.measure("one_step.left_out.still", len(kept) - len(kept.moving))
        stage.measure("one_step.left_out.actions", len(self.train.steps) - len(self.site.scored))
        if len(kept) and kept.has("seen"):
            stage.measure("one_step.seen_share", kept["seen"].mean())
            stage.measure("one_step.unseen_error", kept.where(~kept["seen"]).error())

    def _action(self, action: str, rows: Walked) -> None:
        gate, scope = self.gates["one_step_error"], {"action": action}
        self.stage.check("one_step", "error", rows.error(), "<", gate, scope=scope)
        translation = rows.error("translation")
        waived = translation is not None and translation < gate
        if translation is not None and abs(translation - gate) <= 1e-12 * gate:
            made = [(check["name"], check["scope"]) for check in self.stored.get("one_step", [])]
            waived = ("beats_random", scope) not in made
        for control in ("identity",) if waived else ("identity", "random", "translation"):
            p = rows.advantage(control).p(self.seed, self.gates["min_units"])
            self.stage.check("one_step", f"beats_{control}", p, "<=", self.gates["alpha"], scope=scope)

    def composition(self, paths: Walked) -> None:
        stage, kept = self.stage, paths.where(~paths["repeat"])
        if kept.error() is None:
            stage.untestable("composition", "error")
            return
        stage.check("composition", "error", kept.error(), "<", self.gates["composition_error"])
        self._errors("composition", kept, _PATH_CONTROLS)
        stage.measure("composition.paths", len(kept))
        self._direct(kept)
        self._order(kept.counted())
        overwritten = kept.where(kept["overwrites"]).counted()
        if len(overwritten):
            cost = difference(overwritten.error(), overwritten.error("last"))
            stage.measure("composition.overwrite_cost", cost)
            stage.check("composition", "overwrite_cost", cost, "<=", self.gates["overwrite_slack"], "ours")
        self._guards("composition", kept)

    def _direct(self, kept: Walked) -> None:
        self.stage.measure("composition.control.direct", kept.where(np.isfinite(kept["direct"])).error("direct"))
        fitted_on = {" → ".join(word): len(walks) for word, walks in self.train.paths.items()}
        gaps, left_out, doubtful = [], 0, []
        for key, rows in kept.by_key().items():
            direct, ours, gap = rows.error("direct"), rows.error(), rows.error("direct_gap")
            if ours is None:
                continue
            if direct is None or gap is None:
                left_out += 1
                continue
            underfitted = fitted_on[key] <= self.site.scales.source_rank
            if underfitted and abs(direct - ours) <= 1e-14 * ours and (rows["direct"] != rows["map"]).any():
                doubtful.append(gap)
            if underfitted and direct > ours:
                left_out += 1
            else:
                gaps.append(gap)
        self.stage.measure("composition.left_out.direct_pairs", Near(left_out, len(doubtful)))
        if gaps:
            gap = Near(np.mean(gaps), np.ptp(gaps + doubtful) * min(1, len(doubtful) / len(gaps)))
            self.stage.measure("composition.direct_gap", gap)
            self.stage.check("composition", "direct_gap", gap, "<", self.gates["direct_gap"])

    def _order(self, counted: Walked) -> None:
        stage, gates = self.stage, self.gates
        gated = bool(counted["order_matters"].any())
        if not counted.has("reversed"):
            if gated:
                stage.untestable("composition", "beats_reversed")
            return
        rows = counted.where(counted["order_matters"]) if gated else counted
        advantage = rows.advantage(
            "reversed", "unordered" if len(set(rows["unordered"])) >= gates["min_units"] else "unit"
        )
        gain = difference(rows.probe(), rows.probe("reversed_read"))
        stage.measure("composition.order_advantage", difference(rows.error("reversed"), rows.error()))
        stage.measure("composition.order_p", advantage.p(self.seed))
        stage.measure("composition.order_dz", advantage.dz())
        stage.measure("composition.order_probe_gain", gain)
        if rows.kind == "relative":
            for bound, value in advantage.interval(self.seed).items():
                stage.measure(f"composition.order_advantage.{bound}", value)
        if gated:
            p = advantage.p(self.seed, gates["min_units"])
            stage.check("composition", "beats_reversed", p, "<=", gates["alpha"])
            if self.state_available:
                stage.check("composition", "order_probe_gain", gain, ">=", gates["order_probe_gain"])

    def inverse(self, trips: Walked, inverses: dict[str, str], scaffold: str | None) -> None:
        stage, test = self.stage, self.test
        if not inverses:
            stage.untestable("inverse", "round_trip")
            return
        kept = trips.where(~trips["repeat"])
        by_action = kept.by_key()
        for action in inverses:
            error = by_action[action].error(kind="relative") if action in by_action else None
            stage.check("inverse", "round_trip", error, "<", self.gates["inverse_error"], scope={"action": action})
        stage.measure("inverse.error", kept.error(kind="relative"))
        stage.measure("inverse.nrmse", kept.error(kind="nrmse"))
        if not test.has_answers:
            return
        rows = np.flatnonzero(test.in_scaffold(scaffold))
        if scaffold is None:
            undone = [walks.end for (a, b), walks in test.by_word(test.walks(2, False)) if inverses.get(a) == b]
            rows = np.concatenate([rows, *undone])
        stage.measure("inverse.behaviour", test.accuracy(rows))
        stage.check("inverse", "behaviour", test.accuracy(rows), ">=", self.gates["behaviour"], prerequisite=True)
