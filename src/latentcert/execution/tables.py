"""Reading, checking and writing the user's tables of an execution study: trajectories, and each sensor's evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, Json
from latentcert.errors import InputError, listed, suggestion
from latentcert.execution.parts import Script, adjacencies, reverse_pairs, script_of
from latentcert.inputs.measurements import feature_columns, passed_over
from latentcert.inputs.tables.table import Table, read_table
from latentcert.method import SPLITS, Parts

_KEYS = ("entity", "word", "step", "scored")
_SAME_ACTION = 1e-6
_NUMBER_STEPS = "Number the steps 0, 1, 2 and so on; 0 is the initial observation."
LOST = -1
"""In place of the row of a step that the table lacks."""


@dataclass(frozen=True)
class Trajectories:
    """The user's table of what each entity did under each word, with a row for each step."""

    table: Table
    observables: list[str]
    action_names: list[str]
    runs: dict[tuple[str, ...], Array]
    """The table's rows of each (entity, word), in the order of their steps."""
    steps: Array
    observations: Floats
    actions: Floats
    scored: Array

    @classmethod
    def read(cls, origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None) -> Self:
        """Read and check a table of trajectories, from a file or an object in memory."""
        table = read_table(origin, name, expected=(*_KEYS, "action", "action_*"), columns=columns, encoding=encoding)
        table.require(*_KEYS)
        plain = ["action"] if table.has("action") and table.is_numeric("action") else []
        if not (action_names := table.starting("action_") or plain):
            raise InputError(
                f'{name} has no action column. Give the input that led to each step in "action_*" columns.'
            )
        observables = _feature_names(table, [*_KEYS, *action_names])
        steps, actions = table.integers("step"), table.numbers(action_names, finite=False)
        if len(empty := np.argwhere(np.isnan(actions) & (steps != 0)[:, None])):
            raise InputError(
                f'{table.place(empty[0, 0])}: the column "{action_names[empty[0, 1]]}" is empty or not finite. '
                "Only step 0 may lack an action: write 0 for no input."
            )
        words = table.text("word", required=True).str.replace_all(r"\s+", " ")
        runs = _sorted_rows(table, {"entity": table.text("entity", required=True), "word": words}, steps)
        if len(negative := np.flatnonzero(steps < 0)):
            raise InputError(f"{table.place(negative[0])}: the step is {steps[negative[0]]}. {_NUMBER_STEPS}")
        observations = table.numbers(observables, finite=False)
        return cls(table, observables, action_names, runs, steps, observations, actions, table.booleans("scored"))

    def notes(self, labels: Sequence[str]) -> list[str]:
        """Notes that tell the user which of the table's columns were not used. The `labels` are used."""
        return passed_over(self.table, (*_KEYS, *labels), [*self.action_names, *self.observables])

    @property
    def entities(self) -> set[str]:
        """The names of the entities in the table."""
        return {entity for entity, _ in self.runs}

    @property
    def words(self) -> set[str]:
        """Every word of actions that some entity in the table performed."""
        return {word for _, word in self.runs}

    def has(self, entities: Sequence[str], word: str) -> bool:
        """Whether at least half of these entities performed the word."""
        return 2 * sum((entity, word) in self.runs for entity in entities) >= len(entities)

    def rows(self, splits: Sequence[Sequence[str]], word: str) -> list[Array]:
        """The table's rows of one word for each split's entities, (entities, steps + 1), or `LOST`.

        All must have had one input, and half of each split must have each value.
        """
        if word not in self.words:
            raise InputError(f'{self.table.name} has no word "{word}". {suggestion(word, self.words)}')
        for entities in splits:
            if not self.has(entities, word):
                absent = [entity for entity in entities if (entity, word) not in self.runs]
                raise InputError(
                    f'{self.table.name} has no rows of the word "{word}" for {listed(absent)}. Add them: each split '
                    "needs the fitting words, and dev and test their own words too, from half of their entities."
                )
        entities = [entity for split in splits for entity in split]
        runs = [self.runs.get((entity, word), np.zeros(0, np.int64)) for entity in entities]
        steps = np.unique(self.steps[np.concatenate(runs)])
        if len(skipped := np.flatnonzero(steps != np.arange(len(steps)))):
            raise InputError(
                f'{self.table.name}: no entity has step {skipped[0]} of the word "{word}". {_NUMBER_STEPS}'
            )
        rows = _by_step(runs, self.steps, steps)
        self._require_one_input(rows, entities, word)
        shares = np.split(rows, np.cumsum([len(split) for split in splits])[:-1])
        for split, share in zip(splits, shares, strict=True):
            where = f'{self.table.name}, the word "{word}"'
            require_half(values_at(self.observations, share), split, where, steps, self.observables)
        return shares

    def _require_one_input(self, rows: Array, entities: Sequence[str], word: str) -> None:
        """Refuse a word whose actions or scored steps differ among the entities, or that has no scored step."""
        first = (rows != LOST).argmax(axis=0)
        rows = np.where(rows == LOST, first_rows(rows), rows)
        actions, scored = self.actions[rows[:, 1:]], self.scored[rows[:, 1:]]
        if not scored.any():
            raise InputError(f'{self.table.name}: the word "{word}" has no scored step after step 0. Mark its readout.')
        unlike = (np.abs(actions - actions[0]) > _SAME_ACTION * np.abs(actions[0]).max(axis=0)).any(axis=2)
        for what, differs, advice in (
            ("the action", unlike, "A word is one input for all entities: give the commanded input"),
            ('"scored"', scored != scored[0], "Score the same steps for every entity"),
        ):
            if differs.any():
                index, step = np.argwhere(differs)[0]
                raise InputError(
                    f'{self.table.place(rows[index, step + 1])}: at step {step + 1} of the word "{word}", {what} of '
                    f'entity "{entities[index]}" is not that of "{entities[first[step + 1]]}". {advice}.'
                )


