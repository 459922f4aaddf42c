"""The `files` source of a substitution study: a table or an array for each modality, checked for copies."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Array, Bundle, Floats, Json
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError, listed, suggestion
from latentcert.inputs.encoders import SPECTRUM
from latentcert.inputs.fingerprints import fingerprints, name_fingerprints, row_fingerprints, unshared
from latentcert.inputs.measurements import EMBEDDING, Measurements, is_whole, mean_of_present, read_measurements
from latentcert.inputs.renaming import require_named_columns
from latentcert.inputs.source import FITTED, IN_MEMORY, Inventory, OwnCode, TableSettings
from latentcert.inputs.splits import (
    entities_notes,
    lacking_labels,
    read_entities_table,
    settle_entities,
    with_labels,
    with_sessions,
)
from latentcert.inputs.tables.table import Table
from latentcert.method import OPEN_PARTS, Parts
from latentcert.stored.digests import bundle_digest
from latentcert.substitution.own_compilers import OwnRegressors, sampled_coordinates
from latentcert.substitution.parts import PARTS, Layout, MeasuredSource, Request, write_measurements
from latentcert.substitution.settings import SubstitutionCell, SubstitutionProtocol, as_list
from latentcert.workers.scheduler import Scheduler

_HOLES_SHOWN, _QUERIES_SHOWN = 50, 12
_LEAST_PRESENT = 0.25
_TWIN = 0.999999
"""Two sensors' features that are correlated above this are one feature."""
_MOST_ENTITIES, _LEAST_ENTITIES, _LEAST_STANDING_OUT = 500, 8, 3


class SubstitutionFilesSettings(TableSettings):
    """Measurements of the same entities and queries by two or more sensors."""

    paths = ("modalities", "entities", "compilers")

    modalities: dict[str, str] = Field(min_length=2, max_length=32)
    """Name → a table (`entity`, `query`, optional `repeat`, features) or an array in that order."""
    entities: str | None = None
    """A table with `entity` and any of `category`, `session`, `group` and `split`."""
    missing: Literal["skip", "drop", "error"] = "skip"
    """What a lost measurement costs: that measurement alone, its entity, or the study."""
    encoders: dict[str, str] = {}
    """Name → "spectrum", for raw waveforms. Python can also give a function from recordings to features."""
    compilers: dict[str, str] = {}
    """Name → a scikit-learn regressor or a torch module, in place of kernel ridge. Only Python can give one."""


