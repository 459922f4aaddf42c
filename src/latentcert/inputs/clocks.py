"""What a column of timestamps or of counted steps says of a log's order and its gaps."""

import numpy as np

from latentcert.checks.arrays import Array, Floats

TIMES = ("timestamp", "timestamps", "time", "t")
CLOCKS = (
    *("step", "timestep", "timesteps", "time_step", "step_index", "step_idx", "step_count", "frame_index", "frame_idx"),
    *("timestamp", "timestamps", "time", "frame", "t"),
)
"""The names of such a column, the surest first. Those that are no `TIMES` count steps."""


def clock_breaks(clock: Array, first: Array) -> tuple[Array, Array]:
    """The rows at which a clock falls back, and those before which it skips a step. `first` marks episodes' starts.

    A column that keeps no steady pace is no clock, whatever its name, and shows neither.
    """
    rows, ticks = _ticks(clock, first)
    if not _is_steady(ticks):
        return rows[:0], rows[:0]
    usual = np.nanmedian(ticks)
    jitter = np.nanmedian(np.abs(ticks - usual))
    return rows[ticks < 0], rows[ticks > usual + max(usual / 2, 6 * jitter)]


def is_shuffled(clock: Array, first: Array) -> bool:
    """Whether a clock shows that the rows of some episode are out of order."""
    return not (_ticks(clock, first)[1] >= 0).all() and tells_order(clock, np.cumsum(first))


def tells_order(clock: Array, episode: Array) -> bool:
    """Whether each episode's rows have different times, which follow at a steady pace once they are sorted."""
    order = np.lexsort((clock, episode))
    ticks = _ticks(clock[order], np.r_[True, episode[order][1:] != episode[order][:-1]])[1]
    return bool((ticks > 0).all()) and _is_steady(ticks)


def _ticks(clock: Array, first: Array) -> tuple[Array, Floats]:
    """The rows that are no episode's first, and how far the clock moved on the way to each."""
    rows = np.flatnonzero(~first)
    # Nanoseconds are too large for floats until they are subtracted.
    clock = clock.astype(np.int64 if clock.dtype.kind in "iu" else np.float64)
    return rows, (clock[rows] - clock[rows - 1]).astype(np.float64)


def _is_steady(ticks: Floats) -> bool:
    """Whether a clock runs forward, mostly by about the same time."""
    usual = np.median(np.nan_to_num(ticks)) if len(ticks) else 0.0
    return bool(usual > 0 and (np.abs(ticks - usual) <= usual / 2).mean() >= 0.55)
