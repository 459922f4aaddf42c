"""Synthetic studies written from the claim's definition alone, with their truth computed on the simulator."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .models import ENCODERS, FAULTS, make_model
from .truth import worst_miss
from .worlds import POLICIES, WORLDS, Array, make_policy, play

__all__ = ["Study", "draw"]

# Levels of process noise, and of noise on the logged states as a share of one step's change.
NOISES = {"none": (0.0, 0.0), "process": (0.4, 0.0), "heavy": (1.0, 0.0), "measured": (0.0, 0.4), "both": (0.4, 0.25)}
# The chance of each grade of fault, and its range of sizes.
GRADES = {"none": (0.2, 0.0, 0.0), "slight": (0.34, 0.02, 0.16), "gross": (0.46, 0.7, 1.2)}


@dataclass(frozen=True)
class Study:
    """What a user would hand over, and the truth about the model."""

    arguments: dict[str, Any]
    truth: str | None
    miss: float
    where: str
    factors: dict[str, str]


def draw(seed: int) -> Study:
    """Draw a world, an encoder, a logging policy, a noise and a fault, and measure the model's worst miss."""
    rng = np.random.default_rng(seed)
    build = WORLDS[rng.integers(len(WORLDS))]
    encoder, logger, noise = (str(rng.choice(list(x))) for x in (ENCODERS, POLICIES, NOISES))
    level, blur = NOISES[noise]
    world = build(rng, level)
    if world.labels:  # Labels are logged without error.
        noise = {"measured": "none", "both": "process"}.get(noise, noise)
    episodes, steps, horizon = int(rng.integers(60, 201)), int(rng.integers(8, 26)), int(rng.integers(1, 7))
    policy = make_policy(world, logger)
    states, actions = play(world, policy, level, world.start(episodes, rng), steps, rng)
    d = states.shape[2]

    grade = str(rng.choice(list(GRADES), p=[g[0] for g in GRADES.values()]))
    size = rng.uniform(*GRADES[grade][1:])
    faults = [f for f in FAULTS if f != "lost variable" or (grade == "gross" and d > 1)]
    fault = "none" if grade == "none" else str(rng.choice(faults))
    model = make_model(world, encoder, fault, size, states[:, :-1].reshape(-1, d), np.vstack(actions), rng)
    miss, where = worst_miss(world, policy, level, model, states, horizon, rng)

    def predictor(h: Array, a: Array) -> Array:
        a = np.eye(world.actions)[np.full(len(h), a, int)] if world.discrete else np.asarray(a, float)
        return model.predict(np.asarray(h, float), a)

    if world.labels:
        logged = np.stack([x.argmax(2) for x in np.split(states, np.cumsum(world.labels)[:-1], axis=2)], 2)
    else:
        logged = states + blur * np.diff(states, axis=1).std((0, 1)) * rng.normal(size=states.shape)
    arguments = {
        "representations": model.encode(states.reshape(-1, d), rng).reshape(episodes, steps + 1, -1),
        "actions": actions.argmax(2) if world.discrete else actions,
        "states": logged,
        "horizon": horizon,
        "predictor": predictor,
    }
    factors = {
        "world": build.__name__,
        "encoder": encoder,
        "policy": logger,
        "noise": noise,
        "fault": fault,
        "grade": grade,
        "episodes": str(episodes),
    }
    return Study(arguments, "right" if miss < 0.3 else "wrong" if miss > 0.7 else None, miss, where, factors)