class SubstitutionFiles(MeasuredSource[SubstitutionFilesSettings]):
    """Reads the measurements of a substitution study from the user's own tables or arrays."""

    settings_type = SubstitutionFilesSettings
    exportable = False
    own_code = OwnCode("compiler", (FITTED, "test_evidence"), ("*own/*",))

    @cached_property
    def _modalities(self) -> dict[str, Measurements]:
        """Each modality's measurements, by name, read once."""
        settings = self.settings
        for what, given in (("A compiler", settings.compilers), ("An encoder", settings.encoders)):
            for name in given.keys() - settings.modalities.keys():
                hint = suggestion(name, settings.modalities)
                raise InputError(f'{what} is given for "{name}", which is no modality. {hint}')
        return {
            name: read_measurements(*self.locate(setting), settings.renamed, settings.encoding, self._encoder(name))
            for name, setting in settings.modalities.items()
        }

    def _encoder(self, modality: str) -> Any:
        """A modality's encoder: the user's own, a name such as "spectrum", or None."""
        setting = self.settings.encoders.get(modality)
        return self.locate(setting)[0] if setting and setting.startswith(IN_MEMORY) else setting

    @cached_property
    def _asked(self) -> dict[str, set[str]]:
        """The queries of which each modality has some value, for those that have queries."""
        return {
            name: {each.queries[at] for at in np.flatnonzero(np.isfinite(each.values).any(axis=(0, 2, 3)))}
            for name, each in self._modalities.items()
            if each.queries != EMBEDDING
        }

    def _unshared_queries(self) -> list[str]:
        """A note that names the queries that only some sensors have, if there are any."""
        every = set().union(*self._asked.values())
        lacks = [
            f"{self._modalities[name].name} lacks {listed(sorted(every - own), _QUERIES_SHOWN)}"
            for name, own in self._asked.items()
            if own != every
        ]
        note = (
            f"Only some sensors have some queries: {'; '.join(lacks)}. No panel can hold those, and only the response "
            "sensor's are scored. If two names are one query, spell them alike."
        )
        return [note] if lacks else []

    @cached_property
    def layout(self) -> Layout:
        """The modalities, queries and repeats in the files. The response modality must have queries."""
        measured = self._modalities
        response = measured.get(self.protocol.response or "", next(iter(measured.values())))
        embedded = [name for name, each in measured.items() if each.queries == EMBEDDING]
        if response.queries == EMBEDDING:
            raise InputError(
                f"{response.name} has no query, as a column or an axis. Add it. One measurement of each entity can "
                "be evidence; then name another modality in protocol.response."
            )
        asked = self._asked
        queries = next(asked[name] for name, each in measured.items() if each is response) or response.queries
        return Layout(
            list(measured), sorted(queries), response.repeats, sorted(set.intersection(*asked.values())), embedded
        )

    @cached_property
    def _table(self) -> Table | None:
        """The entities table, if one is given."""
        settings = self.settings
        if not settings.entities:
            return None
        return read_entities_table(*self.locate(settings.entities), settings.renamed, settings.encoding)

    @cached_property
    def listed(self) -> pl.DataFrame:
        """Every entity with its labels, from the entities table or else the modalities'. The seed deals any split."""
        names = {name for each in self._modalities.values() for name in each.entities}
        table = with_labels(self._table, names, [each.places[0] for each in self._modalities.values() if each.places])
        return with_sessions(settle_entities(table, names, self.seed, self.settings.shares), table)

    def _needed(self) -> Iterator[tuple[Measurements, list[str], list[str], list[int]]]:
        """Yield what must be present: a modality, entities, queries, and repeats of which one is enough."""
        for part in PARTS:
            names = self.members(part, self.listed)["entity"].to_list()
            for name, same in groupby(super().requests(part), attrgetter("name")):
                if name != "repeated":
                    requests = list(same)
                    repeats = list(dict.fromkeys(map(self._repeat, requests)))
                    yield self._modalities[requests[0].modality], names, requests[0].queries, repeats

    @cached_property
    def dropped(self) -> set[str]:
        """The entities that `missing = "drop"` leaves out. What the other settings cannot do without is an error."""
        holes: dict[tuple[str, str], str] = {}
        for measured, names, queries, repeats in self._needed():
            if self.settings.missing == "skip":
                # An entity that a sensor never measured is more likely misnamed than lost.
                anywhere = measured.present(names, self._queries_of(measured), measured.repeats).any(axis=1)
                names = [names[at] for at in np.flatnonzero(~anywhere)]
            for name, text in measured.holes(names, queries, repeats).items():
                holes.setdefault((measured.name, name), text)
        if holes and self.settings.missing != "drop":
            lines = [holes[key] for key in sorted(holes)[:_HOLES_SHOWN]]
            more = f"There are {len(holes) - len(lines):,} more. " if len(holes) > len(lines) else ""
            advice = f'{more}Add what is missing, or set missing = "drop" to leave those entities out.'
            raise InputError("\n".join([*lines, advice, *self._unshared_queries()]))
        return {name for _, name in holes}

    def _lost(self) -> list[str]:
        """A sentence on the measurements that are lost, if any are. Refuses a panel's query that most entities lack."""
        lost = needed = 0
        for measured, names, queries, repeats in self._needed():
            present = measured.present([name for name in names if name not in self.dropped], queries, repeats)
            lost, needed = lost + int((~present).sum()), needed + present.size
        names, panels = self.members("train")["entity"].to_list(), self.protocol.panel_queries
        for measured in self._modalities.values():
            shares = measured.present(names, panels, measured.repeats).mean(axis=0)
            if shares.min() < _LEAST_PRESENT:
                fault = (
                    f'{measured.name} lacks the query "{panels[shares.argmin()]}" for {1 - shares.min():.0%} of the '
                    "training entities. Name queries that every sensor has in protocol.panels."
                )
                raise InputError("\n".join([fault, *self._unshared_queries()]))
        return [f"Of the {needed:,} measurements that the study uses, {lost:,} are lost and skipped."] if lost else []

    def _repeat(self, request: Request) -> int:
        """The repeat to read for a request. An evidence modality with a single repeat always gives that one."""
        measured = self._modalities[request.modality]
        if len(measured.repeats) == 1 and request.modality != self.protocol.response:
            return measured.repeats[0]
        if request.repeat not in measured.repeats and not (request.optional and request.repeat in self.layout.repeats):
            raise InputError(
                f"{measured.name} has no repeat {request.repeat}; it has {measured.repeats}. "
                "Set protocol.evidence_repeat and protocol.response_repeat to ones that it has."
            )
        return request.repeat

    def requests(self, part: str) -> list[Request]:
        """The measurements that a part needs. Open parts also survey every query, for the diagnostic `queries`."""
        surveyed = sorted(self._modalities.keys() - set(self.layout.embedded)) if part in OPEN_PARTS else []
        return super().requests(part) + [
            Request(f"survey/{modality}", modality, self.layout.queries, repeat, optional=True)
            for modality in surveyed
            for repeat in as_list(self.protocol.evidence_repeat)
        ]

    def measure(self, entities: Sequence[str], requests: Sequence[Request], scheduler: Scheduler) -> list[Floats]:
        """Take what each request asks of these entities, as (entities, queries, features)."""
        return [self._modalities[r.modality].take(entities, r.queries, self._repeat(r)) for r in requests]

    def live_model(self) -> OwnRegressors | None:
        """The user's own compilers, if they gave any."""
        regressors = {name: self.locate(setting)[0] for name, setting in self.settings.compilers.items()}
        return OwnRegressors(regressors) if regressors else None

    def sampled_answers(self, cell: SubstitutionCell, scheduler: Scheduler) -> Bundle | None:
        """The coordinates that the user's own compilers give `dev`."""
        if cell.live_model is None:
            return None
        return sampled_coordinates(cell, {part: self.load(part, scheduler) for part in OPEN_PARTS})

    def _queries_of(self, measured: Measurements) -> list[str]:
        """The queries at which to read a modality: the study's, or the single placeholder of an embedding."""
        return EMBEDDING if measured.queries == EMBEDDING else self.layout.queries

    def _refuse_copies(self) -> None:
        """Refuse an entity that is copied across splits, or a feature that two sensors share. Either could pass."""
        rows = self.members("train").rename({"fold": "split"}) if self.protocol.folds else self.entities
        names, panels = rows["entity"].to_list(), self.protocol.panel_queries
        averaged = [
            mean_of_present([measured.take(names, self._queries_of(measured), repeat) for repeat in measured.repeats])
            for measured in self._modalities.values()
        ]
        _refuse_copied_entities(rows, averaged)
        evidence = {}
        for modality, requests in groupby(self.requests("test_evidence"), attrgetter("modality")):
            measured = self._modalities[modality]
            evidence[measured] = np.hstack([measured.take(names, panels, self._repeat(each)) for each in requests])
        _refuse_twin_features(evidence)

    def _fingerprints(self, test: Sequence[str]) -> Array:
        """Hash the test entities' names and measurements, by which the record of looks knows them."""
        others = sorted(set(self.entities["entity"]) - set(test))
        prints = [name_fingerprints(test, self.layout.queries)]
        for measured in self._modalities.values():
            if (raw := measured.recordings) is not None:  # A look outlives a change of encoder.
                is_test, whole = np.isin(measured.entities, test), is_whole(measured.values)
                prints.append(np.setdiff1d(raw[is_test][whole[is_test]], raw[~is_test]))
            queries = self._queries_of(measured)
            named = fingerprints(f"{entity}|{query}" for entity in test for query in queries)
            for repeat in measured.repeats:
                seen, known = (measured.take(entities, queries, repeat) for entities in (test, others))
                singly, known_singly = (values.reshape(-1, values.shape[2]) for values in (seen, known))
                # With a few features, different measurements are often equal, so the names count too.
                prints.append((row_fingerprints(singly) ^ named)[unshared(singly, known_singly) & is_whole(singly)])
                prints.append(row_fingerprints(seen)[unshared(seen, known) & is_whole(seen).any(axis=1)])
        return np.concatenate(prints)

    @classmethod
    def write(cls, parts: Parts, protocol: SubstitutionProtocol, folder: Path) -> dict[str, Json]:
        """Write the measurements that the parts hold as tables, and return the `[source]` table that names them."""
        return write_measurements(parts, protocol, folder)

    def inventory(self, scheduler: Scheduler) -> Inventory[SubstitutionProtocol]:
        """Check the files and settle the protocol, and return the hashes, counts and notes to freeze."""
        tables = [each.places[0] for each in self._modalities.values() if each.places]
        require_named_columns(self.settings.renamed, [*tables, self._table])
        notes = [note for each in self._modalities.values() for note in each.notes(lacking_labels(self._table))]
        notes += entities_notes(self._table) + self._unshared_queries()
        self.protocol = self.settled()
        counts, own = self.counts(), self.live_model()
        lost = self._lost()
        parts = {part: self.load(part, scheduler) for part in PARTS}
        self._refuse_copies()
        read = [
            f"{name} has one measurement of each entity, which serves as both its panels."
            for name in self.layout.embedded
        ]
        for name, measured in self._modalities.items():
            if measured.recordings is not None:
                is_own = self.settings.encoders.get(name, SPECTRUM) != SPECTRUM
                how = "an encoder of the study's own" if is_own else "latentcert, along their time axis"
                read.append(f"The recordings of {name} became {measured.values.shape[3]:,} features each, by {how}.")
        return Inventory(
            identity={"compilers": own and own.identity()},
            protocol=self.protocol,
            counts=counts,
            fingerprints=self._fingerprints(self.members("test_responses")["entity"].to_list()),
            all_seen=self.protocol.folds is not None,
            cost=self.cost({name: m.values.shape[3] for name, m in self._modalities.items()}),
            part_digests={name: bundle_digest(part) for name, part in parts.items()},
            notes=[*notes, *read, *lost, *self.split_notes()],
            methods=" ".join([*read, *lost, self.dropped_sentence()]).strip(),
        )


