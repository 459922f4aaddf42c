"""A user's own finite world, from a table of transitions."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.builtin.finite.worlds import World
from latentcert.readers.table import Table
from latentcert.readers.tables import read_table
from latentcert.schema.errors import InputError, suggestion

_COLUMNS = ("state", "action", "next_state")
# The least leaves states to fit on, to select on and to hold out. Every pair of actions gets a map of its own.
_SIZES = {"states": (6, 4_096), "actions": (2, 64)}


def read_world(origin: object, name: str, columns: Mapping[str, str], encoding: str | None = None) -> World:
    """States and actions are sorted by name, so that the order of the rows changes nothing."""
    table = read_table(origin, name, expected=_COLUMNS, columns=columns, encoding=encoding)
    table.require(*_COLUMNS)
    _, action, _ = (table.text(column, required=True) for column in _COLUMNS)
    state, target = table.ids("state", "next_state")
    states, actions = state.unique().sort().to_list(), action.unique().sort().to_list()
    if len(unknown := (~target.is_in(states).fill_null(False)).arg_true()):
        row = unknown[0]
        written = table.text("next_state")[row]
        raise InputError(
            f'{table.place(row)}: the next_state "{written}" is an unknown state: no row starts from it. '
            f"{suggestion(written, states)} Correct it, or add that state's rows."
        )
    _require_function(table, pl.DataFrame({"state": state, "action": action, "target": target}))
    for (kind, (least, most)), names in zip(_SIZES.items(), (states, actions), strict=True):
        if not least <= len(names) <= most:
            raise InputError(f"{name} has {len(names):,} {kind}. Give a world with {least} to {most:,}.")

    transitions = np.full((len(states), len(actions)), -1, np.int64)
    source, move, end = (
        cells.replace_strict(names, range(len(names))).to_numpy()
        for cells, names in ((state, states), (action, actions), (target, states))
    )
    transitions[source, move] = end
    if len(gaps := np.argwhere(transitions < 0)):
        raise InputError(
            f'{name} is incomplete: no row says where the action "{actions[gaps[0, 1]]}" leads from the state '
            f'"{states[gaps[0, 0]]}" ({len(gaps):,} of {transitions.size:,} rows are missing). Add a row for every '
            "state and action; where an action does nothing, repeat the state as its next_state."
        )
    return World(tuple(states), tuple(actions), transitions)


def _require_function(table: Table, rows: pl.DataFrame) -> None:
    rows = rows.with_row_index("first").with_columns(
        pl.col("first").first().over("state", "action"), earlier=pl.col("target").first().over("state", "action")
    )
    if len(clashes := (rows["target"] != rows["earlier"]).arg_true()):
        first, state, action, target, earlier = rows.row(clashes[0])
        raise InputError(
            f'{table.place(clashes[0])}: the table is not a function. The action "{action}" leads from "{state}" to '
            f'"{target}" here, and to "{earlier}" in row {table.rows[first]}. Keep one of the two rows.'
        )
