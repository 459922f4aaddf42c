"""The words and symbols that the page and the terminal share."""

from typing import NamedTuple

from latentcert.numerics.digits import number
from latentcert.schema.certificate import Event, Standing
from latentcert.schema.claim import Check, Verdict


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
