"""Reading a table of observations into trees with actions, states and splits, and saying how it was understood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.checks.check import GateSettings
from latentcert.errors import InputError, listed
from latentcert.inputs.forest import (
    MOST_ACTIONS,
    MOST_STATES,
    REWARD,
    TERMINATED,
    bare_forest,
    leaves,
    runs_of,
    subforest,
)
from latentcert.inputs.splits import SHARES, assign_splits, read_splits, refuse_straddling
from latentcert.inputs.state import state_columns
from latentcert.inputs.tables.table import Table, natural, read_table
from latentcert.inputs.tables.types import given_type
from latentcert.method import SPLITS

Timing = Literal["from", "to"]
"""Whether the action in a row is taken "from" that row's frame, or led "to" it."""
TIMING_ADVICE = (
    'Set action_timing="from" if each is taken from its frame, as in most logs, or action_timing="to" if it led to it.'
)

_COLUMNS = (
    *("id", "parent", "episode", "step", "action", "action_*", "state", "state_*", REWARD, TERMINATED),
    *("group", "unit", "split", "tag_*", "text", "answer", "model_answer"),
)
_FEW_GROUPS = 10
_BLOCKS_ADVICE = "To cut a few long recordings into episodes in time order, set blocks, such as blocks=100."
_SHOWN = 12
_LONG_EPISODE, _FEW_UNITS = 200, GateSettings().min_units


