"""The actions that a planner may take. In a plan, a label is its index, and numbers have a last axis of components."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.inputs.forest import Forest
from latentcert.trajectories.transitions import actions_at

_MOST_CHOICES, _LEAST_USES, _MARGIN = 64, 10, 0.05


@dataclass(frozen=True)
class ActionSet:
    """Some labels, or else a box of numbers."""

    labels: tuple[str, ...] = ()
    low: Floats = field(default_factory=lambda: np.zeros(0))
    high: Floats = field(default_factory=lambda: np.zeros(0))
    levels: Mapping[int, Floats] = field(default_factory=dict)
    """For each component that is always a whole number, the sorted values that it may take."""
    choices: Floats | None = None
    """(choices, components): the only numbers that may be taken, if a log has just a few, such as one-hot ones."""

    @classmethod
    def of_log(cls, train: Forest) -> Self:
        """The labels that a log takes, or the box that its numbers span."""
        if train.inputs is None:
            return cls(train.action_names)
        taken = train.inputs[train.parent >= 0]
        levels = {place: np.unique(each) for place, each in enumerate(taken.T) if (each == np.round(each)).all()}
        distinct = np.unique(taken, axis=0)
        is_choice = len(distinct) <= min(_MOST_CHOICES, len(taken) // _LEAST_USES)
        return cls((), taken.min(axis=0), taken.max(axis=0), levels, distinct if is_choice else None)

    def allowed(self, actions: Array) -> Array:
        """The nearest actions within the set."""
        if self.labels:
            return actions
        if self.choices is not None:
            known = self.features(self.choices)
            return self.choices[(2 * self.features(actions) @ known.T - np.square(known).sum(axis=1)).argmax(axis=-1)]
        actions = np.clip(actions, self.low, self.high)
        for place, levels in self.levels.items():
            actions[..., place] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, actions[..., place])]
        return actions

    def strays(self, actions: Array) -> Array:
        """Which actions lie clearly outside the set."""
        if self.labels:
            return np.zeros(actions.shape, bool)
        return (np.abs(actions - self.allowed(actions)) > _MARGIN * (self.high - self.low) + 1e-6).any(axis=-1)

    def drawn(self, rng: np.random.Generator, *shape: int) -> Array:
        """Actions drawn evenly from the set."""
        if self.labels:
            return rng.integers(len(self.labels), size=shape)
        return self.allowed(rng.uniform(self.low, self.high, (*shape, len(self.low))))

    def idle(self, rng: np.random.Generator, *shape: int) -> Array:
        """Doing nothing: zeros, or the middle of a range that lacks zero. Where no choice is idle, any is."""
        if self.labels or (self.choices is not None and self.choices.any(axis=1).all()):
            return self.drawn(rng, *shape)
        rest = np.where((self.low <= 0) & (self.high >= 0), 0.0, (self.low + self.high) / 2)
        return self.allowed(np.tile(rest, (*shape, 1)))

    def features(self, actions: Array) -> Array:
        """Actions as a network's inputs: one-hot, or each component scaled to run from −1 to 1."""
        if self.labels:
            return (actions[..., None] == np.arange(len(self.labels))).astype(np.float32)
        span = np.where(self.high > self.low, self.high - self.low, 1.0)
        return ((2 * actions - (self.low + self.high)) / span).astype(np.float32)

    def logged(self, forest: Forest, rows: Array) -> Array:
        """The actions that led to these rows. A label that is not in the set is −1."""
        return forest.action_codes(self.labels)[rows] if self.labels else actions_at(forest, rows)

    def as_stored(self, actions: Array) -> Array:
        """Actions as a table of observations has them: the labels' text, or the numbers."""
        return np.array(self.labels)[actions] if self.labels else actions
