"""Linear probes in closed form, indifferent to the representation's scale and offset.

Labels are read by linear discriminant analysis with equal priors, so a frequent label earns nothing by being
frequent. Numbers are read by ridge regression.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from latentcert.numerics.ridge import PENALTIES, PENALTY_WITHOUT_DEV, Affine, Ridge, first_best
from latentcert.numerics.spectrum import Matrix, Spectrum
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks


@dataclass(frozen=True)
class Probe:
    """h ↦ (h − centre) · weights + bias: the state's numbers, or a score for each label."""

    centre: Floats
    weights: Floats
    bias: Floats
    labels: Array | None
    """The label of each score; None for numeric states."""

    def __call__(self, h: Floats) -> Array:
        if self.labels is None:
            return self._scores(h)
        best = np.empty(len(h), np.int64)
        for block in row_blocks(len(h), len(self.labels)):
            best[block] = self._scores(h[block]).argmax(axis=1)
        return self.labels[best]

    def _scores(self, h: Floats) -> Floats:
        scores = (h - self.centre) @ self.weights
        scores += self.bias
        return scores


def probe_score(read: Array, truth: Array) -> float | None:
    """Accuracy for labels (n,); for numbers (n, k), R² averaged over the columns that vary."""
    if not len(truth):
        return None
    if truth.ndim == 1:
        return float(np.mean(read == truth))
    varies = np.ptp(truth, axis=0) > 0
    if not varies.any():
        return None
    return float(np.mean(1 - np.square(read - truth).mean(axis=0)[varies] / truth.var(axis=0)[varies]))


def fit_probe(spectrum: Spectrum, truth: Array, dev: Matrix, dev_truth: Array) -> tuple[Probe, float]:
    """The probe with the best `dev` score, and its penalty. Of a tie, the most regularised."""
    at = discriminants(spectrum, truth) if truth.ndim == 1 else regressions(spectrum, truth)
    if probe_score(dev_truth, dev_truth) is None:
        return at(PENALTY_WITHOUT_DEV), PENALTY_WITHOUT_DEV
    penalties = PENALTIES[::-1]
    probes = [at(penalty) for penalty in penalties]
    blocks = [[probe(rows) for probe in probes] for rows in map(dev.read, dev.slices())]
    scores = [probe_score(np.concatenate(read), dev_truth) for read in zip(*blocks, strict=True)]
    (best,) = first_best(-np.array(scores, np.float64))
    return probes[best], penalties[best]


def regressions(spectrum: Spectrum, truth: Floats) -> Callable[[float], Probe]:
    """The probe of numbers (n, k) at any penalty."""
    ridge = Ridge.of(spectrum, Matrix.of(truth))

    def at(penalty: float) -> Probe:
        fit: Affine = ridge.fit(penalty)
        return Probe(fit.centre, fit.matrix, fit.bias, None)

    return at


def discriminants(spectrum: Spectrum, truth: Array) -> Callable[[float], Probe]:
    """The probe of labels (n,) at any penalty."""
    labels, index = np.unique(truth, return_inverse=True)
    counts = np.bincount(index)
    sums = np.zeros((len(labels), spectrum.rows.width))
    for block in spectrum.rows.slices():
        size = block.stop - block.start
        member = scipy.sparse.csr_array((np.ones(size), (index[block], np.arange(size))), (len(labels), size))
        sums += member @ (spectrum.rows.read(block) - spectrum.mean)
    means = sums / counts[:, None] @ spectrum.axes
    within, rotation = np.linalg.eigh(np.diag(spectrum.values) - means.T * counts @ means)
    rotated = means @ rotation

    def at(penalty: float) -> Probe:
        whitened = rotated / (np.maximum(within, 0.0) + penalty * spectrum.scale)
        bias = -0.5 * np.einsum("ij,ij->i", whitened, rotated)
        return Probe(spectrum.mean, spectrum.axes @ (rotation @ whitened.T), bias, labels)

    return at
