"""Synthetic scans, written as files in the Cluster Haptic layout and read back like recorded ones."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import polars as pl
from pydantic import Field

from latentcert.builtin.haptic.batches import EXTRACT, Batch, Recording, extract
from latentcert.builtin.haptic.grid import Condition, Scan, grid_layout
from latentcert.builtin.haptic.members import Member
from latentcert.builtin.haptic.rig import CATEGORIES, LOGGED_HZ, PAUSE_S, SUFFIXES, VERSION, Rig
from latentcert.builtin.haptic.scanned import Need, ScannedSource, recordings_of
from latentcert.builtin.haptic.settings import Amount, ScanSettings, SignalSettings
from latentcert.schema.base import Json
from latentcert.schema.bundle import Bundle
from latentcert.sources.base import Inventory
from latentcert.sources.entities import read_entities_table, settle_entities
from latentcert.sources.measured import Layout
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.work.digests import content_digest, fingerprints, json_digest
from latentcert.work.scheduler import Scheduler, Task
from latentcert.work.storage import write_file

_REPEATS = (0, 1)
_SECONDS_A_SAMPLE, _BYTES_A_SAMPLE = 1.5e-6, 30


class SyntheticSettings(ScanSettings):
    """Generated surfaces, each with three traits that both sensors feel."""

    surfaces: int = Field(default=50, ge=8, le=10_000)
    """How many there are, in four categories."""
    directions: Annotated[list[Annotated[int, Field(ge=0, lt=360)]], Field(min_length=1)] = [0, 45, 90]
    """In degrees."""
    speeds: Annotated[list[Annotated[int, Field(ge=5, le=100)]], Field(min_length=1)] = [40, 50, 60]
    """In mm/s."""
    forces: Annotated[list[Annotated[int, Field(ge=1, le=10_000)]], Field(min_length=1)] = [500, 1000]
    """In mN."""
    path_mm: float = Field(default=18.0, ge=1, le=200)
    """The length of a stroke. The real machine's is 90."""
    window_mm: Amount = 4.0
    """The length of a Welch window along the path."""
    hop_mm: Amount = 2.0
    """The step from one window to the next."""


@dataclass(frozen=True)
class _Order:
    """Scans to record and reduce. One task does both, so its worker needs no shared disk."""

    rig: Rig
    need: Need
    settings: SignalSettings

    def key(self) -> Json:
        modality, scans = self.need
        stems = [scan.stem for scan in scans]
        return [EXTRACT.name, _name(self.rig), modality, stems, self.settings.deciding(modality)]

    def run(self, scheduler: Scheduler) -> Bundle:
        def recorded(sensor: str, scan: Scan) -> Recording:
            path = _place(Path(folder), sensor, scan)
            content = self.rig.record(sensor, scan)
            write_file(path, content)
            return Recording(Member(f"{sensor}/{path.name}", str(path)), content_digest(content))

        modality, scans = self.need
        with TemporaryDirectory() as folder:
            files = [(recorded("position", scan), recorded(modality, scan)) for scan in scans]
            return extract(Batch(modality, files, self.settings), scheduler)


_RECORD = Task("haptic-synthetic-1", _Order.run, _Order.key)


class SyntheticHaptic(ScannedSource[SyntheticSettings]):
    settings_type = SyntheticSettings

    @property
    def _rig(self) -> Rig:
        return Rig(self.seed, self.settings.path_mm)

    @cached_property
    def conditions(self) -> list[Condition]:
        grid = itertools.product(self.settings.directions, self.settings.speeds, self.settings.forces)
        return sorted({Condition(*values) for values in grid})

    @cached_property
    def layout(self) -> Layout:
        return grid_layout(self.conditions, _REPEATS)

    @cached_property
    def listed(self) -> pl.DataFrame:
        names = [str(number) for number in range(self.settings.surfaces)]
        rows = pl.DataFrame({"entity": names, "category": [f"synthetic-{int(n) % CATEGORIES}" for n in names]})
        return settle_entities(read_entities_table(rows, "the surfaces", {}), names, self.seed, self.settings.shares)

    def inventory(self, scheduler: Scheduler) -> Inventory[SubstitutionProtocol]:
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
        orders = [_Order(self._rig, need, self.settings) for need in needs]
        return scheduler.map(_RECORD, orders, "Recording synthetic scans")

    def export(self, folder: Path) -> dict[str, Json]:
        """The whole grid, so that the exported study can choose other panels or repeats."""
        for values in itertools.product(self.entities["entity"], self.conditions, _REPEATS):
            for sensor in SUFFIXES:
                path = _place(folder / "synthetic-recordings", sensor, Scan(*values))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._rig.record(sensor, Scan(*values)))
        write_file(folder / "surfaces.csv", self.entities.select("entity", "category", "split").write_csv())
        shared = self.settings.model_dump(mode="json", include=set(ScanSettings.model_fields) - {"kind"})
        return {"kind": "haptic", "path": "synthetic-recordings", "entities": "surfaces.csv", **shared}


def _name(rig: Rig) -> str:
    return json_digest([VERSION, rig.seed, rig.path_mm])[:16]


def _place(root: Path, sensor: str, scan: Scan) -> Path:
    return root / "sensor_data" / sensor / scan.surface / f"{scan.stem}.{SUFFIXES[sensor]}"
