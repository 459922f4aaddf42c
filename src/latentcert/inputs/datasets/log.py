"""An open data set under the user's keys: its frames, read in batches, and what it holds for each step."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs.datasets.dataset import Column, Dataset, next_key
from latentcert.inputs.datasets.filler import Filler
from latentcert.inputs.datasets.marking import mark, mark_by_clocks
from latentcert.inputs.datasets.marks import Marks, batch_size
from latentcert.inputs.datasets.signs import Signs, refuse_unknown_signs
from latentcert.inputs.episodes.framing import Ragged
from latentcert.inputs.episodes.values import discrete_actions
from latentcert.inputs.observations import Timing
from latentcert.workers.progress import progress

_LARGEST_BATCH, _MOST_COMPONENTS = 256, 4_096


@dataclass(frozen=True)
class Field:
    """One key of a data set, or several that are joined into one vector."""

    keys: Sequence[str]
    column: Column
    following: Column | None
    """What the keys showed one step later, if the data set has that for every row."""

    @classmethod
    def of(cls, dataset: Dataset, keys: Sequence[str], streamed: bool = False) -> "Field":
        """Open these keys. `streamed` says that their rows will be encoded, and not kept."""
        column, later = _joined(dataset, keys, streamed), [next_key(key, dataset.keys) for key in keys]
        following = _joined(dataset, [key for key in later if key], streamed) if all(later) else None
        fits = following is not None and np.array_equal(following.counts, column.counts)
        return cls(keys, column, following if fits else None)


@dataclass(frozen=True)
class PerStep:
    """All the values of a key that has one for each step, such as the actions."""

    values: Array
    name: str
    each_frame: bool
    """Whether it has a row for every frame, and not only one between each two."""


class Log:
    """A data set's frames. A *frame* is a row that is kept, or the next observation of an episode's last row."""

    def __init__(
        self,
        dataset: Dataset,
        seen: Field,
        state: Field | None,
        action: Sequence[str],
        timing: Timing | None,
        ends: Sequence[str] | None,
        cuts: bool,
    ) -> None:
        """Check that the keys fit together, and mark the episodes: by the keys `ends`, if those are given.

        Unless `cuts`, no filler is left out, and only a clock among `ends` ends an episode.
        """
        self.dataset, self.seen, self.state = dataset, seen, state
        if not seen.column.counts.any():
            raise InputError(
                f"{dataset.name} has no rows of {listed(seen.keys)}. Check that it was written to its end."
            )
        self.actions = self.per_step(action, "action")
        if timing == "to" and not self.actions.each_frame:
            raise InputError(
                f'{self.actions.name} has one action between each two frames, so action_timing="to" cannot hold. '
                "Leave it out."
            )
        if state is not None:
            self._require_rows(state.column, state.keys, "state")
        fields = [field for field in (state, seen) if field is not None]
        pairs = [(f.column, f.following, next_key(f.keys[0], dataset.keys) or "") for f in fields if f.following]
        self.marks, used = Marks(dataset, seen.column.counts), [*seen.keys, *action]
        signs = Signs.called(self.marks, used) if ends is None else Signs.named(self.marks, ends)
        mark(self.marks, signs, used, pairs[0] if pairs else None)
        self.timing: Timing | None = timing or ("from" if pairs else None)
        """How the actions are timed, if the user or the data set's keys say."""
        if len(pairs) < len(fields) or self.timing != "from" or not self.actions.each_frame:
            self.marks.has_next[:] = False
        if cuts:
            filler, rows = Filler(self.marks, seen.column), np.arange(len(self.marks.row))
            own = rows if self.actions.each_frame else np.maximum(rows - np.cumsum(self.marks.row == 0), 0)
            filler.leave_out_tails(self.actions.values[own])
            if seen.following is not None:
                filler.leave_out_last_frames(seen.following)
        if cuts or ends:
            mark_by_clocks(self.marks, signs)
        if cuts and ends is None:
            refuse_unknown_signs(self.marks, [*used, *(state.keys if state else ())])

    def pick(self, only: Sequence[str]) -> None:
        """Keep only the episodes of these names. Those that the data set does not name go by their number."""
        marks = self.marks
        if len(set(marks.origin[marks.first])) < marks.first.sum() and len(set(marks.origin)) == 1:
            marks.origin = (np.cumsum(marks.first & marks.kept) - 1).astype(str).astype(object)
        if unknown := sorted(set(only) - set(names := dict.fromkeys(marks.origin[marks.kept]))):
            raise InputError(f"{self.dataset.name} has no episode {listed(unknown)}. It has {listed(list(names))}.")
        marks.kept &= pl.Series(marks.origin.tolist()).is_in(only).to_numpy()

    @cached_property
    def rows(self) -> Array:
        """Each frame's row of the data set."""
        return np.repeat(np.arange(len(self.marks.kept)), self.marks.kept * (1 + self.marks.has_next))

    @cached_property
    def is_next(self) -> Array:
        """Which frames are their row's next observation."""
        return np.r_[False, self.rows[1:] == self.rows[:-1]]

    @cached_property
    def first(self) -> Array:
        """Which frames start an episode, by what the data set says."""
        return self.marks.first[self.rows] & ~self.is_next

    def batches(self, field: Field, label: str, shown: bool) -> Iterator[Array]:
        """Yield a field's value at every frame, in batches of bounded size that each lie within one episode."""
        size, starts = batch_size(field.column, _LARGEST_BATCH), np.flatnonzero(self.first).tolist()
        episodes = zip(starts, [*starts[1:], len(self.rows)], strict=True)
        spans = [(at, min(at + size, stop)) for start, stop in episodes for at in range(start, stop, size)]
        shape = None
        with progress(label, len(spans), shown) as advance:
            for start, stop in spans:
                recording = int(self.marks.recording[self.rows[start]])
                first, last = self.marks.row[self.rows[[start, stop - 1]]].tolist()
                parts = [] if self.is_next[start] else [field.column.read(recording, slice(first, last + 1))]
                if field.following is not None and self.is_next[stop - 1]:
                    parts.append(field.following.read(recording, slice(last, last + 1)))
                shape = parts[0].shape[1:] if shape is None else shape
                if strays := [part.shape[1:] for part in parts if part.shape[1:] != shape]:
                    raise InputError(
                        f"{self.marks.place(self.rows[start])}: the rows of {listed(field.keys)} have shape "
                        f"{strays[0]}, and earlier ones {shape}. Give all one shape."
                    )
                yield parts[0] if len(parts) == 1 else np.concatenate(parts)
                advance()

    def per_step(self, keys: Sequence[str], role: str) -> PerStep:
        """Read the whole of a key that has a row for each step or each frame."""
        column, name = _joined(self.dataset, keys), f"{self.dataset.name}: {listed(keys)}"
        self._require_rows(column, keys, role)
        parts = [column.read(index, slice(0, count)) for index, count in enumerate(column.counts) if count]
        values = Ragged.of_list(parts, name, np.concatenate).values
        values = discrete_actions(values) if role == "action" and column.discrete else values
        return PerStep(values, name, len(values) == int(self.seen.column.counts.sum()))

    def led_by(self, steps: PerStep, timing: Timing | None) -> Array:
        """For each frame, the row of `steps` that holds the step to it. It means nothing at a recording's first."""
        if not steps.each_frame:
            return np.maximum(self.rows - np.cumsum(self.marks.row == 0)[self.rows], 0)
        return self.rows if timing == "to" else np.maximum(self.rows - ~self.is_next, 0)

    def _require_rows(self, column: Column, keys: Sequence[str], role: str) -> None:
        """Refuse a column that is too wide for its role, or has not the rows of the frames or of the steps."""
        frames, of_steps = self.seen.column.counts, role != "state"
        options = [frames, np.maximum(frames - 1, 0)][: 1 + of_steps]
        needed = max(options, key=lambda counts: (counts == column.counts).sum())
        if len(wrong := np.flatnonzero(needed != column.counts)):
            raise InputError(
                f"{self.dataset.place(int(wrong[0]))}: {listed(keys)} has {column.counts[wrong[0]]:,} rows, and "
                f"{listed(self.seen.keys)} has {frames[wrong[0]]:,}. Give one for each frame"
                f"{', or one between each two, alike in every episode' * of_steps}."
            )
        if not column.counts.any():
            raise InputError(
                f"{self.dataset.name} has no rows of {listed(keys)}. Check that it was written to its end."
            )
        if (first := column.first_row()).size > _MOST_COMPONENTS:
            raise InputError(
                f"{self.dataset.name}: {listed(keys)} has shape {first.shape[1:]} in each row, and the limit for the "
                f"{role} is {_MOST_COMPONENTS:,} numbers. Name a key that holds it as a few numbers or a label."
            )


