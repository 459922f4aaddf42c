"""The regressions among which the learner chooses: a gain, ridge, Gaussian kernels, a small network and trees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg
import scipy.optimize

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.trajectories.space import per_variable

LEAF = 3
"""The fewest rows in a leaf of a tree."""

_PENALTIES = (1.0, 3e-2, 1e-3, 1e-5, 1e-8)
_WIDTHS = (0.25, 0.5, 1.0)
_TREES = 8
_HIDDEN, _STAGES, _DECAY = 48, (8, 24, 60, 120), 1e-7

Predict = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Regression:
    """One way to predict targets from some features."""

    fit: Callable[[Floats, Floats], Iterator[Predict]]
    """From expanded features and targets, a predictor for each setting, from the smoothest on."""
    expand: Predict = np.asarray
    """What is made of the features first, alike for every fit."""
    is_trained: bool = False
    """Whether its settings are stages of training."""


def gain_and_bias(owner: Array) -> Regression:
    """Each variable as a constant, a multiple of its own columns of the features, or both."""

    def fit(x: Floats, y: Floats) -> Iterator[Predict]:
        """Yield the constant, and the least-squares lines through the origin and through the means."""
        mean = y.mean(axis=0)
        for gain, centre, bias in ((0, 0, mean), (1, 0, 0), (1, x.mean(axis=0), mean)):
            together, alone = (per_variable((each * (x - centre)).sum(axis=0), owner) for each in (y, x - centre))
            slope = gain * (together / np.maximum(alone, 1e-300))[owner]
            yield partial(lambda slope, bias, new: bias + slope * new, slope, bias - slope * centre)

    return Regression(fit)


def ridge(features: Floats) -> Regression:
    """Ridge regression on features like these, each standardised."""
    spread = features.std(axis=0)
    return Regression(_ridges, _scaler(features, np.where(spread > 1e-9, spread, np.inf)))


def kernels(features: Floats, landmarks: int) -> list[Regression]:
    """Ridge regression on Gaussian bumps around some of the rows, for bumps of several widths."""
    centres = features[evenly_spaced(len(features), min(landmarks, len(features) // 4))]
    variance = features.var(axis=0).sum()

    def bumps(width: float, new: Floats) -> Floats:
        """The height of each bump at each new row."""
        scale = 1 / (width**2 * variance)
        heights = new @ (scale * centres.T)
        heights -= np.square(new).sum(axis=1)[:, None] * (scale / 2)
        heights -= np.square(centres).sum(axis=1) * (scale / 2)
        return np.exp(np.clip(heights, -30, 0, out=heights), out=heights)

    return [Regression(_ridges, partial(bumps, width)) for width in _WIDTHS] if variance > 1e-18 else []


def network(features: Floats, owner: Array) -> Regression:
    """A network with one hidden layer. It finds the few directions that matter, which a kernel cannot."""
    return Regression(partial(_train, owner), _scaler(features, np.sqrt(features.var(axis=0).mean()) or np.inf), True)


def trees(owner: Array) -> Regression:
    """A few bagged regression trees for all the targets at once, each variable scaled to count alike."""

    def fit(x: Floats, y: Floats) -> Iterator[Predict]:
        """Yield the trees' mean, in the targets' own scale."""
        scale = np.sqrt(per_variable(np.square(y).mean(axis=0), owner))[owner]
        used = scale > 0
        if used.any():
            forest = bagged_trees(x, y[:, used] / scale[used])
            yield lambda new: forest(new) @ np.diag(scale)[used]

    return Regression(fit)


def bagged_trees(features: Floats, targets: Floats) -> Predict:
    """What scikit-learn's random forest predicts, without the checks that are most of its time on few rows."""
    import sklearn  # It takes a second to import.
    from sklearn.tree import DecisionTreeRegressor

    x, y, grown = np.asarray(features, np.float32), np.ascontiguousarray(targets), []
    with sklearn.config_context(skip_parameter_validation=True):
        for seed in np.random.RandomState(0).randint(2**31 - 1, size=_TREES).tolist():
            drawn = np.bincount(np.random.RandomState(seed).randint(0, len(x), len(x)), minlength=len(x))
            tree = DecisionTreeRegressor(min_samples_leaf=LEAF, max_features=0.6, max_depth=12, random_state=seed)
            grown.append(tree.fit(x, y, drawn.astype(np.float64), check_input=False).tree_)

    def predict(new: Floats) -> Floats:
        """The trees' mean for each new row."""
        rows = np.clip(new, -1e30, 1e30).astype(np.float32)
        return np.mean([tree.predict(rows).reshape(len(rows), -1) for tree in grown], axis=0)

    return predict


