"""Model-predictive control by the cross-entropy method, the same for a simulator and for a learned model."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.planning.tasks import HORIZON, Task

_PROBLEMS, _CANDIDATES, _ELITES, _ROUNDS, _REPLAN_EVERY = 100, 64, 8, 4, 2


@torch.no_grad()
def success(
    task: Task,
    encode: Callable[[Tensor], Tensor],
    step: Callable[[Tensor, Tensor], Tensor],
    cost: Callable[[Tensor, Tensor], Tensor],
) -> float:
    """The share of goals reached at any time in twice the steps that they need.

    `encode` takes true states, and `cost` the encoded end and the encoded goal.
    """
    torch.manual_seed(0)
    states, goals = task.problems(_PROBLEMS)
    wanted, reached = encode(goals)[:, None], torch.zeros(len(goals), dtype=torch.bool)
    for time in range(0, 2 * HORIZON, _REPLAN_EVERY):
        if time % HORIZON == 0:
            mean = torch.zeros(len(states), 1, HORIZON, task.policy(states).shape[-1])
        start, spread = encode(states)[:, None].expand(-1, _CANDIDATES, -1), torch.full_like(mean, 0.6)
        for _ in range(_ROUNDS):
            plans = (mean + spread * torch.randn(len(states), _CANDIDATES, *mean.shape[2:])).clamp(-1, 1)
            h = start
            for action in plans.unbind(2):
                h = step(h, action)
            best = cost(h, wanted).nan_to_num(torch.inf).topk(_ELITES, largest=False).indices
            elites = plans[torch.arange(len(states))[:, None], best]
            mean, spread = elites.mean(1, keepdim=True), elites.std(1, keepdim=True)
        for action in mean[:, 0, :_REPLAN_EVERY].unbind(1):
            states = task.step(states, action)
            reached |= task.distance(states, goals) < task.tolerance
        mean = mean[:, :, _REPLAN_EVERY:]
    return reached.float().mean().item()


def references(task: Task) -> dict[str, float]:
    """The success of the true simulator, and of one that is blind to the actions or to the object."""

    def frozen(x: Tensor, action: Tensor) -> Tensor:
        following = task.step(x, action)
        following[..., task.object] = x[..., task.object]
        return following

    steps = {"simulator": task.step, "deaf": lambda x, action: task.step(x, 0 * action), "frozen": frozen}
    return {name: success(task, lambda x: x, step, task.distance) for name, step in steps.items()}
