"""One recording, cut to the central stretch of its stroke.

Cutting finds every fault and computes no feature, so a sealed recording can be checked without a look.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from latentcert.builtin.haptic.clock import REACH, in_order, oversampling, resample
from latentcert.builtin.haptic.decoding import SAMPLES, Log, open_sound, read_log, read_stretch, rows_between
from latentcert.builtin.haptic.settings import AccelSettings, AudioSettings
from latentcert.builtin.haptic.spectra import band_edges, band_powers, spatial_spectra
from latentcert.builtin.haptic.stroke import Stroke, to_path
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError

# The paper's stretch holds exactly five windows. Without slack, jitter would decide between four and five.
HOP_SLACK = 0.05


@dataclass(frozen=True)
class AccelCut:
    log: Log
    stroke: Stroke
    start: float
    count: int
    window: int
    hop: int
    factor: int
    settings: AccelSettings

    def features(self) -> Floats:
        settings = self.settings
        even = resample(self.log, self.start, self.count, settings.rate_hz, self.factor)
        axes = to_path(even, self.stroke.heading, settings.sensor_angle, settings.sensor_mirrored)
        return spatial_spectra(axes, settings.rate_hz / self.stroke.speed, self.window, self.hop, settings)


@dataclass(frozen=True)
class AudioCut:
    sound: Floats
    rate: int
    settings: AudioSettings

    def features(self) -> Floats:
        return band_powers(self.sound, self.rate, self.settings)


def cut_accel(
    content: bytes,
    name: str,
    stroke: Stroke,
    settings: AccelSettings,
    columns: Mapping[str, str],
    whole: bool,
    encoding: str | None = None,
) -> AccelCut:
    """Unless `whole`, the file has been checked before, and rows far from the stretch are not parsed."""
    if not whole:
        # The stretch, the filter's reach, and the most by which a row may be out of order.
        spanned_mm = stroke.central_mm + HOP_SLACK * settings.hop_mm
        half = spanned_mm / stroke.speed / 2 + REACH / settings.rate_hz + settings.max_gap_s
        content = rows_between(content, "XYZ", stroke.middle - half, stroke.middle + half)
    log = in_order(read_log(content, name, "XYZ", columns, encoding), settings.max_gap_s)
    stroke.require_whole(log.times[-1])
    hops = math.floor((stroke.central_mm - settings.window_mm) / settings.hop_mm + HOP_SLACK)
    if hops < 0:
        raise InputError(
            f"{name} is too short: the central stretch is {stroke.central_mm:.3g} mm, and one window is "
            f"{settings.window_mm:g} mm. Lower source.window_mm, or record a longer path."
        )
    rate, per_mm = settings.rate_hz, settings.rate_hz / stroke.speed
    window, hop = round(settings.window_mm * per_mm), max(1, round(settings.hop_mm * per_mm))
    count = window + hops * hop
    start, end = stroke.middle - count / rate / 2, stroke.middle + count / rate / 2
    _require_cover(name, (log.times[0], log.times[-1]), (start, end))

    first, last = np.searchsorted(log.times, [start, end])
    gaps = np.diff(log.times[max(first - 1, 0) : last + 1])
    if len(gaps) and gaps.max() > settings.max_gap_s:
        raise InputError(
            f"{name} has a gap of {gaps.max():.3g} s in the central stretch. "
            "Record it again, or raise source.max_gap_s."
        )
    logged, highest = (last - first) * rate / max(count, 1), settings.cycles_per_mm[1]
    if (needed := 2 * highest * stroke.speed) > min(logged, rate):
        limit = f"source.rate_hz is {rate:g}" if needed > rate else f"it is logged at {logged:.0f} Hz"
        raise InputError(
            f"{name}: {highest:g} cycles/mm at {stroke.speed:.3g} mm/s needs a rate of {needed:.0f} Hz, "
            f"but {limit}. Lower source.cycles_per_mm, or raise the rate."
        )
    factor = oversampling(logged, rate)
    if (count + 2 * REACH) * factor > SAMPLES:
        raise InputError(
            f"{name} would be resampled to over {SAMPLES:,} samples. "
            "Check that its time is in seconds, or lower source.rate_hz."
        )
    return AccelCut(log, stroke, start, count, window, hop, factor, settings)


def cut_audio(content: bytes, name: str, stroke: Stroke, settings: AudioSettings) -> AudioCut:
    with open_sound(content, name) as sound:
        rate = sound.samplerate
        if settings.audio_hz[1] > rate / 2:
            raise InputError(
                f"{name} is sampled at {rate} Hz, so it holds nothing above {rate / 2:g} Hz, but the bands "
                f"reach {settings.audio_hz[1]:g} Hz. Lower source.audio_hz."
            )
        if not np.diff(band_edges(rate, settings)).all():
            raise InputError(
                f"{name}: at {rate} Hz, a window of {settings.audio_window} samples leaves a band empty. "
                "Raise source.audio_window, or lower source.audio_bands."
            )
        begins, seconds = stroke.logged[0] + settings.audio_start_s, stroke.central_mm / stroke.speed
        ends, start = begins + sound.frames / rate, stroke.middle - seconds / 2
        stroke.require_whole(ends)
        if (count := int(seconds * rate)) < settings.audio_window:
            raise InputError(
                f"{name} is too short: the central stretch has {count} samples, and one window has "
                f"{settings.audio_window}. Lower source.audio_window, or record a longer path."
            )
        _require_cover(name, (begins, ends), (start, start + seconds))
        samples = read_stretch(sound, name, int((start - begins) * rate), count, settings.audio_channel)
    return AudioCut(samples, rate, settings)


def _require_cover(name: str, held: tuple[float, float], needed: tuple[float, float]) -> None:
    if held[0] > needed[0] or held[1] < needed[1]:
        raise InputError(
            f"{name} is cut short, or on another clock: it runs from {held[0]:.3f} to {held[1]:.3f} s, "
            f"and the central stretch from {needed[0]:.3f} to {needed[1]:.3f} s."
        )
