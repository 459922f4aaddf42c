"""Kernel ridge with the compilers' kernel: plain ridge on a design, with the constant penalised too."""

import numpy as np

from latentcert.checks.arrays import Array, Floats

DECADES = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)


def design(evidence: Floats, mean: Floats, gain: Floats) -> Floats:
    return np.column_stack([np.ones(len(evidence)), (evidence - mean) * gain / np.sqrt(evidence.shape[1])])


class Kernel:
    def __init__(self, features: Floats, theta: Floats) -> None:
        self.left, self.singular, self.right = np.linalg.svd(features, full_matrices=False)
        self.theta = theta

    def weights(self, ridge: float) -> Floats:
        return self.right.T @ ((self.singular / (self.singular**2 + ridge))[:, None] * (self.left.T @ self.theta))

    def left_out_errors(self, groups: Array) -> Floats:
        """For each decade."""
        order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
        # Groups of one size are solved together.
        batches = [order[sizes[groups[order]] == size].reshape(-1, size) for size in np.unique(sizes)]
        return np.array([self._left_out_error(batches, ridge) for ridge in DECADES])

    def _left_out_error(self, batches: list[Array], ridge: float) -> float:
        """Each group's residual, had it been left out, from the one fit on all."""
        root = self.left * np.sqrt(self.singular**2 / (self.singular**2 + ridge))
        residual = self.theta - root @ (root.T @ self.theta)
        total = 0.0
        for rows in batches:
            own, missed = root[rows], residual[rows]
            turned, (size, width) = own.transpose(0, 2, 1), own.shape[1:]
            if size <= width:
                missed = np.linalg.solve(np.eye(size) - own @ turned, missed)
            else:
                missed += own @ np.linalg.solve(np.eye(width) - turned @ own, turned @ missed)
            total += np.sum(missed**2)
        return total
