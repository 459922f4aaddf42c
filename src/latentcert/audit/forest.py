"""A stored part as a forest of observations, with its steps, paths and evidence. Closure and rollout share it."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell, Rule, decide
from latentcert.audit.figures import Claimed, Stage
from latentcert.audit.findings import Bounded, Findings, Slack, as_frame, settle_table, states_in
from latentcert.audit.folder import table_digest
from latentcert.audit.inference import codes, places
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.ridge import Tall, norms, small_blocks, take
from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.records import Verdict

Word = tuple[str, ...]
CONTINUOUS = "all"
_FROM_THE_MODEL = ("final_token", "model_answer", "answer_mass")
TEST = "test"
INFORMATIVE_GATES = {"rounding_ratio": 1.0}


@dataclass(frozen=True)
class Subspace:
    """A stored subspace of a site: the `reader` gives its coordinates, and the `writer` puts them back."""

    reader: Floats
    writer: Floats

    @property
    def rank(self) -> int:
        """The number of the subspace's dimensions."""
        return self.reader.shape[1]

    def coordinates(self, site: Array) -> Floats:
        """Each row's coordinates in the subspace; one column of zeros at rank 0."""
        found = np.zeros((len(site), max(self.rank, 1)))
        for rows in small_blocks(*site.shape):
            found[rows, : self.rank] = take(site, rows) @ self.reader
        return found

    def patched(self, start: Floats, donor: Floats) -> Floats:
        """A whole representation, with a donor's coordinates in the subspace in place of its own."""
        return start + (donor[: self.rank] - start @ self.reader) @ self.writer.T


def stored_subspace(fitted: Bundle, site: str) -> Subspace | None:
    """Reads a site's subspace from the fitted bundle; None if the site is used whole."""
    names = fitted.facts["sites"][site].get("subspace")
    return Subspace(fitted.arrays[names["reader"]], fitted.arrays[names["writer"]]) if names else None


@dataclass(frozen=True)
class Walks:
    """Walks through a forest, as row numbers. Each line has a walk's start, and then the row after each action."""

    rows: Array

    @property
    def source(self) -> Array:
        """The row at which each walk starts."""
        return self.rows[:, 0]

    @property
    def end(self) -> Array:
        """The row at which each walk ends."""
        return self.rows[:, -1]

    @property
    def length(self) -> int:
        """The number of actions in each walk."""
        return self.rows.shape[1] - 1

    def __len__(self) -> int:
        """The number of walks."""
        return len(self.rows)

    def __getitem__(self, which: slice | Array) -> "Walks":
        """The walks that a slice, a mask or an index picks."""
        return Walks(self.rows[which])


def joined(walks: list[Walks], length: int = 1) -> Walks:
    """Concatenates several `Walks`, each of `length` steps, into one. An empty list gives no walks."""
    return Walks(np.concatenate([np.empty((0, length + 1), np.int64), *(each.rows for each in walks)]))


def spread_evenly(count: int, most: int = 2000) -> Array:
    """The places of an evenly spread sample of at most `most` among `count` things."""
    return np.arange(min(count, most)) * count // max(min(count, most), 1)


def state_columns(table: pl.DataFrame) -> pl.DataFrame:
    """The columns of a table of observations that hold the state, in the sorted order of their names."""
    names = ["state"] if "state" in table.columns else sorted(n for n in table.columns if n.startswith("state_"))
    return table.select(names)


def state_labels(table: pl.DataFrame) -> pl.Series | None:
    """Each row's state as one text; None unless all its variables are labels."""
    columns = state_columns(table)
    if not columns.width or any(dtype.is_numeric() for dtype in columns.dtypes):
        return None
    return columns.select(pl.concat_str(pl.all(), separator="\x1f")).to_series()


