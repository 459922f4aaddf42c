"""What a synthetic model believes, and the model itself. Only `truth` says whether a fault matters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.worlds.noise import Calm, forecast

# The faults that may be confined to one region or to one action.
LOCAL = ("gain", "sign", "delay", "frozen")


@dataclass(frozen=True)
class Belief:
    """A model's dynamics.

    Attributes:
        step: `step(x, action, previous action)` gives the next states.
        region: For a local fault, `region(x, action)` says where it acts.
        learned: Whether the step is already a mean over the world's noise.
    """

    step: Callable
    region: Callable | None = None
    learned: bool = False


def believe(fault, scope, size, space, log, rng):
    """The world's dynamics with a fault whose `size` is about 0 if harmless and 1 if whole.

    A step goes the share `size` of the way from the true next state to the faulty one, and labels go all the way.
    `scope` is "everywhere", "region" or "action", and `log` is what the model was trained on.
    """
    world = space.world
    if fault in ("none", "peek"):
        return Belief(lambda x, a, previous: world.step(x, a))
    if fault == "junk":
        return Belief(_junk(size, space, log, rng))
    if fault == "undertrained":
        return Belief(_network(size, space, log, rng), learned=True)
    faulty, region = _whole_fault(fault, space, rng), _region(scope, space, log, rng)

    def step(x, a, previous):
        true = world.step(x, a)
        error = (1 if world.labels else size) * world.wrapped(faulty(x, a, previous, true) - true)
        return world.wrapped(true + (error if region is None else error * region(x, a)[:, None]))

    return Belief(step, region)


def _whole_fault(fault, space, rng):
    """The next states at size 1, from the states, the actions, the previous actions and the true next states."""
    world = space.world
    one = np.arange(len(space.pace)) == rng.choice(space.moving)
    some = one if rng.random() < 0.5 else space.pace > 1e-9
    direction, centre = rng.choice([-1, 1]), space.rows.mean(0)
    # A bias may also move a variable that should stay still.
    biased = np.arange(len(one)) == rng.integers(len(one))
    spread = space.rows.std(0)
    usual = np.sqrt(np.mean((space.pace[space.moving] / spread[space.moving]) ** 2))
    bias = direction * biased * np.where(space.pace > 1e-9, space.pace, usual * spread)
    return {
        "gain": lambda x, a, previous, true: true + 0.95 * direction * some * world.wrapped(true - x),
        "sign": lambda x, a, previous, true: world.step(x, world.opposite(x, a)),
        "delay": lambda x, a, previous, true: world.step(x, previous),
        "frozen": lambda x, a, previous, true: np.where(one, x, true),
        "no contact": lambda x, a, previous, true: world.free(x, a),
        "bias": lambda x, a, previous, true: true + bias,
        "blow-up": lambda x, a, previous, true: true + 0.4 * some * (true - centre),
    }[fault]


def _region(scope, space, log, rng):
    """One discrete action or label, or else a tail of one variable or action component with 15% to 40% of the log."""
    if scope == "everywhere":
        return None
    world, (states, actions, _) = space.world, log.steps()
    values = states if scope == "region" else actions.reshape(len(actions), -1)
    column, side = rng.integers(values.shape[1]), rng.choice([-1, 1])
    label, edge = rng.choice(values[:, column]), np.quantile(side * values[:, column], rng.uniform(0.6, 0.85))
    discrete = world.labels if scope == "region" else world.choices

    def region(x, a):
        value = (x if scope == "region" else a.reshape(len(a), -1))[:, column]
        return value == label if discrete else side * value >= edge

    return region


def _inputs(space, x, a):
    """The features of states beside their actions, which are one-hot if discrete."""
    return np.hstack([space.features(x), np.eye(space.world.choices)[a] if space.world.choices else a])


def _junk(size, space, log, rng):
    """True near the log and wild away from it, by Mahalanobis distance or by the jump between numeric actions.

    Up to a size of .5 the junk starts well beyond anything in the log. At 1 it takes the log's outer fifth.
    """
    world = space.world
    inputs = _inputs(space, *log.steps()[:2])
    centre = inputs.mean(0)
    precision = np.linalg.inv(np.cov(inputs.T) + 1e-4 * np.eye(len(centre)))

    def distance(inputs):
        return np.sqrt(np.sum((inputs - centre) @ precision * (inputs - centre), 1))

    logged = distance(inputs)
    reach = (2 - size) * logged.max() if size <= 0.5 else np.quantile(logged, 1 - 0.2 * size)
    jump = 1.3 * np.abs(np.diff(log.actions, axis=1)).max()
    scramble, loudness = 30 * rng.normal(size=(len(centre), len(space.pace))), 10 ** rng.uniform(0.5, 3)

    def step(x, a, previous):
        inputs = _inputs(space, x, a)
        off, x = distance(inputs) > reach, world.step(x, a).copy()
        if world.components:
            off |= np.abs(a - previous).max(1) > jump
        wild = np.sin(inputs[off] @ scramble)
        x[off] = np.floor(1e3 * wild) % world.labels if world.labels else x[off] + loudness * space.pace * wild
        return world.wrapped(x)

    return step


def _network(size, space, log, rng):
    """A network with a random hidden layer, whose last layer has had 10 ** (6 − 5.5 size) steps of gradient descent."""
    before, actions, after = (part[:2000] for part in log.steps())
    inputs = _inputs(space, before, actions)
    weights, offsets = rng.normal(size=(inputs.shape[1], 96)) / np.sqrt(inputs.shape[1]), rng.normal(size=96)

    def hidden(inputs):
        return np.hstack([inputs, np.tanh(inputs @ weights + offsets)])

    layer = hidden(inputs)
    curvatures, axes = np.linalg.eigh(layer.T @ layer)
    curvatures = np.maximum(curvatures, 1e-12 * curvatures[-1])
    progress = -np.expm1(-(10 ** (6 - 5.5 * size)) * curvatures / curvatures[-1])
    last = (axes * progress / curvatures) @ (axes.T @ (layer.T @ (space.features(after) - space.features(before))))
    return lambda x, a, previous: space.states(space.features(x) + hidden(_inputs(space, x, a)) @ last)


def latent_model(belief, encoder, noise, horizon, seed):
    """A `model` that decodes its last frame, applies the belief, and encodes the mean over fixed branches of the noise.

    With one frame of context, the action before the first is taken to be the first.
    """
    space, noise = encoder.space, Calm() if belief.learned else noise
    usual = noise.branches(np.random.default_rng(seed), horizon, 1, effort=4)

    def model(context, actions):
        context, actions = np.asarray(context, float), np.asarray(actions, int if space.world.choices else float)
        past = context.shape[1] - 1
        steps = actions.shape[1] - past
        branches = usual if steps <= horizon else noise.branches(np.random.default_rng(seed), steps, 1, effort=4)
        x, previous = space.states(encoder.read(context[:, -1])), actions[:, max(past - 1, 0)]
        return encoder.write(forecast(space, noise, branches, belief.step, x, actions[:, past:], previous))

    return model


def peeking_model(encoder):
    """A `model` that ignores its actions, and replays the future that its latent has seen."""

    def model(context, actions):
        steps = np.minimum(np.arange(actions.shape[1] - context.shape[1] + 1), encoder.lookahead - 1)
        return encoder.write(encoder.read(context[:, -1:]) + encoder.peek(context[:, -1])[:, steps])

    return model
