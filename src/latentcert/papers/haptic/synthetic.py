"""The substitution source `haptic-synthetic`: generated scans, written as files and read back like recorded ones."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import polars as pl
import scipy.fft
import scipy.io.wavfile
from pydantic import Field

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.checks.resampling import stream
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.source import Inventory
from latentcert.inputs.splits import read_entities_table, settle_entities
from latentcert.papers.haptic.features import EXTRACT, Batch, Recording, extract
from latentcert.papers.haptic.files import Condition, Member, Scan
from latentcert.papers.haptic.scanned import Need, ScannedSource, ScanSettings, grid_layout, recordings_of
from latentcert.papers.haptic.signals import Amount, SignalSettings
from latentcert.stored.digests import content_digest, json_digest
from latentcert.stored.files import write_file
from latentcert.substitution.parts import Layout
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler, Task

VERSION = 2
CATEGORIES = 4
SUFFIXES = {"position": "csv", "accel": "csv", "audio": "wav"}
LOGGED_HZ, POSITION_HZ, AUDIO_HZ = 8640, 100, 44100
PAUSE_S = 0.05
_REPEATED_SHARE, _GAP_SHARE, _LONGEST_GAP_S = 0.02, 5e-4, 5.4e-3
_PER_MM, _FINEST_CYCLES = 256, 20.0
_NOISE_G = 1e-3
_AXIS_GAINS = np.array([[1.0], [0.3], [0.6]])

_REPEATS = (0, 1)
_SECONDS_A_SAMPLE, _BYTES_A_SAMPLE = 1.5e-6, 30


class SyntheticSettings(ScanSettings):
    """Generated surfaces, each with three traits that both sensors feel."""

    surfaces: int = Field(default=50, ge=8, le=10_000)
    """The number of surfaces, which fall into four categories."""
    directions: Annotated[list[Annotated[int, Field(ge=0, lt=360)]], Field(min_length=1)] = [0, 45, 90]
    """The directions of the strokes, in degrees."""
    speeds: Annotated[list[Annotated[int, Field(ge=5, le=100)]], Field(min_length=1)] = [40, 50, 60]
    """The speeds of the strokes, in mm/s."""
    forces: Annotated[list[Annotated[int, Field(ge=1, le=10_000)]], Field(min_length=1)] = [500, 1000]
    """The forces of the strokes, in mN."""
    path_mm: float = Field(default=18.0, ge=1, le=200)
    """The length of a stroke. The real machine's is 90."""
    window_mm: Amount = 4.0
    """The length of a Welch window along the path."""
    hop_mm: Amount = 2.0
    """The step from one window to the next."""


