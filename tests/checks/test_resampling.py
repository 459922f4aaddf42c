"""P-values, intervals and measures of effect over units."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from latentcert.checks import resampling
from latentcert.checks.resampling import pearson, spearman


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_exact_sign_flip_equals_scipy(rng):
    differences = rng.standard_normal(11) + 0.4
    outside = stats.permutation_test(
        (differences,), np.mean, permutation_type="samples", alternative="greater", n_resamples=np.inf
    )
    assert resampling.sign_flip_p(differences, 0) == pytest.approx(outside.pvalue)
    assert resampling.sign_flip_p(differences, 0, draws=40_000) == pytest.approx(outside.pvalue, abs=0.01)


def test_no_difference_gives_one_and_full_separation_never_gives_zero():
    assert resampling.sign_flip_p(np.zeros(10), 0) == resampling.sign_flip_p(np.zeros(30), 0) == 1
    assert resampling.sign_flip_p(np.ones(30), 0, draws=99) == 0.01
    assert resampling.sign_flip_p(np.ones(8), 0) == 1 / 256


@pytest.mark.parametrize("broken", [np.nan, np.inf])
@pytest.mark.parametrize("units", [10, 30])
def test_a_value_that_is_not_finite_is_no_evidence(rng, broken, units):
    clean = rng.standard_normal(units)
    spoilt = np.append(clean[1:], broken)
    found = [
        resampling.sign_flip_p(spoilt, 0),
        resampling.auroc(spoilt, clean),
        resampling.rank_test_p(spoilt, clean),
    ]
    assert np.isnan(found).all()


def test_a_bootstrap_of_equal_values_has_no_width():
    assert resampling.bootstrap_interval(np.full(12, 0.1), 0) == (0.1, 0.1)


def test_the_bootstrap_agrees_with_scipy(rng):
    values = rng.standard_normal(200)
    outside = stats.bootstrap((values,), np.mean, method="percentile", rng=rng).confidence_interval
    assert resampling.bootstrap_interval(values, 0) == pytest.approx(tuple(outside), abs=0.02)


def test_adjusted_p_values_are_those_of_the_step_up_rule_and_leave_out_a_missing_test():
    adjusted = resampling.benjamini_hochberg([0.04, np.nan, 0.01, 0.03, 0.5])
    assert adjusted == pytest.approx([0.16 / 3, np.nan, 0.04, 0.16 / 3, 0.5], nan_ok=True)


def test_auroc_and_the_binomial_interval_equal_outside_ones(rng):
    higher, lower = rng.integers(0, 6, 20).astype(float), rng.integers(0, 4, 9).astype(float)
    assert resampling.auroc(higher, lower) == pytest.approx(roc_auc_score([1] * 20 + [0] * 9, [*higher, *lower]))
    for passes in (0, 3, 40):
        assert resampling.binomial_interval(passes, 40) == pytest.approx(
            tuple(stats.binomtest(passes, 40).proportion_ci())
        )


def test_correlations_equal_scipy_and_a_common_cause_is_removed(rng):
    cause = rng.standard_normal(300)
    x, y = np.round(cause + 0.3 * rng.standard_normal((2, 300)), 1)
    assert spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
    assert abs(spearman(x, y, cause)) < 0.2
    assert pearson(x, np.ones(300)) is None


def test_an_interval_of_a_ratio_agrees_with_scipys_bootstrap_over_units():
    rng = np.random.default_rng(0)
    above, below = rng.gamma(2, size=(2, 60, 5))
    outside = stats.bootstrap(
        (above.sum(axis=1), below.sum(axis=1)),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        rng=rng,
    )
    interval = resampling.figure_interval(np.divide, [above.ravel(), below.ravel()], np.repeat(np.arange(60), 5), 0)
    assert interval == pytest.approx(tuple(outside.confidence_interval), rel=0.02)


@pytest.mark.parametrize("units", [3, 9, 12])
def test_sums_that_tie_but_for_rounding_count_as_ties(units):
    tenths = np.tile([1.0, 2.0, -3.0], units // 3)
    assert resampling.sign_flip_p(tenths / 10, 0) == resampling.sign_flip_p(tenths, 0)


def test_the_sign_flip_is_exact_up_to_thirteen_units_and_then_drawn():
    assert resampling.sign_flip_p(np.ones(1), 0) == 1 / 2
    assert resampling.sign_flip_p(np.ones(13), 0) == 1 / 2**13
    assert resampling.sign_flip_p(np.ones(40), 0) == 1 / 10_000
    assert resampling.sign_flip_p(np.ones(2_001), 0) == 1 / 1_000


@pytest.mark.parametrize("units", [14, 30, 300])
def test_a_drawn_sign_flip_of_equal_sizes_is_the_sign_test(units):
    wins = units * 3 // 5
    signs = np.where(np.arange(units) < wins, 1.0, -1.0)
    expected = stats.binomtest(wins, units, alternative="greater").pvalue
    assert resampling.sign_flip_p(signs, 0) == pytest.approx(expected, abs=4 * np.sqrt(expected / 9_999))


@pytest.mark.parametrize("statistic", [resampling.sign_flip_p, resampling.bootstrap_interval])
def test_the_draws_follow_from_the_seed(rng, statistic):
    values = rng.standard_normal(50)
    assert statistic(values, 1) == statistic(values, 1) != statistic(values, 2)


def test_degenerate_samples_give_their_intervals_without_a_warning():
    units, one = np.arange(6), np.eye(6)[0]
    assert resampling.bootstrap_interval(np.array([2.0]), 0) == (2, 2)
    assert np.isnan(resampling.bootstrap_interval(np.array([1.0, np.inf]), 0)).all()
    assert resampling.figure_interval(np.divide, [3 * one, one], units, 0) == (3, 3)
    assert resampling.figure_interval(np.divide, [one, 0 * one], units, 0) is None
    assert resampling.figure_interval(np.divide, [one, one], 0 * units, 0) is None


@pytest.mark.parametrize("family", [[], [np.nan], [0.2]])
def test_a_family_of_at_most_one_test_is_not_adjusted(family):
    assert resampling.benjamini_hochberg(family) == pytest.approx(family, nan_ok=True)
