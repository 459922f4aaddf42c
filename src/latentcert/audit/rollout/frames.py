"""A rollout's windows and starts, and the coordinates of their frames."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.audit.findings import Findings, close
from latentcert.audit.forest import Forest, Walks, spread_evenly
from latentcert.audit.ridge import Tall, rows_of, small_blocks, take
from latentcert.audit.state.starts import Starts
from latentcert.checks.arrays import Array, Floats

_MOST_WINDOWS = 50_000
_WIDEST, _MOST_AXES, _MOST_ROWS = 1024, 512, 2048
_EIGENVALUE_CUT = 1e-10


def windows(part: Forest, frames: int) -> Walks:
    """An evenly spread sample of a part's windows of that many frames, by tree and then by depth."""
    rows = np.flatnonzero(part.depth >= frames - 1)
    ends = rows[np.lexsort((rows, part.depth[rows], part.root[rows]))]
    return part.walks(frames - 1, roots_only=False, ends=ends[spread_evenly(len(ends), _MOST_WINDOWS)])


def sliding_windows(frames: Floats, history: int) -> Floats:
    """Each run of `history` frames side by side, from (..., frames, width) to (..., windows, history × width)."""
    every = sliding_window_view(frames, history, axis=-2).swapaxes(-1, -2)
    return every.reshape(*every.shape[:-2], history * frames.shape[-1])


def _action_codes(*parts: Forest) -> list[Array]:
    """Numbers each row of each part by the action that led to it, so that equal actions have equal numbers."""
    found = [part.action.fill_null("").to_numpy() if part.inputs is None else part.inputs for part in parts]
    known: dict[object, int] = {}
    keys = ([(row + 0.0).tobytes() for row in each] if each.ndim > 1 else each for each in found)
    return [np.array([known.setdefault(key, len(known)) for key in each], np.int64) for each in keys]


def _digests(site: Array, rows: Array) -> Iterator[bytes]:
    """The SHA-256 of each of these frames."""
    # Adding zero turns -0.0 into 0.0, which it equals.
    return (hashlib.sha256(row).digest() for _, block in rows_of(site, rows).blocks() for row in block + 0.0)


def repeats(held: Forest, firsts: Array, train: Forest, site: str, history: int, horizon: int) -> Array:
    """Whether the start of each step in `firsts` repeats one of train: its context's frames, and all its actions."""
    starts = Starts.following(held, firsts, history, horizon)
    contexts, known = np.unique(starts.rows[:, :history]), dict[bytes, int]()
    own = np.full(len(held.parent), -1)
    own[contexts] = [known.setdefault(digest, len(known)) for digest in _digests(held.site(site), contexts)]
    theirs = np.array([known.get(digest, -1) for digest in _digests(train.site(site), np.arange(len(train.parent)))])
    alike = np.flatnonzero((train.depth >= history) & (theirs[train.parent] >= 0))
    own_actions, their_actions = _action_codes(held, train)

    def keys(frames: Array, actions: Array, some: Starts) -> list[bytes]:
        """The bytes by which each start is known: the numbers of its context's frames, and of its actions."""
        taken = np.hstack([actions[some.rows[:, 1:history]], np.where(some.valid, actions[some.path[:, 1:]], -1)])
        return [key.tobytes() for key in np.hstack([frames[some.rows[:, :history]], taken])]

    seen = set(keys(theirs, their_actions, Starts.following(train, alike, history, horizon)))
    return np.array([key in seen for key in keys(own, own_actions, starts)], bool)


@dataclass(frozen=True)
class Projection:
    """The mean and the leading principal axes on which wide frames are projected."""

    mean: Floats
    axes: Floats


class Frames:
    """One part's frames at one site. A wide frame is projected once, when it is first asked for."""

    def __init__(self, site: Array, projection: Projection | None) -> None:
        """Sets up the frames of a site, with their projection if they are wide."""
        self._site, self._projection = site, projection
        self.width: int = (site if projection is None else projection.axes).shape[1]
        rows = 0 if projection is None else len(site)
        self._scores, self._known = np.empty((rows, self.width)), np.zeros(rows, bool)

    def __getitem__(self, rows: Array) -> Floats:
        """The coordinates of the frames in these rows, which may have any shape."""
        if self._projection is None:
            return take(self._site, rows)
        new = np.unique(rows[~self._known[rows]])
        for block, frames in rows_of(self._site, new).blocks():
            self._scores[new[block]] = (frames - self._projection.mean) @ self._projection.axes
        self._known[new] = True
        return self._scores[rows]

    def windows(self, rows: Array) -> Tall:
        """A tall matrix with, for each line of `rows`, its frames side by side."""
        width = rows.shape[1] * self.width
        return Tall(len(rows), width, lambda block: self[rows[block]].reshape(-1, width))


def _sample(site: Array) -> Array:
    """The training rows, at most 2,048, on which the projection is fitted."""
    return spread_evenly(len(site), _MOST_ROWS)


def _columns(site: Array, mean: Floats) -> Tall:
    """The centred sample of frames, transposed, so that it is read a block of columns at a time."""
    rows = _sample(site)
    return Tall(site.shape[1], len(rows), lambda block: (site[rows, block].astype(np.float64) - mean[block]).T)


def _gram(columns: Tall) -> Floats:
    """The inner products between the sampled frames."""
    return np.asarray(sum(block.T @ block for _, block in columns.blocks()))


def _count(values: Floats, history: int, cut: float = _EIGENVALUE_CUT) -> int:
    """How many principal axes are kept, given the eigenvalues in falling order."""
    return min(_MOST_AXES, _WIDEST // history, int(np.sum(values > cut * values[0])))


def _first_column(width: int) -> Floats:
    """The projection on the first column alone, which stands in where the frames do not vary."""
    return np.eye(width, 1)


def _projected(site: Array, history: int) -> bool:
    """Whether a window of this site's frames is too wide to be used without a projection."""
    return history * site.shape[1] > _WIDEST


def refit_projection(site: Array, history: int) -> Projection | None:
    """Fits the projection of a site's training frames; None if they are narrow enough without one."""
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
    """Checks and returns the stored projection of wide frames; None for narrow ones.

    Neither tied axes nor signs are unique, so the axes are checked as eigenvectors.
    """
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
        fewest, most = (_count(values, history, factor * _EIGENVALUE_CUT) for factor in (1.001, 0.999))
        if not most:
            here.require(np.array_equal(axes, _first_column(len(mean))), "frames/axes is not the first column")
        elif here.require(fewest <= axes.shape[1] <= most, f"frames/axes has {axes.shape[1]} axes, not {fewest}"):
            leading = _are_eigenvectors(columns, axes, values[: axes.shape[1]])
            here.require(leading, "frames/axes are not the leading principal axes of train")
    return Projection(mean, axes)


def _are_eigenvectors(columns: Tall, axes: Floats, values: Floats) -> bool:
    """Whether the axes are orthonormal eigenvectors of the sample's scatter, with these eigenvalues."""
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
