"""Simulated worlds, and the policies that log episodes in them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]
Policy = Callable[[Array, Array | None, Generator], Array]


@dataclass(frozen=True)
class World:
    """A batched simulator. Discrete actions and labelled variables are held one-hot."""

    law: Callable[[Array, Array, float], Array]  # (state, action, physical constant) -> next state without noise
    start: Callable[[int, Generator], Array]
    control: Callable[[Array], Array]  # A feedback action, or scores of the discrete actions.
    actions: int
    discrete: bool = False
    shake: tuple[float, ...] = ()  # Each variable's process noise at level one.
    labels: tuple[int, ...] = ()  # The number of classes of each variable, where states are labels.

    def step(self, s: Array, a: Array, z: Array, level: float) -> Array:
        """Sample the next state, given standard normal draws shaped like the state."""
        mean = self.law(s, a, 1.0)
        if not self.labels:
            return mean + level * np.array(self.shake) * z
        parts, luck = np.split(mean, np.cumsum(self.labels)[:-1], axis=1), ndtr(z[:, : len(self.labels)])
        picks = [(p.cumsum(1)[:, :-1] < luck[:, [j]]).sum(1) for j, p in enumerate(parts)]
        return np.hstack([np.eye(n)[pick] for n, pick in zip(self.labels, picks, strict=True)])


def _box(low: list[float], high: list[float]) -> Callable[[int, Generator], Array]:
    return lambda n, rng: rng.uniform(low, high, (n, len(low)))


def pendulum(rng: Generator, level: float) -> World:
    """A damped pendulum whose motor saturates."""
    dt = rng.uniform(0.08, 0.2)

    def law(s: Array, a: Array, c: float) -> Array:
        speed = s[:, 1] + dt * (-5 * c * np.sin(s[:, 0]) - 0.4 * s[:, 1] + 3 * np.tanh(1.5 * a[:, 0]))
        return np.column_stack([s[:, 0] + dt * speed, speed])

    return World(law, _box([-2, -2], [2, 2]), lambda s: -0.4 * s[:, :1] - 0.3 * s[:, 1:], 1, shake=(0, 2 * dt))


def ball(rng: Generator, level: float) -> World:
    """A pushed ball that bounces off the walls of a box."""
    bounce = rng.uniform(0.5, 0.9)

    def law(s: Array, a: Array, c: float) -> Array:
        speed = 0.95 * s[:, 2:] + 0.35 * a
        place = s[:, :2] + 0.15 * speed
        over = place - np.clip(place, -1, 1)
        return np.hstack([place - (1 + bounce * c) * over, np.where(over != 0, -bounce * c * speed, speed)])

    return World(law, _box([-1] * 4, [1] * 4), lambda s: -0.6 * s[:, :2], 2, shake=(0, 0, 0.2, 0.2))


def pusher(rng: Generator, level: float) -> World:
    """A hand, a block that moves only in contact, and a goal that stays still."""
    reach = rng.uniform(0.3, 0.6)

    def law(s: Array, a: Array, c: float) -> Array:
        hand = s[:, 0] + 0.25 * np.clip(a[:, 0], -1, 1)
        return np.column_stack([hand, s[:, 1] + 0.8 * c * np.maximum(hand + reach - s[:, 1], 0), s[:, 2]])

    return World(law, _box([-0.8, 0.2, 1], [0, 1, 3]), lambda s: s[:, 1:2] - s[:, :1] - 0.2, 1, shake=(0.1, 0, 0))


def tanks(rng: Generator, level: float) -> World:
    """Two tanks that can overflow, and a slowly heated pump."""
    slow = rng.uniform(0.01, 0.06)

    def law(s: Array, a: Array, c: float) -> Array:
        pump = np.clip(0.5 + 0.5 * a[:, 0], 0, 1)
        out = 0.2 * c * np.sqrt(np.maximum(s[:, :2], 0))
        upper = np.clip(s[:, 0] + 0.4 * pump - out[:, 0], 0, 1.6)
        return np.column_stack([upper, s[:, 1] + out[:, 0] - out[:, 1], s[:, 2] + slow * (2 * pump - s[:, 2])])

    return World(law, _box([0.1, 0.1, 0], [1.6, 1.6, 2]), lambda s: 1 - s[:, 1:2], 1, shake=(0.06, 0.03, slow / 2))


def car(rng: Generator, level: float) -> World:
    """A car with a throttle and a steering wheel."""
    turn = rng.uniform(0.2, 0.4)

    def law(s: Array, a: Array, c: float) -> Array:
        speed = np.clip(0.95 * s[:, 3] + 0.05 + 0.2 * a[:, 0], 0, 2)
        heading = s[:, 2] + turn * c * speed * np.tanh(a[:, 1])
        place = s[:, :2] + 0.2 * speed[:, None] * np.column_stack([np.cos(heading), np.sin(heading)])
        return np.column_stack([place, heading, speed])

    def control(s: Array) -> Array:
        return np.column_stack([1 - s[:, 3], -0.3 * s[:, 1] - 0.5 * s[:, 2]])

    return World(law, _box([-2, -2, -1.5, 0.3], [2, 2, 1.5, 1.8]), control, 2, shake=(0, 0, 0.1, 0.1))


def plant(rng: Generator, level: float) -> World:
    """One to eight coupled variables, from slow to fast."""
    d, k = int(rng.integers(1, 9)), int(rng.integers(1, 4))
    rate = np.exp(rng.uniform(np.log(0.04), np.log(0.7), d))
    mix, drive = rng.normal(size=(d, d)) / np.sqrt(d), rng.normal(size=(k, d)) / np.sqrt(k)

    def law(s: Array, a: Array, c: float) -> Array:
        return s + rate * (c * np.tanh(s @ mix) - s + 1.5 * a @ drive)

    return World(law, _box([-1.5] * d, [1.5] * d), lambda s: -0.4 * s @ drive.T, k, shake=tuple(rate))


def mountain(rng: Generator, level: float) -> World:
    """A car in a valley, with three gears and a speed limit."""
    push = rng.uniform(0.08, 0.16)

    def law(s: Array, a: Array, c: float) -> Array:
        speed = np.clip(s[:, 1] + push * (a[:, 2] - a[:, 0]) - 0.15 * c * np.sin(2 * s[:, 0]), -0.6, 0.6)
        return np.column_stack([s[:, 0] + 0.4 * speed, speed])

    return World(law, _box([-1, -0.4], [1, 0.4]), lambda s: s[:, 1:] * [-4, 0, 4], 3, True, (0, 0.07))


def grid(rng: Generator, level: float) -> World:
    """A walker on a walled grid, with a windy side and a drifting target that it cannot move."""
    side = int(rng.integers(5, 9))
    moves = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])

    def law(s: Array, a: Array, c: float) -> Array:
        place = s[:, :2] + a @ moves
        place[:, 1] += c * (s[:, 0] > side - 2.5)
        return np.column_stack([np.clip(place, 0, side - 1), s[:, 2] + 0.2 * (side / 2 - s[:, 2])])

    def start(n: int, rng: Generator) -> Array:
        return rng.integers(0, side, (n, 3)).astype(float)

    return World(law, start, lambda s: 0.4 * (s[:, 2:] - s[:, :2]) @ moves.T, 4, True, (0, 0, 0.8))


def rooms(rng: Generator, level: float) -> World:
    """A labelled game: walk round a ring of rooms or switch a lamp. Under noise, moves can fail."""
    n = int(rng.integers(4, 8))
    taste = rng.normal(size=(n + 2, 3))

    def law(s: Array, a: Array, c: float) -> Array:
        room, lamp, works = s[:, :n], s[:, n:], a * (1 - 0.3 * level) * min(c, 1 / c)
        walk = works[:, :1] * (np.roll(room, 1, 1) - room) + works[:, 1:2] * (np.roll(room, -1, 1) - room)
        return s + np.hstack([walk, works[:, 2:] * (lamp[:, ::-1] - lamp)])

    def start(m: int, rng: Generator) -> Array:
        return np.hstack([np.eye(n)[rng.integers(n, size=m)], np.eye(2)[rng.integers(2, size=m)]])

    return World(law, start, lambda s: 0.6 * s @ taste, 3, True, labels=(n, 2))


WORLDS = (pendulum, ball, pusher, tanks, car, plant, mountain, grid, rooms)
POLICIES = ("random", "sticky", "feedback", "tight feedback")


def make_policy(world: World, kind: str) -> Policy:
    """Return a policy of the state and of the previous action, if there is one."""
    gain, explore = {"feedback": (1.0, 0.5), "tight feedback": (1.0, 0.2)}.get(kind, (0.0, 0.7))

    def act(s: Array, last: Array | None, rng: Generator) -> Array:
        wish = gain * world.control(s)
        if world.discrete:
            a = np.eye(world.actions)[(wish + 2 * explore * rng.gumbel(size=wish.shape)).argmax(1)]
        else:
            a = np.clip(wish + explore * rng.normal(size=wish.shape), -1.5, 1.5)
        if kind == "sticky" and last is not None:
            return np.where(rng.random((len(s), 1)) < 0.6, last, a)
        return a

    return act


def play(world: World, policy: Policy, level: float, s: Array, steps: int, rng: Generator) -> tuple[Array, Array]:
    """Return the states and actions of episodes that begin at the given states."""
    states, actions = [s], []
    for _ in range(steps):
        actions.append(policy(states[-1], actions[-1] if actions else None, rng))
        states.append(world.step(states[-1], actions[-1], rng.normal(size=s.shape), level))
    return np.stack(states, 1), np.stack(actions, 1)
