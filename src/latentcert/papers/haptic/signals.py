"""Signal processing for scans, and its settings: resampling to an even clock, finding the stroke, and spectra."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator

from latentcert.checks.arrays import Array, Floats, Json
from latentcert.checks.records import Settings
from latentcert.errors import InputError
from latentcert.inputs import encoders
from latentcert.inputs.encoders import FLOOR, welch
from latentcert.papers.haptic.decoding import Log

Amount = Annotated[float, Field(ge=1e-6, le=1e9)]
Bins = Annotated[int, Field(ge=1, le=4096)]
Range = Annotated[list[Amount], Field(min_length=2, max_length=2)]

REACH = 10
"""Resampled samples that the low-pass filter sees to either side."""
_KAISER_BETA = 5.0
_BLOCK = 16

_MAX_STRAY_SHARE = 0.1
_REST_S = 0.03
_OUTLAST_S = 0.25


class _PathSettings(Settings):
    """The settings that affect the features of both acceleration and audio."""

    central_share: float = Field(default=2 / 3, gt=0, le=1)
    """The share of the path that is used, about its middle."""
    max_gap_s: Amount = 0.05
    """The accelerometer's longest silence, and any clock's longest step back, that is accepted."""


class AccelSettings(_PathSettings):
    """The settings that the acceleration features depend on."""

    sensor_angle: float = Field(default=0.0, ge=-360, le=360)
    """Degrees from the machine's X axis to the accelerometer's, turning towards the machine's Y."""
    sensor_mirrored: bool = False
    """Whether the accelerometer's Y points the other way, as when it is mounted upside down."""
    rate_hz: Amount = 5000.0
    """The even rate to which acceleration is resampled."""
    window_mm: Amount = 20.0
    """The length of a Welch window along the path."""
    hop_mm: Amount = 10.0
    """The step from one window to the next."""
    cycles_per_mm: Range = [1.0, 16.0]
    """The lowest and the highest spatial frequency."""
    spatial_bins: Bins = 64
    """The number of spatial frequencies for each of the three axes."""
    spacing: Literal["linear", "log"] = "linear"
    """How the spatial frequencies are spread."""


class AudioSettings(_PathSettings):
    """The settings that the audio features depend on."""

    audio_channel: int = Field(default=0, ge=0, le=1023)
    """The channel that is used, counted from 0."""
    audio_start_s: float = Field(default=0.0, ge=-1e6, le=1e6)
    """How long after the first logged position the audio starts."""
    audio_window: int = Field(default=4096, ge=16, le=2**22)
    """Samples in a Welch window of audio. Windows overlap by half."""
    audio_hz: Range = [100.0, 18000.0]
    """The outer edges of the audio bands."""
    audio_bands: Bins = 32
    """The number of audio bands, which are evenly spread in log frequency."""


class SignalSettings(AudioSettings, AccelSettings):
    """The settings by which recordings of acceleration and audio become features."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        """Refuse a frequency range in the wrong order, and a window too short for the lowest frequency."""
        for name, (low, high) in {"cycles_per_mm": self.cycles_per_mm, "audio_hz": self.audio_hz}.items():
            if low >= high:
                raise ValueError(f"{name} is [{low:g}, {high:g}]. Give the lower end first.")
        if self.cycles_per_mm[0] * self.window_mm < 1:
            raise ValueError(
                f"a window of {self.window_mm:g} mm holds no whole cycle at {self.cycles_per_mm[0]:g} "
                "cycles/mm. Raise window_mm or cycles_per_mm."
            )
        return self

    def deciding(self, modality: str) -> dict[str, Json]:
        """The settings that can change one modality's features, for its cache key."""
        fields = (AccelSettings if modality == "accel" else AudioSettings).model_fields
        return self.model_dump(mode="json", include=set(fields))

    def width(self, modality: str) -> int:
        """The number of features that a scan has in one modality."""
        return 3 * self.spatial_bins if modality == "accel" else self.audio_bands


def in_order(log: Log, max_step_back: float) -> Log:
    """Sort a log so that its stamps strictly rise, averaging samples that share one. Refuses a long step back."""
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
    """How many times finer than `rate_hz` a clock must be to run at twice the logged rate, and at least 2.

    Such a clock folds none of the signal, nor its first image.
    """
    return max(2, math.ceil(2 * logged_hz / rate_hz))


def resample(log: Log, start: float, count: int, rate_hz: float, factor: int) -> Floats:
    """Resample an unevenly stamped log to the times `start + i / rate_hz`, as (axes, count).

    The log is put on a clock `factor` times finer, low-passed and thinned.
    """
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
    """A Kaiser-windowed sinc filter, as a banded matrix that filters and thins one block in one product."""
    offsets = np.arange(-REACH * factor, REACH * factor + 1)
    taps = np.sinc(offsets / factor) * np.kaiser(len(offsets), _KAISER_BETA)
    kernel = np.zeros(((_BLOCK + 2 * REACH) * factor, _BLOCK))
    for column in range(_BLOCK):
        kernel[column * factor : column * factor + len(taps), column] = taps / taps.sum()
    return kernel


