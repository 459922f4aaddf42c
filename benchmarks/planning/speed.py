"""The planner's speed beside stable-worldmodel's, and a certificate's time beside a closed-loop evaluation alone."""

import contextlib
import io
import os
import sys
import tempfile
import time
from importlib import import_module, util
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import torch

import latentcert
from benchmarks.planning.foretelling import logged
from benchmarks.planning.models import Recipe, WorldModel, train
from benchmarks.planning.tasks import task
from benchmarks.planning.truth import baselines, real_outcome
from benchmarks.timing import Laps, hardware, print_race
from latentcert.inputs.calling import Layout, with_tensors
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.cem import CrossEntropy
from latentcert.trajectories.planning.model import Model, OwnCode
from latentcert.trajectories.planning.settings import PlanningProtocol

PROBLEMS, ROUNDS = 8, 3


def peer_solver():
    """stable-worldmodel's solver, without its packages' own imports, which need torchvision and much else."""
    (folder,) = util.find_spec("stable_worldmodel").submodule_search_locations
    for name, path in (("stable_worldmodel", folder), ("stable_worldmodel.solver", f"{folder}/solver")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [path]
    return import_module("stable_worldmodel.solver.cem").CEMSolver


def race_of_planners():
    """One plan for each of eight problems, with a network of a million parameters and the default search."""
    network, protocol = WorldModel(8, 0, 2, 944).eval(), PlanningProtocol()
    context, goals = torch.randn(2, PROBLEMS, 1, network.dynamics[-1].out_features)
    peer_type = peer_solver()
    inside, called = [], with_tensors(network, None)

    def timed(context, plans):
        start = time.process_time()
        frames = called(context, plans)
        inside.append(time.process_time() - start)
        return frames

    actions = ActionSet((), -np.ones(2), np.ones(2))
    model = Model(
        OwnCode(Layout(goals.shape[2:], np.dtype("float32")), actions, convert=called.converted, roll=timed), True
    )
    guess = np.zeros((PROBLEMS, protocol.horizon, 2))

    def ours():
        costs = model.scored(context.numpy(), guess[:, :0], model.cost(goals[:, 0].numpy(), context.numpy()))
        return CrossEntropy(actions, protocol, 0)(costs, guess, np.arange(PROBLEMS), 0)

    def get_cost(given, plans):
        ends = network(given["context"].flatten(0, 1), plans.flatten(0, 1))[:, -1]
        return (ends - given["goals"].flatten(0, 2)).square().sum(-1).reshape(plans.shape[:2])

    def theirs(batch):
        costable = SimpleNamespace(get_cost=get_cost)
        solver = peer_type(costable, batch, protocol.candidates, 0.6, protocol.iterations, protocol.elites)
        sizes = SimpleNamespace(horizon=protocol.horizon, action_block=1)
        solver.configure(action_space=gymnasium.spaces.Box(-1, 1, (PROBLEMS, 2)), n_envs=PROBLEMS, config=sizes)
        with contextlib.redirect_stdout(io.StringIO()):
            return solver.solve({"context": context, "goals": goals})

    laps, peer = Laps(), "stable-worldmodel, {}"
    for _ in range(3 * ROUNDS):
        laps.round(
            {
                "ours": ours,
                peer.format("one batch"): lambda: theirs(PROBLEMS),
                peer.format("its default batch"): lambda: theirs(1),
            }
        )
    print(f"{sum(p.numel() for p in network.dynamics.parameters()):,} parameters.", end=" ")
    print(f"{sum(inside) / np.sum(laps.spent['ours'], axis=0)[1]:.1%} of our planner's time is inside the network.\n")
    print_race(laps, "ours")


def race_of_certificate(hidden):
    """A whole certificate from the pusher's log, beside planning as many problems in the batched simulator."""
    network, laps = train(task("pusher"), Recipe("decoder", 1_500, hidden, 1_000), 0)[0], Laps()
    shared, own = logged("pusher", network)
    baselines("pusher")

    def certify():
        return latentcert.certify_planning(**shared, **own, record=False, progress=False)

    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as home:
            os.environ["LATENTCERT_HOME"] = home
            made = laps.round({"evaluation": lambda: real_outcome("pusher", network), "certificate": certify})
            laps.time("a further certificate on that log", certify)
    print(f"A model {hidden} wide, which is {made['certificate'].verdict}:\n")
    print_race(laps, "evaluation")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware("torch", "stable-worldmodel"), end="\n\n")
    race_of_planners()
    for width in (64, 192):
        race_of_certificate(width)
