"""How often the search for resets cuts a synthetic log that has none, and finds those of one that has.

`python -m benchmarks.resets [logs] [first seed]`
"""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from benchmarks.timing import print_table
from latentcert.inputs.episodes.jumps import find_resets

WORLDS = ("bouncing", "pushing", "walled", "springy", "swinging", "grid")


@dataclass
class Log:
    world: str
    states: np.ndarray
    """(episodes, frames, variables)"""
    actions: np.ndarray
    """The action that led to each frame."""


def draw_log(seed: int) -> Log:
    """A world with contacts or bounces, and kicks whose tails range from Cauchy's to those of Student's t with 4."""
    rng = np.random.default_rng(seed)
    world, size = WORLDS[seed % len(WORLDS)], int(rng.integers(1, 4))
    episodes, frames = int(rng.choice([8, 30, 100])), int(rng.choice([15, 40, 120]))
    tail, rate, force = rng.choice([1, 1.5, 2, 4]), rng.choice([0.003, 0.02, 0.1, 1]), 10 ** rng.uniform(-2.5, -0.5)
    spread, bounce, shoves = rng.choice([0, 0.1, 1]), rng.uniform(0.3, 1), rng.random() < 0.5
    at, speed, puck = (spread * rng.uniform(-1, 1, (episodes, size)) for _ in range(3))
    actions, states = rng.uniform(-1, 1, (episodes, frames, size)), []
    for push in actions.swapaxes(0, 1):
        kick = force * rng.standard_t(tail, (episodes, 1)) * (rng.random((episodes, 1)) < rate)
        kick = kick * rng.normal(size=(episodes, size))
        if not states:
            at = np.round(5 * at) if world == "grid" else at
        elif world == "bouncing":
            speed = np.clip(speed + 0.1 * push - 0.1 + kick, -8, 8)
            at = at + 0.1 * speed + shoves * kick
            speed = np.where(np.abs(at) > 1, -bounce * speed, speed)
            at = np.clip(at, -1, 1)
        elif world == "pushing":
            at = np.clip(at + 0.2 * push + shoves * kick, -1, 1)
            puck = puck + 0.2 * push * (np.linalg.norm(at - puck, axis=1, keepdims=True) < 0.4) + kick
        elif world == "walled":
            at = np.clip(at + 0.1 * push + kick, -1, 1)
        elif world == "springy":
            at = np.maximum(0.95 * at + 0.1 * push + kick, -0.8)
        elif world == "swinging":
            speed = np.clip(0.99 * speed - 0.5 * np.sin(at) + 0.4 * push + kick, -8, 8)
            at = (at + 0.1 * speed + shoves * kick + np.pi) % (2 * np.pi) - np.pi
        else:
            push[:] = np.round(1.5 * push)
            at = np.clip(at + push + np.round(5 * kick), -5, 5)
        others = {"bouncing": [speed], "swinging": [speed], "pushing": [puck]}.get(world, [])
        states.append(np.hstack([at, *others]))
    logged = np.stack(states, axis=1)
    if rng.random() < 0.3:
        logged = logged @ np.linalg.qr(rng.normal(size=(logged.shape[2],) * 2))[0]
    return Log(world, logged + rng.choice([0, 0.003]) * rng.normal(size=logged.shape), actions)


def outcome(log: Log, joined: int) -> str:
    """What the search makes of a log in which only the start of every `joined`-th episode is marked."""
    episodes, frames, _ = log.states.shape
    rows = np.arange(episodes * frames)
    first = rows % (frames * joined) == 0
    found = find_resets(log.states.reshape(len(rows), -1), log.actions.reshape(len(rows), -1), first)
    if found.doubt or not len(found.rows):
        return "refused" if found.doubt else "left alone"
    hidden = rows[(rows % frames == 0) & ~first]
    right = np.isin(found.rows, hidden).sum()
    return "cut, nine in ten rightly" if right >= 0.9 * max(len(hidden), len(found.rows)) else "cut otherwise"


def main(count: int = 1_000, first_seed: int = 100_000) -> None:
    # The search was developed on seeds under 100,000.
    found = defaultdict(Counter)
    for log in map(draw_log, range(first_seed, first_seed + count)):
        found["No resets"][outcome(log, 1)] += 1
        found["The same, with three starts in four unmarked"][outcome(log, 4)] += 1
    kinds = ["left alone", "refused", "cut, nine in ten rightly", "cut otherwise"]
    print_table(["Logs", *kinds], ([name, *(each[kind] for kind in kinds)] for name, each in found.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
