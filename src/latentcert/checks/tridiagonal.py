"""A basis for ridge regression on many features, at a third of the cost of their principal axes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack

from latentcert.checks.arrays import Floats
from latentcert.checks.spectrum import Matrix, Moments, is_definite

_WORK = 128
"""LAPACK's workspace for each row or column, which is enough for its blocked routines."""


@dataclass(frozen=True)
class Tridiagonal:
    """A Gram matrix of centred rows Xc, as Q T Qᵀ with T tridiagonal. `Ridge` uses it as it does a `Spectrum`.

    The matrix is Xcᵀ Xc, and the basis Q. With no more rows than columns, it is Xc Xcᵀ, and the basis Xcᵀ Q.
    Neither basis is ever formed. The rows must span all that they can, since no null space is dropped.
    """

    rows: Matrix
    mean: Floats
    rank: int
    scale: float
    """The mean non-zero eigenvalue."""
    diagonal: Floats
    beside: Floats
    """The entries of T next to its diagonal."""
    reflectors: tuple[Floats, Floats]
    """Q, in LAPACK's form."""

    @classmethod
    def of_scatter(cls, rows: Matrix, moments: Moments) -> Self | None:
        """The basis of rows that outnumber their columns. None if they nearly lack a dimension."""
        return cls._of(rows, moments.mean, moments.gram, rows.width, float(np.trace(moments.gram)) / rows.width)

    @classmethod
    def of_products(cls, rows: Matrix, products: Floats) -> Self | None:
        """The basis of rows near the origin, from their inner products. None if some nearly depend on the others."""
        means, rank = products.mean(axis=0), rows.rows - 1
        scale = float(np.trace(products) - means.sum()) / rank
        # Centring makes the sum of the rows a null direction. No centred target lies along it, so any eigenvalue does.
        gram = products - means
        gram -= (means - means.mean() - scale / rows.rows)[:, None]
        return cls._of(rows, rows.mean(), gram, rank, scale)

    @classmethod
    def _of(cls, rows: Matrix, mean: Floats, gram: Floats, rank: int, scale: float) -> Self | None:
        """Reduce a Gram matrix, unless it is nearly singular."""
        if not is_definite(gram):
            return None
        packed, diagonal, beside, factors, _ = lapack.dsytrd(gram.T, lower=True, lwork=_WORK * len(gram))
        return cls(rows, mean, rank, scale, diagonal, beside, (np.asfortranarray(packed[1:, :-1]), factors))

    @property
    def _is_wide(self) -> bool:
        """Whether the Gram matrix is that of the rows with each other."""
        return self.rows.rows <= self.rows.width

    def _turned(self, columns: Floats, back: bool = False) -> Floats:
        """Qᵀ · columns, or Q · columns to turn them `back`. Q leaves the first row alone."""
        work = _WORK * (columns.shape[1] + _WORK)
        return np.vstack(
            [columns[:1], lapack.dormqr("L", "N" if back else "T", *self.reflectors, columns[1:], work)[0]]
        )

    def cross(self, targets: Matrix) -> tuple[Floats, Floats]:
        """The right-hand sides of the regression of these targets, and the targets' mean."""
        if self._is_wide:
            bias = targets.mean()
            return self._turned(targets.whole() - bias), bias
        product, bias = targets.crossed(self.rows, self.mean)
        return self._turned(product), bias

    def along(self, features: Floats) -> Floats:
        """The inner products of new rows, once centred, with the basis."""
        columns = (features - self.mean).T
        if self._is_wide:
            columns = np.vstack([self.rows.read(block) @ columns for block in self.rows.slices()]) - self.mean @ columns
        return self._turned(columns).T

    def solve(self, penalty: float, cross: Floats) -> Floats:
        """The ridge weights in this basis, for these right-hand sides."""
        return lapack.dptsv(self.diagonal + penalty * self.scale, self.beside, cross)[2]  # type: ignore[no-any-return]

    def scatter(self, weights: Floats) -> Floats:
        """The scatter matrix of the values that these weights fit to the rows."""
        product = self.diagonal[:, None] * weights
        product[1:] += self.beside[:, None] * weights[:-1]
        product[:-1] += self.beside[:, None] * weights[1:]
        return (product if self._is_wide else weights).T @ product

    def factors(self, weights: Floats) -> tuple[Floats, Floats]:
        """Two matrices whose product is these weights on the features themselves."""
        return self.lifted(weights), np.eye(weights.shape[1])

    def lifted(self, weights: Floats) -> Floats:
        """These weights on the features themselves."""
        turned = self._turned(weights, back=True)
        return Matrix.of(turned).crossed(self.rows, self.mean)[0] if self._is_wide else turned
