"""Refits rollout's linear dynamics, on windows of frames in the fitted coordinates, and rolls them out."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings, close
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.inference import places
from latentcert.audit.probes import PENALTIES
from latentcert.audit.ridge import Map, Ridge, Tall, behaves_alike, first_lowest, leeway, spans, squares
from latentcert.audit.rollout.frames import Frames, windows
from latentcert.checks.arrays import Array, Floats

_SHAKE = 1e-13


@dataclass(frozen=True)
class Coding:
    """Actions as numbers: one-hot over the `labels`, or without any, standardised."""

    labels: list[str]
    mean: Floats
    scale: Floats

    def places(self, part: Forest, rows: Array) -> Array:
        """The place among the labels of the action that led to each row; -1 for an unknown one."""
        return places(part.action.gather(rows.ravel()), self.labels).reshape(rows.shape)

    def knows(self, part: Forest, rows: Array) -> bool:
        """Whether no action that led to these rows is an unknown label."""
        return not self.labels or bool((self.places(part, rows) >= 0).all())

    def __call__(self, part: Forest, rows: Array) -> Floats:
        """The actions that led to these rows, along a new last axis."""
        if part.inputs is not None:
            return (part.inputs[rows] - self.mean) / self.scale
        return 1.0 * (self.places(part, rows)[..., None] == np.arange(len(self.labels)))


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
    bound: float
    """The size of a value at which a rollout has diverged."""
    maps: list[Map]

    def inputs(self, frames: Floats, actions: Floats) -> Floats:
        """The maps' inputs, from windows of frames and the coded actions that follow each frame."""
        given = actions[:, :-1] if self.coding.labels else actions
        return np.hstack([_side_by_side(frames) / self.scale, _side_by_side(given)])

    def _next(self, frames: Floats, actions: Floats) -> Floats:
        """Predicts the frame after each window."""
        inputs, found = self.inputs(frames, actions), frames[:, -1].copy()
        if not self.coding.labels:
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
        diverged = np.logical_or.accumulate(~(np.abs(frames) <= self.bound).all(axis=2), axis=1)
        drift = np.where(diverged, 0.0, np.linalg.norm(frames - shaken[:, history:], axis=2))
        # By chance, one start's noise may all but cancel.
        drift += np.median(drift, axis=0) + _SHAKE * self.size
        return Rolled(np.where(diverged[..., None], 0.0, frames), diverged, drift)


def _side_by_side(values: Floats) -> Floats:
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
        if not coding.labels:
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


def check_linear(cell: Cell, train: Steps, dev: Steps, size: float, bound: float) -> Linear:
    """Refits the linear dynamics. Each map returned is the stored one if it agrees, and else the refit."""
    fitted, here = cell.bundle("fitted"), cell.about("fitted")
    coding, before = _check_coding(cell, train), train.frames.windows(train.walks.rows[:, -2:-1])
    scale = Near(np.sqrt(before.mean_square(before.mean()) / before.width), 1e-13 * size)
    # Frames that are all alike may have a scale of mere rounding, or else of 0, which counts as 1.
    stored = fitted.facts["scale"]
    same = stored > 0 and (agrees(stored, scale) or (stored == 1 and agrees(0.0, scale)))
    here.require(same, f"the scale is {stored}, recomputed as {scale or 1.0}")
    linear = Linear(coding, stored if same else scale or 1.0, size, bound, [])
    count, penalties = len(coding.labels) or 1, fitted.facts["map_penalties"]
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
    mean, scale = fitted.arrays["actions/mean"], fitted.arrays["actions/scale"]
    labels = part.action.gather(train.walks.end).unique().sort().to_list() if part.inputs is None else []
    here.equal("the list of actions", fitted.facts["actions"], labels)
    if part.inputs is not None:
        taken = part.inputs[train.walks.end]
        blur, deviation = 1e-12 * np.abs(taken).max(axis=0), taken.std(axis=0)
        here.require(close(mean, taken.mean(axis=0), blur), "actions/mean is not the refit's")
        same = close(scale, np.where((deviation <= blur) & (scale == 1), 1, deviation), blur)
        here.require(same, "actions/scale is not the refit's")
    return Coding(labels, mean, scale)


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
