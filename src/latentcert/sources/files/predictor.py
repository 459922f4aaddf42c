"""A user's own latent dynamics model, as a subject of closure."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentcert.closure.live_model import NotFinite
from latentcert.dynamics.forest import Forest, take
from latentcert.numerics.seeds import evenly_spaced
from latentcert.readers.arrays import read_arrays
from latentcert.schema.base import Array, Floats
from latentcert.schema.errors import InputError
from latentcert.work.digests import array_digest, json_digest

_PROBED_STEPS = 64


def with_tensors(function: Callable[[Any, Any], Any], representations: object) -> Callable[[Any, Any], Any]:
    """The function, handed tensors where it is a torch module or the representations are a tensor."""
    torch = sys.modules.get("torch")
    if torch is None:
        return function
    like = next(function.parameters(), None) if isinstance(function, torch.nn.Module) else None
    like = representations if like is None else like
    if not isinstance(like, torch.Tensor):
        return function

    def call(*arguments: Any) -> Any:
        with torch.no_grad():
            return function(*(torch.as_tensor(a).to(like) if isinstance(a, np.ndarray) else a for a in arguments))

    return call


@dataclass(frozen=True)
class Predictor:
    """It is called as `f(h, action)`, with NumPy arrays in the dtype of the user's own representations."""

    function: Callable[[Array, Any], Any]
    dtype: np.dtype[Any]

    def step(self, h: Array, action: str | Array) -> Floats:
        # Copies, so that a predictor which works in place cannot alter the evidence.
        result = self.function(
            np.array(h, self.dtype), action if isinstance(action, str) else np.array(action, self.dtype)
        )
        (stored,) = read_arrays(result, "the predictor's result").values()
        if stored.values.shape != h.shape:
            raise InputError(
                f"The predictor returned shape {stored.values.shape} for {h.shape}. Return one row for each."
            )
        if not np.isfinite(stored.values).all():
            raise NotFinite("The predictor returned a value that is not finite. Check it on these representations.")
        return np.array(stored.values, np.float64)

    def digest(self, train: Forest, site: str) -> str:
        """A function has no content to hash, so it is known by what it makes of some training steps."""
        digests = {}
        for action, every in train.steps().items():
            moves = every[evenly_spaced(len(every), _PROBED_STEPS)]
            inputs = moves.input(0)
            ends = self.step(take(train.at(site), moves.start), action if inputs is None else inputs)
            digests[action] = array_digest(ends.astype(np.float32))
        return json_digest(digests)
