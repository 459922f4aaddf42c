"""Signs that arrays were stored otherwise than they were read."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.numerics.seeds import evenly_spaced
from latentcert.readers.arrays import StoredArray
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Rows
from latentcert.schema.errors import InputError
from latentcert.sources.episodes.framing import Framing

_MOST_VALUES = 2**22
_SHARE = 0.5


def _sample(rows: Array, values: Array) -> Array:
    return rows[evenly_spaced(len(rows), max(8, min(2_000, _MOST_VALUES // max(values[:1].size, 1))))]


def _flat(values: Array, rows: Array) -> Floats:
    return np.asarray(values[rows], np.float64).reshape(len(rows), values[:1].size)


def layout_notes(framing: Framing, values: Array, rows: Array, padding_known: bool) -> list[str]:
    """`rows` places each frame in `values`."""
    notes, frames = [], framing.frames
    if framing.flat or np.ptp(framing.room) or values.dtype.kind != "f" or frames.min() < 2 or not values.size:
        return []
    with np.errstate(all="ignore"):
        lasts = _sample(np.cumsum(frames) - 1, values)
        blank, blank_first = (_is_blank(_flat(values, rows[at])) for at in (lasts, lasts - framing.step[lasts]))
        if not padding_known and blank.mean() > 2 * blank_first.mean():
            notes.append(
                f"{blank.mean():.0%} of the episodes end in a frame that is all one value, such as zero. Those were "
                "read as real frames. If they are padding, give each episode's number of real frames as lengths."
            )
        # In a time-major array, what passes for the next episode is the next step.
        starts = _sample(rows[(framing.step < frames.min() - 1) & (framing.episode < len(frames) - 1)], values)
        onward, across = (
            np.square(_flat(values, starts + gap) - _flat(values, starts)).sum() for gap in (1, framing.room[0])
        )
    if across < _SHARE * onward:
        notes.append(
            "Frames are more alike from one episode to the next than from one step to the next. The arrays were read "
            "as (episode, step, ...). If they are time-major, swap their first two axes."
        )
    return notes


def _is_blank(frames: Floats) -> Array:
    return (frames == (frames[:, :1] if frames.shape[1] > 1 else 0)).all(axis=1)


def refuse_state_as_site(sites: Mapping[str, Rows], table: pl.DataFrame) -> None:
    """A whole log given as the representations has the true state among its arrays, and that would win the choice."""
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
    """Under action_timing="from", a root's row predicts the next frame. One filler in all says that it does not."""

    def fillers(rows: Array) -> Array:
        """Whether they are blanks, and whether they are copies of their frames."""
        values = _flat(stored.values, rows)
        return np.array([_is_blank(values).all(), np.array_equal(values, _flat(frames, rows))])

    roots, seconds = _sample(first_steps, frames).T
    if (fillers(roots) & ~fillers(seconds)).any():
        raise InputError(
            f'{stored.name}: under action_timing="from", row t predicts frame t + 1, but each episode\'s first row is '
            "a filler. If row t predicts frame t, leave those first rows out."
        )


def refuse_predictions_of_the_next(stored: StoredArray, frames: Array, steps: Array, roots: Array) -> None:
    """With a row for every frame, row t is taken to predict frame t. Refuse an array that plainly looks ahead instead.

    `steps` is (n, 2) rows of both arrays: a step's start and end. `roots` are the rows that nothing leads to.
    """
    steps, roots, predicted = _sample(steps, frames), _sample(roots, frames), stored.values
    with np.errstate(all="ignore"):
        first = _flat(predicted, roots)
        if not np.isfinite(first).all() or (first == first[:1]).all() or (first == _flat(frames, roots)).all():
            return
        start = _flat(frames, steps[:, 0])
        offset, step = _flat(predicted, steps[:, 0]) - start, _flat(frames, steps[:, 1]) - start
        agreement = (offset * step).sum() / (np.linalg.norm(offset) * np.linalg.norm(step))
    if agreement > _SHARE:
        raise InputError(
            f"{stored.name} has a row for every frame, and row t looks like a prediction of frame t + 1. Set "
            'action_timing="from" if it is, or action_timing="to" if row t predicts frame t.'
        )
