"""Telling filler from frames: the rows that a log never wrote, and last observations that it did not keep."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.inputs.datasets.dataset import Column
from latentcert.inputs.datasets.marks import BATCH_BYTES, Marks, batch_size

_FEW, _RARELY = 3, 0.01


@dataclass
class Filler:
    """Finds the filler among a data set's frames. It reads them all only once a last frame looks like filler."""

    marks: Marks
    frames: Column

    def leave_out_tails(self, actions: Array) -> None:
        """Leave out the filler that ends each recording. `actions` has a row for each of the data set's."""
        marks, stops = self.marks, np.cumsum(self.marks.counts)
        idle, held = _is_blank(actions), np.r_[False, _same(actions[1:], actions[:-1])]
        # With no end before it, the tail of a recording that was padded with copies is left to the certificate.
        has_end = np.bincount(marks.recording, marks.first, len(stops)) > 1
        lasts = [last for last in stops[marks.counts > 0] - 1 if marks.kept[last]]
        blank = [last for last in lasts if idle[last] and _is_blank(self._at(self.frames, last))[0]]
        copied = [
            last
            for last in lasts
            if held[last] and has_end[marks.recording[last]] and not marks.first[last]
            if _same(self._at(self.frames, last), self._at(self.frames, last - 1))[0]
        ]
        padding = np.zeros(len(marks.row), bool)
        if blank:
            tails = self._tails(idle & (self._sizes[0] == 0), blank)
            padding |= tails & self._are_unwritten(tails)
        if copied:
            # A whole episode that only repeats the last frame of the one before.
            tails = self._tails((self._sizes[1] == 0) & (held | marks.first), copied)
            padding |= tails & (np.cumsum(marks.first) > np.maximum.accumulate(np.cumsum(marks.first) * ~tails))
        if count := int((padding & marks.kept).sum()):
            marks.kept &= ~padding
            marks.notes.append(f"{count:,} rows of filler at the end of a recording were left out.")

    def leave_out_last_frames(self, following: Column) -> None:
        """Leave out the last next observations that are filler: blank, or copies where the world never stands still."""
        marks, rows = self.marks, np.flatnonzero(self.marks.has_next & self.marks.kept)
        blank, copies, lost = np.zeros((3, len(rows)), bool)
        for index, row in enumerate(rows.tolist()):
            told = self._at(following, row)
            blank[index] = _is_blank(told)[0]
            if told.dtype.kind == "f":
                lost[index], copies[index] = np.isnan(told).all(), _same(told, self._at(self.frames, row))[0]
        steps = marks.kept & ~marks.first
        if blank.any() and not (self._sizes[0][steps] == 0).any() and self._is_far_from_blank(rows[blank], steps):
            lost |= blank
        if copies.sum() >= _FEW and (self._sizes[1][steps] == 0).sum() < _RARELY * steps.sum():
            lost |= copies
        if lost.any():
            marks.has_next[rows[lost]] = False
            marks.notes.append(f"{lost.sum():,} last next observations are filler, and were left out.")

    def _are_unwritten(self, tails: Array) -> bool:
        """Whether these blank tails are no place of the world: no step leads there, and it never stays so long."""
        marks, real = self.marks, ~tails & self.marks.kept
        entries, longest = np.flatnonzero(tails & ~np.r_[False, tails[:-1]]), _longest_run(tails)
        if not real.any() or longest <= 2 * _longest_run(real & (self._sizes[0] == 0)):
            return False
        lengths = np.bincount(np.cumsum(marks.first)[real])
        outlasts = np.count_nonzero(lengths) >= _FEW * len(marks.counts) and longest > lengths.max()
        stepped = entries[~marks.first[entries]]
        follow_ends = len(stepped) <= len(entries) / 2
        return bool(follow_ends or outlasts or self._is_far_from_blank(stepped - 1, real & ~marks.first))

    def _is_far_from_blank(self, rows: Array, steps: Array) -> bool:
        """Whether the frames at `rows` are further from a blank one than the `steps` go, or all frames are as far."""
        norms, moves = self._sizes
        if not steps.any():
            return False
        return bool(
            np.median(norms[rows]) > np.quantile(moves[steps], 0.9) or norms[steps].min() > 0.9 * norms[steps].max()
        )

    def _tails(self, holds: Array, lasts: list[int]) -> Array:
        """The unbroken runs of rows for which something `holds` that reach these last rows of recordings."""
        run = np.cumsum(~holds | (self.marks.row == 0))
        return holds & np.isin(run, run[lasts])

    def _at(self, column: Column, row: int) -> Array:
        """One row of a column, as a batch of one."""
        own = int(self.marks.row[row])
        return column.read(int(self.marks.recording[row]), slice(own, own + 1))

    @cached_property
    def _sizes(self) -> tuple[Floats, Floats]:
        """Each frame's distance from zero, and from the frame before it. Text is at a distance of 1 from all else."""
        size, norms, moves = max(batch_size(self.frames, BATCH_BYTES) // 8, 1), [], []
        for recording, count in enumerate(self.marks.counts.tolist()):
            for start in range(0, count, size):
                rows = self.frames.read(recording, slice(max(start - 1, 0), min(start + size, count)))
                if rows.dtype.kind not in "biuf":
                    return np.ones(len(self.marks.row)), np.ones(len(self.marks.row))
                rows = np.nan_to_num(rows.reshape(len(rows), -1).astype(np.float64), posinf=0, neginf=0)
                with np.errstate(over="ignore"):
                    norms.append(np.linalg.norm(rows[bool(start) :], axis=1))
                    moves += [np.full(int(not start), np.inf), np.linalg.norm(np.diff(rows, axis=0), axis=1)]
        return np.concatenate(norms), np.concatenate(moves)


def _is_blank(rows: Array) -> Array:
    """Which rows hold nothing but zeros and NaN."""
    if rows.dtype.kind not in "biuf":
        return np.zeros(len(rows), bool)
    return np.atleast_1d(~np.nan_to_num(rows).any(axis=tuple(range(1, rows.ndim))))


def _same(rows: Array, others: Array) -> Array:
    """Which rows are equal to the others."""
    return np.atleast_1d((rows == others).all(axis=tuple(range(1, rows.ndim))))


def _longest_run(holds: Array) -> int:
    """The most rows in a row for which something holds."""
    return int(np.bincount(np.cumsum(~holds), holds).max())
