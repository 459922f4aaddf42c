"""All that fixes one training trajectory. Each step's batch and rate follow from the step alone. No torch."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np

from latentcert.models.transformer.layout import Shape
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array
from latentcert.work.digests import array_digest, json_digest

_WARM_UP = 0.05


@dataclass(frozen=True, eq=False)
class Recipe:
    table: Array
    """(states, actions): the state that each action leads to."""
    shape: Shape
    seed: int
    steps: int
    batch: int
    length: int
    """The most actions in a training word."""
    supervise: Literal["endpoint", "prefixes"]
    learning_rate: float
    weight_decay: float

    @cached_property
    def digest(self) -> str:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return json_digest(plain | {"table": array_digest(self.table), "shape": vars(self.shape)})

    @property
    def step_flops(self) -> float:
        return 6.0 * self.shape.parameters * self.batch * (self.length + 1)

    def rate(self, step: int) -> float:
        """A linear rise over the first twentieth of the budget, under half a cosine that ends at zero."""
        rise = min(1.0, (step + 1) / (_WARM_UP * self.steps))
        return self.learning_rate * rise * (1 + math.cos(math.pi * step / self.steps)) / 2

    def examples(self, step: int) -> tuple[Array, Array, Array]:
        """Tokens, the state after each, and each position's share of the loss. Each is (batch, 1 + length)."""
        rng = stream(self.seed, "batch", step)
        states = [rng.integers(self.shape.states, size=self.batch)]
        words = rng.integers(self.shape.actions, size=(self.batch, self.length))
        for actions in words.T:
            states.append(self.table[states[-1], actions])
        if self.supervise == "prefixes":
            counted = np.ones((self.batch, self.length + 1), np.float32)
        else:
            # The model is causal, so a word cut at its one counted position is a shorter word.
            counted = np.eye(self.length + 1, dtype=np.float32)[rng.integers(self.length + 1, size=self.batch)]
        return self.shape.tokens(states[0], words), np.column_stack(states), counted / counted.sum()
