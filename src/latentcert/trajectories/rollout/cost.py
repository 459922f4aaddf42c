"""What a rollout study is expected to cost, the user's own model aside."""

from collections.abc import Mapping, Sequence

from latentcert.method import Cost
from latentcert.trajectories.effect import MOST_STARTS
from latentcert.trajectories.rollout.evidence import CHOICE_STARTS, CHOICES
from latentcert.trajectories.rollout.settings import (
    RolloutProtocol,
)


def rollout_cost(
    protocol: RolloutProtocol, variables: int, counts: Mapping[str, Mapping[str, int]], widths: Sequence[int]
) -> Cost:
    """The constants were measured on one core."""
    rows = sum(count["observations"] for count in counts.values())
    rollouts = 2 * min(counts["test"]["observations"], MOST_STARTS) + CHOICE_STARTS * CHOICES
    predicted = rollouts * protocol.horizon * protocol.samples
    seconds = 0.5 + sum(rows * (2e-5 + 6e-8 * width) for width in widths) + predicted * (3e-5 + 2e-8 * max(widths))
    seconds += variables * (0.06 + 3e-7 * predicted)
    return Cost(seconds, 2.2e8 + 500.0 * rows + 16e3 * max(widths), rows * (60.0 + 4 * sum(widths)) + 200.0 * predicted)
