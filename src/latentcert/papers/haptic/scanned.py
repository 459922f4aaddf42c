"""The base of both haptic sources: which scans each part of a study needs, and their features as arrays."""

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


class ScanSettings(SignalSettings, SourceSettings):
    """The settings that recorded and synthetic haptic scans share."""

    reference: Annotated[list[float], Field(min_length=3, max_length=3)] = [0.0, 40.0, 500.0]
    """Direction, speed and force of the reference scan. It and its single changes make the panels."""
    shares: Shares = list(SHARES)
    """The proportions of train, dev and test surfaces in each category."""


S = TypeVar("S", bound=ScanSettings)


class Need(NamedTuple):
    """A few scans of one surface in one modality, whose features one task computes."""

    modality: str
    scans: Sequence[Scan]


class ScannedSource(MeasuredSource[S]):
    """A substitution source whose entities are surfaces, and whose queries are conditions of stroking them."""

    @property
    @abstractmethod
    def conditions(self) -> list[Condition]:
        """The combinations of direction, speed and force at which surfaces are scanned, sorted."""

    @abstractmethod
    def extracted(self, needs: Sequence[Need], scheduler: Scheduler) -> Iterable[Bundle]:
        """For each need, a bundle with its scans' `features` and the `faults` of unusable ones."""

    def holds(self, modality: str, scan: Scan) -> bool:
        """Whether a scan was recorded in a modality. Only scans that the study can do without are asked about."""
        return True

    def settled(self) -> SubstitutionProtocol:
        """The protocol with its defaults filled in, and panels chosen around the reference scan."""
        return self._settled(with_axis_panels(self.protocol, self.conditions, self.settings.reference))

    def needs_by_part(self) -> dict[str, list[Need]]:
        """The scans that each part of the study needs, in batches."""
        return {part: self._needs(self.members(part)["entity"], self.requests(part)) for part in PARTS}

    def lost_trials(self) -> Iterator[tuple[str, str]]:
        """Yield (surface, message) wherever a query was recorded in none of a list of repeats."""
        for part in PARTS:
            for name, group in groupby(self.requests(part), attrgetter("name")):
                repeats = list(group)
                if len(repeats) == 1 or name == "repeated":
                    continue
                modality = repeats[0].modality
                for surface in self.members(part)["entity"]:
                    for scans in zip(*(self._scans(surface, request) for request in repeats), strict=True):
                        if not any(self.holds(modality, scan) for scan in scans):
                            fault = f"{modality}/{scans[0].stem} is missing, as is each other repeat of its list."
                            yield surface, fault

    def measure(self, entities: Sequence[str], requests: Sequence[Request], scheduler: Scheduler) -> list[Floats]:
        """The features for each request, as (surfaces, queries, features), with NaN for an absent scan."""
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
        """Estimate the study's cost: fitting and scoring, plus the given time and disk for the recordings."""
        fitting = self.cost({modality: self.settings.width(modality) for modality in MODALITIES})
        return Cost(fitting.seconds + seconds, fitting.memory_bytes, fitting.disk_bytes + disk_bytes)

    def _needs(self, surfaces: Iterable[str], requests: Sequence[Request]) -> list[Need]:
        """Batch the scans that some requests ask of some surfaces, leaving out optional ones that are absent."""
        needs = []
        for surface in surfaces:
            for request in requests:
                scans = self._scans(surface, request)
                if request.optional:
                    scans = [scan for scan in scans if self.holds(request.modality, scan)]
                needs += [Need(request.modality, batch) for batch in in_batches(scans)]
        return needs

    def _scans(self, surface: str, request: Request) -> list[Scan]:
        """The scans of one surface that a request asks for, in the order of its queries."""
        return [Scan(surface, self._by_query[query], request.repeat) for query in request.queries]

    @cached_property
    def _by_query(self) -> dict[str, Condition]:
        """Each condition, under its name as a query."""
        return {condition.query: condition for condition in self.conditions}


def grid_layout(conditions: Collection[Condition], repeats: Collection[int]) -> Layout:
    """The layout of measurements in which both modalities are recorded at every condition and repeat."""
    return Layout(list(MODALITIES), sorted(condition.query for condition in conditions), sorted(repeats))


def with_axis_panels(
    protocol: SubstitutionProtocol, conditions: Collection[Condition], reference: Sequence[float]
) -> SubstitutionProtocol:
    """Give the protocol two panels, unless it has some, from the reference and the conditions one change from it.

    Those conditions go to the two panels alternately.
    """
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


def recordings_of(needs: Iterable[Need]) -> Iterator[tuple[str, Scan]]:
    """Yield the modality and the scan of every recording in some needs."""
    for need in needs:
        for scan in need.scans:
            yield need.modality, scan
