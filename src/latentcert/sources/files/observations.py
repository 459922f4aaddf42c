"""A table of observations, checked and cut into the parts of a dataset of trajectories."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from latentcert.closure.settings import ClosureProtocol
from latentcert.dynamics.forest import MOST_STATES, subforest
from latentcert.dynamics.parts import bare_forest
from latentcert.readers.table import Table
from latentcert.readers.tables import read_table
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError, suggestion
from latentcert.sources.files.lineage import find_roots, read_lineage
from latentcert.sources.splits import SPLITS, assign_splits, read_splits, refuse_straddling

_COLUMNS = (
    *("id", "parent", "episode", "step", "action", "action_*", "state", "state_*"),
    *("group", "unit", "split", "tag_*", "text", "answer", "model_answer"),
)
MOST_ACTIONS = 256


@dataclass(frozen=True)
class Observations:
    name: str
    rows: pl.DataFrame
    """In the user's order. `parent` is a row number, or −1."""

    @classmethod
    def read(
        cls,
        origin: object,
        name: str,
        seed: int,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        prompts: bool = False,
    ) -> Self:
        table = read_table(origin, name, expected=_COLUMNS, columns=columns or {}, encoding=encoding)
        if not len(table):
            raise InputError(f"{name} has no rows. Give one row for each observation.")
        ids, parent = read_lineage(table)
        root = find_roots(table, ids, parent)
        tree = table.text("episode") if table.has("episode") and not table.has("parent") else ids.gather(root)
        group = _per_tree(table, "group", table.text("group"), root) if table.has("group") else tree
        if table.has("split"):
            split = _per_tree(table, "split", read_splits(table), root)
            refuse_straddling(table, group, split)
        else:
            split = assign_splits(group, None, seed)
        rows = {
            "id": ids,
            "parent": parent,
            **_actions(table, parent),
            **_states(table),
            "group": group,
            "unit": _per_tree(table, "unit", table.text("unit"), root) if table.has("unit") else group,
            "split": split,
            **{c: table.text(c) for c in (*table.starting("tag_"), "answer", "model_answer") if table.has(c)},
            **({"text": table.text("text", required=True, verbatim=True)} if prompts else {}),
        }
        return cls(name, pl.DataFrame(rows))

    def part(self, split: str) -> tuple[pl.DataFrame, Array]:
        """The split's table, sorted by id so that the user's row order changes nothing, and those rows' numbers."""
        rows = self.rows.select("id", "split").with_row_index("original").filter(split=split).sort("id")
        original = rows["original"].to_numpy().astype(np.int64)
        return subforest(self.rows.drop("split"), original), original

    def counts(self) -> dict[str, dict[str, int]]:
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

    def require_fit(self, protocol: ClosureProtocol, reads: Collection[str]) -> None:
        """Refuse a table that cannot be fitted and tested, or that lacks what the protocol names."""
        labels = [c.name for c in self.rows.select(pl.col("^state_.*$")) if c.dtype == pl.String]
        if labels and "label_variables" not in reads:
            raise InputError(
                f'{self.name}: the column "{labels[0]}" holds text, and method version 1 takes one label or else '
                "numbers. Correct it, or use method_version = 2 in a new run folder."
            )
        self.require_steps()
        self.require_known(protocol)

    def require_steps(self) -> None:
        for split, count in self.counts().items():
            if split != "dev" and not (count["steps"] and bare_forest(self.part(split)[0], roots_only=True).steps()):
                raise InputError(
                    f"{self.name} has no step in {split}: {self.rows['group'].n_unique()} groups are split whole. "
                    "Add more trees or groups with actions, or give a split column."
                )

    def require_known(self, protocol: ClosureProtocol) -> None:
        tags = [name for name in self.rows.columns if name.startswith("tag_")]
        for column in protocol.strata:
            if column not in tags:
                raise InputError(
                    f'protocol.strata names "{column}", no tag_* column of {self.name}. {suggestion(column, tags)}'
                )
        actions = set(self.rows["action"].drop_nulls().unique()) if "action" in self.rows.columns else set()
        named = {
            "commuting": protocol.commuting or [],
            "matched_pairs": protocol.matched_pairs or [],
            "inverses": (protocol.inverses or {}).items(),
            "families": [protocol.families],
        }
        for key, groups in named.items():
            for action in (action for group in groups for action in group if action not in actions):
                raise InputError(
                    f'protocol.{key} names "{action}", no action of {self.name}. {suggestion(action, actions)}'
                )