@dataclass(frozen=True)
class Sequences:
    """The user's table of what one sensor measured, with a row for each entity and step, or for each entity."""

    table: Table
    features: list[str]
    runs: dict[tuple[str, ...], Array]
    steps: Array
    values: Floats

    @classmethod
    def read(cls, origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None) -> Self:
        """Read and check one modality's table, from a file or an object in memory."""
        table = read_table(origin, name, expected=("entity", "step"), columns=columns, encoding=encoding)
        entities = table.text("entity", required=True)
        is_single = not table.has("step") and entities.is_unique().all()
        steps = np.zeros(len(table), np.int64) if is_single else table.integers("step")
        features, runs = _feature_names(table, ["entity", "step"]), _sorted_rows(table, {"entity": entities}, steps)
        return cls(table, features, runs, steps, table.numbers(features, finite=False))

    def notes(self, labels: Sequence[str]) -> list[str]:
        """Notes that tell the user which of the table's columns were not used. The `labels` are used."""
        return passed_over(self.table, ("entity", "step", *labels), self.features)

    def take(self, entities: Sequence[str]) -> tuple[Floats, Array]:
        """The measurements of these entities, (entities, steps, features) with NaN for what is lost, and the steps."""
        runs = [self.runs.get((entity,), np.zeros(0, np.int64)) for entity in entities]
        if 2 * len(absent := [e for e, run in zip(entities, runs, strict=True) if not len(run)]) > len(entities):
            raise InputError(f"{self.table.name} has no rows for {listed(absent)}. Add them, or remove those entities.")
        steps, counts = np.unique(self.steps[np.concatenate(runs)], return_counts=True)
        if 2 * counts.min() < len(entities):
            raise InputError(
                f"{self.table.name}: only {counts.min()} of {len(entities)} entities have step "
                f"{steps[counts.argmin()]}. Give every entity the same steps, but for a few that were lost."
            )
        return values_at(self.values, _by_step(runs, self.steps, steps)), steps


def _by_step(runs: Sequence[Array], steps: Array, wanted: Array) -> Array:
    """Lay out each run's rows under the sorted steps `wanted`, given each row's step: (runs, steps), or `LOST`."""
    rows = np.full((len(runs), len(wanted)), LOST)
    for line, run in zip(rows, runs, strict=True):
        line[np.searchsorted(wanted, steps[run])] = run
    return rows


def first_rows(rows: Array) -> Array:
    """For each step, the row of the first entity that has it: (entities, steps) → (steps,)."""
    return rows[(rows != LOST).argmax(axis=0), np.arange(rows.shape[1])]


def values_at(values: Floats, rows: Array) -> Floats:
    """The values (table's rows, columns) at these rows, with NaN for one that is `LOST`."""
    return np.where((rows == LOST)[..., None], np.nan, values[rows])


def require_half(values: Floats, entities: Sequence[str], where: str, steps: Array, columns: Sequence[str]) -> None:
    """Refuse one split's values (entities, steps, columns) if over half of its entities lack any one of them."""
    lost = np.isnan(values)
    if len(scarce := np.argwhere(2 * lost.sum(axis=0) > len(values))):
        step, column = scarce[0]
        lacking = [entity for entity, lacks in zip(entities, lost[:, step, column], strict=True) if lacks]
        raise InputError(
            f'{where}: step {steps[step]} has no value of "{columns[column]}" for {listed(lacking)}, which is over '
            "half of their split. Give every entity the same steps, but for a few that were lost."
        )


