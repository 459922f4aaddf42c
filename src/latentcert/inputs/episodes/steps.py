"""Predicting a log's ordinary steps by a robust linear fit, so that its jumps stand out."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from latentcert.checks.arrays import LARGEST_VALUE, Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced, stream

MOST_VARIABLES = 24
"""The most columns that are searched."""
COMPARED_JUMPS = 300
FAR, ODD = 6.0, 3.0
"""In units of an ordinary step's miss: the least miss of a jump, and that of a step which is out of the ordinary."""
SAME_PLACE = 0.02
"""The share of a variable's spread that counts as no distance."""

_FITTED_STEPS, _LEAST_STEPS, _MOST_FEATURES, _COMPARED_STARTS = 4_000, 30, 200, 20
_ORDINARY = 0.7
"""The share of the steps that are taken to be no jump."""
_LEAST_JUMP, _LARGEST_BAR = 0.25, 1.25
"""In units of a variable's spread: the least jump, and the highest bar that a reset may still clear."""


def unexplained_share(values: Array, actions: Array, first: Array) -> float:
    """How much of an ordinary step a linear fit on its start and action misses. The arguments are `Steps.of`'s."""
    frames, ends = standardised(values), np.flatnonzero(~first)
    ends = ends[evenly_spaced(len(ends), _FITTED_STEPS)]
    if not frames.size or not len(ends):
        return 1.0
    missed = np.quantile(misses(frames, actions, ends)[0], _ORDINARY)
    return float(missed / max(np.square(frames[ends] - frames[ends - 1]).sum(1).mean(), 1e-30))


def misses(frames: Array, actions: Array, fitted: Array, *others: Array) -> list[Floats]:
    """The squared misses of a linear fit on the steps that end at the rows `fitted`: of those, and of any others."""
    fit = _Fit.of(frames, actions, fitted)
    return [np.square(frames[ends] - fit(ends)).sum(axis=1) for ends in (fitted, *others)]


def standardised(values: Array) -> Array:
    """Some columns that vary, each less its median and over a spread that outliers do not sway."""
    sample = np.asarray(values[evenly_spaced(len(values), 5 * _FITTED_STEPS)], np.float64)
    sample = np.clip(sample, -LARGEST_VALUE, LARGEST_VALUE)  # Larger ones are refused later, by their place.
    low, middle, high = np.quantile(sample, [0.05, 0.5, 0.95], axis=0)
    spread = np.where(high > low, (high - low) / 3.3, sample.std(axis=0))
    kept = np.flatnonzero(spread > 1e-9 * np.abs(middle))
    kept = kept[evenly_spaced(len(kept), MOST_VARIABLES)]
    with np.errstate(over="ignore"):
        return np.clip((values[:, kept] - middle[kept]) / spread[kept], -1e6, 1e6).astype(np.float32)


def coded(actions: Array, rows: Array, sample: Array) -> Floats:
    """The actions of some rows as numbers: labels one-hot, and components standardised as in the rows `sample`."""
    if actions.ndim == 1:
        return (actions[rows, None] == np.unique(actions[sample])).astype(np.float64)
    spread = actions[sample].std(axis=0)
    return (actions[rows] - actions[sample].mean(axis=0)) / np.where(spread > 0, spread, 1.0)


