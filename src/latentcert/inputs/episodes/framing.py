"""Finding each episode's rows in arrays that are stacked, padded, listed or flat, and spotting a wrong layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats, Rows
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError
from latentcert.inputs.arrays import StoredArray, read_arrays
from latentcert.inputs.episodes.values import as_columns, as_numpy, require_complete
from latentcert.inputs.forest import REWARD, TERMINATED, runs_of
from latentcert.inputs.in_memory import spooled
from latentcert.inputs.observations import TIMING_ADVICE, Timing

_SAMPLE_VALUES = 2**22
_TIME_MAJOR_RATIO, _IN_ORDER_RATIO = 0.5, 0.8
_FEW = 16
"""With fewer episodes than this, none is distant enough to tell whether they are in order."""
_LOOK_AHEAD_COSINE = 0.5


@dataclass(frozen=True)
class Ragged:
    """One input, such as the actions, with the rows of all its episodes end to end."""

    values: Array
    counts: Array | None
    """How many rows the input has for each episode. None if it was given flat, and does not say."""
    name: str
    shape: str
    """The shape in which the input was given, in words, for messages."""
    precision: float = 0.0
    """The machine epsilon of the type in which the values were stored."""
    given_as: np.dtype[Any] | None = None
    """That type, for representations."""
    is_stacked: bool = False
    """Whether it was given as one array (episode, step, ...)."""

    @classmethod
    def of_stored(cls, stored: StoredArray, flat: bool) -> Self:
        """Wrap representations or predictions that were given as one array."""
        return replace(cls.of(stored.values, stored.name, flat, stored.precision), given_as=stored.given_as)

    @classmethod
    def of(cls, values: Array, name: str, flat: bool, precision: float = 0.0) -> Self:
        """Wrap an array that is (episode, step, ...) or, if `flat`, has one row for each frame."""
        if values.ndim < 2 - flat:
            needs = "one row for each frame" if flat else "the axes (episode, step, ...), or one array for each episode"
            raise InputError(f"{name} has shape {values.shape}. Give {needs}.")
        shape = f"shape {values.shape}"
        if flat:
            return cls(values, None, name, shape, precision)
        rows = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        return cls(rows, np.full(len(values), values.shape[1]), name, shape, precision, is_stacked=True)

    @classmethod
    def of_list(
        cls, parts: list[Array], name: str, join: Callable[[list[Array]], Array], precision: float = 0.0
    ) -> Self:
        """Join one array for each episode, with `join`. Refuses arrays that differ in more than their length."""
        filled = [(index, part) for index, part in enumerate(parts) if part.size] or [(0, parts[0])]
        for index, part in filled:
            if not part.ndim or part.shape[1:] != filled[0][1].shape[1:]:
                raise InputError(
                    f"{name}, episode {index} has shape {part.shape}, and episode {filled[0][0]} has "
                    f"{filled[0][1].shape}. Episodes may differ only in their length, the first axis."
                )
        counts = np.array([len(part) * bool(part.size) for part in parts])
        return cls(join([part for _, part in filled]), counts, name, f"{len(parts):,} episodes", precision)

    @classmethod
    def of_numbers(cls, value: Any, name: str, flat: bool) -> Self:
        """Read representations or predictions, given as one array or as one for each episode, as floats."""
        if flat or not is_listed(value):
            return cls.of_stored(only_array(value, name), flat)
        parts = [only_array(part, f"{name}, episode {index}") for index, part in enumerate(value)]
        dtype = np.result_type(*{part.values.dtype for part in parts if part.values.size} or {np.dtype(np.float64)})

        def join(arrays: list[Array]) -> Array:
            """Concatenate the episodes' arrays in their common dtype."""
            return spooled(array.astype(dtype, copy=False) for array in arrays)

        joined = cls.of_list([part.values for part in parts], name, join, max(part.precision for part in parts))
        return replace(joined, given_as=parts[0].given_as)

    @classmethod
    def of_values(cls, value: Any, name: str, flat: bool) -> Self:
        """Read actions or states, given as one array or as one for each episode, keeping labels as labels."""
        if flat or not is_listed(value):
            return cls.of(as_numpy(value, name), name, flat)
        parts = [as_numpy(part, f"{name}, episode {index}") for index, part in enumerate(value)]
        return cls.of_list(parts, name, np.ma.concatenate)


