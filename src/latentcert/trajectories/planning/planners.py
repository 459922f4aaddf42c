"""The planners that meet the same problems: the model's, the reference and the blind one; and the user's own."""

from collections.abc import Callable

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import stream
from latentcert.inputs.answers import Call
from latentcert.trajectories.planning.cem import Costs, CrossEntropy
from latentcert.trajectories.planning.loop import Planner, Scene
from latentcert.trajectories.planning.model import Model, OwnCode


def searching(search: CrossEntropy, costs: Callable[[Scene, Array], Costs]) -> Planner:
    """The planner that searches for the least of the `costs` that a scene and its open rows give to plans."""
    return lambda scene, rows, guess: search(costs(scene, rows), guess, rows, scene.time)


def reference_planner(search: CrossEntropy) -> Planner:
    """It knows the world's own dynamics, and the task's own cost."""

    def costs(scene: Scene, rows: Array) -> Costs:
        """The true costs. A plan that breaks the world is merely the worst."""
        targets = scene.problems.target[rows, None]
        return lambda plans: np.nan_to_num(scene.task.cost(scene.foresee(rows, plans), targets), nan=np.inf)

    return searching(search, costs)


def blind_planner(search: CrossEntropy) -> Planner:
    """It searches alike, but its costs are random."""

    def costs(scene: Scene, rows: Array) -> Costs:
        """Costs that say nothing of the plans."""
        rng = stream(search.seed, "blind", scene.time)
        return lambda plans: rng.random(plans.shape[:2])

    return searching(search, costs)


def idle_planner(search: CrossEntropy) -> Planner:
    """It does nothing: its first guess is never changed."""
    return lambda scene, rows, guess: (guess, np.zeros(len(rows), bool))


def model_planner(search: CrossEntropy, model: Model) -> Planner:
    """It sees the world through the encoder, and knows only the model and the model's own cost."""
    if model.own.planner is not None:
        return own_planner(model.own, model.has_goal)

    def costs(scene: Scene, rows: Array) -> Costs:
        """The model's costs, from the latest frames."""
        context = scene.observe(rows)
        return model.scored(context, scene.past[rows], model.cost(scene.problems.target_frames[rows], context))

    return searching(search, costs)


def own_planner(own: OwnCode, has_goal: bool) -> Planner:
    """The user's `planner(context, actions, goals)`."""

    def plan(scene: Scene, rows: Array, guess: Array) -> tuple[Array, Array]:
        """Ask the user's planner."""
        goals = scene.problems.target_frames[rows] if has_goal else None
        plans = own_plans(own, scene.observe(rows), scene.past[rows], goals)
        lost = np.isnan(plans).reshape(len(rows), -1).max(axis=1)
        return np.nan_to_num(plans).astype(guess.dtype), lost

    return plan


def own_plans(own: OwnCode, context: Array, past: Array, goals: Array | None) -> Floats:
    """What the user's planner answers, in the form of plans."""
    assert own.planner is not None
    placed = None if goals is None else own.placed(goals)
    call = Call("planner", own.planner, context=own.placed(context), actions=own.given(past), goals=placed)
    return own.taken(call, len(context))