@dataclass(frozen=True)
class Observations:
    """A user's table of observations, checked, with each row's parent, action, state, group and split."""

    name: str
    rows: pl.DataFrame
    """The observations in the user's order. `parent` is a row number, or −1."""
    trees: pl.Series
    """The name of each row's episode or tree."""
    places: Array
    """Each row's place in the table as it was given, some of whose rows a stride or a gap may leave out."""
    used: list[str]
    """The names of the table's columns that were read."""
    passed_over: list[str]
    """The names of the table's columns that were not read."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The user's name for each state column of `rows` that has another there."""
    action_type: np.dtype[Any] | None = None
    """The type in which the table held the actions, if it had one."""

    @classmethod
    def read(
        cls,
        origin: object,
        name: str,
        seed: int,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        prompts: bool = False,
        timing: Timing | None = None,
        shares: Sequence[int] = SHARES,
    ) -> Self:
        """Read and check a table of observations. Without a `split` column, groups are split by `seed` and `shares`.

        With `prompts`, every row needs a `text`, and may have the `position` of the token to read.
        """
        table = read_table(origin, name, expected=_COLUMNS, columns=columns or {}, encoding=encoding)
        ids, parent = _read_lineage(table)
        root = _find_roots(table, ids, parent)
        tree = table.text("episode") if table.has("episode") and not table.has("parent") else ids.gather(root)
        group = _per_tree(table, "group", table.text("group"), root) if table.has("group") else tree
        if table.has("split"):
            split = _per_tree(table, "split", read_splits(table), root)
            refuse_straddling(table, group, split)
        else:
            split = assign_splits(group, None, seed, shares)
        actions, own = _actions(table, parent, timing)
        rows = {
            "id": ids,
            "parent": parent,
            **actions,
            **_states(table),
            **({} if prompts else _outcomes(table, parent, own)),
            "group": group,
            "unit": _per_tree(table, "unit", table.text("unit"), root) if table.has("unit") else group,
            "split": split,
            **{c: table.text(c) for c in (*table.starting("tag_"), "answer", "model_answer") if table.has(c)},
            **({"text": table.text("text", required=True, verbatim=True)} if prompts else {}),
            **({"position": _positions(table)} if prompts and table.has("position") else {}),
        }
        # The rows always have an id, but a table of episodes gave it by other columns.
        known = set(rows) if table.has("parent") else {*rows, "episode", "step"} - {"id"}
        prefixes = tuple(f"{kind}_" for kind in ("action", "state") if kind not in rows)
        used = [column for column in table.columns if column in known or column.startswith(prefixes)]
        others = [column for column in table.columns if column not in known and not column.startswith(prefixes)]
        given, stored = table.starting("state_"), [column for column in rows if column.startswith("state_")]
        names = {} if _are_numbered(given) else {a: b for a, b in zip(stored, given, strict=False) if a != b}
        actions = given_type(
            table, origin, ["action"] if "action" in rows else table.starting("action_"), columns or {}
        )
        return cls(name, pl.DataFrame(rows), tree, np.arange(len(table)), used, others, names, actions)

    def order(self, prefix: str) -> tuple[int, ...]:
        """For each of the table's columns with this prefix, its place among those of `rows`.

        It is empty if the order is the same, as it is where the names only count: `action_0`, `action_1`, …
        """
        given = [column for column in self.used if column.startswith(prefix)]
        stored = sorted(given, key=natural)
        return () if given == stored or _are_numbered(given) else tuple(map(stored.index, given))

    @property
    def variables(self) -> list[str]:
        """The state columns of `rows`, in the order in which the user gave them."""
        columns = state_columns(self.rows)
        return [columns[place] for place in self.order("state_")] or columns

    @property
    def branches(self) -> bool:
        """Whether any row has several children, so that the data are trees and not plain episodes."""
        return self.rows.filter(pl.col("parent") >= 0)["parent"].is_duplicated().any()

    def part(self, split: str) -> tuple[pl.DataFrame, Array]:
        """One split's table, sorted by id so that the user's order changes nothing, and its rows' numbers in `rows`."""
        rows = self.rows.select("id", "split").with_row_index("original").filter(split=split).sort("id")
        original = rows["original"].to_numpy().astype(np.int64)
        return subforest(self.rows.drop("split"), original), original

    def counts(self) -> dict[str, dict[str, int]]:
        """For each split, how many observations, steps, groups and units it holds."""
        counts = {}
        for split in SPLITS:
            rows = self.rows.filter(split=split)
            counts[split] = {
                "observations": rows.height,
                "steps": int((rows["parent"] >= 0).sum()),
                "groups": rows["group"].n_unique(),
                "units": rows["unit"].n_unique(),
            }
        return counts

    def require_steps(self) -> None:
        """Refuse data whose train or test split has no step at all."""
        for split, count in self.counts().items():
            if split != "dev" and not (count["steps"] and bare_forest(self.part(split)[0], roots_only=True).steps()):
                groups = self.rows["group"].n_unique()
                few = groups < _FEW_GROUPS and "text" not in self.rows.columns
                raise InputError(
                    f"There is no step in {split}, since the {groups} group{'s' * (groups > 1)} of {self.name} "
                    f"{'are' if groups > 1 else 'is'} held out whole. Add more episodes or groups with actions. "
                    + (_BLOCKS_ADVICE if few else "Or give a split column.")
                )


def user_table(part: pl.DataFrame, split: str) -> pl.DataFrame:
    """Turn one split's table back into the form that a user writes, with parents by id and a `split` column."""
    parents = part["id"].gather(part["parent"].replace(-1, None))
    return part.drop("answer_mass", "final_token", strict=False).with_columns(parent=parents, split=pl.lit(split))


def _are_numbered(columns: Sequence[str]) -> bool:
    """Whether columns such as `state_0` and `state_1` have only numbers to tell them apart."""
    return all(column.partition("_")[2].isdigit() for column in columns)


def _read_lineage(table: Table) -> tuple[pl.Series, Array]:
    """Each row's id and its parent's row (−1 for a root), from the columns id and parent, or episode and step."""
    if not table.has("parent") and (table.has("episode") or table.has("step")):
        return _lineage_of_episodes(table)
    table.require("id", "parent")
    table.text("id", required=True)
    ids, parents = table.ids("id", "parent")
    _refuse_repeats(table, ids, "id")
    known = pl.DataFrame({"name": ids}).with_row_index("row")
    rows = pl.DataFrame({"name": parents}).join(known, on="name", how="left", maintain_order="left")["row"]
    if len(orphans := (rows.is_null() & parents.is_not_null()).arg_true()):
        raise InputError(
            f'{table.place(orphans[0])}: the parent "{parents[orphans[0]]}" is no row\'s id. '
            "Add that row, or leave the parent empty for a root."
        )
    return ids, rows.cast(pl.Int64).fill_null(-1).to_numpy()


