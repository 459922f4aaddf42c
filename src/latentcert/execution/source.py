"""An execution dataset from a table of trajectories, and a table or an array for each modality."""

import itertools
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Array, Bundle, Floats, Json
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, listed, suggestion
from latentcert.execution.claims import ExecutionCell
from latentcert.execution.copied_evidence import refuse_copied_evidence
from latentcert.execution.gaps import with_words_filled
from latentcert.execution.outliers import gross_outliers
from latentcert.execution.own_executor import OwnExecutor
from latentcert.execution.parts import Names, Script, attribute_names, execution_part, readouts_of
from latentcert.execution.readout_chart import ReadoutChart
from latentcert.execution.sensors import Sensor, is_array
from latentcert.execution.settings import (
    HIGHEST_TABLE_RANK,
    ExecutionProtocol,
    execution_cost,
    require_an_order,
    require_names,
    require_no_network,
)
from latentcert.execution.tables import (
    Sequences,
    Trajectories,
    first_rows,
    require_equal_readouts,
    require_half,
    require_new_actions,
    values_at,
    write_execution_files,
)
from latentcert.inputs.fingerprints import name_fingerprints, row_fingerprints, unshared
from latentcert.inputs.renaming import require_named_columns
from latentcert.inputs.source import IN_MEMORY, Inventory, OwnCode, Source, TableSettings
from latentcert.inputs.splits import (
    entities_notes,
    entity_counts,
    lacking_labels,
    read_entities_table,
    refuse_lone_entities,
    require_entities,
    settle_entities,
    with_labels,
    with_sessions,
)
from latentcert.inputs.tables.table import Table
from latentcert.method import OPEN_PARTS, SPLITS, Parts
from latentcert.stored.digests import bundle_digest
from latentcert.workers.scheduler import Scheduler

_OWN_RANK = 3
"""The chart's rank for a user's executor, unless they set one: their code must know the width of θ beforehand."""


class ExecutionFilesSettings(TableSettings):
    """Trajectories of entities under words of actions, and what two or more sensors measured of each entity."""

    paths = ("trajectories", "modalities", "entities", "executor")
    incidental = (*TableSettings.incidental, "encoders")

    trajectories: str
    """A table with `entity`, `word`, `step`, `scored`, `action_*` and the observables."""
    modalities: dict[str, str] = Field(min_length=2, max_length=32)
    """Name → a table with `entity`, features and any `step`; or a `.npy` array with a recording for each entity."""
    encoders: dict[str, str] = {}
    """Name → what turns its recordings into features: "spectrum", or from `certify_execution` a callable."""
    entities: str | None = None
    """A table with `entity` and any of `category`, `group`, `session`, `split` and `attribute_*`."""
    executor: str | None = None
    """A callable in place of our executor. Only `certify_execution` can give one."""