def _joined(dataset: Dataset, keys: Sequence[str], streamed: bool = False) -> Column:
    """Open one key of a data set for reading, or several keys of equal length joined into one vector."""
    first, *others = columns = [dataset.column(key, streamed) for key in keys]
    if not others:
        return first
    for key, other in zip(keys[1:], others, strict=True):
        if len(unequal := np.flatnonzero(other.counts != first.counts)):
            raise InputError(
                f'{dataset.place(int(unequal[0]))}: "{keys[0]}" has {first.counts[unequal[0]]} rows and "{key}" has '
                f"{other.counts[unequal[0]]}. Join only keys of equal length."
            )

    def read(recording: int, rows: slice) -> Array:
        """Read some rows of one recording from every key, side by side."""
        return np.hstack([column.read(recording, rows).reshape(rows.stop - rows.start, -1) for column in columns])

    names, short = list[str](), [re.split(r"[/.]", key)[-1] for key in keys]
    for key, column in zip(short if len(set(short)) == len(keys) else keys, columns, strict=True):
        width = min(column.first_row().size, _MOST_COMPONENTS) if column.counts.any() else 0
        own = column.names if len(column.names) == width else range(width)
        names += [key] if width == 1 else [f"{key}_{name}" for name in own]
    return Column(first.counts, read, names=names)
