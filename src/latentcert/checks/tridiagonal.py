"""Gram matrices in tridiagonal form, which serves where every eigenvector is not needed, at a third of the cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack

from latentcert.checks.arrays import Floats, identity
from latentcert.checks.spectrum import Matrix, Moments, is_definite

_WORK = 128
"""LAPACK's workspace for each row or column, which is enough for its blocked routines."""


@dataclass(frozen=True)
class _Form:
    """A symmetric matrix as Q T Qᵀ, with Q orthogonal and T tridiagonal."""

    diagonal: Floats
    beside: Floats
    """The entries of T next to its diagonal."""
    reflectors: tuple[Floats, Floats]
    """Q, in LAPACK's form."""

    @classmethod
    def of(cls, matrix: Floats) -> Self:
        """Reduce a symmetric matrix of at least two rows."""
        packed, diagonal, beside, factors, _ = lapack.dsytrd(matrix.T, lower=True, lwork=_WORK * len(matrix))
        return cls(diagonal, beside, (np.asfortranarray(packed[1:, :-1]), factors))

    def turned(self, columns: Floats, back: bool = False) -> Floats:
        """Qᵀ · columns, or Q · columns to turn them `back`. Q leaves the first row alone."""
        if not columns.size:
            return columns
        work = _WORK * (columns.shape[1] + _WORK)
        rest, _, _ = lapack.dormqr("L", "N" if back else "T", *self.reflectors, columns[1:], work)
        return np.vstack([columns[:1], rest])


def leading_eigenpairs(gram: Floats, count: int) -> tuple[Floats, Floats]:
    """The `count` largest eigenvalues of a Gram matrix, largest first, and their eigenvectors."""
    size, total = len(gram), np.trace(gram)
    if size > 4 * count and total > 0:
        form = _Form.of(gram / total)
        values, unsolved = lapack.dsterf(form.diagonal, form.beside)
        one_block = np.ones(size, np.int32), np.full(size, size, np.int32)
        vectors, failures = lapack.dstein(form.diagonal, form.beside, values[-count:], *one_block)
        if not (unsolved or failures) and np.isfinite(vectors).all():
            return total * values[::-1][:count], form.turned(vectors[:, ::-1], back=True)
    values, vectors = np.linalg.eigh(gram)
    return values[::-1][:count], np.ascontiguousarray(vectors[:, ::-1][:, :count])


@dataclass(frozen=True)
class Tridiagonal:
    """A basis for ridge regression on the centred rows Xc, which `Ridge` uses as it does a `Spectrum`.

    It is Q, where Xcᵀ Xc = Q T Qᵀ. With no more rows than columns, it is Xcᵀ Q, where Xc Xcᵀ = Q T Qᵀ.
    Neither basis is ever formed. The rows must span all that they can, since no null space is dropped.
    """

    rows: Matrix
    mean: Floats
    rank: int
    scale: float
    """The mean non-zero eigenvalue."""
    form: _Form
    kernel: Callable[[Floats], Floats] | None = None
    """With no more rows than columns: Xc times some new centred rows, as a function of those rows uncentred."""

    @classmethod
    def of_scatter(cls, rows: Matrix, moments: Moments) -> Self | None:
        """The basis of rows that outnumber their columns. None if they nearly lack a dimension."""
        gram = moments.gram
        return (
            cls(rows, moments.mean, rows.width, gram.diagonal().mean(), _Form.of(gram)) if is_definite(gram) else None
        )

    @classmethod
    def of_products(cls, rows: Matrix, products: Floats, with_new: Callable[[Floats], Floats]) -> Self | None:
        """The basis of rows near the origin, from their inner `products`. None if some nearly depend on the others.

        `with_new` gives their inner products with new rows, as (rows, new rows).
        """
        means, rank = products.mean(axis=1, keepdims=True), rows.rows - 1

        def centred(raw: Floats) -> Floats:
            """Inner products with these rows, as if the rows' mean had been taken from both sides."""
            shifted = raw - means
            shifted -= shifted.mean(axis=0)
            return shifted

        gram = centred(products)
        scale = float(np.trace(gram)) / rank
        # Centring makes the sum of the rows a null direction. No centred target lies along it, so any eigenvalue does.
        gram += scale / rows.rows
        if not is_definite(gram):
            return None
        return cls(rows, rows.mean(), rank, scale, _Form.of(gram), lambda new: centred(with_new(new)))

    def cross(self, targets: Matrix) -> tuple[Floats, Floats]:
        """The right-hand sides of the regression of these targets, and the targets' mean."""
        if self.kernel:
            bias = targets.mean()
            return self.form.turned(targets.whole() - bias), bias
        product, bias = targets.crossed(self.rows, self.mean)
        return self.form.turned(product), bias

    def along(self, features: Floats) -> Floats:
        """The inner products of new rows, once centred, with the basis."""
        return self.form.turned(self.kernel(features) if self.kernel else (features - self.mean).T).T

    def solve(self, penalty: float, cross: Floats) -> Floats:
        """The ridge weights in this basis, for these right-hand sides."""
        if not cross.size:
            return cross
        _, _, weights, _ = lapack.dptsv(self.form.diagonal + penalty * self.scale, self.form.beside, cross)
        return np.asarray(weights)

    def scatter(self, weights: Floats) -> Floats:
        """The scatter matrix of the values that these weights fit to the rows."""
        product, beside = self.form.diagonal[:, None] * weights, self.form.beside[:, None]
        product[1:] += beside * weights[:-1]
        product[:-1] += beside * weights[1:]
        return (product if self.kernel else weights).T @ product

    def factors(self, weights: Floats) -> tuple[Floats, Floats]:
        """Two matrices whose product is these weights on the features themselves."""
        return self.lifted(weights), identity(weights.shape[1])

    def lifted(self, weights: Floats) -> Floats:
        """These weights on the features themselves."""
        turned = self.form.turned(weights, back=True)
        return Matrix.of(turned).crossed(self.rows, self.mean)[0] if self.kernel else turned