class Forest:
    """A stored part of the data, as trees of observations in which an action leads from each row to its children."""

    def __init__(self, bundle: Bundle, labels: list[str], roots_only: bool) -> None:
        """Reads a part's bundle. `labels` are the known states, and `roots_only` starts steps only at roots."""
        self.bundle, self.table, self.roots_only = bundle, bundle.tables["observations"], roots_only
        self.parent: Array = self.table["parent"].to_numpy()
        self.unit = codes(self.table["unit"]) + 1
        self.inputs = self._numbers("action_")
        self.variables = state_columns(self.table).rename(bundle.facts.get("names", {}), strict=False)
        names = state_labels(self.table)
        self.labels = places(names, labels) if labels and names is not None else None
        self.action = self.text("action") if self.inputs is None else pl.repeat(CONTINUOUS, len(self.unit), eager=True)
        self.plain: Array = self.text("tag_scaffold").is_null().to_numpy()
        self._coordinates: dict[str, Floats] = {}

    def within(self, subspaces: Mapping[str, Subspace]) -> "Forest":
        """A copy of the part in which each of these sites is replaced by its coordinates in a subspace."""
        other = copy.copy(self)
        other._coordinates = {name: subspace.coordinates(self.site(name)) for name, subspace in subspaces.items()}
        return other

    def _numbers(self, prefix: str) -> Floats | None:
        """The columns whose names have that prefix, as a matrix; None if there are none."""
        names = sorted(name for name in self.table.columns if name.startswith(prefix))
        return self.table.select(names).to_numpy().astype(np.float64) if names else None

    def text(self, column: str) -> pl.Series:
        """A column of the observations; all null if there is no such column."""
        if column in self.table.columns:
            return self.table[column]
        return pl.repeat(None, self.table.height, dtype=pl.String, eager=True)

    def site(self, name: str) -> Array:
        """The representations at a site: (rows, width)."""
        return self._coordinates[name] if name in self._coordinates else self.bundle.arrays[f"site/{name}"]

    def inputs_of(self, walks: Walks) -> Floats | None:
        """Each walk's continuous action vectors, side by side; None for discrete actions."""
        return None if self.inputs is None else np.hstack([self.inputs[rows] for rows in walks.rows.T[1:]])

    @cached_property
    def depth(self) -> Array:
        """The number of actions between each row and its root."""
        # Each round doubles the reach, so a long trajectory costs a few passes, and a cycle is found.
        depth, above = (self.parent >= 0).astype(np.int64), self.parent.copy()
        for _ in range(len(depth).bit_length() + 1):
            climbing = np.flatnonzero(above >= 0)
            depth[climbing] += depth[above[climbing]]
            above[climbing] = above[above[climbing]]
        if (above >= 0).any():
            raise ValueError("the observations' parents form a cycle")
        return depth

    @cached_property
    def root(self) -> Array:
        """The row number of each row's root."""
        above = np.where(self.parent < 0, np.arange(len(self.parent)), self.parent)
        for _ in range(int(self.depth.max(initial=0)).bit_length()):
            above = above[above]
        return above

    def walks(self, length: int, roots_only: bool, ends: Array | None = None) -> Walks:
        """All walks of `length` actions through rows without a scaffold, or those with the given `ends`."""
        rows = [np.flatnonzero(self.plain) if ends is None else ends[self.plain[ends]]]
        for _ in range(length):
            above = self.parent[rows[0]]
            keep = (above >= 0) & self.plain[above]
            rows = [column[keep] for column in (above, *rows)]
        found = Walks(np.column_stack(rows))
        return found[self.parent[found.source] < 0] if roots_only else found

    def by_word(self, walks: Walks) -> Iterator[tuple[Word, Walks]]:
        """Groups walks by their sequence of actions, in sorted order."""
        names = pl.DataFrame({str(n): self.action.gather(rows) for n, rows in enumerate(walks.rows.T[1:])})
        groups = names.with_row_index().group_by(names.columns).agg("index").sort(names.columns)
        for word, members in zip(groups.drop("index").rows(), groups["index"], strict=True):
            yield word, walks[members.to_numpy()]

    @cached_property
    def steps(self) -> dict[str, Walks]:
        """The walks of one action, by action."""
        return {word[0]: walks for word, walks in self.by_word(self.walks(1, self.roots_only))}

    @cached_property
    def paths(self) -> dict[Word, Walks]:
        """The walks of two different actions, by pair."""
        walks = self.walks(2, self.roots_only)
        if self.inputs is None:
            return {word: each for word, each in self.by_word(walks) if word[0] != word[1]}
        return dict(self.by_word(walks[(self.inputs[walks.rows[:, 1]] != self.inputs[walks.end]).any(axis=1)]))

    def steps_of(self, actions: list[str]) -> Walks:
        """The steps of these actions, joined in their order."""
        return joined([self.steps[action] for action in actions if action in self.steps])

    def undoings(self, scaffold: str | None) -> dict[str, Walks]:
        """The steps that end in a prompt of that scaffold, by action."""
        rows = np.flatnonzero(self.in_scaffold(scaffold) & (self.parent >= 0))
        return {word[0]: walks for word, walks in self.by_word(Walks(np.column_stack([self.parent[rows], rows])))}

    def in_scaffold(self, scaffold: str | None) -> Array:
        """Whether each row is a prompt of that scaffold."""
        return self.text("tag_scaffold").eq_missing(scaffold).to_numpy() & ~self.plain

    @property
    def has_answers(self) -> bool:
        """Whether the part holds a model's answers, and a right answer for any row."""
        return "model_answer" in self.table.columns and self.text("answer").is_not_null().any()

    def accuracy(self, rows: Array) -> float | None:
        """The share of the model's answers that are right, among these rows; None if none has a right answer."""
        right = (self.text("model_answer") == self.text("answer")).gather(rows).drop_nulls()
        return float(right.to_numpy().mean()) if len(right) else None


