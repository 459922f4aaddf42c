"""A synthetic world, and models of it whose order is known."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Drift:
    """A damped, noisy puck in the plane, pushed by its actions and seen through a turned code."""

    states: np.ndarray
    actions: np.ndarray
    code: np.ndarray

    @classmethod
    def of(cls, seed=0, episodes=60, frames=9, width=6, noise=0.02):
        rng = np.random.default_rng(seed)
        actions, states = rng.uniform(-1, 1, (episodes, frames - 1, 2)), np.zeros((episodes, frames, 2))
        states[:, 0] = rng.normal(size=(episodes, 2))
        for step in range(frames - 1):
            states[:, step + 1] = pushed(states[:, step], actions[:, step]) + noise * rng.normal(size=(episodes, 2))
        return cls(states, actions, np.linalg.qr(rng.normal(size=(width, 2)))[0].T)

    @property
    def log(self):
        return {"actions": self.actions, "states": self.states}

    def latents(self, scale=1.0):
        return scale * self.states @ self.code

    def predictor(self, gain, scale=1.0):
        """Right but for the actions, which it multiplies by a number or a matrix."""
        code = self.code
        return lambda h, action: scale * pushed(h @ code.T / scale, np.dot(action, gain)) @ code


def pushed(states, actions):
    return 0.95 * states + 0.4 * actions


def askew(miss, rng):
    """A gain that misses every action's effect by this share, in a random direction."""
    turn = rng.uniform(0, 2 * np.pi)
    return np.eye(2) + miss * np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
