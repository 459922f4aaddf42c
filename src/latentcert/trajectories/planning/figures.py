"""The figure that a planning report opens with: the three planners' success, and a typical and a failed attempt."""

from collections.abc import Mapping

import numpy as np

from latentcert.checks.exhibits import Figure, Gate, Lines, dots, series
from latentcert.trajectories.planning.checks import Outcomes
from latentcert.trajectories.planning.loop import Attempts
from latentcert.trajectories.planning.task import Problems, Task

_ROLES = {"model": "subject", "reference": "truth", "blind": "control"}


def attempts_figure(task: Task, problems: Problems, attempts: Mapping[str, Attempts], outcomes: Outcomes) -> Figure:
    """Each planner's success, the problem on which the model does as it mostly does, and the one where it lags most."""
    paths = {
        name: task.distance(each.paths, problems.target[:, None]) if task.has_goal else each.paths[..., 0]
        for name, each in attempts.items()
    }
    lag = paths["model"].min(axis=1) - paths["reference"].min(axis=1)
    lag = (
        lag + np.abs(lag).max() * 2 * (outcomes.reference - outcomes.model)
        if task.has_goal
        else outcomes.reference - outcomes.model
    )
    order = np.argsort(lag, kind="stable")

    def attempt(row: int, title: str) -> Lines:
        """The course of one problem under the three planners."""
        return Lines(
            title=f"{title} ({problems.ids[row]})",
            x_axis="step",
            axis="distance from the goal" if task.has_goal else "return so far",
            series=[series(n, paths[n][row, : attempts[n].lengths[row] + 1], role=role) for n, role in _ROLES.items()],
            gates=[Gate(label="tolerance", value=task.tolerance)] if task.has_goal else [],
        )

    means = [float(getattr(outcomes, name).mean()) for name in _ROLES]
    axis = "share of the goals reached" if task.has_goal else "mean return"
    failed = outcomes.model[order[-1]] < outcomes.reference[order[-1]]
    return Figure(
        name="attempts",
        title="Three planners on the same problems",
        caption="The reference plans with the world's own dynamics and the task's own cost, and the blind planner "
        "with random costs. Of the problems, the typical one has the model's median lag behind the reference, and the "
        "other its largest.",
        panels=[
            dots(axis, list(_ROLES), {"": means}, title=f"Over {len(problems):,} problems"),
            attempt(order[len(order) // 2], "A typical attempt"),
            attempt(order[-1], "A failed attempt" if failed and task.has_goal else "The worst attempt"),
        ],
    )
