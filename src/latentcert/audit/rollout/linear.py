"""Refits rollout's linear dynamics, on windows of frames in the fitted coordinates, and rolls them out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings, close
from latentcert.audit.forest import Forest, Walks, spread_evenly
from latentcert.audit.probes import PENALTIES, check_standardiser
from latentcert.audit.ridge import (
    Map,
    Ridge,
    Tall,
    behaves_alike,
    first_lowest,
    leeway,
    rows_of,
    small_blocks,
    spans,
    squares,
    take,
)
from latentcert.audit.state.effect import Coding, OneHot, Standardised
from latentcert.checks.arrays import Array, Floats, row_blocks

MOST_WINDOWS = 50_000
_MOST_OF_A_TREE = 64
_WIDEST, _MOST_AXES, _MOST_ROWS = 1024, 512, 2048
_EIGENVALUE_CUT = 1e-10
_DIVERGED = 1e100
_SHAKE = 1e-13


def _ends(part: Forest, frames: int) -> Array:
    """The last row of every window of that many frames, by tree and then by depth."""
    rows = np.flatnonzero(part.depth >= frames - 1)
    return rows[np.lexsort((rows, part.depth[rows], part.root[rows]))]


def _ending(part: Forest, frames: int, ends: Array) -> Walks:
    """The windows of that many frames that end in these rows."""
    return part.walks(frames - 1, roots_only=False, ends=ends)


def windows(part: Forest, frames: int, most: int = MOST_WINDOWS) -> Walks:
    """An evenly spread sample of a part's windows of that many frames."""
    ends = _ends(part, frames)
    return _ending(part, frames, ends[spread_evenly(len(ends), most)])


def starts(part: Forest, frames: int, most: int) -> Walks:
    """The windows from which rollouts start: at most 64 of each tree, and `most` in all."""
    ends = _ends(part, frames)
    trees = np.split(ends, np.flatnonzero(np.diff(part.root[ends])) + 1)
    ends = np.concatenate([tree[spread_evenly(len(tree), _MOST_OF_A_TREE)] for tree in trees])
    return _ending(part, frames, ends[spread_evenly(len(ends), most)])


def action_codes(*parts: Forest) -> list[Array]:
    """Numbers each row of each part by the action that led to it, so that equal actions have equal numbers."""
    found = [part.action.fill_null("").to_numpy() if part.inputs is None else part.inputs for part in parts]
    known: dict[object, int] = {}
    keys = ([(row + 0.0).tobytes() for row in each] if each.ndim > 1 else each for each in found)
    return [np.array([known.setdefault(key, len(known)) for key in each], np.int64) for each in keys]


def _digests(site: Array, rows: Array) -> Iterator[bytes]:
    """The SHA-256 of each of these frames."""
    # Adding zero turns -0.0 into 0.0, which it equals.
    return (hashlib.sha256(row).digest() for _, block in rows_of(site, rows).blocks() for row in block + 0.0)


def repeats(held: Forest, walks: Walks, train: Forest, site: str, history: int) -> Array:
    """Whether each start repeats a training window: the frames of its context, and all its actions."""
    contexts, known = np.unique(walks.rows[:, :history]), dict[bytes, int]()
    own = np.full(len(held.parent), -1)
    own[contexts] = [known.setdefault(digest, len(known)) for digest in _digests(held.site(site), contexts)]
    theirs = np.array([known.get(digest, -1) for digest in _digests(train.site(site), np.arange(len(train.parent)))])
    if theirs.max() < 0:
        return np.zeros(len(walks), bool)
    own_actions, their_actions = action_codes(held, train)

    def keys(frames: Array, actions: Array, rows: Array) -> list[bytes]:
        """The bytes by which each window is known: the numbers of its context's frames, and of its actions."""
        return [key.tobytes() for key in np.hstack([frames[rows[:, :history]], actions[rows[:, 1:]]])]

    wanted, ends = keys(own, own_actions, walks.rows), _ends(train, walks.length + 1)
    new = set(wanted)
    for block in row_blocks(len(ends), 8 * walks.length):
        new.difference_update(keys(theirs, their_actions, _ending(train, walks.length + 1, ends[block]).rows))
    return np.array([key not in new for key in wanted], bool)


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


