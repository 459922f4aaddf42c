"""A user's own step executor, as execution's live model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from latentcert.execution.live_model import Transitions
from latentcert.numerics.seeds import evenly_spaced
from latentcert.readers.arrays import read_arrays
from latentcert.schema.base import Floats
from latentcert.schema.errors import InputError
from latentcert.work.digests import array_digest

_PROBED_STEPS = 1_024


@dataclass(frozen=True)
class OwnExecutor:
    """It is called as `f(observation, action, theta)`, with float64 NumPy arrays in the user's units."""

    function: Callable[[Floats, Floats, Floats], Any]
    digest: str
    """A function has no content to hash, so it is known by what it makes of some training steps."""

    @classmethod
    def of(cls, given: Any, training: Transitions) -> Self:
        """If it has a `fit` method, a copy of it is fitted on the training steps, once."""
        if not callable(given):
            raise InputError(
                "source.executor must be a callable f(observation, action, theta), which only certify_execution can "
                'pass. In a study file, choose one of ours with protocol.executor = "step" or "program".'
            )
        if callable(getattr(given, "fit", None)):
            given = copy.deepcopy(given)
            given.fit(*(array.copy() for array in training))
        probed = [array[evenly_spaced(len(array), _PROBED_STEPS)] for array in training[:3]]
        first, second = (cls(given, "")(*probed) for _ in range(2))
        if not np.allclose(first, second, rtol=1e-6, atol=0):
            raise InputError("The executor answered the same steps differently twice. Turn off its dropout or noise.")
        return cls(given, array_digest(first.astype(np.float32)))

    def __call__(self, observation: Floats, action: Floats, theta: Floats) -> Floats:
        # Copies, so that an executor which works in place cannot alter the evidence.
        result = self.function(observation.copy(), action.copy(), theta.copy())
        if not isinstance(result, np.ndarray):
            (stored,) = read_arrays(result, "the executor's result").values()
            result = stored.values
        if result.shape != (len(observation), observation.shape[-1]):
            raise InputError(
                f"The executor returned shape {result.shape} for observations of shape {observation.shape}. "
                f"Return the next observation of each row, as {(len(observation), observation.shape[-1])}."
            )
        if np.isnan(following := np.array(result, np.float64)).any():
            row = np.flatnonzero(np.isnan(following).any(axis=1))[0]
            raise InputError(
                f"The executor returned NaN for observation {observation[row]}, action {action[row]} and theta "
                f"{theta[row]}. It must answer for any theta within a few units of the training entities'."
            )
        return following
