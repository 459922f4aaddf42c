"""Actions with arguments that come as a dictionary of arrays, in a log or from a user's planner."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.errors import InputError, listed
from latentcert.inputs.combinations import Combinations
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.inputs.episodes.values import as_numpy
from latentcert.inputs.episodes.variables import named_entries
from latentcert.inputs.in_memory import as_mapping
from latentcert.inputs.observations import Timing


def read_actions(origin: Any, name: str, framing: Framing, timing: Timing | None) -> tuple[Ragged, Combinations | None]:
    """Read actions in any form. Those with arguments become one label a row, and come with their combinations."""
    if (entries := named_entries(origin, name)) is None:
        return Ragged.of_values(origin, name, framing.flat), None
    each = {str(key): Ragged.of_values(value, f'{name}["{key}"]', framing.flat) for key, value in entries.items()}
    if len(each) < 2:
        raise InputError(f"{name} has under two entries. Join its parts into one array, or add the arguments.")
    first = next(iter(each.values()))
    rows = framing.rows(first, 1, timing)[0]
    for entry in each.values():
        if entry.values.ndim > 1 or entry.values.dtype.kind not in "iufbUSTO":
            raise InputError(
                f"{entry.name} has {entry.shape} and the type {entry.values.dtype}, and an argument is one label a "
                "step. If the actions are numbers, join their parts into one array, with a last axis of components."
            )
        if len(entry.values) != len(first.values) or not np.array_equal(framing.rows(entry, 1, timing)[0], rows):
            raise InputError(f"{entry.name} has {entry.shape}, and {first.name} has {first.shape}. Give them alike.")
    # Padding may hold anything, so only the rows of real steps are read.
    used = rows[rows >= 0]
    given = {key: entry.values[used] for key, entry in each.items()}
    given = {key: values if np.ma.is_masked(values) else np.ma.getdata(values) for key, values in given.items()}
    combinations, labels = Combinations.of(given, name)
    values = np.full(len(first.values), None, object)
    values[used] = labels.to_numpy()
    return replace(first, values=values, name=name), combinations


def planned_labels(answer: Any, count: int, combinations: Combinations, labels: Sequence[str]) -> Floats:
    """The place among `labels` of each action in a planner's answer, which has an array (count, steps) by each name."""
    entries, names = as_mapping(answer) or {}, list(combinations.given)
    given = {name: as_numpy(entries[name], "the planner's result") for name in names if name in entries}
    shape, *others = {values.shape for values in given.values()} or [()]
    if len(given) < len(names) or others or len(shape) != 2 or shape[0] != count or not shape[1]:
        raise InputError(f"The planner must return a dictionary of {listed(names)}, each of shape ({count}, steps).")
    places = {label: place for place, label in enumerate(labels)}
    planned = combinations.labels_of({name: values.ravel() for name, values in given.items()})
    if unknown := [label for label in planned if label not in places]:
        raise InputError(f'The planner returned the action "{unknown[0]}". Return one of {listed(labels)}.')
    return np.array([places[label] for label in planned], np.float64).reshape(shape)