class ExecutionFiles(Source[ExecutionFilesSettings, ExecutionProtocol]):
    """An execution study's data from a user's tables, perhaps with their own executor."""

    settings_type = ExecutionFilesSettings
    exportable = False
    own_code = OwnCode("executor", (DEVELOPMENT, "test"), ("*/responses",))

    @cached_property
    def _trajectories(self) -> Trajectories:
        """The table of trajectories, read once."""
        return Trajectories.read(
            *self.locate(self.settings.trajectories), self.settings.renamed, self.settings.encoding
        )

    @cached_property
    def _entities_table(self) -> Table | None:
        """The user's table of entities, if they gave one."""
        if not self.settings.entities:
            return None
        return read_entities_table(*self.locate(self.settings.entities), self.settings.renamed, self.settings.encoding)

    @cached_property
    def _entities(self) -> pl.DataFrame:
        """Every entity with its category, group, split and attributes, and its session if the user gave any."""
        names, others = self._trajectories.entities, [each.table for each in self._sequences.values()]
        table = with_labels(self._entities_table, names, [self._trajectories.table, *others])
        return with_sessions(settle_entities(table, names, self.seed, self.settings.shares), table)

    @cached_property
    def _sequences(self) -> dict[str, Sequences]:
        """The table of each modality that is given as one, read once."""
        settings = self.settings
        located = {name: self.locate(setting) for name, setting in sorted(settings.modalities.items())}
        return {
            name: Sequences.read(origin, called, settings.renamed, settings.encoding)
            for name, (origin, called) in located.items()
            if not is_array(origin)
        }

    @cached_property
    def _modalities(self) -> dict[str, Sensor]:
        """Each sensor's evidence of the entities, split by split, by its name."""
        settings, entities, sensors = self.settings, self._names(*SPLITS), {}
        labels = lacking_labels(self._entities_table)
        for name in sorted(settings.encoders.keys() - settings.modalities.keys()):
            raise InputError(
                f'An encoder is given for "{name}", which is no modality. {suggestion(name, settings.modalities)}'
            )
        for name, setting in sorted(settings.modalities.items()):
            origin, called = self.locate(setting)
            encoder: Any = settings.encoders.get(name)
            if encoder and encoder.startswith(IN_MEMORY):
                encoder = self.locate(encoder)[0]
            if is_array(origin):
                table = self._trajectories.table if self._entities_table is None else self._entities_table
                order = table.text("entity").unique(maintain_order=True).to_list()
                sensors[name] = Sensor.of_array(origin, called, order, entities, encoder)
            else:
                sensors[name] = Sensor.of_table(self._sequences[name], entities, encoder, labels)
        return sensors

    def _evidence(self, part: str, sensor: Sensor) -> Floats:
        """What a sensor measured of a part's entities: (entities, steps, features)."""
        start, entities = len(self._names(*SPLITS[: SPLITS.index(part)])), self._names(part)
        values = sensor.values[start : start + len(entities)]
        require_half(values, entities, sensor.name, sensor.steps, sensor.features)
        return values

    def _names(self, *splits: str) -> list[str]:
        """The names of the entities in these splits, split by split."""
        return [name for split in splits for name in self._entities.filter(split=split)["entity"]]

    def _words(self, part: str) -> list[str]:
        """The words that a part holds. `train` has the development words too if it can, for `calibrate`."""
        whole = part == "train" and all(self._trajectories.has(self._names(part), w) for w in self.protocol.dev_words)
        return self.protocol.words_of("dev" if whole else part)

    @cached_property
    def _rows(self) -> dict[tuple[str, str], Array]:
        """For each part and word, its rows of the table. A word must have the same inputs in every part."""
        words = {part: self._words(part) for part in SPLITS}
        rows: dict[tuple[str, str], Array] = {}
        for word in dict.fromkeys(itertools.chain(*words.values())):
            parts = [part for part in SPLITS if word in words[part]]
            shares = self._trajectories.rows([self._names(part) for part in parts], word)
            rows |= {(part, word): share for part, share in zip(parts, shares, strict=True)}
        return rows

    def _script(self, part: str, words: list[str]) -> Script:
        """The inputs and the scored steps of these words."""
        steps = [first_rows(self._rows[part, word])[1:] for word in words]
        return Script(
            words, [self._trajectories.actions[s] for s in steps], [self._trajectories.scored[s] for s in steps]
        )

    def _logged(self, part: str, word: str) -> Floats:
        """What the table holds of a part's entities under one word: (entities, steps, observables)."""
        return values_at(self._trajectories.observations, self._rows[part, word])

    @cached_property
    def _outliers(self) -> dict[tuple[str, str], Array]:
        """Which logged values are gross outliers. Each part is judged alone, so no test row shapes what is fitted."""
        found: dict[tuple[str, str], Array] = {}
        for part in SPLITS:
            words = self._words(part)
            masks = gross_outliers([self._logged(part, word) for word in words])
            found |= {(part, word): mask for word, mask in zip(words, masks, strict=True)}
        return found

    def _observed(self, part: str, word: str) -> Floats:
        """The logged values, with each gross outlier lost."""
        return np.where(self._outliers[part, word], np.nan, self._logged(part, word))

    def _copies(self) -> list[tuple[str, str]]:
        """Pairs of entities in different splits whose responses to the fitting words are equal."""
        first: dict[int, tuple[str, str]] = {}
        copies = []
        for part in SPLITS:
            prints = row_fingerprints(np.hstack([self._observed(part, word) for word in self.protocol.fit_words]))
            for name, seen in zip(self._names(part), prints.tolist(), strict=True):
                split, other = first.setdefault(seen, (part, name))
                if split != part:
                    copies.append((other, name))
        return copies

    def _fingerprints(self) -> Array:
        """What the test entities and their trajectories are known by in the record of looks."""
        prints = [name_fingerprints(self._names("test"), self._words("test"))]
        for word in self._words("test"):
            test = self._logged("test", word)
            test = test[~np.isnan(test).all(axis=(1, 2))]
            others = [self._logged(part, word) for part in OPEN_PARTS if (part, word) in self._rows]
            prints.append(row_fingerprints(test)[unshared(test, np.concatenate([test[:0], *others]))])
        return np.concatenate(prints)

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One split's entities, trajectories and evidence."""
        read, words = self._trajectories, self._words(part)
        return execution_part(
            self._entities.filter(split=part),
            self._script(part, words),
            [self._observed(part, word) for word in words],
            {name: self._evidence(part, sensor) for name, sensor in self._modalities.items()},
            Names(
                read.observables, read.action_names, {name: each.features for name, each in self._modalities.items()}
            ),
            self._copies() if part == "dev" else (),
        )

    def as_read_earlier(self, part: str, scheduler: Scheduler) -> Bundle | None:
        """A part with its gross outliers, which earlier releases kept."""
        now = self.load(part, scheduler)
        return replace(now, arrays=now.arrays | {f"observed/{w}": self._logged(part, w) for w in self._words(part)})

    @cached_property
    def _own(self) -> OwnExecutor | None:
        """The user's executor, fitted and checked once, if they gave one."""
        if self.settings.executor is None:
            return None
        protocol = self.protocol
        require_no_network(protocol)
        if protocol.compiler == "gru" and self._own_rank > HIGHEST_TABLE_RANK:
            raise InputError(
                "GRU compilers train through a table of your own executor. "
                f"Set protocol.chart_rank to {HIGHEST_TABLE_RANK} or less, or leave protocol.compiler out."
            )
        train = with_words_filled(self.load("train", Scheduler()), protocol.fit_words)
        chart = ReadoutChart.of(train, protocol.fit_words, self._own_rank)
        return OwnExecutor.of(self.locate(self.settings.executor)[0], train, chart, protocol.history)

    @property
    def _own_rank(self) -> int:
        """The chart's rank, if the user gave an executor."""
        return _OWN_RANK if self.protocol.chart_rank == "auto" else self.protocol.chart_rank

    def live_model(self) -> OwnExecutor | None:
        """The user's executor, if they gave one."""
        return self._own

    def sampled_answers(self, cell: ExecutionCell, scheduler: Scheduler) -> Bundle | None:
        """What the user's executor makes of some training steps."""
        return None if self._own is None else Bundle({"executor": np.asarray(self._own.sampled, np.float32)})

    def comparable_answers(self, cell: ExecutionCell, now: Bundle, earlier: Bundle) -> list[tuple[Array, Array]]:
        """The executor's answers to exact coordinates. Each release has its own compilers, and so its own beliefs."""
        names = [name for name in now.arrays if name.endswith("/oracle/responses") and name in earlier.arrays]
        return [(now.arrays[name], earlier.arrays[name]) for name in names]

    def _losses(self, parts: Parts) -> list[str]:
        """Notes on how many values were lost. An entity with no readout of the fitting words is refused."""
        for split, part in parts.items():
            readouts = zip(self._names(split), readouts_of(part, self.protocol.fit_words), strict=True)
            if blank := [name for name, values in readouts if np.isnan(values).all()]:
                raise InputError(
                    f"{self._trajectories.table.name} has no scored step of any fitting word for {listed(blank)}. "
                    "Add some, or remove those entities."
                )
        observed = [values for part in parts.values() for values in part.under("observed").values()]
        inputs = {self._trajectories.table.name: observed} | {s.name: [s.values] for s in self._modalities.values()}
        notes = []
        for name, arrays in inputs.items():
            if lost := sum(int(np.isnan(values).sum()) for values in arrays):
                notes.append(f"In {name}, {lost:,} of {sum(values.size for values in arrays):,} values are lost.")
        if len(rows := np.concatenate([self._rows[key][mask.any(axis=2)] for key, mask in self._outliers.items()])):
            notes.append(
                f"{self._trajectories.table.place(rows.min())} has a gross outlier, such as a spike or a mark for no "
                f"reading. Such values count as lost. Rows that have one: {len(rows):,}."
            )
        return notes

    def inventory(self, scheduler: Scheduler) -> Inventory[ExecutionProtocol]:
        """Check the tables against the protocol's words, and hash the splits."""
        tables = [self._trajectories.table, *(each.table for each in self._sequences.values())]
        require_named_columns(self.settings.renamed, [*tables, self._entities_table])
        protocol, entities = self.protocol, self._entities
        notes = self._trajectories.notes(lacking_labels(self._entities_table))
        notes += entities_notes(self._entities_table, entities.columns)
        require_entities(entities, {"train": 3, "dev": 2, "test": 2})
        require_names(protocol, list(self._modalities), attribute_names(entities))
        parts = {part: self.load(part, scheduler) for part in SPLITS}
        notes += [note for sensor in self._modalities.values() for note in sensor.notes] + self._losses(parts)
        if protocol.compiler_updates:
            refuse_lone_entities(entities, ["session"], self._names("test"), "group")
            readouts = np.concatenate([readouts_of(parts[part], protocol.fit_words) for part in OPEN_PARTS])
            refuse_copied_evidence(list(self._modalities.values()), readouts)
        test, table = self._script("test", protocol.test_words), self._trajectories.table.name
        require_an_order(protocol)
        require_new_actions(test, self._script("dev", protocol.words_of("dev")), table)
        for held in (test, self._script("dev", protocol.dev_words)):
            require_equal_readouts(held, table)
        unused = sorted(self._trajectories.words - {*protocol.words_of("dev"), *protocol.test_words})
        notes += [f"The protocol lists none of the words {listed(unused)}, so they are left out."] if unused else []
        if why := test.false_order():
            notes.append(f"ordered_execution will be UNTESTABLE. {why}")
        steps = sum(map(len, self._script("train", protocol.fit_words).actions))
        return Inventory(
            identity={"executor": True if self._own else None},
            protocol=protocol.model_copy(update={"chart_rank": self._own_rank}) if self._own else protocol,
            counts={part: entity_counts(entities, part) | {"words": len(self._words(part))} for part in SPLITS},
            fingerprints=self._fingerprints(),
            cost=execution_cost(protocol, entities.height, steps, len(self._modalities)),
            part_digests={part: bundle_digest(bundle) for part, bundle in parts.items()},
            notes=notes,
        )

    @classmethod
    def write(cls, parts: Parts, protocol: ExecutionProtocol, folder: Path) -> dict[str, Json]:
        """Write the splits as a user's tables, and return the `[source]` table that names them."""
        return write_execution_files(parts, folder)
