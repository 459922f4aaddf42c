"""Reading a table of observations into trees with actions, states and splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Json
from latentcert.errors import InputError, listed
from latentcert.inputs.combinations import Combinations
from latentcert.inputs.forest import (
    MOST_ACTIONS,
    MOST_STATES,
    REWARD,
    TERMINATED,
    bare_forest,
    leaves,
    subforest,
)
from latentcert.inputs.lineage import find_roots, read_clock, read_lineage
from latentcert.inputs.renaming import require_named_columns
from latentcert.inputs.splits import SHARES, assign_splits, read_splits, refuse_straddling
from latentcert.inputs.state import state_columns
from latentcert.inputs.tables.table import Table, natural, read_table
from latentcert.inputs.tables.types import given_type, is_text, with_vectors_spread
from latentcert.method import SPLITS

Timing = Literal["from", "to"]
"""Whether the action in a row is taken "from" that row's frame, or led "to" it."""
TIMING_ADVICE = (
    'Set action_timing="from" if each is taken from its frame, as in most logs, or action_timing="to" if it led to it.'
)
CUT_BY, LOGGED_TIMING = "cut_by", "logged_timing"
"""Columns by which `read_episodes` says what showed an episode's start, and how the data set timed its actions."""
LOGGED_FORM, LOGGED_JUMPS = "logged_form", "logged_jumps"
"""Columns by which it gives a type and shape of the actions that columns lose, and says that the ends are final."""