def _lineage_of_episodes(table: Table) -> tuple[pl.Series, Array]:
    """Each row's id, "episode/step", and the row of the step before it. Refuses a gap in an episode's steps."""
    episodes = table.text("episode", required=True)
    if table.has("step"):
        steps = table.integers("step")
    else:
        counts = runs_of(episodes.to_numpy(), table.place)[1]
        steps = np.arange(len(table)) - np.repeat(np.cumsum(counts) - counts, counts)
    ids = episodes + "/" + pl.Series(steps).cast(pl.String)
    _refuse_repeats(table, ids, "episode and step")
    codes = episodes.rank("dense").to_numpy()
    order = np.lexsort((steps, codes))
    follows = codes[order[1:]] == codes[order[:-1]]
    later, earlier = order[1:][follows], order[:-1][follows]
    if len(gaps := np.flatnonzero(steps[later] - steps[earlier] != 1)):
        row, before = int(later[gaps[0]]), int(earlier[gaps[0]])
        raise InputError(
            f'{table.place(row)}: episode "{episodes[row]}" jumps from step {steps[before]} to {steps[row]}. '
            "Add the missing steps, or start a new episode here."
        )
    parent = np.full(len(table), -1)
    parent[later] = earlier
    return ids, parent


def _refuse_repeats(table: Table, ids: pl.Series, what: str) -> None:
    """Refuse a table in which two rows have the same id."""
    if len(repeats := (~ids.is_first_distinct()).arg_true()):
        raise InputError(
            f'{table.place(repeats[0])}: the {what} "{ids[repeats[0]]}" is used twice. Give each row its own.'
        )


def _find_roots(table: Table, ids: pl.Series, parent: Array) -> Array:
    """The row of each row's root. Refuses parents that form a cycle."""
    above = np.where(parent < 0, np.arange(len(parent)), parent)
    # Every pass doubles the generations climbed, so only a cycle is left after this many.
    for _ in range(len(parent).bit_length()):
        if (parent[above] < 0).all():
            break
        above = above[above]
    if len(lost := np.flatnonzero(parent[above] >= 0)):
        row = int(above[lost[0]])
        raise InputError(
            f'{table.place(row)}: "{ids[row]}" is its own ancestor, so the parents form a cycle. '
            "Leave the parent of a tree's first observation empty."
        )
    return above


def _per_tree(table: Table, column: str, values: pl.Series, root: Array) -> pl.Series:
    """Give every row its root's value in a column such as `group`. Refuses a row that has another."""
    inherited = values.gather(root)
    if len(empty := inherited.is_null().arg_true()):
        raise InputError(f"{table.place(root[empty[0]])}: this root has no {column}. Fill it in, or remove the column.")
    if len(strays := (values != inherited).arg_true()):
        row = strays[0]
        raise InputError(
            f'{table.place(row)}: the {column} is "{values[row]}", but that of its tree\'s root '
            f'({table.place(root[row])}) is "{inherited[row]}". Give a whole tree one {column}.'
            + (f" {_BLOCKS_ADVICE}" if column == "split" and table.has("episode") else "")
        )
    return inherited


