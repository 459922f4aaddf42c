"""The ridge compiler: a regression of θ on one sensor's evidence, whose held-out errors say how far to trust it."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import scipy

from latentcert.checks.arrays import Array, Floats, prefixed
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Chart, Standardiser
from latentcert.inputs.encoders import LEAST_SAMPLES, spectral_features

Ridge = Mapping[str, Array]
"""A fitted ridge compiler's arrays, by name."""
_MOST_AXES, _MOST_LANDMARKS = 128, 300
_PENALTIES = np.geomspace(1e-8, 1e2, 21)
"""As shares of the features' sum of squares."""
_WIDTHS = (1.0, 8.0)
"""The squared widths of the Gaussian kernels, as multiples of the mean squared distance between two entities."""
_LEAST_VARIANCE = 1e-6


def fit_ridge(evidence: Floats, theta: Floats, groups: Array, dev: tuple[Floats, Floats]) -> dict[str, Array]:
    """Fit a compiler to evidence (n, steps, features) and θ (n, rank). `dev` has the same two for other entities.

    It tries the values and their spectrum, each under a linear and two Gaussian kernels, and many penalties. The best
    has the errors of least volume, over `dev` and over the training groups, each left out in turn.
    """
    best: tuple[float, dict[str, Array]] = (math.inf, {})
    for ridge in _representations(evidence):
        features, held = _features(ridge, evidence), _features(ridge, dev[0])
        centre = features.mean(axis=0)
        for weights, errors in _ridge_path(features - centre, theta, groups):
            bias = theta.mean(axis=0) - centre @ weights
            covariance = _covariance(np.vstack([errors, dev[1] - held @ weights - bias]))
            if (volume := np.linalg.slogdet(covariance)[1]) < best[0]:
                best = volume, ridge | {"weights": weights, "bias": bias, "covariance": covariance}
    return best[1]


def ridge_factors(ridge: Ridge, kind: str, evidence: Floats) -> tuple[Floats, Floats]:
    """What the evidence says of θ: a Gaussian factor's centre (n, rank) and information (n, rank, rank).

    With the prior N(0, I), it gives back the regression's mean and covariance, or for the kind "diagonal" that
    covariance's diagonal. Along a direction in which the regression does no better than the prior, it says nothing.
    """
    mean, covariance = _features(ridge, evidence) @ ridge["weights"] + ridge["bias"], ridge["covariance"]
    if kind == "point":
        return mean, np.zeros((len(mean), *covariance.shape))
    variances, axes = np.linalg.eigh(np.diag(covariance.diagonal()) if kind == "diagonal" else covariance)
    variances, axes = variances[variances < 1], axes[:, variances < 1]
    information = axes * (1 / variances - 1) @ axes.T
    return mean @ axes / (1 - variances) @ axes.T, np.tile(information, (len(mean), 1, 1))


def ridge_state(ridge: Ridge, evidence: Floats) -> Floats:
    """The compiler's representation of the evidence: its principal coordinates, and the θ that it predicts."""
    return np.hstack([_coordinates(ridge, evidence), ridge_factors(ridge, "point", evidence)[0]])


def _series(evidence: Floats) -> Floats:
    """The evidence with time last. Where there is one step, the features may be the samples of a waveform."""
    return evidence if evidence.shape[1] == 1 else evidence.swapaxes(1, 2)


def _view(evidence: Floats, spectral: bool) -> Floats:
    """The evidence's values as they are, (n, steps, features), or their spectral features, (n, 1, ·)."""
    return spectral_features(_series(evidence)).reshape(len(evidence), 1, -1) if spectral else evidence


