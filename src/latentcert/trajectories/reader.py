"""The reader of states from representations: a linear probe, and a flexible learner where a line does clearly worse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.trajectories.learner import GROUPS, HELD, Inputs, Learner
from latentcert.trajectories.probes import LARGEST_LOSS, STURDIER, about_as_good
from latentcert.trajectories.space import Space, per_variable

MOST_ROWS = 3_000
"""The most training rows that the flexible part is fitted on."""

_COMPONENTS, _LEADING = 48, 8
_LANDMARKS = 300
_MATTERS, _GLITCH = 0.01, 6.0
_CLEARLY_BETTER, _STILL_LEARNING = 0.85, 0.04


@dataclass(frozen=True)
class Reader:
    """Reads the columns of a `Space` from representations (n, width)."""

    space: Space
    linear: Callable[[Floats], Floats]
    """Reads encoded states, by a linear probe or the user's readout."""
    centre: Floats
    axes: Floats
    """The representations' leading principal axes, scaled so that their scores have a total variance of 1."""
    learner: Learner
    """Predicts what the linear reading gets wrong."""

    @classmethod
    def of(
        cls,
        space: Space,
        linear: Callable[[Floats], Floats],
        rows: Floats,
        truth: Floats,
        units: Array,
        steps: Floats | None,
        predicted: Callable[[], tuple[Floats, Floats]] | None = None,
    ) -> Self:
        """Fit on training `rows` and their encoded states.

        `steps` are encoded states before and after some steps, beside which a misreading matters or does not. With
        None, the linear reading is kept as it is. `predicted` gives some of a model's frames, with the true states.
        """
        from sklearn.utils.extmath import randomized_svd  # It takes a second to import.

        centre = rows.mean(axis=0)
        _, sizes, axes = randomized_svd(rows - centre, min(_COMPONENTS, *rows.shape), n_iter=2, random_state=0)
        kept = sizes > 1e-3 * sizes[0]
        axes = axes[kept].T * np.sqrt(len(rows)) / (np.linalg.norm(sizes) or 1.0)
        reader = cls(space, linear, centre, axes, Learner(space.owner))
        if steps is None:
            return reader
        learner, before, after = reader._corrected(rows, truth, units, _MATTERS * _usual_step(space, steps))
        useful = after < _CLEARLY_BETTER * before
        # A small correction may lean on faint directions, in which a model's slightest error would be magnified.
        if predicted and (optional := useful & about_as_good(before, after + STURDIER)).any():
            sample = predicted()
            flexible, plain = (each._losses(*sample) for each in (replace(reader, learner=learner), reader))
            useful &= ~(optional & (before + plain < after + flexible))
        return replace(reader, learner=learner.only(useful))

    def _corrected(self, rows: Floats, truth: Floats, units: Array, matters: Floats) -> tuple[Learner, Floats, Floats]:
        """A learner of the linear reading's errors where they exceed what `matters`, and those before and after it."""
        space, inputs, groups = self.space, self._inputs(rows), np.unique(units, return_inverse=True)[1] % GROUPS
        errors = space.embed(truth) - inputs.own

        def size(values: Floats) -> Floats:
            """Each variable's mean square."""
            return per_variable(np.square(values).mean(axis=0), space.owner)

        # A glitch must not bend the fit. So the largest errors are cut, and then only what a first fit leaves of them.
        targets = np.clip(errors, *np.quantile(errors, [0.005, 0.995], axis=0))
        wanted = size(targets) > matters
        labels = bool(space.is_label[wanted[space.owner]].any())
        fit = partial(Learner.of, owner=space.owner, units=units, groups=groups, wanted=wanted, landmarks=_LANDMARKS)
        learner = fit(inputs, targets, trees=labels, network=True)
        read = learner(inputs, groups)
        bound = _GLITCH * np.quantile(np.abs(errors - read), 0.95, axis=0)
        cleaned = np.where(space.is_label, targets, read + np.clip(errors - read, -bound, bound))
        if (wanted & (size(cleaned - targets) > np.maximum(matters, size(cleaned - read) / 4))).any():
            learner = fit(inputs, cleaned, trees=labels, network=True)
            read = learner(inputs, groups)
        return learner, size(cleaned), size(cleaned - read)

    def _losses(self, rows: Floats, truth: Floats) -> Floats:
        """Each variable's mean squared misreading of these rows, with wild ones capped."""
        losses = per_variable(np.square(self(rows) - self.space.embed(truth)), self.space.owner)
        return np.minimum(losses, LARGEST_LOSS).sum(axis=0) / max(len(rows), 1)

    def __call__(self, h: Floats) -> Floats:
        """Read the state's columns from each row."""
        read = np.empty((len(h), len(self.space.owner)))
        is_label = self.space.is_label
        for block in row_blocks(len(h), max(h.shape[1], 4 * _LANDMARKS)):
            if not self.learner.terms:
                read[block] = self.space.embed(self.linear(h[block]))
                continue
            inputs = self._inputs(h[block])
            soft = inputs.own + self.learner(inputs, np.full(len(inputs.own), HELD))
            read[block] = (
                np.where(is_label, self.space.embed(self.space.nearest(soft)), soft) if is_label.any() else soft
            )
        return read

    @property
    def unfinished(self) -> Array:
        """Which variables would be read clearly better with more data, so that a poor reading may be our fault."""
        return self.learner.growth > _STILL_LEARNING

    @property
    def flexible(self) -> Array:
        """Which variables are read by more than the linear probe."""
        weights = sum((term.weights for term in self.learner.terms), np.zeros(len(self.space.owner)))
        return per_variable(weights, self.space.owner) > 0

    def leading(self, h: Floats) -> Floats:
        """The first few principal components of each row, which may hold what the logged state leaves out."""
        return (h - self.centre) @ self.axes[:, :_LEADING]

    def _inputs(self, h: Floats) -> Inputs:
        """What the flexible learner is shown: the linear reading, and the principal components."""
        read, scores = self.space.embed(self.linear(h)), (h - self.centre) @ self.axes
        return Inputs(read, np.hstack([read, scores]), (read, scores))


def _usual_step(space: Space, steps: Floats) -> Floats:
    """Each variable's mean squared change in these steps, without the rare jumps of glitches. 1 if it is still."""
    squares = per_variable(np.square(np.diff(space.embed(steps), axis=1)[:, 0]), space.owner)
    usual = np.minimum(squares, np.quantile(squares, 0.98, axis=0)).mean(axis=0)
    return np.select([usual > 0, squares.any(axis=0)], [usual, squares.mean(axis=0)], 1.0)
