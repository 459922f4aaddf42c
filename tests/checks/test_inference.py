import numpy as np
import pytest
import scipy.spatial
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import r2_score, roc_auc_score

from latentcert.checks import neighbours
from latentcert.checks import resampling as inference
from latentcert.checks.resampling import pearson, spearman
from latentcert.checks.ridge import fit_probe, probe_score
from latentcert.checks.spectrum import Matrix, Spectrum


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_exact_sign_flip_equals_scipy(rng):
    differences = rng.standard_normal(11) + 0.4
    outside = stats.permutation_test(
        (differences,), np.mean, permutation_type="samples", alternative="greater", n_resamples=np.inf
    )
    assert inference.sign_flip_p(differences, 0) == pytest.approx(outside.pvalue)
    assert inference.sign_flip_p(differences, 0, draws=40_000) == pytest.approx(outside.pvalue, abs=0.01)


def test_no_difference_gives_one_and_full_separation_never_gives_zero():
    assert inference.sign_flip_p(np.zeros(10), 0) == inference.sign_flip_p(np.zeros(30), 0) == 1
    assert inference.sign_flip_p(np.ones(30), 0, draws=99) == 0.01
    assert inference.sign_flip_p(np.ones(8), 0) == 1 / 256


@pytest.mark.parametrize("broken", [np.nan, np.inf])
@pytest.mark.parametrize("units", [10, 30])
def test_a_value_that_is_not_finite_is_no_evidence(rng, broken, units):
    clean = rng.standard_normal(units)
    spoilt = np.append(clean[1:], broken)
    found = [
        inference.sign_flip_p(spoilt, 0),
        inference.matching_p(spoilt[:, None], clean[:, None], np.zeros(units), 0),
        inference.auroc(spoilt, clean),
        inference.rank_test_p(spoilt, clean),
    ]
    assert np.isnan(found).all()


def test_a_bootstrap_of_equal_values_has_no_width():
    assert inference.bootstrap_interval(np.full(12, 0.1), 0) == (0.1, 0.1)


def test_the_bootstrap_agrees_with_scipy(rng):
    values = rng.standard_normal(200)
    outside = stats.bootstrap((values,), np.mean, method="percentile", random_state=rng).confidence_interval
    assert inference.bootstrap_interval(values, 0) == pytest.approx(tuple(outside), abs=0.02)


def test_a_missing_p_value_still_counts_in_its_family(rng):
    assert inference.benjamini_hochberg([0.01, None, 0.04]) == [pytest.approx(0.03), None, pytest.approx(0.06)]
    p = rng.random(9)
    assert inference.benjamini_hochberg(list(p)) == pytest.approx(stats.false_discovery_control(p))


def test_auroc_and_the_binomial_interval_equal_outside_ones(rng):
    higher, lower = rng.integers(0, 6, 20).astype(float), rng.integers(0, 4, 9).astype(float)
    assert inference.auroc(higher, lower) == pytest.approx(roc_auc_score([1] * 20 + [0] * 9, [*higher, *lower]))
    for passes in (0, 3, 40):
        assert inference.binomial_interval(passes, 40) == pytest.approx(
            tuple(stats.binomtest(passes, 40).proportion_ci())
        )


def test_correlations_equal_scipy_and_a_common_cause_is_removed(rng):
    cause = rng.standard_normal(300)
    x, y = np.round(cause + 0.3 * rng.standard_normal((2, 300)), 1)
    assert spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
    assert abs(spearman(x, y, cause)) < 0.2
    assert pearson(x, np.ones(300)) is None


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_probe_reads_as_scikit_learn_does_at_any_scale(rng, scale):
    labels = np.arange(900) % 3
    x = (rng.standard_normal((900, 5)) + labels[:, None]) @ rng.standard_normal((5, 5))
    probe, _ = fit_probe(
        Spectrum.of(Matrix.of(x[:600] * scale)), labels[:600], Matrix.of(x[:600] * scale), labels[:600]
    )
    outside = LinearDiscriminantAnalysis().fit(x[:600], labels[:600])
    assert np.mean(probe(x[600:] * scale) == outside.predict(x[600:])) > 0.96


def test_numeric_states_are_scored_by_r_squared(rng):
    truth = rng.standard_normal((50, 2))
    read = truth + rng.standard_normal((50, 2)) * [0.1, 0.7]
    assert probe_score(read, truth) == pytest.approx(r2_score(truth, read))


@pytest.mark.parametrize("exact_rows", [10, 10_000])
def test_repeats_are_found_by_either_search(rng, monkeypatch, exact_rows):
    monkeypatch.setattr(neighbours, "_EXACT_ROWS", exact_rows)
    known = rng.standard_normal((500, 30)) + 1e4
    queries = np.vstack(
        [known[:5], known[5:10] + 0.01 * rng.standard_normal((5, 30)), rng.standard_normal((5, 30)) + 1e4]
    )
    assert (
        neighbours.has_neighbour(Matrix.of(queries), known, np.arange(500), 0.3).tolist() == [True] * 10 + [False] * 5
    )
    assert (
        neighbours.has_neighbour(Matrix.of(queries), known, np.arange(500), 1e-9).tolist() == [True] * 5 + [False] * 10
    )


@given(
    st.integers(1, 90), st.sampled_from([1e-9, 1e-4, 0.3, 3.0]), st.sampled_from([1e-30, 1.0, 1e30]), st.integers(0, 99)
)
def test_the_projected_search_equals_measuring_every_distance(width, radius, unit, seed):
    rng = np.random.default_rng(seed)
    known = rng.standard_normal((200, width)) + 50 * rng.integers(2, size=(200, 1))
    offsets = rng.standard_normal((80, width))
    offsets *= radius * rng.choice([0, 0.99, 1.01, 5], (80, 1)) / np.linalg.norm(offsets, axis=1, keepdims=True)
    queries = known[:80] + offsets
    found = neighbours.has_neighbour(Matrix.of(unit * queries), unit * known, np.arange(200), unit * radius)
    assert found.tolist() == (scipy.spatial.distance.cdist(queries, known).min(axis=1) <= radius).tolist()


def test_spacing_ignores_neighbours_of_the_same_unit():
    points = np.array([[0.0], [0.1], [5.0], [5.1]])
    assert neighbours.median_spacing(points, np.arange(4), np.array([0, 0, 1, 1]), 4) == pytest.approx(4.95)
