"""Synthetic worlds, each a noiseless step on a batch of states. `WORLDS` makes one of each family from a generator."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import expm

MOVES = np.array([[1, 0], [0, 1], [0, -1], [-1, 0]])


@dataclass(frozen=True)
class World:
    """States are floats of shape (n, variables). Actions are whole numbers (n,), or floats (n, components) of size 1.

    Attributes:
        start: `start(rng, n)` gives first states.
        step: `step(x, a)` gives the next states.
        expert: `expert(x)` gives a purposeful action.
        choices: The number of discrete actions, or 0. The opposite of action `a` is `choices - 1 - a`.
        components: The width of a numeric action, or 0.
        labels: In a world of labels, each variable's number of values.
        angles: The variables that are angles in radians.
        free: The step with no contacts, walls or limits, if the world has any.
        confine: Puts states that noise has moved back within their limits.
        position: The target that a position controller would hold at a state, if the world can have one.
        targeted: Whether the actions are such targets.
        slow: Whether a step is too costly for large studies, or for branches.
    """

    start: Callable
    step: Callable
    expert: Callable
    choices: int = 0
    components: int = 0
    labels: tuple[int, ...] = ()
    angles: tuple[int, ...] = ()
    free: Callable | None = None
    confine: Callable = np.asarray
    position: Callable | None = None
    targeted: bool = False
    slow: bool = False

    def wrapped(self, x):
        """States, or differences of states, with their angles in [−π, π)."""
        if self.angles:
            x = x.copy()
            x[..., self.angles] = wrap(x[..., self.angles])
        return x

    def opposite(self, x, a):
        """The actions that push the other way."""
        if self.choices:
            return self.choices - 1 - a
        return 2 * self.position(x) - a if self.targeted else -a

    def with_targets(self):
        """This world behind a proportional controller, so that an action is a position to go to."""

        def controlled(step):
            return step and (lambda x, target: step(x, np.clip(target - self.position(x), -2, 2)))

        return replace(self, step=controlled(self.step), free=controlled(self.free), targeted=True)


def wrap(angle):
    """An angle in [−π, π)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def box(low, high):
    """A `start` that is uniform between two corners."""
    return lambda rng, n: rng.uniform(low, high, (n, len(low)))


def system(rng, bend):
    """A damped random system, curved if `bend` is not 0. A third have a still variable that sets the actions' gain."""
    size = int(rng.integers(2, 8))
    components, tasks = int(rng.integers(1, min(size, 3) + 1)), int(rng.random() < 1 / 3)
    spin, inner, outer = rng.normal(size=(3, size, size)) / np.sqrt(size)
    drift = expm(rng.uniform(0.03, 0.2) * (spin - spin.T) - rng.uniform(0.02, 0.08) * np.eye(size))
    axes = np.linalg.qr(rng.normal(size=(size, components)))[0]
    push = rng.uniform(0.2, 0.5) * axes.T

    def step(x, a):
        moving, task = x[:, :size], x[:, size:]
        pushed = a @ push * (1 + 0.3 * task if tasks else 1)
        if bend:
            pushed = pushed * (1 + 0.5 * np.tanh(moving[:, :1])) + bend * np.sin(1.5 * moving @ inner) @ outer
        return np.hstack([moving @ drift + pushed, task])

    def position(x):
        return x[:, :size] @ axes

    corner = np.full(size + tasks, 1.5)
    return World(box(-corner, corner), step, lambda x: -np.tanh(position(x)), components=components, position=position)