@dataclass(frozen=True)
class Framing:
    """The episodes' names and lengths, as the representations have them. Other inputs are aligned to these."""

    names: pl.Series
    frames: Array
    """How many real frames each episode has."""
    room: Array
    """How many rows each episode takes, with its padding."""
    flat: bool = False
    """Whether the inputs have one row for each frame, and no axis for the episode."""

    @classmethod
    def of_lengths(cls, lengths: Array, flat: bool = False) -> Self:
        """Episodes of the given lengths, with no padding, named by their index."""
        return cls(pl.Series(np.arange(len(lengths))), lengths, lengths, flat)

    @classmethod
    def of_ids(cls, episode: Any, name: str) -> Self:
        """The episodes of flat arrays, found from each row's episode id."""
        ids = require_complete(as_numpy(episode, name), name, lambda row: f"row {row}")
        if ids.shape not in ((ids.size,), (ids.size, 1)):
            raise InputError(f"{name} has shape {ids.shape}. Give one id for each row of the flat arrays.")
        ids = ids.ravel()
        names, counts = runs_of(ids.astype(str) if ids.dtype == object else ids, lambda row: f"{name}, row {row}")
        return cls(next(iter(as_columns("episode", names).values())), counts, counts, True)

    def cut_to(self, lengths: Array, name: str) -> Self:
        """A copy of the episodes in which only the first `lengths` frames are real, and the rest are padding."""
        if len(lengths) != len(self.room):
            raise InputError(
                f"{name} has {len(lengths):,} entries, for {len(self.room):,} episodes. Give one for each."
            )
        if len(over := np.flatnonzero(lengths > self.room)):
            raise InputError(
                f"{name} gives episode {over[0]} {lengths[over[0]]} frames, and the representations have only "
                f"{self.room[over[0]]}. Give each episode's number of real frames."
            )
        return replace(self, frames=lengths)

    @cached_property
    def episode(self) -> Array:
        """The index of the episode of each real frame."""
        return np.repeat(np.arange(len(self.frames)), self.frames)

    @cached_property
    def step(self) -> Array:
        """The index of each real frame within its episode."""
        return np.arange(len(self.episode)) - (np.cumsum(self.frames) - self.frames)[self.episode]

    def place(self, frame: int) -> str:
        """Where a frame is, for messages, such as "episode 3, step 7"."""
        return f"episode {self.names[int(self.episode[frame])]}, step {self.step[frame]}"

    def rows(self, given: Ragged, ahead: int = 0, timing: Timing | None = None) -> tuple[Array, bool]:
        """Align an input to the frames: each frame's row in it, and whether it has a row for every frame.

        An action spans one step, and a prediction `ahead` steps. Such an input may lack so many rows of each episode,
        and the frames that it does not reach get −1.
        """
        for size in (self.room, self.frames):
            for lacking in {0, ahead}:
                counts = np.maximum(size - lacking, 0)
                if len(given.values) == counts.sum() and (given.counts is None or np.array_equal(given.counts, counts)):
                    rows = (np.cumsum(counts) - counts)[self.episode] + self.step
                    rows -= ahead if lacking or timing == "from" else 0
                    return np.where(self.step >= ahead, rows, -1), not lacking
        raise InputError(f"{given.name} has {given.shape}, {self._mismatch(given, ahead)}")

    def _mismatch(self, given: Ragged, ahead: int) -> str:
        """The end of an error message on why an input's rows do not fit the episodes, and how to mend that."""
        episodes, frames, counts = len(self.room), int(self.room.sum()), given.counts
        if counts is None:
            between = f", or {frames - ahead * episodes:,} with {ahead} fewer in each episode" if ahead else ""
            return f"and the {episodes:,} episodes have {frames:,} frames. Give it {frames:,} rows{between}."
        even, steps = not np.ptp(self.room) and not np.ptp(counts), int(self.room[0])
        have = f"{episodes:,} episodes" + (f" of {steps:,} frames" if not np.ptp(self.room) else "")
        if len(counts) != episodes:
            swapped = len(counts) in (episodes - ahead, steps, steps - ahead) and counts[0] in (steps, episodes)
            advice = (
                "One or both look time-major: swap the first two axes, so that the episode comes first."
                if even and swapped
                else "Give it as many. For flat arrays, give each row's id as episode."
            )
            return f"and the representations have {have}. {advice}"
        for spanned in (steps - 1, steps):
            if even and ahead and 0 < spanned < counts[0] > steps and counts[0] % spanned == 0:
                skip = counts[0] // spanned
                return (
                    f"which is {skip} for each step of the {have}: frames look skipped. Join each step's {skip} along "
                    f"the last axis, or give every frame and stride={skip}."
                )
        lacking = ahead if (counts == self.room - ahead).sum() >= (counts == self.room).sum() else 0
        index = int(np.argmax(counts != np.maximum(self.room - lacking, 0)))
        needs = f"{self.room[index] - ahead}, one between each two, or " if ahead == 1 else ""
        needs = needs or (f"{self.room[index] - ahead}, or " if ahead else "")
        return (
            f"with {counts[index]} rows for episode {self.names[index]}, which has {self.room[index]} frames. "
            f"Give {needs}{self.room[index]}, one for each frame, alike in every episode."
        )

    def table(self, actions: Ragged, states: Ragged | None, timing: Timing | None) -> tuple[pl.DataFrame, Array]:
        """Make the table of observations, a row for each frame, and return it with the actions as they were given."""
        rows, each_frame = self.rows(actions, 1, timing)
        if each_frame and timing is None:
            raise InputError(f"{actions.name} has {actions.shape}: one action for each frame. {TIMING_ADVICE}")
        later = np.flatnonzero(rows >= 0)
        taken = require_complete(
            actions.values[rows[later]], actions.name, lambda row: f"on the way to {self.place(later[row])}"
        )
        led_by = pl.Series(np.cumsum(rows >= 0) - 1).set(pl.Series(rows < 0), None)
        columns = {"episode": self.names.gather(self.episode), "step": pl.Series(self.step)}
        columns |= {name: column.gather(led_by) for name, column in as_columns("action", taken).items()}
        if states is not None:
            columns |= as_columns("state", self.at_frames(states))
        return pl.DataFrame(columns), taken

    def outcomes(self, rewards: Ragged | None, ended: Ragged | None, timing: Timing | None) -> dict[str, pl.Series]:
        """The columns `reward` and `terminated`, from inputs that are timed as actions are.

        `ended` may instead hold one flag for each episode. A flag on a step whose next frame is not logged goes to the
        episode's last frame.
        """
        columns, is_last = {}, self.step == self.frames[self.episode] - 1
        if rewards is not None:
            values, _ = self._at_steps(rewards, timing)
            columns[REWARD] = pl.Series(values).set(pl.Series(self.step == 0), None)
        if ended is not None:
            if len(ended.values) == len(self.frames):
                flags = _scalars(ended, np.arange(len(self.frames)), "episode {}".format)[self.episode] * is_last
            else:
                flags, each_frame = self._at_steps(ended, timing)
                if each_frame and timing == "from":
                    flags[is_last] = np.fmax(flags[is_last], np.ravel(ended.values[self.rows(ended)[0][is_last]]))
            if not np.isin(flags, (0, 1)).all():
                raise InputError(f"{ended.name} holds values other than true and false. Give flags, or 1 and 0.")
            columns[TERMINATED] = pl.Series(flags > 0)
        return columns

    def _at_steps(self, given: Ragged, timing: Timing | None) -> tuple[Floats, bool]:
        """An input's number on the way to each frame, 0 at a first frame; and whether it has one for every frame."""
        rows, each_frame = self.rows(given, 1, timing)
        if each_frame and timing is None:
            raise InputError(f"{given.name} has {given.shape}: one value for each frame. {TIMING_ADVICE}")
        later, values = np.flatnonzero(rows >= 0), np.zeros(len(rows))
        values[later] = _scalars(given, rows[later], lambda row: f"on the way to {self.place(later[row])}")
        return values, each_frame

    def at_frames(self, given: Ragged) -> Array:
        """An input's value at each real frame. Refuses one that is missing."""
        return require_complete(given.values[self.rows(given)[0]], given.name, self.place)


