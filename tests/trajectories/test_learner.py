"""The learner finds what is there, finds nothing in noise, and never sees the rows that it predicts."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

from latentcert.trajectories.learner import GROUPS, HELD, Inputs, Learner, twins_agree
from latentcert.trajectories.regressions import bagged_trees

ROWS = 900
UNITS = np.arange(ROWS) // 10
GROUP = np.where(UNITS >= 70, HELD, UNITS % GROUPS)
IS_HELD, ONE = GROUP == HELD, np.zeros(1, np.int64)


def predicted(x, y, network=False):
    inputs = Inputs(x[:, :1], x, [x])
    return Learner.of(inputs, y[:, None], ONE, UNITS, GROUP, network=network)(inputs, GROUP)[:, 0]


@pytest.mark.parametrize(
    "function",
    [lambda x: x @ [1.0, -2.0], lambda x: np.sin(2 * x[:, 0]) * x[:, 1], lambda x: 2.0 * (x[:, 0] > 0.3)],
    ids=["line", "wave", "step"],
)
def test_it_recovers_a_function_under_noise(function):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.5, 1.5, (ROWS, 2))
    guess = predicted(x, function(x) + 0.2 * rng.standard_normal(ROWS))
    assert np.square(guess - function(x))[IS_HELD].mean() < 0.05 * function(x).var()


def test_it_predicts_nothing_of_noise():
    rng = np.random.default_rng(0)
    assert not predicted(rng.standard_normal((ROWS, 2)), rng.standard_normal(ROWS)).any()


def test_held_out_targets_change_no_prediction():
    x = np.random.default_rng(0).standard_normal((ROWS, 2))
    y = np.sin(2 * x[:, 0])
    np.testing.assert_array_equal(predicted(x, np.where(IS_HELD, 100.0, y)), predicted(x, y))


def test_near_neighbours_tell_fine_waves_from_noise_and_from_rare_jumps():
    rng = np.random.default_rng(0)
    x, jumps = rng.standard_normal((ROWS, 2)), rng.random(ROWS) < 0.03
    left = np.column_stack([np.sin(15 * x[:, 0]), rng.standard_normal(ROWS), jumps - jumps.mean()])
    assert twins_agree(x, left, np.arange(3), UNITS, least=0.5).tolist() == [True, False, False]


@pytest.mark.parametrize("columns", [1, 3])
def test_the_bagged_trees_are_scikit_learns_random_forest(columns):
    rng = np.random.default_rng(0)
    x, y, new = rng.normal(size=(80, 5)), rng.normal(size=(80, columns)), rng.normal(size=(20, 5))
    forest = RandomForestRegressor(8, min_samples_leaf=3, max_features=0.6, max_depth=12, random_state=0)
    assert bagged_trees(x, y)(new) == pytest.approx(forest.fit(x, y.squeeze()).predict(new).reshape(20, -1))


def test_the_network_finds_the_directions_that_matter_among_many():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, 10))
    y = np.sinh(x[:, :3].sum(axis=1) / 2) + np.abs(x[:, 3] - x[:, 4])
    with_it, without = (np.square(predicted(x, y, network=each) - y)[IS_HELD].mean() for each in (True, False))
    assert with_it < 0.01 * y.var() < without / 5


def test_it_keeps_a_fit_that_removes_most_of_an_error_which_few_units_hold():
    x = np.random.default_rng(0).standard_normal((ROWS, 1)) * np.where(UNITS < 4, 30, 1)[:, None]
    assert predicted(x, 3 * x[:, 0]) == pytest.approx(3 * x[:, 0])