@dataclass(frozen=True)
class Stroke:
    """The straight, steady movement of the tool in one scan, as fitted to its position log."""

    name: str
    heading: float
    """The direction, in radians from the machine's X axis towards its Y."""
    speed: float
    """The speed in mm/s, measured over the central stretch."""
    middle: float
    """The time at which half of the path is behind."""
    central_mm: float
    """The length of the central stretch, from which features are computed."""
    logged: tuple[float, float]
    """The first and the last stamp."""
    at_rest: bool
    """Whether the tool has stopped by the last stamp."""

    def require_whole(self, ends: float) -> None:
        """Refuse a position log that stops in mid-stroke, well before its recording `ends`.

        Such a log would pass for a shorter path, and shift the central stretch.
        """
        if not self.at_rest and ends > self.logged[1] + _OUTLAST_S:
            raise InputError(
                f"{self.name} is cut short: it ends in mid-stroke at {self.logged[1]:.3f} s, and the scan goes on."
            )


def find_stroke(log: Log, central_share: float) -> Stroke:
    """Fit a straight, steady stroke to a position log, from its first position to the farthest.

    Pauses and a way back do not count.
    """
    offsets = log.values - log.values[:, :1]
    distances = np.hypot(*offsets)
    end = int(distances.argmax())
    length = float(distances[end])
    central = np.flatnonzero(np.abs(distances[:end] - length / 2) <= central_share * length / 2)
    if len(central) < 2:
        raise InputError(
            f"{log.name} shows no stroke: the path is {length:.3g} mm long, "
            f"with {len(central)} positions in its middle."
        )
    # A line through all central positions, so that no single late stamp sets the speed or the heading.
    times, places = log.times[central], offsets[:, central]
    centre, delays = places.mean(axis=1), times - times.mean()
    velocity = places @ delays / (delays @ delays)
    speed = math.hypot(*velocity)
    stray = float(np.hypot(*(places - centre[:, None] - np.outer(velocity, delays))).max())
    if speed == 0 or stray > _MAX_STRAY_SHARE * length:
        raise InputError(
            f"{log.name} shows no straight stroke at a steady speed: it strays {stray:.3g} mm from one. "
            "Keep one stroke a file, or lower source.central_share."
        )
    before = np.interp(log.times[-1] - _REST_S, log.times, distances)
    return Stroke(
        log.name,
        heading=math.atan2(velocity[1], velocity[0]),
        speed=speed,
        middle=float(times.mean() + (length / 2 - math.hypot(*centre)) / speed),
        central_mm=central_share * length,
        logged=(float(log.times[0]), float(log.times[-1])),
        at_rest=bool(distances[-1] - before < speed * _REST_S / 2),
    )


def to_path(values: Floats, heading: float, sensor_angle: float, mirrored: bool) -> Floats:
    """Rotate the sensor's X, Y and Z (3, samples) to lie along the path, across it, and normal to the surface."""
    turn = heading - math.radians(sensor_angle)
    cos, sin, hand = math.cos(turn), math.sin(turn), -1.0 if mirrored else 1.0
    return np.array([[cos, hand * sin, 0], [-sin, hand * cos, 0], [0, 0, 1]]) @ values


def spatial_frequencies(settings: AccelSettings) -> Floats:
    """The frequencies, in cycles/mm, at which the acceleration spectra are sampled."""
    low, high = settings.cycles_per_mm
    return (np.linspace if settings.spacing == "linear" else np.geomspace)(low, high, settings.spatial_bins)


def spatial_spectra(axes: Floats, per_mm: float, window: int, hop: int, settings: AccelSettings) -> Floats:
    """The acceleration features: each axis's log₁₀ density in g² per cycle/mm. axes (3, samples) → (3 × bins,)"""
    wanted, known = spatial_frequencies(settings), np.fft.rfftfreq(window, 1 / per_mm)
    densities = [np.interp(wanted, known, welch(axis, per_mm, window, hop)) for axis in axes]
    return np.log10(np.concatenate(densities) + FLOOR)


def band_edges(rate: float, settings: AudioSettings) -> Array:
    """The edges of the audio bands, as Welch bins: band i runs from edge i up to, and without, edge i + 1."""
    low, high = settings.audio_hz
    return _band_edges(rate, settings.audio_window, low, high, settings.audio_bands)


def band_powers(sound: Floats, rate: float, settings: AudioSettings) -> Floats:
    """The audio features: the log₁₀ mean square in each band, where full scale is 1. sound (samples,) → (bands,)"""
    return np.log10(encoders.band_powers(sound, rate, settings.audio_window, band_edges(rate, settings)) + FLOOR)


@lru_cache(maxsize=16)
def _band_edges(rate: float, window: int, low: float, high: float, bands: int) -> Array:
    """The Welch bins at which log-spaced bands from `low` to `high` Hz begin and end, cached."""
    return np.searchsorted(np.fft.rfftfreq(window, 1 / rate), np.geomspace(low, high, bands + 1))