def _scalars(given: Ragged, rows: Array, place: Callable[[int], str]) -> Floats:
    """Some rows of an input that has one number in each. Refuses any other input, and a missing number."""
    values = require_complete(given.values[rows], given.name, place)
    if values.size != len(rows) or values.dtype.kind not in "iufb":
        raise InputError(f"{given.name} has {given.shape} and the type {values.dtype}. Give one number for each step.")
    return values.ravel().astype(np.float64)


def is_listed(value: Any) -> bool:
    """Whether a value is a list, or an array of objects, whose items are themselves arrays, lists or frames."""
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if not (is_objects or isinstance(value, list | tuple)) or not len(value):
        return False
    return isinstance(value[0], list | tuple | pl.DataFrame | pl.Series) or getattr(value[0], "ndim", 0) > 0


def only_array(value: Any, name: str) -> StoredArray:
    """Read the one array at a path or in memory. Refuses a file or dictionary that holds several."""
    stored, *others = read_arrays(value, name).values()
    if others:
        raise InputError(f'{name} must be one array, and holds {1 + len(others)}. Pick one, as in "file.npz:name".')
    return stored


def refuse_time_major(values: Array, frames: int, name: str) -> None:
    """Refuse episodes of `frames` rows each in which what passes for the next episode is plainly the next step.

    A transformer's rows are alike at one position too, but no more so in the next episode than in a distant one.
    """
    starts = np.arange(len(values) - frames)
    starts = _sample(starts[starts % frames < frames - 1], values)
    distant = (starts + len(values) // frames // 2 * frames) % len(values)
    with np.errstate(all="ignore"):
        onward, across, far = (
            np.square(_flat_rows(values, rows) - _flat_rows(values, starts)).sum()
            for rows in (starts + 1, starts + frames, distant)
        )
    if across < _TIME_MAJOR_RATIO * onward and (across < _IN_ORDER_RATIO * far or len(values) < _FEW * frames):
        raise InputError(
            f"{name} looks time-major: its frames are more alike along the first axis than along the second. Swap the "
            "first two axes of every array, so that the episode comes first. If it does already, give lengths."
        )


def refuse_state_as_site(sites: Mapping[str, Rows], table: pl.DataFrame) -> None:
    """Refuse representations of which one site is the true state itself, as when a whole log is given."""
    rows = evenly_spaced(table.height, 200)
    states = [column.cast(pl.Float64, strict=False).to_numpy() for column in table[rows].select("^state(_.*)?$")]
    for name, site in sites.items():
        if len(states) == site.shape[1] and all(
            np.isclose(column, states, rtol=1e-3, atol=1e-6).all(axis=1).any() for column in site[rows].T
        ):
            raise InputError(
                f'The representations have several arrays, and "{name}" is the true state itself, so it would be '
                'chosen as the site. Pick the representation, as in "file.npz:latents", or name it in protocol.site.'
            )


def refuse_filled_roots(stored: StoredArray, frames: Array, first_steps: Array) -> None:
    """Refuse predictions under action_timing="from" whose first row in each episode is only a filler.

    Such a row must predict the next frame. `first_steps` is (n, 2) rows: an episode's first frame and its second.
    """

    def fillers(rows: Array) -> Array:
        """Whether these rows of the predictions are all blank, and whether they are all copies of their frames."""
        values = _flat_rows(stored.values, rows)
        return np.array([_is_blank(values).all(), np.array_equal(values, _flat_rows(frames, rows))])

    roots, seconds = _sample(first_steps, frames).T
    if (fillers(roots) & ~fillers(seconds)).any():
        raise InputError(
            f'{stored.name}: under action_timing="from", row t predicts frame t + 1, but each episode\'s first row is '
            "a filler. If row t predicts frame t, leave those first rows out."
        )


def refuse_predictions_of_the_next(stored: StoredArray, frames: Array, steps: Array, roots: Array) -> None:
    """Refuse predictions whose row t is taken to predict frame t, but plainly predicts frame t + 1.

    `steps` is (n, 2) rows of both arrays: a step's start and end. `roots` are the rows that nothing leads to.
    """
    steps, roots, predicted = _sample(steps, frames), _sample(roots, frames), stored.values
    with np.errstate(all="ignore"):
        first = _flat_rows(predicted, roots)
        if not np.isfinite(first).all() or (first == first[:1]).all() or (first == _flat_rows(frames, roots)).all():
            return
        start = _flat_rows(frames, steps[:, 0])
        offset, step = _flat_rows(predicted, steps[:, 0]) - start, _flat_rows(frames, steps[:, 1]) - start
        agreement = (offset * step).sum() / (np.linalg.norm(offset) * np.linalg.norm(step))
    if agreement > _LOOK_AHEAD_COSINE:
        raise InputError(
            f"{stored.name} has a row for every frame, and row t looks like a prediction of frame t + 1. Set "
            'action_timing="from" if it is, or action_timing="to" if row t predicts frame t.'
        )


def _sample(rows: Array, values: Array) -> Array:
    """An even sample of row numbers, small enough that those rows of `values` are quick to read."""
    return rows[evenly_spaced(len(rows), max(8, min(2_000, _SAMPLE_VALUES // max(values[:1].size, 1))))]


def _flat_rows(values: Array, rows: Array) -> Floats:
    """The given rows of an array as float64, each flattened to a vector."""
    return np.asarray(values[rows], np.float64).reshape(len(rows), values[:1].size)


def _is_blank(frames: Floats) -> Array:
    """Which rows look like padding: all one value, or zero if a row is a single number."""
    return (frames == (frames[:, :1] if frames.shape[1] > 1 else 0)).all(axis=1)
