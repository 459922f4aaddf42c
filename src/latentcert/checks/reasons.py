"""The wording of a verdict's reason: which check decides it, and how its value and gate are written."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from latentcert.checks.records import Check

_OPERATOR_WORDS = {"<": "under", "<=": "at most", ">": "over", ">=": "at least", "==": "exactly"}
_COUNTED_SCOPES = ("action", "variable", "condition", "attribute", "pair")
"""The scopes by which a reason counts failures, as in "2 of 3 actions fail"."""
_WORST_FIRST = (False, None, True)
_DECADES = 2
"""A p-value that is this many powers of ten under its gate has a margin of 1."""


def failure_and_advice(checks: Sequence[Check]) -> tuple[str, str]:
    """A sentence on the deciding failure among the checks, and that check's advice. At least one must have failed.

    The sentence gives the figure, its gate, and how many checks of the same name fail with it.
    """
    check = deciding(checks)
    assert check is not None
    alike = [other for other in checks if other.name == check.name]
    failed = sum(other.passed is False for other in alike)
    varied = {key for other in alike for key, value in other.scope.items() if check.scope.get(key) != value}
    what = next((f"{noun}s" for noun in _COUNTED_SCOPES if varied == {noun}), "such checks")
    spread = f"; {failed} of {len(alike)} {what} fail" if failed > 1 else ""
    return f"{check.note.rstrip('.')} ({figure_text(check)}{spread}).", check.advice


def deciding(checks: Sequence[Check]) -> Check | None:
    """The check to quote for a claim: the worst of the first kind that fails, or else the nearest to failing."""
    failed = sorted((check for check in checks if check.passed is False), key=lambda check: not check.prerequisite)
    if failed:
        return worst([check for check in failed if check.name == failed[0].name])
    # With few units even a flawless model has a p-value near its gate, which says little of the model.
    return worst([check for check in checks if check.form != "p"]) or worst(checks)


def worst(checks: Sequence[Check]) -> Check | None:
    """The computed check that fails by most, or else the undecided one nearest to failing, or the narrowest pass."""
    kinds: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in checks:
        if check.value is not None:
            kinds[check.name, check.op].append(check)
    # Checks of one kind have one unit, even where each has a measured gate of its own.
    each = (min(alike, key=lambda check: (outcome_rank(check), _signed_gap(check))) for alike in kinds.values())
    return min(each, key=lambda check: (outcome_rank(check), margin(check, check.value or 0.0)), default=None)


def outcome_rank(check: Check) -> int:
    """A key that sorts failed checks first, and passed ones last."""
    return _WORST_FIRST.index(check.passed)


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


def _signed_gap(check: Check) -> float:
    """How far a check's value lies on the passing side of its gate, in the value's own unit."""
    over = (check.value or 0.0) - check.threshold
    if check.op == "==":
        return -abs(over)
    return over if check.op.startswith(">") else -over


def holds_gate(check: Check) -> bool:
    """Whether a check has an interval, and its gate lies within it."""
    return check.interval is not None and check.interval[0] <= check.threshold <= check.interval[1]


def figure_text(check: Check, brief: bool = False) -> str:
    """A check's value beside its gate in words, such as "error = 0.95; under 0.5 needed".

    An undecided check's interval is given too, since its value alone would look like a pass or a failure.
    """
    value, gate = value_and_gate(check)
    doubt = f"undecided: {interval_text(check)}; " if check.undecided and check.interval else ""
    if brief:
        return f"{measure_of(check)} = {value} ({doubt}needs {check.op} {gate})"
    return f"{measure_of(check)} = {value}; {doubt}{_OPERATOR_WORDS[check.op]} {gate} needed"


def measure_of(check: Check) -> str:
    """The plain name of what a check measures, or its own name where it has none, as in a placeholder or an old run."""
    return check.measure or check.name.replace("_", " ")


def value_and_gate(check: Check) -> tuple[str, str]:
    """A check's value and gate as text, with enough digits that they look equal only if they are."""
    value, gate = check.value or 0.0, check.threshold
    return _formatted(check, value, apart_from=gate), _formatted(check, gate, apart_from=value)


def interval_text(check: Check) -> str:
    """A check's interval as text, such as "70% to 84%", or "" if it has none. An end never rounds to the gate."""
    return " to ".join(_formatted(check, end, apart_from=check.threshold) for end in check.interval or ())


def _formatted(check: Check, value: float, apart_from: float | None = None) -> str:
    """Format a value in the check's form (number or percentage), with digits enough to differ from `apart_from`."""
    scale, least, sign = (100, 2, "%") if check.form == "percent" else (1, 3, "")
    digits = digits_apart(None if apart_from is None else scale * apart_from, scale * value, least)
    is_dust = sign and abs(value) < 1e-4 and apart_from != 0
    return number(0.0 if is_dust else scale * value, digits) + sign


def number(value: float, digits: int = 3) -> str:
    """Format a number to about `digits` significant figures. A count is never rounded."""
    if isinstance(value, int) or 10 ** (digits - 1) <= abs(value) < 1e9:
        return str(round(value))
    # Adding zero turns a negative zero into a plain one.
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value + 0.0:.{digits}g}")


def digits_apart(first: float | None, second: float, least: int = 3) -> int:
    """The significant figures needed for two numbers to look different: .49996 must not read as its gate of .5."""
    if first is None or first == second:
        return least
    return next((digits for digits in range(least, 17) if number(first, digits) != number(second, digits)), 17)
