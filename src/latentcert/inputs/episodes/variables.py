"""States whose variables have names: a dictionary of arrays, a data frame, or an array with named fields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError, listed
from latentcert.inputs.episodes.framing import Framing, Ragged, is_listed
from latentcert.inputs.episodes.values import as_columns, holds_vectors
from latentcert.inputs.forest import MOST_STATES
from latentcert.inputs.in_memory import as_mapping
from latentcert.inputs.observations import Observations, renumbered

_FEWEST_COUNTS = 6


@dataclass(frozen=True)
class Variables:
    """The true state at each frame, as one column for each variable."""

    columns: dict[str, pl.Series]
    """By the names that a table gives variables which have none: `state`, or `state_0`, `state_1`, …"""
    names: dict[str, str]
    """The user's name for each of those columns. It is empty if they gave none."""
    labels: dict[str, pl.Series] = field(default_factory=dict)
    """Those of a dictionary's variables that are labels, by column. A table would take whole numbers for numbers."""

    @classmethod
    def of(cls, states: Any, name: str, framing: Framing) -> Self:
        """Read states in any form, and align them to the frames. Each entry of a dictionary is read as if alone."""

        def aligned(value: Any, called: str) -> Array:
            """An input's value at each frame."""
            return framing.at_frames(Ragged.of_values(value, called, framing.flat))

        if (entries := named_entries(states, name)) is not None:
            return cls._of_entries(entries, name, aligned)
        columns = as_columns("state", aligned(states, name))
        headers = list(getattr(states[0] if is_listed(states) else states, "columns", ()))
        if len(set(headers)) != len(columns) or not all(isinstance(header, str) for header in headers):
            return cls(columns, {})
        return cls(columns, _names(list(columns), headers))

    @classmethod
    def _of_entries(cls, entries: Mapping[Any, Any], name: str, aligned: Callable[[Any, str], Array]) -> Self:
        """The variables of a dictionary. An entry "q" with a last axis gives "q_0", "q_1", …"""
        found: list[tuple[str, pl.Series]] = []
        for key, value in entries.items():
            own = list(as_columns("state", aligned(value, f'{name}["{key}"]')).values())
            found += [(f"{key}_{index}" if len(own) > 1 else str(key), column) for index, column in enumerate(own)]
        if not found or len(dict(found)) < len(found):
            raise InputError(f"{name} has the variables {listed([n for n, _ in found]) or 'none'}. Name each once.")
        for variable, column in found:
            if column.dtype == pl.String and column.n_unique() > MOST_STATES:
                raise InputError(
                    f'{name}["{variable}"] has {column.n_unique():,} different labels; the limit is {MOST_STATES:,}. '
                    "If they are numbers, give them as floats."
                )
        is_label = len(found) == 1 and found[0][1].dtype == pl.String
        columns = {"state" if is_label else f"state_{index}": column for index, (_, column) in enumerate(found)}
        labels = {key: column for key, column in renumbered("state_", columns).items() if column.dtype == pl.String}
        return cls(columns, _names(list(columns), [variable for variable, _ in found]), {} if is_label else labels)

    def named(self) -> dict[str, pl.Series]:
        """The columns for a table that the user gets: `state_x` for a variable that they called "x"."""
        if not self.names or "state" in self.columns:
            return self.columns
        return {f"state_{n}": column for n, column in zip(self.names.values(), self.columns.values(), strict=True)}


def with_counts_as_numbers(observations: Observations) -> Observations:
    """Read as a number each variable of whole-numbered labels that behaves as a count."""
    rows, parent = observations.rows, observations.rows["parent"].to_numpy()
    counts = {}
    for column in rows.select(observations.variables).select(pl.col(pl.String)):
        values = column.str.strip_suffix(".0").cast(pl.Int64, strict=False)
        if not values.has_nulls() and _is_count(values.to_numpy(), parent):
            counts[column.name] = values.cast(pl.Float64)
    if "state" in counts:
        rows = rows.with_columns(**counts).rename({"state": "state_0"})
        return replace(observations, rows=rows, names={"state_0": observations.names.get("state", "state")})
    return replace(observations, rows=rows.with_columns(**counts))


def _is_count(values: Array, parent: Array) -> bool:
    """Whether whole numbers take several values, and move by steps that are small and all of one order of size.

    The index of a cell on a board fails that, as it moves by 1 and by the board's width. So does a cycle, as it wraps.
    """
    sizes = np.setdiff1d(np.abs(values - values[parent])[parent >= 0], [0])
    if not len(sizes) or len(np.unique(values)) < _FEWEST_COUNTS:
        return False
    return bool(4 * sizes[-1] <= np.ptp(values) and (sizes[1:] < 3 * sizes[:-1]).all())


def by_variable(rows: list[Any], name: str) -> Any:
    """Turn a list of dictionaries into a dictionary of lists. Any other list stays as it is."""
    if not any(isinstance(row, Mapping) for row in rows):
        return rows
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise InputError(f"The dictionaries of {name} differ in their keys. Give each the same variables.")
    return {key: [row[key] for row in rows] for key in rows[0]}


def named_entries(states: Any, name: str) -> Mapping[Any, Any] | None:
    """States or actions by name, if they are a dictionary, one for each episode or frame, or named fields."""
    if isinstance(states, np.ndarray) and states.dtype.names:
        return {key: states[key] for key in states.dtype.names}
    if isinstance(states, list | tuple):
        return as_mapping(by_variable([as_mapping(each) or each for each in states], name))
    columns = {header: states[header] for header in getattr(states, "columns", ())}
    if any(holds_vectors(np.asarray(each)) or np.ndim(each) > 1 for each in columns.values()):
        return columns
    return as_mapping(states)


def _names(columns: list[str], names: list[str]) -> dict[str, str]:
    """Each name under the column that holds its variable, once a table of observations has put them in order."""
    return renumbered("state_", dict(zip(columns, names, strict=True)))
