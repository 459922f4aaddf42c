"""What planners really achieve: the certificate's search, in the real simulator, on problems that it never sees."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from benchmarks.planning.tasks import task as task_named
from latentcert.inputs.calling import Layout
from latentcert.inputs.state import Variable
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.cem import CrossEntropy
from latentcert.trajectories.planning.logged import BatchScene
from latentcert.trajectories.planning.loop import close_loop, need_planning
from latentcert.trajectories.planning.model import Model, OwnCode
from latentcert.trajectories.planning.planners import blind_planner, idle_planner, model_planner, reference_planner
from latentcert.trajectories.planning.settings import PlanningProtocol
from latentcert.trajectories.planning.task import Problems, Task

PROBLEMS = 200


@dataclass(frozen=True)
class RealWorld:
    """A task's own simulator, seen through an encoder of states. A problem's origin is its true state."""

    simulated: object
    task: Task
    actions: ActionSet
    protocol: PlanningProtocol
    encode: object = np.asarray

    @classmethod
    def of(cls, simulated):
        world, goal = simulated.world, simulated.goal
        periods = tuple(2 * np.pi * (place in world.angles) for place in goal)
        task = Task(tuple(Variable(str(place)) for place in goal), goal, periods, simulated.tolerance or 0.0)
        box = np.ones(world.components)
        actions = ActionSet(tuple(map(str, range(world.choices))), -box, box)
        return cls(simulated, task, actions, PlanningProtocol(horizon=simulated.horizon))

    def scene(self, problems):
        return BatchScene(self.task, problems, self.simulated, problems.origins, self.encode)

    def outcomes(self, planner, problems):
        """Each problem's outcome, under the planner that `planner(search)` makes."""
        search = CrossEntropy(self.actions, self.protocol, 1)
        return self.task.outcomes(close_loop(self, problems, planner(search), self.protocol).paths, problems.target)


@cache
def baselines(name):
    """A task's world, its problems with true states for frames, and the reference's and the blind planner's means."""
    simulated, rng = task_named(name), np.random.default_rng(2)
    world, (states, actions) = RealWorld.of(simulated), simulated.play(rng, 5 * PROBLEMS)
    horizon, each = simulated.horizon, np.arange(len(states))
    # A start of any episode is as likely as any other, as in the certificate's windows.
    ends = simulated.lengths(states) - 1
    last = np.where(ends < simulated.steps, ends - 1, simulated.steps - horizon)
    starts = np.floor(rng.random(len(states)) * (last + 1)).astype(int)
    start, end = states[each, starts], states[each, np.minimum(starts + horizon, simulated.steps)]
    results = [simulated.result(x) if simulated.goal else np.zeros((len(x), 1)) for x in (start, end)]
    problems = Problems(each, each, start, start[:, None], actions[:, :0], actions[:, :horizon], *results, end)
    problems = problems[need_planning(world, problems, world.protocol, 0)][:PROBLEMS]
    reference, *blind = (
        world.outcomes(each, problems).mean() for each in (reference_planner, blind_planner, idle_planner)
    )
    return world, problems, reference, blind[0] if world.actions.labels else max(blind)


def real_outcome(name, network):
    """The mean outcome of planning with a network in the real simulator."""
    (world, problems, *_), rng = baselines(name), np.random.default_rng(3)
    observe = world.simulated.sensor()

    def encode(states):
        return network.encoder(torch.as_tensor(observe(rng, states))).numpy()

    problems = replace(problems, context=encode(problems.context), target_frames=encode(problems.target_frames))
    own = OwnCode(
        Layout(problems.context.shape[2:], np.dtype(np.float32)),
        world.actions,
        convert=torch.as_tensor,
        roll=lambda context, plans: network(context, torch.as_tensor(plans)),
        reward_model=network.reward,
    )
    model = Model(own, world.task.has_goal)
    return replace(world, encode=encode).outcomes(lambda search: model_planner(search, model), problems).mean()
