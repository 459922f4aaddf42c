"""The checks on the state's change and on the actions' effect, each a formula of the evidence."""

from collections.abc import Sequence

import numpy as np

from latentcert.audit.figures import Near, Stage
from latentcert.audit.state.evidence import SUSPECT_CHECKS, Evidence
from latentcert.audit.state.level import AVAILABLE
from latentcert.audit.state.ratios import ROUNDING, Estimate, ratio
from latentcert.audit.state.variables import Space
from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Operator

STATE_GATES = {"probe": 0.8, "probe_gain": 0.5, "unseen_labels": 0.2, "captured": 0.75}
STATE_GATES |= {"effect_low": 0.5, "effect_high": 2.0, "models": 1}
_BOUNDS: tuple[tuple[str, Operator, str], ...] = (("lower", ">=", "effect_low"), ("upper", "<=", "effect_high"))
_LAST_ACTION = 0.04
_FEWEST_UNITS = 3


def _check_share(stage: Stage, claim: str, name: str, share: Estimate, gate: float, scope: dict[str, str]) -> None:
    """Adds the check that a share reaches its gate."""
    stage.check(claim, name, share.figure, ">=", gate, "ours", scope, interval=share.interval)


def _checked(space: Space, name: str) -> list[int]:
    """The places of the variables that get a check of this name. A clock has no check `shown`."""
    return [place for place, each in enumerate(space.judged) if name != "shown" or not each.is_clock]


def check_worst(
    stage: Stage, claim: str, name: str, space: Space, shares: Estimate, steps: Sequence[int], gate: float
) -> None:
    """Adds each variable's check of its share: at the first of the steps that fails, or else at the least sure."""
    for place in _checked(space, name):
        scope, own = space.scope(place), {step: shares[step - 1, place] for step in steps}
        failed = [step for step in steps if own[step].high < gate]
        least = np.min([share.low for share in own.values()])
        tied = [step for step in steps if not own[step].low > least + ROUNDING * (1 + abs(least))]
        # Lower ends that tie up to rounding may fall in either order.
        stored = [step for step in tied if stage.claimed.check(claim, name, scope | {"step": str(step)})]
        step = (failed or stored or tied)[0]
        _check_share(stage, claim, name, own[step], gate, scope | {"step": str(step)})


