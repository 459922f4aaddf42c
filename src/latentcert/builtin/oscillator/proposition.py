"""A negative control: two systems that agree on all that is fitted, and compose in opposite ways.

A adds U to the observable and B adds V. A then B adds σγUV more, and B then A as much less.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import Field
from scipy import special

from latentcert.builtin.oscillator.generated import Generated
from latentcert.execution.parts import Names
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array, Floats
from latentcert.schema.study import SourceSettings

_LEVELS = {"train": 12, "dev": 6, "test": 8}


class PropositionSettings(SourceSettings):
    """The construction of Proposition 1: no fit can tell `sign = 1` from `sign = -1`."""

    sign: Literal[-1, 1] = 1
    """σ, the direction of the order effect."""
    strength: float = Field(default=1.0, ge=0, le=100)
    """γ, its size."""
    noise: float = Field(default=0.3, ge=0, le=100)
    """The SD of each sensor's error. One sensor reads U and the other V."""


class Proposition(Generated[PropositionSettings]):
    settings_type = PropositionSettings
    protocol_defaults = {
        "fit_words": ["A", "B", "A A", "B B"],
        "dev_words": ["A A A", "B B B"],
        "test_words": ["A B", "B A"],
        "chart_rank": 2,
        "executor_updates": 1_200,
        "compiler_updates": 300,
    }
    names = Names(["sum"], ["action_a", "action_b"], {"u": ["reading"], "v": ["reading"]})
    primitives = ("A", "B")

    def law(self) -> str:
        return f"proposition|{self.settings.sign * self.settings.strength}"

    def levels(self, split: str) -> dict[str, Floats]:
        """Normal quantiles of variance 1, so that the mean of U²V² is exactly 1, as in the proof."""
        quantiles = special.ndtri((np.arange(_LEVELS[split]) + 0.5) / _LEVELS[split])
        return dict.fromkeys("uv", quantiles / quantiles.std())

    def perform(self, word: str) -> tuple[Floats, Array]:
        actions = np.eye(2)[[self.primitives.index(name) for name in word.split()]]
        return actions, np.arange(len(actions)) == len(actions) - 1

    def observe(self, attributes: Mapping[str, Floats], word: str) -> Floats:
        u, v, (actions, _) = attributes["u"], attributes["v"], self.perform(word)
        turns = np.diff(actions[:, 1], prepend=actions[0, 1])
        steps = np.column_stack([u, v]) @ actions.T + self.settings.sign * self.settings.strength * np.outer(
            u * v, turns
        )
        return np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))[:, :, None]

    def sense(self, attributes: Mapping[str, Floats], split: str) -> dict[str, Floats]:
        return {
            name: stream(self.seed, "proposition", split, name).normal(values, self.settings.noise)[:, None, None]
            for name, values in attributes.items()
        }
