"""Correlations that are None, not NaN, where a variable is constant."""

import numpy as np
from numpy.typing import ArrayLike

from latentcert.schema.base import Floats

_CONSTANT = 1e-10


def _ranks(values: ArrayLike) -> Floats:
    _, index, counts = np.unique(np.asarray(values, np.float64), return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[index]


def pearson(x: ArrayLike, y: ArrayLike, *given: ArrayLike) -> float | None:
    """With `given`, the partial correlation: that of what a linear fit on those leaves of x and y."""
    pair = np.column_stack([x, y]).astype(np.float64)
    design = np.column_stack([np.ones(len(pair)), *given])
    left = pair - design @ np.linalg.lstsq(design, pair, rcond=None)[0]
    sizes = np.linalg.norm(left, axis=0)
    if (sizes <= _CONSTANT * np.linalg.norm(pair, axis=0)).any():
        return None
    return float(left[:, 0] @ left[:, 1] / sizes.prod())


def spearman(x: ArrayLike, y: ArrayLike, *given: ArrayLike) -> float | None:
    return pearson(_ranks(x), _ranks(y), *map(_ranks, given))