def _refuse_copied_entities(entities: pl.DataFrame, measured: Sequence[Floats]) -> None:
    """Refuse entities in different splits that have exactly the same measurements in every modality."""
    prints = np.bitwise_xor.reduce([row_fingerprints(each) * np.uint64(2 * i + 1) for i, each in enumerate(measured)])
    rows = entities.with_columns(content=prints)
    copies = rows.filter(pl.col("split").n_unique().over("content") > 1).sort("content", "entity")["entity"]
    if len(copies) and len(np.unique(prints)) > 1:
        raise InputError(
            f"Entities in different splits have the very same measurements: {listed(copies.to_list(), 20)}. "
            "Remove the copies, or give them one group in the entities table."
        )


def _refuse_twin_features(evidence: Mapping[Measurements, Floats]) -> None:
    """Refuse a feature that two sensors both have, such as a clock. Each array is (entities, queries, features)."""
    for (first, one), (second, other) in itertools.combinations(evidence.items(), 2):
        if twins := _twin_features(one, other):
            ours, theirs = twins[0]
            raise InputError(
                f"{second.name}: {second.feature(theirs)} is also in {first.name}, as {first.feature(ours)}, up to its "
                "scale and offset, so it is no measurement of this sensor. Remove it, or name it in the setting "
                "ignore. A clock, a row number or an id is the usual cause."
            )


