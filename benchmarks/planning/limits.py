"""Where a stand-in cannot be right, is the verdict UNTESTABLE, and does it say why? The model is always exact."""

import argparse
from dataclasses import replace

import numpy as np

from benchmarks.planning.tasks import Task
from benchmarks.timing import print_table
from benchmarks.worlds import worlds
from tests.worlds import judge_planning


def _study(task, rng, episodes=200, shown=None):
    """The arguments of a study whose latent is the whole true state, and whose state is the variables `shown`."""
    states, actions = task.play(rng, episodes)
    given = {"representations": states, "actions": actions, "states": states[..., shown or slice(None)]}
    return given | {"predictor": task.world.step, "goal": task.goal, "tolerance": task.tolerance, "problems": 100}


def hidden_variable(rng):
    """A boat in a wind that differs between episodes, and is not in the state."""
    wind = rng.uniform(0.02, 0.05)
    world = worlds.World(
        worlds.box([-1] * 4, [1] * 4),
        lambda x, a: x + np.c_[0.1 * a + wind * x[:, 2:], 0 * a],
        lambda x: 0,
        components=2,
    )
    return _study(Task(world, (0, 1), 0.1), rng, shown=[0, 1])


def chaos(rng):
    """A rotor that is kicked hard enough to be chaotic everywhere."""
    kick = rng.uniform(3, 5)

    def step(x, a):
        momentum = 0.8 * x[:, 1] + kick * np.sin(x[:, 0]) + 0.4 * a[:, 0]
        return np.c_[worlds.wrap(x[:, 0] + momentum), momentum]

    return _study(Task(replace(worlds.rotor(rng), step=step), (0, 1), 0.3), rng)


def few_episodes(rng):
    """Between 10 and 40 episodes of pushing a puck."""
    return _study(Task(worlds.pusher(rng), (2, 3), 0.05, expert=0.6), rng, int(rng.integers(10, 41)))


def narrow_log(rng):
    """An expert that steers a unicycle, with at most a trace of noise."""
    world, noise = worlds.unicycle(rng), rng.uniform(0, 0.03)
    states, actions = [world.start(rng, 200)], []
    for _ in range(20):
        actions.append(world.expert(states[-1]) + noise * rng.normal(size=(200, 2)))
        states.append(world.step(states[-1], actions[-1]))
    states = np.stack(states, 1)
    return _study(Task(world, (0, 1), 0.15), rng) | {
        "representations": states,
        "states": states,
        "actions": np.stack(actions, 1),
    }


# Each kind of study, and the words by which a reason names its cause.
KINDS = {
    hidden_variable: ("hidden variable",),
    chaos: ("chaotic",),
    few_episodes: ("too few episodes", "Hold out more episodes", "Log more episodes"),
    narrow_log: ("too narrow",),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 120))
    seeds, rows = range(*parser.parse_args().seeds), []
    for make, causes in KINDS.items():
        claims = [judge_planning(**make(np.random.default_rng(seed)), seed=seed)[0]["planning"] for seed in seeds]
        named = [c.verdict == "UNTESTABLE" and any(cause in c.reason for cause in causes) for c in claims]
        print(
            *(f"{make.__name__}: {c.verdict}. {c.reason}\n" for c, ok in zip(claims, named, strict=True) if not ok),
            end="",
            flush=True,
        )
        rows.append([make.__name__, sum(claim.verdict == "UNTESTABLE" for claim in claims), sum(named), len(seeds)])
    print_table(["World", "UNTESTABLE", "And names the cause", "Seeds"], rows)
