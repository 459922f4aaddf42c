"""A synthetic world's noise: in its process, which branches average over, or only in what is logged as the truth."""

import numpy as np


class Calm:
    """No noise in the process. Its subclasses share these methods."""

    def luck(self, rng, steps, n):
        """The random numbers of `n` episodes, with shape (steps, n, ...)."""
        return np.zeros((steps, n))

    def branches(self, rng, steps, n, effort):
        """Luck (steps, branch, n, ...) and the branches' weights, more of them for a larger, even `effort`."""
        return np.zeros((steps, 1, n)), np.ones(1)

    def advance(self, step, x, a, luck):
        """The next states under `step` and one step's luck."""
        return step(x, a)


class Gusts(Calm):
    """Gaussian noise on each variable after each step. Branches come in opposite pairs."""

    def __init__(self, world, sizes):
        self.world, self.sizes = world, sizes

    def luck(self, rng, steps, n):
        return rng.normal(size=(steps, n, len(self.sizes)))

    def branches(self, rng, steps, n, effort):
        half = rng.normal(size=(steps, 4 * effort, n, len(self.sizes)))
        return np.concatenate([half, -half], 1), np.full(8 * effort, 1 / (8 * effort))

    def advance(self, step, x, a, luck):
        return self.world.wrapped(self.world.confine(step(x, a) + self.sizes * luck))


class Events(Calm):
    """Something that happens at a small rate. Luck is −1 where it does not, and else uniform between 0 and 1.

    Branches are stratified by the step of the first event and by its luck, and the last one has no event.
    """

    def __init__(self, rate):
        self.rate = rate

    def luck(self, rng, steps, n):
        return np.where(rng.random((steps, n)) < self.rate, rng.random((steps, n)), -1.0)

    def branches(self, rng, steps, n, effort):
        luck = self.luck(rng, steps, (steps * effort + 1) * n).reshape(steps, -1, n)
        luck[:, -1] = -1
        for first in range(steps):
            stratum = slice(first * effort, (first + 1) * effort)
            luck[:first, stratum] = -1
            quantiles = (np.arange(effort)[:, None] + rng.random(n)) / effort
            quantiles[effort // 2 :] = 1 - quantiles[: effort // 2]
            luck[first, stratum] = quantiles
        waiting = (1 - self.rate) ** np.arange(steps + 1)
        return luck, np.r_[np.repeat(self.rate * waiting[:-1] / effort, effort), waiting[-1]]


class Slips(Events):
    """A random discrete action is taken in place of the logged one."""

    def __init__(self, rate, choices):
        super().__init__(rate)
        self.choices = choices

    def advance(self, step, x, a, luck):
        return step(x, np.where(luck < 0, a, (luck * self.choices).astype(int) % self.choices))


class Resets(Events):
    """One variable respawns, at one of the given values."""

    def __init__(self, rate, variable, values):
        super().__init__(rate)
        self.variable, self.values = variable, np.sort(values)

    def advance(self, step, x, a, luck):
        x, hit = step(x, a).copy(), luck >= 0
        x[hit, self.variable] = self.values[(luck[hit] * (len(self.values) - 1)).astype(int)]
        return x


def process_noise(kind, space, rng):
    """The noise of the process for a kind of noise, sized by the `space` of a noiseless log."""
    world = space.world
    if kind == "process" and world.labels:
        return Slips(rng.uniform(0.03, 0.12), world.choices)
    if kind == "process":
        return Gusts(world, rng.uniform(0.2, 1) * space.pace)
    if kind == "resets":
        variable = rng.choice(space.moving)
        return Resets(rng.uniform(0.01, 0.04), variable, space.rows[:, variable])
    return Calm()


def as_logged(kind, space, states, rng):
    """The states as the study reports them: with a tracker's noise or glitches, and labels as text."""
    world = space.world
    glitches = rng.random(states.shape) < (rng.uniform(0.001, 0.006) if kind == "glitches" else 0)
    if world.labels:
        states = np.where(glitches, rng.integers(world.labels, size=states.shape), states)
        return np.array(list("abcdefgh"))[states.astype(int)]
    jitter = rng.uniform(0.2, 1) * space.pace if kind == "logged" else 0
    return world.wrapped(states + (jitter + 10 * space.rows.std(0) * glitches) * rng.normal(size=states.shape))


def forecast(space, noise, branches, step, x, actions, previous):
    """The mean features (n, step, feature) of open-loop rollouts of `step(x, action, previous action)`."""
    luck, weights = branches
    n, count = len(x), len(weights)
    x, previous, actions = (np.concatenate([part] * count) for part in (x, previous, actions))
    means = []
    for t in range(actions.shape[1]):
        now = np.broadcast_to(luck[t], (count, n, *luck.shape[3:])).reshape(count * n, *luck.shape[3:])
        x = noise.advance(lambda x, a, previous=previous: step(x, a, previous), x, actions[:, t], now)
        x, previous = np.clip(x, -1e6, 1e6), actions[:, t]
        means.append((weights @ space.features(x).reshape(count, -1)).reshape(n, -1))
    return np.stack(means, 1)
