"""What an audit finds, and the record that it returns."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import polars as pl

from latentcert.checks.records import Record
from latentcert.errors import InputError

_MOST_FAULTS = 200


class Audit(Record):
    """The outcome of an audit."""

    passed: bool
    """Whether no fault was found."""
    digest: str
    """The digest of the frozen study, recomputed; empty if the study cannot be read."""
    release: str
    """The release whose rules judged the run; empty if that cannot be read. Only that release recomputes the run."""
    verified: list[str]
    """What was recomputed and found to agree."""
    not_verified: list[str]
    """What had to be taken on trust, and why."""
    faults: list[str]
    """What is wrong, each with its file."""
    recomputed: dict[str, float]
    """The auditor's own figures, keyed like the certificate's `metrics`; empty for a run of another release."""
    ignored: list[str]
    """Files in the folder that the ledger does not name. They are no part of the run, and nothing vouches for them."""


class Fault(Exception):
    """A fault after which the present step cannot go on."""

    def __init__(self, file: str, text: str) -> None:
        super().__init__(f"{file}: {text}")


@dataclass(frozen=True)
class Findings:
    """Collects findings. Those made through `about` share their lists, and name a file."""

    prefix: str = ""
    faults: list[str] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    trusted: dict[str, None] = field(default_factory=dict)

    def about(self, place: str) -> "Findings":
        return replace(self, prefix=f"{self.prefix}{place}: ")

    def uncounted(self) -> "Findings":
        """For what is verified again elsewhere."""
        return replace(self, tally=Counter())

    def fault(self, text: str) -> None:
        self.faults.append(self.prefix + text)

    def require(self, holds: object, text: str) -> bool:
        if not holds:
            self.fault(text)
        return bool(holds)

    def equal(self, what: str, stored: object, expected: object) -> bool:
        return stored == expected or self.require(False, f"{what} is {brief(stored)}, not {brief(expected)}")

    def verified(self, sentence: str, count: int = 1) -> None:
        """Counts under one sentence add up, and fill its `{}`."""
        if count:
            self.tally[sentence] += count

    def on_trust(self, sentence: str) -> None:
        self.trusted[sentence] = None

    @contextmanager
    def verifying(self, sentence: str, count: int = 1) -> Iterator[None]:
        """Counts the sentence only if the block finds no fault."""
        before = len(self.faults)
        yield
        if len(self.faults) == before:
            self.verified(sentence, count)

    @contextmanager
    def guard(self, place: str) -> Iterator[None]:
        """A run may be malformed in any way, so whatever goes wrong in reading one is a fault."""
        try:
            with self.about(place).reading():
                yield
        except Fault as fault:
            self.faults.append(str(fault))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Whatever goes wrong ends the present step, as a fault of this file."""
        try:
            yield
        except (InputError, Fault):
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            raise self.fatal(f"is malformed ({type(error).__name__}: {str(error)[:200]})") from None

    def fatal(self, text: str) -> Fault:
        return Fault(self.prefix.removesuffix(": "), text)

    def close(self, digest: str, release: str, recomputed: dict[str, float], ignored: list[str]) -> Audit:
        faults = list(dict.fromkeys(self.faults))
        if len(faults) > _MOST_FAULTS:
            faults[_MOST_FAULTS:] = [f"And {len(faults) - _MOST_FAULTS} more faults."]
        return Audit(
            passed=not faults,
            digest=digest,
            release=_encodable(release),
            verified=[sentence.replace("{}", f"{count:,}") for sentence, count in self.tally.items()],
            not_verified=list(map(_encodable, self.trusted)),
            faults=list(map(_encodable, faults)),
            recomputed={name: float(value) for name, value in recomputed.items()},
            ignored=list(map(_encodable, ignored)),
        )


def _encodable(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def brief(value: object) -> str:
    text = repr(str(value) if isinstance(value, str) else value)
    return text if len(text) <= 160 else f"{text[:157]}..."