def pusher(rng):
    """A hand in the plane, and a puck that moves only while the hand presses on it."""
    radius, speed = rng.uniform(0.4, 0.6), rng.uniform(0.15, 0.25)

    def start(rng, n):
        puck, side = rng.uniform(-1, 1, (n, 2)), rng.uniform(-np.pi, np.pi, n)
        return np.c_[puck + radius * rng.uniform(1, 1.5, (n, 1)) * np.c_[np.cos(side), np.sin(side)], puck]

    def free(x, a):
        return np.hstack([x[:, :2] + speed * a, x[:, 2:]])

    def step(x, a):
        x = free(x, a)
        gap = x[:, 2:] - x[:, :2]
        distance = np.hypot(gap[:, :1], gap[:, 1:]) + 1e-12
        x[:, 2:] += gap * np.maximum(radius / distance - 1, 0)
        return x

    return World(
        start, step, lambda x: np.tanh(x[:, 2:] - x[:, :2]), components=2, free=free, position=lambda x: 2 * x[:, :2]
    )


def ball(rng):
    """The height and speed of a ball with a thruster, which bounces on the floor."""
    gravity, bounce = rng.uniform(0.15, 0.3), rng.uniform(0.7, 0.95)

    def free(x, a):
        speed = 0.98 * x[:, 1] - gravity + 0.3 * a[:, 0]
        return np.c_[x[:, 0] + 0.2 * speed, speed]

    def step(x, a):
        x = free(x, a)
        return np.where(x[:, :1] < 0, -bounce * x, x)

    return World(
        box([0, -1], [1, 1]),
        step,
        lambda x: np.tanh(0.7 - x[:, :1] - 0.3 * x[:, 1:]),
        components=1,
        free=free,
        confine=lambda x: np.maximum(x, [0, -np.inf]),
    )


def rooms(rng):
    """A point in a square that a wall with a door divides. Half of these worlds have four discrete moves."""
    speed, door, discrete = rng.uniform(0.2, 0.35), rng.uniform(0.15, 0.4), rng.random() < 0.5
    goal = rng.uniform(-0.8, 0.8, 2)

    def free(x, a):
        return x + speed * (MOVES[a] if discrete else a)

    def confine(x):
        return np.clip(x, -1, 1)

    def step(x, a):
        moved = confine(free(x, a))
        blocked = (moved[:, 0] * x[:, 0] < 0) & (np.abs(x[:, 1]) > door)
        moved[blocked, 0] = x[blocked, 0]
        return moved

    world = World(box([-1, -1], [1, 1]), step, lambda x: np.tanh(goal - x), free=free, confine=confine)
    if discrete:
        return replace(world, choices=4, expert=lambda x: ((goal - x) @ MOVES.T).argmax(1))
    return replace(world, components=2, position=lambda x: 1.5 * x)


def tanks(rng):
    """A row of tanks that leak into each other, are pumped, and can be neither under empty nor over full."""
    size, leak = int(rng.integers(2, 6)), rng.uniform(0.02, 0.1)
    pumps = rng.uniform(0.15, 0.3) * np.linalg.qr(rng.normal(size=(size, 2)))[0].T

    def free(x, a):
        return x + leak * (np.roll(x, 1, axis=1) - x) + a @ pumps

    def confine(x):
        return np.clip(x, 0, 1)

    def position(x):
        return 10 * (x - 0.5) @ pumps.T

    return World(
        box(np.zeros(size), np.ones(size)),
        lambda x, a: confine(free(x, a)),
        lambda x: -np.tanh(position(x)),
        components=2,
        free=free,
        confine=confine,
        position=position,
    )


def unicycle(rng):
    """A position and a heading, driven by a speed and a rate of turn."""
    speed, turn = rng.uniform(0.1, 0.25), rng.uniform(0.3, 0.6)

    def step(x, a):
        heading, run = wrap(x[:, 2] + turn * a[:, 1]), speed * (1 + 0.7 * a[:, 0])
        return np.c_[x[:, 0] + run * np.cos(heading), x[:, 1] + run * np.sin(heading), heading]

    def expert(x):
        return np.tanh(np.c_[np.hypot(x[:, 0], x[:, 1]) - 1, wrap(np.arctan2(-x[:, 1], -x[:, 0]) - x[:, 2])])

    return World(box([-2, -2, -np.pi], [2, 2, np.pi]), step, expert, components=2, angles=(2,))


