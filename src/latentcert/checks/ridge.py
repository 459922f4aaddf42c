"""Reduced-rank ridge regression, and the linear probes that are built on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import scipy.linalg
import scipy.sparse

from latentcert.checks.arrays import Array, Floats, identity, row_blocks
from latentcert.checks.spectrum import Matrix, Moments, Spectrum, is_definite
from latentcert.checks.tridiagonal import Tridiagonal, leading_eigenpairs

Rank = int | None
"""The rank to which a fit is reduced, or None for full rank."""
Basis = Spectrum | Tridiagonal
"""Directions among some features, in which their ridge regressions are cheap to solve."""
Errors = Callable[[Sequence[float], Sequence[Rank]], Floats]
"""The errors of each penalty at each rank, which are the first two axes."""

PENALTIES = (1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
"""The default ridge penalties, as multiples of the features' mean non-zero eigenvalue."""
PENALTY_WITHOUT_DEV = 1e-3
TIED_ERROR = 1e-6
"""Errors this close count as equal: they come from expanded squares, which keep only half their digits."""
_TIED_VARIANCE = 1e-9


@dataclass(frozen=True)
class Affine:
    """An affine map in factored form: x ↦ (x − centre) · left · right + bias."""

    centre: Floats
    left: Floats
    right: Floats
    bias: Floats

    def __call__(self, x: Floats) -> Floats:
        """Apply the map along the last axis of `x`."""
        centred = x - self.centre
        # One product does, where it is the cheaper and there are rows enough to pay for forming it.
        direct = self._is_merged or (self._is_long and centred.ndim == 2 and 2 * len(centred) > len(self.bias))
        mapped = centred @ self.matrix if direct else centred @ self.left @ self.right
        mapped += self.bias
        return mapped

    def finish(self, product: Floats) -> Floats:
        """Apply the map to rows x whose `product` x · left is known. It suits a centre that is not far from zero."""
        inner = product - self.centre @ self.left
        return (inner if self._is_merged else inner @ self.right) + self.bias

    @cached_property
    def matrix(self) -> Floats:
        """The map's linear part as one matrix, (inputs, outputs)."""
        return self.left if self._is_merged else self.left @ self.right

    def merged(self) -> Self:
        """The same map with its whole linear part in `left`, if that is cheaper to store and to apply."""
        return replace(self, left=self.matrix, right=identity(len(self.bias))) if self._is_long else self

    @property
    def _is_long(self) -> bool:
        """Whether the factors have more entries than their product."""
        return self.left.size + self.right.size > len(self.left) * len(self.bias)

    @cached_property
    def _is_merged(self) -> bool:
        """Whether `right` is the identity."""
        return len(self.right) == len(self.bias) == np.count_nonzero(self.right) == np.sum(self.right.diagonal() == 1)