@dataclass(frozen=True)
class _Fit:
    """A linear prediction of each frame from the frame and the action before it, fitted on the ordinary steps."""

    frames: Array
    actions: Array
    sample: Array
    weights: Floats = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, frames: Array, actions: Array, sample: Array) -> Self:
        """Fit on the steps that end at the rows `sample`, again and again leaving out those that fit far worse."""
        fit = cls(frames, actions, sample)
        features, change = fit._features(sample), frames[sample] - frames[sample - 1]
        missed = change
        for _ in range(4):
            size = np.square(missed / (np.quantile(np.abs(missed), _ORDINARY, axis=0) + SAME_PLACE)).sum(axis=1)
            kept = size <= ODD**2 * np.quantile(size, _ORDINARY)
            gram = features[kept].T @ features[kept]
            weights = np.linalg.solve(
                gram + 1e-6 * (np.diag(gram) + 1) * np.eye(len(gram)), features[kept].T @ change[kept]
            )
            missed = change - features @ weights
        return replace(fit, weights=weights)

    def __call__(self, ends: Array) -> Array:
        """The frames that are predicted for these rows."""
        predicted = self.frames[ends - 1]
        for block in row_blocks(len(ends), 4 * len(self.weights)):
            predicted[block] += self._features(ends[block]) @ self.weights
        return predicted

    def _features(self, ends: Array) -> Floats:
        """The start and the action of each step, and their products where there are steps enough to fit those."""
        start, action = self.frames[ends - 1], coded(self.actions, ends, self.sample)
        columns = [np.ones((len(ends), 1)), start, action]
        if start.shape[1] * action.shape[1] <= min(_MOST_FEATURES, len(self.sample) // 20):
            columns.append((start[:, :, None] * action[:, None]).reshape(len(ends), -1))
        return np.hstack(columns)


@dataclass(frozen=True)
class Steps:
    """A log's steps, each with a prediction of where it ends. Frames are in units of each variable's spread."""

    frames: Array
    actions: Array
    first: Array
    ends: Array
    """The row at which each step ends."""
    predicted: Array
    usual: Floats
    """For each variable, the miss that ordinary steps stay under."""

    @classmethod
    def of(cls, values: Array, actions: Array, first: Array) -> Self | None:
        """Predict each step of a log whose episodes stand end to end. None if it is too short, or nothing varies.

        `values` is (rows, variables). `actions` has the one that led to each row: a whole-numbered code for a label,
        or a row of numbers. `first` marks the rows that are known to start an episode.
        """
        ends = np.flatnonzero(~first)
        if len(ends) < _LEAST_STEPS or not (frames := standardised(values)).size:
            return None
        predicted = _Fit.of(frames, actions, ends[evenly_spaced(len(ends), _FITTED_STEPS)])(ends)
        usual = np.quantile(np.abs(frames[ends] - predicted), _ORDINARY, axis=0)
        return cls(frames, actions, first, ends, predicted, usual)

    def in_telling_variables(self) -> Self | None:
        """The steps in those variables that are foreseen well enough for a reset to stand out, if there are any."""
        kept = (FAR * self.usual < _LARGEST_BAR) & (self.frames[self.ends] != self.frames[self.ends - 1]).any(axis=0)
        narrowed = replace(self, frames=self.frames[:, kept], predicted=self.predicted[:, kept], usual=self.usual[kept])
        return narrowed if kept.any() else None

    def return_to_a_start(self) -> Array:
        """Which steps surprise by ending far nearer to a known start than frames otherwise come."""
        starts = self.frames[self.first][evenly_spaced(int(self.first.sum()), _COMPARED_STARTS)]
        blocks = row_blocks(len(self.ends), len(starts) + starts.shape[1])
        near = np.concatenate([cdist(self.frames[self.ends[block]], starts).min(axis=1) for block in blocks])
        miss = np.linalg.norm(self.surprise, axis=1)
        return (near < np.minimum(miss, np.median(near)) / 2) & (miss > np.quantile(miss, _ORDINARY) + _LEAST_JUMP)

    @property
    def bar(self) -> Floats:
        """For each variable, the surprise from which it has jumped."""
        return np.maximum(FAR * self.usual, _LEAST_JUMP)

    @property
    def floor(self) -> Floats:
        """For each variable, the least surprise that ordinary steps do not give."""
        return FAR * self.usual + SAME_PLACE / 10

    @cached_property
    def surprise(self) -> Array:
        """(steps, variables): how surprising each step's end is."""
        return self.surprise_of(self.frames[self.ends], np.arange(len(self.ends)))

    def surprise_of(self, landings: Array, steps: Array) -> Array:
        """How far each of these ends would be from its step's start or from the prediction, whichever is nearer."""
        starts = self.frames[self.ends[steps] - 1]
        return np.minimum(np.abs(landings - self.predicted[steps]), np.abs(landings - starts))

    @staticmethod
    def are_jumps(surprise: Array, bar: Floats) -> Array:
        """Which steps pass the bar in most variables."""
        return (surprise > bar).mean(axis=1) > 0.5

    @cached_property
    def is_jump(self) -> Array:
        """Which steps are jumps."""
        return self.are_jumps(self.surprise, self.bar)

    def without(self, resets: Array) -> Self:
        """The steps that are left once these are known to be resets."""
        first = self.first.copy()
        first[self.ends[resets]] = True
        return replace(
            self, first=first, ends=np.delete(self.ends, resets), predicted=np.delete(self.predicted, resets, 0)
        )

    def unexplained(self) -> Array:
        """The jumps that are neither into or out of one bad row, nor the usual outcome of their action."""
        is_jump, rows = self.is_jump, self.ends[self.is_jump]
        jumps = np.flatnonzero(is_jump)[~np.isin(rows - 1, rows) & ~np.isin(rows + 1, rows)]
        if self.actions.ndim == 1:
            labels = np.unique(self.actions[self.ends], return_inverse=True)[1]
            return jumps[(np.bincount(labels, is_jump) / np.bincount(labels))[labels[jumps]] < 0.5]
        tried = jumps[evenly_spaced(len(jumps), COMPARED_JUMPS)]
        # Loggers put zeros where no action was taken.
        if len(tried) and self.actions[self.ends[tried]].any():
            return jumps if self.jumping_neighbours(tried, with_start=False) < 0.5 else jumps[:0]
        return jumps

    def jumping_neighbours(self, steps: Array, with_start: bool) -> float:
        """The share of jumps among the steps nearest to these in their action, and perhaps in their start."""
        others = stream(0, "neighbours").permutation(len(self.ends))[: 2 * _FITTED_STEPS]
        rows = self.ends[np.r_[steps, others]]
        points = np.hstack([coded(self.actions, rows, rows), *([self.frames[rows - 1]] if with_start else [])])
        distances = np.where(steps[:, None] == others, np.inf, cdist(points[: len(steps)], points[len(steps) :]))
        # Of steps that tie, argmin takes the first, and they stand in random order.
        return float(self.is_jump[others[distances.argmin(axis=1)]].mean())
