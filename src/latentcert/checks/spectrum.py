"""Means, scales and principal axes of rows, computed a block at a time so that the rows need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack

from latentcert.checks.arrays import Array, Floats, row_blocks

_ZERO_EIGENVALUE = 1e-14  # Singular values under 1e-7 of the largest.
_WELL_CONDITIONED = 1e-7
"""The least ratio of smallest to largest eigenvalue at which a wide matrix's Gram matrix is trusted."""
_DEFINITE = 1e-10
"""A Gram matrix is solved without its eigenvalues only if they all exceed this share of its Frobenius norm."""
_TIE = 1e-9


@dataclass(frozen=True)
class Matrix:
    """A float64 matrix whose rows are made on demand, so that a tall one is never whole in memory."""

    rows: int
    width: int
    read: Callable[[slice], Floats]
    moments: "Moments | None" = None
    """The rows' moments, where they are already known."""

    @classmethod
    def of(cls, array: Array, index: Array | None = None) -> Self:
        """Wrap an array, or its rows at `index`, as a matrix that is read on demand."""
        if index is None:
            return cls(len(array), array.shape[1], lambda block: np.asarray(array[block], np.float64))
        return cls(len(index), array.shape[1], lambda block: np.asarray(array[index[block]], np.float64))

    def slices(self) -> Iterator[slice]:
        """Slices that cover the rows in blocks small enough to read at once."""
        return cache_blocks(self.rows, self.width)

    def whole(self) -> Floats:
        """Read every row into one array."""
        return self.read(slice(0, self.rows))

    def mean(self, weights: Floats | None = None) -> Floats:
        """The weighted mean row. It is taken about the first row, so a constant column centres to exactly zero."""
        weights = np.ones(self.rows) if weights is None else weights
        first = self.read(slice(0, 1))[0]
        total = sum(weights[block] @ (self.read(block) - first) for block in self.slices())
        return first + total / weights.sum()

    def scatter(self, about: Floats) -> float:
        """The mean squared distance of the rows from a point."""
        return float(sum(np.square(self.read(block) - about).sum() for block in self.slices())) / self.rows

    def crossed(self, others: "Matrix", mean: Floats, weights: Floats | None = None) -> tuple[Floats, Floats]:
        """The weighted cross-products (others − mean)ᵀ · these rows, and the mean of these rows.

        `mean` must be that of the `others`. These rows are read once, in order.
        """
        every = np.ones(self.rows) if weights is None else weights
        product, total, first = np.zeros((self.width, others.width)), np.zeros(self.width), None
        for block in cache_blocks(self.rows, max(self.width, others.width)):
            values = self.read(block)
            first = values[0].copy() if first is None else first
            # Centred rows sum to zero, so any shift of these leaves the product as it is.
            values = values - first
            total += every[block] @ values
            product += (values if weights is None else values * weights[block, None]).T @ (others.read(block) - mean)
        return product.T, first + total / every.sum()


def cache_blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows that fit the processor's cache, but are never too short for a fast matrix product."""
    return row_blocks(rows, min(8 * width, max(width, 4_096)))


@dataclass(frozen=True)
class Moments:
    """The weight, mean and scatter matrix of some rows, and their cross-products with any targets.

    Those of several sets of rows join into those of them all, so no row is multiplied twice.
    """

    count: float
    mean: Floats
    gram: Floats
    """Xcᵀ Xc, for the centred rows Xc."""
    bias: Floats
    """The mean of the targets."""
    cross: Floats
    """Xcᵀ Yc, for the centred targets Yc."""

    @classmethod
    def of(cls, rows: Matrix, targets: Matrix | None = None, weights: Floats | None = None) -> Self:
        """Sum over the rows, which are read once."""

        def of_block(block: slice) -> Moments:
            """The moments of one block. They are taken about its first row, so a constant column has none."""
            x = rows.read(block)
            y, own = x[:, :0] if targets is None else targets.read(block), np.ones(len(x))
            own = own if weights is None else weights[block]
            centred, shifted = x - x[0], y - y[0]
            mean, bias = (own @ each / own.sum() for each in (centred, shifted))
            centred -= mean
            if weights is not None:
                centred, shifted = (each * np.sqrt(own[:, None]) for each in (centred, shifted))
            return cls(own.sum(), x[0] + mean, centred.T @ centred, y[0] + bias, centred.T @ shifted)

        return cls.joined(map(of_block, rows.slices()))

    @classmethod
    def joined(cls, each: Iterable["Moments"]) -> Self:
        """The moments of several sets of rows together."""
        first = next(rest := iter(each))
        gram, cross, means = first.gram.copy(), first.cross.copy(), [(first.count, first.mean, first.bias)]
        for more in rest:
            gram += more.gram
            cross += more.cross
            means.append((more.count, more.mean, more.bias))
        counts, x, y = map(np.array, zip(*means, strict=True))
        mean, bias = Matrix.of(x).mean(counts), Matrix.of(y).mean(counts)
        between, root = x - mean, np.sqrt(counts[:, None])
        between *= root
        gram += between.T @ between
        cross += between.T @ ((y - bias) * root)
        return cls(counts.sum(), mean, gram, bias, cross)


