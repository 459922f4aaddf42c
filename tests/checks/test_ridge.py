"""Ridge regression and linear probes, against scikit-learn and plain algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge as OutsideRidge
from sklearn.metrics import r2_score

from latentcert.checks import arrays
from latentcert.checks.ridge import PENALTIES, Ridge, first_best, fit_probe, probe_score
from latentcert.checks.spectrum import Matrix, Spectrum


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
