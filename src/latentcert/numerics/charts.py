"""Standardising, and low-rank charts whose signs do not depend on the order of the rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Floats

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
