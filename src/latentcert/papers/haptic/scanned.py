"""Scanned."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
from pydantic import Field

from latentcert.checks.arrays import Bundle, Floats
from latentcert.errors import InputError, listed
from latentcert.inputs.source import Shares
from latentcert.inputs.splits import SHARES
from latentcert.method import Cost
from latentcert.papers.haptic.features import in_batches, refuse
from latentcert.papers.haptic.files import Condition, Scan
from latentcert.papers.haptic.signals import SignalSettings
from latentcert.study import SourceSettings
from latentcert.substitution.parts import PARTS, Layout, MeasuredSource, Request
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler

MODALITIES = ("accel", "audio")


def grid_layout(conditions: Collection[Condition], repeats: Collection[int]) -> Layout:
    return Layout(list(MODALITIES), sorted(condition.query for condition in conditions), sorted(repeats))


def with_axis_panels(
    protocol: SubstitutionProtocol, conditions: Collection[Condition], reference: Sequence[float]
) -> SubstitutionProtocol:
    """Unless the study names panels, the reference and its single changes go to the two alternately."""
    if protocol.panels is not None:
        return protocol
    centre = Condition(*reference)
    if centre not in conditions:
        known = listed([", ".join(f"{value:g}" for value in condition) for condition in sorted(conditions)])
        raise InputError(
            f"source.reference is [{', '.join(f'{value:g}' for value in centre)}], but no scan has that "
            f"direction, speed and force. Choose one of {known}."
        )
    axis = [
        condition.query
        for condition in sorted(conditions)
        if sum(ours != theirs for ours, theirs in zip(condition, centre, strict=True)) <= 1
    ]
    if len(axis) < 2:
        raise InputError(
            f'No scan differs from the reference "{centre.query}" in just one of direction, speed and force. '
            "Choose another source.reference, or list protocol.panels."
        )
    return protocol.model_copy(update={"panels": [axis[0::2], axis[1::2]]})


class ScanSettings(SignalSettings, SourceSettings):
    """A source of scans."""

    reference: Annotated[list[float], Field(min_length=3, max_length=3)] = [0.0, 40.0, 500.0]
    """Direction, speed and force of the reference scan. It and its single changes make the panels."""
    shares: Shares = list(SHARES)
    """The proportions of train, dev and test surfaces in each category."""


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
