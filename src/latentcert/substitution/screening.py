"""Telling readings from what is none: lost values, gross outliers, and channels of pure noise.

Measurements are (entities, queries, features) throughout, and a lost value is NaN.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from latentcert.checks.arrays import LARGEST_VALUE, Array, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum

_GROSS = 8.0
"""A value this many robust SDs from its median is a spike, or a mark such as −999."""
_LARGE = 3.0
"""An entity is large if most of its responses are more than this many robust SDs from their medians."""
_NORMAL_MEDIAN, _NORMAL_80TH = 0.6745, 1.2816
"""The median and the 80th percentile of |x|, for a standard normal x."""
_CHANCE = 1e-3
"""How often a channel of pure noise may pass each of the two tests for a signal."""
_MOST_ENTITIES, _MOST_QUERIES, _FACTORS = 1_000, 100, 12


@dataclass(frozen=True, eq=False)
class Screen:
    """The range in which a value counts as a reading, and the features that hold a signal."""

    low: Floats
    high: Floats
    """(queries, features). Infinite where there is no limit."""
    live: Array
    """(features,): false for a channel of pure noise."""

    @classmethod
    def none(cls, measured: Floats) -> Self:
        """The screen that lets every finite value of such measurements through."""
        endless = np.full(measured.shape[1:], np.inf)
        return cls(-endless, endless, np.ones(measured.shape[2], bool))

    @classmethod
    def of_outliers(cls, measured: Floats) -> Self:
        """The screen that takes out values more than eight robust SDs from their query's and feature's median.

        The SD is the larger of two: from that query's MAD, and from the feature's deviations in all queries. The second
        is steadier, and spares a distinct kind of entity that makes up a fifth of them.
        """
        values = with_nan(measured[evenly_spaced(len(measured), _MOST_ENTITIES)])
        median = _quantile(values, 0.5)
        deviations = np.abs(values - median)
        pooled = _quantile(deviations.reshape(-1, values.shape[2]), 0.8) / _NORMAL_80TH
        spread = np.maximum(_quantile(deviations, 0.5) / _NORMAL_MEDIAN, pooled)
        low, high = (np.where(spread > 0, median + side * _GROSS * spread, side * np.inf) for side in (-1, 1))
        return cls(low, high, np.ones(values.shape[2], bool))

    @classmethod
    def of_responses(cls, train: Floats, dev: Floats, again: Floats | None, bridge: Array) -> Self:
        """The screen of the responses. `again` is another repeat of those of `dev` to the bridge, if there is one."""
        screen, twice = cls.of_outliers(train), None
        if again is not None:
            first = dev[:, bridge]
            gross, gross_again = (screen.outliers(each, bridge) for each in (first, again))
            # Extremes that come again are the entity's own, such as a sharp peak. A mark repeats to the last digit.
            if 2 * np.sum(gross & gross_again & (first != again)) > gross.sum():
                screen = cls.none(train)
            twice = screen(first, bridge), screen(again, bridge)
        known = screen(np.concatenate([each[evenly_spaced(len(each), _MOST_ENTITIES)] for each in (train, dev)]))
        live = _follows_other_queries(known) | (twice is not None and _repeats(*twice))
        return cls(screen.low, screen.high, live if live.any() else ~live)

    def outliers(self, measured: Floats, queries: Array | slice = slice(None)) -> Array:
        """Which values are outside the limits. `queries` says which the measurements are of."""
        return (measured < self.low[queries]) | (measured > self.high[queries])

    def __call__(self, measured: Floats, queries: Array | slice = slice(None)) -> Floats:
        """The responses, with NaN for every value that is not finite or is a stray.

        A stray is outside the limits. A large entity is a real object, so its limits are as many times wider as it is.
        """
        strays = self.outliers(measured, queries)
        if (rows := strays.any(axis=(1, 2))).any():
            distances, sizes = self._distances_and_sizes(measured[rows], queries)
            strays[rows] &= ~((sizes > _LARGE) & (distances <= _GROSS * sizes))
        return np.where(strays, np.nan, with_nan(measured))

    def large(self, measured: Floats, queries: Array | slice = slice(None)) -> Array:
        """Which entities have values outside the limits that count all the same, since the entity is large."""
        return np.asarray((self.outliers(measured, queries) & ~np.isnan(self(measured, queries))).any(axis=(1, 2)))

    def _distances_and_sizes(self, measured: Floats, queries: Array | slice) -> tuple[Floats, Floats]:
        """Each value's distance from its median in robust SDs, and each entity's size: (entities, 1, features).

        The size is the distance that over half of a feature's values reach. It is 0 if over half are the same to the
        last digit, as a mark is, and as a lone value is.
        """
        low, high = (np.where(np.isfinite(limit), limit, np.nan)[queries] for limit in (self.low, self.high))
        values = with_nan(measured)
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = _GROSS * np.abs(2 * values - low - high) / (high - low)
        counts = np.sum(~np.isnan(distances), axis=1, keepdims=True)
        middle = np.maximum(counts - 1, 0) // 2
        values = np.where(np.isnan(distances), np.nan, values)
        sizes, usual = (np.take_along_axis(np.sort(each, axis=1), middle, axis=1) for each in (distances, values))
        return distances, np.where(2 * np.sum(values == usual, axis=1, keepdims=True) > counts, 0.0, sizes)


def with_nan(measured: Floats) -> Floats:
    """The measurements with NaN for every value that is not finite, or is large enough to overflow."""
    return np.where(np.abs(measured) < LARGEST_VALUE, measured, np.nan)


def present_mean(values: Floats, axis: int = 0) -> Floats:
    """The mean of the values along an axis that are not NaN, or 0 where all are. The axis is kept."""
    present = ~np.isnan(values)
    total = np.where(present, values, 0.0).sum(axis=axis, keepdims=True)
    return total / np.maximum(present.sum(axis=axis, keepdims=True), 1)


def filled(values: Floats, known: Floats) -> Floats:
    """The values, with the `known` entities' mean in place of each NaN."""
    lost = np.isnan(values)
    if not lost.any():
        return values
    # A constant feature must stay constant to the last digit, which a mean of its values need not be.
    mean = np.clip(present_mean(known), np.fmin.reduce(known), np.fmax.reduce(known))
    return np.where(lost, np.nan_to_num(mean), values)