def _labelled(rng, labels, choices, step, free=None):
    """A world of labels with uniform starts, whose expert follows a random table."""
    table = rng.integers(choices, size=labels)
    return World(
        lambda rng, n: rng.integers(labels, size=(n, len(labels))).astype(float),
        step,
        lambda x: table[tuple(x.astype(int).T)],
        choices=choices,
        labels=labels,
        free=free,
    )


def board(rng):
    """A piece's row and column on a board with cells that it cannot enter, and a lamp that some cells toggle."""
    side = int(rng.integers(3, 6))
    cells = rng.permutation(side * side).reshape(side, side) / side**2
    blocked, switch = cells < 0.2, cells > 0.65

    def move(x, a, walls):
        here = x[:, :2].astype(int)
        there = np.clip(here + MOVES[a], 0, side - 1)
        there = np.where(walls[there[:, :1], there[:, 1:]], here, there)
        toggled = switch[there[:, 0], there[:, 1]] & (there != here).any(1)
        return np.c_[there, (x[:, 2] + toggled) % 2]

    no_walls = np.zeros_like(blocked)
    return _labelled(rng, (side, side, 2), 4, lambda x, a: move(x, a, blocked), lambda x, a: move(x, a, no_walls))


def automaton(rng):
    """Registers that each action permutes. The first one's parity chooses the permutations of the others."""
    labels, choices = tuple(rng.integers(3, 6, rng.integers(2, 4)).tolist()), int(rng.integers(2, 5))
    tables = [rng.permuted(np.tile(np.arange(values), (2, choices, 1)), axis=2) for values in labels]

    def step(x, a):
        x = x.astype(int)
        return np.stack([table[x[:, 0] % 2 if i else 0, a, x[:, i]] for i, table in enumerate(tables)], 1).astype(float)

    return _labelled(rng, labels, choices, step)


def lorenz(rng):
    """The Lorenz system with two forces, by the midpoint rule."""
    dt, force = rng.uniform(0.015, 0.035), rng.uniform(20, 50)

    def rate(state, a):
        x, y, z = np.clip(state, -100, 100).T
        return np.c_[10 * (y - x) + force * a[:, 0], x * (28 - z) - y + force * a[:, 1], x * y - 8 / 3 * z]

    return World(
        box([-12, -15, 12], [12, 15, 36]),
        lambda x, a: x + dt * rate(x + dt / 2 * rate(x, a), a),
        lambda x: -np.tanh(x[:, :2] / 10),
        components=2,
    )


def rotor(rng):
    """The standard map, a kicked rotor's angle and momentum, with some damping and a torque."""
    kick = rng.uniform(1, 1.8)

    def step(x, a):
        momentum = 0.95 * x[:, 1] + kick * np.sin(x[:, 0]) + 0.4 * a[:, 0]
        return np.c_[wrap(x[:, 0] + momentum), momentum]

    return World(box([-np.pi, -1], [np.pi, 1]), step, lambda x: -0.5 * np.tanh(x[:, 1:]), components=1, angles=(0,))


def pendulum(rng):
    """Gymnasium's Pendulum-v1: the angle and its speed. An action of 1 is the full torque of 2."""

    def step(x, a):
        speed = np.clip(x[:, 1] + 0.05 * (15 * np.sin(x[:, 0]) + 6 * np.clip(a[:, 0], -1, 1)), -8, 8)
        return np.c_[wrap(x[:, 0] + 0.05 * speed), speed]

    return World(box([-np.pi, -1], [np.pi, 1]), step, lambda x: 0.5 * np.tanh(x[:, 1:]), components=1, angles=(0,))


