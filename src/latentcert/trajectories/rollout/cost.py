"""What a rollout study is expected to cost, the user's own model aside."""

from collections.abc import Mapping, Sequence

from latentcert.inputs.state import State, Variable
from latentcert.method import OPEN_PARTS, Cost
from latentcert.trajectories.rollout.frames import is_projected, most_components
from latentcert.trajectories.rollout.predicting import STORED_STARTS, batch_size
from latentcert.trajectories.rollout.settings import RolloutProtocol
from latentcert.trajectories.space import Quantity, Space
from latentcert.trajectories.trial import most_starts

_FLOAT = 8.0
_LIBRARIES = 2.8e8
"""The bytes that a process holds before it has any data."""
_STORED, _AT_PEAK = 8, 26
"""How many numbers are stored for each judged start, step and column, and how many the challenger holds at once."""


def rollout_cost(
    protocol: RolloutProtocol,
    columns: int,
    counts: Mapping[str, Mapping[str, int]],
    widths: Sequence[int],
    actions: int = 1,
) -> Cost:
    """Estimate one cell's time, peak memory and disk, from constants measured on one core.

    `columns` counts the state's numbers and labels, `widths` are the sites', and `actions` counts the discrete actions
    or the components of a continuous one. The time is for a model with errors to learn. An exact one takes about half,
    and one that does not pass up to twice that, since the diagnostics then judge two references.
    """
    rows, width = sum(count["observations"] for count in counts.values()), max(widths)
    starts, judged = _starts(protocol, columns, counts)
    steps, projected = starts * protocol.horizon, is_projected(protocol.history, width)
    components = min(width, most_components(protocol.history)) if projected else width

    seconds = 1.5 + sum(rows * (2e-5 + 6e-8 * each) + 4 * is_projected(protocol.history, each) for each in widths)
    seconds += 2 * steps * (protocol.samples or 1) * (3e-6 + 2e-8 * components + 6e-9 * width * projected)
    seconds += bool(columns) * 3e-4 * starts + 3e-6 * steps * columns

    data = rows * (500 + _FLOAT * (5 * columns + projected * components)) + 16e3 * width
    judging = bool(columns) * 15e3 * starts + steps * _FLOAT * (_AT_PEAK * columns + 5 * actions)
    rolling = _batch_bytes(protocol, starts, width, components, columns)
    evidence = protocol.horizon * (judged * (40 + _FLOAT * _STORED * columns) + _FLOAT * STORED_STARTS * components)

    disk = rows * (60 + 4 * sum(widths) + _FLOAT * columns) + evidence
    memory = _LIBRARIES + data + max(judging, rolling) + evidence
    if judging < data:
        return Cost(seconds, memory, disk)
    return Cost(seconds, memory, disk, cut="Use a shorter horizon, or fewer state variables")


def _starts(protocol: RolloutProtocol, columns: int, counts: Mapping[str, Mapping[str, int]]) -> tuple[int, int]:
    """Upper bounds on the starts that are rolled out, and on those that are judged, from the parts' counts."""
    numbers = range(max(columns, 1))
    space = Space(State(tuple(Variable("") for _ in numbers)), tuple(Quantity("", "number", (n,)) for n in numbers))
    most = most_starts(space, protocol.horizon)
    steps = {part: count.get("steps", count["observations"] - count["units"]) for part, count in counts.items()}
    held, opened = min(steps["test"], most), min(sum(steps[part] for part in OPEN_PARTS), most)
    if protocol.folds:
        every = min(sum(steps.values()), 2 * most)
        return every, every
    return opened + held, held


def _batch_bytes(protocol: RolloutProtocol, starts: int, width: int, components: int, columns: int) -> float:
    """The memory that rolling out one batch takes: its frames, the reader's windows, and the readings."""
    batch = min(starts, batch_size(protocol.history + protocol.horizon, width))
    return _FLOAT * batch * protocol.horizon * (3 * width + (4 + protocol.history) * components + 5 * columns)
