"""How many figures of a number to show."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from latentcert.checks.records import Check, Claim, Verdict


def number(value: float, digits: int = 3) -> str:
    """About `digits` significant figures, except that a count is never rounded."""
    if isinstance(value, int) or 10 ** (digits - 1) <= abs(value) < 1e9:
        return str(round(value))
    # Adding zero turns a negative zero into a plain one.
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value + 0.0:.{digits}g}")


def digits_apart(first: float | None, second: float, least: int = 3) -> int:
    """Figures needed for two numbers to look different: .49996 must not read as its gate of .5."""
    if first is None or first == second:
        return least
    return next((digits for digits in range(least, 17) if number(first, digits) != number(second, digits)), 17)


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


def borderline(claims: Mapping[str, Claim]) -> dict[str, str]:
    """A pass rests on every check, so one that is close makes it borderline. A refusal is so only if all its are."""
    headline = list(claims.values())[-1]
    checks = [made for part in headline.parts for made in claims[part].checks]
    deciding = {
        Verdict.SUPPORTED: [made for made in checks if _is_close(made)],
        Verdict.NOT_SUPPORTED: [made for made in checks if made.passed is False],
    }.get(headline.verdict, [])
    if not deciding or not all(map(_is_close, deciding)):
        return {}
    first = deciding[0]
    low, high, gate = (written(first, value) for value in (*(first.interval or ()), first.threshold))
    where = "; ".join(f"{key} {value}" for key, value in first.scope.items() if key != "bound")
    return {
        "borderline": f"Other test rows could reverse this verdict: the 95% interval of the {measure_of(first)}"
        f"{f' ({where})' if where else ''}, {low} to {high}, includes its gate of {gate}."
    }


def _is_close(made: Check) -> bool:
    return made.interval is not None and made.interval[0] <= made.threshold <= made.interval[1]
