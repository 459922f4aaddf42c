"""Affine maps, and applying them."""

from dataclasses import dataclass, replace

import numpy as np

from latentcert.checks.arrays import Array, Floats, Json

_MOST_GAIN = 10.0


@dataclass(frozen=True)
class Design:
    """The features of a continuous action's map."""

    state_mean: Floats
    state_scale: Floats
    input_mean: Floats
    input_scale: Floats

    def features(self, states: Floats, inputs: Floats) -> Floats:
        v = (inputs - self.input_mean) / self.input_scale
        if not self.state_scale.any():
            return v
        z = (states - self.state_mean) / self.state_scale
        return np.hstack([z, v, *(column[:, None] * z for column in v.T)])


@dataclass(frozen=True)
class Map:
    centre: Floats
    left: Floats
    right: Floats | None
    bias: Floats
    design: Design | None = None

    def displacement(self, features: Floats) -> Floats:
        inner = (features - self.centre) @ self.left
        return (inner if self.right is None else inner @ self.right) + self.bias

    def merged(self) -> "Map":
        """The same map as one matrix, where that is cheaper to apply and is rounded much as the two are."""
        if self.right is None or len(self.left) * self.right.shape[1] >= self.left.size + self.right.size:
            return self
        if np.linalg.norm(self.left) * np.linalg.norm(self.right) > _MOST_GAIN * len(self.left):
            return self
        return replace(self, left=self.left @ self.right, right=None)

    def __call__(self, states: Floats, inputs: Floats | None = None) -> Floats:
        if self.design is None or inputs is None:
            return states + self.displacement(states)
        return states + self.displacement(self.design.features(states, inputs))


def stored_map(entry: Json, arrays: dict[str, Array]) -> Map:
    design = entry["design"] and Design(**{key: arrays[name] for key, name in entry["design"].items()})
    return Map(**{key: arrays[name] for key, name in entry["displacement"].items()}, design=design)
