"""Linear dynamics: ridge regression of the next displacement on a window's frames and actions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.dynamics.actions import ActionCode
from latentcert.dynamics.forest import Forest
from latentcert.numerics.ridge import PENALTIES, PENALTY_WITHOUT_DEV, Affine, Ridge, first_best
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.rollout.frames import Coordinates
from latentcert.schema.base import Array, Floats


@dataclass(frozen=True)
class Steps:
    """Windows of one part, each with one frame more than the history."""

    forest: Forest
    coordinates: Coordinates
    windows: Array


@dataclass(frozen=True)
class LinearDynamics:
    scale: float
    """The RMS of the frames about their mean, for each coordinate. It puts them on a par with the actions."""
    maps: list[Affine]
    """One for each discrete action, or one for continuous actions."""
    penalties: list[float]
    discrete: bool

    @classmethod
    def fit(cls, code: ActionCode, train: Steps, dev: Steps) -> Self:
        starts = train.coordinates.side_by_side(train.windows[:, -2:-1])
        scale = float(np.sqrt(starts.scatter(starts.mean()) / starts.width)) or 1.0
        dynamics = cls(scale, [], [], code.standardiser is None)
        for fitting, choosing in zip(dynamics._by_map(code, train), dynamics._by_map(code, dev), strict=True):
            ridge = Ridge.of(Spectrum.of(fitting[0]), fitting[1])
            dynamics.penalties.append(_best_penalty(ridge, *choosing))
            dynamics.maps.append(ridge.fit(dynamics.penalties[-1]))
        return dynamics

    def _features(self, frames: Floats, actions: Floats) -> Floats:
        """frames (n, history, components), actions (n, history, columns). A discrete last action picks the map."""
        actions = actions[:, :-1] if self.discrete else actions
        return np.hstack([frames.reshape(len(frames), -1) / self.scale, actions.reshape(len(frames), -1)])

    def _by_map(self, code: ActionCode, steps: Steps) -> list[tuple[Matrix, Matrix]]:
        """Each map's features and displacements."""
        forest, at, frames = steps.forest, steps.coordinates, steps.windows.shape[1] - 1
        width = frames * at.width + (frames - self.discrete) * len(code.names)

        def matrices(rows: Array) -> tuple[Matrix, Matrix]:
            return (
                Matrix(len(rows), width, lambda b: self._features(at[rows[b, :-1]], code(forest, rows[b, 1:]))),
                Matrix(len(rows), at.width, lambda b: at[rows[b, -1]] - at[rows[b, -2]]),
            )

        if not self.discrete:
            return [matrices(steps.windows)]
        last = forest.action_codes(tuple(code.names))[steps.windows[:, -1]]
        return [matrices(steps.windows[last == index]) for index in range(len(code.names))]

    def roll(self, context: Floats, actions: Floats) -> Floats:
        """context (n, history, components), actions (n, history − 1 + k, columns) → (n, k, components)

        A discrete action with no map leaves the frame as it is.
        """
        history, steps = context.shape[1], actions.shape[1] - context.shape[1] + 1
        frames = np.concatenate([context, np.empty((len(context), steps, context.shape[2]))], axis=1)
        for step in range(steps):
            features = self._features(frames[:, step : step + history], actions[:, step : step + history])
            following = frames[:, step + history]
            following[:] = frames[:, step + history - 1]
            for index, fitted in enumerate(self.maps):
                rows = actions[:, step + history - 1, index] > 0 if self.discrete else slice(None)
                following[rows] += fitted(features[rows])
        return frames[:, history:]


def _best_penalty(ridge: Ridge, features: Matrix, moved: Matrix) -> float:
    missed, total = np.zeros(len(PENALTIES)), 0.0
    for block in features.slices():
        targets = moved.read(block)
        missed += ridge.squared_errors(features.read(block), targets, PENALTIES, [None]).sum(axis=(1, 2))
        total += float(np.square(targets).sum())
    return PENALTIES[first_best(np.sqrt(missed / total))[0]] if total else PENALTY_WITHOUT_DEV