def is_definite(gram: Floats) -> bool:
    """Whether a Gram matrix is so far from singular that a `Spectrum` would keep its every direction."""
    lowered = gram.copy()
    lowered.flat[:: len(gram) + 1] -= _DEFINITE * np.linalg.norm(gram)
    factor, failed = lapack.dpotrf(lowered.T, lower=True, overwrite_a=True, clean=False)
    return not failed and bool(np.isfinite(factor.diagonal()).all())


@dataclass(frozen=True)
class Spectrum:
    """The principal axes and eigenvalues of some rows, without their null space.

    For the centred, weighted rows Xc: Xcᵀ Xc = axes · diag(values) · axesᵀ.
    """

    rows: Matrix
    weights: Floats | None
    mean: Floats
    axes: Floats
    """(width, rank): the principal axes, as orthonormal columns."""
    values: Floats
    """(rank,): the eigenvalues, largest first."""
    coordinates: Floats | None
    """(rows, rank): Xc · axes, kept where the rows are fewer than the columns."""

    @classmethod
    def of(cls, rows: Matrix, weights: Floats | None = None) -> Self:
        """Compute the principal axes of the rows, from the smaller of their two Gram matrices."""
        weights = None if weights is None else weights / weights.mean()
        if rows.rows > rows.width:
            known = rows.moments if weights is None else None
            return cls.of_moments(rows, known or Moments.of(rows, weights=weights), weights)
        mean = rows.mean(weights)
        centred = rows.whole() - mean
        centred = centred if weights is None else centred * np.sqrt(weights[:, None])
        values, vectors = _non_zero_eigenpairs(centred @ centred.T)
        root = np.sqrt(values)
        if len(values) and values[-1] < _WELL_CONDITIONED * values[0]:
            # The Gram matrix has squared the condition number, and its small axes are mostly rounding.
            left, singular, right = np.linalg.svd(centred, full_matrices=False)
            kept = np.square(singular) > _ZERO_EIGENVALUE * singular[0] ** 2
            axes = np.ascontiguousarray(right[kept].T)
            return cls(rows, weights, mean, axes, np.square(singular[kept]), left[:, kept] * singular[kept])
        return cls(rows, weights, mean, centred.T @ (vectors / root), values, vectors * root)

    @classmethod
    def of_moments(cls, rows: Matrix, moments: Moments, weights: Floats | None = None) -> Self:
        """Compute the principal axes of rows whose moments are already known."""
        values, axes = _non_zero_eigenpairs(moments.gram)
        return cls(rows, weights, moments.mean, axes, values, None)

    @property
    def rank(self) -> int:
        """The number of dimensions that the centred rows span."""
        return len(self.values)

    @property
    def scale(self) -> float:
        """The mean non-zero eigenvalue. Penalties are multiples of it, so rescaling changes nothing."""
        return float(self.values.mean()) if self.rank else 1.0

    def moments(self) -> Moments:
        """The rows' moments, less their null space, without reading a row."""
        gram = self.scatter(self.axes.T)
        return Moments(self.rows.rows, self.mean, gram, np.zeros(0), gram[:, :0])

    def cross(self, targets: Matrix) -> tuple[Floats, Floats]:
        """The cross-products axesᵀ Xcᵀ Yc with the targets, (rank, target width), and the targets' mean.

        The targets are read once, in order.
        """
        if self.coordinates is None:
            product, bias = targets.crossed(self.rows, self.mean, self.weights)
            return self.axes.T @ product, bias
        plain = self.coordinates if self.weights is None else self.coordinates / np.sqrt(self.weights[:, None])
        return targets.crossed(Matrix.of(plain), np.zeros(self.rank), self.weights)

    def along(self, features: Floats) -> Floats:
        """The coordinates of new rows along the axes."""
        return (features - self.mean) @ self.axes

    def solve(self, penalty: float, cross: Floats) -> Floats:
        """The ridge weights on the axes, for these cross-products."""
        return (1.0 / (self.values + penalty * self.scale))[:, None] * cross

    def scatter(self, weights: Floats) -> Floats:
        """The scatter matrix of the values that these weights fit to the rows."""
        fitted = np.sqrt(self.values)[:, None] * weights
        return fitted.T @ fitted

    def factors(self, weights: Floats) -> tuple[Floats, Floats]:
        """Two matrices whose product is these weights on the features themselves. Fits share the first."""
        return self.axes, weights

    def lifted(self, weights: Floats) -> Floats:
        """These weights on the features themselves."""
        return self.axes @ weights