def _twin_features(one: Floats, other: Floats) -> list[tuple[int, int]]:
    """The pairs of features, one from each sensor, that are almost perfectly correlated across entities.

    Each query's mean is removed first, since a feature that only names the query says nothing of the entities.
    """
    rows = evenly_spaced(len(one), _MOST_ENTITIES)
    both = is_whole(one[rows]) & is_whole(other[rows])
    if not (queries := both.sum(axis=0) >= _LEAST_ENTITIES).any():
        return []

    def directions(measured: Floats) -> Floats:
        """Each feature's deviations from its query means, as a column of length 1, or of zeros."""
        shifted = np.where(both[..., None], measured[rows], np.nan)[:, queries].astype(np.float64)
        shifted -= np.nanmedian(shifted, axis=0)
        # A flag that both sensors raise for one object is no clock, and could pass no test over entities.
        informative = (np.abs(shifted) > 0).any(axis=1).sum(axis=0) >= _LEAST_STANDING_OUT
        centred = informative * np.nan_to_num(shifted - np.nanmean(shifted, axis=0)).reshape(-1, measured.shape[2])
        lengths = np.linalg.norm(centred, axis=0)
        return centred / np.where(lengths > 0, lengths, 1.0)

    return [(a, b) for a, b in np.argwhere(np.abs(directions(one).T @ directions(other)) > _TWIN).tolist()]
