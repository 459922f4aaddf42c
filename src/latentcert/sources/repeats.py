"""Repeats of a measurement, some of which may be lost. Each is (..., features), and counts whole or not at all."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import LARGEST_VALUE


def is_whole(measured: Floats) -> Array:
    return np.asarray((np.abs(measured) < np.float64(LARGEST_VALUE)).all(axis=-1))


def mean_of_present(repeats: Sequence[Floats]) -> Floats:
    """NaN where none is."""
    if len(repeats) == 1:
        return np.asarray(repeats[0], np.float64)
    present = [is_whole(each)[..., None] for each in repeats]
    total = sum(np.where(there, each, 0.0).astype(np.float64) for each, there in zip(repeats, present, strict=True))
    with np.errstate(invalid="ignore"):
        return total / np.sum(present, axis=0)


def first_present(repeats: Sequence[Floats]) -> Floats:
    first = reduce(lambda kept, later: np.where(is_whole(kept)[..., None], kept, later), repeats)
    return np.asarray(first, np.float64)


def repeat_share(repeats: Sequence[Floats]) -> float:
    """Of the variation among entities' averaged measurements, the share that follows from which repeats they have.

    Each is (entities, queries, features). A repeat's effect is how it differs from an entity's others, so that true
    differences between the entities that lost it and the rest do not count.
    """
    present, mean = np.stack([is_whole(each) for each in repeats], axis=-1), mean_of_present(repeats)
    weights = present / present.sum(axis=-1, keepdims=True)
    design = np.eye(len(repeats)) * present.sum(axis=0)[:, None] - np.einsum("eqr,eqs->qrs", present, weights)
    sums = np.stack([np.where(is_whole(each)[..., None], each - mean, 0.0).sum(axis=0) for each in repeats], axis=1)
    effects = np.linalg.pinv(design, rtol=1e-9, hermitian=True) @ sums
    spread = mean.std(axis=(0, 1))
    shifted, whole = (
        (each.var(axis=0)[:, spread > 0] / spread[spread > 0] ** 2).sum()
        for each in (np.einsum("eqr,qrf->eqf", weights, effects), mean)
    )
    return round(min(float(shifted / whole), 1.0), 4) if whole else 0.0
