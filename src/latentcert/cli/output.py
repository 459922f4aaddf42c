"""Printing. Results go to standard output and messages to standard error; users' text stays text."""

import json
import sys

from rich.console import Console

from latentcert.report.text import plain

BAD_INPUT, REQUIREMENT_UNMET, INTEGRITY_FAILED, INTERRUPTED = 2, 3, 4, 130
"""Exit statuses."""


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def _plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def say(text: str) -> None:
    print(_plain_lines(text))


def warn(text: str) -> None:
    print(_plain_lines(text), file=sys.stderr)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))
