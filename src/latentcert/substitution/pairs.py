"""The verdict of each pair among three sensors or more."""

import itertools
from collections.abc import Mapping

from latentcert.checks.check import all_pass, any_fail
from latentcert.checks.exhibits import Row, Table
from latentcert.checks.findings import Findings
from latentcert.checks.records import Check, Claim, Verdict


def pair_verdicts(claims: Mapping[str, Claim]) -> dict[tuple[str, str], tuple[Verdict, list[Check]]]:
    """Each pair's verdict and checks: the headline's, less those whose scope names another modality or pair.

    There are none with two sensors, or unless the claim `individual` of substitution was scored.
    """
    if "individual" not in claims or not claims["individual"].checks:
        return {}
    headline = claims["substitution"]
    # Those of single sensors come first, in the table's list of failures too.
    names = [*headline.requires, *sorted(headline.parts, key=lambda name: name == "agreement")]
    deciding = [made for name in names for made in claims[name].checks]
    modalities = sorted({made.scope["modality"] for made in deciding if "modality" in made.scope})
    pairs = {}
    for a, b in itertools.combinations(modalities, 2):
        pair = f"{a}, {b}"
        checks = [c for c in deciding if c.scope.get("modality", a) in (a, b) and c.scope.get("pair", pair) == pair]
        unpassed = Verdict.NOT_SUPPORTED if any_fail(checks) else Verdict.UNTESTABLE
        pairs[a, b] = Verdict.SUPPORTED if all_pass(checks) else unpassed, checks
    return pairs if len(pairs) > 1 else {}


def add_pairs(claims: Mapping[str, Claim], found: Findings) -> None:
    """Add each pair's verdict to the findings, as a metric and in a table."""
    rows: list[Row] = []
    for (a, b), (verdict, checks) in pair_verdicts(claims).items():
        found.metrics[f"pair.{a}.{b}"] = float(verdict == Verdict.SUPPORTED)
        failing = ", ".join(dict.fromkeys(made.name for made in checks if not made.passed))
        rows.append([f"{a}, {b}", str(verdict), failing])
    caption = "No correction is made for the number of pairs, so confirm the one that you pick on new entities."
    columns = ["pair", "verdict", "checks that do not pass"]
    found.exhibits.append(
        Table(name="pairs", title="Each pair of sensors", caption=caption, columns=columns, rows=rows)
    )
