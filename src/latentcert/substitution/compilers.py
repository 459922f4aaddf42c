"""Compilers: kernel ridge from one panel of one sensor's evidence to the chart."""

from dataclasses import dataclass

import numpy as np

from latentcert.numerics.charts import Standardiser
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle, prefixed

RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)

Branch = tuple[str, int]
"""A modality, and the index of a panel."""


@dataclass(frozen=True, eq=False)
class Compiler:
    """Kernel ridge with K(x, x') = 1 + xᵀx'/d, held in its primal form."""

    standardiser: Standardiser
    weights: Floats
    """(1 + d, rank)"""

    def __call__(self, evidence: Floats) -> Floats:
        return kernel_features(self.standardiser(evidence)) @ self.weights


def kernel_features(standardised: Floats) -> Floats:
    return np.column_stack([np.ones(len(standardised)), standardised / np.sqrt(standardised.shape[1])])


def compiler_arrays(number: int, compiler: Compiler) -> dict[str, Array]:
    return prefixed(f"compiler/{number}", vars(compiler.standardiser) | {"weights": compiler.weights})


def stored_compiler(fitted: Bundle, number: int) -> Compiler:
    arrays = fitted.under(f"compiler/{number}")
    return Compiler(Standardiser(arrays["mean"], arrays["gain"]), arrays["weights"])


def fit_compiler(features: Floats, coordinates: Floats, groups: Array, ridge: float | str) -> tuple[Compiler, float]:
    standardiser = Standardiser.of(features)
    left, singular, right = np.linalg.svd(kernel_features(standardiser(features)), full_matrices=False)
    if isinstance(ridge, str):
        ridge = min(
            RIDGES, key=lambda r: _left_out_error(left * singular / np.sqrt(singular**2 + r), coordinates, groups)
        )
    weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ coordinates))
    return Compiler(standardiser, weights), ridge


def _left_out_error(root: Floats, coordinates: Floats, groups: Array) -> float:
    """The squared chart error with each group left out in turn, for the hat matrix H = root · rootᵀ.

    A group's left-out residuals are (I − H_gg)⁻¹ times its fitted residuals, so nothing is refitted.
    """
    residuals = coordinates - root @ (root.T @ coordinates)
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    total = 0.0
    for size in np.unique(sizes):
        members = order[starts[sizes == size, None] + np.arange(size)]
        own, missed = root[members], residuals[members]
        across = own.swapaxes(1, 2)
        if size <= root.shape[1]:
            left_out = np.linalg.solve(np.eye(size) - own @ across, missed)
        else:  # The same inverse, by Woodbury, in the smaller dimension.
            left_out = missed + own @ np.linalg.solve(np.eye(root.shape[1]) - across @ own, across @ missed)
        total += float(np.square(left_out).sum())
    return total
