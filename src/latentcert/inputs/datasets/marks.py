"""Where a data set's episodes end, by all that it says: lengths, ids, flags, next observations and clocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.clocks import CLOCKS, clock_breaks, is_shuffled
from latentcert.inputs.datasets.dataset import ENDS, FIRST, IDS, LAST, LENGTHS, Column, Dataset, keys_called
from latentcert.inputs.forest import runs_of

BATCH_BYTES = 2**24

_MOST_BREAKS = 0.6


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
    cut_by: dict[int, str] = field(default_factory=dict)
    """For each row that starts an episode although no flag, id or length says so, what showed it."""
    resumes: list[int] = field(default_factory=list)
    """Those of them at which the same episode goes on after a gap, so that it is not independent of the one before."""
    keys: list[str] = field(default_factory=list)
    """The keys that marked the ends."""

    def __post_init__(self) -> None:
        self.first, self.kept = self.row == 0, np.ones(len(self.row), bool)
        self.origin = np.array(self.dataset.recordings, object)[self.recording]
        self.has_next = np.zeros(len(self.row), bool)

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

    def flags(self, names: tuple[str, ...]) -> dict[str, Array]:
        """The keys of these names that flag rows. One at the top that has the wrong number of rows is refused."""
        found = {}
        for key in keys_called(self.dataset.keys, names):
            if (values := self.per_row(key)) is not None and values.dtype.kind in "biuf":
                found[key] = np.nan_to_num(values) != 0
            elif key in names and not self.dataset.by_episode:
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


def read_marks(dataset: Dataset, counts: Array, pair: tuple[Column, Column, str] | None, use_clocks: bool) -> Marks:
    """Mark the episodes of a data set whose recordings have `counts` frames.

    `pair` is a column, the one that holds each row's next value of it, and the latter's key.
    """
    marks = Marks(dataset, counts)
    is_declared = dataset.by_episode or _by_lengths(marks) or _by_ids(marks)
    breaks = None if pair is None else _breaks(marks, *pair)
    doubted = _by_flags(marks, breaks, is_declared)
    if pair is not None and breaks is not None:
        marks.cut(np.flatnonzero(breaks) + 1, pair[2])
        # A logger that once stored a reset as the next frame has done so at the end of a recording too.
        is_last = marks.row == counts[marks.recording] - 1
        marks.has_next = breaks | (is_last & ~doubted)
    for key in keys_called(dataset.keys, CLOCKS) if use_clocks else ():
        _by_clock(marks, key)
    return marks


def _by_lengths(marks: Marks) -> bool:
    """Mark the episodes by a key that gives their lengths or their ends, if there is one."""
    dataset = marks.dataset
    if not (keys := keys_called(dataset.keys, LENGTHS) + keys_called(dataset.keys, ENDS)):
        return False
    key = min(keys, key=lambda key: key.count("/"))
    columns = [dataset.column(each) for each in (key, "ep_offset") if each in dataset.keys]
    marks.kept[:], number = False, 0
    for recording, (count, base) in enumerate(zip(marks.counts, np.cumsum(marks.counts) - marks.counts, strict=True)):
        lengths, *offsets = (c.read(recording, slice(0, c.counts[recording])).ravel().astype(np.int64) for c in columns)
        lengths = np.diff(lengths, prepend=0) if keys_called([key], ENDS) else lengths
        starts = offsets[0] if offsets else np.cumsum(lengths) - lengths
        if (lengths < 0).any() or len(starts) != len(lengths) or (starts < 0).any() or not len(lengths):
            raise InputError(
                f"{dataset.name}:{key} gives no episode, or one a negative length or no first row. Correct it."
            )
        # Only a recording that is one of several, and one episode, may be padded.
        needed, is_padded = int((starts + lengths).max()), len(lengths) == 1 < len(marks.counts)
        if needed > count or (needed < count and not is_padded):
            raise InputError(
                f"{dataset.place(recording)} has {count:,} frames, and by {key} the episodes have {needed:,}. Give one "
                "row for each step, and check that the file was written to its end."
            )
        for start, length in zip(base + starts, lengths, strict=True):
            rows = slice(start, start + length)
            marks.first[rows][:1] = marks.kept[rows] = True
            marks.origin[rows], number = str(number) if not is_padded else dataset.recordings[recording], number + 1
    marks.keys.append(key)
    return True


def _by_ids(marks: Marks) -> bool:
    """Mark the episodes by a key that gives each row's episode, if there is one."""
    for key in keys_called(marks.dataset.keys, IDS):
        if not np.array_equal(marks.dataset.column(key).counts, marks.counts) or (ids := marks.per_row(key)) is None:
            continue
        ids = ids.astype(np.int64) if ids.dtype.kind == "f" and (ids == np.round(ids)).all() else ids
        marks.first[1:] |= ids[1:] != ids[:-1]
        # A collector of TorchRL hands over its episodes in turns, a part of each at a time.
        if len(marks.counts) == 1 and not key.endswith("traj_ids"):
            runs_of(ids, marks.place)
        if len(marks.counts) == 1 or key.endswith("traj_ids"):
            marks.origin = ids.astype(str).astype(object)
            starts = np.flatnonzero(marks.first)
            marks.resumes += np.delete(starts, np.unique(ids[starts], return_index=True)[1]).tolist()
        marks.keys.append(key)
        return True
    return False


