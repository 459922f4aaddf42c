"""A small neural network beside a linear map, which fits a stand-in's dynamics, rewards, endings and encoder."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Self

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Bundle, Floats, Json
from latentcert.checks.resampling import stream
from latentcert.stored.digests import array_digest
from latentcert.workers.scheduler import Scheduler, Task

MOST_ROWS = 20_000

_HIDDEN, _BATCH = 64, 200
_RATE, _WARM_UP, _DECAY = 1e-2, 50, 1e-4
_MOST_INPUTS, _MOST_TARGETS = 256, 32
_FAINT, _LINEAR, _PENALTY = 0.02, 1e-8, 1e-7


@dataclass(frozen=True)
class Network:
    """y = [z, h, 1] · head, where z is the whitened input and h two layers of ReLUs on it. All is in float32."""

    centre: Array
    whitening: Array
    first: Array
    """A layer's weights, with its bias as the last row."""
    second: Array
    head: Array

    def __call__(self, x: Array) -> Array:
        """Predict the targets of rows (n, inputs)."""
        z, h = self._features(x)
        return z @ self.head[: z.shape[1]] + h @ self.head[z.shape[1] : -1] + self.head[-1]

    def _features(self, x: Array) -> tuple[Array, Array]:
        """The whitened inputs, and the last layer's activations."""
        h = z = (np.asarray(x, np.float32) - self.centre) @ self.whitening
        for layer in (self.first, self.second):
            h = h @ layer[:-1]
            h += layer[-1]
            np.maximum(h, 0, out=h)
        return z, h

    def arrays(self) -> dict[str, Array]:
        """The weights by name, for storing."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def with_best_head(self, x: Array, y: Floats) -> Self:
        """A copy whose head is the least-squares fit of these targets."""
        features = np.column_stack([*self._features(x), np.ones(len(x))])
        gram = features.T @ features + _PENALTY * len(x) * np.eye(features.shape[1])
        head = np.linalg.solve(gram, features.T @ y).astype(np.float32)
        return replace(self, head=head)


@dataclass(frozen=True)
class Examples:
    """Rows to fit a network on, and others by which its stage of training is chosen."""

    x: Array
    y: Array
    """(rows, targets). One column of booleans is classified, and the network then gives the log odds."""
    dev_x: Array
    dev_y: Array
    updates: int
    seed: int

    def key(self) -> Json:
        """All that the fit depends on."""
        return [*map(array_digest, (self.x, self.y, self.dev_x, self.dev_y)), self.updates, str(self.seed)]


def fit_network(examples: Examples) -> Network:
    """The linear fit, or the stage of a network's training, that does best on the rows for choosing."""
    x, y = (examples.dev_x, examples.dev_y) if len(examples.dev_x) else (examples.x, examples.y)
    stages = list(_stages(examples))
    if y.dtype == bool:
        return min(stages, key=lambda network: np.logaddexp(0, np.where(y, -1, 1) * network(x)).mean())
    # Each target counts by how much of it a line leaves, and a few wild rows decide nothing.
    scale = _even_scale(y - stages[0](x))
    return min(stages, key=lambda network: np.minimum(np.square((y - network(x)) / scale), 9).mean())


def fit_line(x: Array, y: Array) -> Network:
    """A network with no hidden units: the least-squares map from inputs to targets."""
    return _whitener(x).with_best_head(x, y)


def _stages(examples: Examples) -> Iterator[Network]:
    """Yield the linear fit, and then the network after each stage of training."""
    x, y, is_label = examples.x, examples.y, examples.y.dtype == bool
    network = fit_line(x, 2.0 * y - 1 if is_label else y)
    yield network
    left = y - network(x)
    if not np.ptp(1 * y) if is_label else left.var(0).sum() <= _LINEAR * np.square(y).mean():
        return
    if left.shape[1] > _MOST_TARGETS:
        left = left @ np.linalg.eigh(left.T @ left)[1][:, -_MOST_TARGETS:]
    targets = (y if is_label else left / _even_scale(left)).astype(np.float32)
    for first, second, last in _train(network._features(x)[0], targets, is_label, examples.updates, examples.seed):
        unused = np.zeros((len(first) - 1, last.shape[1]), np.float32)
        stage = replace(network, first=first, second=second, head=np.vstack([unused, last]))
        yield stage if is_label else stage.with_best_head(x, y)


def _train(z: Array, targets: Array, is_label: bool, updates: int, seed: int) -> Iterator[list[Array]]:
    """Train three layers by Adam, on squared error or log loss, and yield them a few times as the rate falls.

    scikit-learn's network takes four times as long over a batch this small, and torch is not always there.
    """
    rng, widths = stream(seed, "network"), (z.shape[1], _HIDDEN, _HIDDEN, targets.shape[1])
    shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(widths)]
    weights = np.concatenate([rng.uniform(-1, 1, rows * columns) / np.sqrt(rows) for rows, columns in shapes])
    weights = weights.astype(np.float32)
    slope, mean, square = np.zeros((3, len(weights)), np.float32)
    edges = np.cumsum([rows * columns for rows, columns in shapes])[:-1]
    layers, slopes = ([*map(np.reshape, np.split(flat, edges), shapes)] for flat in (weights, slope))
    # Each layer's input has a last column of ones, for its bias.
    inputs = [np.ones((_BATCH, rows), np.float32) for rows, _ in shapes]
    for update, rows in enumerate(rng.integers(len(z), size=(updates, _BATCH)), start=1):
        inputs[0][:, :-1] = z[rows]
        for index in (1, 2):
            np.maximum(inputs[index - 1] @ layers[index - 1], 0, out=inputs[index][:, :-1])
        output = inputs[2] @ layers[2]
        error = (scipy.special.expit(output) if is_label else output) - targets[rows]
        for index in (2, 1, 0):
            np.matmul(inputs[index].T, error, out=slopes[index])
            error = error @ layers[index][:-1].T * (inputs[index][:, :-1] > 0) if index else error
        slope += _DECAY * weights  # It also keeps a dead unit's moments from becoming slow, subnormal numbers.
        mean += 0.1 * (slope - mean)
        square += 0.01 * (slope * slope - square)
        rate = _RATE * min(update / _WARM_UP, 1 - update / updates)
        weights -= rate * mean / (np.sqrt(square) + 1e-6)
        if update in (updates // 8, updates // 2, updates):
            yield [layer.copy() for layer in layers]


def _whitener(x: Array) -> Network:
    """A network with no hidden units yet, whose inputs are whitened. Faint directions are not blown up."""
    centre = x.mean(axis=0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(x.T, bias=True)))
    variances, axes = np.maximum(variances[-_MOST_INPUTS:], 0), axes[:, -_MOST_INPUTS:]
    whitening = axes / np.sqrt(variances + _FAINT * (variances.mean() or 1.0))
    arrays = centre, whitening, np.zeros((len(variances) + 1, 0)), np.zeros((1, 0)), np.zeros(0)
    return Network(*(each.astype(np.float32) for each in arrays))


def _even_scale(errors: Array) -> Array:
    """Each column's RMS, but at least 30% of the largest, so that a column which is already right is not magnified."""
    sizes = np.sqrt(np.square(errors).mean(axis=0))
    return np.maximum(sizes, 0.3 * sizes.max()) + 1e-30


def _fit(examples: Examples, scheduler: Scheduler) -> Bundle:
    """Fit a network, as a task."""
    return Bundle(fit_network(examples).arrays())


FIT_NETWORK = Task("planning-network-1", _fit, key=Examples.key)
