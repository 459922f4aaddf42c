"""The coordinates of frames: the frames themselves, or their scores on the leading principal axes."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import Tall, rows_of, small_blocks, take
from latentcert.audit.findings import Findings
from latentcert.audit.forest import spread_evenly
from latentcert.audit.tables import close
from latentcert.checks.arrays import Array, Floats

_WIDEST, _MOST_AXES, _MOST_ROWS = 1024, 512, 2048
_CUT = 1e-10


@dataclass(frozen=True)
class Projection:
    mean: Floats
    axes: Floats


class Frames:
    """One part's frames at one site. A wide frame is projected once, when it is first asked for."""

    def __init__(self, site: Array, projection: Projection | None) -> None:
        self._site, self._projection = site, projection
        self.width: int = (site if projection is None else projection.axes).shape[1]
        rows = 0 if projection is None else len(site)
        self._scores, self._known = np.empty((rows, self.width)), np.zeros(rows, bool)

    def __getitem__(self, rows: Array) -> Floats:
        """`rows` may have any shape."""
        if self._projection is None:
            return take(self._site, rows)
        new = np.unique(rows[~self._known[rows]])
        for block, frames in rows_of(self._site, new).blocks():
            self._scores[new[block]] = (frames - self._projection.mean) @ self._projection.axes
        self._known[new] = True
        return self._scores[rows]

    def windows(self, rows: Array) -> Tall:
        """For each line of `rows`, its frames side by side."""
        width = rows.shape[1] * self.width
        return Tall(len(rows), width, lambda block: self[rows[block]].reshape(-1, width))


def _sample(site: Array) -> Array:
    return spread_evenly(len(site), _MOST_ROWS)


def _columns(site: Array, mean: Floats) -> Tall:
    """The centred sample, transposed, so that it is read a block of columns at a time."""
    rows = _sample(site)
    return Tall(site.shape[1], len(rows), lambda block: (site[rows, block].astype(np.float64) - mean[block]).T)


def _gram(columns: Tall) -> Floats:
    return np.asarray(sum(block.T @ block for _, block in columns.blocks()))


def _count(values: Floats, history: int, cut: float = _CUT) -> int:
    """How many axes are kept, of eigenvalues in falling order."""
    return min(_MOST_AXES, _WIDEST // history, int(np.sum(values > cut * values[0])))


def _first_column(width: int) -> Floats:
    return np.eye(width, 1)


def _projected(site: Array, history: int) -> bool:
    return history * site.shape[1] > _WIDEST


def refit_projection(site: Array, history: int) -> Projection | None:
    if not _projected(site, history):
        return None
    mean = rows_of(site, _sample(site)).mean()
    columns = _columns(site, mean)
    values, vectors = np.linalg.eigh(_gram(columns))
    values, vectors = values[::-1], vectors[:, ::-1]
    if not (count := _count(values, history)):
        return Projection(mean, _first_column(len(mean)))
    axes = np.empty((len(mean), count))
    for rows, block in columns.blocks():
        axes[rows] = block @ vectors[:, :count] / np.sqrt(values[:count])
    return Projection(mean, axes)


def check_projection(site: Array, history: int, stored: dict[str, Array], here: Findings) -> Projection | None:
    """The stored one. Neither tied axes nor signs are unique, so its axes are checked as eigenvectors."""
    if not _projected(site, history):
        here.require(not stored, "holds a projection, though the frames are narrow enough to be used as they are")
        return None
    mean, axes, sample = stored["mean"], stored["axes"], rows_of(site, _sample(site))
    if mean.shape != site.shape[1:] or axes.ndim != 2 or len(axes) != len(mean):
        raise here.fatal("frames/mean and frames/axes do not have the width of the frames")
    with here.verifying("Projections of wide frames checked against the principal axes of train: {}."):
        size = np.sqrt(sample.mean_square())
        here.require(close(mean, sample.mean(), 1e-12 * size, 0), "frames/mean is not the refit's")
        columns = _columns(site, mean)
        values = np.linalg.eigvalsh(_gram(columns))[::-1].astype(np.float64)
        fewest, most = (_count(values, history, factor * _CUT) for factor in (1.001, 0.999))
        if not most:
            here.require(np.array_equal(axes, _first_column(len(mean))), "frames/axes is not the first column")
        elif here.require(fewest <= axes.shape[1] <= most, f"frames/axes has {axes.shape[1]} axes, not {fewest}"):
            leading = _are_eigenvectors(columns, axes, values[: axes.shape[1]])
            here.require(leading, "frames/axes are not the leading principal axes of train")
    return Projection(mean, axes)


def _are_eigenvectors(columns: Tall, axes: Floats, values: Floats) -> bool:
    """Whether they are orthonormal, and have these eigenvalues."""
    # An axis found through the rows' inner products is good to their rounding over its own singular value.
    faintness = np.sqrt(values[0] / values)
    inner = sum(axes[rows].T @ axes[rows] for rows in small_blocks(*axes.shape))
    scores = sum(block.T @ axes[rows] for rows, block in columns.blocks())
    missed = sum(np.sum((block @ scores - axes[rows] * values) ** 2, axis=0) for rows, block in columns.blocks())
    return (
        close(np.asarray(inner), np.eye(len(values)), 1e-10 + 1e-14 * np.outer(faintness, faintness), 0)
        and close(np.sum(np.square(scores), axis=0), values, 1e-13 * values[0])
        and bool(np.all(np.sqrt(missed) <= 1e-12 * values[0] * faintness))
    )