def check_forests(cell: Cell, parts: Mapping[str, Forest]) -> None:
    """Checks a cell's parts against their frozen counts and prompts, and that they have the same sites."""
    counts, names = {}, {key: dict[str, pl.Series]() for key in ("id", "group")}
    for part, forest in parts.items():
        with cell.about("loaded", part).reading():
            table = forest.table
            counts[part] = {
                "observations": table.height,
                "steps": int(np.sum(forest.parent >= 0)),
                "groups": table["group"].n_unique(),
                "units": table["unit"].n_unique(),
            }
            for key, by_part in names.items():
                by_part[part] = table[key]
    cell.check_parts(counts, names)
    prompts = cell.identity["inputs"].get("prompts")
    for part, forest in parts.items():
        here, facts = cell.about("loaded", part), forest.bundle.facts
        with here.reading():
            for key in ("sites", "model", "precision"):
                here.equal(f"the fact {key}", facts[key], parts["train"].bundle.facts[key])
            here.equal("the fact names", facts.get("names"), parts["train"].bundle.facts.get("names"))
            for site in facts["sites"]:
                here.equal(f"the number of rows of site {site}", len(forest.site(site)), forest.table.height)
        if prompts:
            same = table_digest(forest.table.drop(_FROM_THE_MODEL, strict=False)) == prompts[part]
            here.require(same, "does not hold the prompts that frozen.json fixed")


