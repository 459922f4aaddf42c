"""The tasks that hash recordings, check them, and reduce the central stretch of each to features."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.errors import InputError, missing_extra
from latentcert.papers.haptic.decoding import SAMPLES, Log, read_log, read_sound, rows_between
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
_HOP_SLACK = 0.05

T = TypeVar("T")
# Enough to outweigh a task's cost in the cache, and few enough that mending a file redoes little.
_BATCH_SCANS = 16
_HASH_FILES = 64


@dataclass(frozen=True)
class AccelCut:
    """An accelerometer log, with the stretch of it to resample and the Welch windows, in samples."""

    log: Log
    stroke: Stroke
    start: float
    count: int
    window: int
    hop: int
    factor: int
    settings: AccelSettings

    def features(self) -> Floats:
        """The stretch's spatial spectra along, across and normal to the path: (3 × bins,)."""
        settings = self.settings
        even = resample(self.log, self.start, self.count, settings.rate_hz, self.factor)
        axes = to_path(even, self.stroke.heading, settings.sensor_angle, settings.sensor_mirrored)
        return spatial_spectra(axes, settings.rate_hz / self.stroke.speed, self.window, self.hop, settings)


@dataclass(frozen=True)
class AudioCut:
    """The audio samples of a stroke's central stretch."""

    sound: Floats
    rate: int
    settings: AudioSettings

    def features(self) -> Floats:
        """The stretch's log power in each audio band: (bands,)."""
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
    """Decode an accelerometer log and find the stroke's central stretch in it. Refuses a log that cannot serve.

    Unless `whole`, the file has been checked before, and rows far from the stretch are not parsed.
    """
    if not whole:
        # The stretch, the filter's reach, and the most by which a row may be out of order.
        spanned_mm = stroke.central_mm + _HOP_SLACK * settings.hop_mm
        half = spanned_mm / stroke.speed / 2 + REACH / settings.rate_hz + settings.max_gap_s
        content = rows_between(content, "XYZ", stroke.middle - half, stroke.middle + half)
    log = in_order(read_log(content, name, "XYZ", columns, encoding), settings.max_gap_s)
    stroke.require_whole(log.times[-1])
    hops = math.floor((stroke.central_mm - settings.window_mm) / settings.hop_mm + _HOP_SLACK)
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
    """Decode an audio file and cut out the stroke's central stretch. Refuses a file that cannot serve."""
    sound = read_sound(content, name)
    rate = sound.rate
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
    ends, start = begins + len(sound.samples) / rate, stroke.middle - seconds / 2
    stroke.require_whole(ends)
    if (count := int(seconds * rate)) < settings.audio_window:
        raise InputError(
            f"{name} is too short: the central stretch has {count} samples, and one window has "
            f"{settings.audio_window}. Lower source.audio_window, or record a longer path."
        )
    _require_cover(name, (begins, ends), (start, start + seconds))
    samples = sound.excerpt(int((start - begins) * rate), count, settings.audio_channel)
    return AudioCut(samples, rate, settings)


def _require_cover(name: str, recorded: tuple[float, float], needed: tuple[float, float]) -> None:
    """Refuse a recording whose first and last times do not enclose the times that are needed."""
    if recorded[0] > needed[0] or recorded[1] < needed[1]:
        raise InputError(
            f"{name} is cut short, or on another clock: it runs from {recorded[0]:.3f} to {recorded[1]:.3f} s, "
            f"and the central stretch from {needed[0]:.3f} to {needed[1]:.3f} s."
        )


@dataclass(frozen=True, slots=True)
class Recording:
    """A file, and the hash that it had when the study was frozen."""

    member: Member
    digest: str
    content: bytes | None = None
    """The file's bytes, set only on the way to another machine."""

    def read(self) -> bytes:
        """The file's bytes. Raises an InputError if they have changed since the study was frozen."""
        content = self.member.read() if self.content is None else self.content
        if content_digest(content) != self.digest:
            raise InputError(f"{self.member.name} changed during the run. Run again, with a new --out.")
        return content