@dataclass(frozen=True)
class Rolled:
    """The frames that rollouts predict, by start and step. They are zero from where a rollout diverges."""

    frames: Floats
    diverged: Array
    drift: Floats
    """How far rounding could have moved each frame: a closed loop may amplify it."""


@dataclass(frozen=True)
class Linear:
    """The checked linear dynamics: one map for each discrete action, or one for continuous actions."""

    coding: Coding
    scale: float
    size: float
    """The length of a typical frame."""
    maps: list[Map]

    def inputs(self, frames: Floats, actions: Floats) -> Floats:
        """The maps' inputs, from windows of frames and the coded actions that follow each frame."""
        given = actions[:, :-1] if isinstance(self.coding, OneHot) else actions
        return np.hstack([side_by_side(frames) / self.scale, side_by_side(given)])

    def _next(self, frames: Floats, actions: Floats) -> Floats:
        """Predicts the frame after each window."""
        inputs, found = self.inputs(frames, actions), frames[:, -1].copy()
        if not isinstance(self.coding, OneHot):
            return found + self.maps[0].displacement(inputs)
        for number in np.flatnonzero(actions[:, -1].any(axis=0)):
            chosen = actions[:, -1, number] > 0
            found[chosen] += self.maps[number].displacement(inputs[chosen])
        return found

    def roll(self, context: Floats, actions: Floats) -> Rolled:
        """Rolls the dynamics out from contexts. The coded `actions` are those within each, and then those to come."""
        count, history, width = context.shape
        steps, random = actions.shape[1] - history + 1, np.random.default_rng(0)
        plain, shaken = np.zeros((2, count, history + steps, width))
        plain[:, :history] = shaken[:, :history] = context
        for step in range(steps):
            seen = slice(step, step + history)
            noise = _SHAKE * random.standard_normal((count, history, width)) * (self.size + np.abs(plain[:, seen]))
            plain[:, step + history] = self._next(plain[:, seen], actions[:, seen])
            shaken[:, step + history] = self._next(shaken[:, seen] + noise, actions[:, seen])
        frames = plain[:, history:]
        diverged = np.logical_or.accumulate(~(np.abs(frames) < _DIVERGED).all(axis=2), axis=1)
        drift = np.where(diverged, 0.0, np.linalg.norm(frames - shaken[:, history:], axis=2))
        # By chance, one start's noise may all but cancel.
        drift += np.median(drift, axis=0) + _SHAKE * self.size
        return Rolled(np.where(diverged[..., None], 0.0, frames), diverged, drift)


def side_by_side(values: Floats) -> Floats:
    """Flattens (windows, frames, width) to one line for each window."""
    return values.reshape(len(values), values.shape[1] * values.shape[2])


@dataclass(frozen=True)
class Steps:
    """A part's windows of `history` + 1 frames, on which the dynamics are fitted or chosen."""

    part: Forest
    frames: Frames
    walks: Walks

    @classmethod
    def of(cls, part: Forest, frames: Frames, history: int) -> "Steps":
        """Takes a part's windows of `history` + 1 frames."""
        return cls(part, frames, windows(part, history + 1))

    def for_map(self, coding: Coding, number: int) -> "Steps":
        """The steps that the map with that number predicts: one discrete action's, or all."""
        if not isinstance(coding, OneHot):
            return self
        return Steps(self.part, self.frames, self.walks[coding.places(self.part, self.walks.end) == number])

    def inputs(self, linear: Linear) -> Tall:
        """The inputs of the dynamics, one row for each step."""

        def read(block: slice) -> Floats:
            """The inputs of a block of steps."""
            rows = self.walks.rows[block]
            return linear.inputs(self.frames[rows[:, :-1]], linear.coding(self.part, rows[:, 1:]))

        return Tall(len(self.walks), read(slice(0, 0)).shape[1], read)

    def displacements(self) -> Tall:
        """The change of the frame in each step."""

        def read(block: slice) -> Floats:
            """The changes in a block of steps."""
            return self.frames[self.walks.end[block]] - self.frames[self.walks.rows[block, -2]]

        return Tall(len(self.walks), self.frames.width, read)


