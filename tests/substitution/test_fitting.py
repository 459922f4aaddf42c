"""The chart, the compilers and the three distances, against plain computations."""

import numpy as np
import polars as pl
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from latentcert.checks.spectrum import Chart
from latentcert.substitution.fitting import RIDGES, fit_compiler
from latentcert.substitution.heldout import distance_rows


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


@pytest.mark.parametrize(("width", "group_size"), [(40, 2), (3, 10)])
def test_auto_ridge_equals_scikit_learn_leaving_out_groups(width, group_size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((30, width))
    y, groups = x[:, :2] + 1.5 * rng.standard_normal((30, 2)), np.arange(30) // group_size
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    models = {r: KernelRidge(alpha=r, kernel="poly", degree=1, gamma=1 / width, coef0=1) for r in RIDGES}
    errors = {
        r: np.square(cross_val_predict(m, z, y, groups=groups, cv=LeaveOneGroupOut()) - y).sum()
        for r, m in models.items()
    }
    compiler, ridge = fit_compiler(x, y, groups, "auto")
    assert ridge == min(errors, key=errors.get) != RIDGES[0]
    np.testing.assert_allclose(compiler(x), models[ridge].fit(z, y).predict(z), atol=1e-9)


def test_a_chart_keeps_its_axes_under_shuffled_rows_and_tied_singular_values():
    rows = (
        np.vstack([np.eye(5), -np.eye(5)])
        * [3, 2, 2, 2, 1]
        @ np.linalg.qr(np.random.default_rng(0).standard_normal((5, 5)))[0]
    )
    chart = Chart.of(rows, 3)
    np.testing.assert_allclose(Chart.of(rows[np.random.default_rng(1).permutation(10)], 3).axes, chart.axes, atol=1e-9)
    assert (chart.axes[np.abs(chart.axes).argmax(axis=0), range(3)] > 0).all()
