"""Small synthetic tasks. Most are linear, so that a stand-in needs no training."""

import numpy as np

SEARCH = {"candidates": 24, "elites": 4, "iterations": 3}
GOAL = {"goal": ["x", "y"], "tolerance": 0.15, "horizon": 4}


def glide(gain=1.0):
    """The model of a point that each action moves by 0.3 of itself, times `gain`."""
    return lambda context, actions: context[:, -1:] + 0.3 * gain * np.cumsum(actions[:, context.shape[1] - 1 :], axis=1)


def gliding(seed=0, episodes=150, **changes):
    """The arguments of a study of that point from logs, with the state as its latent and an exact model."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (episodes, 8, 2))
    states = np.cumsum(np.concatenate([rng.uniform(-1, 1, (episodes, 1, 2)), 0.3 * actions], axis=1), axis=1)
    named = {"x": states[..., 0], "y": states[..., 1]}
    given = {"representations": states, "actions": actions, "states": named, "model": glide(), "problems": 60}
    return given | GOAL | {"protocol": SEARCH} | changes


def earning(**changes):
    """The same point, which earns its x at each step."""
    given = {key: value for key, value in gliding().items() if key not in ("goal", "tolerance")}
    return given | {"rewards": given["states"]["x"][:, 1:], "reward_model": lambda z: z[:, 0]} | changes


class Box:
    """The little of a Gymnasium space that is needed."""

    def __init__(self, *shape):
        self.shape, self.dtype = shape, np.dtype(np.float32)
        self.low, self.high = -np.ones(shape), np.ones(shape)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def sample(self):
        return self.rng.uniform(self.low, self.high).astype(self.dtype)


class Glider:
    """That point as an environment, perhaps with noise. It earns its x."""

    def __init__(self, noise=0.0):
        self.action_space, self.noise = Box(2), noise

    def reset(self, seed=None):
        rng = np.random.default_rng(seed)
        self.place, self.rng = rng.uniform(-1, 1, 2), rng if self.noise else None
        return self.place, {}

    def step(self, action):
        assert action.dtype == np.float32 and np.abs(action).max() <= 1
        self.place = self.place + 0.3 * action + (self.noise * self.rng.normal(size=2) if self.noise else 0)
        return self.place, self.place[0], False, False, {}


def simulated(env=None, **changes):
    """The arguments of a study of that point in its simulator."""
    given = {"simulator": env or Glider(), "encoder": np.asarray, "model": glide(), "steps": 4, "protocol": SEARCH}
    return given | GOAL | {"horizon": 2, "state": lambda seen: {"y": seen[1], "x": seen[0]}} | changes
