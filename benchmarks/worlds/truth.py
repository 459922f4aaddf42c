"""A model's true worst miss, from the simulator. Nothing here knows which fault was planted, beyond a part to look at.

The miss is RMS(model's change − foreseeable change) / RMS(foreseeable change). Its worst is taken over variables,
steps and parts of the starts, for the whole change and for the *effect*: the difference between two action sequences
that the logging policy might play from one start. The foreseeable change is the mean over the world's noise, with
the actions held fixed. Squares are products of two independent estimates of it, so its sampling error adds no bias.
"""

from dataclasses import dataclass

import numpy as np

from benchmarks.worlds.noise import Calm, forecast
from benchmarks.worlds.policies import play

STILL = 0.01  # A variable stays still if its change is under this share of the largest one's.
LEAST_EFFECT = 0.05  # An effect is judged against at least this share of the variable's change.
LEAST_PART = 0.1  # A part holds at least this share of the starts, unless it is a discrete action.
LEAST_ACTION = 20  # A discrete action is a part if so many starts take it.
DOUBTFUL = 0.2, 1.5  # In a noisy world, a miss between these is measured again with more branches.


@dataclass(frozen=True)
class Miss:
    """The worst miss, where it is, and what it would be with the largest 1% of the starts' losses cut to the next."""

    worst: float
    where: str
    trimmed: float


def true_miss(model, encoder, policy, noise, rng, *, steps, horizon, history, region=None):
    """The `Miss` of a model on fresh starts from episodes of `steps` steps. `region(x, action)` is a further part."""
    space, world = encoder.space, policy.world
    calm = type(noise) is Calm
    n = 300 if world.slow else 1000 if calm else 500
    episodes = min(n // 3, 8000 // steps)
    log = play(policy, noise, rng, episodes, steps + encoder.lookahead)
    episode, time = np.arange(n) % episodes, rng.integers(history - 1, steps - horizon + 1, n)

    def window(array, first, last):
        return array[episode[:, None], time[:, None] + np.arange(first, last)]

    path, own = window(log.states, 0, horizon), window(log.actions, 0, horizon)
    x = path[:, 0]
    other = play(policy, noise, rng, n, horizon, (x, log.urges[episode, time])).actions
    context, past = window(encoder.observe(log.states, rng), 1 - history, 1), window(log.actions, 1 - history, 0)

    predicted, otherwise = (encoder.read(model(context, np.concatenate([past, a], 1))) for a in (own, other))
    start = encoder.read(encoder.write(space.features(space.states(encoder.read(context[:, -1])))))
    modelled = np.stack([predicted - start[:, None], predicted - otherwise])

    def foresee(effort):
        branches = noise.branches(rng, horizon, n, effort)
        mean, other_mean = (
            forecast(space, noise, branches, lambda x, a, _: world.step(x, a), x, a, a[:, 0]) for a in (own, other)
        )
        return np.stack([mean - space.features(x)[:, None], mean - other_mean])

    def measure(effort):
        first = foresee(effort)
        second = first if calm else foresee(effort)
        losses = space.by_variable((modelled - first) * (modelled - second))
        return worst_miss(losses, space.by_variable(first * second), parts)

    parts = parts_of(world, path, own, region)
    miss = measure(effort=2)
    return measure(effort=8) if not calm and DOUBTFUL[0] < miss.worst < DOUBTFUL[1] else miss


def parts_of(world, path, actions, region):
    """Named masks (start, step). A variable divides the starts by its first value, and an action by that step's."""
    n, horizon = actions.shape[:2]
    parts = {}
    for i, values in enumerate(path[:, 0].T):
        parts |= _divide(f"variable {i}", values[:, None], world.labels[i] if world.labels else 0)
    for i in range(world.components):
        parts |= _divide(f"action component {i}", actions[..., i], 0)
    rows = path.reshape(n * horizon, -1), actions.reshape(n * horizon, *actions.shape[2:])
    if region:
        inside = region(*rows).reshape(n, horizon)
        parts |= {"the fault's region, at the start": inside[:, :1], "the fault's region, at that step": inside}
    if world.free:
        touching = (np.abs(world.step(*rows) - world.free(*rows)) > 1e-9).any(1).reshape(n, horizon)
        touched = np.logical_or.accumulate(touching, 1)
        parts |= {"contact at that step": touching, "contact so far": touched, "no contact so far": ~touched}
    parts = {name: mask & (mask.sum(0) >= LEAST_PART * n) for name, mask in parts.items()}
    for name, mask in (_divide("action", actions, world.choices) if world.choices else {}).items():
        parts[name] = mask & (mask.sum(0) >= LEAST_ACTION)
    parts = {"all starts": np.ones((n, 1), bool)} | parts
    return {name: np.broadcast_to(mask, (n, horizon)) for name, mask in parts.items()}


def _divide(name, values, labels):
    """A mask for each of so many labels, or else for each tenth and half of the values in each column."""
    if labels:
        return {f"{name} = {label}": values == label for label in range(labels)}
    tenth = values.argsort(0, kind="stable").argsort(0) * 10 // len(values)
    halves = {f"the lower half of {name}": tenth < 5, f"the upper half of {name}": tenth >= 5}
    return halves | {f"tenth {k + 1} of {name}": tenth == k for k in range(10)}


def worst_miss(losses, sizes, parts):
    """The `Miss`, from the squares of errors and of foreseeable changes: (change or effect, start, step, variable).

    A still variable is judged against the mean square of the moving ones. In a part, a variable is judged against no
    less than its size over all starts.
    """
    overall = np.maximum(sizes.mean(1), 0)
    moving = overall[0] > STILL**2 * overall[0].max(1, keepdims=True)
    typical = (overall * moving).sum(2, keepdims=True) / np.maximum(moving.sum(1, keepdims=True), 1)
    overall = np.where(moving, overall, typical)

    masks = np.stack([mask.T for mask in parts.values()], 1).astype(float)
    masks /= np.maximum(masks.sum(2, keepdims=True), 1)

    def by_part(values):
        return masks @ values.transpose(0, 2, 1, 3)

    against = np.maximum(by_part(sizes), overall[:, :, None] + 1e-18)
    against[1] = np.maximum(against[1], LEAST_EFFECT**2 * against[0])
    squares = by_part(losses) / against
    trimmed = by_part(np.minimum(losses, np.quantile(losses, 0.99, axis=1, keepdims=True))) / against
    measure, step, part, variable = np.unravel_index(squares.argmax(), squares.shape)
    where = f"{('change', 'effect')[measure]} of variable {variable} at step {step + 1}, on {list(parts)[part]}"
    return Miss(float(np.sqrt(max(squares.max(), 0))), where, float(np.sqrt(max(trimmed.max(), 0))))
