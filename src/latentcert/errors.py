"""The errors that users see. Each message names the place, the value and the way out."""

import difflib
import re
from collections.abc import Iterable, Sequence

_OFFENDERS_SHOWN = 5


class LatentcertError(Exception):
    """A fault that is not a bug of ours."""


class InputError(LatentcertError, ValueError):
    """Bad input or usage."""


class IntegrityError(LatentcertError):
    """A run folder was altered, or holds a different study."""


def missing_extra(extra: str, purpose: str) -> InputError:
    return InputError(f'{purpose} needs the "{extra}" extra. In a clone of latentcert, run: pip install ".[{extra}]"')


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the known ones."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Known: {listed(names, 20) or 'none'}."


def listed(names: Sequence[object], most: int = _OFFENDERS_SHOWN) -> str:
    """The first few names in quotes, and a count of the rest."""
    shown = ", ".join(f'"{name}"' for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


_BREAKS = re.compile("\r\n|[\t\n\r\u2028\u2029]")
# Controls, marks that reorder the text around them, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def plain(text: str) -> str:
    """One harmless line. Controls are spelled out, not dropped, so that two names never merge."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], _BREAKS.sub(" ", text))
