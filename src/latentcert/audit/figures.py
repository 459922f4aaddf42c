"""Recomputed figures and checks, and their comparison with the stored ones."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

import polars as pl

from latentcert.audit.findings import Findings
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check, Operator, Origin

_RELATIVE = 1e-9
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
Interval = tuple[float, float]


class Near(float):
    """A figure with a `slack`: how far rounding could move it beyond its last digits, as in a difference."""

    slack: float

    def __new__(cls, value: SupportsFloat, slack: SupportsFloat) -> "Near":
        """Makes the figure, with its slack."""
        self = super().__new__(cls, value)
        self.slack = float(slack)
        return self


class Sampled(float):
    """A figure from the auditor's own random draws, with the range in which other draws could have put it."""

    least: float
    most: float
    _accepted: float | None = None

    def __new__(cls, value: SupportsFloat, least: SupportsFloat, most: SupportsFloat) -> "Sampled":
        """Makes the figure, with the ends of its range."""
        self = super().__new__(cls, value)
        self.least, self.most = float(least), float(most)
        return self

    def allows(self, other: float) -> bool:
        """Whether other draws could have given that value."""
        return self.least - _RELATIVE * abs(self.least) <= other <= self.most + _RELATIVE * abs(self.most)

    def accept(self, stored: float | None) -> float:
        """The first stored value that was offered within range, which all its copies must repeat; else this figure."""
        if self._accepted is None and stored is not None and self.allows(stored):
            self._accepted = stored
        return self if self._accepted is None else self._accepted

    def through(self, rising: Callable[[float], float]) -> "Sampled":
        """The figure and its range, passed through a function that never falls."""
        return Sampled(rising(self), rising(self.least), rising(self.most))


def accepted(mine: float, stored: float | None) -> float:
    """The stored figure where the auditor's rests on random draws and allows it, and else the auditor's."""
    return mine.accept(stored) if isinstance(mine, Sampled) else mine


def in_doubt(value: float, gate: float) -> bool:
    """Whether rounding, or other random draws, could put the value on either side of the gate."""
    if isinstance(value, Sampled):
        return value.allows(gate)
    return abs(value - gate) <= slack_of(value) + getattr(gate, "slack", 0.0)


def slack_of(value: float) -> float:
    """How far a stored figure may lie from this recomputed one by rounding alone."""
    return _RELATIVE * abs(value) + getattr(value, "slack", 0.0)


def agrees(stored: float | None, mine: float | None) -> bool:
    """Whether a stored figure equals the recomputed one up to rounding, or both are missing."""
    if stored is None or mine is None:
        return stored is mine
    return abs(stored - mine) <= slack_of(mine)


def difference(first: float | None, second: float | None) -> float | None:
    """One figure minus another, with the slack of their rounding; None if either is missing."""
    if first is None or second is None:
        return None
    return Near(first - second, 1e-12 * (abs(first) + abs(second)))


def finite(value: float | None) -> float | None:
    """The value if it is a finite number, and else None."""
    return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Expected:
    """A check as the auditor computes it."""

    name: str
    scope: dict[str, str]
    origin: Origin
    value: float | None
    op: Operator
    threshold: float
    prerequisite: bool
    interval: Interval | None
    excused: bool = False
    """Whether a failure would only show that the data is too little, so that it leaves the check undecided."""

    @property
    def at_its_gate(self) -> bool:
        """Whether rounding or random draws could decide the check."""
        deciding = () if self.value is None else self.interval or (self.value,)
        return any(in_doubt(figure, self.threshold) for figure in deciding)

    def as_check(self) -> Check:
        """The recomputed check as a certificate's `Check`, with its outcome."""
        fields = {name: value for name, value in vars(self).items() if name != "excused"}
        return Check(**fields, passed=self.outcome(self))

    def outcome(self, check: "Check | Expected") -> bool | None:
        """The outcome that is due for this check, or for a stored copy of it."""
        passed = passes(check)
        return None if self.excused and not passed else passed


def passes(check: Check | Expected) -> bool | None:
    """A check's outcome, by its interval if it has one. None if it has no value, or the interval spans its gate."""
    if check.value is None or check.interval is None:
        return passes_by_value(check)
    low, high = (bool(_OPERATORS[check.op](end, check.threshold)) for end in check.interval)
    return low if low == high else None


def passes_by_value(check: Check | Expected) -> bool | None:
    """Whether `value op threshold` holds, as the papers and the first releases ask; None without a value."""
    return None if check.value is None else bool(_OPERATORS[check.op](check.value, check.threshold))


@dataclass(frozen=True)
class Claimed:
    """The checks and metrics that the evidence states. They settle only what rounding or draws leave open."""

    checks: Mapping[str, list[Json]] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, facts: Json) -> "Claimed":
        """Reads what the facts of an evidence bundle state."""
        return cls(facts["checks"], facts["metrics"])

    @classmethod
    def outcome(cls, claim: str, held: bool) -> "Claimed":
        """States only whether one claim held, for a trial whose checks are not stored."""
        return cls(metrics={claim: float(held)})

    def check(self, claim: str, name: str, scope: dict[str, str]) -> dict[str, Json]:
        """A claim's stored check with this `name` and `scope`; empty if there is none."""
        return next((each for each in self.checks.get(claim, []) if (each["name"], each["scope"]) == (name, scope)), {})

    def passed(self, claim: str, check: Expected) -> bool | None:
        """A check's outcome, as the evidence states it."""
        if stored := self.check(claim, check.name, check.scope):
            return None if stored["passed"] is None else bool(stored["passed"])
        # A rehearsal stores no checks, only whether each claim held.
        return bool(self.metrics.get(claim, check.as_check().passed))


