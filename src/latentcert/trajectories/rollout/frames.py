"""The coordinates in which frames are fitted and read. Wide frames are projected on their principal axes."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix

_MOST_COLUMNS, _MOST_COMPONENTS, _SAMPLE = 1_024, 512, 2_048
# The Gram matrix squares the condition number, so a smaller component would be mostly rounding.
_LEAST_EIGENVALUE = 1e-10
_BLOCK_ROWS, _BLOCK_VALUES = 1_024, 2**26
"""Each product reads all of the axes, which only a large block of rows makes worth while."""
_WORTH_KEEPING = 8


def is_projected(history: int, width: int) -> bool:
    """Whether a window of frames of this width is too wide to be used without projecting them."""
    return history * width > _MOST_COLUMNS


def most_components(history: int) -> int:
    """The most principal axes on which frames are projected, with this many frames in a window."""
    return min(_MOST_COMPONENTS, _MOST_COLUMNS // history)


@dataclass(frozen=True)
class Frames:
    """The coordinates in which frames are fitted and read: as they are, or on principal axes if they are wide."""

    mean: Floats | None = None
    axes: Floats | None = None
    """(width, components), orthonormal."""

    @classmethod
    def of(cls, array: Array, history: int) -> Self:
        """Choose the coordinates for training frames, from a sample that is read a block of columns at a time."""
        width = array.shape[1]
        if not is_projected(history, width):
            return cls()
        sample = np.asarray(array[evenly_spaced(len(array), _SAMPLE)])
        mean, blocks = sample.mean(axis=0, dtype=np.float64), list(row_blocks(width, len(sample)))
        gram = np.zeros((len(sample), len(sample)))
        for block in blocks:
            centred = sample[:, block] - mean[block]
            gram += centred @ centred.T
        values, vectors = np.linalg.eigh(gram)
        kept = np.flatnonzero(values > _LEAST_EIGENVALUE * max(values[-1], 0))[::-1]
        kept = kept[: most_components(history)]
        if not len(kept):
            return cls(mean, np.eye(width, 1))
        mix, axes = vectors[:, kept] / np.sqrt(values[kept]), np.empty((width, len(kept)))
        for block in blocks:
            axes[block] = (sample[:, block] - mean[block]).T @ mix
        return cls(mean, axes)

    def __call__(self, frames: Array) -> Floats:
        """Project frames on the coordinates: (..., width) → (..., components)."""
        if self.axes is None or self.mean is None:
            return np.asarray(frames, np.float64)
        # The blocks of columns are the same for any number of frames, so that equal frames are rounded alike.
        flat, blocks = frames.reshape(-1, len(self.axes)), row_blocks(len(self.axes), _BLOCK_ROWS)
        products = ((flat[:, block] - self.mean[block]) @ self.axes[block] for block in blocks)
        return reduce(np.add, products).reshape(*frames.shape[:-1], -1)

    def of_predicted(self, frames: Array) -> Floats:
        """Project a model's frames in their own precision, which for float32 is twice as fast and loses nothing."""
        if self.axes is None or frames.dtype != np.float32:
            return self(frames)
        mean, axes, rounded_off = self._in_float32
        return ((frames - mean).reshape(-1, len(axes)) @ axes).reshape(*frames.shape[:-1], -1) + rounded_off

    @cached_property
    def _in_float32(self) -> tuple[Array, Array, Floats]:
        """The mean and the axes in float32, and the coordinates of that mean, which are not quite zero."""
        assert self.mean is not None and self.axes is not None
        mean = self.mean.astype(np.float32)
        return mean, self.axes.astype(np.float32), self(mean)

    def within(self, basis: Floats) -> "Frames":
        """The coordinates along a few directions (components, k) among these, which are far cheaper to compute."""
        assert self.axes is not None
        return Frames(self.mean, self.axes @ basis)

    def decode(self, coordinates: Floats) -> Floats:
        """The whole frames that have these coordinates: (..., components) → (..., width)."""
        return coordinates if self.axes is None or self.mean is None else self.mean + coordinates @ self.axes.T


class Coordinates:
    """The coordinates of an array's frames. Each is projected when it is first needed, and only once."""

    def __init__(self, frames: Frames, array: Array, *windows: Array) -> None:
        """Prepare to project the rows of `array`, and do so now for those that occur in any of `windows`."""
        self._frames, self._array, self._values = frames, array, array
        self._done = np.full(len(array), frames.axes is None)
        if frames.axes is not None:
            self._values = np.empty((len(array), frames.axes.shape[1]))  # Rows that are never written take no memory.
        for rows in windows:
            self.project(rows)

    def project(self, rows: Array) -> None:
        """Project those of these rows that are not yet, in a few large products."""
        missing = np.unique(rows[~self._done[rows]])
        size = int(np.clip(_BLOCK_VALUES // self._array.shape[1], 1, _BLOCK_ROWS))
        for first in range(0, len(missing), size):
            block = missing[first : first + size]
            self.fill(block, self._frames(self._array[block]))

    def fill(self, rows: Array, values: Floats) -> None:
        """Take these as the coordinates of some rows."""
        self._values[rows], self._done[rows] = values, True

    def kept(self) -> dict[str, Array]:
        """The `rows` that have been projected and their `values`, if frames are so wide that storing them pays."""
        rows = np.flatnonzero(self._done)
        return {"rows": rows, "values": self[rows]} if self._array.shape[1] >= _WORTH_KEEPING * self.width else {}

    def __getitem__(self, rows: Array) -> Floats:
        """The coordinates of the frames at these row numbers: (...) → (..., components)."""
        if self._frames.axes is not None:
            self.project(rows)
        return np.asarray(self._values[rows], np.float64)

    @property
    def width(self) -> int:
        """The number of coordinates of one frame."""
        return self._values.shape[1]

    def side_by_side(self, windows: Array) -> Matrix:
        """A matrix with a row for each window: its frames' coordinates side by side, the oldest first."""
        width = windows.shape[1] * self.width
        return Matrix(len(windows), width, lambda block: self[windows[block]].reshape(-1, width))