def check_linear(cell: Cell, train: Steps, dev: Steps, size: float) -> Linear:
    """Refits the linear dynamics. Each map returned is the stored one if it agrees, and else the refit."""
    fitted, here = cell.bundle("fitted"), cell.about("fitted")
    coding, before = _check_coding(cell, train), train.frames.windows(train.walks.rows[:, -2:-1])
    scale = Near(np.sqrt(before.mean_square(before.mean()) / before.width), 1e-13 * size)
    # Frames that are all alike may have a scale of mere rounding, or else of 0, which counts as 1.
    stored = fitted.facts["scale"]
    same = stored > 0 and (agrees(stored, scale) or (stored == 1 and agrees(0.0, scale)))
    here.require(same, f"the scale is {stored}, recomputed as {scale or 1.0}")
    linear = Linear(coding, stored if same else scale or 1.0, size, [])
    count, penalties = len(coding.names) if isinstance(coding, OneHot) else 1, fitted.facts["map_penalties"]
    if len(penalties) != count or len(fitted.under("map")) != 4 * count:
        raise here.fatal(f"does not hold the {count} maps that the method fits")
    for number, penalty in enumerate(penalties):
        known, held = train.for_map(coding, number), dev.for_map(coding, number)
        arrays, about = fitted.under(f"map/{number}"), here.about(f"map {number}")
        with about.verifying("Maps refitted from train, with their selection on dev: {}."):
            stored_map = Map(arrays["centre"], arrays["left"], arrays["right"], arrays["bias"])
            linear.maps.append(_settle_map(linear, known, held, stored_map, penalty, about))
    return linear


def _check_coding(cell: Cell, train: Steps) -> Coding:
    """Checks the stored actions, or their standardiser, against train, and returns their coding."""
    fitted, here, part = cell.bundle("fitted"), cell.about("fitted"), train.part
    if part.inputs is None:
        names = part.action.gather(train.walks.end).unique().sort().to_list()
        here.equal("the list of actions", fitted.facts["actions"], names)
        return OneHot(names)
    components = sorted(name for name in part.table.columns if name.startswith("action_"))
    here.equal("the list of the actions' components", fitted.facts["actions"], components)
    check_standardiser("actions", part.inputs[train.walks.end], fitted.arrays, here)
    return Standardised(fitted.arrays["actions/mean"], fitted.arrays["actions/gain"])


def _settle_map(linear: Linear, train: Steps, dev: Steps, stored: Map, penalty: float, here: Findings) -> Map:
    """Checks one stored map and its penalty. Returns it if it agrees with the refit, and else the refit."""
    span = spans(train.inputs(linear))
    ridge = cache(lambda trial: Ridge(span(trial), train.displacements()))
    allowed, wanted = [1e-3], dev.displacements()
    if moved := wanted.rows and wanted.mean_square():
        errors = cache(lambda trial: np.sqrt(_mean_squares(ridge(trial), dev.inputs(linear), wanted) / moved))
        # The specification fixes these errors only to about 1e-7.
        slack = 1e-7 * (1 + errors(0)) + 1e-13 * linear.size / np.sqrt(moved)
        allowed = [PENALTIES[place] for place in first_lowest(errors(0), slack)]
        if penalty not in allowed:
            allowed = [PENALTIES[place] for place in first_lowest(errors(0), slack + leeway(errors))]
    if not here.require(penalty in allowed, f"has the penalty {penalty}, but dev selects {allowed[0]}"):
        return _map(ridge(0), allowed[0])
    mine = cache(lambda trial: _map(ridge(trial), penalty))
    same = (stored.centre.shape, stored.bias.shape) == (mine(0).centre.shape, mine(0).bias.shape) and behaves_alike(
        stored.displacement, lambda trial: mine(trial).displacement, span(0), 1.0, linear.size, here
    )
    return stored if here.require(same, "does not behave as its refit on train does") else mine(0)


def _map(ridge: Ridge, penalty: float) -> Map:
    """A ridge regression's affine map at that penalty."""
    return Map(ridge.span.mean, ridge.span.axes, ridge.weights(penalty), ridge.intercept)


def _mean_squares(ridge: Ridge, inputs: Tall, wanted: Tall) -> Floats:
    """A regression's mean squared error on held-out steps, for each penalty."""
    total = np.zeros(len(PENALTIES))
    for rows, block in inputs.blocks():
        coordinates, target = ridge.span.coordinates(block), wanted.read(rows) - ridge.intercept
        total += [squares(ridge.predict(coordinates, penalty) - target).sum() for penalty in PENALTIES]
    return total / inputs.rows
