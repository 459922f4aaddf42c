"""The errors that users see, and the helpers that word them. A message names the place, the value and the way out."""

import difflib
import re
from collections.abc import Iterable, Sequence

_OFFENDERS_SHOWN = 5
_BREAKS = re.compile("\r\n|[\t\n\r\u2028\u2029]")
# Controls, marks that reorder the text around them, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class LatentcertError(Exception):
    """The base of every error that is no bug of ours. Its message is safe to print, whatever text it quotes."""

    def __str__(self) -> str:
        return plain_lines(super().__str__())


class InputError(LatentcertError, ValueError):
    """The data, a setting or the way a function was called is wrong."""


class IntegrityError(LatentcertError):
    """A run folder was altered, or holds a different study."""


def missing_extra(extra: str, purpose: str) -> InputError:
    """The error that says which optional dependency to install for this purpose."""
    return InputError(f'{purpose} needs the "{extra}" extra. In a clone of latentcert, run: pip install ".[{extra}]"')


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else lists the known names."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Known: {listed(names, 20) or 'none'}."


def listed(names: Sequence[object], most: int = _OFFENDERS_SHOWN) -> str:
    """The first few names in quotes and a count of the rest, for a message."""
    shown = ", ".join(f'"{name}"' for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def plain(text: str) -> str:
    """The text as one line that a terminal or page shows and never obeys.

    Control characters are spelled out and not dropped, so that two names never merge.
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], _BREAKS.sub(" ", text))


def plain_lines(text: str) -> str:
    """The text with each of its lines made safe to print by `plain`."""
    return "\n".join(map(plain, text.split("\n")))