_COLUMNS = (
    *("id", "parent", "episode", "step", "action", "action_*", "state", "state_*", REWARD, TERMINATED),
    *("group", "unit", "split", "tag_*", "text", "answer", "model_answer"),
)
FEW_GROUPS = 10
BLOCKS_ADVICE = "To cut a few long recordings into episodes in time order, set blocks, such as blocks=100."
_MOST_VALUES_OF_AN_ARGUMENT = 64
_MOST_FRACTIONS = 64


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
    timing: Timing | None = None
    """How the actions were timed, where each frame was logged with one."""
    clock: tuple[str, Array] | None = None
    """The name of a column of times, and its values in the table as it was given."""
    changes: list[str] = field(default_factory=list)
    """Sentences on where the episodes were found to end otherwise than the data said."""
    as_labels: Mapping[str, pl.Series] = field(default_factory=dict)
    """The text of a column `state` or `action` that was read as numbers. Earlier releases hashed it so."""
    logged: Mapping[str, str] = field(default_factory=dict)
    """The value of each of the columns `logged_form` and `logged_jumps` that the table has."""
    combinations: Combinations | None = None
    """The values behind each label, if the actions have arguments."""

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
        combinations: Combinations | None = None,
    ) -> Self:
        """Read and check a table of observations. Without a `split` column, groups are split by `seed` and `shares`.

        With `prompts`, every row needs a `text`, and may have the `position` of the token to read. `combinations`
        are those behind the labels of the column `action`, if it was made from arguments.
        """
        table = read_table(origin, name, expected=_COLUMNS, columns=columns or {}, encoding=encoding)
        require_named_columns(columns or {}, [table])
        table = with_vectors_spread(table, ("action", "state"))
        ids, parent = read_lineage(table)
        root = find_roots(table, ids, parent)
        tree = table.names("episode") if table.has("episode") and not table.has("parent") else ids.gather(root)
        group = _per_tree(table, "group", table.names("group"), root) if table.has("group") else tree
        if table.has("split"):
            split = _per_tree(table, "split", read_splits(table), root)
            refuse_straddling(table, group, split)
        else:
            split = assign_splits(group, None, seed, shares)
        labels = None if combinations is None else table.text("action")
        if _has_arguments(table):
            combinations, labels = Combinations.of_table(table, partial(is_text, origin, columns or {}))
        elif combinations is None:
            _refuse_arguments_beside_action(table)
        actions, own = _actions(table, parent, timing, labels)
        rows = {
            "id": ids,
            "parent": parent,
            **actions,
            **_states(table),
            **({} if prompts else _outcomes(table, parent, own)),
            "group": group,
            "unit": _per_tree(table, "unit", table.names("unit"), root) if table.has("unit") else group,
            "split": split,
            **{c: table.text(c) for c in (*table.starting("tag_"), "answer", "model_answer") if table.has(c)},
            **({"text": table.text("text", required=True, verbatim=True)} if prompts else {}),
            **({"position": _positions(table)} if prompts and table.has("position") else {}),
        }
        # The rows always have an id, but a table of episodes gave it by other columns.
        clock = None if table.has("parent") else read_clock(table, ("step",))
        known = set(rows) if table.has("parent") else {*rows, "episode", "step", clock and clock[0]} - {"id"}
        known |= {"action", "state", CUT_BY, LOGGED_TIMING, LOGGED_FORM, LOGGED_JUMPS}
        prefixes = tuple(f"{kind}_" for kind in ("action", "state") if not table.has(kind))
        used = [column for column in table.columns if column in known or column.startswith(prefixes)]
        others = [column for column in table.columns if column not in known and not column.startswith(prefixes)]
        given, stored = table.starting("state_"), [column for column in rows if column.startswith("state_")]
        names = {} if _are_numbered(given) else {a: b for a, b in zip(stored, given, strict=False) if a != b}
        dtype = given_type(
            table, origin, ["action"] if table.has("action") else table.starting("action_"), columns or {}
        )
        as_labels = {kind: table.text(kind) for kind in ("action", "state") if table.has(kind) and kind not in rows}
        if "action" in as_labels:
            as_labels["action"] = as_labels["action"].gather(own).set(pl.Series(parent < 0), None)
        return cls(
            name,
            pl.DataFrame(rows),
            tree,
            np.arange(len(table)),
            used,
            others,
            {"state_0": "state"} if "state" in as_labels else names,
            dtype,
            _logged_timing(table, timing if timing == "to" or (own != np.arange(len(own))).any() else None),
            clock,
            describe_cuts(table.text(CUT_BY), ids) if table.has(CUT_BY) else [],
            as_labels,
            {column: table.text(column)[0] or "" for column in (LOGGED_FORM, LOGGED_JUMPS) if table.has(column)},
            combinations,
        )

    @property
    def action_facts(self) -> dict[str, Json]:
        """What each split stores of the actions: their `combinations`, if they have arguments."""
        return {"combinations": self.combinations.facts(self.rows["action"])} if self.combinations else {}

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
        return self._parts[split]

    @cached_property
    def _parts(self) -> dict[str, tuple[pl.DataFrame, Array]]:
        """What `part` gives for each split."""
        ordered = self.rows.select("id", "split").with_row_index("original").sort("id")
        originals = {split: ordered.filter(split=split)["original"].to_numpy().astype(np.int64) for split in SPLITS}
        return {split: (subforest(self.rows.drop("split"), rows), rows) for split, rows in originals.items()}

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
                few = groups < FEW_GROUPS and "text" not in self.rows.columns
                raise InputError(
                    f"There is no step in {split}, since the {groups} group{'s' * (groups > 1)} of {self.name} "
                    f"{'are' if groups > 1 else 'is'} held out whole. Add more episodes or groups with actions. "
                    + (BLOCKS_ADVICE if few else "Or give a split column.")
                )


def user_table(part: pl.DataFrame, split: str) -> pl.DataFrame:
    """Turn one split's table back into the form that a user writes, with parents by id and a `split` column."""
    parents = part["id"].gather(part["parent"].replace(-1, None))
    return part.drop("answer_mass", "final_token", strict=False).with_columns(parent=parents, split=pl.lit(split))


def describe_cuts(causes: pl.Series, places: pl.Series) -> list[str]:
    """A sentence for each cause by which episodes were cut. `causes` is null in each row where none was."""
    said = []
    for cause in causes.drop_nulls().unique(maintain_order=True):
        at = places.filter(causes == cause).to_list()
        said.append(
            f"Episodes were cut in {len(at):,} place{'s' * (len(at) > 1)} by {cause}. New ones start at {listed(at)}."
        )
    return said


def _logged_timing(table: Table, applied: Timing | None) -> Timing | None:
    """How the actions were timed in the data set that the table was made from, or else in the table itself."""
    logged = table.text(LOGGED_TIMING)[0] if table.has(LOGGED_TIMING) else None
    return logged if logged in ("from", "to") else applied


