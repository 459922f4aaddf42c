"""Encoders of the state, and predictors on their latents with faults of graded size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from .worlds import Array, World

ENCODERS = ("linear", "ill-conditioned", "curved", "warped", "distracted")
FAULTS = (
    "timid",
    "overshoot in one variable",
    "weak actions",
    "wrong constant",
    "drift",
    "smooth error",
    "regional",
    "one action",
    "action leak",
    "late",
    "lost variable",
)


@dataclass(frozen=True)
class Model:
    """An encoder, the best reader of its latents, and a predictor that takes one-hot discrete actions."""

    encode: Callable[[Array, Generator], Array]
    read: Callable[[Array], Array]
    predict: Callable[[Array, Array], Array]


def _lift(kind: str, d: int, rng: Generator) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """Return a map from d coordinates to at most 24 latents, and its exact inverse."""
    extra = int(rng.integers(0, 5)) if kind != "curved" else int(rng.integers(3, 11))
    basis = np.linalg.qr(rng.normal(size=(d + extra, d + extra)))[0]
    basis *= np.exp(rng.uniform(-3 if kind == "ill-conditioned" else -0.3, 0.3, (d + extra, 1)))
    inverse, bend = np.linalg.inv(basis)[:, :d], rng.normal(size=(d, extra)) / np.sqrt(d)

    def up(x: Array) -> Array:
        h = np.hstack([x, np.sin(x @ bend) if kind == "curved" else x @ bend]) @ basis
        return np.arcsinh(h) if kind == "warped" else h

    return up, lambda h: (np.sinh(h) if kind == "warped" else h) @ inverse


def _guesser(x: Array, y: Array, rng: Generator) -> Callable[[Array], Array]:
    """Fit a nonlinear ridge regression, which recovers what it can of a lost variable."""
    weights, phase = rng.normal(size=(x.shape[1], 30)) / np.sqrt(x.shape[1]), rng.uniform(0, 2 * np.pi, 30)

    def features(u: Array) -> Array:
        return np.hstack([u, np.cos(u @ weights + phase)])

    f = features(x)
    fit = np.linalg.solve(f.T @ f + np.eye(f.shape[1]), f.T @ y)
    return lambda u: features(u) @ fit


def _dynamics(
    world: World, fault: str, size: float, s0: Array, a0: Array, rng: Generator
) -> Callable[[Array, Array, Array], Array]:
    """Return the model's next state from the state, the action and whether the state was imagined."""
    d, centre, spread = s0.shape[1], s0.mean(0), s0.std(0)
    usual = np.sqrt(((world.law(s0, a0, 1.0) - s0) ** 2).mean(0))
    usual = np.where(usual > 1e-9, usual, spread * (usual / spread).mean())
    one = np.eye(d)[rng.integers(d)]
    if world.labels:
        one = np.repeat(np.eye(len(world.labels))[rng.integers(len(world.labels))], world.labels)
    sign, axis, key = rng.choice([-1, 1]), rng.integers(d), rng.integers(world.actions)
    edge = np.quantile(sign * s0[:, axis], rng.uniform(0.6, 0.87)) - 1e-6
    if world.labels:
        sign, edge = 1, 0.5
    strong = 0.5 if world.discrete else np.quantile(a0[:, key], 0.8) - 1e-6
    waves, habit, range_ = rng.normal(size=(d, d)) / np.sqrt(d), a0.mean(0), a0.std(0) + 1e-9

    def move(s: Array, a: Array, imagined: Array) -> Array:
        change = world.law(s, a, (1 + 2 * size) ** sign if fault == "wrong constant" else 1.0) - s
        match fault:
            case "timid":
                change *= 1 - size
            case "overshoot in one variable":
                change *= 1 + size * one
            case "weak actions":
                change += size * (world.law(s, np.broadcast_to(habit, a.shape), 1.0) - s - change)
            case "drift":
                change += 0.5 * size * sign * usual * one
            case "smooth error":
                change += 0.5 * size * usual * np.sin((s - centre) / spread @ waves)
            case "regional":
                change *= 1 - size * (sign * s[:, [axis]] > edge)
            case "one action":
                change *= 1 - size * (a[:, [key]] > strong)
            case "action leak":
                change += 0.5 * size * usual * one * ((a - habit) / range_)[:, [key]]
            case "late":
                change *= 1 - 1.5 * size * imagined
        return np.clip(s + change, centre - 30 * spread, centre + 30 * spread)

    return move


def make_model(world: World, encoder: str, fault: str, size: float, s0: Array, a0: Array, rng: Generator) -> Model:
    """Build a model, scaling its encoder and its fault by the logged states and actions."""
    d, centre, spread = s0.shape[1], s0.mean(0), s0.std(0)
    kept = np.ones(d, bool)
    if fault == "lost variable":
        kept[slice(-world.labels[-1], None) if world.labels else rng.integers(d)] = False
    x0, held = (s0 - centre) / spread, int(kept.sum())
    guess = _guesser(x0[:, kept], x0[:, ~kept], rng) if held < d else None
    clutter = int(rng.integers(2, 5)) if encoder == "distracted" else 0
    # A late fault marks its own outputs in one latent, which is nearly constant on true frames.
    mark = int(fault == "late")
    up, down = _lift(encoder, held + clutter + mark, rng)
    move = _dynamics(world, fault, size, s0, a0, rng)

    def pack(s: Array, rest: Array) -> Array:
        return up(np.hstack([((s - centre) / spread)[:, kept], rest]))

    def encode(s: Array, rng: Generator) -> Array:
        return pack(s, rng.normal(size=(len(s), clutter + mark)) * ([1.0] * clutter + [0.02] * mark))

    def read(h: Array) -> Array:
        x = np.empty((len(h), d))
        x[:, kept] = down(h)[:, :held]
        if guess is not None:
            x[:, ~kept] = guess(x[:, kept])
        return centre + spread * x

    def predict(h: Array, a: Array) -> Array:
        imagined = down(h)[:, -1:] > 0.15 if mark else np.zeros((len(h), 1))
        return pack(move(read(h), a, imagined), np.tile([0.0] * clutter + [0.3] * mark, (len(h), 1)))

    return Model(encode, read, predict)
