"""A unit mass on an elastoplastic spring, with a damper. Every function takes many entities at once."""

from typing import NamedTuple

import numpy as np

from latentcert.schema.base import Floats

TIME_STEP = 0.005
PULSES = {"A": 4.0, "B": -2.8, "C": 1.4}
DRIVEN, COASTING, READOUT = 70, 30, 60
_DECAY_START, _DECAY_STEPS = 0.035, 200
_LOOP_CORNERS, _LOOP_POINTS = (0.0, 0.5, -0.5, 0.5), 90


class Materials(NamedTuple):
    """One value for each entity."""

    stiffness: Floats
    damping: Floats
    yield_force: Floats


def _spring(materials: Materials, position: Floats, plastic: Floats) -> tuple[Floats, Floats]:
    """The force, and the plastic displacement once the spring has slipped to bear no more than that."""
    elastic = materials.stiffness * (position - plastic)
    force = np.clip(elastic, -materials.yield_force, materials.yield_force)
    return force, np.where(force == elastic, plastic, position - force / materials.stiffness)


def simulate(materials: Materials, inputs: Floats, start: float = 0.0) -> Floats:
    """Semi-implicit Euler from rest. inputs (steps,) → force, position and velocity: (entities, steps + 1, 3)"""
    velocity, plastic = np.zeros((2, len(materials.stiffness)))
    position = velocity + start
    force, plastic = _spring(materials, position, plastic)
    observed = [(force, position, velocity)]
    for push in inputs:
        velocity = velocity + TIME_STEP * (push - materials.damping * velocity - force)
        position = position + TIME_STEP * velocity
        force, plastic = _spring(materials, position, plastic)
        observed.append((force, position, velocity))
    return np.ascontiguousarray(np.transpose(observed, (2, 0, 1)))


def word_inputs(word: str) -> Floats:
    """A rectangular pulse and a coast for each primitive, then the readout."""
    pulses = [np.repeat([PULSES[name], 0.0], [DRIVEN, COASTING]) for name in word.split()]
    return np.concatenate([*pulses, np.zeros(READOUT)])


def free_decay(materials: Materials) -> Floats:
    """A swing too small to yield, so it is blind to the yield force: (entities, 200, 3)."""
    return simulate(materials, np.zeros(_DECAY_STEPS), _DECAY_START)[:, 1:]


def hysteresis(materials: Materials) -> Floats:
    """Force and position round a loop, at rest at every point, so it is blind to damping: (entities, 90, 2)."""
    legs = len(_LOOP_CORNERS) - 1
    path = np.interp(np.arange(1, _LOOP_POINTS + 1) * legs / _LOOP_POINTS, np.arange(legs + 1), _LOOP_CORNERS)
    plastic, observed = np.zeros(len(materials.stiffness)), []
    for point in path:
        position = np.full_like(plastic, point)
        force, plastic = _spring(materials, position, plastic)
        observed.append((force, position))
    return np.ascontiguousarray(np.transpose(observed, (2, 0, 1)))
