"""What execution asks of a user's own executor, and the single steps that any step executor learns from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentcert.execution.chart import ReadoutChart
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle

OwnStep = Callable[[Floats, Floats, Floats], Floats]
"""observation (n, d), action (n, k), theta (n, rank) → the next observation (n, d), in the user's units."""


class Transitions(NamedTuple):
    """One row for each step of each fitting word of each training entity, in the user's units."""

    observation: Floats
    action: Floats
    theta: Floats
    next_observation: Floats


def transitions(train: Bundle, chart: ReadoutChart) -> Transitions:
    """Rows run over entities, then words, then steps."""
    observed = [train.arrays[f"observed/{word}"] for word in chart.words]
    before, after = (np.concatenate([each[:, cut] for each in observed], axis=1) for cut in (np.s_[:-1], np.s_[1:]))
    actions = np.concatenate([train.arrays[f"actions/{word}"] for word in chart.words])
    entities, steps, observables = before.shape
    return Transitions(
        before.reshape(-1, observables),
        np.tile(actions, (entities, 1)),
        np.repeat(chart.coordinates(train), steps, axis=0),
        after.reshape(-1, observables),
    )
