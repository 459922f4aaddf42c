"""The small transformer's weights as one flat vector: its parts, its size and its first values. No torch."""

import math
from dataclasses import dataclass

import numpy as np

from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array

PAD = -1
"""Fills a word out to the length of its array."""


@dataclass(frozen=True)
class Shape:
    """It reads a start state and then actions, and answers with a state at every position."""

    states: int
    actions: int
    positions: int
    layers: int
    width: int
    heads: int

    def layout(self) -> dict[str, tuple[int, ...]]:
        """Each part's shape, in the vector's order. A matrix is (outputs, inputs)."""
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
        return sum(map(math.prod, self.layout().values()))

    def initial_weights(self, seed: int) -> Array:
        """Drawn in NumPy, so that every device starts from the same model."""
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
        """Which entries of the vector belong to a matrix, and so decay."""
        sizes = list(self.layout().values())
        return np.repeat([len(size) == 2 for size in sizes], [math.prod(size) for size in sizes])

    def tokens(self, starts: Array, words: Array) -> Array:
        """starts (n,), words (n, length) → (n, 1 + length). Actions follow the states, and a negative one pads."""
        return np.column_stack([starts, np.where(words < 0, PAD, words + self.states)]).astype(np.int64)