@dataclass(frozen=True)
class Ridge:
    """A ridge regression of targets on features, prepared so that a fit at any penalty and rank is cheap."""

    spectrum: Basis
    """The principal axes of the features, or another basis of them."""
    cross: Floats
    """(basis, targets): the right-hand sides. For axes, the cross-products of the centred features and the targets."""
    bias: Floats
    """The mean of the targets."""
    _directions: dict[float, tuple[Floats, Floats]] = field(default_factory=dict)

    @classmethod
    def of(cls, spectrum: Basis, targets: Matrix) -> Self:
        """Prepare the regression of `targets` on the rows from which `spectrum` was computed."""
        return cls(spectrum, *spectrum.cross(targets))

    @classmethod
    def of_moments(cls, spectrum: Spectrum, moments: Moments) -> Self:
        """Prepare the regression whose rows have this spectrum and these moments, without reading a row."""
        return cls(spectrum, spectrum.axes.T @ moments.cross, moments.bias)

    @classmethod
    def pooled(cls, each: Sequence[Self], features: Matrix) -> Self:
        """Merge several unweighted regressions on principal axes into that on all their rows, without reading a row.

        `features` is those rows together. It is only kept in the result's spectrum.
        """
        moments = Moments.joined(ridge._moments() for ridge in each)
        return cls.of_moments(Spectrum.of_moments(features, moments), moments)

    def _moments(self) -> Moments:
        """The moments of the regression's rows, from their principal axes."""
        assert isinstance(self.spectrum, Spectrum)
        return replace(self.spectrum.moments(), bias=self.bias, cross=self.spectrum.lifted(self.cross))

    @cached_property
    def _compact_cross(self) -> tuple[Floats, Floats | None]:
        """The cross-products with no more columns than rows, and the basis of targets that they are then in.

        The basis is None where the targets are no wider than the features' rank, and so stay as they are.
        """
        if self.cross.shape[0] >= self.cross.shape[1]:
            return self.cross, None
        basis, triangle = np.linalg.qr(self.cross.T)
        return np.ascontiguousarray(triangle.T), basis

    def _leading(self, penalty: float, most: int) -> tuple[Floats, Floats]:
        """The fitted values' `most` + 1 largest variances and their directions, in the basis of `_compact_cross`."""
        count = most + 1
        # The directions that a grid has found serve the fit of any of its ranks.
        if penalty not in self._directions or len(self._directions[penalty][0]) < count:
            scatter = self.spectrum.scatter(self.spectrum.solve(penalty, self._compact_cross[0]))
            variances, directions = leading_eigenpairs(scatter, count)
            self._directions[penalty] = np.maximum(variances, 0.0), directions
        return self._directions[penalty]

    def _is_full_rank(self, rank: Rank) -> bool:
        """Whether reducing a fit to this rank would leave it unchanged."""
        return rank is None or rank >= min(self.spectrum.rank, len(self.bias))

    def fit(self, penalty: float, rank: Rank = None) -> Affine:
        """The ridge map at this penalty, with its outputs projected on the fitted values' `rank` leading axes."""
        spectrum = self.spectrum
        if rank is None or self._is_full_rank(rank):
            return Affine(spectrum.mean, *spectrum.factors(spectrum.solve(penalty, self.cross)), self.bias)
        (variances, directions), (cross, basis) = self._leading(penalty, rank), self._compact_cross
        directions = directions[:, : _untied_rank(variances, rank)]
        right = np.ascontiguousarray((directions if basis is None else basis @ directions).T)
        return Affine(spectrum.mean, spectrum.lifted(spectrum.solve(penalty, cross @ directions)), right, self.bias)

    def squared_errors(
        self, features: Floats, targets: Floats, penalties: Sequence[float], ranks: Sequence[Rank]
    ) -> Floats:
        """The squared error ‖fit(x) − y‖² of new rows, as (penalties, ranks, rows), without forming any fit."""
        return self.errors_on(features, targets)(penalties, ranks)

    def errors_on(self, features: Floats, targets: Floats) -> Errors:
        """`squared_errors` for any number of grids, with the work that they share done once."""
        return partial(self._squared_errors, self.spectrum.along(features), targets - self.bias)

    def _squared_errors(
        self, coordinates: Floats, residual: Floats, penalties: Sequence[float], ranks: Sequence[Rank]
    ) -> Floats:
        """`squared_errors` of rows that are already in the basis, and of targets that are already centred."""
        base = np.einsum("ij,ij->i", residual, residual)
        reduced = [rank for rank in ranks if rank is not None and not self._is_full_rank(rank)]
        errors = np.empty((len(penalties), len(ranks), len(residual)))
        if not reduced and self.cross.shape[0] < self.cross.shape[1]:
            # No direction is wanted, so inner products do, at a fraction of the cost of a basis.
            gram, twice = self.cross @ self.cross.T, 2 * residual @ self.cross.T
            for row, penalty in zip(errors, penalties, strict=True):
                weighted = self.spectrum.solve(penalty, coordinates.T).T
                row[:] = base + np.einsum("ij,ij->i", weighted, weighted @ gram - twice)
            return np.maximum(errors, 0.0)
        cross, basis = self._compact_cross
        twice = 2 * (residual if basis is None else residual @ basis)
        for row, penalty in zip(errors, penalties, strict=True):
            predicted = coordinates @ self.spectrum.solve(penalty, cross)
            row[:] = base + np.einsum("ij,ij->i", predicted, predicted - twice)
            if reduced:
                variances, directions = self._leading(penalty, max(reduced))
                along = predicted @ directions
                gains = along * (along - twice @ directions)
                for rank in reduced:
                    row[list(ranks).index(rank)] = base + gains[:, : _untied_rank(variances, rank)].sum(axis=1)
        return np.maximum(errors, 0.0)


