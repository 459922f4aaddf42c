"""The definition of one training run of the small transformer: its architecture, examples and learning rate."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.checks.resampling import stream
from latentcert.stored.digests import array_digest, json_digest

if TYPE_CHECKING:
    pass

PAD = -1
"""The token that fills a short word out to the length of its array."""

_WARM_UP_SHARE = 0.05


@dataclass(frozen=True)
class Shape:
    """The architecture of a transformer that reads a start state and actions, and names the state after each."""

    states: int
    actions: int
    positions: int
    layers: int
    width: int
    heads: int

    def layout(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each parameter, in the order of the flat vector. A matrix is (outputs, inputs)."""
        width = self.width
        parts: dict[str, tuple[int, ...]] = {
            "tokens": (self.states + self.actions, width),
            "positions": (self.positions, width),
        }
        block = {
            "attend_norm": (width,),
            "attend_in": (3 * width, width),
            "attend_out": (width, width),
            "mix_norm": (width,),
            "mix_in": (4 * width, width),
            "mix_out": (width, 4 * width),
        }
        modules = {f"{layer}.{name}": size for layer in range(self.layers) for name, size in block.items()}
        for name, size in (modules | {"final_norm": (width,), "head": (self.states, width)}).items():
            parts |= {f"{name}.weight": size, f"{name}.bias": size[:1]}
        return parts

    @property
    def parameters(self) -> int:
        """The number of weights in the model."""
        return sum(map(math.prod, self.layout().values()))

    def initial_weights(self, seed: int) -> Array:
        """The flat weights of an untrained model, drawn in NumPy so that every device starts alike."""
        pieces = []
        for name, size in self.layout().items():
            if len(size) == 1:
                pieces.append(np.full(size, name.endswith("norm.weight"), np.float32))
                continue
            # What a block adds to the residual shrinks with depth, so that deep models start as stably.
            spread = 1 / math.sqrt(size[1] * (2 * self.layers if "_out" in name else 1))
            pieces.append(stream(seed, "weights", name).standard_normal(math.prod(size), np.float32) * spread)
        return np.concatenate(pieces)

    def matrices(self) -> Array:
        """A boolean mask over the flat weights: true for the entries of matrices, which weight decay shrinks."""
        sizes = list(self.layout().values())
        return np.repeat([len(size) == 2 for size in sizes], [math.prod(size) for size in sizes])

    def tokens(self, starts: Array, words: Array) -> Array:
        """The model's input for start states (n,) and words (n, length), as tokens (n, 1 + length).

        Actions are numbered after the states, and a negative action becomes `PAD`.
        """
        return np.column_stack([starts, np.where(words < 0, PAD, words + self.states)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Recipe:
    """Everything that determines a training run: the world, the architecture, the seed and the optimiser's settings."""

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
        """A hash of all the recipe's fields, which names the training run in the cache."""
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return json_digest(plain | {"table": array_digest(self.table), "shape": vars(self.shape)})

    @property
    def step_flops(self) -> float:
        """The approximate number of floating-point operations in one training step."""
        return 6.0 * self.shape.parameters * self.batch * (self.length + 1)

    def rate(self, step: int) -> float:
        """The learning rate at a step: a linear warm-up, times half a cosine that ends at zero."""
        rise = min(1.0, (step + 1) / (_WARM_UP_SHARE * self.steps))
        return self.learning_rate * rise * (1 + math.cos(math.pi * step / self.steps)) / 2

    def examples(self, step: int) -> tuple[Array, Array, Array]:
        """The training batch of a step: tokens, the state after each token, and each position's share of the loss.

        Each is (batch, 1 + length), and depends on the seed and the step alone.
        """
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
