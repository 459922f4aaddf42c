"""The coordinates in which frames are read and fitted: their own, or for wide ones their leading components."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.numerics.seeds import evenly_spaced
from latentcert.numerics.spectrum import Matrix
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

_MOST_COLUMNS, _MOST_COMPONENTS, _SAMPLE = 1_024, 512, 2_048
# The Gram matrix squares the condition number, so a smaller component would be mostly rounding.
_LEAST_EIGENVALUE = 1e-10


@dataclass(frozen=True)
class Frames:
    mean: Floats | None = None
    axes: Floats | None = None
    """(width, components), orthonormal."""

    @classmethod
    def of(cls, array: Array, history: int) -> Self:
        """From a sample of the rows, a block of columns at a time, since a frame of patch tokens is very wide."""
        width = array.shape[1]
        if history * width <= _MOST_COLUMNS:
            return cls()
        sample = np.asarray(array[evenly_spaced(len(array), _SAMPLE)])
        mean, blocks = sample.mean(axis=0, dtype=np.float64), list(row_blocks(width, len(sample)))
        gram = np.zeros((len(sample), len(sample)))
        for block in blocks:
            centred = sample[:, block] - mean[block]
            gram += centred @ centred.T
        values, vectors = np.linalg.eigh(gram)
        kept = np.flatnonzero(values > _LEAST_EIGENVALUE * max(values[-1], 0))[::-1]
        kept = kept[: min(_MOST_COMPONENTS, _MOST_COLUMNS // history)]
        if not len(kept):
            return cls(mean, np.eye(width, 1))
        mix, axes = vectors[:, kept] / np.sqrt(values[kept]), np.empty((width, len(kept)))
        for block in blocks:
            axes[block] = (sample[:, block] - mean[block]).T @ mix
        return cls(mean, axes)

    def __call__(self, frames: Array) -> Floats:
        """(..., width) → (..., components)"""
        if self.axes is None:
            return np.asarray(frames, np.float64)
        return ((frames - self.mean).reshape(-1, len(self.axes)) @ self.axes).reshape(*frames.shape[:-1], -1)

    def decode(self, coordinates: Floats) -> Floats:
        return coordinates if self.axes is None or self.mean is None else self.mean + coordinates @ self.axes.T


class Coordinates:
    """Those of the rows that some windows hold. Each frame is projected once, however many windows it is in."""

    def __init__(self, frames: Frames, array: Array, *windows: Array) -> None:
        self._values, self._rows = array, None
        if frames.axes is not None:
            self._rows = np.unique(np.concatenate([each.ravel() for each in windows]))
            self._values = np.empty((len(self._rows), frames.axes.shape[1]))
            for block in row_blocks(len(self._rows), array.shape[1]):
                self._values[block] = frames(array[self._rows[block]])

    def __getitem__(self, rows: Array) -> Floats:
        """(...) → (..., components)"""
        return np.asarray(self._values[rows if self._rows is None else np.searchsorted(self._rows, rows)], np.float64)

    @property
    def width(self) -> int:
        return self._values.shape[1]

    def side_by_side(self, windows: Array) -> Matrix:
        """One row a window, the oldest frame first."""
        width = windows.shape[1] * self.width
        return Matrix(len(windows), width, lambda block: self[windows[block]].reshape(-1, width))
