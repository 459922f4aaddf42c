"""Refits the linear dynamics, and rolls them out."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from latentcert.audit.axes import check_standardiser
from latentcert.audit.blocks import Tall, squares
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import Findings
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.maps import Map
from latentcert.audit.probes import PENALTIES
from latentcert.audit.ridge import Ridge, behaves_alike, first_lowest, leeway, spans
from latentcert.audit.rollout.coordinates import Frames
from latentcert.audit.rollout.windows import windows
from latentcert.audit.state.actions import Coding, OneHot, Standardised
from latentcert.checks.arrays import Array, Floats

_DIVERGED = 1e100
_SHAKE = 1e-13


@dataclass(frozen=True)
class Rolled:
    """By start and step. Frames are zero from where a rollout diverges."""

    frames: Floats
    diverged: Array
    drift: Floats
    """How far rounding could have moved each frame: a closed loop may amplify it."""


@dataclass(frozen=True)
class Linear:
    coding: Coding
    scale: float
    size: float
    """Of a typical frame."""
    maps: list[Map]

    def inputs(self, frames: Floats, actions: Floats) -> Floats:
        """From windows of frames, and of the coded actions that follow each."""
        given = actions[:, :-1] if isinstance(self.coding, OneHot) else actions
        return np.hstack([side_by_side(frames) / self.scale, side_by_side(given)])

    def _next(self, frames: Floats, actions: Floats) -> Floats:
        inputs, found = self.inputs(frames, actions), frames[:, -1].copy()
        if not isinstance(self.coding, OneHot):
            return found + self.maps[0].displacement(inputs)
        for number in np.flatnonzero(actions[:, -1].any(axis=0)):
            chosen = actions[:, -1, number] > 0
            found[chosen] += self.maps[number].displacement(inputs[chosen])
        return found

    def roll(self, context: Floats, actions: Floats) -> Rolled:
        """`actions` are coded: those between the context's frames, and then those to come."""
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
    return values.reshape(len(values), values.shape[1] * values.shape[2])


@dataclass(frozen=True)
class Steps:
    """Windows of `history` + 1 frames."""

    part: Forest
    frames: Frames
    walks: Walks

    @classmethod
    def of(cls, part: Forest, frames: Frames, history: int) -> "Steps":
        return cls(part, frames, windows(part, history + 1))

    def for_map(self, coding: Coding, number: int) -> "Steps":
        if not isinstance(coding, OneHot):
            return self
        return Steps(self.part, self.frames, self.walks[coding.places(self.part, self.walks.end) == number])

    def inputs(self, linear: Linear) -> Tall:
        def read(block: slice) -> Floats:
            rows = self.walks.rows[block]
            return linear.inputs(self.frames[rows[:, :-1]], linear.coding(self.part, rows[:, 1:]))

        return Tall(len(self.walks), read(slice(0, 0)).shape[1], read)

    def displacements(self) -> Tall:
        def read(block: slice) -> Floats:
            return self.frames[self.walks.end[block]] - self.frames[self.walks.rows[block, -2]]

        return Tall(len(self.walks), self.frames.width, read)


def check_linear(cell: Cell, train: Steps, dev: Steps, size: float) -> Linear:
    """Each map is the stored one if it agrees with the refit, and else the refit."""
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
    span = spans(train.inputs(linear))
    ridge = cache(lambda trial: Ridge(span(trial), train.displacements()))
    allowed, wanted = [1e-3], dev.displacements()
    if moved := wanted.rows and wanted.mean_square():
        errors = cache(lambda trial: np.sqrt(_mean_squares(ridge(trial), dev.inputs(linear), wanted) / moved))
        # The manual's errors are good to about 1e-7.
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
    return Map(ridge.span.mean, ridge.span.axes, ridge.weights(penalty), ridge.intercept)


def _mean_squares(ridge: Ridge, inputs: Tall, wanted: Tall) -> Floats:
    """Of the errors, by penalty."""
    total = np.zeros(len(PENALTIES))
    for rows, block in inputs.blocks():
        coordinates, target = ridge.span.coordinates(block), wanted.read(rows) - ridge.intercept
        total += [squares(ridge.predict(coordinates, penalty) - target).sum() for penalty in PENALTIES]
    return total / inputs.rows
