"""What recorded and synthetic scans share: their settings, their grid of conditions, and extracting features."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Annotated, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from latentcert.checks.arrays import Bundle, Floats, Json
from latentcert.errors import InputError
from latentcert.inputs.source import Shares
from latentcert.inputs.splits import SHARES
from latentcert.method import Cost
from latentcert.papers.haptic.files import MODALITIES, Condition, Member, Scan, read_log, with_axis_panels
from latentcert.papers.haptic.signals import (
    AccelCut,
    AccelSettings,
    AudioCut,
    AudioSettings,
    cut_accel,
    cut_audio,
    find_stroke,
    in_order,
)
from latentcert.stored.digests import content_digest
from latentcert.study import SourceSettings
from latentcert.substitution.parts import PARTS, MeasuredSource, Request
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler, Task


class SignalSettings(AudioSettings, AccelSettings):
    """How a recording becomes features."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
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
        """The settings that can change this modality's features."""
        fields = (AccelSettings if modality == "accel" else AudioSettings).model_fields
        return self.model_dump(mode="json", include=set(fields))

    def width(self, modality: str) -> int:
        return 3 * self.spatial_bins if modality == "accel" else self.audio_bands


class ScanSettings(SignalSettings, SourceSettings):
    """A source of scans."""

    reference: Annotated[list[float], Field(min_length=3, max_length=3)] = [0.0, 40.0, 500.0]
    """Direction, speed and force of the reference scan. It and its single changes make the panels."""
    shares: Shares = list(SHARES)
    """The proportions of train, dev and test surfaces in each category."""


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

S = TypeVar("S", bound=ScanSettings)


class Need(NamedTuple):
    """A task's worth of one surface's scans."""

    modality: str
    scans: Sequence[Scan]


class ScannedSource(MeasuredSource[S]):
    @property
    @abstractmethod
    def conditions(self) -> list[Condition]: ...

    @abstractmethod
    def extracted(self, needs: Sequence[Need], scheduler: Scheduler) -> Iterable[Bundle]:
        """For each need, what `batches.extract` gives."""

    def holds(self, modality: str, scan: Scan) -> bool:
        """Whether a scan that the study can do without is there."""
        return True

    def settled(self) -> SubstitutionProtocol:
        return self._settled(with_axis_panels(self.protocol, self.conditions, self.settings.reference))

    def needs_by_part(self) -> dict[str, list[Need]]:
        return {part: self._needs(self.members(part)["entity"], self.requests(part)) for part in PARTS}

    def lost_trials(self) -> Iterator[tuple[str, str]]:
        """Each surface that has a query in none of a list of repeats, with the fault in words."""
        for part in PARTS:
            for name, same in groupby(self.requests(part), attrgetter("name")):
                if len(requests := list(same)) == 1 or name == "repeated":
                    continue
                for surface, modality in ((each, requests[0].modality) for each in self.members(part)["entity"]):
                    for scans in zip(*(self._scans(surface, request) for request in requests), strict=True):
                        if not any(self.holds(modality, scan) for scan in scans):
                            yield (
                                surface,
                                f"{modality}/{scans[0].stem} is missing, as is each other repeat of its list.",
                            )

    def measure(self, entities: Sequence[str], requests: Sequence[Request], scheduler: Scheduler) -> list[Floats]:
        needs, faults = self._needs(entities, requests), []
        found: dict[tuple[str, Scan], Floats] = {}
        for need, result in zip(needs, self.extracted(needs, scheduler), strict=True):
            rows = zip(need.scans, result.arrays["features"], strict=True)
            found |= {(need.modality, scan): row for scan, row in rows}
            faults += result.facts["faults"]
        refuse(faults)
        arrays = []
        for request in requests:
            absent = np.full(self.settings.width(request.modality), np.nan)
            keys = [[(request.modality, scan) for scan in self._scans(name, request)] for name in entities]
            arrays.append(np.array([[found.get(key, absent) for key in row] for row in keys]))
        return arrays

    def cost_with(self, seconds: float, disk_bytes: float = 0.0) -> Cost:
        """Of fitting and scoring, and so much for the recordings."""
        fitting = self.cost({modality: self.settings.width(modality) for modality in MODALITIES})
        return Cost(fitting.seconds + seconds, fitting.memory_bytes, fitting.disk_bytes + disk_bytes)

    def _needs(self, surfaces: Iterable[str], requests: Sequence[Request]) -> list[Need]:
        needs = []
        for surface in surfaces:
            for request in requests:
                scans = self._scans(surface, request)
                if request.optional:
                    scans = [scan for scan in scans if self.holds(request.modality, scan)]
                needs += [Need(request.modality, batch) for batch in in_batches(scans)]
        return needs

    def _scans(self, surface: str, request: Request) -> list[Scan]:
        return [Scan(surface, self._by_query[query], request.repeat) for query in request.queries]

    @cached_property
    def _by_query(self) -> dict[str, Condition]:
        return {condition.query: condition for condition in self.conditions}


def recordings_of(needs: Iterable[Need]) -> Iterator[tuple[str, Scan]]:
    for need in needs:
        for scan in need.scans:
            yield need.modality, scan
