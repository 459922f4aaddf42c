"""Ridge regression and linear probes, against scikit-learn and plain algebra."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge as OutsideRidge
from sklearn.metrics import r2_score

from latentcert.checks import arrays
from latentcert.checks.ridge import PENALTIES, Ridge, first_best, fit_probe, full_rank_fit, probe_score
from latentcert.checks.spectrum import Matrix, Moments, Spectrum
from latentcert.checks.tridiagonal import Tridiagonal, leading_eigenpairs


def problem(rows, width, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows + 15, width)) + 3
    y = x @ rng.standard_normal((width, width)) + rng.standard_normal(x.shape)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def ridge(x, y, weights=None):
    return Ridge.of(Spectrum.of(Matrix.of(x), weights), Matrix.of(y))


@pytest.mark.parametrize("shape", [(60, 12), (20, 50)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("rank", [None, 4])
def test_a_fit_equals_scikit_learn_with_its_fitted_values_truncated(shape, weighted, rank):
    x, y, new, _ = problem(*shape)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(x)) if weighted else np.ones(len(x))
    weights /= weights.mean()
    centred = (x - np.average(x, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
    singular = np.linalg.svd(centred, compute_uv=False)
    outside = OutsideRidge(alpha=0.1 * np.mean(singular[singular > 1e-7 * singular[0]] ** 2)).fit(x, y, weights)
    directions = np.linalg.svd(centred @ outside.coef_.T)[2][:rank]
    mean = np.average(y, axis=0, weights=weights)
    expected = mean + (outside.predict(new) - mean) @ directions.T @ directions
    np.testing.assert_allclose(ridge(x, y, weights if weighted else None).fit(0.1, rank)(new), expected, atol=1e-8)


def tridiagonal(x):
    rows = Matrix.of(x)
    if len(x) <= x.shape[1]:
        return Tridiagonal.of_products(rows, x @ x.T, lambda new: x @ new.T)
    return Tridiagonal.of_scatter(rows, Moments.of(rows))


@given(st.integers(2, 40), st.integers(2, 40), st.integers(1, 12), st.integers(0, 99))
def test_a_tridiagonal_basis_gives_what_principal_axes_do(rows, width, targets, seed):
    x, y, new, truth = problem(rows, width, seed)
    assume(basis := tridiagonal(x))
    y, truth, ranks = y[:, :targets], truth[:, :targets], [1, 4, None]
    fast, plain = Ridge.of(basis, Matrix.of(y)), ridge(x, y)
    assert (basis.rank, basis.scale) == (plain.spectrum.rank, pytest.approx(plain.spectrum.scale))
    errors = (each.squared_errors(new, truth, PENALTIES, ranks) for each in (fast, plain))
    np.testing.assert_allclose(*errors, rtol=1e-5, atol=1e-6)
    for penalty, rank in itertools.product((0.0, 1e-3, 10.0), ranks):
        np.testing.assert_allclose(fast.fit(penalty, rank)(new), plain.fit(penalty, rank)(new), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(60, 12), (20, 50)])
def test_rows_that_lack_a_dimension_are_left_to_principal_axes(shape):
    x, y, _, _ = problem(*shape)
    assert tridiagonal(x) is not None
    x[0], x[:, 0] = x[1], x[:, 1]
    x[0, 0] = x[1, 0]
    assert tridiagonal(x) is tridiagonal(np.ones(shape)) is None
    assert full_rank_fit(Moments.of(Matrix.of(x), Matrix.of(y)), 0.1) is None


@pytest.mark.parametrize("penalty", [0.0, 1e-4, 10.0])
def test_cholesky_and_a_merged_map_give_the_plain_fit(penalty):
    x, y, new, _ = problem(60, 12)
    plain = ridge(x, y).fit(penalty)
    np.testing.assert_array_equal(plain.merged().right, np.eye(12))
    for fast in (full_rank_fit(Moments.of(Matrix.of(x), Matrix.of(y)), penalty), plain.merged()):
        np.testing.assert_allclose(fast(new), (new - plain.centre) @ plain.left @ plain.right + plain.bias, atol=1e-10)


@pytest.mark.parametrize("weighted", [False, True])
def test_moments_of_blocks_far_from_the_origin_are_those_of_the_whole(monkeypatch, weighted):
    monkeypatch.setattr(arrays, "_BLOCK_VALUES", 500)
    x, y, _, _ = problem(200, 8)
    x += 1e6 + np.arange(200)[:, None]
    x[:, 3], weights = 0.1, np.linspace(0.5, 1.5, 200) if weighted else None
    moments, expected = Moments.of(Matrix.of(x), Matrix.of(y), weights), np.cov(x.T, y.T, ddof=0, aweights=weights)
    np.testing.assert_allclose(np.hstack([moments.gram, moments.cross]) / 200, expected[:8], atol=1e-7)
    np.testing.assert_allclose(moments.bias, np.average(y, axis=0, weights=weights))
    assert not moments.gram[3].any()


@given(
    st.lists(st.sampled_from([0.0, 1e-17, 1e-8, 0.3, 1.0, 1.0 + 1e-12, 1.001, 50.0]), min_size=2, max_size=80),
    st.integers(1, 12),
    st.booleans(),
    st.sampled_from([1e-200, 1.0, 1e200]),
)
def test_leading_eigenpairs_hold_among_ties_and_zeros(values, count, rotated, unit):
    size = len(values)
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0] if rotated else np.eye(size)
    gram, tolerance = basis * values @ basis.T, 1e-11 * max(values)
    found, vectors = leading_eigenpairs(unit * gram, count)
    np.testing.assert_allclose(found / unit, sorted(values, reverse=True)[:count], atol=tolerance)
    np.testing.assert_allclose(gram @ vectors, vectors * (found / unit), atol=tolerance)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(found)), atol=1e-11)


@given(st.integers(2, 40), st.integers(1, 40), st.integers(0, 99))
def test_the_grid_equals_fitting_each_cell(rows, width, seed):
    x, y, new, truth = problem(rows, width, seed)
    fits, ranks = ridge(x, y), [1, 4, 16, None]
    plain = [[np.square(fits.fit(p, r)(new) - truth).sum(axis=1) for r in ranks] for p in PENALTIES]
    np.testing.assert_allclose(fits.squared_errors(new, truth, PENALTIES, ranks), plain, rtol=1e-6, atol=1e-6)
    alone = fits.squared_errors(new, truth, PENALTIES, [None])
    np.testing.assert_allclose(alone, np.array(plain)[:, -1:], rtol=1e-6, atol=1e-6)


def test_scaling_float32_values_or_weights_by_a_billion_changes_nothing():
    x, y, new, _ = (a.astype(np.float32) for a in problem(20, 256))
    weights = np.linspace(1, 2, 20)
    expected = ridge(x, y, weights).fit(1e-10)(new)
    big = np.float32(1e9)
    np.testing.assert_allclose(ridge(x, y, weights * 1e9).fit(1e-10)(new), expected, rtol=1e-9)
    np.testing.assert_allclose(ridge(x * big, y * big, weights).fit(1e-10)(new * big) / 1e9, expected, atol=1e-4)


def test_tied_singular_values_and_shuffled_rows_give_the_same_map():
    x = np.vstack([np.eye(6), -np.eye(6)])
    y = x * [3, 2, 2, 2, 1, 1]
    order = np.random.default_rng(0).permutation(12)
    for rank in range(1, 6):
        np.testing.assert_allclose(
            ridge(x[order], y[order]).fit(1e-3, rank)(x), ridge(x, y).fit(1e-3, rank)(x), atol=1e-12
        )


def test_blocks_of_rows_equal_the_whole(monkeypatch):
    x, y, new, _ = problem(200, 8)
    whole = ridge(x, y).fit(0.01)(new)
    monkeypatch.setattr(arrays, "_BLOCK_VALUES", 56)
    np.testing.assert_allclose(ridge(x, y).fit(0.01)(new), whole, rtol=1e-10)


def test_the_first_of_a_tie_wins():
    assert first_best(np.array([[0.3, 0.2 + 1e-9], [0.2, 0.25]])) == (0, 1)


def test_nearly_collinear_wide_sources_give_the_solution_of_an_svd():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20, 3)) @ rng.standard_normal((3, 60)) + 2e-6 * rng.standard_normal((20, 60))
    y = 5 + rng.standard_normal((20, 4))
    left, singular, right = (
        part[..., :19] if axis < 2 else part[:19] for axis, part in enumerate(np.linalg.svd(x - x.mean(axis=0)))
    )
    gains = singular / (singular**2 + 1e-10 * np.mean(singular**2))
    expected = right.T @ (gains[:, None] * (left.T @ (y - y.mean(axis=0))))
    np.testing.assert_allclose(ridge(x, y).fit(1e-10).matrix, expected, atol=1e-6 * np.abs(expected).max())


@given(st.lists(st.integers(1, 30), min_size=2, max_size=4), st.integers(1, 12), st.integers(0, 99))
def test_sums_of_cross_products_equal_one_fit_of_all_the_rows(sizes, width, seed):
    x, y, new, _ = problem(sum(sizes), width, seed)
    x += 1e3 + np.repeat(np.arange(len(sizes)), sizes)[:, None]
    each = [ridge(*part) for part in zip(*(np.split(a, np.cumsum(sizes)[:-1]) for a in (x, y)), strict=True)]
    pooled, plain = Ridge.pooled(each, Matrix.of(x)), ridge(x, y)
    assert pooled.spectrum.rank == plain.spectrum.rank
    np.testing.assert_allclose(pooled.fit(0.01, 3)(new + 1e3), plain.fit(0.01, 3)(new + 1e3), atol=1e-7)


@pytest.mark.parametrize("rank", [1, 3, None])
def test_few_targets_are_fitted_as_if_the_rest_were_zero(rank):
    x, y, new, _ = problem(40, 30)
    padded = ridge(x, np.hstack([y[:, :5], np.zeros((40, 60))])).fit(0.1, rank)(new)
    np.testing.assert_allclose(ridge(x, y[:, :5]).fit(0.1, rank)(new), padded[:, :5], atol=1e-8)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_probe_reads_as_scikit_learn_does_at_any_scale(scale):
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    x = (rng.standard_normal((900, 5)) + labels[:, None]) @ rng.standard_normal((5, 5))
    probe, _ = fit_probe(
        Spectrum.of(Matrix.of(x[:600] * scale)), labels[:600], Matrix.of(x[:600] * scale), labels[:600]
    )
    outside = LinearDiscriminantAnalysis().fit(x[:600], labels[:600])
    assert np.mean(probe(x[600:] * scale) == outside.predict(x[600:])) > 0.96


def test_numeric_states_are_scored_by_r_squared():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((50, 2))
    read = truth + rng.standard_normal((50, 2)) * [0.1, 0.7]
    assert probe_score(read, truth) == pytest.approx(r2_score(truth, read))
