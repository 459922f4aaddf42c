"""What a rollout study is expected to cost, the user's own model aside."""

from collections.abc import Mapping, Sequence

from latentcert.method import Cost
from latentcert.trajectories.effect import MOST_STARTS

CHOICE_STARTS = CHOICES = STORED_STARTS = 16
from latentcert.trajectories.rollout.fitted import is_projected, most_components
from latentcert.trajectories.rollout.predicting import batch_size
from latentcert.trajectories.rollout.settings import MOST_STARTS_A_TREE, RolloutProtocol

_FLOAT = 8.0
_LIBRARIES = 2.2e8
"""The bytes that a process holds before it has any data."""
_READINGS = 4
"""The table of steps has this many columns a variable: the truth, and three readings."""
_READINGS_AT_PEAK = _READINGS + 3
"""A diagnostic's rollouts are held beside that table."""


def rollout_cost(
    protocol: RolloutProtocol,
    variables: int,
    counts: Mapping[str, Mapping[str, int]],
    widths: Sequence[int],
    actions: int = 1,
) -> Cost:
    """Estimate one cell's time, peak memory and disk, with its diagnostics, from constants measured on one core.

    `widths` are the sites', and `actions` counts the discrete actions or the components of a continuous one.
    """
    rows, width = sum(count["observations"] for count in counts.values()), max(widths)
    starts = max(_most_starts(protocol, count) for part, count in counts.items() if part != "train")
    steps = starts * protocol.horizon
    predicted = (2 * starts + CHOICE_STARTS * CHOICES) * protocol.horizon * 1

    seconds = 0.5 + sum(rows * (2e-5 + 6e-8 * each) for each in widths) + predicted * (3e-5 + 2e-8 * width)
    seconds += variables * (0.06 + 3e-7 * predicted + 6e-3 * protocol.horizon)

    projected = is_projected(protocol.history, width)
    components = min(width, most_components(protocol.history)) if projected else width
    stored_frames = _FLOAT * 1 * STORED_STARTS * protocol.horizon * components
    data = rows * (500 + _FLOAT * (5 * variables + projected * components)) + 16e3 * width
    matching = 3 * _FLOAT * min(counts["train"]["observations"] * starts, 2**22)
    evidence = steps * (100 + _FLOAT * (_READINGS_AT_PEAK * variables + 3 * actions)) + 2 * stored_frames
    rolling = evidence + _batch_bytes(protocol, starts, width, components, variables)

    disk = rows * (60 + 4 * sum(widths) + _FLOAT * variables) + stored_frames
    disk += steps * _FLOAT * (3 + _READINGS * variables + actions)
    memory = _LIBRARIES + data + matching + rolling
    if rolling < data:
        return Cost(seconds, memory, disk)
    return Cost(seconds, memory, disk, cut="Use a shorter horizon, or fewer state variables, samples or test episodes")


def _most_starts(protocol: RolloutProtocol, count: Mapping[str, int]) -> int:
    """An upper bound on a part's starts, from its counts of rows and trees, whatever the episodes' lengths."""
    rows = count["observations"]
    trees = rows - count["steps"] if "steps" in count else count["units"]
    rows_for_all_its_starts = protocol.history + protocol.horizon - 1 + MOST_STARTS_A_TREE
    return min(MOST_STARTS, MOST_STARTS_A_TREE * trees, MOST_STARTS_A_TREE * rows // rows_for_all_its_starts)


def _batch_bytes(protocol: RolloutProtocol, starts: int, width: int, components: int, variables: int) -> float:
    """The memory that rolling out one batch takes: its frames, the reader's windows, and every sample's readings."""
    batch = min(starts, batch_size(protocol.history + protocol.horizon, width))
    values = 3 * width + (3 + protocol.history) * components + (1 + 4) * variables
    return _FLOAT * batch * protocol.horizon * values
