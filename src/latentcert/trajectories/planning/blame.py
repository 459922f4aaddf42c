"""Why planning fails: the representation, the model's dynamics, its cost, or a planner that exploits its mistakes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.check import Metrics
from latentcert.checks.resampling import evenly_spaced
from latentcert.inputs.episodes.values import as_numpy
from latentcert.inputs.forest import REWARD, TERMINATED, Forest
from latentcert.trajectories.planning.cem import Costs, CrossEntropy
from latentcert.trajectories.planning.checks import Outcomes
from latentcert.trajectories.planning.fitting import Setup
from latentcert.trajectories.planning.loop import Attempts, Planner, Scene, World, close_loop
from latentcert.trajectories.planning.model import Score
from latentcert.trajectories.planning.network import FIT_NETWORK, MOST_ROWS, Examples, Network
from latentcert.trajectories.planning.planners import searching
from latentcert.trajectories.planning.stand_in import state_columns_at
from latentcert.trajectories.planning.task import Problems
from latentcert.workers.scheduler import Scheduler

_READER_UPDATES = 1_200
_MOSTLY = 0.5


def blame(
    setup: Setup,
    dev: Forest,
    world: World,
    search: CrossEntropy,
    problems: Problems,
    attempts: Mapping[str, Attempts],
    outcomes: Outcomes,
    scheduler: Scheduler,
) -> tuple[str, Metrics]:
    """Attempt the problems twice more, with one part of the model's planner made right, and say what is to blame."""
    model, task, gate, protocol = setup.model, world.task, setup.cell.gates.relative, setup.cell.protocol
    lost = attempts["model"].lost.mean()
    if lost > _MOSTLY * (1 - gate):
        return f"It returns NaN in {lost:.0%} of the problems, which loses them.", {}
    if model.own.roll is None or not (task.has_goal or model.own.reward_model) or outcomes.gains.sum() <= 0:
        return "", {}
    read, precision = _result_reader(setup, dev, scheduler), outcomes.precision(task.tolerance)

    def relative(planner: Planner, label: str) -> float:
        """A planner's share of the reference's gain on these problems."""
        paths = close_loop(world, problems, planner, protocol, label * scheduler.progress).paths
        return float((task.outcomes(paths, problems.target) - outcomes.blind).sum() / outcomes.gains.sum())

    def with_true_cost(scene: Scene, rows: Array) -> Costs:
        """The task's own cost of what is read from the model's rollouts."""
        results = model.scored(scene.observe(rows), scene.past[rows], read)
        return lambda plans: task.cost(results(plans), problems.target[rows, None])

    def with_true_dynamics(scene: Scene, rows: Array) -> Costs:
        """The model's own cost of the frames that plans truly lead to, a few problems at a time."""
        cost = model.cost(problems.target_frames[rows], scene.observe(rows))

        def costs(plans: Array) -> Floats:
            """The costs of all the problems' plans."""
            found = []
            values = plans.shape[1] * (scene.time + protocol.horizon) * problems.context.shape[2]
            for block in row_blocks(len(rows), values):
                frames, own = (
                    np.concatenate(each) for each in (scene.foresee_frames(rows[block], plans[block]), plans[block])
                )
                found.append(cost(model.own.placed(frames), own, np.arange(len(rows))[block].repeat(plans.shape[1])))
            return np.concatenate(found).reshape(plans.shape[:2])

        return costs

    predicted = model.scored(problems.context, problems.past, read)
    plans = np.stack([problems.plan, np.roll(problems.plan, 1, axis=0), attempts["model"].first_plans], axis=1)
    logged, other, chosen = predicted(plans).swapaxes(0, 1)
    # To follow a logged plan, a model must also tell it from another.
    allowed = np.minimum(precision, task.distance(other, problems.target) / 2)
    best = problems.target if task.has_goal else attempts["reference"].paths[:, protocol.horizon]
    failed = outcomes.model < outcomes.reference - (0 if task.has_goal else precision)
    believed = task.cost(chosen, best) <= task.cost(best, best) + precision
    metrics = {
        "dynamics": relative(searching(search, with_true_cost), "Trying the dynamics alone"),
        "cost": relative(searching(search, with_true_dynamics), "Trying the cost alone"),
        "follows": float(np.mean(task.distance(logged, problems.target) <= allowed)),
        "believed": float(believed[failed].sum() / max(failed.sum(), 1)),
    }
    if task.has_goal:
        shown = read(problems.target_frames[:, None], problems.plan, problems.ids)
        metrics["shown"] = float(task.reached(shown, problems.target).mean())
    words = _in_words(metrics, gate, task.has_goal, model.own.planner is not None)
    return words, {f"blame.{name}": value for name, value in metrics.items()}