def _are_numbered(columns: Sequence[str]) -> bool:
    """Whether columns such as `state_0` and `state_1` have only numbers to tell them apart."""
    return all(column.partition("_")[2].isdigit() for column in columns)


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
            + (f" {BLOCKS_ADVICE}" if column == "split" and table.has("episode") else "")
        )
    return inherited


def _has_arguments(table: Table) -> bool:
    """Whether a table's actions have arguments: it has several `action_*` columns, and one at least is no number."""
    columns = [] if table.has("action") else table.starting("action_")
    return len(columns) > 1 and any(_holds_labels(table, c) and table.text(c).count() for c in columns)


def _refuse_arguments_beside_action(table: Table) -> None:
    """Refuse an `action` of labels beside a column that looks like its argument, since that would be passed over."""
    if not table.has("action") or _holds_fractions(table, "action", _MOST_FRACTIONS):
        return
    for column in table.starting("action_"):
        if table.cells[column].dtype == pl.Boolean or _holds_fractions(table, column, 0):
            continue
        pairs = pl.DataFrame({"verb": table.text("action"), "value": table.text(column)}).drop_nulls().unique()
        if pairs["verb"].is_duplicated().any() and pairs["value"].n_unique() <= _MOST_VALUES_OF_AN_ARGUMENT:
            raise InputError(
                f'{table.name} has the column "action" beside "{column}", which varies within one action. If that is '
                f'an argument, rename "action" to "action_verb". If not, rename "{column}" or leave it out.'
            )


def _actions(
    table: Table, parent: Array, timing: Timing | None, labels: pl.Series | None
) -> tuple[dict[str, pl.Series], Array]:
    """The action that led to each row, null for a root: the column `action` of labels, or `action_*` of numbers.

    Then, for each row, the table's row that holds the step which led to it. `labels` are those of any combinations.
    """
    is_root, components = parent < 0, table.starting("action_") if labels is None else []
    is_number = table.has("action") and _holds_fractions(table, "action", _MOST_FRACTIONS)
    if is_number or (components and not table.has("action")):
        numbers = table.numbers(["action"] if is_number else components, finite=False)
        components = ["action_0"] if is_number else components
        own = _action_rows(table, parent, timing, np.isfinite(numbers).sum(axis=1) > 0)
        numbers = numbers[own]
        lacking, stray = np.isnan(numbers).any(axis=1), np.nan_to_num(numbers).any(axis=1)
        numbers[is_root] = np.nan
        columns = renumbered(
            "action_", {n: pl.Series(v).fill_nan(None) for n, v in zip(components, numbers.T, strict=True)}
        )
    else:
        actions = table.text("action") if labels is None else labels
        own = _action_rows(table, parent, timing, actions.is_not_null().to_numpy())
        actions = actions.gather(own)
        real = actions.filter(~is_root).drop_nulls().unique()
        if len(real) > MOST_ACTIONS and labels is None:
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
        is_number = _holds_fractions(table, "state")
        return (
            {"state_0": pl.Series(table.numbers(["state"])[:, 0])} if is_number else {"state": _labels(table, "state")}
        )
    names = table.starting("state_")
    numeric = [name for name in names if not _holds_labels(table, name)]
    numbers = dict(zip(numeric, table.numbers(numeric).T, strict=True))
    return renumbered("state_", {n: pl.Series(numbers[n]) if n in numbers else _labels(table, n) for n in names})


def _holds_fractions(table: Table, column: str, most: int = 0) -> bool:
    """Whether a column holds numbers that are not all whole, with over `most` different values."""
    cells = table.text(column)
    if (
        not cells.str.contains(r"[.,]\d*[1-9]|\d[eE]-\d").any()
        or cells.n_unique() <= most
        or not table.is_numeric(column)
    ):
        return False
    try:
        return bool((np.nan_to_num(table.numbers([column], finite=False)) % 1).any())
    except InputError:
        # A few names such as "1.2" and "exit" are labels. Among many numbers, a word is a slip.
        if cells.n_unique() > _MOST_FRACTIONS:
            raise
        return False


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