@dataclass(frozen=True)
class Rig:
    """A simulated machine that strokes generated surfaces, and gives the files that its sensors would write."""

    seed: int
    path_mm: float

    def traits(self, surface: str) -> Floats:
        """The three numbers that decide a surface's spectra in both sensors: its category's, plus its own."""
        shared = stream(self.seed, "haptic-category", int(surface) % CATEGORIES).standard_normal(3)
        return 0.6 * shared + 0.8 * stream(self.seed, "haptic-surface", surface).standard_normal(3)

    def density(self, scan: Scan, cycles: Floats) -> Floats:
        """A scan's true acceleration spectra along, across and normal to the path: (3, frequencies), in g²·mm/cycle."""
        roughness, slope, grain = self.traits(scan.surface)
        direction, speed, force = scan.condition
        octaves = np.log2(np.maximum(cycles, 0.5) / 4)
        ridge = (1 + 0.5 * math.cos(math.radians(2 * direction))) * np.exp(-((octaves - 1) ** 2) / 0.5)
        # The traits show more in a faster stroke. Ones that moved every scan alike could not be told from a drift.
        vigour = 1 + math.tanh(2 * math.log2(speed / 45))
        level = -3 - 0.3 * octaves + vigour * (0.3 * roughness + 0.2 * slope * octaves + 0.4 * grain * ridge)
        return _AXIS_GAINS * 10**level * (speed / 40) * (force / 500) * (cycles <= _FINEST_CYCLES)

    def record(self, sensor: str, scan: Scan) -> bytes:
        """The bytes of the file that a sensor (`position`, `accel` or `audio`) writes for a scan."""
        rng = stream(self.seed, "haptic-scan", sensor, scan.stem)
        if sensor == "position":
            return self.position_csv(scan.condition, rng)
        if sensor == "audio":
            return self._audio_wav(scan, rng)
        places = np.arange(scipy.fft.next_fast_len(math.ceil(self.path_mm * _PER_MM) + 1, real=True)) / _PER_MM
        profiles = _noise(self.density(scan, scipy.fft.rfftfreq(len(places), 1 / _PER_MM)), len(places), _PER_MM, rng)
        return self.accel_csv(scan.condition, lambda mm: np.array([np.interp(mm, places, p) for p in profiles]), rng)

    def position_csv(self, condition: Condition, rng: np.random.Generator) -> bytes:
        """The position log of a stroke, as a CSV with slightly uneven stamps."""
        ticks = np.arange(math.ceil(self._seconds(condition) * POSITION_HZ) + 1)
        times = ((ticks + rng.uniform(0, 0.1, len(ticks))) / POSITION_HZ).round(6)
        x, y = np.outer(_heading(condition), self._travelled(condition, times) - self.path_mm / 2).round(3)
        return pl.DataFrame({"time": times, "X": x, "Y": y}).write_csv().encode()

    def accel_csv(self, condition: Condition, vibration: Callable[[Floats], Floats], rng: np.random.Generator) -> bytes:
        """The accelerometer log of a stroke, as a CSV with gravity, noise and an uneven clock.

        `vibration` takes millimetres travelled, and gives g along the path, across it and normal to it.
        """
        times = uneven_clock(self._seconds(condition), rng)
        travelled = self._travelled(condition, times)
        along, across, normal = vibration(travelled) * ((travelled > 0) & (travelled < self.path_mm))
        cos, sin = _heading(condition)
        axes = np.array([cos * along - sin * across, sin * along + cos * across, normal - 1])
        x, y, z = (axes + _NOISE_G * rng.standard_normal(axes.shape)).round(3)
        return pl.DataFrame({"time": times, "X": x, "Y": y, "Z": z}).write_csv().encode()

    def _audio_wav(self, scan: Scan, rng: np.random.Generator) -> bytes:
        """The sound of a scan as a 16-bit WAV: noise whose spectrum the surface's traits shape."""
        roughness, slope, grain = self.traits(scan.surface)
        _, speed, force = scan.condition
        count = math.ceil(self._seconds(scan.condition) * AUDIO_HZ)
        size = scipy.fft.next_fast_len(count, real=True)
        octaves = np.log2(np.maximum(np.fft.rfftfreq(size, 1 / AUDIO_HZ), 50) / (40 * speed))
        level = -9 + 0.3 * roughness + (0.08 * slope - 0.15) * octaves + 0.4 * grain * np.exp(-(octaves**2) / 2)
        sound = _noise(10**level * force / 500, size, AUDIO_HZ, rng)[:count]
        travelled = self._travelled(scan.condition, np.arange(count) / AUDIO_HZ)
        sound *= np.where((travelled > 0) & (travelled < self.path_mm), 1, 0.05)
        file = io.BytesIO()
        # Rounded to 32 bits and then cut to 16, as libsndfile quantises.
        samples = np.rint(sound * 2**31).clip(-(2**31), 2**31 - 1) // 2**16
        scipy.io.wavfile.write(file, AUDIO_HZ, samples.astype(np.int16))
        return file.getvalue()

    def _seconds(self, condition: Condition) -> float:
        """The duration of a scan: the stroke, and a pause at each end."""
        return self.path_mm / condition.speed + 2 * PAUSE_S

    def _travelled(self, condition: Condition, times: Floats) -> Floats:
        """The millimetres that the tool has moved at each of these times."""
        return ((times - PAUSE_S) * condition.speed).clip(0, self.path_mm)


def uneven_clock(seconds: float, rng: np.random.Generator) -> Floats:
    """Time stamps like a real accelerometer's: whole microseconds, with jitter, repeats and gaps."""
    steps = rng.uniform(0.6, 1.4, math.ceil(1.2 * seconds * LOGGED_HZ)) / LOGGED_HZ
    draws = rng.random(len(steps))
    steps[draws < _REPEATED_SHARE] = 0
    gaps = draws > 1 - _GAP_SHARE
    steps[gaps] = rng.uniform(1e-3, _LONGEST_GAP_S, gaps.sum())
    times = np.cumsum(steps).round(6)
    return times[times < seconds]


def _heading(condition: Condition) -> Floats:
    """The unit vector of a stroke in the machine's X and Y. Direction 0 moves along −Y, and 90 along −X."""
    angle = math.radians(-90 - condition.direction)
    return np.array([math.cos(angle), math.sin(angle)])


def _noise(density: Floats, size: int, rate: float, rng: np.random.Generator) -> Floats:
    """Noise of `size` samples with a given one-sided power spectral density, and random phases."""
    spectrum = np.zeros(density.shape, complex)
    live = density > 0
    spectrum[live] = np.sqrt(density[live] * size * rate / 2) * np.exp(2j * np.pi * rng.random(live.sum()))
    return scipy.fft.irfft(spectrum, size)


