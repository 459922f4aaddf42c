"""Means, scales and principal axes of rows, computed a block at a time so that the rows need not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks

_ZERO_EIGENVALUE = 1e-14  # Singular values under 1e-7 of the largest.
_WELL_CONDITIONED = 1e-7
"""The least ratio of smallest to largest eigenvalue at which a wide matrix's Gram matrix is trusted."""
_TIE = 1e-9


@dataclass(frozen=True)
class Matrix:
    """A float64 matrix whose rows are made on demand, so that a tall one is never whole in memory."""

    rows: int
    width: int
    read: Callable[[slice], Floats]

    @classmethod
    def of(cls, array: Array, index: Array | None = None) -> Self:
        """Wrap an array, or its rows at `index`, as a matrix that is read on demand."""
        if index is None:
            return cls(len(array), array.shape[1], lambda block: np.asarray(array[block], np.float64))
        return cls(len(index), array.shape[1], lambda block: np.asarray(array[index[block]], np.float64))

    def slices(self) -> Iterator[slice]:
        """Slices that cover the rows in blocks small enough to read at once."""
        return _cache_blocks(self.rows, self.width)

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


def _cache_blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows that fit the processor's cache, but are never too short for a fast matrix product."""
    return row_blocks(rows, min(8 * width, max(width, 4_096)))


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
        mean = rows.mean(weights)
        if rows.rows <= rows.width:
            centred = _centred(rows, slice(0, rows.rows), mean, weights)
            values, vectors = _non_zero_eigenpairs(centred @ centred.T)
            root = np.sqrt(values)
            if len(values) and values[-1] < _WELL_CONDITIONED * values[0]:
                # The Gram matrix has squared the condition number, and its small axes are mostly rounding.
                left, singular, right = np.linalg.svd(centred, full_matrices=False)
                kept = np.square(singular) > _ZERO_EIGENVALUE * singular[0] ** 2
                axes = np.ascontiguousarray(right[kept].T)
                return cls(rows, weights, mean, axes, np.square(singular[kept]), left[:, kept] * singular[kept])
            return cls(rows, weights, mean, centred.T @ (vectors / root), values, vectors * root)
        gram = np.zeros((rows.width, rows.width))
        for block in rows.slices():
            centred = _centred(rows, block, mean, weights)
            gram += centred.T @ centred
        return cls.of_gram(rows, weights, mean, gram)

    @classmethod
    def of_gram(cls, rows: Matrix, weights: Floats | None, mean: Floats, gram: Floats) -> Self:
        """Compute the principal axes of rows whose mean and scatter matrix Xcᵀ Xc are already known."""
        values, axes = _non_zero_eigenpairs(gram)
        return cls(rows, weights, mean, axes, values, None)

    @property
    def rank(self) -> int:
        """The number of dimensions that the centred rows span."""
        return len(self.values)

    @property
    def scale(self) -> float:
        """The mean non-zero eigenvalue. Penalties are multiples of it, so rescaling changes nothing."""
        return float(self.values.mean()) if self.rank else 1.0

    def cross(self, targets: Matrix) -> tuple[Floats, Floats]:
        """The cross-products axesᵀ Xcᵀ Yc with the targets, (rank, target width), and the targets' mean.

        The targets are read once, in order.
        """
        weights = np.ones(targets.rows) if self.weights is None else self.weights
        wide = self.coordinates is not None
        product = np.zeros((self.rank if wide else self.rows.width, targets.width))
        total, first = np.zeros(targets.width), None
        for block in _cache_blocks(targets.rows, max(targets.width, self.rows.width)):
            values = targets.read(block)
            first = values[0].copy() if first is None else first
            # Centred rows sum to zero, so any shift of the targets leaves the product as it is.
            values = values - first
            total += weights[block] @ values
            centred = (
                self.coordinates[block]
                if self.coordinates is not None
                else _centred(self.rows, block, self.mean, self.weights)
            )
            product += centred.T @ (values if self.weights is None else values * np.sqrt(weights[block, None]))
        return (product if wide else self.axes.T @ product), first + total / weights.sum()


def _centred(rows: Matrix, block: slice, mean: Floats, weights: Floats | None) -> Floats:
    """A block of rows minus the mean, each multiplied by the square root of its weight."""
    centred = rows.read(block) - mean
    return centred if weights is None else centred * np.sqrt(weights[block, None])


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
