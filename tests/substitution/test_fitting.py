"""The chart, the compilers and the three distances, against plain computations."""

import numpy as np
import polars as pl
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from latentcert.checks.spectrum import Chart
from latentcert.substitution.compilers import PAPERS_FORM, Form, Ridge, designs, with_constant
from latentcert.substitution.heldout import distance_rows
from latentcert.substitution.screening import Screen, guessed
from tests.sensors import judge, related, sensed


def test_the_estimators_average_38_684_and_76_terms_for_19_entities():
    rng = np.random.default_rng(0)
    points = {(modality, panel): rng.standard_normal((19, 3)) for modality in "ab" for panel in (0, 1)}
    crossed = [(points["a", 0], points["b", 1]), (points["a", 1], points["b", 0])]
    terms = {
        "same": [u[i] - v[i] for u, v in crossed for i in range(19)],
        "wrong": [u[i] - v[j] for u, v in crossed for i in range(19) for j in range(19) if i != j],
        "population": [u[i] for u in points.values() for i in range(19)],
    }
    assert [len(each) for each in terms.values()] == [38, 684, 76]
    rows = distance_rows(pl.DataFrame({"entity": range(19)}), points, 2.0)
    for name, each in terms.items():
        assert rows[name].mean() == pytest.approx(np.square(each).sum(axis=1).mean() / 2)


@pytest.mark.parametrize(("width", "group_size"), [(40, 1), (3, 10)])
@pytest.mark.parametrize("form", [PAPERS_FORM, Form("raw", "gaussian")])
def test_a_compiler_equals_scikit_learns_kernel_ridge_with_any_entities_left_out(form, width, group_size, rng):
    x = rng.standard_normal((35, 1, width))
    y, groups = x[:30, 0, :2] + rng.standard_normal((30, 2)), np.arange(30) // group_size
    z = (x[:, 0] - x[:30, 0].mean(axis=0)) / x[:30, 0].std(axis=0)
    kernel = 1 + (z @ z.T / width if form.kernel == "linear" else rbf_kernel(z, gamma=0.5 / width))
    known, new, model = kernel[:30, :30], kernel[30:, :30], KernelRidge(alpha=0.1, kernel="precomputed")
    ((_, ours, theirs),) = designs(x[:30], x[30:], form)
    ridge, theirs = Ridge.of(with_constant(ours)), with_constant(theirs)
    np.testing.assert_allclose(ridge.predict(theirs, y, 0.1), model.fit(known, y).predict(new), atol=1e-8)
    left_out = cross_val_predict(model, known, y, groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(ridge.left_out(y, groups, [0.1])[0], y - left_out, atol=1e-8)
    without = ridge.predict_without(theirs, y, 0.1, [np.arange(4)] * 5)
    np.testing.assert_allclose(without, model.fit(known[4:, 4:], y[4:]).predict(new[:, 4:]), atol=1e-8)


def test_the_charts_rank_is_chosen_unless_it_is_set_or_the_fit_is_the_papers(rng):
    latent = rng.standard_normal((100, 7))
    data = {name: sensed(latent, rng, noise=0.1) for name in ("touch", "sound")}
    ranks = [judge(data, protocol=given)[1]["chart.rank"] for given in ({}, {"chart_rank": 5}, {"ridge": 1e-3})]
    assert ranks == [7, 5, 3]


def test_the_screen_takes_out_spikes_marks_and_idle_channels_and_spares_peaks_that_repeat(rng):
    clean, bridge = related(rng)["touch"], np.ones(18, bool)
    clean[..., 5:] = rng.standard_normal(clean[..., 5:].shape)

    def screened(values):
        screen = Screen.of_responses(values[:70, :, 0], values[70:, :, 0], values[70:, :, 1], bridge)
        return screen.outliers(values[:, :, 0]), screen.live.tolist()

    outliers, live = screened(clean)
    assert (outliers.any(), live) == (False, [True] * 5 + [False] * 5)
    odd = rng.random((100, 18, 1, 10)) < 0.02
    assert np.array_equal(screened(np.where(odd, -999, clean))[0], odd[:, :, 0])
    assert not screened(clean + 50 * odd)[0].any()


def test_a_lost_value_is_guessed_from_the_rest_of_its_row(rng):
    rows = rng.standard_normal((200, 2)) @ rng.standard_normal((2, 30)) + 0.05 * rng.standard_normal((200, 30))
    lost = rng.random(rows.shape) < 0.03
    assert np.std((guessed(np.where(lost, 0, rows), lost, 150) - rows)[lost]) < 0.25 * rows.std()


def test_a_chart_keeps_its_axes_under_shuffled_rows_and_tied_singular_values():
    rows = (
        np.vstack([np.eye(5), -np.eye(5)])
        * [3, 2, 2, 2, 1]
        @ np.linalg.qr(np.random.default_rng(0).standard_normal((5, 5)))[0]
    )
    chart = Chart.of(rows, 3)
    np.testing.assert_allclose(Chart.of(rows[np.random.default_rng(1).permutation(10)], 3).axes, chart.axes, atol=1e-9)
    assert (chart.axes[np.abs(chart.axes).argmax(axis=0), range(3)] > 0).all()


def test_the_screen_keeps_a_large_entity_but_not_its_spike_nor_an_entity_of_marks(rng):
    values = rng.standard_normal((100, 12, 2))
    screen, lost = Screen.of_outliers(values), np.zeros(values.shape, bool)
    values[:2, :, 0] += 30
    values[2, :, 0] += np.linspace(2, 14, 12)
    lost[1, 5, 0] = lost[0, 3, 1] = lost[3] = lost[4, :7] = True
    values[lost] = -999
    values[5, :6, 0], lost[5, :6, 0] = 100 + np.arange(6), True
    assert np.array_equal(np.isnan(screen(values)), lost)
    assert np.flatnonzero(screen.large(values)).tolist() == [0, 1, 2]
    assert np.isnan(screen(values[:1, :1], slice(1))[0, 0, 0])
