"""Readings of true and of predicted windows, each with how far rounding could move it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from latentcert.audit.state.readers import Reader
from latentcert.audit.state.variables import Variable
from latentcert.checks.arrays import Array, Floats

_LARGEST = 1e6
_LOST_LABEL = -2


@dataclass(frozen=True)
class Bounded:
    values: Floats
    slack: Floats

    @classmethod
    def within(cls, values: Floats, slack: Floats | float = 0.0) -> "Bounded":
        return cls(values, np.zeros(values.shape) + slack)

    @classmethod
    def joined(cls, blocks: Iterable["Bounded"]) -> "Bounded":
        values, slack = zip(*((block.values, block.slack) for block in blocks), strict=True)
        return cls(np.concatenate(values), np.concatenate(slack))


def squared_distances(one: Floats, other: Floats, drift: Floats | float) -> Bounded:
    """Along the last axis, where the two may be nearer or farther by `drift`."""
    found = np.sum((one - other) ** 2, axis=-1)
    return Bounded(found, drift * (2 * np.sqrt(found) + drift))


def _numeric(variables: list[Variable]) -> Array:
    return np.array([each.labels is None for each in variables])


def read(reader: Reader, points: Floats, drift: Floats | float, claimed: Array | None) -> Bounded:
    """`drift` is how far each point may be off."""
    found = Bounded.within(reader.read(points, claimed))
    for place in np.flatnonzero(_numeric(reader.variables)):
        part = reader.parts[place]
        found.slack[:, place] = part.blur(points) + drift * np.linalg.norm(part.weights)
    return found


def read_samples(reader: Reader, samples: Floats, drift: Floats, diverged: Array, claimed: Array | None) -> Bounded:
    """One reading for each predicted window, of which `samples` has several draws."""
    each = [read(reader, points, drift, claimed) for points in samples]
    values, slack = np.array([one.values for one in each]), np.array([one.slack for one in each])
    numeric = _numeric(reader.variables)
    votes = np.sum([values == one for one in values], axis=0)
    commonest = np.where(votes == votes.max(axis=0), values, np.inf).min(axis=0)
    mean, doubt = values.mean(axis=0), slack.mean(axis=0)
    doubt[diverged[:, None] | (np.abs(mean) - doubt > _LARGEST)] = 0
    found = np.where(numeric, mean.clip(-_LARGEST, _LARGEST), commonest)
    return Bounded(with_lost(reader.variables, found, diverged), doubt)


def with_lost(variables: list[Variable], readings: Floats, diverged: Array) -> Floats:
    return np.where(diverged[:, None], np.where(_numeric(variables), _LARGEST, _LOST_LABEL), readings)


def possible(variables: list[Variable], readings: Floats, predicted: bool) -> bool:
    """Whether a user's code could have led to these."""
    numeric = _numeric(variables)
    numbers, labels = readings[:, numeric], readings[:, ~numeric]
    counts = [each.width for each in variables if each.labels]
    known = (labels == labels.round()) & (labels >= (_LOST_LABEL if predicted else -1)) & (labels < counts)
    return bool(known.all() and np.all(np.abs(numbers) <= _LARGEST))