class StateChecks:
    """Adds the checks on the state to a stage. Steps are counted from 1, and their arrays' axes from 0."""

    def __init__(self, stage: Stage, gates: Json, evidence: Evidence) -> None:
        """Takes the model's and the representation's share of each variable's change, at each step."""
        self.stage, self.gates, self.evidence, self.space = stage, gates, evidence, evidence.space
        self.steps = range(1, evidence.valid.shape[1] + 1)
        self.counts = [len(np.unique(evidence.units[valid])) for valid in evidence.valid.T]
        """The number of units that reach each step."""
        foreseen, (added, reading_added) = evidence.m + evidence.g, np.split(evidence.added, 2, axis=-1)
        noise, reading_noise, exact, unfinished = np.array(
            [(each.is_noise, each.reading_is_noise, each.exact, each.unfinished) for each in self.space.judged]
        ).T
        self.model = self._misses(evidence.e, evidence.g, foreseen, added, noise, exact).share()
        shown = self._misses(evidence.f, evidence.h, foreseen + evidence.h, reading_added, reading_noise, False)
        shown, clocks = shown.share(unfinished), [each.is_clock for each in self.space.judged]
        self.representation = Estimate(*(np.where(clocks, 1.0, end) for end in (shown.value, shown.low, shown.high)))

    def _ratio(self, above: Floats, below: Floats, units: Array, searched: int = 1) -> Estimate:
        """A ratio whose interval allows for the number of models."""
        return ratio(above, below, units, searched, models=self.gates["models"])

    def _misses(
        self, error: Floats, correction: Floats, change: Floats, added: Floats, noise: Array, exact: Array | bool
    ) -> Estimate:
        """The squared miss over the size of the change, by step and variable."""
        summed, searched, found = self.space.summed, 2 * len(self.steps) * len(self.space.judged), []
        sizes, wholes = summed(change**2) + added, summed(error**2)
        provens = np.where(exact, wholes, summed(correction * (2 * error - correction)))
        for step, valid in enumerate(self.evidence.valid.T):
            whole, proven = (
                self._ratio(above[valid, step], sizes[valid, step], self.evidence.units[valid], searched)
                for above in (wholes, provens)
            )
            value = np.where(noise, np.minimum(whole.value, proven.value), whole.value)
            high = np.where(noise, np.minimum(whole.high, proven.high), whole.high)
            found.append((value, np.minimum(proven.low, value), high))
        return Estimate(*np.swapaxes(found, 0, 1))

    def _worst(self, claim: str, name: str, shares: Estimate, steps: Sequence[int]) -> None:
        """Adds each variable's check at the step that is worst for it, or placeholders on too few units."""
        if all(self.counts[step - 1] >= self.gates["min_units"] for step in steps):
            check_worst(self.stage, claim, name, self.space, shares, steps, self.gates["captured"])
            return
        for place in _checked(self.space, name):
            self.stage.untestable(claim, name, self.space.scope(place), "ours")

    def shown(self) -> None:
        """Adds the checks that the true frames show each variable's change, at every step and in every part."""
        self._worst(AVAILABLE, "shown", self.representation, self.steps)
        self.suspects(AVAILABLE, "reading", self.steps)

    def change(self, claim: str, steps: Sequence[int]) -> None:
        """Adds a claim's checks that the model captures each variable's change at these steps, and is never wild."""
        evidence, places = self.evidence, np.subtract(steps, 1)
        wild = (evidence.wild & evidence.valid)[:, places].any(axis=1)
        self.stage.check(claim, "wild", float(wild.sum()), "==", 0.0, "ours")
        self._worst(claim, "captured", self.model, steps)
        self.suspects(claim, "change", steps)
        self.suspects(claim, "unexplained", steps)

    def measure(self, prefix: str, steps: dict[int, str]) -> None:
        """Records the lesser of the two shares, as `prefix` + each step's name, and for each variable."""
        caps = np.full(len(self.space.judged), np.inf)
        for check in self.stage.outcomes(AVAILABLE):
            for place in range(len(caps)):
                if check.name == "probe" and check.scope == self.space.scope(place) and not check.passed:
                    caps[place] = check.value or 0.0
        lesser = np.minimum(np.minimum(self.model.value, self.representation.value), caps)
        for step, name in steps.items():
            self.stage.measure(prefix + name, Near(lesser[step - 1].min(), ROUNDING))
            for variable, share in zip(self.space.judged, lesser[step - 1], strict=True) if len(caps) > 1 else ():
                self.stage.measure(f"{prefix}{name}.{variable.name}", Near(share, ROUNDING))

    def effect(self, claim: str | None, prefix: str, steps: Sequence[int]) -> None:
        """Records the actions' real effect over the predicted one, in metrics whose names begin with `prefix`.

        With a `claim`, also adds its checks, and those of the effect's suspects at these steps.
        """
        stage, evidence, learnt = self.stage, self.evidence, self.stage.claimed.metrics
        stage.as_stored |= {f"{prefix}overlap", f"{prefix}last_action"}
        delta, weights = evidence.m - evidence.other_m, evidence.weights * evidence.valid[..., None]
        real = delta + 2 * evidence.e - evidence.g - evidence.other_g
        above, below = (np.sum(weights * self.space.summed(delta * each), axis=(1, 2)) for each in (real, delta))
        found, obstacle = self._ratio(above, below, evidence.units), None
        if not learnt[f"{prefix}overlap"] > 0:
            obstacle = "overlap"
        elif learnt[f"{prefix}last_action"] < _LAST_ACTION:
            obstacle = "last_action"
        elif self.counts[0] < self.gates["min_units"] or below.sum() < 1e-9 * evidence.valid.sum():
            obstacle = "effect"
        else:
            stage.measure(f"{prefix}effect", found.figure)
        if claim is None:
            return
        for bound, op, gate in () if obstacle else _BOUNDS:
            scope = {"bound": bound}
            stage.check(claim, "effect", found.figure, op, self.gates[gate], "ours", scope, interval=found.interval)
        if obstacle or not self.space.judged[0].acted:
            stage.untestable(claim, obstacle or "effect", origin="ours")
        if obstacle in (None, "effect"):
            self.suspects(claim, "effect", steps)

    def suspects(self, claim: str, what: str, steps: Sequence[int]) -> None:
        """Adds one check for each suspect of that kind at these steps, on the held starts in its part."""
        evidence = self.evidence
        for suspect in evidence.suspects:
            if suspect.what != what or suspect.step not in steps:
                continue
            scope = self.space.scope(suspect.variable) | {"step": str(suspect.step)}
            scope |= {"where": suspect.where} if suspect.where else {}
            rows = suspect.inside & evidence.valid[:, suspect.step - 1]
            if len(np.unique(evidence.units[rows])) < _FEWEST_UNITS:
                self.stage.untestable(claim, SUSPECT_CHECKS[what], scope, "ours")
                continue
            own = rows, suspect.step - 1, self.space.slices[suspect.variable]
            c, m, e = suspect.correction[rows], evidence.m[own], evidence.e[own]
            if what == "change":
                above, change = c * (2 * e - c), m + c
            elif what == "reading":
                above, change = c * (2 * evidence.f[own] - c), m + evidence.g[own] + c
            elif what == "unexplained":
                above, change = (e - c) ** 2, np.zeros_like(c)
            else:
                delta = c - suspect.other_correction[rows]
                above, change = delta * (delta + 4 * (e - c)), m - evidence.other_m[own] + delta
            size = np.sum(change**2, axis=1) + suspect.added
            found = self._ratio(above.sum(axis=1), size, evidence.units[rows], len(evidence.suspects))
            unfinished = what == "reading" and self.space.judged[suspect.variable].unfinished
            share = found.share(unfinished or what == "unexplained")
            _check_share(self.stage, claim, SUSPECT_CHECKS[what], share, self.gates["captured"], scope)