def full_rank_fit(moments: Moments, penalty: float) -> Affine | None:
    """What `Ridge.fit` gives at full rank, by Cholesky's method. None if the features nearly lack a dimension."""
    if not is_definite(moments.gram):
        return None
    gram = moments.gram + penalty * moments.gram.diagonal().mean() * identity(len(moments.gram))
    weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram.T, overwrite_a=True), moments.cross)
    return Affine(moments.mean, weights, identity(len(moments.bias)), moments.bias)


def _untied_rank(variances: Floats, rank: int) -> int:
    """The largest rank up to `rank` that splits no tie of variances, since half a tie would depend on row order."""
    while rank and variances[rank - 1] - variances[rank] <= _TIED_VARIANCE * variances[0]:
        rank -= 1
    return rank


def first_best(errors: Floats) -> tuple[int, ...]:
    """The index of the lowest error. Errors within 1e-6 of it tie, and the first of a tie wins."""
    flat = int(np.argmax(errors.ravel() <= errors.min() + TIED_ERROR))
    return tuple(int(i) for i in np.unravel_index(flat, errors.shape))


@dataclass(frozen=True)
class Probe:
    """A linear probe, h ↦ (h − centre) · weights + bias, which gives a state's numbers or a score for each label."""

    centre: Floats
    weights: Floats
    bias: Floats
    labels: Array | None
    """The label of each score; None for numeric states."""

    def __call__(self, h: Floats) -> Array:
        """Read the state from each row of `h`: its numbers, or the label with the highest score."""
        if self.labels is None:
            return self._scores(h)
        best = np.empty(len(h), np.int64)
        for block in row_blocks(len(h), len(self.labels)):
            best[block] = self._scores(h[block]).argmax(axis=1)
        return self.labels[best]

    def _scores(self, h: Floats) -> Floats:
        """The probe's linear outputs for each row of `h`, before any label is picked."""
        scores = (h - self.centre) @ self.weights
        scores += self.bias
        return scores


def fit_probe(spectrum: Spectrum, truth: Array, dev: Matrix, dev_truth: Array) -> tuple[Probe, float]:
    """Fit a linear probe of `truth` at each penalty, and return the best on `dev` with its penalty.

    The most regularised wins a tie. Where `dev` cannot be scored, a default penalty is used.
    """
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
    """A function from a penalty to the ridge probe that reads the numbers `truth` (n, k) from the spectrum's rows."""
    ridge = Ridge.of(spectrum, Matrix.of(truth))

    def at(penalty: float) -> Probe:
        """The ridge probe at this penalty."""
        fit = ridge.fit(penalty)
        return Probe(fit.centre, fit.matrix, fit.bias, None)

    return at


def discriminants(spectrum: Spectrum, truth: Array) -> Callable[[float], Probe]:
    """A function from a penalty to the linear discriminant probe of the labels `truth` (n,), with equal priors."""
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
        """The discriminant probe whose within-class scatter is regularised by this penalty."""
        whitened = rotated / (np.maximum(within, 0.0) + penalty * spectrum.scale)
        bias = -0.5 * np.einsum("ij,ij->i", whitened, rotated)
        return Probe(spectrum.mean, spectrum.axes @ (rotation @ whitened.T), bias, labels)

    return at


def probe_score(read: Array, truth: Array) -> float | None:
    """Score a probe's readings: accuracy for labels (n,), or for numbers (n, k) the mean R² of the varying columns.

    It is None where there is no row, or no column varies.
    """
    if not len(truth):
        return None
    if truth.ndim == 1:
        return float(np.mean(read == truth))
    varies = np.ptp(truth, axis=0) > 0
    if not varies.any():
        return None
    return float(np.mean(1 - np.square(read - truth).mean(axis=0)[varies] / truth.var(axis=0)[varies]))
