"""Small worlds, each aimed at one rule of rollout. Each gives the arguments of `certify_rollout`."""

import numpy as np

from tests.families import embed, episodes, play


def _leak(x, push):
    return 0.8 * x + 0.5 * push


def leaky(rng, count=80, steps=8, jolt=0.0, gain=1.0):
    """Two numbers leak, are pushed, and may be jolted at random. The predictor feels `gain` times the push."""
    pushes = rng.standard_normal((count, steps, 2))
    states = play(_leak, rng.standard_normal((count, 2)), pushes + jolt * rng.standard_normal(pushes.shape))
    return episodes(states, pushes, states, predictor=lambda x, push: _leak(x, gain * push), horizon=4)


def sampled(rng, gain=1.0):
    """The jolted world, whose model draws jolts of its own."""

    def predictor(x, push):
        return _leak(x, gain * push + 0.7 * np.random.standard_normal(push.shape))

    return leaky(rng, count=200, jolt=0.7) | {"predictor": predictor}


def compass(rng, gain=1.0):
    """A heading in degrees, from 0 to 360, whose latent is its cosine and sine. The predictor steers by `gain`."""
    steering = rng.uniform(-1, 1, (100, 8, 1))
    heading = play(lambda x, u: (x + 20 + 40 * u) % 360, rng.uniform(0, 360, (100, 1)), steering)

    def degrees(h):
        return np.degrees(np.arctan2(h[:, 1:], h[:, :1]))

    def latent(angle):
        return np.concatenate([np.cos(np.radians(angle)), np.sin(np.radians(angle))], axis=-1)

    return episodes(
        latent(heading), steering, heading, predictor=lambda h, u: latent(degrees(h) + 20 + 40 * gain * u), horizon=4
    )


def scrambled(rng, known, frequency):
    """A deterministic world with a term of waves that are too fine to learn. The predictor may not know it."""
    pushes, waves = rng.standard_normal((150, 8, 3)), frequency * rng.standard_normal((3, 3))

    def step(x, push, known=True):
        return 0.8 * x + 0.3 * push + known * np.sin(x @ waves)

    states = play(step, rng.standard_normal((150, 3)), pushes)
    return episodes(states, pushes, states, predictor=lambda x, push: step(x, push, known), horizon=2)


def bouncing(rng, bounces):
    """A ball is pushed between two walls, which the predictor may not know."""

    def step(x, push, bounces=True):
        speed = 0.9 * x[:, 1] + 0.2 * push[:, 0]
        place = x[:, 0] + speed
        hit = bounces & (np.abs(place) > 1)
        return np.column_stack([np.where(hit, 2 * np.sign(place) - place, place), np.where(hit, -speed, speed)])

    pushes = rng.standard_normal((120, 8, 1))
    states = play(step, rng.uniform(-0.6, 0.6, (120, 2)), pushes)
    return episodes(states, pushes, states, predictor=lambda x, push: step(x, push, bounces), horizon=4)


def fading(rng, kept):
    """The leaky world, whose representation holds its second number only if `kept`. The dynamics are fitted."""
    data = leaky(rng)
    latents = embed(rng, data["states"] * [1, kept], width=6)
    return data | {"representations": latents, "predictor": None}


def with_flicker(rng):
    """The leaky world, whose state lists a third number that is pure noise, and which the representation lacks."""
    data = leaky(rng)
    return data | {"states": np.dstack([data["states"], rng.standard_normal(data["states"].shape[:2])])}
