"""What an audit finds, the record that it returns, and the comparison of recomputed rows with stored ones."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.records import Record
from latentcert.errors import InputError

_MOST_FAULTS = 200
Slack = float | Floats
Columns = dict[str, Array]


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


@dataclass(frozen=True)
class Bounded:
    """Recomputed values, each with how far rounding could move it."""

    values: Floats
    slack: Floats

    @classmethod
    def within(cls, values: Floats, slack: Slack = 0.0) -> "Bounded":
        """Gives values a slack, by default none."""
        return cls(values, np.zeros(values.shape) + slack)

    def __getitem__(self, which: Array | slice) -> "Bounded":
        """Some of the values, with their slack."""
        return Bounded(self.values[which], self.slack[which])

    def __setitem__(self, which: Array | slice, other: "Bounded") -> None:
        """Replaces some of the values, and their slack."""
        self.values[which], self.slack[which] = other.values, other.slack


class Fault(Exception):
    """A fault in a run after which the present step of the audit cannot go on."""

    def __init__(self, file: str, text: str) -> None:
        """Words the fault, after the name of its file."""
        super().__init__(f"{file}: {text}")


@dataclass(frozen=True)
class Findings:
    """Collects an audit's faults, what it verified, and what it took on trust."""

    prefix: str = ""
    faults: list[str] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    trusted: dict[str, None] = field(default_factory=dict)

    def about(self, place: str) -> "Findings":
        """A view of these findings that begins each new fault with `place`: a file, or a place within one."""
        return replace(self, prefix=f"{self.prefix}{place}: ")

    def uncounted(self) -> "Findings":
        """A view of these findings that records faults but counts nothing, for what is verified again elsewhere."""
        return replace(self, tally=Counter())

    def fault(self, text: str) -> None:
        """Records a fault at the present place."""
        self.faults.append(self.prefix + text)

    def require(self, holds: object, text: str) -> bool:
        """Records a fault unless a condition holds, and returns whether it does."""
        if not holds:
            self.fault(text)
        return bool(holds)

    def equal(self, what: str, stored: object, expected: object) -> bool:
        """Records a fault unless a stored value is the expected one, and returns whether it is."""
        return stored == expected or self.require(False, f"{what} is {brief(stored)}, not {brief(expected)}")

    def verified(self, sentence: str, count: int = 1) -> None:
        """Records that things were verified. Counts under one sentence add up, and fill its `{}`."""
        if count:
            self.tally[sentence] += count

    def on_trust(self, sentence: str) -> None:
        """Records something that the audit did not verify."""
        self.trusted[sentence] = None

    @contextmanager
    def verifying(self, sentence: str, count: int = 1) -> Iterator[None]:
        """Counts the sentence as verified if the block within finds no fault."""
        before = len(self.faults)
        yield
        if len(self.faults) == before:
            self.verified(sentence, count)

    @contextmanager
    def guard(self, place: str) -> Iterator[None]:
        """Records whatever goes wrong in the block as a fault of that place, and lets the audit go on after it."""
        try:
            with self.about(place).reading():
                yield
        except Fault as fault:
            self.faults.append(str(fault))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns any unexpected error in the block into a `Fault` that calls the present file malformed."""
        try:
            yield
        except (InputError, Fault):
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            raise self.fatal(f"is malformed ({type(error).__name__}: {str(error)[:200]})") from None

    def fatal(self, text: str) -> Fault:
        """A `Fault` at the present place, to be raised."""
        return Fault(self.prefix.removesuffix(": "), text)

    def close(self, digest: str, release: str, recomputed: dict[str, float], ignored: list[str]) -> Audit:
        """Turns the findings into the audit's result."""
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
    """The text with anything escaped that UTF-8 cannot hold, as a file's name may have."""
    return text.encode(errors="backslashreplace").decode()


def brief(value: object) -> str:
    """A value's `repr`, cut to 160 characters."""
    text = repr(str(value) if isinstance(value, str) else value)
    return text if len(text) <= 160 else f"{text[:157]}..."


def close(stored: Array, mine: Array, slack: Slack = 0.0, relative: float = 1e-9) -> bool:
    """Whether two arrays have one shape, and agree within an absolute slack plus a relative one."""
    return np.shape(stored) == np.shape(mine) and bool(_within(stored, mine, slack, relative).all())


def _within(stored: Array, mine: Array, slack: Slack, relative: float) -> Array:
    """Whether each stored value agrees with the recomputed one. Equal infinities and NaNs do."""
    near = np.isfinite(mine) & (np.abs(stored - mine) <= slack + relative * np.abs(mine))
    return near | (stored == mine) | (np.isnan(stored) & np.isnan(mine))


def settle_table(
    name: str,
    tables: Mapping[str, pl.DataFrame],
    mine: pl.DataFrame,
    slack: Slack | Mapping[str, Slack],
    here: Findings,
) -> pl.DataFrame:
    """Compares a stored table with the recomputed one. Returns the stored if they agree, and else ours.

    Later figures are taken from the stored rows because, on exact data, a p-value hinges on their last digits.
    """
    here = here.about(f"table {name}")
    if name not in tables:
        here.require(mine.is_empty(), "is missing")
        return mine
    stored = tables[name]
    if not here.equal("the number of rows", stored.height, mine.height) or mine.is_empty():
        return mine
    sound = here.equal("the set of columns", sorted(stored.columns), sorted(mine.columns))
    for column in mine:
        if column.name not in stored.columns:
            continue
        theirs = stored[column.name]
        if column.dtype.is_float() and theirs.dtype.is_numeric():
            allowed = slack.get(column.name, 0.0) if isinstance(slack, Mapping) else slack
            same = _within(theirs.to_numpy(), column.to_numpy(), allowed, 1e-9)
        else:
            same = theirs.eq_missing(column).to_numpy()
        if not same.all():
            row, sound = int(np.argmin(same)), False
            here.fault(
                f"column {column.name} differs in {np.sum(~same)} rows; "
                f"row {row} is {brief(theirs[row])}, recomputed as {brief(column[row])}"
            )
    if not sound:
        return mine
    here.verified("Rows of evidence recomputed: {}.", mine.height)
    return stored


def states_in(table: pl.DataFrame, name: str) -> Array:
    """A table's states: its column `name`, or else its numbered columns `name_0`, `name_1`, … as a matrix."""
    if name in table.columns:
        return table[name].to_numpy()
    # A query costs far more than a look-up, and this is done for each pair of actions.
    count = sum(1 for _ in filter(re.compile(rf"{name}_\d+").fullmatch, table.columns))
    return pl.DataFrame([table[f"{name}_{number}"] for number in range(count)]).to_numpy()


def stacked(pieces: list[Columns]) -> Columns:
    """Joins blocks of rows into whole columns."""
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]} if pieces else {}


def as_frame(columns: Mapping[str, Array | Bounded]) -> pl.DataFrame:
    """Makes a table of named arrays. A matrix becomes numbered columns."""
    flat: Columns = {}
    for name, column in columns.items():
        values = column.values if isinstance(column, Bounded) else column
        flat |= {name: values} if values.ndim == 1 else {f"{name}_{n}": each for n, each in enumerate(values.T)}
    return pl.DataFrame({name: values.tolist() if values.dtype == object else values for name, values in flat.items()})
