"""The worst ratio of a model's miss to the foreseeable change, measured on the simulator.

What can be foreseen is the mean state when a start's actions are replayed under fresh noise. The actions' share is
the difference from a second sequence that the logging policy draws at the same start. Variables are measured in
their logged standard deviations, and labels as one-hot vectors.
"""

from itertools import combinations

import numpy as np
from numpy.random import Generator

from .models import Model
from .worlds import Array, Policy, World, play

STARTS = 500
PAIRS = 20  # Antithetic pairs of simulations in each of two independent halves.
STILL = 0.02  # A variable is still where its change is under this share of the largest one.


def _foresee(world: World, level: float, s: Array, plans: Array, rng: Generator) -> Array:
    """Estimate the mean path of each plan, all under the same noise: (plan, start, step, coordinate)."""
    repeats, (n, d) = 2 * PAIRS if level else 1, s.shape
    now, path = np.tile(s, (len(plans) * repeats, 1)), []
    for t in range(plans.shape[2]):
        a = np.repeat(plans[:, None, :, t], repeats, 1).reshape(len(now), -1)
        # The step's own noise has mean zero, so it need not be sampled.
        path.append(world.law(now, a, 1.0).reshape(len(plans), repeats, n, d).mean(1))
        if t + 1 < plans.shape[2]:
            z = rng.normal(size=(PAIRS * n, d))
            now = world.step(now, a, np.tile(np.vstack([z, -z])[: repeats * n], (len(plans), 1)), level)
    return np.stack(path, 2)


def _imagine(model: Model, h: Array, plan: Array) -> Array:
    path = []
    for t in range(plan.shape[1]):
        h = model.predict(h, plan[:, t])
        path.append(model.read(h))
    return np.stack(path, 1)


def _parts(s: Array, a: Array) -> dict[str, Array]:
    """Name the tails and quadrants of the state and first action that hold at least a tenth of the starts."""
    columns = {f"state {j}": x for j, x in enumerate(s.T)} | {f"action {j}": x for j, x in enumerate(a.T)}
    parts, halves = {"all starts": np.ones(len(s), bool)}, {}
    for name, x in columns.items():
        for side, y in (("low", np.sort(x)), ("high", np.sort(x)[::-1])):
            for share in (0.1, 0.2, 0.33, 0.5):
                edge = y[int(share * len(x))]
                inside = x <= edge if side == "low" else x >= edge
                parts[f"{side} {name} ({inside.mean():.0%})"] = inside
            halves[f"{side} {name}"] = inside
    parts |= {f"{p} and {q}": halves[p] & halves[q] for p, q in combinations(halves, 2)}
    return {name: inside / inside.sum() for name, inside in parts.items() if inside.mean() >= 0.1}


def worst_miss(
    world: World, policy: Policy, level: float, model: Model, states: Array, horizon: int, rng: Generator
) -> tuple[float, str]:
    """Return the worst ratio over variables, steps, parts and the two kinds of change, and where it is."""
    d = states.shape[2]
    pool = states[:, :-horizon].reshape(-1, d)
    s = pool[rng.choice(len(pool), STARTS, replace=len(pool) < STARTS)]
    plans = np.stack([play(world, policy, level, s, horizon, rng)[1] for _ in range(2)])
    first, second = (_foresee(world, level, s, plans, rng) for _ in range(2))
    h = model.encode(s, rng)
    said = np.stack([_imagine(model, h, plan) for plan in plans])
    parts = _parts(s, plans[0, :, 0])
    weights = np.stack(list(parts.values()))
    if world.labels:
        gather = np.repeat(np.eye(len(world.labels)), world.labels, axis=0)
    else:
        gather = np.diag(1 / states.var((0, 1)))

    def square(x: Array, y: Array) -> Array:
        # The product of two independent estimates has no bias from simulation noise.
        return np.maximum(np.tensordot(weights, (x * y) @ gather, 1), 0)

    worst = (-1.0, "")
    for kind, of in (("change", lambda x: x[0] - s[:, None]), ("actions' share", lambda x: x[0] - x[1])):
        miss, size = square(of(said) - of(first), of(said) - of(second)), square(of(first), of(second))
        moves = size > np.maximum(STILL**2 * size.max(2, keepdims=True), 1e-12)
        movers = (size * moves).sum(2, keepdims=True) / np.maximum(moves.sum(2, keepdims=True), 1)
        # Where nothing moves in a part, the scale is that of the movers over all starts.
        scale = np.where(moves, size, np.where(movers > 0, movers, movers[:1]))
        ratio = np.sqrt(miss / np.maximum(scale, 1e-12))
        part, step, variable = np.unravel_index(ratio.argmax(), ratio.shape)
        worst = max(worst, (float(ratio.max()), f"{kind} of variable {variable}, step {step + 1}, {list(parts)[part]}"))
    return worst
