"""Hashing, checking and extracting recordings as tasks: a few scans each, one in memory at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from latentcert.builtin.haptic.clock import in_order
from latentcert.builtin.haptic.decoding import read_log
from latentcert.builtin.haptic.members import Member
from latentcert.builtin.haptic.scans import AccelCut, AudioCut, cut_accel, cut_audio
from latentcert.builtin.haptic.settings import SignalSettings
from latentcert.builtin.haptic.stroke import find_stroke
from latentcert.schema.base import Json
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError
from latentcert.work.digests import content_digest
from latentcert.work.scheduler import Scheduler, Task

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