def user_table(part: pl.DataFrame, split: str) -> pl.DataFrame:
    """The inverse of `Observations.part`."""
    parents = part["id"].gather(part["parent"].replace(-1, None))
    return part.drop("answer_mass", "final_token", strict=False).with_columns(parent=parents, split=pl.lit(split))


def _per_tree(table: Table, column: str, values: pl.Series, root: Array) -> pl.Series:
    """A value that belongs to a whole tree. Rows under the root may leave it empty."""
    inherited = values.gather(root)
    if len(empty := inherited.is_null().arg_true()):
        raise InputError(f"{table.place(root[empty[0]])}: this root has no {column}. Fill it in, or remove the column.")
    if len(strays := (values != inherited).arg_true()):
        row = strays[0]
        raise InputError(
            f'{table.place(row)}: the {column} is "{values[row]}", but that of its tree\'s root '
            f'({table.place(root[row])}) is "{inherited[row]}". Give a whole tree one {column}.'
        )
    return inherited


def _actions(table: Table, parent: Array) -> dict[str, pl.Series]:
    is_root = parent < 0
    components = table.starting("action_")
    if components and not table.has("action"):
        numbers = table.numbers(components, finite=False)
        lacking, stray = np.isnan(numbers).any(axis=1), np.nan_to_num(numbers).any(axis=1)
        numbers[is_root] = np.nan
        columns = _renumbered(
            "action_", {n: pl.Series(v).fill_nan(None) for n, v in zip(components, numbers.T, strict=True)}
        )
    else:
        actions = table.text("action")
        real = actions.filter(~is_root).drop_nulls().unique()
        if len(real) > MOST_ACTIONS:
            raise InputError(
                f"{table.name} has {len(real):,} different actions; the limit is {MOST_ACTIONS}. "
                "If they are numbers, rename the column action_0 to make the action continuous."
            )
        # A word that only roots have, such as "start", just marks them.
        lacking, stray = actions.is_null().to_numpy(), actions.is_in(real.implode()).fill_null(False).to_numpy()
        columns = {"action": actions.set(pl.Series(is_root), None)}
    way = "The action is the one that led to its row"
    if len(rows := np.flatnonzero(stray & is_root)):
        raise InputError(
            f"{table.place(rows[0])}: a root has an action. {way}: leave it empty for a root, "
            "and if yours is the action taken next, move the column down one row."
        )
    if len(rows := np.flatnonzero(lacking & ~is_root)):
        raise InputError(f"{table.place(rows[0])}: the action is empty or not finite. {way}: fill it in.")
    return columns


def _renumbered(prefix: str, columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
    """Parts take components in the sorted order of their names, so x2 and x10 are renumbered to keep theirs."""
    if list(columns) == sorted(columns):
        return columns
    return {f"{prefix}{index:0{len(str(len(columns)))}d}": values for index, values in enumerate(columns.values())}


def _states(table: Table) -> dict[str, pl.Series]:
    if table.has("state"):
        return {"state": _labels(table, "state")}
    names = table.starting("state_")
    numeric = [name for name in names if not _holds_labels(table, name)]
    numbers = dict(zip(numeric, table.numbers(numeric).T, strict=True))
    return _renumbered("state_", {n: pl.Series(numbers[n]) if n in numbers else _labels(table, n) for n in names})


def _holds_labels(table: Table, column: str) -> bool:
    """Numbers with units, such as "0.12 rad", are no labels. They are left for the reader of numbers to refuse."""
    cells = table.cells[column]
    if cells.dtype != pl.String or table.is_numeric(column):
        return False
    return cells.str.contains(r"^\W*\d*[.,]\d").sum() <= len(cells) / 2


def _labels(table: Table, column: str) -> pl.Series:
    states = table.text(column, required=True)
    if (count := states.n_unique()) > MOST_STATES:
        raise InputError(
            f"{table.name} has {count:,} different states; the limit is {MOST_STATES:,}. "
            "If they are numbers, rename the column state_0 to make the state numeric."
        )
    return states
