"""Logging policies, and the synthetic episodes that they play. Each policy has real randomness given the state."""

from dataclasses import dataclass

import numpy as np


class Policy:
    """A policy of the kind "random", "smooth", "expert" or "targets". Its memory is a drifting Gaussian urge."""

    def __init__(self, kind, world, rng):
        self.kind, self.world = kind, world
        self.persistence = rng.uniform(0.6, 0.9) if kind in ("smooth", "targets") else 0.0
        self.exploration = rng.uniform(0.25, 0.6)

    def first_urge(self, rng, n):
        """An urge from the stationary distribution."""
        return rng.normal(size=(n, self.world.choices or self.world.components))

    def act(self, rng, x, urge):
        """The actions at states `x`, and the next urge."""
        world = self.world
        urge = self.persistence * urge + np.sqrt(1 - self.persistence**2) * rng.normal(size=urge.shape)
        if world.choices:
            action = urge.argmax(1)
            if self.kind == "expert":
                action = np.where(rng.random(len(x)) < self.exploration, action, world.expert(x))
        elif self.kind == "expert":
            action = np.clip(world.expert(x) + self.exploration * urge, -1, 1)
        else:
            action = np.tanh(urge) + (world.position(x) if world.targeted else 0)
        return action, urge


@dataclass(frozen=True)
class Log:
    """True states (episode, step + 1, variable), the actions between them, and the policy's urge before each action."""

    states: np.ndarray
    actions: np.ndarray
    urges: np.ndarray

    def steps(self):
        """Every step as a row: the states before, the actions, and the states after."""
        parts = self.states[:, :-1], self.actions, self.states[:, 1:]
        return tuple(part.reshape(-1, *part.shape[2:]) for part in parts)


def play(policy, noise, rng, episodes, steps, start=None):
    """Episodes from the world's own starts, or from `start`, a pair of states and urges."""
    x, urge = start or (policy.world.start(rng, episodes), policy.first_urge(rng, episodes))
    states, actions, urges = [x], [], []
    for luck in noise.luck(rng, steps, episodes):
        urges.append(urge)
        action, urge = policy.act(rng, states[-1], urge)
        actions.append(action)
        states.append(noise.advance(policy.world.step, states[-1], action, luck))
    return Log(np.stack(states, 1), np.stack(actions, 1), np.stack(urges, 1))
