"""Whether a user's code has answered as it did before."""

import numpy as np

from latentcert.schema.base import Array

_ROUNDING = 1e-5
"""What another machine may change, as a share of an array's largest value."""


def same_answers(again: Array, stored: Array) -> bool:
    tolerance = _ROUNDING * np.abs(stored).max(initial=1e-6)
    return again.shape == stored.shape and np.allclose(again, stored, rtol=0, atol=tolerance)
