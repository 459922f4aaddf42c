"""Features."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.errors import InputError
from latentcert.papers.haptic.decoding import SAMPLES, Log, open_sound, read_log, read_stretch, rows_between
from latentcert.papers.haptic.files import Member
from latentcert.papers.haptic.signals import (
    REACH,
    AccelSettings,
    AudioSettings,
    SignalSettings,
    Stroke,
    band_edges,
    band_powers,
    find_stroke,
    in_order,
    oversampling,
    resample,
    spatial_spectra,
    to_path,
)
from latentcert.stored.digests import content_digest
from latentcert.workers.scheduler import Scheduler, Task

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


T = TypeVar("T")
# Enough to outweigh a task's cost in the cache, and few enough that mending a file redoes little.
BATCH_SCANS = 16
_HASH_FILES = 64


@dataclass(frozen=True, slots=True)
class Recording:
    """A file, and the hash that it had when the study was frozen."""

    member: Member
    digest: str
    content: bytes | None = None
    """Set only on the way to another machine."""

    def read(self) -> bytes:
        content = self.member.read() if self.content is None else self.content
        if content_digest(content) != self.digest:
            raise InputError(f"{self.member.name} changed during the run. Run again, with a new --out.")
        return content


@dataclass(frozen=True)
class Batch:
    modality: str
    scans: list[tuple[Recording, Recording]]
    """Each scan's position log, and its recording in this modality."""
    settings: SignalSettings
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None

    def key(self) -> Json:
        # The names count because the faults quote them.
        files = [[file.member.name, file.digest] for scan in self.scans for file in scan]
        key = [self.modality, files, self.settings.deciding(self.modality), dict(self.columns)]
        return [*key, self.encoding] if self.encoding else key

    def packed(self) -> "Batch":
        scans = [(replace(a, content=a.read()), replace(b, content=b.read())) for a, b in self.scans]
        return replace(self, scans=scans)

    def cuts(self, whole: bool) -> Iterator[AccelCut | AudioCut | InputError]:
        """A fault of the content is a result, and is cached. A file that cannot be read is not."""
        settings = self.settings
        for position, recording in self.scans:
            places, content, name = position.read(), recording.read(), recording.member.name
            try:
                log = read_log(places, position.member.name, "XY", self.columns, self.encoding)
                stroke = find_stroke(in_order(log, settings.max_gap_s), settings.central_share)
                if self.modality == "accel":
                    yield cut_accel(content, name, stroke, settings, self.columns, whole, self.encoding)
                else:
                    yield cut_audio(content, name, stroke, settings)
            except InputError as fault:
                yield fault


def in_batches(items: Sequence[T], size: int = BATCH_SCANS) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def hash_members(members: Sequence[Member], scheduler: Scheduler) -> tuple[dict[Member, Recording], dict[Member, str]]:
    """Those that can be read, and the faults of the rest."""
    batches = in_batches(members, _HASH_FILES)
    faults: dict[Member, str] = {}
    hashed: dict[Member, Recording] = {}
    results = replace(scheduler, ray=None).map(_HASH, batches, "Hashing recordings")
    for batch, result in zip(batches, results, strict=True):
        digests = list(zip(batch, result.facts["digests"], strict=True))
        hashed |= {member: Recording(member, digest) for member, digest in digests if digest}
        faults |= zip((member for member, digest in digests if not digest), result.facts["faults"], strict=True)
    return hashed, faults


def refuse(faults: Iterable[str]) -> None:
    # A position log serves two modalities, and is named once.
    if lines := list(dict.fromkeys(faults)):
        count = "1 recording" if len(lines) == 1 else f"{len(lines):,} recordings"
        raise InputError(
            "\n  ".join([f"{count} cannot be used:", *lines])
            + "\nMend or replace them and run again. Features that were already extracted are kept."
        )


def extract(batch: Batch, scheduler: Scheduler) -> Bundle:
    features, faults = np.full((len(batch.scans), batch.settings.width(batch.modality)), np.nan), []
    for row, cut in enumerate(batch.cuts(whole=False)):
        if isinstance(cut, InputError):
            faults.append(str(cut))
        else:
            features[row] = cut.features()
    return Bundle({"features": features}, facts={"faults": faults})


def _check(batch: Batch, scheduler: Scheduler) -> Bundle:
    return Bundle(facts={"faults": [str(cut) for cut in batch.cuts(whole=True) if isinstance(cut, InputError)]})


def _hash(members: Sequence[Member], scheduler: Scheduler) -> Bundle:
    digests, faults = [], []
    for member in members:
        try:
            digests.append(content_digest(member.read()))
        except InputError as fault:
            digests.append("")
            faults.append(str(fault))
    return Bundle(facts={"digests": digests, "faults": faults})


_HASH = Task("haptic-hashes", _hash)
CHECK = Task("haptic-checks-2", _check, Batch.key, pack=Batch.packed)
EXTRACT = Task("haptic-features-2", extract, Batch.key, pack=Batch.packed)