def _by_flags(marks: Marks, breaks: Array | None, is_declared: bool) -> Array:
    """Mark the episodes by flags of first and last steps. Returns the flagged rows whose next frame may be a reset's.

    Where the episodes are declared, a last step's flag is not used: many logs raise it on success, and go on.
    """
    firsts, lasts = marks.flags(FIRST), {} if is_declared else marks.flags(LAST)
    none = np.zeros(len(marks.row), bool)
    starts, flagged = (np.any([none, *each.values()], axis=0) for each in (firsts, lasts))
    marks.keys += [key for key, flags in (firsts | lasts).items() if flags.any()]
    marks.first |= starts
    # A start two rows on shows that the row between is the episode's last frame.
    ends = flagged & ~np.r_[marks.first[1:], True] & ~np.r_[starts[2:], False, False][: len(flagged)]
    goes_on = none if breaks is None else ends & ~breaks
    if breaks is not None and (breaks & ~flagged).sum() > max((breaks & flagged).sum(), goes_on.sum() / 2):
        # The next observations show ends that the flags miss, so the flags are out of step.
        ends, goes_on, marks.keys = ends & breaks, none, [key for key in marks.keys if key not in lasts]
    # A flag that stays up marks rows after the end.
    marks.kept[1:] &= ~(ends[:-1] & flagged[1:] & ~(none if breaks is None else breaks)[:-1])
    marks.first[1:] |= ends[:-1]
    return flagged & goes_on.any()


def _breaks(marks: Marks, column: Column, following: Column, key: str) -> Array:
    """Which rows' next observation is not the observation of the row after them."""
    size = batch_size(column, BATCH_BYTES)

    def differences() -> Iterator[Array]:
        """Yield the answer for each batch of rows. A recording's last row has no break."""
        for recording, count in enumerate(marks.counts.tolist()):
            for start in range(0, count - 1, size):
                stop = min(start + size, count - 1)
                now, told = (
                    column.read(recording, slice(start + 1, stop + 1)),
                    following.read(recording, slice(start, stop)),
                )
                if now.shape != told.shape:
                    raise InputError(
                        f"{marks.dataset.name}: the rows of {key} have shape {told.shape[1:]}, and those that they "
                        f"follow {now.shape[1:]}. Give both one shape."
                    )
                same = np.isclose(now, told, 1e-5, 1e-7, equal_nan=True) if now.dtype.kind == "f" else now == told
                yield ~np.atleast_1d(same.reshape(len(now), -1).all(axis=1))
            yield np.zeros(min(count, 1), bool)

    breaks = np.concatenate(list(differences()))
    if breaks.sum() > _MOST_BREAKS * (marks.row > 0).sum():
        raise InputError(
            f"{marks.place(int(breaks.argmax()))}: {key} is not the next row's observation, here and in "
            f"{breaks.mean():.0%} of the rows. So they are shuffled, or several environments take turns. Save them in "
            "time order, or as (step, environment, ...)."
        )
    return breaks


def _by_clock(marks: Marks, key: str) -> None:
    """Start an episode wherever a timestamp or a counter of steps falls back or skips."""
    clock = marks.per_row(key) if np.array_equal(marks.dataset.column(key).counts, marks.counts) else None
    if clock is None or clock.dtype.kind not in "iuf":
        return
    if is_shuffled(clock, marks.first):
        raise InputError(
            f"{marks.dataset.name}: by {key}, the rows of its episodes are not in time order. Sort them by it."
        )
    restarts, gaps = clock_breaks(clock, marks.first)
    marks.cut(restarts, f"a restart of {key}")
    marks.cut(gaps, f"a gap in {key}")
    marks.resumes += gaps.tolist()
