"""A user's own latent dynamics model, of one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcert.closure.live_model import NotFinite
from latentcert.dynamics.forest import Forest, take
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Array, Floats
from latentcert.sources.calling import Layout, seeded
from latentcert.work.digests import array_digest, json_digest

_PROBED_STEPS = 64


@dataclass(frozen=True)
class Predictor:
    """It is called as `f(h, action)`, with NumPy arrays in the dtype of the user's own representations."""

    function: Callable[[Array, Any], Any]
    layout: Layout

    def __call__(self, h: Array, action: str | Array) -> Array:
        given = action if isinstance(action, str) else np.array(action, self.layout.dtype)
        result = self.function(self.layout.given(h), given)
        return self.layout.returned(result, h.shape[:1], "predictor", "Return one row for each.")

    def step(self, h: Array, action: str | Array) -> Floats:
        if not np.isfinite(result := self(h, action)).all():
            raise NotFinite("The predictor returned a value that is not finite. Check it on these representations.")
        return np.array(result, np.float64)

    def ignores_labels(self, train: Forest, site: str) -> bool:
        """Whether there are several discrete actions, and it makes the same of them all."""
        h, actions = take(train.at(site), evenly_spaced(len(train), _PROBED_STEPS)), list(train.steps())
        if len(actions) < 2:
            return False
        with seeded(0):
            first = np.array(self(h, actions[0]))
            return all(np.array_equal(first, self(h, action)) for action in actions[1:])

    def digest(self, train: Forest, site: str) -> str:
        """A function has no content to hash, so it is known by what it makes of some training steps."""
        digests = {}
        for action, every in train.steps().items():
            moves = every[evenly_spaced(len(every), _PROBED_STEPS)]
            inputs = moves.input(0)
            ends = self.step(take(train.at(site), moves.start), action if inputs is None else inputs)
            digests[action] = array_digest(ends.astype(np.float32))
        return json_digest(digests)
