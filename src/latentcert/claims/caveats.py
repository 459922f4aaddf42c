"""The caveat that any certificate may carry. A caveat stands beside the headline, and never changes a verdict."""

from collections.abc import Mapping

from latentcert.claims.reasons import measure_of, written
from latentcert.schema.claim import Check, Claim, Verdict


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