@dataclass
class Stage:
    """The recomputed checks (by claim), metrics and caveats of one stage of one cell."""

    checks: dict[str, list[Expected]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    caveats: set[str] = field(default_factory=set)
    claimed: Claimed = field(default_factory=Claimed)
    as_stored: set[str] = field(default_factory=set)
    """The metrics that the stored data does not determine. The audit lists them as not verified."""
    ranking: pl.DataFrame = field(default_factory=pl.DataFrame)
    """Each unit's influence on the figure by which models are ranked; empty if the model is not ranked."""

    def measure(self, name: str, value: float | None) -> None:
        """Records a metric, unless it is missing or not finite."""
        if value is not None and math.isfinite(value):
            self.metrics[name] = accepted(value, self.claimed.metrics.get(name))

    def measure_interval(self, name: str, interval: Interval | None) -> Interval | None:
        """Records an interval as the metrics `name.low` and `name.high`, and returns it with the accepted ends."""
        if interval is None:
            return None
        self.measure(f"{name}.low", interval[0])
        self.measure(f"{name}.high", interval[1])
        return accepted(interval[0], None), accepted(interval[1], None)

    def check(
        self,
        claim: str,
        name: str,
        value: float | None,
        op: Operator,
        threshold: float | None,
        origin: Origin = "paper",
        scope: dict[str, str] | None = None,
        prerequisite: bool = False,
        interval: Interval | None = None,
    ) -> None:
        """Adds the check `value op threshold` to a claim. Sampled figures give way to stored ones in range."""
        if threshold is None or not math.isfinite(threshold):
            value, threshold = None, 0.0
        if finite(value) is None or not all(map(math.isfinite, interval or ())):
            value = interval = None
        stored = self.claimed.check(claim, name, scope or {})
        if value is not None:
            value = accepted(value, stored.get("value"))
        if interval:
            low, high = stored.get("interval") or (None, None)
            interval = accepted(interval[0], low), accepted(interval[1], high)
        found = Expected(name, scope or {}, origin, value, op, threshold, prerequisite, interval)
        self.checks.setdefault(claim, []).append(found)

    def outcomes(self, claim: str) -> list[Check]:
        """A claim's checks with their outcomes. One that rounding or draws could decide falls as the evidence says."""
        return [
            check.as_check().model_copy(update={"passed": self.claimed.passed(claim, check)})
            if check.at_its_gate
            else check.as_check()
            for check in self.checks.get(claim, [])
        ]

    def passes(self, claim: str, name: str | None = None) -> bool:
        """Whether the claim has checks and all of them pass. With `name`, only the checks so named count."""
        return {check.passed for check in self.outcomes(claim) if name in (None, check.name)} == {True}

    def untestable(self, claim: str, name: str, scope: dict[str, str] | None = None, origin: Origin = "paper") -> None:
        """Adds the placeholder check for an experiment which the data does not allow."""
        self.check(claim, name, None, ">", 0.0, origin, scope)


def settle_checks(claim: str, stored: list[Json], mine: list[Expected], here: Findings) -> list[Check]:
    """Compares a claim's stored checks with the recomputed ones. Returns the stored if all agree, else ours."""
    theirs = [Check.model_validate(check) for check in stored]
    waiting = {_label(check): check for check in mine}
    before = len(here.faults)
    for check in theirs:
        about = here.about(f"check {_label(check)} of {claim}")
        expected = waiting.pop(_label(check), None)
        if expected is None:
            about.fault("is not one that the auditor makes for this run, or is given twice")
            continue
        about.require(agrees(check.value, expected.value), f"is {check.value}, recomputed as {_shown(expected.value)}")
        about.require(
            all(map(agrees, check.interval or (None, None), expected.interval or (None, None))),
            f"has the interval {check.interval}, recomputed as {expected.interval and _shown(*expected.interval)}",
        )
        # A gate is copied, never computed, unless it is a figure itself.
        measured = isinstance(expected.threshold, Near)
        about.require(
            agrees(check.threshold, expected.threshold) if measured else check.threshold == expected.threshold,
            f"has the threshold {check.threshold}, not {expected.threshold}",
        )
        # A placeholder that is called the paper's leaves `paper_verdict` untestable too, which claims less.
        cautious = expected.value is None and check.origin == "paper"
        for key in ("op", "prerequisite") if cautious else ("op", "prerequisite", "origin"):
            about.equal(key, getattr(check, key), getattr(expected, key))
        about.equal("passed", check.passed, expected.outcome(check))
    for label in waiting:
        here.fault(f"check {label} of {claim} is missing")
    if len(here.faults) > before:
        return [check.as_check() for check in mine]
    here.verified("Checks recomputed, each with its gate and outcome: {}.", len(theirs))
    return theirs


def _shown(*figures: float | None) -> str:
    """The figures as text for a fault, each with the range that random draws allow."""
    return ", ".join(
        f"{each:.6g} (draws allow {each.least:.6g} to {each.most:.6g})" if isinstance(each, Sampled) else str(each)
        for each in figures
    )


def _label(check: Check | Expected) -> str:
    """A check's name and scope, as a fault names it."""
    return f"{check.name} {dict(sorted(check.scope.items()))}" if check.scope else check.name


def compare_metrics(stored: Mapping[str, float], mine: Mapping[str, float], here: Findings) -> int:
    """Faults each recomputed metric that the stored ones lack or contradict, and returns how many agree."""
    return sum(
        agrees(stored.get(name), value)
        or here.require(False, f"metric {name} is {stored.get(name, 'missing')}, recomputed as {_shown(value)}")
        for name, value in mine.items()
    )
