"""Recomputed figures and checks, and their comparison with the stored ones."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

from latentcert.audit.findings import Findings
from latentcert.checks.arrays import Json
from latentcert.checks.records import Check, Operator, Origin

_RELATIVE = 1e-9
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}


class Near(float):
    """A figure that rounding can move by more than its last digits, such as a difference or a p-value."""

    slack: float

    def __new__(cls, value: SupportsFloat, slack: SupportsFloat) -> "Near":
        self = super().__new__(cls, value)
        self.slack = float(slack)
        return self


Interval = tuple[float, float]


def slack_of(value: float) -> float:
    return _RELATIVE * abs(value) + getattr(value, "slack", 0.0)


def agrees(stored: float | None, mine: float | None) -> bool:
    if stored is None or mine is None:
        return stored is mine
    return abs(stored - mine) <= slack_of(mine)


def difference(first: float | None, second: float | None) -> float | None:
    if first is None or second is None:
        return None
    return Near(first - second, 1e-12 * (abs(first) + abs(second)))


def finite(value: float | None) -> float | None:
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

    @property
    def at_its_gate(self) -> bool:
        """Whether rounding could decide it."""
        gate = self.threshold
        return self.value is not None and abs(self.value - gate) <= slack_of(self.value) + getattr(gate, "slack", 0.0)

    def as_check(self) -> Check:
        passed = None if self.value is None else bool(_OPERATORS[self.op](self.value, self.threshold))
        return Check(**vars(self), passed=passed)


@dataclass(frozen=True)
class Claimed:
    """What the evidence says. It only settles what hinges on rounding."""

    checks: Mapping[str, list[Json]] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)

    def passed(self, claim: str, check: Expected) -> bool:
        for stored in self.checks.get(claim, []):
            if (stored["name"], stored["scope"]) == (check.name, check.scope):
                return bool(stored["passed"])
        # A rehearsal stores no checks, only whether each claim held.
        return bool(self.metrics.get(claim, check.as_check().passed))


@dataclass
class Stage:
    """The checks, by claim, the metrics and the caveats of one stage of one cell."""

    checks: dict[str, list[Expected]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    caveats: set[str] = field(default_factory=set)
    claimed: Claimed = field(default_factory=Claimed)

    def measure(self, name: str, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            self.metrics[name] = value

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
        if threshold is None or not math.isfinite(threshold):
            value, threshold = None, 0.0
        found = Expected(name, scope or {}, origin, finite(value), op, threshold, prerequisite, interval)
        self.checks.setdefault(claim, []).append(found)

    def outcomes(self, claim: str) -> list[Check]:
        return [
            check.as_check().model_copy(update={"passed": self.claimed.passed(claim, check)})
            if check.at_its_gate
            else check.as_check()
            for check in self.checks.get(claim, [])
        ]

    def passes(self, claim: str, name: str | None = None) -> bool:
        """Whether the claim has checks, of that name if one is given, and all of them pass."""
        return {check.passed for check in self.outcomes(claim) if name in (None, check.name)} == {True}

    def untestable(self, claim: str, name: str, scope: dict[str, str] | None = None, origin: Origin = "paper") -> None:
        """The check that stands in for an experiment which the data does not allow."""
        self.check(claim, name, None, ">", 0.0, origin, scope)


def settle_checks(claim: str, stored: list[Json], mine: list[Expected], here: Findings) -> list[Check]:
    """The stored checks if they agree with ours, so that a figure within rounding of its gate falls as it did."""
    theirs = [Check.model_validate(check) for check in stored]
    waiting = {_label(check): check for check in mine}
    before = len(here.faults)
    for check in theirs:
        about = here.about(f"check {_label(check)} of {claim}")
        expected = waiting.pop(_label(check), None)
        if expected is None:
            about.fault("is not one that the method makes, or is given twice")
            continue
        about.require(agrees(check.value, expected.value), f"is {check.value}, recomputed as {expected.value}")
        about.require(
            all(map(agrees, check.interval or (None, None), expected.interval or (None, None))),
            f"has the interval {check.interval}, recomputed as {expected.interval}",
        )
        # A gate is copied, never computed, unless it is a figure itself.
        measured = isinstance(expected.threshold, Near)
        about.require(
            agrees(check.threshold, expected.threshold) if measured else check.threshold == expected.threshold,
            f"has the threshold {check.threshold}, not {expected.threshold}",
        )
        # A stand-in that is called the paper's leaves `paper_verdict` untestable too, which claims less.
        cautious = expected.value is None and check.origin == "paper"
        for key in ("op", "prerequisite") if cautious else ("op", "prerequisite", "origin"):
            about.equal(key, getattr(check, key), getattr(expected, key))
        outcome = None if check.value is None else _OPERATORS[check.op](check.value, check.threshold)
        about.equal("passed", check.passed, outcome)
    for label in waiting:
        here.fault(f"check {label} of {claim} is missing")
    if len(here.faults) > before:
        return [check.as_check() for check in mine]
    here.verified("Checks recomputed, each with its gate and outcome: {}.", len(theirs))
    return theirs


def _label(check: Check | Expected) -> str:
    return f"{check.name} {dict(sorted(check.scope.items()))}" if check.scope else check.name


def compare_metrics(stored: Mapping[str, float], mine: Mapping[str, float], here: Findings) -> int:
    """How many agree. Stored metrics that are not among ours are left to the caller."""
    return sum(
        agrees(stored.get(name), value)
        or here.require(False, f"metric {name} is {stored.get(name, 'missing')}, recomputed as {float(value)}")
        for name, value in mine.items()
    )
