"""An execution dataset from a table of trajectories and a table for each modality."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import Field

from latentcert.checks.arrays import Array, Bundle, Floats, Json
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError, listed
from latentcert.execution.checks import ExecutionCell
from latentcert.execution.parts import Names, Script, attribute_names, execution_part
from latentcert.execution.readout_chart import ReadoutChart, Transitions, transitions
from latentcert.execution.settings import (
    HIGHEST_TABLE_RANK,
    ExecutionProtocol,
    execution_cost,
    require_an_order,
    require_names,
)
from latentcert.execution.tables import (
    Sequences,
    Trajectories,
    require_equal_readouts,
    require_new_actions,
    write_execution_files,
)
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.fingerprints import name_fingerprints, row_fingerprints, unshared
from latentcert.inputs.source import Inventory, OwnCode, Source, TableSettings
from latentcert.inputs.splits import entity_counts, read_entities_table, require_entities, settle_entities
from latentcert.method import OPEN_PARTS, SPLITS, Parts
from latentcert.stored.digests import bundle_digest
from latentcert.workers.scheduler import Scheduler

_PROBED_STEPS = 1_024


@dataclass(frozen=True)
class OwnExecutor:
    """A user's `executor(observation, action, theta)`, called with float64 NumPy arrays in their own units."""

    function: Callable[[Floats, Floats, Floats], Any]
    sampled: Floats | None = None
    """What it answered to an even sample of the training steps."""

    @classmethod
    def of(cls, given: Any, training: Transitions) -> Self:
        """Check a user's executor on the training steps, after fitting a copy of it there if it has a `fit` method."""
        if not callable(given):
            raise InputError(
                "source.executor must be a callable f(observation, action, theta), which only certify_execution can "
                'pass. In a study file, choose one of ours with protocol.executor = "step" or "program".'
            )
        if callable(getattr(given, "fit", None)):
            given = copy.deepcopy(given)
            given.fit(*(array.copy() for array in training))
        probed = [array[evenly_spaced(len(array), _PROBED_STEPS)] for array in training[:3]]
        first, second = (cls(given)(*probed) for _ in range(2))
        if not np.allclose(first, second, rtol=1e-6, atol=0):
            raise InputError("The executor answered the same steps differently twice. Turn off its dropout or noise.")
        return cls(given, first)

    def __call__(self, observation: Floats, action: Floats, theta: Floats) -> Floats:
        """The next observation of each row, refusing a wrong shape or a NaN."""
        # Copies, so that an executor which works in place cannot alter the evidence.
        result = self.function(observation.copy(), action.copy(), theta.copy())
        if not isinstance(result, np.ndarray):
            (stored,) = read_arrays(result, "the executor's result").values()
            result = stored.values
        if result.shape != (len(observation), observation.shape[-1]):
            raise InputError(
                f"The executor returned shape {result.shape} for observations of shape {observation.shape}. "
                f"Return the next observation of each row, as {(len(observation), observation.shape[-1])}."
            )
        if np.isnan(following := np.array(result, np.float64)).any():
            row = np.flatnonzero(np.isnan(following).any(axis=1))[0]
            raise InputError(
                f"The executor returned NaN for observation {observation[row]}, action {action[row]} and theta "
                f"{theta[row]}. It must answer for any theta within a few units of the training entities'."
            )
        return following


