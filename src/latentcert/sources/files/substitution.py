"""A substitution dataset from a table or an array for each modality."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.schema.base import Array, Floats
from latentcert.schema.errors import InputError, listed, suggestion
from latentcert.sources.base import FITTED, Inventory, OwnCode
from latentcert.sources.entities import read_entities_table, settle_entities
from latentcert.sources.files.measurements import Measurements, read_measurements
from latentcert.sources.files.regressors import OwnRegressors, answers_digest
from latentcert.sources.files.settings import TableSettings
from latentcert.sources.fingerprints import name_fingerprints, unshared
from latentcert.sources.measured import PARTS, Layout, MeasuredSource, Request
from latentcert.substitution.settings import SubstitutionCell, SubstitutionProtocol
from latentcert.work.digests import array_digest, bundle_digest, fingerprints, row_fingerprints
from latentcert.work.scheduler import Scheduler

_HOLES_SHOWN = 50


class SubstitutionFilesSettings(TableSettings):
    """Measurements of the same entities and queries by two or more sensors."""

    paths = ("modalities", "entities", "compilers")

    modalities: dict[str, str] = Field(min_length=2, max_length=32)
    """Name → a table (`entity`, `query`, optional `repeat`, features) or an array in that order."""
    entities: str | None = None
    """A table with `entity` and any of `category`, `group` and `split`."""
    missing: Literal["error", "drop"] = "error"
    """What to do with an entity that lacks a measurement."""
    compilers: dict[str, str] = {}
    """Name → a scikit-learn regressor in place of kernel ridge. Only `certify_substitution` can give one."""


class SubstitutionFiles(MeasuredSource[SubstitutionFilesSettings]):
    settings_type = SubstitutionFilesSettings
    exportable = False
    own_code = OwnCode("compiler", {FITTED: "own/*", "test_evidence": "own/*"})

    @cached_property
    def _modalities(self) -> dict[str, Measurements]:
        return {
            name: read_measurements(*self.locate(setting), self.settings.renamed, self.settings.encoding)
            for name, setting in self.settings.modalities.items()
        }

    @cached_property
    def layout(self) -> Layout:
        first = next(iter(self._modalities.values()))
        queries = sorted({query for measured in self._modalities.values() for query in measured.queries})
        return Layout(
            list(self._modalities), queries, self._modalities.get(self.protocol.response or "", first).repeats
        )

    @cached_property
    def _listed(self) -> pl.DataFrame:
        setting = self.settings.entities
        table = (
            read_entities_table(*self.locate(setting), self.settings.renamed, self.settings.encoding)
            if setting
            else None
        )
        return settle_entities(table, {name for m in self._modalities.values() for name in m.entities}, self.seed)

    @cached_property
    def _holes(self) -> list[tuple[str, str]]:
        names = self._listed["entity"].to_list()
        return [
            hole
            for measured in self._modalities.values()
            for hole in measured.holes(names, self.layout.queries).items()
        ]

    @cached_property
    def entities(self) -> pl.DataFrame:
        if self._holes and self.settings.missing == "error":
            lines = [text for _, text in self._holes[:_HOLES_SHOWN]]
            more = f"There are {len(self._holes) - len(lines):,} more. " if len(self._holes) > len(lines) else ""
            raise InputError(
                "\n".join([*lines, f'{more}Add what is missing, or set missing = "drop" to leave those entities out.'])
            )
        return self._listed.filter(~pl.col("entity").is_in([name for name, _ in self._holes]))

    def measure(self, entities: Sequence[str], requests: Sequence[Request], scheduler: Scheduler) -> list[Floats]:
        for request in requests:
            measured = self._modalities[request.modality]
            if request.repeat not in measured.repeats:
                raise InputError(
                    f"{measured.name} has no repeat {request.repeat}; it has {measured.repeats}. "
                    "Set protocol.evidence_repeat and protocol.response_repeat to ones that it has."
                )
        return [self._modalities[r.modality].take(entities, r.queries, r.repeat) for r in requests]

    def live_model(self) -> OwnRegressors | None:
        for name in self.settings.compilers.keys() - self.settings.modalities.keys():
            raise InputError(
                f'A compiler is given for "{name}", which is no modality. {suggestion(name, self.settings.modalities)}'
            )
        regressors = {name: self.locate(setting)[0] for name, setting in self.settings.compilers.items()}
        return OwnRegressors(regressors) if regressors else None

    def sampled_answers(self, cell: SubstitutionCell, scheduler: Scheduler) -> str | None:
        if cell.live_model is None:
            return None
        return answers_digest(cell, self.load("train", scheduler), self.load("dev", scheduler))

    def _refuse_copies(self) -> None:
        """An entity that copies one in another split, or a feature that two sensors share, would pass by itself."""
        names, queries = self.entities["entity"].to_list(), self.layout.queries
        values = {name: m.take(names, queries, m.repeats[0]) for name, m in self._modalities.items()}
        prints = np.bitwise_xor.reduce(
            [row_fingerprints(each) * np.uint64(2 * i + 1) for i, each in enumerate(values.values())]
        )
        rows = self.entities.with_columns(content=prints)
        copies = rows.filter(pl.col("split").n_unique().over("content") > 1).sort("content", "entity")["entity"]
        if len(copies) and len(np.unique(prints)) > 1:
            raise InputError(
                f"Entities in different splits have the very same measurements: {listed(copies.to_list(), 20)}. "
                "Remove the copies, or give them one group in the entities table."
            )
        owners: dict[str, str] = {}
        for name, each in values.items():
            for column in np.flatnonzero(np.ptp(each, axis=0).any(axis=0)).tolist():
                if (owner := owners.setdefault(array_digest(each[:, :, column]), name)) != name:
                    raise InputError(
                        f"{self._modalities[name].name}: {self._modalities[name].feature(column)} is also in "
                        f"{self._modalities[owner].name}, value for value, so it is no measurement of this sensor. "
                        "Remove it; a row number or an id is the usual cause."
                    )

    def _fingerprints(self, test: Sequence[str]) -> Array:
        queries, others = self.layout.queries, sorted(set(self.entities["entity"]) - set(test))
        named = fingerprints(f"{entity}|{query}" for entity in test for query in queries)
        prints = [name_fingerprints(test, queries)]
        for measured in self._modalities.values():
            for repeat in measured.repeats:
                seen, known = (measured.take(entities, queries, repeat) for entities in (test, others))
                singly, known_singly = (values.reshape(-1, values.shape[2]) for values in (seen, known))
                # With a few features, different measurements are often equal, so the names count too.
                prints.append((row_fingerprints(singly) ^ named)[unshared(singly, known_singly)])
                prints.append(row_fingerprints(seen)[unshared(seen, known)])
        return np.concatenate(prints)

    def inventory(self, scheduler: Scheduler) -> Inventory[SubstitutionProtocol]:
        notes = [note for each in self._modalities.values() for note in each.notes("plain_features" in self.reads)]
        self.protocol = self.layout.settle(self.protocol, self.seed)
        counts, own = self.counts(), self.live_model()
        parts = {part: self.load(part, scheduler) for part in PARTS}
        self._refuse_copies()
        dropped = sorted({name for name, _ in self._holes})
        notes += (
            [f"{len(dropped)} entities lack a measurement and are dropped: {listed(dropped, 20)}."] if dropped else []
        )
        return Inventory(
            identity={"compilers": own and own.identity()},
            protocol=self.protocol,
            counts=counts,
            fingerprints=self._fingerprints(self.entities.filter(split="test")["entity"].to_list()),
            cost=self.cost({name: m.values.shape[3] for name, m in self._modalities.items()}),
            part_digests={name: bundle_digest(part) for name, part in parts.items()},
            notes=notes,
        )