@dataclass(frozen=True)
class Held:
    """A held-out part that is scored, with its stored evidence."""

    part: Forest
    known: list[Forest]
    """The parts that were open before it, `train` first."""
    evidence: Bundle
    here: Findings
    claimed: Claimed
    prefix: str = ""
    """How the names of its tables and arrays begin."""

    @classmethod
    def test(cls, cell: Cell, parts: Mapping[str, Forest]) -> "Held":
        """The part `test`, with its evidence."""
        evidence = cell.bundle("scored", TEST)
        claimed = Claimed.of(evidence.facts)
        return cls(parts[TEST], [parts["train"], parts["dev"]], evidence, cell.about("scored", TEST), claimed)

    @classmethod
    def rehearsal(cls, cell: Cell, parts: Mapping[str, Forest]) -> "Held":
        """The part `dev`, with the evidence of a rehearsal of the sealed claims on it."""
        evidence = cell.bundle("scored", DEVELOPMENT)
        claimed = Claimed(metrics=under("dev.", evidence.facts["metrics"]))
        return cls(parts["dev"], [parts["train"]], evidence, cell.about("scored", DEVELOPMENT), claimed, "dev/")

    def table(self, name: str) -> pl.DataFrame | None:
        """The stored table of evidence called `name`; None if there is none."""
        return self.evidence.tables.get(self.prefix + name)

    def stored(self, name: str, column: str, rows: slice) -> Array | None:
        """Some rows of a stored column, for use where rounding leaves a choice; None if the table lacks them."""
        table = self.table(name)
        if table is None or not {column, f"{column}_0"} & set(table.columns) or table.height < rows.stop:
            return None
        return states_in(table[rows], column)

    def required(self, name: str) -> pl.DataFrame:
        """A stored table of evidence that cannot be recomputed. Its absence ends the cell's audit."""
        if (table := self.table(name)) is None:
            raise self.here.fatal(f"table {self.prefix}{name}: is missing")
        return table

    def taken(self, name: str, column: str, count: int) -> Array:
        """The first `count` rows of a stored column that cannot be recomputed. Their absence ends the cell's audit."""
        if (found := self.stored(name, column, slice(0, count))) is None:
            raise self.here.fatal(f"table {self.prefix}{name}: does not hold {count} rows of the column {column}")
        return found

    def array(self, name: str, shape: tuple[int, ...], nan: bool = False) -> Floats:
        """A stored array of evidence, as float64. The cell's audit ends unless it has that shape and is finite.

        With `nan`, it may hold NaN too.
        """
        found = self.evidence.arrays.get(self.prefix + name)
        if found is None or found.shape != shape or not (np.isfinite(found) | (nan and np.isnan(found))).all():
            raise self.here.fatal(f"does not hold {self.prefix}{name}, finite and of the shape {shape}")
        return np.asarray(found, np.float64)

    def settle_columns(self, name: str, columns: Mapping[str, Array | Bounded]) -> pl.DataFrame:
        """Does as `settle`, for a table that is given by its columns."""
        slack = as_frame({key: each.slack for key, each in columns.items() if isinstance(each, Bounded)})
        return self.settle(name, as_frame(columns), {column.name: column.to_numpy() for column in slack})

    def settle(self, name: str, mine: pl.DataFrame, slack: Slack | Mapping[str, Slack]) -> pl.DataFrame:
        """Compares a recomputed table with the stored table `name`, and returns the one to go on from."""
        return settle_table(self.prefix + name, self.evidence.tables, mine, slack, self.here)


def under(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics whose names have that prefix, without it."""
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def add_rehearsal(rules: Mapping[str, Rule], development: Stage, rehearsed: Stage) -> None:
    """Adds a rehearsal's metrics to the development stage under `dev.`, with whether each sealed claim held."""
    checks = {claim: stage.outcomes(claim) for stage in (development, rehearsed) for claim in stage.checks}
    for name, claim in decide(rules, checks, (DEVELOPMENT, TEST)).items():
        if rules[name].stage == TEST:
            rehearsed.measure(name, float(claim.verdict == Verdict.SUPPORTED))
    development.metrics |= {f"dev.{name}": value for name, value in rehearsed.metrics.items()}
    development.ranking = rehearsed.ranking
    development.as_stored |= {f"dev.{name}" for name in rehearsed.as_stored}


def displacements(site: Array, walks: Walks) -> Tall:
    """Each walk's end minus its start, at a site."""
    return Tall(len(walks), site.shape[1], lambda rows: take(site, walks.end[rows]) - take(site, walks.source[rows]))


def lengths(site: Array, walks: Walks) -> Floats:
    """The distance from each walk's start to its end, at a site."""
    return np.concatenate([[], *(norms(block) for _, block in displacements(site, walks).blocks())])


def informative(cell: Cell, spread: float, displacement: float, rounding: float) -> Stage:
    """A development stage with the checks of `informative`: starts vary, and steps move them, beyond rounding."""
    stage = Stage()
    for name, length in (("spread", spread), ("displacement", displacement)):
        ratio = min(length / rounding, 1e18) if rounding and length else 0.0
        stage.check("informative", f"{name}_over_rounding", ratio, ">", cell.gates["rounding_ratio"], "ours")
    stage.measure("displacement.rms", displacement)
    stage.measure("displacement.rounding", rounding)
    return stage
