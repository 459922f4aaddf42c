"""How many figures of a number to show."""

import re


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
