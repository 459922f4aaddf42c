"""The cross-entropy method, for many problems at once, over continuous or discrete actions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import stream
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.settings import PlanningProtocol

Costs = Callable[[Array], Floats]
"""Plans (problems, candidates, steps, ...) → their costs (problems, candidates)."""

_FIRST_SPREAD = 0.3
"""The SD of the first candidates, as a share of each component's range."""
_PERSISTENCE = 0.6
"""The correlation between a candidate's successive draws. Independent ones would cancel, and go nowhere."""
_KEPT_CHANCE = 0.2


@dataclass(frozen=True)
class CrossEntropy:
    """A search for plans of low cost. Its random numbers depend only on the seed, the problem and the time."""

    actions: ActionSet
    protocol: PlanningProtocol
    seed: int

    def __call__(self, costs: Costs, guess: Array, rows: Array, time: int) -> tuple[Array, Array]:
        """The best plan found for each of the problems `rows`, and whether any of its costs was NaN.

        The search starts from the plans `guess`, (problems, steps, ...), and never does worse than those.
        """
        actions, each = self.actions, np.arange(len(rows))[:, None]
        best, lost = guess, np.zeros(len(rows), bool)
        chances = np.full((*guess.shape[:2], len(actions.labels)), 1 / max(len(actions.labels), 1))
        mean, spread = guess[:, None], _FIRST_SPREAD * (actions.high - actions.low)
        for iteration in range(self.protocol.iterations):
            noise = self._noise(rows, time, iteration, guess.shape[1])
            if actions.labels:
                plans = (scipy.special.ndtr(noise) > chances.cumsum(axis=2)[:, None, :, :-1]).sum(axis=3)
            else:
                noise[:, 1] = 0  # The mean is itself a candidate.
                plans = actions.allowed(mean + spread * noise)
            plans[:, 0] = best
            cost = costs(plans)
            lost |= np.isnan(cost).any(axis=1)
            elites = plans[each, np.argsort(cost, axis=1, kind="stable")[:, : self.protocol.elites]]
            best = elites[:, 0]
            if actions.labels:
                chances = _KEPT_CHANCE * chances + (1 - _KEPT_CHANCE) * actions.features(elites).mean(axis=1)
            else:
                mean, spread = elites.mean(axis=1, keepdims=True), elites.std(axis=1, keepdims=True)
        return best, lost

    def _noise(self, rows: Array, time: int, iteration: int, steps: int) -> Array:
        """Standard normal numbers (problems, candidates, steps, components) that persist from step to step."""
        shape = rows.max() + 1, self.protocol.candidates, max(len(self.actions.low), 1), steps
        fresh = stream(self.seed, "plans", time, iteration).standard_normal(shape, np.float32)[rows]
        smoothing = np.linalg.cholesky(scipy.linalg.toeplitz(_PERSISTENCE ** np.arange(steps))).astype(np.float32)
        return (fresh.reshape(-1, steps) @ smoothing.T).reshape(fresh.shape).swapaxes(2, 3)