@dataclass(frozen=True)
class Batch:
    """The input of one task: a few scans in one modality, and the settings with which to read them."""

    modality: str
    scans: list[tuple[Recording, Recording]]
    """Each scan's position log, and its recording in this modality."""
    settings: SignalSettings
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None

    def key(self) -> Json:
        """The cache key of the batch: its modality, its files' names and hashes, and the settings that matter."""
        # The names count because the faults quote them.
        files = [[file.member.name, file.digest] for scan in self.scans for file in scan]
        key = [self.modality, files, self.settings.deciding(self.modality), dict(self.columns)]
        return [*key, self.encoding] if self.encoding else key

    def packed(self) -> "Batch":
        """A copy of the batch that carries its files' bytes, for a machine that cannot see the files."""
        scans = [(replace(a, content=a.read()), replace(b, content=b.read())) for a, b in self.scans]
        return replace(self, scans=scans)

    def cuts(self, whole: bool) -> Iterator[AccelCut | AudioCut | InputError]:
        """For each scan, its recording's central stretch, or the error that makes the scan unusable.

        A fault of the content is yielded, to be cached. A file that cannot be read raises. `whole` parses every row.
        """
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
            except ImportError as error:
                # Not a fault of the file, so it must neither be cached nor drop a surface.
                raise missing_extra("audio", f"{name} is no uncompressed WAV, and reading it") from error


def extract(batch: Batch, scheduler: Scheduler) -> Bundle:
    """Compute a batch's `features` (scans, width). An unusable scan gets NaN, and a message in `faults`."""
    features, faults = np.full((len(batch.scans), batch.settings.width(batch.modality)), np.nan), []
    for row, cut in enumerate(batch.cuts(whole=False)):
        if isinstance(cut, InputError):
            faults.append(str(cut))
        else:
            features[row] = cut.features()
    return Bundle({"features": features}, facts={"faults": faults})


def _check(batch: Batch, scheduler: Scheduler) -> Bundle:
    """Parse all of each recording in a batch, computing no features, and list the `faults` that are found."""
    return Bundle(facts={"faults": [str(cut) for cut in batch.cuts(whole=True) if isinstance(cut, InputError)]})


def hash_members(members: Sequence[Member], scheduler: Scheduler) -> tuple[dict[Member, Recording], dict[Member, str]]:
    """Hash files on this machine. Returns those that can be read, as recordings, and a message for each other."""
    batches = in_batches(members, _HASH_FILES)
    faults: dict[Member, str] = {}
    hashed: dict[Member, Recording] = {}
    results = replace(scheduler, ray=None).map(_HASH, batches, "Hashing recordings")
    for batch, result in zip(batches, results, strict=True):
        for member, outcome in zip(batch, result.facts["outcomes"], strict=True):
            if "fault" in outcome:
                faults[member] = outcome["fault"]
            else:
                hashed[member] = Recording(member, outcome["digest"])
    return hashed, faults


def _hash(members: Sequence[Member], scheduler: Scheduler) -> Bundle:
    """Read some files as one task, and give each its `digest`, or the `fault` that kept it from being read."""
    outcomes = []
    for member in members:
        try:
            outcomes.append({"digest": content_digest(member.read())})
        except InputError as fault:
            outcomes.append({"fault": str(fault)})
    return Bundle(facts={"outcomes": outcomes})


_HASH = Task("haptic-hashes", _hash)
CHECK = Task("haptic-checks-2", _check, Batch.key, pack=Batch.packed)
EXTRACT = Task("haptic-features-2", extract, Batch.key, pack=Batch.packed)


def in_batches(items: Sequence[T], size: int = _BATCH_SCANS) -> list[Sequence[T]]:
    """Cut a sequence into consecutive batches of at most `size` items."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def refuse(faults: Iterable[str]) -> None:
    """Raise one InputError that lists every fault of the recordings, if there is any."""
    # A position log serves two modalities, and is named once.
    if lines := list(dict.fromkeys(faults)):
        count = "1 recording" if len(lines) == 1 else f"{len(lines):,} recordings"
        raise InputError(
            "\n  ".join([f"{count} cannot be used:", *lines])
            + "\nMend or replace them and run again. Features that were already extracted are kept."
        )
