"""Telling actions that were commanded from "actions" that were worked out afterwards, from the states."""

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import state_columns

_MOST_STEPS, _LEAST_STEPS = 2_000, 50


def are_derived(forest: Forest) -> bool:
    """Whether some component of the actions is the change of a variable, to the last bit, in every step.

    Adding a command to a state rounds it, so that subtracting the two states does not give all of its bits back. Round
    numbers lose none, and so show nothing.
    """
    steps = forest.ordinary_walks(1)
    steps = steps[evenly_spaced(len(steps), _MOST_STEPS)]
    numbers = [c for c in forest.table.select(state_columns(forest.table)) if c.dtype.is_float()]
    if forest.inputs is None or len(steps) < _LEAST_STEPS:
        return False
    actions = forest.inputs[steps[:, 1]]
    return any(_is_a_change(actions, column.to_numpy()[steps]) for column in numbers)


def _is_a_change(actions: Floats, values: Floats) -> bool:
    """Whether a column of `actions` is the difference of `values`, (steps, 2), with as many bits as they have."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    own = single if np.array_equal(single, values) else values
    change = own[:, 1] - own[:, 0]
    uses_last_bit = change / np.spacing(np.abs(own).max(axis=1)) % 2 != 0
    if uses_last_bit.sum() < max(_LEAST_STEPS / 2, (change != 0).sum() / 4):
        return False
    return any((actions == each[:, None]).all(axis=0).any() for each in (change, values[:, 1] - values[:, 0]))
