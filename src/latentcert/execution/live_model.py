"""What execution asks of a user's own executor, and the single steps that any step executor learns from."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from latentcert.execution.chart import ReadoutChart
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle

OwnStep = Callable[[Floats, Floats, Floats], Floats]
"""observation (n, d), action (n, k), theta (n, rank) → the next observation (n, d), in the user's units.

With a history, the first two are (n, history, d) and (n, history, k), the oldest first.
"""


class Transitions(NamedTuple):
    """One row for each step of each fitting word of each training entity, in the user's units."""

    observation: Floats
    action: Floats
    theta: Floats
    next_observation: Floats


def transitions(train: Bundle, chart: ReadoutChart, history: int = 1) -> Transitions:
    """Rows run over entities, then words, then steps. Before a word, the system rests, with actions of zero."""
    if history > 1:
        observed = [_windows(train.arrays[f"observed/{word}"][:, :-1], history, "edge") for word in chart.words]
        taken = np.concatenate(
            [_windows(train.arrays[f"actions/{w}"][None], history, "constant")[0] for w in chart.words]
        )
        before = np.concatenate(observed, axis=1)
        return transitions(train, chart)._replace(
            observation=before.reshape(-1, *before.shape[2:]), action=np.tile(taken, (len(before), 1, 1))
        )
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


def _windows(values: Floats, history: int, before: Literal["edge", "constant"]) -> Floats:
    """(n, steps, width) → (n, steps, history, width)"""
    padded = np.pad(values, ((0, 0), (history - 1, 0), (0, 0)), before)
    return np.lib.stride_tricks.sliding_window_view(padded, history, axis=1).swapaxes(2, 3)