class SyntheticHaptic(ScannedSource[SyntheticSettings]):
    """A substitution source of generated surfaces, whose acceleration and sound share three hidden traits."""

    settings_type = SyntheticSettings

    @property
    def _rig(self) -> Rig:
        """The simulated machine that records this study's scans."""
        return Rig(self.seed, self.settings.path_mm)

    @cached_property
    def conditions(self) -> list[Condition]:
        """Every combination of the settings' directions, speeds and forces, sorted."""
        grid = itertools.product(self.settings.directions, self.settings.speeds, self.settings.forces)
        return sorted({Condition(*values) for values in grid})

    @cached_property
    def layout(self) -> Layout:
        """The modalities, queries and two repeats that every surface has."""
        return grid_layout(self.conditions, _REPEATS)

    @cached_property
    def listed(self) -> pl.DataFrame:
        """The generated surfaces, with their categories, groups and splits."""
        names = [str(number) for number in range(self.settings.surfaces)]
        rows = pl.DataFrame({"entity": names, "category": [f"synthetic-{int(n) % CATEGORIES}" for n in names]})
        return settle_entities(read_entities_table(rows, "the surfaces", {}), names, self.seed, self.settings.shares)

    def inventory(self, scheduler: Scheduler) -> Inventory[SubstitutionProtocol]:
        """Settle the protocol and describe the parts, without generating any scan."""
        protocol = self.protocol = self.settled()
        counts, parts = self.counts(), self.needs_by_part()
        sealed = recordings_of(parts["test_evidence"] + parts["test_responses"])
        items = [f"haptic|{self.seed}|{modality}|{scan.stem}" for modality, scan in sealed]
        samples = sum(
            LOGGED_HZ * (self.settings.path_mm / scan.condition.speed + 2 * PAUSE_S)
            for _, scan in recordings_of(itertools.chain(*parts.values()))
        )
        return Inventory(
            identity={"generator": VERSION},
            protocol=protocol,
            counts=counts,
            fingerprints=fingerprints(items),
            cost=self.cost_with(_SECONDS_A_SAMPLE * samples, _BYTES_A_SAMPLE * samples),
            all_seen=protocol.folds is not None,
            notes=[
                "The recordings are synthetic: they exercise the pipeline, and say nothing of real sensors.",
                *self.split_notes(),
            ],
        )

    def extracted(self, needs: Sequence[Need], scheduler: Scheduler) -> Iterable[Bundle]:
        """Generate each need's scans and compute their features, or take those from the cache."""
        batches = [_SyntheticBatch(self._rig, need, self.settings) for need in needs]
        return scheduler.map(_RECORD, batches, "Recording synthetic scans")

    def export(self, folder: Path) -> dict[str, Json]:
        """Write every scan and the table of surfaces, and return the `[source]` table that reads them.

        The whole grid is written, so that the exported study can choose other panels or repeats.
        """
        for values in itertools.product(self.entities["entity"], self.conditions, _REPEATS):
            for sensor in SUFFIXES:
                path = _file_path(folder / "synthetic-recordings", sensor, Scan(*values))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._rig.record(sensor, Scan(*values)))
        write_file(folder / "surfaces.csv", self.entities.select("entity", "category", "split").write_csv())
        shared = self.settings.model_dump(mode="json", include=set(ScanSettings.model_fields) - {"kind"})
        return {"kind": "haptic", "path": "synthetic-recordings", "entities": "surfaces.csv", **shared}


def _file_path(root: Path, sensor: str, scan: Scan) -> Path:
    """The path under `root` at which the Cluster Haptic layout keeps a sensor's file of a scan."""
    return root / "sensor_data" / sensor / scan.surface / f"{scan.stem}.{SUFFIXES[sensor]}"


@dataclass(frozen=True)
class _SyntheticBatch:
    """Scans that one task both generates and reduces to features, so that its worker needs no shared disk."""

    rig: Rig
    need: Need
    settings: SignalSettings

    def key(self) -> Json:
        """The cache key of the batch: the generator, the scans, and the settings that affect their features."""
        modality, scans = self.need
        stems = [scan.stem for scan in scans]
        rig = json_digest([VERSION, self.rig.seed, self.rig.path_mm])[:16]
        return [EXTRACT.name, rig, modality, stems, self.settings.deciding(modality)]

    def run(self, scheduler: Scheduler) -> Bundle:
        """Write the scans' files to a temporary folder, and extract their features as from recorded ones."""

        def recorded(sensor: str, scan: Scan) -> Recording:
            """Simulate one sensor's recording of a scan, write it to a file, and return its place and digest."""
            path = _file_path(Path(folder), sensor, scan)
            content = self.rig.record(sensor, scan)
            write_file(path, content)
            return Recording(Member(f"{sensor}/{path.name}", str(path)), content_digest(content))

        modality, scans = self.need
        with TemporaryDirectory() as folder:
            files = [(recorded("position", scan), recorded(modality, scan)) for scan in scans]
            return extract(Batch(modality, files, self.settings), scheduler)


_RECORD = Task("haptic-synthetic-2", _SyntheticBatch.run, _SyntheticBatch.key)