def _representations(evidence: Floats) -> Iterator[dict[str, Array]]:
    """Yield the arrays that define each set of features to try."""
    for spectral in [False, True] if _series(evidence).shape[2] >= LEAST_SAMPLES else [False]:
        values = _view(evidence, spectral)
        # A spike or a sentinel is cut back to just beyond the usual values.
        low, high = np.percentile(values, [5, 95], axis=0)
        reach = np.where(high > low, (high - low) / 2, np.ptp(values, axis=0))
        values = values.clip(low - reach, high + reach)
        # About the first entity, so that a value which all entities share becomes exactly zero.
        mean = values[0] + (values - values[0]).mean(axis=0)
        gain = Standardiser.of(values - mean).gain
        axes = Chart.of(((values - mean) * gain).reshape(len(values), -1), _MOST_AXES).axes
        scaling = {"low": low - reach, "high": high + reach, "mean": mean, "gain": gain}
        ridge = scaling | {"spectral": np.array([spectral]), "axes": axes if axes.size else np.eye(len(axes), 1)}
        yield ridge
        points = _coordinates(ridge, evidence)
        landmarks, spread = points[evenly_spaced(len(points), _MOST_LANDMARKS)], 2 * points.var(axis=0).sum()
        for width in _WIDTHS if spread else ():
            sizes, directions = np.linalg.eigh(_gaussian(landmarks, landmarks, width * spread))
            kept = sizes > 1e-10 * sizes[-1]
            whitening = directions[:, kept] / np.sqrt(sizes[kept])
            kernel = {"landmarks": landmarks, "width": np.array([width * spread]), "whitening": whitening}
            yield ridge | prefixed("kernel", kernel)


def _coordinates(ridge: Ridge, evidence: Floats) -> Floats:
    """The principal coordinates of the standardised evidence, or of its spectrum: (n, axes)."""
    values = _view(evidence, bool(ridge["spectral"][0])).clip(ridge["low"], ridge["high"])
    return ((values - ridge["mean"]) * ridge["gain"]).reshape(len(values), -1) @ ridge["axes"]


def _features(ridge: Ridge, evidence: Floats) -> Floats:
    """What the regression is linear in: the coordinates, or Nyström's features of a Gaussian kernel on them."""
    points = _coordinates(ridge, evidence)
    if "kernel/width" not in ridge:
        return points
    return _gaussian(points, ridge["kernel/landmarks"], ridge["kernel/width"][0]) @ ridge["kernel/whitening"]


def _gaussian(points: Floats, landmarks: Floats, width: float) -> Floats:
    """The Gaussian kernel of this squared width between each point and each landmark."""
    return np.exp(-scipy.spatial.distance.cdist(points, landmarks, "sqeuclidean") / width)


def _ridge_path(features: Floats, theta: Floats, groups: Array) -> Iterator[tuple[Floats, Floats]]:
    """For each penalty, yield the weights on centred features, and each entity's error with its group left out."""
    left, sizes, right = np.linalg.svd(features, full_matrices=False)
    centred, count = theta - theta.mean(axis=0), len(theta)
    _, group, members = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    # Groups of one size are solved together. A single group cannot be left out, so its entities are.
    blocks = [order[members[group[order]] == size].reshape(-1, size) for size in np.unique(members)]
    blocks = blocks if len(members) > 1 else [order[:, None]]
    for penalty in _PENALTIES * (np.square(sizes).sum() or 1.0):
        shrunk, projected = np.square(sizes) / (np.square(sizes) + penalty), left.T @ centred
        errors = centred - left * shrunk @ projected
        for rows in blocks:
            leverage = left[rows] * shrunk @ left[rows].swapaxes(1, 2) + 1 / count
            errors[rows] = np.linalg.solve(np.eye(rows.shape[1]) - leverage, errors[rows])
        yield right.T * (sizes / (np.square(sizes) + penalty)) @ projected, errors


def _covariance(errors: Floats) -> Floats:
    """The covariance of errors (n, rank) about zero, widened so that a few entities give no false certainty."""
    count, rank = errors.shape
    covariance = errors.T @ errors / max(count - rank, 1)
    return covariance + np.diag(covariance.diagonal() / count + _LEAST_VARIANCE)
