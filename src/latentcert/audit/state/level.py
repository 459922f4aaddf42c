"""The checks on the state's level: each variable can be read from the true frames."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.figures import Stage, agrees
from latentcert.audit.findings import states_in
from latentcert.audit.state.ratios import Estimate, ratio
from latentcert.audit.state.variables import Judged, Space
from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Origin

AVAILABLE = "state_available"
_CAP, _SAME, _MOST_JITTER = 4.0, 1e-12, 0.75


@dataclass(frozen=True)
class Losses:
    """One variable's losses in the rows of the table `probe` whose label is not unseen."""

    variable: Judged
    read: Floats
    permuted: Floats
    constant: Floats
    units: Array
    unseen: int
    models: int
    """How many models the intervals allow for."""

    @classmethod
    def of(
        cls, variable: Judged, state: Floats, read: Floats, permuted: Floats, units: Array, models: int
    ) -> list["Losses"]:
        """The losses of the probe's readings, the shuffled probe's and the best constant, for each such constant."""
        if variable.kind == "label":
            seen = state[:, variable.first] >= 0
            true, *guesses = (each[seen, variable.first] for each in (state, read, permuted))
            counts, unseen = np.bincount(true.astype(np.int64), minlength=1), int(np.sum(~seen))
            own, shuffled = (1.0 * (true != guess) for guess in guesses)
            tied = np.flatnonzero(counts == counts.max())
            return [cls(variable, own, shuffled, 1.0 * (true != label), units[seen], unseen, models) for label in tied]
        true, *guesses = map(variable.columns, (state, read, permuted))
        own, shuffled = (np.minimum(np.sum((true - guess) ** 2, axis=1), _CAP) for guess in guesses)
        constant = np.minimum(np.sum((true - true.mean(axis=0)) ** 2, axis=1), _CAP)
        return [cls(variable, own, shuffled, constant, units, 0, models)]

    @property
    def divisor(self) -> Floats:
        """What a score divides by: each row of a label, and else the constant loss."""
        return np.ones(len(self.units)) if self.variable.kind == "label" else self.constant

    @property
    def has_score(self) -> bool:
        """Whether there are rows, and for a number whether it varies."""
        return bool(self.divisor.sum() > _SAME * len(self.units))

    def score(self, losses: Floats, divisor: Floats) -> Estimate:
        """One minus the ratio of the losses to the divisor."""
        return ratio(losses, divisor, self.units, models=self.models).share(self.variable.unfinished)

    def beyond(self, jitter: float) -> Estimate:
        """The probe's score, with the logged truth's own noise taken from each row's loss and divisor."""
        noise = min(jitter, _MOST_JITTER * self.constant.mean()) if jitter else 0.0
        return self.score(self.read - noise, self.divisor - noise)

    def varies(self, min_units: int) -> bool:
        """Whether the constant guess misses in enough units, or in all, to be something to beat."""
        return len(np.unique(self.units[self.constant > 0])) >= min(min_units, len(np.unique(self.units)))


def _as_stored(stage: Stage, tied: list[Losses], scope: dict[str, str], min_units: int) -> Losses:
    """The losses that the stored checks rest on, where several labels are the commonest; else the first."""
    compared, gain = (stage.claimed.check(AVAILABLE, name, scope) for name in ("probe_over_permuted", "probe_gain"))
    for losses in tied:
        ends = zip(gain.get("interval") or (), losses.score(losses.read, losses.constant).interval, strict=False)
        if losses.varies(min_units) == bool(compared) and all(agrees(*pair) for pair in ends):
            return losses
    return tied[0]


def check_level(
    stage: Stage,
    gates: Json,
    space: Space,
    table: pl.DataFrame,
    origin: Origin,
    stratum: dict[str, str] | None = None,
    jitter: Floats | None = None,
) -> float | None:
    """Adds the checks of the level on these rows of the table `probe`, and returns the least score that is checked.

    Only a rollout gives each variable's `jitter`.
    """
    state, read, permuted = (states_in(table, name) for name in ("state", "read", "permuted_read"))
    before, scores, unseen, several = len(stage.checks.get(AVAILABLE, [])), [], [], len(space.judged) > 1
    for place, variable in enumerate(space.judged):
        scope = (stratum or {}) | space.scope(place)
        tied = Losses.of(variable, state, read, permuted, table["unit"].to_numpy(), gates["models"])
        losses = _as_stored(stage, tied, scope, gates["min_units"])
        score = losses.beyond(0.0 if jitter is None else jitter[place])
        strange = losses.unseen > gates["unseen_labels"] * table.height
        unseen += [losses.unseen] * (variable.kind == "label")
        if several and not stratum and losses.has_score:
            stage.measure(f"probe.{variable.name}", score.figure)
        if several and variable.excusable and (strange or not score.low >= gates["probe"]):
            continue
        if strange:
            stage.untestable(AVAILABLE, "probe", scope, "ours")
        elif losses.has_score:
            control = losses.score(losses.permuted, losses.divisor).figure
            scores.append((score.figure, control))
            stage.check(AVAILABLE, "probe", score.figure, ">=", gates["probe"], origin, scope, interval=score.interval)
            if not losses.varies(gates["min_units"]):
                continue
            is_lucky = 2 * losses.permuted.sum() < losses.constant.sum()
            to_beat = losses.score(losses.constant, losses.divisor).figure if is_lucky else control
            stage.check(AVAILABLE, "probe_over_permuted", losses.beyond(0.0).figure, ">", to_beat, origin, scope)
            if variable.kind == "label" and not stratum:
                gain, gate = losses.score(losses.read, losses.constant), gates["probe_gain"]
                stage.check(AVAILABLE, "probe_gain", gain.figure, ">=", gate, "ours", scope, interval=gain.interval)
    if len(stage.checks.get(AVAILABLE, [])) == before:
        stage.untestable(AVAILABLE, "probe", stratum, origin)
    least = min((score for score, _ in scores), default=None)
    if not stratum:
        # Scores that tie up to rounding may fall in either order.
        controls = [control for score, control in reversed(scores) if agrees(score, least)]
        claimed = stage.claimed.metrics.get("probe.control")
        stage.measure("probe.accuracy", least)
        stage.measure("probe.control", min(controls, key=lambda each: not agrees(claimed, each), default=None))
        stage.measure("probe.left_out.unseen", max(unseen, default=None))
    return least
