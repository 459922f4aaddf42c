"""Synthetic systems with a state that no observation shows, as the arguments of `certify_execution`.

It imports nothing of latentcert, so that an earlier release can be run on the same data.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Simulation = Callable[[Floats, Floats], Iterator[Floats]]
"""From three properties (3, entities), each within ±1, and the inputs, to the observation after each input."""
WORDS = {
    "fit_words": ["A", "B", "C", "A A", "B B", "B C", "C B"],
    "dev_words": ["A C", "C A"],
    "test_words": ["A B", "B A"],
}


def battery(properties: Floats, currents: Floats) -> Iterator[Floats]:
    """A cell's voltage: its charge, a resistance, a fast and a slow relaxation, and a hysteresis."""
    capacity, diffusion, gap = 1 + np.array([[0.3], [0.5], [0.6]]) * properties
    charge = fast = slow = memory = np.zeros(properties.shape[1])
    for current in currents:
        charge = charge + 0.04 * current / capacity
        fast = 0.4 * fast + 0.3 * current
        slow = slow + (diffusion * current - slow) / (3 + 2 * diffusion)
        memory = memory + (1 - np.exp(-0.4 * abs(current))) * (np.sign(current) - memory)
        yield np.tanh(charge) + 0.5 * current / capacity + fast + slow + 0.5 * gap * memory


def drive(properties: Floats, torques: Floats) -> Iterator[Floats]:
    """The angle of a load that a motor turns through a soft shaft. The motor and both speeds are hidden."""
    stiffness, inertia, friction = 1 + np.array([[0.3], [0.3], [0.4]]) * properties
    motor = load = motor_speed = load_speed = np.zeros(properties.shape[1])
    for torque in torques:
        twist = 0.25 * stiffness * (motor - load)
        motor_speed = motor_speed + torque - twist - 0.5 * friction * motor_speed
        load_speed = load_speed + (twist - 0.1 * load_speed) / inertia
        motor, load = motor + motor_speed, load + load_speed
        yield load


def drug(properties: Floats, doses: Floats) -> Iterator[Floats]:
    """The saturating effect of a drug that passes from gut to blood, and is cleared by an enzyme that saturates too."""
    uptake, clearance, potency = 1 + np.array([[0.4], [0.4], [0.4]]) * properties
    gut = blood = np.zeros(properties.shape[1])
    for dose in doses:
        absorbed = 0.35 * uptake * (gut + dose)
        gut, blood = gut + dose - absorbed, blood + absorbed - 0.9 * clearance * blood / (2 + blood)
        yield potency * blood / (3 + blood)


def polymer(properties: Floats, stresses: Floats) -> Iterator[Floats]:
    """The strain of a rubber that creeps, and that stays softer after the largest strain it has met."""
    compliance, fluidity, damage = 1 + np.array([[0.3], [0.4], [0.6]]) * properties
    creep = largest = np.zeros(properties.shape[1])
    for stress in stresses:
        softness = compliance * (1 + 0.4 * damage * largest)
        creep = creep + 0.2 * fluidity * (softness * stress - creep)
        largest = np.maximum(largest, np.abs(creep))
        yield 0.5 * softness * stress + creep


SYSTEMS: dict[str, tuple[Simulation, Mapping[str, Sequence[float]]]] = {
    "battery": (battery, {"A": [1, 1, 1, 0], "B": [-1.5, -1.5, 0, 0], "C": [2, -0.5, -0.5, 0]}),
    "drive": (drive, {"A": [1, 1, 1], "B": [-1, -1, 0], "C": [2, 0, -1]}),
    "drug": (drug, {"A": [3, 0, 0, 0], "B": [0.3, 0.3, 0.3, 0.3], "C": [1, 0, 1, 0]}),
    "polymer": (polymer, {"A": [1, 1, 1, 1], "B": [-0.6, -0.6, -0.6, 0], "C": [1.5, 1.5, 0, 0]}),
}


def study(system: str, seed: int, entities: int = 100, noise: float = 0.01) -> dict[str, Any]:
    """A study of a system. One sensor reads its first two properties, and the other its last two.

    Every word ends in a rest of eight steps, which is scored. `noise` is a share of the SD of what is scored.
    """
    (simulate, pulses), rng = SYSTEMS[system], np.random.default_rng(seed)
    properties, names = rng.uniform(-1, 1, (3, entities)), np.array([f"unit{i:04d}" for i in range(entities)])
    blocks = []
    for word in (word for words in WORDS.values() for word in words):
        inputs = np.array([0, *(value for name in word.split() for value in pulses[name]), *[0] * 8], float)
        steps = np.arange(len(inputs)).repeat(entities)
        keys = {"entity": np.tile(names, len(inputs)), "word": np.full(len(steps), word), "step": steps}
        observed = np.concatenate(list(simulate(properties, inputs)))
        blocks.append(keys | {"scored": steps >= len(inputs) - 8, "action": inputs[steps], "observed": observed})
    table = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    table["observed"] += noise * table["observed"][table["scored"]].std() * rng.standard_normal(len(table["step"]))
    sensors = {}
    for name, seen in (("first", properties[:2]), ("second", properties[1:])):
        x, y = seen + 0.1 * rng.standard_normal(seen.shape)
        sensors[name] = {"entity": names, "step": np.zeros(entities, int), "x": x, "y": y}
    return {"trajectories": table, "modalities": sensors, "protocol": dict(WORDS)}