def _actions(table: Table, parent: Array, timing: Timing | None) -> tuple[dict[str, pl.Series], Array]:
    """The action that led to each row, null for a root: the column `action` of labels, or `action_*` of numbers.

    Then, for each row, the table's row that holds the step which led to it.
    """
    is_root, components = parent < 0, table.starting("action_")
    if components and not table.has("action"):
        numbers = table.numbers(components, finite=False)
        own = _action_rows(table, parent, timing, np.isfinite(numbers).sum(axis=1) > 0)
        numbers = numbers[own]
        lacking, stray = np.isnan(numbers).any(axis=1), np.nan_to_num(numbers).any(axis=1)
        numbers[is_root] = np.nan
        columns = renumbered(
            "action_", {n: pl.Series(v).fill_nan(None) for n, v in zip(components, numbers.T, strict=True)}
        )
    else:
        actions = table.text("action")
        own = _action_rows(table, parent, timing, actions.is_not_null().to_numpy())
        actions = actions.gather(own)
        real = actions.filter(~is_root).drop_nulls().unique()
        if len(real) > MOST_ACTIONS:
            raise InputError(
                f"{table.name} has {len(real):,} different actions; the limit is {MOST_ACTIONS}. "
                "If they are numbers, rename the column action_0 to make the action continuous."
            )
        # A word that only roots have, such as "start", just marks them.
        lacking, stray = actions.is_null().to_numpy(), actions.is_in(real.implode()).fill_null(False).to_numpy()
        columns = {"action": actions.set(pl.Series(is_root), None)}
    if timing is None and len(rows := np.flatnonzero(stray & is_root)):
        raise InputError(
            f"{table.place(rows[0])}: a root has an action, so there is one for each frame. {TIMING_ADVICE} "
            "Or give each row the action that led to it, and leave a root's empty."
        )
    if len(rows := np.flatnonzero(lacking & ~is_root)):
        way = "is taken from" if timing == "from" else "led to"
        raise InputError(
            f"{table.place(own[rows[0]])}: the action is empty or not finite. It is the one that {way} its row: "
            "fill it in."
        )
    return columns, own


def _outcomes(table: Table, parent: Array, own: Array) -> dict[str, pl.Series]:
    """The columns `reward` and `terminated`, where the table has them. `own` is the row of each row's step."""
    columns, is_root = {}, parent < 0
    if table.has(REWARD):
        rewards = table.numbers([REWARD], finite=False)[own, 0]
        if len(rows := np.flatnonzero(np.isnan(rewards) & ~is_root)):
            raise InputError(
                f"{table.place(own[rows[0]])}: the reward is empty or not finite. Fill it in, with 0 for none, "
                f'or set ignore = ["{REWARD}"].'
            )
        columns[REWARD] = pl.Series(rewards).set(pl.Series(is_root), None)
    if table.has(TERMINATED):
        flags = table.booleans(TERMINATED, empty=False)
        # Where a log lacks the frame that its last step led to, the ending goes to the last frame that it has.
        columns[TERMINATED] = pl.Series((flags[own] & ~is_root) | (flags & leaves(parent)))
    return columns


def _action_rows(table: Table, parent: Array, timing: Timing | None, filled: Array) -> Array:
    """For each row, the table row that holds the action which led to it. `filled` marks rows with an action.

    That is its parent under `timing="from"`, unless no root has an action: then each row already holds its own.
    """
    is_root = parent < 0
    if timing != "from" or not filled[is_root].any():
        return np.arange(len(parent))
    if len(forks := (pl.Series(parent).is_duplicated() & pl.Series(~is_root)).arg_true()):
        raise InputError(
            f'{table.place(parent[forks[0]])} has several children, so its one action cannot be taken "from" it. '
            "Give each row the action that led to it, and leave action_timing out."
        )
    return np.where(is_root, np.arange(len(parent)), parent)


def renumbered(prefix: str, columns: dict[str, Any]) -> dict[str, Any]:
    """Rename columns to `prefix` and a zero-padded number, if sorting their names would change their order."""
    if list(columns) == sorted(columns):
        return columns
    return {f"{prefix}{index:0{len(str(len(columns)))}d}": values for index, values in enumerate(columns.values())}


def _states(table: Table) -> dict[str, pl.Series]:
    """A table's state columns, each as numbers or as labels."""
    if table.has("state"):
        return {"state": _labels(table, "state")}
    names = table.starting("state_")
    numeric = [name for name in names if not _holds_labels(table, name)]
    numbers = dict(zip(numeric, table.numbers(numeric).T, strict=True))
    return renumbered("state_", {n: pl.Series(numbers[n]) if n in numbers else _labels(table, n) for n in names})


def _positions(table: Table) -> Array:
    """A table's `position` column: the token to read in each prompt."""
    try:
        return table.integers("position")
    except InputError as error:
        raise InputError(
            f"{error} That column gives the token to read in each prompt. "
            'If it means another thing, set ignore = ["position"].'
        ) from None


