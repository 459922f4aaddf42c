"""The wording that the page, the tables and the terminal share, and their choice of what to say of a certificate."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from latentcert.checks.arrays import Json
from latentcert.checks.reasons import deciding, figure_text, holds_gate, number, outcome_rank
from latentcert.checks.records import Check, Claim, Verdict
from latentcert.errors import plain
from latentcert.stored.records import CertificateRecord, Event, Finding, RankedModel, Standing
from latentcert.substitution.pairs import pair_verdicts

Cell = str | int | float | None

MISSING = "–"
OPERATORS = {"<": "<", "<=": "≤", ">": ">", ">=": "≥", "==": "="}


class Term(NamedTuple):
    """How the report names and explains one verdict, standing or state of the holdout."""

    word: str
    meaning: str
    symbol: str = ""


VERDICTS = {
    Verdict.SUPPORTED: Term("Supported", "Every check that it rests on passed.", "✓"),
    Verdict.NOT_SUPPORTED: Term("Not supported", "At least one check failed.", "✗"),
    Verdict.UNTESTABLE: Term("Untestable", "These data cannot answer the question, or are too few to decide it.", "?"),
    Verdict.NOT_TESTED: Term("Not tested", "A prerequisite was not met, or the test rows stayed sealed.", "○"),
}

STANDINGS: dict[Standing, Term] = {
    "first_look": Term("First look", "The test rows were new to this user's record when the study was frozen."),
    "outcome_aware": Term(
        "Outcome-aware",
        "A different study had opened the test rows, or this one follows an earlier run. Read it as exploratory.",
    ),
    "unrecorded": Term("Unrecorded", "No record of looks was kept, so the test rows may have been seen before."),
}

HOLDOUTS = {
    True: Term("Opened", "The test rows were scored after fitting had finished."),
    False: Term("Stayed sealed", "No test row was scored. Every figure comes from training or development rows."),
}


def earlier_freeze_text(certificate: CertificateRecord) -> str:
    """A sentence with the digest under which an earlier release froze the study, or "" if none did."""
    digest = certificate.earlier_digest
    return f"An earlier release froze this study under the digest {digest}." if digest else ""


def scope_text(check: Check) -> str:
    """Where a check was made, such as "action: drain; variable: x"."""
    return "; ".join(f"{key}: {value}" for key, value in check.scope.items())


def event_text(event: Event) -> str:
    """Whether an event of training was observed, and by how many examples, in words."""
    if event.status == "RIGHT_CENSORED":
        return "Right-censored: not reached by every replicate within the budget"
    return "Observed" if event.time is None else f"Observed by {number(event.time)} training examples"


def caveat_text(code: str, text: str) -> str:
    """A caveat as one sentence that begins with its code."""
    return f"Caveat ({code}): {text}"


def model_text(ranked: RankedModel, models: Sequence[RankedModel]) -> str:
    """One of several models on a line: its verdict and figure, and why it has no pass."""
    if ranked.value is None or ranked.low is None or ranked.high is None:
        return f'"{ranked.model}": {ranked.verdict}, and not ranked. {ranked.reason}'
    figures = f"{number(ranked.value)} ({number(ranked.low)} to {number(ranked.high)})"
    best = ", tied with the best" if sum(each.tied_with_best for each in models) > 1 else ", the best"
    why = "" if ranked.verdict == Verdict.SUPPORTED else f" {ranked.reason}"
    return f'"{ranked.model}": {ranked.verdict}, {figures}{best * ranked.tied_with_best}.{why}'


def pairs_text(certificate: CertificateRecord) -> str:
    """The pairs among three sensors or more under each verdict, the passes first; "" if there are none."""
    named: dict[Verdict, list[str]] = {verdict: [] for verdict in VERDICTS}
    for (a, b), (verdict, _) in pair_verdicts(certificate.claims).items():
        named[verdict].append(f"{a} with {b}")
    return " ".join(f"{verdict}: {'; '.join(pairs)}." for verdict, pairs in named.items() if pairs)


def title(certificate: CertificateRecord) -> str:
    """The study's title, or one made from its kind of certificate if it has none."""
    return certificate.title or f"A study of {certificate.certificate}"


def top_findings(certificate: CertificateRecord, count: int | None) -> list[Finding]:
    """The `count` weightiest findings of all diagnostics, weightiest first; all of them if `count` is None."""
    findings = [finding for entry in certificate.diagnostics.values() for finding in entry.findings]
    return sorted(findings, key=lambda finding: -finding.weight)[:count]


def deciding_figure(certificate: CertificateRecord, name: str, brief: bool = False) -> str:
    """The figure that a claim's verdict turns on, as text with its gate, or "" if there is none.

    A headline has the figure of those of its parts that share its verdict.
    """
    claim = certificate.claims[name]
    unmet = [each for each in claim.requires if certificate.claims[each].verdict != Verdict.SUPPORTED]
    if unmet:
        return deciding_figure(certificate, unmet[0], brief) if claim.parts else ""
    alike = (certificate.claims[part] for part in claim.parts if certificate.claims[part].verdict == claim.verdict)
    checks = [*claim.checks, *(check for part in alike for check in part.checks)]
    check = deciding(checks)
    if check is None or (check.passed and claim.verdict != Verdict.SUPPORTED):
        return ""
    # Where something other than an interval leaves the claim open, only the reason can say what.
    if check.undecided and (not holds_gate(check) or any(each.value is None for each in checks)):
        return ""
    return figure_text(check, brief)


def worst_first(claim: Claim) -> list[Check]:
    """A claim's checks in the order failed, not computed, undecided, passed."""
    return sorted(claim.checks, key=lambda check: (outcome_rank(check), check.undecided))


def cell_text(value: Cell) -> str:
    """A table's cell as harmless text: a rounded number, a string, or a dash for a null."""
    if value is None:
        return MISSING
    return plain(value) if isinstance(value, str) else number(value)


def setting_cell(value: Json) -> Cell:
    """A study's setting as a table's cell. Numbers stay numbers."""
    if value is None or type(value) in (str, int, float):
        return value
    return json.dumps(value, ensure_ascii=False)


def numeric_columns(rows: list[list[Cell]], width: int) -> list[bool]:
    """For each of a table's `width` columns, whether it holds no text, and so is set flush right."""
    textual = {column for row in rows for column, value in enumerate(row) if isinstance(value, str)}
    return [column not in textual for column in range(width)]
