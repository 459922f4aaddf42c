"""The fitter's short cuts, against fitting each map plainly on its principal axes."""

import numpy as np
import pytest

from latentcert.checks.ridge import Ridge
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.checks.tridiagonal import Tridiagonal
from latentcert.inputs.forest import Moves
from latentcert.trajectories.closure.maps import ErrorMetric, MapFitter
from latentcert.trajectories.closure.settings import ClosureProtocol

WIDTH = 8


def steps(count, components=0, flat=False):
    """Synthetic steps, whose starts lack a dimension if they are `flat`."""
    rng = np.random.default_rng(0)
    h, u = 5 + rng.standard_normal((count, WIDTH)), rng.standard_normal((count, components))
    h[:, 0] = h[:, 1] if flat else h[:, 0]
    ends = h @ rng.standard_normal((WIDTH, WIDTH)) + u.sum(axis=1, keepdims=True) + rng.standard_normal(h.shape)
    moves = Moves(np.arange(2 * count).reshape(2, -1).T, u[:, None] if components else None)
    array = np.vstack([h, ends])
    return array, moves, MapFitter(array, ClosureProtocol(), ErrorMetric("relative", 0.0, 1.0), 0)


@pytest.mark.parametrize(
    ("count", "flat", "basis"),
    [
        (6, False, Spectrum),
        (30, False, Tridiagonal),
        (90, False, Tridiagonal),
        (34, True, Spectrum),
        (90, True, Spectrum),
    ],
)
def test_a_map_of_continuous_actions_is_the_plain_one_in_either_basis(count, flat, basis):
    array, moves, fitter = steps(count + 40, 3, flat)
    train, dev = moves[:count], moves[count:]
    assert isinstance(fitter.ridge(train).spectrum, basis)
    found, h, u = fitter.select(train, (array, dev)), array[train.start], train.all_inputs

    z, v = (h - h.mean(axis=0)) / np.sqrt(h.var(axis=0).mean()), (u - u.mean(axis=0)) / u.std(axis=0)
    features = np.hstack([z, v, *(each[:, None] * z for each in v.T)])
    np.testing.assert_allclose(found.design(h, u), features, atol=1e-12)
    np.testing.assert_allclose(found(h, u), h + found.displacement(features), atol=1e-10)
    ridge = Ridge.of(Spectrum.of(Matrix.of(features)), Matrix.of(array[train.target] - h))
    plain, new = fitter.select(train, (array, dev), ridge=ridge), (array[dev.start], dev.all_inputs)
    assert (found.penalty, found.rank) == (plain.penalty, plain.rank)
    np.testing.assert_allclose(found.dev_errors, plain.dev_errors, rtol=1e-7)
    np.testing.assert_allclose(found(*new), plain(*new), atol=1e-8)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("rank", [2, None])
def test_maps_on_growing_counts_equal_those_fitted_afresh(flat, rank):
    (array, moves, fitter), afresh, counts = steps(100, flat=flat), steps(100, flat=flat)[2], [3, 12, 12, 25, 100]
    for count, grown in zip(counts, fitter.growing(moves, counts, 0.5, rank), strict=True):
        np.testing.assert_allclose(grown(array), afresh.refit(moves[:count], 0.5 / count, rank)(array), atol=1e-9)
