"""Rollout's verdicts on MuJoCo, for right and wrong simulators and networks: `python -m benchmarks.mujoco [worlds]`.

The representation is the joints' positions and speeds, which are the variables too. Actions are drawn at random.
"""

import sys
import time
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium
import mujoco
import numpy as np

import latentcert
from benchmarks.timing import print_table
from latentcert.checks.arrays import Floats

PUSHING = "Pusher-v5,pushing"
WORLDS = ("Reacher-v5", "Hopper-v5", "Pusher-v5", PUSHING)
HORIZON, EPISODES, STEPS, BRANCHES = 5, 100, 30, 100
_TRAINING_EPISODES, _UPDATES, _FEW_UPDATES, _BATCH, _HIDDEN = 600, 5_000, 30, 256, 128
_LOWERED, _GRASP = 0.35, 0.085

Step = Callable[[Floats, Floats], Floats]


class HandAtObject(gymnasium.Wrapper):
    """Pusher, begun with the object between the fingers. From its own starts, random play touches nothing."""

    def reset(self, **options: Any) -> tuple[Floats, dict[str, Any]]:
        _, facts = super().reset(**options)
        env = self.unwrapped
        env.data.joint("r_shoulder_lift_joint").qpos = _LOWERED
        mujoco.mj_forward(env.model, env.data)
        place = env.data.body("r_wrist_roll_link").xpos[:2] + env.np_random.uniform(-0.01, 0.01, 2)
        place[0] += _GRASP
        env.data.joint("obj_slidex").qpos, env.data.joint("obj_slidey").qpos = place - env.model.body("object").pos[:2]
        mujoco.mj_forward(env.model, env.data)
        return env.state_vector(), facts


def make(world: str) -> gymnasium.Env:
    """The environment of one of `WORLDS`."""
    return HandAtObject(gymnasium.make("Pusher-v5")) if world == PUSHING else gymnasium.make(world)


class Joints(gymnasium.ObservationWrapper):
    """A MuJoCo environment that shows every joint's position and then its speed."""

    def __init__(self, world: str) -> None:
        super().__init__(make(world))
        model = self.unwrapped.model
        joints = [model.joint(index).name for index in range(model.njnt)]
        self.names = [*joints, *(f"{joint}_speed" for joint in joints)]

    def observation(self, observation: Floats) -> Floats:
        return self.unwrapped.state_vector()

    def state(self, seen: Floats) -> dict[str, float]:
        return dict(zip(self.names, seen, strict=True))


def physics(world: str, reversed_motor: int | None = None, contacts: bool = True) -> Step:
    """The world's own step as a predictor, perhaps with one motor reversed or without contacts."""
    env = make(world).unwrapped
    model, data = env.model, env.data
    if reversed_motor is not None:
        model.actuator_gear[reversed_motor] *= -1
    if not contacts:
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT

    def step(h: Floats, actions: Floats) -> Floats:
        following = np.empty_like(h)
        for row, (state, action) in enumerate(zip(h, actions, strict=True)):
            data.qpos, data.qvel, data.ctrl, data.qacc_warmstart = state[: model.nq], state[model.nq :], action, 0
            mujoco.mj_step(model, data, env.frame_skip)
            following[row] = np.concatenate([data.qpos, data.qvel])
        return following

    return step


def transitions(world: str) -> tuple[Floats, Floats, Floats]:
    """The states, actions and next states of episodes that no certificate plays."""
    table, h = latentcert.collect_forest(Joints(world), np.asarray, episodes=_TRAINING_EPISODES, steps=STEPS, seed=1)
    ends = np.flatnonzero(table["step"] > 0)
    return h[ends - 1], table.select("^action_.*$").to_numpy()[ends], h[ends]


def network(before: Floats, actions: Floats, after: Floats, updates: int) -> Step:
    """Two hidden layers that predict the standardised change, trained by Adam."""
    import torch

    torch.manual_seed(0)
    known, change = np.hstack([before, actions]), after - before
    mean, spread, size = known.mean(axis=0), known.std(axis=0) + 1e-6, change.std(axis=0)
    x, y = (torch.tensor(each, dtype=torch.float32) for each in ((known - mean) / spread, change / (size + 1e-9)))
    linear, bend = torch.nn.Linear, torch.nn.SiLU
    net = torch.nn.Sequential(
        linear(x.shape[1], _HIDDEN), bend(), linear(_HIDDEN, _HIDDEN), bend(), linear(_HIDDEN, y.shape[1])
    )
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _UPDATES)
    for rows in torch.randint(len(x), (updates, _BATCH)):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(net(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()

    def step(h: Floats, actions: Floats) -> Floats:
        with torch.no_grad():
            return h + size * net(torch.tensor((np.hstack([h, actions]) - mean) / spread, dtype=torch.float32)).numpy()

    return step


def models(world: str) -> Iterator[tuple[str, Step]]:
    """Each model of a world, by name. Contacts are turned off only where that changes some step."""
    data, model = transitions(world), make(world).unwrapped.model
    yield "The simulator", physics(world)
    sample = [each[::10] for each in data[:2]]
    if touched := (np.abs(physics(world)(*sample) - physics(world, contacts=False)(*sample)).max(axis=1) > 1e-6).mean():
        yield f"No contacts, which {touched:.1%} of steps have", physics(world, contacts=False)
    if world == PUSHING:
        return
    yield f"Motor of {model.joint(model.actuator_trnid[1, 0]).name} reversed", physics(world, reversed_motor=1)
    for updates in (_UPDATES, _FEW_UPDATES):
        yield f"Network, {updates:,} updates", network(*data, updates)


def row(world: str, name: str, predictor: Step) -> list[object]:
    env, start = Joints(world), time.process_time()
    with TemporaryDirectory() as folder:
        claims = latentcert.certify_rollout(
            simulator=env,
            encoder=np.asarray,
            state=env.state,
            predictor=predictor,
            horizon=HORIZON,
            episodes=EPISODES,
            steps=STEPS,
            source={"branches": BRANCHES},
            protocol={"diagnostics": []},
            out=f"{folder}/run",
            record=False,
            progress=False,
        ).claims
    judged = [claims["rollout"], claims["intervention"]]
    reasons = ["" if claim.verdict == "SUPPORTED" else claim.reason for claim in judged]
    return [world, name, *(claim.verdict for claim in judged), f"{time.process_time() - start:.0f}", *reasons]


if __name__ == "__main__":
    print(f"A horizon of {HORIZON}, {EPISODES} episodes of at most {STEPS} steps, and {BRANCHES} branched starts.\n")
    rows = (row(world, *model) for world in sys.argv[1:] or WORLDS for model in models(world))
    print_table(["World", "Model", "rollout", "intervention", "CPU s", "Why not rollout", "Why not intervention"], rows)
