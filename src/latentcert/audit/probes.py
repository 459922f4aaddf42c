"""Linear probes, and the checks of stored standardisers and principal axes against train."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from latentcert.audit.findings import Findings, close
from latentcert.audit.ridge import Span, Tall, disturbance, norms
from latentcert.checks.arrays import Array, Floats

PENALTIES = (1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass(frozen=True)
class Probe:
    """A linear probe, which reads numbers or, where it has `labels`, the label with the highest score."""

    centre: Floats
    weights: Floats
    bias: Floats
    labels: Array | None

    def scores(self, points: Floats) -> Floats:
        """The probe's outputs at these points: (points − centre) · weights + bias."""
        found = (points - self.centre) @ self.weights
        found += self.bias
        return found

    def chunks(self, rows: int) -> Iterator[slice]:
        """At least one slice, covering `rows` rows, each with few enough scores to stay in the processor's cache."""
        size = max(2**18 // max(len(self.bias), 1), len(self.centre), 1)
        return (slice(start, start + size) for start in range(0, max(rows, 1), size))

    @cached_property
    def _largest(self) -> tuple[float, float]:
        """The largest norm of a column of the probe's weights, and its largest bias."""
        return np.linalg.norm(self.weights, axis=0).max(), np.abs(self.bias).max()

    def blur(self, points: Floats) -> Floats:
        """How far rounding, in the points or in the sums, could move each point's scores."""
        gain, offset = self._largest
        return 1e-12 * ((norms(points) + np.linalg.norm(self.centre)) * gain + offset)

    def read(self, points: Floats, claimed: Array | None = None) -> Array:
        """Reads each point's numbers or label. A claimed label stands where it ties with the best up to rounding."""
        reads = [
            self.decode(self.scores(points[rows]), points[rows], None if claimed is None else claimed[rows])
            for rows in self.chunks(len(points))
        ]
        return np.concatenate(reads)

    def decode(self, scores: Floats, points: Floats, claimed: Array | None) -> Array:
        """Turns scores into readings. A claimed label stands where it ties with the best up to rounding."""
        if self.labels is None:
            return scores
        best = self.labels[scores.argmax(axis=1)]
        if claimed is None or np.array_equal(best, claimed):
            return best
        tied = scores >= (scores.max(axis=1) - self.blur(points))[:, None]
        return np.where((tied & (self.labels == claimed[:, None])).any(axis=1), claimed, best)


def read_points(probe: Probe, points: Tall) -> Array:
    """Reads a tall matrix of points with a probe, a block at a time."""
    return np.concatenate([probe.read(block) for _, block in points.blocks(len(probe.bias))])


def discriminant(span: Span, states: Array) -> Callable[[float], Probe]:
    """Fits a linear discriminant of labels, and returns the function from a penalty to its probe."""
    labels, index, counts = np.unique(states, return_inverse=True, return_counts=True)
    members = sparse.csc_array((1 / counts[index], (index, np.arange(len(index)))))
    means = span.total(lambda rows, coordinates: members[:, rows] @ coordinates)
    within = np.diag(span.values) - means.T @ (counts[:, None] * means)
    if span.trial:
        within += disturbance(span.values, span.trial)
    values, axes = np.linalg.eigh(within)

    def probe(penalty: float) -> Probe:
        """The discriminant with that much shrinkage of the covariance within labels."""
        weights = axes @ (axes.T @ means.T / (values + penalty * span.unit)[:, None])
        return Probe(span.mean, span.axes @ weights, -np.sum(means.T * weights, axis=0) / 2, labels)

    return probe


def hits(probe: Probe, penalty: float, points: Floats, labels: Array) -> Array:
    """The fewest and the most labels that a refit could read right, if near ties fell either way."""
    known, blur, found = np.asarray(probe.labels), probe.blur(points), np.zeros(2, np.int64)
    own = np.searchsorted(known, labels).clip(max=len(known) - 1)
    seen = known[own] == labels
    for rows in probe.chunks(len(points)):
        scores = probe.scores(points[rows])
        best = scores.max(axis=1)
        least = best - (blur[rows] + 1e-14 / penalty * np.maximum(best, -scores.min(axis=1)))
        right = seen[rows] & (scores[np.arange(len(scores)), own[rows]] >= least)
        found += np.sum(np.sum(scores[right] >= least[right, None], axis=1) == 1), np.sum(right)
    return found


def check_standardiser(name: str, values: Floats, arrays: dict[str, Array], here: Findings, flat: float = 0) -> None:
    """Checks a stored mean and gain against the training values. `flat` is the gain of a constant column."""
    size, deviation, gain = np.abs(values).max(axis=0), values.std(axis=0), arrays[f"{name}/gain"]
    here.require(close(arrays[f"{name}/mean"], values.mean(axis=0), 1e-12 * size, 0), f"{name}/mean is not the refit's")
    constant = np.ptp(values, axis=0) == 0
    dropped = (gain == flat) & (deviation <= 1e-11 * size)
    scaled = ~constant & (np.abs(gain * deviation - 1) <= 1e-9 + 1e-14 * size / deviation)
    here.require(np.all(dropped | scaled), f"{name}/gain is not the refit's")


def check_axes(name: str, values: Floats, most: int, arrays: dict[str, Array], here: Findings) -> Floats:
    """Checks stored principal axes against the training values, and returns the values' scores on them.

    Tied axes are not unique, so they are checked as eigenvectors.
    """
    axes, mean = arrays[f"{name}/axes"], arrays[f"{name}/mean"]
    same = close(mean, values.mean(axis=0), 1e-11 * np.abs(values).max(initial=0), 0)
    here.require(same, f"{name}/mean is not the refit's")
    centred = values - mean
    spectrum = np.linalg.svd(centred, compute_uv=False) ** 2
    largest, rank = spectrum.max(initial=0), axes.shape[1]
    fewest, allowed = (min(most, int(np.sum(spectrum > cut * largest))) for cut in (2e-14, 0.5e-14))
    scores = centred @ axes
    if here.require(fewest <= rank <= allowed, f"{name}/axes has {rank} axes, not {fewest}"):
        leading = close(centred.T @ scores, axes * spectrum[:rank], 1e-8 * largest, 0)
        orthonormal = close(axes.T @ axes, np.eye(rank), 1e-8)
        upright = np.all(axes.max(axis=0, initial=0) >= -axes.min(axis=0, initial=0) - 1e-6)
        here.require(leading and orthonormal and upright, f"{name}/axes are not the leading principal axes of train")
    return scores
