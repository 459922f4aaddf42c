"""The words that the page and the terminal share, and making a user's text safe to show."""

import json
from typing import NamedTuple

from latentcert.checks.arrays import Json
from latentcert.checks.reasons import deciding, figure_text, number
from latentcert.checks.records import Check, Claim, Verdict
from latentcert.errors import plain
from latentcert.stored.records import CertificateRecord, Event, Finding, Standing

Cell = str | int | float | None

MISSING = "–"


def cell_text(value: Cell) -> str:
    if value is None:
        return MISSING
    return plain(value) if isinstance(value, str) else number(value)


def setting_cell(value: Json) -> Cell:
    """A study's setting as a table's cell. Numbers stay numbers."""
    if value is None or type(value) in (str, int, float):
        return value
    return json.dumps(value, ensure_ascii=False)


def numeric_columns(rows: list[list[Cell]], width: int) -> list[bool]:
    """Which columns hold no text, and so are set flush right."""
    textual = {column for row in rows for column, value in enumerate(row) if isinstance(value, str)}
    return [column not in textual for column in range(width)]


class Term(NamedTuple):
    word: str
    meaning: str
    symbol: str = ""


VERDICTS = {
    Verdict.SUPPORTED: Term("Supported", "Every check that it rests on passed.", "✓"),
    Verdict.NOT_SUPPORTED: Term("Not supported", "At least one check failed.", "✗"),
    Verdict.UNTESTABLE: Term("Untestable", "These data cannot answer the question.", "?"),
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

OPERATORS = {"<": "<", "<=": "≤", ">": ">", ">=": "≥", "==": "="}


def scope_text(check: Check) -> str:
    return "; ".join(f"{key}: {value}" for key, value in check.scope.items())


def event_text(event: Event) -> str:
    if event.status == "RIGHT_CENSORED":
        return "Right-censored: not reached by every replicate within the budget"
    return "Observed" if event.time is None else f"Observed by {number(event.time)} training examples"


def caveat_text(code: str, text: str) -> str:
    return f"Caveat ({code}): {text}"


def title(certificate: CertificateRecord) -> str:
    return certificate.title or f"A study of {certificate.certificate}"


def top_findings(certificate: CertificateRecord, count: int | None) -> list[Finding]:
    findings = [finding for entry in certificate.diagnostics.values() for finding in entry.findings]
    return sorted(findings, key=lambda finding: -finding.weight)[:count]


def main_line(certificate: CertificateRecord) -> set[str]:
    """The headline and every claim that it rests on. The others are side branches."""
    found: set[str] = set()
    waiting = [certificate.headline]
    while waiting:
        name = waiting.pop()
        if name in certificate.claims and name not in found:
            found.add(name)
            waiting += [*certificate.claims[name].requires, *certificate.claims[name].parts]
    return found


def ladder_stop(certificate: CertificateRecord) -> str | None:
    """The first claim on the way to the headline that is not supported."""
    line = main_line(certificate)
    for name, claim in certificate.claims.items():
        if name in line and claim.verdict != Verdict.SUPPORTED:
            return name
    return None


def deciding_figure(certificate: CertificateRecord, name: str, brief: bool = False) -> str:
    """The figure that a claim's verdict turns on. A headline has that of the parts that share its verdict."""
    claim = certificate.claims[name]
    unmet = [each for each in claim.requires if certificate.claims[each].verdict != Verdict.SUPPORTED]
    if unmet:
        return deciding_figure(certificate, unmet[0], brief) if claim.parts else ""
    alike = (certificate.claims[part] for part in claim.parts if certificate.claims[part].verdict == claim.verdict)
    check = deciding([*claim.checks, *(check for part in alike for check in part.checks)])
    if check is None or (check.passed and claim.verdict != Verdict.SUPPORTED):
        return ""
    return figure_text(check, brief)


def worst_first(claim: Claim) -> list[Check]:
    """Failed checks, then those that could not be computed, then those that passed."""
    return sorted(claim.checks, key=lambda check: (False, None, True).index(check.passed))
