"""Making checks."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping

from latentcert.schema.claim import Check, Form, Operator, Origin

Interval = tuple[float, float] | None
Metrics = dict[str, float | None]
ChecksAndMetrics = tuple[list[Check], Metrics]

NOT_FINITE = "The figure is not a finite number. Look for constant or extreme values in the data."
_COMPARE: dict[Operator, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
}


def finite(value: float | None) -> float | None:
    """The value as a plain float, or None where it is no finite number."""
    return float(value) if value is not None and math.isfinite(value) else None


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
) -> Check:
    """`value op threshold`. `measure` names the value for a reader.

    `fails` is a sentence, without its stop, that says what failed and where, in the data's own words. `lacks` says
    what to do where there is no value.
    """
    value, threshold = finite(value), finite(threshold)
    passed = None if value is None or threshold is None else _COMPARE[op](value, threshold)
    return Check(
        name=name,
        scope=dict(scope or {}),
        origin=origin,
        value=None if passed is None else value,
        interval=None if passed is None else interval,
        op=op,
        threshold=threshold or 0.0,
        passed=passed,
        measure=measure,
        form=form,
        note={True: "", False: fails, None: lacks}[passed],
        advice=advice if passed is False else "",
        prerequisite=prerequisite,
    )


def untestable(name: str, lacks: str, scope: Mapping[str, str] | None = None, origin: Origin = "paper") -> Check:
    """A check that the data gives no way to compute."""
    return check(name, None, ">", 0.0, origin=origin, measure="", fails="", lacks=lacks, scope=scope)


def advised(checks: Iterable[Check], advice: str) -> list[Check]:
    """The same checks, with this advice on those that failed."""
    return [made.model_copy(update={"advice": advice}) if made.passed is False else made for made in checks]


def joined(*parts: ChecksAndMetrics) -> ChecksAndMetrics:
    return [made for checks, _ in parts for made in checks], {n: v for _, metrics in parts for n, v in metrics.items()}


def all_pass(checks: Iterable[Check]) -> bool:
    """A check that could not be computed has not passed."""
    return all(made.passed for made in checks)


def any_fail(checks: Iterable[Check]) -> bool:
    """Nor has it failed."""
    return any(made.passed is False for made in checks)