class ExecutionFilesSettings(TableSettings):
    """Trajectories of entities under words of actions, and what two or more sensors measured of each entity."""

    paths = ("trajectories", "modalities", "entities", "executor")

    trajectories: str
    """A table with `entity`, `word`, `step`, `scored`, `action_*` and the observables."""
    modalities: dict[str, str] = Field(min_length=2, max_length=32)
    """Name → a table with `entity`, `step` and features."""
    entities: str | None = None
    """A table with `entity` and any of `category`, `group`, `split` and `attribute_*`."""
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
    def _modalities(self) -> dict[str, Sequences]:
        """Each sensor's table of evidence, by name."""
        given = sorted(self.settings.modalities.items())
        return {
            name: Sequences.read(*self.locate(setting), self.settings.renamed, self.settings.encoding)
            for name, setting in given
        }

    @cached_property
    def _entities(self) -> pl.DataFrame:
        """Every entity with its category, group, split and attributes."""
        setting = self.settings.entities
        table = (
            read_entities_table(*self.locate(setting), self.settings.renamed, self.settings.encoding)
            if setting
            else None
        )
        return settle_entities(table, self._trajectories.entities, self.seed, self.settings.shares)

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
            edges = np.cumsum([len(self._names(part)) for part in parts])[:-1]
            shares = np.split(self._trajectories.rows(self._names(*parts), word), edges)
            rows |= {(part, word): share for part, share in zip(parts, shares, strict=True)}
        return rows

    def _script(self, part: str, words: list[str]) -> Script:
        """The inputs and the scored steps of these words."""
        steps = [self._rows[part, word][0, 1:] for word in words]
        return Script(
            words, [self._trajectories.actions[s] for s in steps], [self._trajectories.scored[s] for s in steps]
        )

    def _observed(self, part: str, word: str) -> Floats:
        """What was observed of a part's entities under one word: (entities, steps, observables)."""
        return self._trajectories.observations[self._rows[part, word]]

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
            test = self._observed("test", word)
            others = [self._observed(part, word) for part in OPEN_PARTS if (part, word) in self._rows]
            prints.append(row_fingerprints(test)[unshared(test, np.concatenate([test[:0], *others]))])
        return np.concatenate(prints)

    def load(self, part: str, scheduler: Scheduler) -> Bundle:
        """One split's entities, trajectories and evidence."""
        read, words = self._trajectories, self._words(part)
        return execution_part(
            self._entities.filter(split=part),
            self._script(part, words),
            [self._observed(part, word) for word in words],
            {name: sequences.take(self._names(part)) for name, sequences in self._modalities.items()},
            Names(
                read.observables, read.action_names, {name: each.features for name, each in self._modalities.items()}
            ),
            self._copies() if part == "dev" else (),
        )

    @cached_property
    def _own(self) -> OwnExecutor | None:
        """The user's executor, fitted and checked once, if they gave one."""
        if self.settings.executor is None:
            return None
        if self.protocol.chart_rank > HIGHEST_TABLE_RANK or self.protocol.executor != "step":
            raise InputError(
                "Your own executor stands in for the step executor, and compilers train through a table of it. "
                f'Set protocol.executor = "step", and protocol.chart_rank to {HIGHEST_TABLE_RANK} or less.'
            )
        train = self.load("train", Scheduler())
        chart = ReadoutChart.of(train, self.protocol.fit_words, self.protocol.chart_rank)
        return OwnExecutor.of(self.locate(self.settings.executor)[0], transitions(train, chart, self.protocol.history))

    def live_model(self) -> OwnExecutor | None:
        """The user's executor, if they gave one."""
        return self._own

    def sampled_answers(self, cell: ExecutionCell, scheduler: Scheduler) -> Bundle | None:
        """What the user's executor makes of some training steps."""
        return None if self._own is None else Bundle({"executor": np.asarray(self._own.sampled, np.float32)})

    def inventory(self, scheduler: Scheduler) -> Inventory[ExecutionProtocol]:
        """Check the tables against the protocol's words, and hash the splits."""
        protocol, entities = self.protocol, self._entities
        tables: list[Trajectories | Sequences] = [self._trajectories, *self._modalities.values()]
        notes = [note for each in tables for note in each.notes()]
        require_entities(entities, {"train": 3, "dev": 2, "test": 2})
        require_names(protocol, list(self._modalities), attribute_names(entities))
        for sequences in self._modalities.values():
            sequences.take(self._names(*SPLITS))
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
            protocol=protocol,
            counts={part: entity_counts(entities, part) | {"words": len(self._words(part))} for part in SPLITS},
            fingerprints=self._fingerprints(),
            cost=execution_cost(protocol, entities.height, steps, len(self._modalities)),
            part_digests={part: bundle_digest(self.load(part, scheduler)) for part in SPLITS},
            notes=notes,
        )

    @classmethod
    def write(cls, parts: Parts, protocol: ExecutionProtocol, folder: Path) -> dict[str, Json]:
        """Write the splits as a user's tables, and return the `[source]` table that names them."""
        return write_execution_files(parts, folder)
