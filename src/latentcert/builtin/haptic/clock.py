"""From a logger's uneven clock to an even one."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.builtin.haptic.decoding import Log
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError

REACH = 10
"""Resampled samples that the low-pass filter sees to either side."""
_KAISER_BETA = 5.0
_BLOCK = 16


def in_order(log: Log, max_step_back: float) -> Log:
    """Stamps that strictly rise. Samples that share a stamp are averaged."""
    name, times, values = log
    steps = np.diff(times)
    if steps.min() < 0:
        back = np.maximum.accumulate(times) - times
        if back.max() > max_step_back:
            raise InputError(
                f"{name}: the clock goes back by {back.max():.3g} s, to {times[back.argmax()]:.6g} s. "
                "Keep one scan a file, in the order of time."
            )
        order = np.argsort(times, kind="stable")
        times, values = times[order], values[:, order]
        steps = np.diff(times)
    repeats = np.flatnonzero(steps == 0) + 1
    if not len(repeats):
        return Log(name, times, values)
    # Repeats are few, so only they are summed.
    kept = np.flatnonzero(np.concatenate([[True], steps > 0]))
    owners = repeats - np.arange(1, len(repeats) + 1)
    shared, slots, extra = np.unique(owners, return_inverse=True, return_counts=True)
    means = values.take(kept, axis=1)
    for mean, row in zip(means, values, strict=True):
        mean[shared] = (mean[shared] + np.bincount(slots, row[repeats])) / (1 + extra)
    return Log(name, times[kept], means)


def oversampling(logged_hz: float, rate_hz: float) -> int:
    """A clock of twice the logged rate or more folds none of the signal, nor its first image."""
    return max(2, math.ceil(2 * logged_hz / rate_hz))


def resample(log: Log, start: float, count: int, rate_hz: float, factor: int) -> Floats:
    """(axes, count) at `start + i / rate_hz`: put on a clock `factor` times finer, low-passed and thinned."""
    kernel, blocks = _low_pass(factor), math.ceil(count / _BLOCK)
    ticks = (log.times - start) * (rate_hz * factor) + REACH * factor + 0.5
    even = np.empty((len(log.values), blocks, _BLOCK))
    fine = _tick_means(ticks, log.values, (blocks * _BLOCK + 2 * REACH) * factor)
    for row, out in zip(fine, even, strict=True):
        spans = sliding_window_view(row, len(kernel))[:: _BLOCK * factor]
        np.matmul(np.ascontiguousarray(spans), kernel, out=out)
    return even.reshape(len(even), -1)[:, :count]


def _tick_means(ticks: Floats, values: Floats, count: int) -> Iterator[Floats]:
    """For each axis, the mean over every [i, i + 1] of the straight lines through its samples.

    Reading the lines at points would fold their corners back into the band, only 35 dB down.
    """
    first, last = np.searchsorted(ticks, [0, count])
    near = slice(max(first - 1, 0), last + 1)
    knots, values = ticks[near], values[:, near]
    # Beyond the log's ends, its first and last values hold.
    knots = np.concatenate([[min(knots[0], 0) - 1], knots, [max(knots[-1], count) + 1]])
    widths = np.diff(knots)
    pieces = np.bincount(np.ceil(knots[1:]).clip(0, count + 1).astype(np.intp))[: count + 1].cumsum()
    into = np.arange(count + 1) - knots.take(pieces)
    curve = into * into / (2 * widths.take(pieces))
    for row in values:
        heights = np.concatenate([row[:1], row, row[-1:]])
        rises = np.diff(heights)
        areas = np.concatenate([[0], ((heights[:-1] + rises / 2) * widths).cumsum()])
        yield np.diff(areas.take(pieces) + heights.take(pieces) * into + rises.take(pieces) * curve)


@cache
def _low_pass(factor: int) -> Floats:
    """A Kaiser-windowed sinc, as the banded matrix that gives a block of kept samples in one product."""
    offsets = np.arange(-REACH * factor, REACH * factor + 1)
    taps = np.sinc(offsets / factor) * np.kaiser(len(offsets), _KAISER_BETA)
    kernel = np.zeros(((_BLOCK + 2 * REACH) * factor, _BLOCK))
    for column in range(_BLOCK):
        kernel[column * factor : column * factor + len(taps), column] = taps / taps.sum()
    return kernel