def _scaler(features: Floats, spread: Floats | float) -> Predict:
    """Centre features as these are, hold each near the range that these span, and divide by `spread`."""
    low, high, mean = features.min(axis=0), features.max(axis=0), features.mean(axis=0)
    margin = (high - low) / 2
    return lambda new: (np.clip(new, low - margin, high + margin) - mean) / spread


def _solve(gram: Floats, penalty: float, moments: Floats) -> Floats:
    """The weights of a ridge regression, from its products."""
    return scipy.linalg.lapack.dposv(gram + penalty * np.eye(len(gram)), moments, overwrite_a=True)[1]


def _ridges(x: Floats, y: Floats) -> Iterator[Predict]:
    """Yield ridge regression at each penalty."""
    centre, bias = x.mean(axis=0), y.mean(axis=0)
    x = x - centre
    gram, moments = x.T @ x, x.T @ y
    for penalty in _PENALTIES:
        weights = _solve(gram, penalty * max(np.trace(gram) / len(gram), 1e-12), moments)
        yield partial(lambda weights, bias, new: new @ weights + bias, weights, bias - centre @ weights)


def _train(owner: Array, x: Floats, y: Floats) -> Iterator[Predict]:
    """Yield a network after each stage of training.

    A hidden unit is √(1 + a²), a rounded corner. The last layer, which also sees the inputs, is always solved for, so
    L-BFGS moves only the first. The loss is the sum of each variable's log error, so that one which can be learnt
    exactly is not drowned by a noisy one.
    """
    used, penalty = y.any(axis=0), _DECAY * len(x)
    targets, owners = y[:, used], np.unique(owner[used], return_inverse=True)[1]
    if not used.any():
        return
    least = 1e-8 * per_variable(np.square(targets).sum(axis=0), owners)

    def layers(first: Floats, rows: Floats) -> tuple[Floats, Floats]:
        """What the hidden units are given, and what the last layer is: the units, the inputs and a one."""
        given, made = rows @ first[:-1] + first[-1], np.ones((len(rows), _HIDDEN + rows.shape[1] + 1))
        made[:, :_HIDDEN], made[:, _HIDDEN:-1] = np.sqrt(1 + given * given), rows
        return given, made

    def loss(flat: Floats) -> tuple[float, Floats]:
        """The loss of a first layer, and its gradient."""
        given, made = layers(flat.reshape(-1, _HIDDEN), x)
        last = _solve(made.T @ made, penalty, made.T @ targets)
        errors = made @ last - targets
        sums = least + per_variable(np.square(errors).sum(axis=0) + penalty * np.square(last).sum(axis=0), owners)
        slopes = errors @ (2 * last[:_HIDDEN] / sums[owners]).T * given / made[:, :_HIDDEN]
        return float(np.log(sums).sum()), (made[:, _HIDDEN:].T @ slopes).ravel()

    flat = stream(0, "hidden-layer").standard_normal((x.shape[1] + 1) * _HIDDEN) / np.sqrt(x.shape[1] + 1)
    for evaluations in _STAGES:
        flat = scipy.optimize.minimize(loss, flat, jac=True, method="L-BFGS-B", options={"maxfun": evaluations}).x
        made = layers(first := flat.reshape(-1, _HIDDEN), x)[1]
        last = _solve(made.T @ made, penalty, made.T @ y)
        yield partial(lambda first, last, new: layers(first, new)[1] @ last, first, last)
