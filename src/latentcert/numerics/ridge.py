"""Reduced-rank ridge regression over a grid of penalties and ranks, from one decomposition.

For centred sources X and targets Y, it minimises ‖Y − X B‖² + λ s ‖B‖², where s is the spectrum's scale.
At rank k, the fitted values X B are projected on their k leading singular directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats

PENALTIES = (1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
PENALTY_WITHOUT_DEV = 1e-3
Rank = int | None
"""None is full rank."""

_TIED_VARIANCE = 1e-9
TIED_ERROR = 1e-6
"""A grid's errors come from expanded squares, which keep only half their digits."""


@dataclass(frozen=True)
class Affine:
    """x ↦ (x − centre) · left · right + bias"""

    centre: Floats
    left: Floats
    right: Floats
    bias: Floats

    def __call__(self, x: Floats) -> Floats:
        centred = x - self.centre
        inputs, rank = self.left.shape
        # One product does, where it is the cheaper and there are rows enough to pay for forming it.
        if centred.ndim == 2 and len(centred) > inputs and 2 * rank > inputs:
            return centred @ self.matrix + self.bias
        return centred @ self.left @ self.right + self.bias

    @cached_property
    def matrix(self) -> Floats:
        return self.left @ self.right


class Ridge:
    """Every fit of one set of targets on one spectrum."""

    def __init__(self, spectrum: Spectrum, targets: Matrix) -> None:
        self.spectrum = spectrum
        self.cross, self.bias = spectrum.cross(targets)
        self._directions: dict[float, tuple[Floats, Floats]] = {}

    @cached_property
    def _gram(self) -> Floats:
        return self.cross @ self.cross.T

    def _shrinkage(self, penalty: float) -> Floats:
        return 1.0 / (self.spectrum.values + penalty * self.spectrum.scale)

    def _leading(self, penalty: float, most: int) -> tuple[Floats, Floats]:
        """The fitted values' leading variances, and `mix` such that crossᵀ · mix are their directions."""
        count = min(most + 1, self.spectrum.rank)
        # The directions that a grid has found serve the fit of any of its ranks.
        if penalty not in self._directions or len(self._directions[penalty][0]) < count:
            gain = np.sqrt(self.spectrum.values) * self._shrinkage(penalty)
            size = self.spectrum.rank
            fitted = gain[:, None] * self._gram * gain
            if size <= 4 * count:
                variances, vectors = np.linalg.eigh(fitted)
            else:
                variances, vectors = scipy.linalg.eigh(
                    fitted, subset_by_index=(size - count, size - 1), check_finite=False, overwrite_a=True
                )
            variances, vectors = np.maximum(variances[::-1][:count], 0.0), vectors[:, ::-1][:, :count]
            roots = np.sqrt(np.where(variances > 0, variances, 1.0))
            self._directions[penalty] = variances, gain[:, None] * vectors / roots
        return self._directions[penalty]

    def _is_full(self, rank: Rank) -> bool:
        return rank is None or rank >= min(self.cross.shape)

    def fit(self, penalty: float, rank: Rank = None) -> Affine:
        spectrum = self.spectrum
        shrinkage = self._shrinkage(penalty)[:, None]
        if rank is None or self._is_full(rank):
            return Affine(spectrum.mean, spectrum.axes, shrinkage * self.cross, self.bias)
        variances, mix = self._leading(penalty, rank)
        mix = mix[:, : _clean_cut(variances, rank)]
        left = spectrum.axes @ (shrinkage * (self._gram @ mix))
        return Affine(spectrum.mean, left, mix.T @ self.cross, self.bias)

    def squared_errors(
        self, sources: Floats, targets: Floats, penalties: Sequence[float], ranks: Sequence[Rank]
    ) -> Floats:
        """‖fit(x) − y‖² for every penalty, rank and row, without forming any fit. → (penalties, ranks, rows)"""
        coordinates = (sources - self.spectrum.mean) @ self.spectrum.axes
        residual = targets - self.bias
        base = np.einsum("ij,ij->i", residual, residual)
        seen = residual @ self.cross.T
        reduced = [rank for rank in ranks if rank is not None and not self._is_full(rank)]
        errors = np.empty((len(penalties), len(ranks), len(sources)))
        for row, penalty in zip(errors, penalties, strict=True):
            weighted = coordinates * self._shrinkage(penalty)
            predicted = weighted @ self._gram
            row[:] = base + np.einsum("ij,ij->i", weighted, predicted - 2 * seen)
            if reduced:
                variances, mix = self._leading(penalty, max(reduced))
                along = predicted @ mix
                gains = along * (along - 2 * (seen @ mix))
                for rank in reduced:
                    row[list(ranks).index(rank)] = base + gains[:, : _clean_cut(variances, rank)].sum(axis=1)
        return np.maximum(errors, 0.0)


def first_best(errors: Floats) -> tuple[int, ...]:
    """The index of the lowest error. Errors within 1e-6 of it tie, and the first of a tie wins."""
    flat = int(np.argmax(errors.ravel() <= errors.min() + TIED_ERROR))
    return tuple(int(i) for i in np.unravel_index(flat, errors.shape))


def _clean_cut(variances: Floats, rank: int) -> int:
    """The largest count up to `rank` that splits no tie, since half a tie would depend on row order."""
    while rank and variances[rank - 1] - variances[rank] <= _TIED_VARIANCE * variances[0]:
        rank -= 1
    return rank
