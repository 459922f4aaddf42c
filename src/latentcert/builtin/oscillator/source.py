"""The elastoplastic oscillator: two sensors with exact blind spots, and pulses whose order matters."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from latentcert.builtin.oscillator import physics
from latentcert.builtin.oscillator.generated import Generated
from latentcert.execution.parts import Names
from latentcert.schema.base import Array, Floats
from latentcert.schema.study import SourceSettings

_RANGES = {"stiffness": (1.2, 2.4), "damping": (0.12, 0.52), "yield_force": (0.18, 0.42)}
_OFFSETS = {"dev": 1 / 3, "test": 2 / 3}
_OBSERVABLES = ["force", "position", "velocity"]


def _words(text: str) -> list[str]:
    return [" ".join(word) for word in text.split()]


class OscillatorSettings(SourceSettings):
    """Masses on elastoplastic springs, on a grid of stiffness, damping and yield force."""

    levels: int = Field(default=5, ge=3, le=12)
    """Of each attribute in training. Development and test levels lie 1/3 and 2/3 of the way between them."""


class Oscillator(Generated[OscillatorSettings]):
    settings_type = OscillatorSettings
    protocol_defaults = {
        "fit_words": _words("A B C AA BB BC CB CC AAA BBB BBC BCB BCC CBB CBC CCB CCC"),
        "dev_words": _words("AC CA AAC ACA ACB ACC BCA CAA CAC CCA"),
        "test_words": _words("AB BA"),
        "match_on": ["stiffness"],
        "blind": {"decay": ["yield_force"], "hysteresis": ["damping"]},
    }
    names = Names(_OBSERVABLES, ["action_push"], {"decay": _OBSERVABLES, "hysteresis": _OBSERVABLES[:2]})
    primitives = tuple(physics.PULSES)

    def levels(self, split: str) -> dict[str, Floats]:
        grids = {name: np.linspace(*ends, self.settings.levels) for name, ends in _RANGES.items()}
        if split == "train":
            return grids
        return {name: grid[:-1] + _OFFSETS[split] * np.diff(grid) for name, grid in grids.items()}

    def perform(self, word: str) -> tuple[Floats, Array]:
        inputs = physics.word_inputs(word)
        return inputs[:, None], np.arange(len(inputs)) >= len(inputs) - physics.READOUT

    def observe(self, attributes: Mapping[str, Floats], word: str) -> Floats:
        return physics.simulate(physics.Materials(**attributes), physics.word_inputs(word))

    def sense(self, attributes: Mapping[str, Floats], split: str) -> dict[str, Floats]:
        materials = physics.Materials(**attributes)
        return {"decay": physics.free_decay(materials), "hysteresis": physics.hysteresis(materials)}
