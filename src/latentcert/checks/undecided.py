"""The wording of a check whose interval holds its gate: where it was made, and how much more data would settle it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy

from latentcert.checks.arrays import Array
from latentcert.checks.reasons import interval_text, measure_of, value_and_gate, worst
from latentcert.checks.records import Check

_LIKELY, _ERRORS = 0.8, 1.96
"""The chance of a decision that a note asks for, and the standard errors from a value to an end of its interval."""
_TIMES = np.geomspace(1, 100, 200)
"""Even for a value that lies on its gate, about 60 times the data is enough."""
_PLACES = {"step": "at step {}", "panel": "on panel {}", "where": "where {}"}
_NOUNS = {"modality": "sensor"}
_UNSAID = ("bound", "check")
"""Scopes that only tell checks apart."""


def undecided_note(check: Check, units: int, unit: str) -> str:
    """Two sentences on an undecided check: its figure and place, and about how much more data would settle it.

    Its interval came from `units` independent things, which the plural noun `unit` names. 0 means an unknown number.
    """
    value, gate = value_and_gate(check)
    place = _place(check.scope)
    figure = (
        f"{f'{place[0].upper()}{place[1:]}, the' if place else 'The'} {measure_of(check)} is undecided: it is {value}, "
        f"but its interval, {interval_text(check)}, holds the gate of {gate}."
    )
    times, unit = times_to_settle(check), f"{unit} that go there" if "where" in check.scope else unit
    if not units:
        return f"{figure} About {_rounded_up(times)} times the test {unit} would likely settle it."
    more = _rounded_up(units * (times - 1))
    return f"{figure} About {more:,} more test {unit}, beyond these {units:,}, would likely settle it."


def times_to_settle(check: Check) -> float:
    """How many times its data a fresh study needs, to decide an undecided check in four cases of five.

    An interval narrows with the square root of the data. The true figure is known only to within today's interval, so
    the fresh study's value is spread about today's by both studies' errors.
    """
    assert check.value is not None and check.interval is not None
    gap = check.threshold - check.value
    reach = check.interval[gap > 0] - check.value
    # All in today's standard errors, as the side of the interval that crosses the gate shows them.
    away, half_width = _ERRORS * gap / reach if reach else 0.0, _ERRORS / np.sqrt(_TIMES)
    under, over = scipy.special.ndtr(np.array([-half_width - away, away - half_width]) / np.sqrt(1 + 1 / _TIMES))
    return float(_TIMES[np.argmax(under + over >= _LIKELY)])


def undecided_reason(checks: Sequence[Check]) -> str:
    """The note of whichever of these undecided checks is nearest to failing, and how many others there are."""
    nearest, others = worst(checks), len(checks) - 1
    assert nearest is not None
    if not others:
        return nearest.note
    most = max((times_to_settle(check) for check in checks if check.interval), default=1.0)
    is_dearer = nearest.interval and most > 2 * times_to_settle(nearest)
    more = f", and one would need about {_rounded_up(most)} times its test data" if is_dearer else ""
    return f"{nearest.note} {others} other {'check is' if others == 1 else 'checks are'} undecided too{more}."


def entity_noun(groups: Array) -> str:
    """What to call the independent units, given each entity's group: "entities", unless some share a group."""
    return "entities" if len(np.unique(groups)) == len(groups) else "groups of entities"


def _place(scope: Mapping[str, str]) -> str:
    """A check's scope in words, such as `for the variable "x" at step 3 where task = 2`, or "" if it has none."""
    scope = {key: name for key, name in scope.items() if (key, name) != ("action", "all")}  # Continuous ones.
    things = [f'the {_NOUNS.get(key, key)} "{name}"' for key, name in scope.items() if key not in (*_PLACES, *_UNSAID)]
    places = [words.format(scope[key]) for key, words in _PLACES.items() if key in scope]
    return " ".join([f"for {' and '.join(things)}", *places] if things else places)


def _rounded_up(amount: float) -> int:
    """The next whole number with at most two significant figures."""
    step = 10 ** max(math.floor(math.log10(amount)) - 1, 0)
    return math.ceil(amount / step) * step
