"""Checks in words: which of a claim's checks decides it, and the sentences that say so."""

import math
from collections import defaultdict
from collections.abc import Sequence

from latentcert.numerics.digits import digits_apart, number
from latentcert.schema.claim import Check

_NEEDS = {"<": "under", "<=": "at most", ">": "over", ">=": "at least", "==": "exactly"}
_COUNTED = ("action", "variable", "condition", "attribute", "pair")
_DECADES = 2


def measure_of(check: Check) -> str:
    """A stand-in has only its name, as has a check that an earlier release stored."""
    return check.measure or check.name.replace("_", " ")


def margin(check: Check, value: float) -> float:
    """How far a value lies on the passing side of the check's gate. For most gates, a perfect figure is at 1."""
    gate = check.threshold
    if check.op == "==":
        return 1.0 if value == gate else -1.0
    if check.form == "p" and gate > 0:
        above = math.log10(max(value, 1e-300) / gate) / _DECADES
    elif check.op.startswith(">") and 0 < gate < 1:
        above = (value - gate) / min(gate, 1 - gate)
    else:
        # A ratio with two bounds is best halfway to the upper one, and not at zero.
        above = (value - gate) / (abs(gate) or 1.0) * (2 if check.scope.get("bound") == "upper" else 1)
    return above if check.op.startswith(">") else -above


def worst(checks: Sequence[Check]) -> Check | None:
    """The computed check that is nearest to failing, or that fails by most."""
    kinds: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in (check for check in checks if check.value is not None):
        kinds[check.name, check.op].append(check)
    # Checks of one kind have one unit, even where each has a measured gate of its own.
    each = (min(alike, key=lambda check: (check.passed, _lead(check))) for alike in kinds.values())
    return min(each, key=lambda check: (check.passed, margin(check, check.value or 0.0)), default=None)


def _lead(check: Check) -> float:
    over = (check.value or 0.0) - check.threshold
    return over if check.op.startswith(">") else -abs(over) if check.op == "==" else -over


def deciding(checks: Sequence[Check]) -> Check | None:
    """The worst of the first kind of check that fails, or else the narrowest pass."""
    failed = sorted((check for check in checks if check.passed is False), key=lambda check: not check.prerequisite)
    if failed:
        return worst([check for check in failed if check.name == failed[0].name])
    # With few units even a flawless model has a p-value near its gate, which says little of the model.
    return worst([check for check in checks if check.form != "p"]) or worst(checks)


def written(check: Check, value: float, apart_from: float | None = None) -> str:
    scale, least, sign = (100, 2, "%") if check.form == "percent" else (1, 3, "")
    digits = digits_apart(None if apart_from is None else scale * apart_from, scale * value, least)
    return number(scale * value, digits) + sign


def value_and_gate(check: Check) -> tuple[str, str]:
    """With enough digits that the one never reads as the other, unless they are equal."""
    value, gate = check.value or 0.0, check.threshold
    return written(check, value, apart_from=gate), written(check, gate, apart_from=value)


def figure_text(check: Check, brief: bool = False) -> str:
    """Such as "error = 0.95; under 0.5 needed"."""
    value, gate = value_and_gate(check)
    needs = f" (needs {check.op} {gate})" if brief else f"; {_NEEDS[check.op]} {gate} needed"
    return f"{measure_of(check)} = {value}{needs}"


def failure_and_advice(checks: Sequence[Check]) -> tuple[str, str]:
    """What the deciding failure means, with its figure, and how many of its kind fail with it."""
    check = deciding(checks)
    assert check is not None
    alike = [other for other in checks if other.name == check.name]
    failed = sum(other.passed is False for other in alike)
    varied = {key for other in alike for key, value in other.scope.items() if check.scope.get(key) != value}
    what = next((f"{noun}s" for noun in _COUNTED if varied == {noun}), "such checks")
    spread = f"; {failed} of {len(alike)} {what} fail" if failed > 1 else ""
    return f"{check.note.rstrip('.')} ({figure_text(check)}{spread}).", check.advice