def _sorted_rows(table: Table, keys: Mapping[str, pl.Series], steps: Array) -> dict[tuple[str, ...], Array]:
    """Group a table's rows by the keys, each group in the order of its steps. A step given twice is refused."""
    frame = pl.DataFrame({**keys, "step": steps}).with_row_index("row").sort(*keys, "step", "row")
    rows = frame["row"].to_numpy().astype(np.int64)
    begins = frame.select(pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in keys)).to_series()
    if len(again := np.flatnonzero(~begins.to_numpy()[1:] & (np.diff(steps[rows]) == 0))):
        row = int(rows[again + 1].min())
        what = ", ".join(f'{key} "{values[row]}"' for key, values in keys.items())
        raise InputError(f"{table.place(row)}: {what} has step {steps[row]} twice. Keep one row.")
    names = frame.filter(begins).select(*keys).rows()
    return dict(zip(names, np.split(rows, np.flatnonzero(begins.to_numpy())[1:]), strict=True))


def _feature_names(table: Table, keys: Sequence[str]) -> list[str]:
    """A table's columns of features: not the keys, nor true attributes, which would give away the answer."""
    return feature_columns(table, [*keys, *table.starting("attribute_")])


def require_new_actions(test: Script, known: Script, table: str) -> None:
    """Refuse a test word whose actions were already fitted under another name, which `design` would miss."""
    for word, actions in zip(test.words, test.actions, strict=True):
        for other, others in zip(known.words, known.actions, strict=True):
            openly = word == other or set(adjacencies(word)) & set(adjacencies(other))
            if not openly and np.array_equal(actions, others[: len(actions)]):
                raise InputError(
                    f'{table}: the test word "{word}" has the actions that "{other}" begins with, '
                    "so it tests nothing new. Correct its actions, or hold out another word."
                )


def require_equal_readouts(script: Script, table: str) -> None:
    """Refuse two reversed words with different numbers of scored steps, since they are subtracted."""
    lengths = dict(zip(script.words, script.readouts, strict=True))
    for a, b in reverse_pairs(script.words):
        if lengths[a] != lengths[b]:
            raise InputError(
                f'{table}: "{a}" has {lengths[a]} scored steps and its reverse "{b}" has {lengths[b]}. '
                "Their readouts are subtracted, so score as many of each."
            )


def write_execution_files(parts: Parts, folder: Path) -> dict[str, Json]:
    """Write a study's parts as the tables that a user would give, and return their `[source]` table.

    The trajectories go to Parquet, since they run to millions of rows.
    """
    facts, bundles = parts["train"].facts, [parts[split] for split in SPLITS]
    entities = [parts[split].tables["entities"].with_columns(split=pl.lit(split)) for split in SPLITS]
    pl.concat(entities).write_csv(folder / "entities.csv")
    frames = [_trajectory_rows(part, word) for part in bundles for word in part.facts["words"]]
    pl.concat(frames).write_parquet(folder / "trajectories.parquet")
    files = {}
    for number, name in enumerate(facts["modalities"]):
        files[name] = f"modality-{name if name.isascii() and name.isalnum() else number}.csv"
        frames = [_long_rows(part, part.arrays[f"evidence/{name}"], facts["features"][name]) for part in bundles]
        pl.concat(frames).write_csv(folder / files[name])
    return {
        "kind": "files",
        "trajectories": "trajectories.parquet",
        "entities": "entities.csv",
        "modalities": files,
    }


def _long_rows(part: Bundle, values: Floats, columns: list[str]) -> pl.DataFrame:
    """Turn values (entities, steps, columns) into a table with a row for each entity and step."""
    entities, steps, _ = values.shape
    names = part.tables["entities"]["entity"].gather(np.repeat(np.arange(entities), steps))
    keys = {"entity": names, "step": np.tile(np.arange(steps), entities)}
    return pl.DataFrame(keys | dict(zip(columns, np.reshape(values, (entities * steps, -1)).T, strict=True)))


def _trajectory_rows(part: Bundle, word: str) -> pl.DataFrame:
    """One word's actions and observations in a part, as rows of the table of trajectories."""
    script, observed = script_of(part, [word]), part.arrays[f"observed/{word}"]
    actions = np.tile(np.pad(script.actions[0], ((1, 0), (0, 0))), (len(observed), 1, 1))
    rows = _long_rows(
        part, np.concatenate([actions, observed], axis=2), part.facts["actions"] + part.facts["observables"]
    )
    scored = pl.Series("scored", np.tile(np.pad(script.scored[0], (1, 0)), len(observed)))
    return rows.select("entity", pl.lit(word).alias("word"), "step", scored, pl.exclude("entity", "step"))
