"""Where a data set's episodes end, by all that it says: lengths, ids, flags, next observations and clocks."""

from collections.abc import Iterator, Sequence

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.clocks import TIMES, clock_breaks, is_shuffled
from latentcert.inputs.datasets.dataset import Column, keys_called
from latentcert.inputs.datasets.marks import BATCH_BYTES, Marks, batch_size
from latentcert.inputs.datasets.signs import Signs
from latentcert.inputs.episodes.order import TURNS_ADVICE
from latentcert.inputs.forest import runs_of

_MOST_BREAKS, _MOST_GAPS = 0.6, 0.1
_ENVIRONMENTS = ("env_id", "env_ids", "env_idx", "env_index")


def mark(marks: Marks, signs: Signs, used: Sequence[str], pair: tuple[Column, Column, str] | None) -> None:
    """Mark the episodes by all but the clocks. `used` are the keys of the observations and the actions.

    `pair` is a column, the one that holds each row's next value of it, and the latter's key.
    """
    dataset, counts = marks.dataset, marks.counts
    _by_environments(marks)
    is_open = signs.are_named or not dataset.by_episode
    is_declared = not is_open or _by_lengths(marks, signs) or _by_ids(marks, signs)
    # Many logs raise a last step's flag on success, and go on.
    if not is_declared and not signs.are_named:
        signs.read_lasts(marks, used)
    breaks = None if pair is None else _breaks(marks, *pair)
    doubted = _by_flags(marks, signs, breaks)
    if pair is not None and breaks is not None:
        marks.cut(np.flatnonzero(breaks) + 1, pair[2])
        # A logger that once stored a reset as the next frame has done so at the end of a recording too.
        is_last = marks.row == counts[marks.recording] - 1
        if is_declared and (marks.first[1:] & ~is_last[:-1] & ~breaks[:-1]).any():
            doubted = is_last
        marks.has_next = breaks | (is_last & ~doubted)


def _by_environments(marks: Marks) -> None:
    """Start an episode wherever a key says that the rows are another environment's. Refuses those that take turns."""
    for key in keys_called(marks.dataset.keys, _ENVIRONMENTS):
        if np.array_equal(marks.dataset.column(key).counts, marks.counts) and (ids := marks.per_row(key)) is not None:
            changes = np.flatnonzero(np.r_[False, ids[1:] != ids[:-1]] & (marks.row > 0))
            if len(changes) > len(ids) / 2:
                raise InputError(
                    f"{marks.place(changes[0])}: by {key}, {len(np.unique(ids))} environments take turns. "
                    + TURNS_ADVICE
                )
            marks.cut(changes, f"a change of {key}")


def _by_lengths(marks: Marks, signs: Signs) -> bool:
    """Mark the episodes by a key that gives their lengths or their ends, if there is one."""
    dataset = marks.dataset
    if not (keys := signs.lengths + signs.ends):
        return False
    key = min(keys, key=lambda key: key.count("/"))
    columns = [dataset.column(each) for each in (key, "ep_offset") if each in dataset.keys]
    marks.kept[:], number = False, 0
    for recording, (count, base) in enumerate(zip(marks.counts, np.cumsum(marks.counts) - marks.counts, strict=True)):
        lengths, *offsets = (c.read(recording, slice(0, c.counts[recording])).ravel().astype(np.int64) for c in columns)
        lengths = np.diff(lengths, prepend=0) if key in signs.ends else lengths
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


def _by_ids(marks: Marks, signs: Signs) -> bool:
    """Mark the episodes by a key that gives each row's episode, if there is one."""
    for key in signs.ids:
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


def _by_flags(marks: Marks, signs: Signs, breaks: Array | None) -> Array:
    """Mark the episodes by first and last steps. Returns the flagged rows whose next frame may be a reset's."""
    firsts, lasts = signs.firsts, signs.lasts
    none = np.zeros(len(marks.row), bool)
    starts, flagged = (np.any([none, *each.values()], axis=0) for each in (firsts, lasts))
    marks.keys += [key for key, flags in (firsts | lasts).items() if flags.any()]
    marks.first |= starts
    # A start two rows on shows that the row between is the episode's last frame.
    ends = flagged & ~np.r_[marks.first[1:], True] & ~np.r_[starts[2:], False, False][: len(flagged)]
    goes_on = none if breaks is None else ends & ~breaks
    missed = 0 if breaks is None or signs.are_named else (breaks & ~flagged & ~np.r_[marks.first[1:], True]).sum()
    if breaks is not None and missed > max((breaks & flagged).sum(), goes_on.sum() / 2):
        # The next observations show ends that the flags miss, so the flags are out of step.
        ends, goes_on, marks.keys = ends & breaks, none, [key for key in marks.keys if key not in lasts]
    # A flag that stays up marks rows after the end.
    marks.kept[1:] &= ~(ends[:-1] & flagged[1:] & ~(none if breaks is None else breaks)[:-1])
    marks.first[1:] |= ends[:-1]
    if breaks is None or not (ends & breaks).any():
        marks.follows_flag[1:] = ends[:-1]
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
                # The two may be stored at different precisions.
                grain = max((float(np.finfo(x.dtype).eps) for x in (now, told) if x.dtype.kind == "f"), default=0)
                same = np.isclose(now, told, max(grain, 1e-5), 1e-7, equal_nan=True) if grain else now == told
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


def mark_by_clocks(marks: Marks, signs: Signs) -> None:
    """Start an episode wherever a timestamp or a counter of steps falls back or skips."""
    is_divided = marks.dataset.by_episode or bool(marks.keys or marks.cut_by)
    for key in signs.clocks:
        # A part counts its own steps, such as those of a gait.
        if not (key in signs.of_parts and is_divided and not keys_called([key], TIMES)):
            _by_clock(marks, key, key in signs.of_parts)


def _by_clock(marks: Marks, key: str, of_part: bool) -> None:
    """Start an episode at each break in one clock."""
    clock = marks.per_row(key) if np.array_equal(marks.dataset.column(key).counts, marks.counts) else None
    if clock is None or clock.dtype.kind not in "iuf":
        return
    first = marks.first | ~marks.kept
    if is_shuffled(clock, first):
        raise InputError(
            f"{marks.dataset.name}: by {key}, the rows of its episodes are not in time order. Sort them by it."
        )
    restarts, gaps = clock_breaks(clock, first)
    # A part that runs at a rate of its own skips all the time.
    gaps = gaps[:0] if of_part and len(gaps) > _MOST_GAPS * (~first).sum() else gaps
    marks.cut(restarts, f"a restart of {key}")
    marks.cut(gaps, f"a gap in {key}")
    marks.resumes += gaps.tolist()