def _in_words(found: Mapping[str, float], gate: float, has_goal: bool, own_planner: bool) -> str:
    """What the figures of `blame` show, in a sentence or two."""
    cost, causes = "cost" if has_goal else "reward model", []
    dynamics_alone, cost_alone = (f"{max(found[name], 0):.0%}" for name in ("dynamics", "cost"))
    if found.get("shown", 1) < _MOSTLY:
        return (
            "The representation is to blame: a fitted reader finds the goal's variables, to within the tolerance, in "
            f"only {found['shown']:.0%} of the goals' own frames."
        )
    if found["dynamics"] < gate and min(found["follows"], found["believed"]) >= _MOSTLY:
        causes.append(
            f"Exploitation is to blame: the model is right about {found['follows']:.0%} of the logged plans, yet in "
            f"{found['believed']:.0%} of its failures it believed in its own. Train it on bolder actions, or on its "
            "planner's."
        )
    elif found["dynamics"] < gate:
        causes.append(
            f"The dynamics are to blame: even with the task's own cost, the model gets {dynamics_alone} of the gain."
        )
    if found["cost"] < gate:
        advice = (
            " Give a cost= that heeds the goal's variables."
            if has_goal
            else " If actions cost something, let it take actions too."
        )
        causes.append(f"The {cost} is to blame: even with the true dynamics, it gets {cost_alone} of the gain.{advice}")
    apart = f"the dynamics alone get {dynamics_alone} of the gain, and the {cost} alone {cost_alone}"
    neither = f"Your planner is to blame: with ours, {apart}." if own_planner else f"Two small faults add up: {apart}."
    return " ".join(causes) or neither


def _result_reader(setup: Setup, dev: Forest, scheduler: Scheduler) -> Score:
    """Fit a function from a rollout's frames and actions to its result: the goal's variables, or the return."""
    space, task, actions = setup.space, setup.task, setup.own.actions

    def by_network(forest: Forest) -> dict[str, tuple[Array, Array]]:
        """Each network's inputs and targets in one split."""
        rows = np.flatnonzero(forest.parent >= 0)
        rows = rows[evenly_spaced(len(rows), MOST_ROWS)]
        frames = setup.coordinates(forest, rows)
        if space is not None and task.has_goal:
            return {"state": (frames, state_columns_at(space, forest, rows))}
        frames = np.hstack([frames, actions.features(actions.logged(forest, rows))])
        names = [name for name in (REWARD, TERMINATED) if forest.has(name)]
        return {name: (frames, forest.table[name].gather(rows).to_numpy()[:, None]) for name in names}

    fitting, choosing = by_network(setup.train), by_network(dev)
    examples = [Examples(*fitting[name], *choosing[name], _READER_UPDATES, 0) for name in fitting]
    fits = scheduler.map(FIT_NETWORK, examples, "Fitting a reader")
    networks = {name: Network(**fit.arrays) for name, fit in zip(fitting, fits, strict=True)}

    def read(frames: Any, plans: Array, problem: Array) -> Floats:
        """The result that these frames show."""
        flat = np.nan_to_num(as_numpy(frames[:, -1:] if task.has_goal else frames, "the model's result"))
        count, steps = flat.shape[:2]
        coordinates = setup.fitted.frames(flat.reshape(count * steps, -1))
        if not task.has_goal:
            coordinates = np.hstack([coordinates, actions.features(plans).reshape(count * steps, -1)])
        found = {name: network(coordinates) for name, network in networks.items()}
        if space is not None and task.has_goal:
            return task.result(space.nearest(np.nan_to_num(found["state"])))
        ended = found.get(TERMINATED, np.zeros(count * steps)).reshape(count, steps) > 0
        return (found[REWARD].reshape(count, steps) * (ended.cumsum(axis=1) == ended)).sum(axis=1, keepdims=True)

    return read
