"""What is known of each row of a data set: whether it is a frame, and whether it starts an episode."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.datasets.dataset import Column, Dataset

BATCH_BYTES = 2**24


@dataclass
class Marks:
    """What is known of each row of a data set, with its recordings end to end."""

    dataset: Dataset
    counts: Array
    """How many frames each recording has."""
    first: Array = field(init=False)
    """Which rows start an episode."""
    kept: Array = field(init=False)
    """Which rows are frames, and not padding."""
    origin: Array = field(init=False)
    """The name of each row's recording or, where the data set has ids or lengths, of its episode."""
    has_next: Array = field(init=False)
    """Which rows end an episode whose last frame is stored as their next observation."""
    follows_flag: Array = field(init=False)
    """Which rows start an episode only by a flag on the row before, so that they may yet be that episode's last."""
    cut_by: dict[int, str] = field(default_factory=dict)
    """For each row that starts an episode although no flag, id or length says so, what showed it."""
    resumes: list[int] = field(default_factory=list)
    """Those of them at which the same episode goes on after a gap, so that it is not independent of the one before."""
    keys: list[str] = field(default_factory=list)
    """The keys that marked the ends."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what was left out, and on how the rest was read."""

    def __post_init__(self) -> None:
        self.first, self.kept = self.row == 0, np.ones(len(self.row), bool)
        self.origin = np.array(self.dataset.recordings, object)[self.recording]
        self.has_next, self.follows_flag = np.zeros((2, len(self.row)), bool)

    @cached_property
    def recording(self) -> Array:
        """The index of each row's recording."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def row(self) -> Array:
        """Each row's index within its recording."""
        return np.arange(self.counts.sum()) - (np.cumsum(self.counts) - self.counts)[self.recording]

    def place(self, row: int) -> str:
        """Where a row is, for messages."""
        return f"{self.dataset.place(int(self.recording[row]))}, row {self.row[row]}"

    def cut(self, rows: Array, cause: str) -> None:
        """Start an episode at each of these rows, and remember why."""
        self.cut_by |= dict.fromkeys(rows[~self.first[rows]].tolist(), cause)
        self.first[rows] = True

    def per_row(self, key: str) -> Array | None:
        """A key's single value at each row. One that has a value for each step, or each recording, is filled up.

        None if the key holds anything else.
        """
        column = self.dataset.column(key)
        if not any(np.array_equal(column.counts, c) for c in (self.counts, self.counts - 1, np.ones_like(self.counts))):
            return None
        values = whole(column)
        if values.size != len(values):
            return None
        if len(values) == len(self.row):
            return values.ravel()
        filled = np.zeros(len(self.row), values.dtype)
        is_last = self.row == self.counts[self.recording] - 1
        filled[~is_last if len(values) == (~is_last).sum() else is_last] = values.ravel()
        return filled

    def flags(self, keys: Sequence[str]) -> dict[str, Array]:
        """Those of these keys that flag rows. One at the top that has the wrong number of rows is refused."""
        found = {}
        for key in keys:
            if (values := self.per_row(key)) is not None and values.dtype.kind in "biuf":
                found[key] = np.nan_to_num(values) != 0
            elif key.isidentifier() and key.islower() and not self.dataset.by_episode:
                rows = self.dataset.column(key).counts.sum()
                raise InputError(
                    f"{self.dataset.name}: {key} has {rows:,} rows, for {len(self.row):,} frames. Give one flag for "
                    "each step, and check that the file was written to its end."
                )
        return found


def whole(column: Column) -> Array:
    """All the rows of a small column."""
    return np.concatenate([column.read(index, slice(0, count)) for index, count in enumerate(column.counts) if count])


def batch_size(column: Column, most: int) -> int:
    """How many of a column's rows are read at a time: at most `most`, and fewer if they are large."""
    return int(np.clip(BATCH_BYTES // max(column.first_row().nbytes, 1), 1, most))