def guessed(centred: Floats, lost: Array, known: int) -> Floats:
    """Centred rows with each `lost` value, a 0, guessed from the rest by probabilistic PCA of the first `known`."""
    if not lost.any():
        return centred
    spectrum = Spectrum.of(Matrix.of(centred[:known]))
    variances, rank = spectrum.values / known, min(_FACTORS, spectrum.rank // 2)
    noise = variances[rank:].sum() / (centred.shape[1] - rank)
    loadings, whole = spectrum.axes[:, :rank] * np.sqrt(variances[:rank]), centred.copy()
    for row in np.flatnonzero(lost.any(axis=1)):
        seen = loadings[~lost[row]]
        factors = np.linalg.solve(seen.T @ seen + noise * np.eye(rank), seen.T @ centred[row, ~lost[row]])
        whole[row, lost[row]] = loadings[lost[row]] @ factors
    return whole


def holds_no_level(centred: Floats) -> Array:
    """Which (query, feature) stay still while the feature's other queries move together, as one never recorded does.

    A level that queries share adds its variance to the covariance of every two of them. So a response holds none if
    the root mean square of its covariances with the other queries is at most half the mean of all the feature's.
    """
    partners = evenly_spaced(centred.shape[1], _MOST_QUERIES)
    own = np.arange(centred.shape[1])[:, None] == partners
    still = np.zeros(centred.shape[1:], bool)
    for feature, values in enumerate(np.moveaxis(centred, 2, 0)):
        present, whole = 1.0 * ~np.isnan(values), np.nan_to_num(values)
        pairs = np.where(own, 0.0, present.T @ present[:, partners])
        covariances = whole.T @ whole[:, partners] / np.where(pairs > 0, pairs, np.nan)
        sizes = np.sqrt(present_mean(np.square(covariances), axis=1)[:, 0])
        still[:, feature] = sizes <= present_mean(covariances.ravel()) / 2
    return still | (np.fmin.reduce(centred) == np.fmax.reduce(centred))


def _quantile(values: Floats, share: float) -> Floats:
    """A quantile along the first axis of the values that are not NaN, without interpolation. NumPy's is slow there."""
    places = np.round(share * np.maximum(np.sum(~np.isnan(values), axis=0) - 1, 0)).astype(np.intp)
    return np.take_along_axis(np.sort(values, axis=0), places[None], axis=0)[0]


def _unit_columns(measured: Floats) -> Floats:
    """Each query's and feature's deviations from its mean, scaled to length 1. A lost one is 0."""
    centred = np.nan_to_num(measured - present_mean(measured))
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where(lengths > 0, lengths, 1.0)


def _follows_other_queries(measured: Floats) -> Array:
    """For each feature, whether its values in different queries are correlated beyond chance, by a chi-squared test."""
    columns = _unit_columns(measured[:, evenly_spaced(measured.shape[1], _MOST_QUERIES)]).transpose(2, 1, 0)
    squares = np.square(np.triu(columns @ columns.swapaxes(1, 2), 1)).sum(axis=(1, 2))
    varying = columns.any(axis=2).sum(axis=1)
    pairs = np.maximum(varying * (varying - 1) // 2, 1)
    return np.asarray((len(measured) - 1) * squares > scipy.special.chdtri(pairs, _CHANCE))


def _repeats(first: Floats, again: Floats) -> Array:
    """For each feature, whether two repeats are correlated beyond chance, over all queries."""
    entities, queries, _ = first.shape
    total = np.sum(_unit_columns(first) * _unit_columns(again), axis=(0, 1))
    return np.asarray(total * np.sqrt((entities - 1) / queries) > -scipy.special.ndtri(_CHANCE))
