"""Making a check: one figure against one gate, or a test against a control."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated

from pydantic import Field

from latentcert.checks.arrays import Floats, finite
from latentcert.checks.records import Check, Count, Form, Operator, Origin, Settings, Share
from latentcert.checks.resampling import TAIL, sign_flip_p
from latentcert.checks.undecided import undecided_note

Interval = tuple[float, float] | None
"""The low and high ends of a 95% interval, or None where there is none."""
Metrics = dict[str, float | None]
"""Figures by name. None marks one that could not be measured."""
ChecksAndMetrics = tuple[list[Check], Metrics]

NOT_FINITE = "The figure is not a finite number. Look for constant or extreme values in the data."
_COMPARE: dict[Operator, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
}


class GateSettings(Settings):
    """The base of every `[gates]` table, with the thresholds of a test against a control."""

    alpha: Share = 0.05
    """The p-value at or under which a control is beaten."""
    min_units: Annotated[int, Field(ge=2, le=2**40)] = 8
    """The fewest independent units on which a control can be beaten."""


class ModelGates(GateSettings):
    """The base of the gates of a certificate that can judge several models in one study."""

    models: Count = 1
    """How many models each verdict must allow for. A study of several raises it to their number."""

    @property
    def tail(self) -> float:
        """The chance beyond each end of an interval, such that the intervals of all the models hold together."""
        return TAIL / self.models


def check(
    name: str,
    value: float | None,
    op: Operator,
    threshold: float | None,
    *,
    origin: Origin,
    measure: str,
    fails: str,
    form: Form = "number",
    advice: str = "",
    lacks: str = NOT_FINITE,
    scope: Mapping[str, str] | None = None,
    prerequisite: bool = False,
    interval: Interval = None,
    units: int = 0,
    unit: str = "episodes",
) -> Check:
    """Judge `value op threshold`. If a figure is None or not finite, the check cannot be computed.

    With an `interval`, it passes if both ends do, fails if neither does, and is otherwise undecided. The interval came
    from `units` independent things, which the plural noun `unit` names.

    The rest is wording. `measure` names the value in plain words. `fails` is a sentence, without its full stop, that
    says what failed and where, and `advice` says what to try then. `lacks` says what to do if the check neither passes
    nor fails. Without it, an undecided check says about how many more units would settle it.
    """
    value, threshold = finite(value), finite(threshold)
    passed = None
    if value is None or threshold is None:
        value = interval = None
    elif interval and not all(map(math.isfinite, interval)):
        value = interval = None
        lacks = f"One of the test {unit} alone gives no interval. Hold out more." if units == 1 else NOT_FINITE
    elif len(outcomes := {_COMPARE[op](end, threshold) for end in interval or [value]}) == 1:
        (passed,) = outcomes
    made = Check(
        name=name,
        scope=dict(scope or {}),
        origin=origin,
        value=value,
        interval=interval,
        op=op,
        threshold=threshold or 0.0,
        passed=passed,
        measure=measure,
        form=form,
        note={True: "", False: fails, None: lacks}[passed],
        advice=advice if passed is False else "",
        prerequisite=prerequisite,
    )
    if made.undecided and lacks == NOT_FINITE:
        return made.model_copy(update={"note": undecided_note(made, units, unit)})
    return made


def by_value(checks: Iterable[Check]) -> list[Check]:
    """Copies of the checks, each passed or failed by its value alone, whatever its interval. The wording is stale."""
    return [
        made
        if made.value is None
        else made.model_copy(update={"passed": _COMPARE[made.op](made.value, made.threshold)})
        for made in checks
    ]


def beats(
    name: str,
    advantages: Floats,
    gates: GateSettings,
    seed: int,
    *,
    origin: Origin,
    control: str,
    fails: str,
    scope: Mapping[str, str] | None = None,
    adjusted: float | None = None,
) -> Check:
    """Check that a model beats a control: p ≤ `alpha` in a one-sided sign-flip test on at least `min_units` units.

    `advantages` holds, for each unit, the control's loss minus the model's. A large p-value shows no equality, so
    `fails` should say only that the lead is not shown. Where the test is one of a family, `adjusted` takes p's place.
    """
    units = len(advantages)
    p = sign_flip_p(advantages, seed) if adjusted is None and units >= gates.min_units else adjusted
    about = "".join(f' of "{scope[key]}"' for key in ("action", "modality") if scope and key in scope)
    too_few = (
        f"The test{about} against {control} has {units} independent units and needs {gates.min_units}. Hold out more."
    )
    return check(
        name,
        p,
        "<=",
        gates.alpha,
        origin=origin,
        measure=f"{'p' if adjusted is None else 'adjusted p'} against {control}",
        form="p",
        fails=fails,
        lacks=NOT_FINITE if units >= gates.min_units else too_few,
        scope=scope,
    )


def untestable(name: str, lacks: str, scope: Mapping[str, str] | None = None, origin: Origin = "paper") -> Check:
    """A placeholder for a check that the data gives no way to compute. `lacks` says what is missing."""
    return check(name, None, ">", 0.0, origin=origin, measure="", fails="", lacks=lacks, scope=scope)


def advised(checks: Iterable[Check], advice: str) -> list[Check]:
    """Copies of the checks, with `advice` set on each one that failed."""
    return [made.model_copy(update={"advice": advice}) if made.passed is False else made for made in checks]


def joined(*parts: ChecksAndMetrics) -> ChecksAndMetrics:
    """Merge several pairs of checks and metrics into one list of checks and one dict of metrics."""
    all_checks: list[Check] = []
    all_metrics: Metrics = {}
    for checks, metrics in parts:
        all_checks += checks
        all_metrics |= metrics
    return all_checks, all_metrics


def all_pass(checks: Iterable[Check]) -> bool:
    """Whether every check passed. One that is undecided, or could not be computed, has not."""
    return all(made.passed for made in checks)


def any_fail(checks: Iterable[Check]) -> bool:
    """Whether at least one check failed. One that is undecided, or could not be computed, has not."""
    return any(made.passed is False for made in checks)
