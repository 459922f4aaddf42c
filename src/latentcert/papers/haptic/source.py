"""The substitution source `haptic`: recordings in the Cluster Haptic layout, from a folder or a zip."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal

import polars as pl

from latentcert.checks.arrays import Bundle, Json
from latentcert.errors import InputError, listed
from latentcert.inputs.fingerprints import fingerprints
from latentcert.inputs.renaming import require_named_columns
from latentcert.inputs.source import Inventory, TableSettings
from latentcert.inputs.splits import read_entities_table, settle_entities, with_sessions
from latentcert.inputs.tables.cells import normalise
from latentcert.inputs.tables.table import Table
from latentcert.papers.haptic.decoding import as_file, log_renames
from latentcert.papers.haptic.features import CHECK, EXTRACT, Batch, Recording, hash_members, refuse
from latentcert.papers.haptic.files import Catalogue, Condition, Scan, read_catalogue
from latentcert.papers.haptic.scanned import Need, ScannedSource, ScanSettings, grid_layout, recordings_of
from latentcert.stored.digests import json_digest, table_digest
from latentcert.substitution.parts import Layout
from latentcert.substitution.settings import SubstitutionProtocol
from latentcert.workers.scheduler import Scheduler

_SECONDS_A_RECORDING = 0.01
_HOW_TO_GET = (
    "Download the Cluster Haptic Texture Dataset, version 5 (15 GB), from "
    "https://doi.org/10.6084/m9.figshare.29438288.v5 and add --set source.path=THE_ZIP_OR_FOLDER. "
    "The preset haptic-synthetic needs no download."
)


class HapticSettings(ScanSettings, TableSettings):
    """Scans of surfaces by a machine that logs position, acceleration and sound."""

    paths = ("path", "entities")

    path: str | None = None
    """The folder or the zip that holds `sensor_data`."""
    entities: str | None = None
    """A table with `entity` and any of `category`, `session`, `group`, `split`. Default: the data's texture list."""
    missing: Literal["error", "drop"] = "error"
    """What to do with a surface that lacks a recording which the study uses, or has one that cannot be used."""
    audio_folder: str = "audio"
    """The folder with the sound: `audio` is noise-cancelled, `raw_audio` is not."""