def _non_zero_eigenpairs(gram: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues of a Gram matrix that exceed rounding, largest first, and their eigenvectors."""
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > _ZERO_EIGENVALUE * max(values[-1], 0.0))[::-1]
    return values[kept], np.ascontiguousarray(vectors[:, kept])


@dataclass(frozen=True, eq=False)
class Chart:
    """The leading principal axes of some rows. Calling it gives coordinates, and `decode` goes back."""

    mean: Floats
    axes: Floats
    """(width, rank). Each axis's largest loading is positive."""

    @classmethod
    def of(cls, rows: Floats, rank: int) -> Self:
        """Fit a chart of the rows' `rank` leading principal axes, or fewer where the rows span fewer."""
        spectrum = Spectrum.of(Matrix.of(rows))
        axes, values = spectrum.axes.copy(), spectrum.values
        start = 0
        while start < min(rank, spectrum.rank):
            stop = int(np.count_nonzero(values >= values[start] - _TIE * values[start]))
            axes[:, start:stop] = _canonical_basis(axes[:, start:stop])
            start = stop
        return cls(spectrum.mean, np.ascontiguousarray(axes[:, :rank]))

    def __call__(self, rows: Floats) -> Floats:
        """The rows' coordinates along the chart's axes: (..., width) → (..., rank)."""
        return (rows - self.mean) @ self.axes

    def decode(self, coordinates: Floats) -> Floats:
        """The points of the original space that have these coordinates: (..., rank) → (..., width)."""
        return self.mean + coordinates @ self.axes.T


def _canonical_basis(axes: Floats) -> Floats:
    """An orthonormal basis that depends only on the span of `axes`. For one axis, that just fixes its sign.

    Each axis in turn is the projection of the coordinate that the remaining span holds most of.
    """
    remaining, basis = axes.copy(), np.empty_like(axes)
    for column in range(axes.shape[1]):
        held = np.linalg.norm(remaining, axis=1)
        best = int(np.argmax(held >= held.max() * (1 - _TIE)))
        mix = remaining[best] / held[best]
        basis[:, column] = remaining @ mix
        remaining -= np.outer(basis[:, column], mix)
    return basis


@dataclass(frozen=True, eq=False)
class Standardiser:
    """Scales each feature to mean 0 and SD 1: x ↦ (x − mean) · gain. A constant feature becomes 0."""

    mean: Floats
    gain: Floats
    """One over the population SD."""

    @classmethod
    def of(cls, values: Floats) -> Self:
        """Measure the mean and SD of each feature, which is the last axis of `values`."""
        rows = values.reshape(-1, values.shape[-1])
        varies = np.ptp(rows, axis=0) > 0
        return cls(rows.mean(axis=0), np.divide(1.0, rows.std(axis=0), out=np.zeros(rows.shape[1]), where=varies))

    def __call__(self, values: Floats) -> Floats:
        """Standardise the features along the last axis."""
        return (values - self.mean) * self.gain

    def restore(self, standardised: Floats) -> Floats:
        """Convert standardised values back to their original units."""
        return self.mean + np.divide(standardised, self.gain, out=np.zeros(standardised.shape), where=self.gain > 0)