def _holds_labels(table: Table, column: str) -> bool:
    """Whether a state column holds labels. Numbers with a unit, such as "0.12 rad", are none, and are refused later."""
    cells = table.cells[column]
    if cells.dtype != pl.String or table.is_numeric(column):
        return cells.dtype == pl.Boolean
    return cells.str.contains(r"^\W*\d*[.,]\d").sum() <= len(cells) / 2


def _labels(table: Table, column: str) -> pl.Series:
    """A state column as text labels. Refuses an empty cell, or more different labels than the limit."""
    states = table.text(column, required=True)
    if (count := states.n_unique()) > MOST_STATES:
        raise InputError(
            f"{table.name} has {count:,} different states; the limit is {MOST_STATES:,}. "
            "If they are numbers, rename the column state_0 to make the state numeric."
        )
    return states


def understood(observations: Observations) -> list[str]:
    """Notes that tell the user how their episodes, actions and states were read, and point out likely mistakes."""
    rows, sizes = observations.rows, observations.trees.unique_counts().to_numpy()
    kinds = ("tree", "rows") if observations.branches else ("episode", "frames")
    span = f"{sizes.min():,}" + (f" to {sizes.max():,}" if np.ptp(sizes) else "")
    read = f"Read {len(sizes):,} {kinds[0]}{'s' * (len(sizes) > 1)} of {span} {kinds[1]}, {rows.height:,} in all."
    notes = [" ".join([read, _describe_actions(rows), _describe_state(rows, observations.names)])]
    if observations.used:
        others = listed(observations.passed_over, len(observations.passed_over)) or "none"
        notes.append(f"Columns used: {listed(observations.used, 3 * _SHOWN)}. Passed over: {others}.")
    for kind, way in (
        ("action", "as whole numbers with no last axis"),
        ("state", 'as text that is no number, such as "v0", or with no last axis'),
    ):
        numbers = [column for column in rows.select(pl.col(f"^{kind}_.*$")) if column.dtype != pl.String]
        if numbers and all((column == column.round()).all() for column in numbers):
            notes.append(
                f"The {kind}s are all whole numbers, and were read as numbers, with an order and a scale. If they are "
                f'labels, give them {way}, or in a table as the column "{kind}".'
            )
        if kind in rows.columns and rows[kind].str.contains(r"^-?\d*\.\d*[1-9]").any():
            notes.append(
                f'The column "{kind}" holds fractions, and was read as labels. To read numbers, name it "{kind}_0".'
            )
    if np.median(sizes) >= _LONG_EPISODE and rows.filter(split="test")["unit"].n_unique() < _FEW_UNITS:
        notes.append(
            f"Test has under {_FEW_UNITS} independent episodes, which is too few for most checks. {_BLOCKS_ADVICE}"
        )
    return notes


def _describe_actions(rows: pl.DataFrame) -> str:
    """A sentence on whether the actions were read as labels or as numbers, and which."""
    if "action" in rows.columns:
        labels = rows["action"].drop_nulls().unique().sort().to_list()
        return f"The actions are {len(labels)} label{'s' * (len(labels) != 1)}: {listed(labels, _SHOWN)}."
    count = rows.select(pl.col("^action_.*$")).width
    return f"The actions are numbers, with {count} component{'s' * (count > 1)}."


def _describe_state(rows: pl.DataFrame, called: Mapping[str, str]) -> str:
    """A sentence on which of the state's variables were read as numbers, and which as labels."""
    if "state" in rows.columns:
        return f"The state is one label, with {rows['state'].n_unique():,} values."
    variables = rows.select(pl.col("^state_.*$"))
    kinds = {
        "numbers": [called.get(column.name, column.name) for column in variables if column.dtype != pl.String],
        "labels": [called.get(column.name, column.name) for column in variables if column.dtype == pl.String],
    }
    described = "; ".join(f"as {kind}: {listed(names, _SHOWN)}" for kind, names in kinds.items() if names)
    return f"The state's variables are read {described}." if described else "There is no state."
