"""Six simulated tasks. The certificate's rules were fixed on three, before any model of the others was judged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from benchmarks.worlds import worlds

_FEATURES, _DISTRACTORS, _NOISE = 24, 4, 0.01
_SIDE, _CARTS = 12, 2_048


@dataclass(frozen=True)
class Task:
    """A world with a goal or with rewards, and what a model sees of it.

    Attributes:
        draw: For a task that is seen in pixels, from states to images. The others are seen in curved features.
        alive: For a task of returns, which states earn a reward of 1. Any other ends the episode.
        expert: How much of the world's purposeful action is in the logged ones.
    """

    world: worlds.World
    goal: tuple[int, ...] = ()
    tolerance: float | None = None
    alive: Callable | None = None
    draw: Callable | None = None
    expert: float = 0.0
    horizon: int = 10
    steps: int = 20

    def step(self, states, actions):
        """The next states, the rewards, and the endings."""
        following = self.world.step(states, actions)
        alive = self.alive(following) if self.alive else np.ones(len(states), bool)
        return following, 1.0 * alive, ~alive

    def result(self, states):
        return states[:, self.goal]

    def play(self, rng, episodes):
        """States (episode, step + 1, variable) and actions, which go on past an ending. The actions are smooth."""
        world, actions = self.world, []
        states, urge = [world.start(rng, episodes)], rng.normal(size=(episodes, world.choices or world.components))
        for _ in range(self.steps):
            urge = 0.6 * urge + 0.8 * rng.normal(size=urge.shape)
            if world.choices:
                actions.append(np.where(rng.random(episodes) < self.expert, world.expert(states[-1]), urge.argmax(1)))
            else:
                actions.append(np.clip(self.expert * world.expert(states[-1]) + 0.7 * urge, -1, 1))
            states.append(world.step(states[-1], actions[-1]))
        return np.stack(states, 1), np.stack(actions, 1)

    def lengths(self, states):
        """How many frames each episode has, up to and with the one that ends it."""
        going = self.alive(states) if self.alive else np.ones(states.shape[:2], bool)
        return np.minimum(np.cumprod(going, 1).sum(1) + 1, states.shape[1])

    def sensor(self):
        """A function from a generator and states (..., variable) to observations, with a little noise."""
        if self.draw:
            return lambda rng, x: _noisy(rng, self.draw(x))
        fixed = np.random.default_rng(0)
        states = self.play(fixed, 200)[0]
        sample = self._plain(states[np.arange(states.shape[1]) < self.lengths(states)[:, None]])
        weights = fixed.normal(size=(sample.shape[1], _FEATURES)) * 0.7 / sample.shape[1] ** 0.5
        bias = 0.5 * fixed.normal(size=_FEATURES)
        centre, spread = sample.mean(0), sample.std(0)

        def observe(rng, x):
            features = np.tanh((self._plain(x) - centre) / spread @ weights + bias)
            return _noisy(rng, np.concatenate([features, 0.3 * rng.normal(size=(*x.shape[:-1], _DISTRACTORS))], -1))

        return observe

    def _plain(self, x):
        angles = x[..., self.world.angles]
        return np.concatenate([np.delete(x, self.world.angles, -1), np.cos(angles), np.sin(angles)], -1)


def _noisy(rng, values):
    return (values + _NOISE * rng.normal(size=values.shape)).astype(np.float32)


def _blob(points, reach):
    """An image of 12 × 12 pixels, flat, with a soft spot at each point of a square that reaches so far from zero."""
    rows, columns = (
        np.exp(-0.5 * ((np.linspace(-reach, reach, _SIDE) - points[..., [axis]]) / (0.22 * reach)) ** 2)
        for axis in (0, 1)
    )
    return (rows[..., :, None] * columns[..., None, :]).reshape(*points.shape[:-1], -1)


def _cart_pole():
    """Gymnasium's own batch of carts, put into each state in turn."""
    import gymnasium

    env, world = gymnasium.make_vec("CartPole-v1", _CARTS, "vector_entry_point"), worlds.cart_pole(None)
    env.reset(seed=0)

    def step(x, a):
        env.state, env.prev_done[:], env.steps[:] = np.resize(x, (_CARTS, 4)).T, False, 0
        env.step(np.resize(a, _CARTS))
        return env.state.T[: len(x)].copy()

    world = replace(world, step=step, start=worlds.box([-0.05] * 4, [0.05] * 4), angles=())
    return Task(
        world, alive=lambda x: (abs(x[..., 0]) < 2.4) & (abs(x[..., 2]) < 0.2094), expert=0.3, horizon=15, steps=40
    )


def _rooms():
    world = next(w for seed in range(9) if (w := worlds.rooms(np.random.default_rng(seed))).components)
    return Task(world, (0, 1), 0.15, draw=lambda x: _blob(x, 1.1))


def _unicycle():
    def draw(x):
        nose = x[..., :2] + 0.8 * np.stack([np.cos(x[..., 2]), np.sin(x[..., 2])], -1)
        return np.concatenate([_blob(x[..., :2], 3.5), _blob(nose, 3.5)], -1)

    world = replace(worlds.unicycle(np.random.default_rng(0)), start=worlds.box([-1, -1, -np.pi], [1, 1, np.pi]))
    return Task(world, (0, 1), 0.25, draw=draw, expert=0.3)


_MAKERS = {
    "pusher": lambda: Task(worlds.pusher(np.random.default_rng(0)), (2, 3), 0.1, expert=0.6),
    "rooms": _rooms,
    "cart-pole": _cart_pole,
    "reacher": lambda: Task(worlds.reacher(None), (0, 1), 0.15),
    "unicycle": _unicycle,
    "inverted pendulum": lambda: Task(
        worlds.inverted_pendulum(None), alive=lambda x: abs(x[..., 1]) < 0.2, expert=0.7, steps=30
    ),
}
SEEN, UNSEEN = list(_MAKERS)[:3], list(_MAKERS)[3:]


@cache
def task(name):
    return _MAKERS[name]()
