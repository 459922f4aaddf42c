"""The logging policy: how much of each action its past leaves open, and what else might have been done."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import stream
from latentcert.trajectories.learner import HELD, Inputs, Learner, twins, twins_agree
from latentcert.trajectories.transitions import LAGS

_LEAST_SURPRISE, _MUCH_LEFT = 1e-4, 0.05
_STILL_LEARNING, _PARTED, _ON_BORDERS = 0.2, 0.25, 2


@dataclass(frozen=True)
class Policy:
    """What a learner makes of the coded actions of some windows. Every array is (starts, horizon, columns)."""

    surprises: Floats
    """Each action less what the state and the actions before it foretold."""
    others: Floats
    """Other actions that the policy might have taken, as smooth as the log's."""
    other_surprises: Floats
    overlap: float
    """The share of the actions' variance that is shown to be chance, and so can measure their effect."""
    follows_state: bool
    """Whether actions depend on the state, so that later ones tell how the world's noise fell."""

    @classmethod
    def of(
        cls, actions: Floats, states: Floats, valid: Array, discrete: bool, units: Array, groups: Array, seed: int
    ) -> Self:
        """Learn the policy on the open windows' first steps.

        `actions` are coded, (starts, LAGS + horizon, columns), with those before each start first. `states` are what
        was known at each step, (starts, horizon, columns), of which the first half of the columns is the reading.
        """
        (count, horizon, _), width = states.shape, actions.shape[2]
        # An episode's first action has no past to be foretold from, so it would look like chance under any policy.
        has_past = actions[:, LAGS - 1].any(axis=1)
        groups = np.where(has_past | (has_past.mean() < 0.5), groups, HELD)
        is_open = groups != HELD
        taken, owner = actions[:, LAGS:], np.zeros(width, np.int64) if discrete else np.arange(width)
        lags = np.stack([actions[:, step : step + LAGS].reshape(count, -1) for step in range(horizon)], axis=1)

        def inputs(steps: slice) -> Inputs:
            """What was known before the actions of these steps."""
            before, known = (each[:, steps].reshape(-1, each.shape[2]) for each in (lags, states))
            read, last = known[:, : known.shape[1] // 2], before[:, -width:]
            return Inputs(0 * last, np.hstack([before, known]), (read, np.hstack([read, last])))

        mean = taken[is_open, 0].mean(axis=0)
        learner = Learner.of(inputs(slice(1)), taken[:, 0] - mean, owner, units, groups, network=True)
        expected = mean + learner(inputs(slice(None)), np.repeat(groups, horizon)).reshape(taken.shape)
        surprises = taken - expected
        variance, left = taken[is_open, 0].var(axis=0), np.square(surprises[is_open, 0]).mean(axis=0)
        spread, chance = np.bincount(owner, variance), learner.growth < _STILL_LEARNING
        chance &= (spread > 0) & (np.bincount(owner, left) > _LEAST_SURPRISE * spread)
        # Surprises are fresh at each step, so two steps of one episode are as good a pair as any.
        known, steps = inputs(slice(1)).local[-1][is_open], np.arange(is_open.sum())
        if discrete:
            # Chance parts the nearest pairs as often as any. A rule leaves the learner in doubt only at its borders.
            first, second = (taken[is_open, 0][each] for each in twins(known, steps))
            parted = (first != second).any(axis=1)
            chance &= parted.sum() > _ON_BORDERS and parted.mean() > _PARTED * left.sum()
        else:
            recurs = twins_agree(known, surprises[is_open, 0], owner, steps, least=0.05)
            # If one component is too intricate for the learner, what it leaves of the others proves no chance.
            chance &= ~np.where(chance, recurs, left > _MUCH_LEFT * spread).any()
        chance = chance[owner]
        overlap = float(min(1.0, left[chance].sum() / variance.sum())) if chance.any() else 0.0

        rng, alone = stream(seed, "other-actions"), _least_squares(lags[is_open, 0], taken[is_open, 0])[1]
        follows_state = bool(learner.terms) and left.sum() < 0.98 * alone
        if discrete:
            weights = np.cumsum(np.where(expected > 0.1 * mean, expected, 0) + 1e-9 * mean, axis=2)
            others = np.eye(width)[(weights < rng.random((count, horizon, 1)) * weights[..., -1:]).sum(axis=2)]
            return cls(surprises, others, others - expected, overlap, follows_state)
        # Borrowed from other steps of the log, so that they are as large as real ones and have their shape.
        borrowed = surprises[is_open, 0][rng.integers(is_open.sum(), size=(count, horizon))]
        other_surprises = np.where(chance, borrowed, surprises)
        carried = _least_squares(inputs(slice(1)).linear[is_open], taken[is_open, 0])[0][: LAGS * width]
        logged = taken[is_open][valid[is_open]]
        bounds = logged.min(axis=0), logged.max(axis=0)
        others = _continued(taken, other_surprises - surprises, carried, bounds)
        return cls(surprises, others, other_surprises, overlap, follows_state)


def _least_squares(features: Floats, targets: Floats) -> tuple[Floats, float]:
    """The weights of a barely penalised linear fit, and the total variance that it leaves."""
    x, y = features - features.mean(axis=0), targets - targets.mean(axis=0)
    weights = np.linalg.solve(x.T @ x + 1e-6 * len(x) * np.eye(x.shape[1]), x.T @ y)
    return weights, float(np.square(y - x @ weights).mean(axis=0).sum())


def _continued(taken: Floats, changes: Floats, carried: Floats, bounds: tuple[Floats, Floats]) -> Floats:
    """The actions with each surprise changed, and each change carried into later actions by the weights `carried`."""
    count, horizon, width = taken.shape
    moved = np.zeros((count, LAGS + horizon, width))
    for step in range(horizon):
        change = changes[:, step] + moved[:, step : step + LAGS].reshape(count, -1) @ carried
        moved[:, LAGS + step] = np.clip(taken[:, step] + change, *bounds) - taken[:, step]
    return taken + moved[:, LAGS:]