def cart_pole(rng):
    """Gymnasium's CartPole-v1, from wider starts and with no ending, so that the pole may swing round."""

    def step(x, a):
        _, speed, angle, spin = x.T
        sin, cos = np.sin(angle), np.cos(angle)
        push = (20 * a - 10 + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        x = x + 0.02 * np.c_[speed, push - 0.05 * turn * cos / 1.1, spin, turn]
        x[:, 2] = wrap(x[:, 2])
        return x

    corner = np.array([0.5, 0.5, 0.15, 0.5])
    return World(box(-corner, corner), step, lambda x: (x @ [0.1, 0.3, 5, 1] > 0).astype(int), choices=2, angles=(2,))


def mountain_car(rng):
    """Gymnasium's MountainCar-v0, from starts all over the valley and with no ending."""

    def confine(x):
        return np.clip(x, [-1.2, -0.07], [0.6, 0.07])

    def step(x, a):
        speed = np.clip(x[:, 1] + 0.001 * (a - 1) - 0.0025 * np.cos(3 * x[:, 0]), -0.07, 0.07)
        place = np.clip(x[:, 0] + speed, -1.2, 0.6)
        return np.c_[place, np.where((place == -1.2) & (speed < 0), 0, speed)]

    return World(box([-1.1, -0.03], [0.2, 0.03]), step, lambda x: 2 * (x[:, 1] > 0), choices=3, confine=confine)


def _mujoco_step(name, strength):
    """The step of a Gymnasium MuJoCo environment on positions and velocities, with its actions times `strength`."""
    import gymnasium
    from mujoco import rollout

    env = gymnasium.make(name).unwrapped

    def step(x, a):
        # MuJoCo's state begins with the time. A faulty model's wild states are clipped, lest it report instability.
        states = np.c_[np.zeros(len(x)), np.clip(x, -50, 50)]
        controls = np.repeat(strength * a[:, None], env.frame_skip, axis=1)
        return rollout.rollout(env.model, env.data, states, controls)[0][:, -1, 1:]

    return step


def inverted_pendulum(rng):
    """MuJoCo's InvertedPendulum-v5: the cart's place, the pole's angle, and their speeds."""
    corner = np.array([0.3, 0.1, 0.3, 0.3])
    step = _mujoco_step("InvertedPendulum-v5", 1.0)
    return World(box(-corner, corner), step, lambda x: np.tanh(x @ [[0.2], [5], [0.4], [0.8]]), components=1, slow=True)


def reacher(rng):
    """MuJoCo's Reacher-v5: two joints, the target's place, which stays still, and the joints' speeds."""
    full = _mujoco_step("Reacher-v5", 0.3)

    def step(x, a):
        moved = full(np.c_[x[:, :2], np.zeros((len(x), 2)), x[:, 4:], np.zeros((len(x), 2))], a)
        return np.c_[wrap(moved[:, 0]), moved[:, 1], x[:, 2:4], moved[:, 4:6]]

    def expert(x):
        return np.tanh(5 * x[:, 2:4] - x[:, :2] - 0.3 * x[:, 4:])

    corner = np.array([np.pi, 2, 0.2, 0.2, 2, 2])
    return World(box(-corner, corner), step, expert, components=2, angles=(0,), slow=True)


# Each family's maker, and its percentage of the studies.
WORLDS = {
    "linear": (lambda rng: system(rng, 0), 13),
    "curved": (lambda rng: system(rng, rng.uniform(0.1, 0.3)), 13),
    "pusher": (pusher, 8),
    "ball": (ball, 5),
    "rooms": (rooms, 8),
    "tanks": (tanks, 6),
    "unicycle": (unicycle, 5),
    "board": (board, 8),
    "automaton": (automaton, 7),
    "lorenz": (lorenz, 5),
    "rotor": (rotor, 3),
    "pendulum": (pendulum, 6),
    "cart-pole": (cart_pole, 6),
    "mountain car": (mountain_car, 5),
    "mujoco pendulum": (inverted_pendulum, 1),
    "mujoco reacher": (reacher, 1),
}
