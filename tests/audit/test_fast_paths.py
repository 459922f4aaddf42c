"""Each shortcut against the plain computation, also where the data is nearly collinear."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from latentcert.audit.closure.refit import Grid, Regression
from latentcert.audit.closure.scales import Scales, nearest
from latentcert.audit.forest import Walks
from latentcert.audit.ridge import Map, Pooled, Ridge, rows_of, spans

ROWS, WIDTH = 600, 12
DISCRETE = SimpleNamespace(inputs_of=lambda walks: None)


@pytest.fixture(autouse=True)
def _many_blocks(monkeypatch):
    monkeypatch.setattr("latentcert.checks.arrays._BLOCK_VALUES", 2**13)


def cloud(rng, faintest):
    """Rows away from the origin, whose axes have SDs from 1 down to `faintest`."""
    turn = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
    return 5 + rng.standard_normal((ROWS, WIDTH)) * np.geomspace(1, faintest, WIDTH) @ turn


def whole(array):
    return rows_of(array, np.arange(len(array)))


@pytest.mark.parametrize("faintest", [1, 2e-4, 1e-6])
def test_ridge_weights_are_those_of_sums_in_extended_precision(faintest):
    rng = np.random.default_rng(0)
    x, y = cloud(rng, faintest), cloud(rng, 1)
    span = spans(whole(x))(0)
    long_x, long_y = (each.astype(np.longdouble) - each.mean(axis=0, dtype=np.longdouble) for each in (x, y))
    plain = ((long_x @ span.axes).T @ long_y / (span.values + 1e-10 * span.unit)[:, None]).astype(float)
    ridge = Ridge(span, whole(y))
    assert len(span.values) == WIDTH
    assert (np.abs(ridge.weights(1e-10) - plain).max(axis=1) < 1e-14 / faintest * np.abs(plain).max(axis=1)).all()
    assert ridge.intercept == pytest.approx(y.mean(axis=0), rel=1e-14)


@pytest.mark.parametrize(("faintest", "pools"), [(1, True), (1e-2, True), (1e-6, False)])
def test_pooled_sums_give_the_regression_on_all_rows(faintest, pools):
    rng = np.random.default_rng(0)
    site = np.vstack([cloud(rng, faintest) + np.arange(ROWS)[:, None] // 200 / 10, cloud(rng, 1)])
    walks, parts = Walks(np.arange(2 * ROWS).reshape(2, -1).T), Pooled()
    for rows in (slice(200), slice(200, 250), slice(250, None)):
        parts.add(Regression.of(DISCRETE, site, walks[rows], None).ridge(0))
    pooled, plain = Regression.pooled(site, walks, parts), Regression.of(DISCRETE, site, walks, None)
    assert (pooled is not None) == pools
    if pooled:
        assert pooled.map(0, 1e-10, 3)(site[:ROWS]) == pytest.approx(plain.map(0, 1e-10, 3)(site[:ROWS]), abs=1e-10)


@pytest.mark.parametrize("relative", [True, False])
@pytest.mark.parametrize(("faintest", "noise"), [(1, 0.1), (1, 1e-3), (1, 0), (1e-6, 0.1), (1e-6, 1e-9)])
def test_dev_errors_are_those_of_applying_each_map(faintest, noise, relative):
    rng = np.random.default_rng(0)
    sources = cloud(rng, faintest)
    moves = sources @ rng.standard_normal((WIDTH, 3)) @ rng.standard_normal((3, WIDTH))
    site = np.vstack([sources, sources + moves + noise * rng.standard_normal(moves.shape)])
    walks = Walks(np.arange(2 * ROWS).reshape(2, -1).T)
    train, dev = walks[:300], walks[300:]
    grid = Grid([1e-10, 1e-3, 1.0], [1, 3, 8, None], relative, Scales(1, 1, 1, 0, 4, 0, WIDTH), DISCRETE, site)
    regression = Regression.of(DISCRETE, site, train, None)

    def plain(penalty, rank):
        missed = np.linalg.norm(regression.map(0, penalty, rank)(site[dev.source]) - site[dev.end], axis=1)
        moved = np.linalg.norm(site[dev.end] - site[dev.source], axis=1)
        return np.mean(missed / moved) if relative else np.sqrt(np.mean(missed**2) / 4)

    expected = np.array([[plain(penalty, rank) for rank in grid.ranks] for penalty in grid.penalties])
    assert grid.errors(regression, 0, dev)[0] == pytest.approx(expected, rel=1e-11, abs=1e-14)


@pytest.mark.parametrize(("rank", "gain", "merges"), [(WIDTH, 1, True), (2, 1, False), (WIDTH, 1e4, False)])
def test_a_map_is_merged_only_where_that_is_cheaper_and_as_accurate(rank, gain, merges):
    rng = np.random.default_rng(0)
    left = np.linalg.qr(rng.standard_normal((WIDTH, rank)))[0]
    factored = Map(np.full(WIDTH, 5.0), left, gain * rng.standard_normal((rank, WIDTH)), np.ones(WIDTH))
    points = cloud(rng, 1e-6)
    assert (factored.merged().right is None) == merges
    assert factored.merged()(points) == pytest.approx(factored(points), abs=1e-13)


@pytest.mark.parametrize("least", [0, 0.5])
@pytest.mark.parametrize("faintest", [1, 1e-6])
def test_nearest_is_the_least_of_all_distances(faintest, least):
    rng = np.random.default_rng(0)
    site, unit = cloud(rng, faintest), rng.integers(5, size=ROWS)
    site[-50:] = site[:50] + 1e-9 * rng.standard_normal((50, WIDTH))
    distances = cdist(site[:100], site)
    distances[(unit[:100, None] == unit) | (distances < least)] = np.inf
    found = nearest(site[:100], site, np.arange(ROWS), (unit[:100], unit), least)
    assert found == pytest.approx(distances.min(axis=1), rel=1e-14, abs=0)