class Haptic(ScannedSource[HapticSettings]):
    """A substitution source that reads recorded scans of surfaces from a folder or a zip."""

    settings_type = HapticSettings
    exportable = False
    _hashed: dict[tuple[str, Scan], Recording]
    _faulty: Collection[str] = ()

    @cached_property
    def _catalogue(self) -> Catalogue:
        """The files found at `source.path`. If there is nothing, the error says how to get the data set."""
        if self.settings.path is None:
            raise InputError(f"source.path is not set. {_HOW_TO_GET}")
        if not (path := Path(self.settings.path)).exists():
            raise InputError(f"source.path is {path}, but nothing is there. Check the path. {_HOW_TO_GET}")
        return read_catalogue(path, self.settings.audio_folder)

    @cached_property
    def _recorded(self) -> set[Scan]:
        """Every scan that has a file from any sensor, so that the lack of its other files is noticed."""
        return set(chain(*self._catalogue.files.values()))

    @cached_property
    def conditions(self) -> list[Condition]:
        """The combinations of direction, speed and force that the files' names show, sorted."""
        return sorted({scan.condition for scan in self._recorded})

    @cached_property
    def layout(self) -> Layout:
        """The modalities, queries and repeats that the files' names show."""
        return grid_layout(self.conditions, {scan.repeat for scan in self._recorded})

    @cached_property
    def _table(self) -> Table | None:
        """The table of surfaces: `source.entities`, or else the data set's texture list, or else None."""
        columns = {"texture_id": "entity", **self.settings.renamed}
        if self.settings.entities is not None:
            return read_entities_table(*self.locate(self.settings.entities), columns, self.settings.encoding)
        if member := self._catalogue.texture_list:
            with as_file(member.read(), member.name) as path:
                return read_entities_table(path, member.name, columns, self.settings.encoding)
        return None

    @cached_property
    def listed(self) -> pl.DataFrame:
        """The surfaces, with their categories, groups and splits, before any is dropped."""
        table, surfaces = self._table, {scan.surface for scan in self._recorded}
        of_logs = log_renames(self.settings.columns)
        require_named_columns({a: b for a, b in self.settings.columns.items() if normalise(a) not in of_logs}, [table])
        if table is not None and self.settings.entities is None:
            # The data set's own list names every surface, however few of them were downloaded.
            kept = table.text("entity").is_in(surfaces).fill_null(False)
            table = replace(table, cells=table.cells.filter(kept), rows=table.rows[kept.to_numpy()])
        rows = settle_entities(table, surfaces, self.seed, self.settings.shares)
        return with_sessions(rows, table)

    @property
    def dropped(self) -> Collection[str]:
        """The surfaces that are left out because a recording of theirs is missing or unusable."""
        return self._faulty

    def holds(self, modality: str, scan: Scan) -> bool:
        """Whether a scan has both a file in this modality and a position log."""
        return scan in self._catalogue.files[modality] and scan in self._catalogue.files["position"]

    def inventory(self, scheduler: Scheduler) -> Inventory[SubstitutionProtocol]:
        """Hash and check every recording that the study needs, and describe the parts. No feature is computed."""
        protocol = self.protocol = self.settled()
        self.counts()
        faults = [*self.lost_trials(), *self._hash_and_check(list(chain(*self.needs_by_part().values())), scheduler)]
        if self.settings.missing == "error":
            refuse(fault for _, fault in faults)
        self._faulty = {surface for surface, _ in faults}
        self._hashed = {key: file for key, file in self._hashed.items() if key[1].surface not in self._faulty}
        counts, parts = self.counts(), self.needs_by_part()
        needs = list(chain(*parts.values()))
        digests = {f"{sensor}/{scan.stem}": file.digest for (sensor, scan), file in self._hashed.items()}
        sealed = recordings_of(parts["test_evidence"] + parts["test_responses"])
        unsessioned = self.entities.drop("session", strict=False)
        identity: dict[str, Json] = {"recordings": json_digest(digests), "entities": table_digest(unsessioned)}
        if "session" in self.entities.columns:
            identity["sessions"] = table_digest(self.entities.select("session"))
        # A log is hashed as a file, which does not show which of its columns were read.
        if renames := log_renames(self.settings.renamed):
            identity["columns"] = json_digest(renames)
        return Inventory(
            identity=identity,
            protocol=protocol,
            counts=counts,
            fingerprints=fingerprints(self._hashed[key].digest for key in sealed),
            cost=self.cost_with(_SECONDS_A_RECORDING * sum(len(need.scans) for need in needs)),
            all_seen=protocol.folds is not None,
            notes=[*self._notes(), *self.split_notes()],
            methods=self.dropped_sentence(),
        )

    def extracted(self, needs: Sequence[Need], scheduler: Scheduler) -> Iterable[Bundle]:
        """Compute each need's features from its files, or take them from the cache."""
        return scheduler.map(EXTRACT, [self._batch(need) for need in needs], "Extracting features")

    def _hash_and_check(self, needs: Sequence[Need], scheduler: Scheduler) -> list[tuple[str, str]]:
        """Hash and check the needed files, keep their hashes, and return (surface, message) for each fault.

        Sealed recordings are checked too: a fault found after the unsealing would cost the first look.
        """
        files, folders = self._catalogue.files, {"audio": self.settings.audio_folder}
        wanted = {(sensor, scan) for modality, scan in recordings_of(needs) for sensor in (modality, "position")}
        members, faults = {}, []
        for sensor, scan in sorted(wanted):
            if scan in files[sensor]:
                members[sensor, scan] = files[sensor][scan]
            else:
                faults.append((scan.surface, f"{folders.get(sensor, sensor)}/{scan.stem} is missing."))
        hashed, unreadable = hash_members(list(members.values()), scheduler)
        self._hashed = {key: hashed[member] for key, member in members.items() if member in hashed}
        faults += [(scan.surface, unreadable[member]) for (_, scan), member in members.items() if member in unreadable]
        checks = scheduler.map(CHECK, [self._batch(need) for need in needs], "Checking recordings")
        for need, check in zip(needs, checks, strict=True):
            faults += [(need.scans[0].surface, fault) for fault in check.facts["faults"]]
        return faults

    def _batch(self, need: Need) -> Batch:
        """The task's input for a need: those of its scans whose position log and recording were both hashed."""
        pairs = [[self._hashed.get((sensor, scan)) for sensor in ("position", need.modality)] for scan in need.scans]
        whole = [(position, recording) for position, recording in pairs if position and recording]
        return Batch(need.modality, whole, self.settings, self.settings.renamed, self.settings.encoding)

    def _notes(self) -> list[str]:
        """The certificate's notes on the table of surfaces: that there is none, or that it lists unrecorded ones."""
        if self._table is None:
            return [
                "The recordings have no texture list, so the split is not balanced by category. "
                "Give the categories in source.entities."
            ]
        unrecorded = sorted(set(self._table.text("entity").drop_nulls()) - set(self.listed["entity"]))
        if unrecorded:
            return [f"{self._table.name} lists {listed(unrecorded)}, of which there is no recording."]
        return []
