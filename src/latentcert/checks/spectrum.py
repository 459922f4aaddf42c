"""Principal axes of rows, and the low-rank charts that are built on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks

_ZERO_EIGENVALUE = 1e-14  # Singular values under 1e-7 of the largest.
_WELL_CONDITIONED = 1e-7


@dataclass(frozen=True)
class Matrix:
    """A float64 matrix whose rows are made on demand, so that a tall one is never whole in memory."""

    rows: int
    width: int
    read: Callable[[slice], Floats]

    @classmethod
    def of(cls, array: Array, index: Array | None = None) -> Self:
        """`array`, or its rows at `index`."""
        if index is None:
            return cls(len(array), array.shape[1], lambda block: np.asarray(array[block], np.float64))
        return cls(len(index), array.shape[1], lambda block: np.asarray(array[index[block]], np.float64))

    def slices(self) -> Iterator[slice]:
        return _blocks(self.rows, self.width)

    def whole(self) -> Floats:
        return self.read(slice(0, self.rows))

    def mean(self, weights: Floats | None = None) -> Floats:
        """Taken about the first row, so that a constant column centres to exactly zero."""
        weights = np.ones(self.rows) if weights is None else weights
        first = self.read(slice(0, 1))[0]
        total = sum(weights[block] @ (self.read(block) - first) for block in self.slices())
        return first + total / weights.sum()

    def scatter(self, about: Floats) -> float:
        """The mean squared distance of the rows from a point."""
        return float(sum(np.square(self.read(block) - about).sum() for block in self.slices())) / self.rows


@dataclass(frozen=True)
class Spectrum:
    """Xcᵀ Xc = axes · diag(values) · axesᵀ for the centred, weighted rows Xc, without its null space."""

    rows: Matrix
    weights: Floats | None
    mean: Floats
    axes: Floats
    """(width, rank)"""
    values: Floats
    """(rank,), falling."""
    coordinates: Floats | None
    """(rows, rank): Xc · axes, kept where the rows are fewer than the columns."""

    @classmethod
    def of(cls, rows: Matrix, weights: Floats | None = None) -> Self:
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
        values, axes = _non_zero_eigenpairs(gram)
        return cls(rows, weights, mean, axes, values, None)

    @property
    def rank(self) -> int:
        return len(self.values)

    @property
    def scale(self) -> float:
        """The mean non-zero eigenvalue. Penalties are multiples of it, so rescaling changes nothing."""
        return float(self.values.mean()) if self.rank else 1.0

    def cross(self, targets: Matrix) -> tuple[Floats, Floats]:
        """axesᵀ Xcᵀ Yc, (rank, target width), and the targets' mean. Targets are read once, in order."""
        weights = np.ones(targets.rows) if self.weights is None else self.weights
        wide = self.coordinates is not None
        product = np.zeros((self.rank if wide else self.rows.width, targets.width))
        total, first = np.zeros(targets.width), None
        for block in _blocks(targets.rows, max(targets.width, self.rows.width)):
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


def _blocks(rows: int, width: int) -> Iterator[slice]:
    """Small enough to stay in the processor's cache, where that leaves a product rows enough to run at speed."""
    return row_blocks(rows, min(8 * width, max(width, 4_096)))


def _centred(rows: Matrix, block: slice, mean: Floats, weights: Floats | None) -> Floats:
    centred = rows.read(block) - mean
    return centred if weights is None else centred * np.sqrt(weights[block, None])


def _non_zero_eigenpairs(gram: Floats) -> tuple[Floats, Floats]:
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > _ZERO_EIGENVALUE * max(values[-1], 0.0))[::-1]
    return values[kept], np.ascontiguousarray(vectors[:, kept])


_TIE = 1e-9


@dataclass(frozen=True, eq=False)
class Standardiser:
    """x ↦ (x − mean) · gain along the last axis. A constant feature becomes 0."""

    mean: Floats
    gain: Floats
    """One over the population SD."""

    @classmethod
    def of(cls, values: Floats) -> Self:
        rows = values.reshape(-1, values.shape[-1])
        varies = np.ptp(rows, axis=0) > 0
        return cls(rows.mean(axis=0), np.divide(1.0, rows.std(axis=0), out=np.zeros(rows.shape[1]), where=varies))

    def __call__(self, values: Floats) -> Floats:
        return (values - self.mean) * self.gain

    def restore(self, standardised: Floats) -> Floats:
        """Back in the original units."""
        return self.mean + np.divide(standardised, self.gain, out=np.zeros(standardised.shape), where=self.gain > 0)


@dataclass(frozen=True, eq=False)
class Chart:
    """The leading principal axes of some rows. Calling it gives coordinates, and `decode` goes back."""

    mean: Floats
    axes: Floats
    """(width, rank). Each axis's largest loading is positive."""

    @classmethod
    def of(cls, rows: Floats, rank: int) -> Self:
        """At most `rank` axes: fewer where the rows span fewer."""
        spectrum = Spectrum.of(Matrix.of(rows))
        axes, values = spectrum.axes.copy(), spectrum.values
        start = 0
        while start < min(rank, spectrum.rank):
            stop = int(np.count_nonzero(values >= values[start] - _TIE * values[start]))
            axes[:, start:stop] = _canonical(axes[:, start:stop])
            start = stop
        return cls(spectrum.mean, np.ascontiguousarray(axes[:, :rank]))

    def __call__(self, rows: Floats) -> Floats:
        return (rows - self.mean) @ self.axes

    def decode(self, coordinates: Floats) -> Floats:
        return self.mean + coordinates @ self.axes.T


def _canonical(axes: Floats) -> Floats:
    """A basis of the same span that depends on the span alone; for one axis, that only fixes its sign.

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
