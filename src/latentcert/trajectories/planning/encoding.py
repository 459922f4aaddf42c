"""A stand-in for the encoder: a fit from states to frames, a linear memory for what that leaves, and real noise."""

from dataclasses import dataclass

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.inputs.forest import Forest, roots_and_depths
from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.network import Network
from latentcert.trajectories.planning.stand_in import state_columns_at
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.space import Space


@dataclass(frozen=True)
class FittedEncoder:
    """The frames' coordinates as a function of the state, plus a *residual*."""

    space: Space
    actions: ActionSet
    frames: Frames
    site: str
    network: Network
    memory: Network | None = None
    """Foretells a residual from the one before and the step between. It serves stacked and recurrent frames."""

    def __call__(self, states: Array) -> Array:
        """The frames (n, width) of these states, with no residual."""
        return self.frames.decode(self.network(states))

    def logged(self, forest: Forest, rows: Array) -> tuple[Floats, Floats]:
        """The true states at these rows, and the residuals of their real frames."""
        states = state_columns_at(self.space, forest, rows)
        return states, Coordinates(self.frames, forest.at(self.site), rows)[rows] - self.network(states)

    def memory_inputs(self, residuals: Array, change: Array, actions: Array) -> Array:
        """What the memory is shown of a step: the residual before it, the state's change, and the action."""
        return np.hstack([residuals, change, self.actions.features(actions)])

    def logged_steps(self, forest: Forest, rows: Array) -> tuple[Array, Floats]:
        """The memory's inputs and its targets for the logged steps that lead to these rows."""
        (before, earlier), (after, later) = (self.logged(forest, each) for each in (forest.parent[rows], rows))
        return self.memory_inputs(earlier, after - before, self.actions.logged(forest, rows)), later


class Residuals:
    """The residuals of some problems under way, which begin as those of their real starts.

    Each step adds what the memory could not foretell of the next step of the problem's own episode. So noise keeps its
    size, a nuisance that lasts stays as it is in the goal's frame, and the logged actions give the logged frames.
    """

    def __init__(self, encoder: FittedEncoder, forest: Forest, starts: Array) -> None:
        assert encoder.memory is not None
        self._encoder, self._memory, self._forest = encoder, encoder.memory, forest
        self._now = encoder.logged(forest, starts)[1]
        roots, depths = roots_and_depths(forest.parent)
        self._ordered = np.lexsort((depths, roots))
        first, last = (np.searchsorted(roots[self._ordered], roots[starts], side) for side in ("left", "right"))
        # An episode's steps lie after its root. Past its end, they come again from its beginning.
        self._first, self._steps = first + 1, last - first - 1
        self._start = np.argsort(self._ordered)[starts] - self._first

    def advance(self, rows: Array, time: int, change: Array, actions: Array) -> Array:
        """Take these problems through the step that leads to `time`, and return what it adds to their frames."""
        encoder, logged = (
            self._encoder,
            self._ordered[self._first[rows] + (self._start[rows] + time) % self._steps[rows]],
        )
        inputs, real = encoder.logged_steps(self._forest, logged)
        apart = self._memory(encoder.memory_inputs(self._now[rows], change, actions)) - self._memory(inputs)
        self._now[rows] = real + apart
        # A wide frame's real remainder, outside the coordinates, is kept too.
        fitted = encoder.network(state_columns_at(encoder.space, self._forest, logged))
        return self._forest.at(encoder.site)[logged] - encoder.frames.decode(fitted - apart)

    def foresee(self, rows: Array, changes: Array, plans: Array) -> Array:
        """The residuals (n, steps, components) that the memory foretells for the steps of plans from these problems."""
        residuals = [self._now[rows]]
        for change, actions in zip(changes.swapaxes(0, 1), plans.swapaxes(0, 1), strict=True):
            residuals.append(self._memory(self._encoder.memory_inputs(residuals[-1], change, actions)))
        return np.stack(residuals[1:], axis=1)

    def in_frames(self, residuals: Array) -> Array:
        """What residuals (..., components) add to frames (..., width)."""
        axes = self._encoder.frames.axes
        return residuals if axes is None else residuals @ axes.T
