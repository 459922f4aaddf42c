"""The cross-entropy method, and the statistics that decide a verdict."""

from itertools import product

import numpy as np
import pytest
from scipy import optimize, stats

from latentcert.trajectories.planning.actions import ActionSet
from latentcert.trajectories.planning.cem import CrossEntropy
from latentcert.trajectories.planning.checks import Outcomes, is_settled, relative_check, share_interval
from latentcert.trajectories.planning.network import Examples, fit_network
from latentcert.trajectories.planning.settings import PlanningGates, PlanningProtocol

WIDE = PlanningProtocol(candidates=200, elites=20, iterations=20)
BOX = ActionSet((), np.array([-1.0, 0.0]), np.array([1.0, 4.0]))


def test_it_finds_what_bounded_least_squares_does_and_stays_in_bounds():
    rng = np.random.default_rng(0)
    matrix, targets = rng.normal(size=(9, 2)), 3 * rng.normal(size=(3, 9))

    def costs(plans):
        assert (plans >= BOX.low).all() and (plans <= BOX.high).all()
        return np.square(plans.reshape(3, -1, 2) @ matrix.T - targets[:, None]).sum(axis=2)

    plans, lost = CrossEntropy(BOX, WIDE, 0)(costs, BOX.idle(rng, 3, 1), np.arange(3), 0)
    least = [2 * optimize.lsq_linear(matrix, target, (BOX.low, BOX.high)).cost for target in targets]
    assert costs(plans[:, None])[:, 0] == pytest.approx(least, rel=0.03) and not lost.any()


def test_it_finds_the_word_that_trying_all_does():
    table = np.random.default_rng(1).normal(size=(4, 3))
    plans, _ = CrossEntropy(ActionSet(("a", "b", "c")), WIDE, 0)(
        lambda plans: table[np.arange(4), plans].sum(axis=2), np.zeros((1, 4), int), np.arange(1), 0
    )
    assert tuple(plans[0]) == min(product(range(3), repeat=4), key=lambda word: table[np.arange(4), word].sum())


def test_a_problem_s_random_numbers_do_not_depend_on_which_others_are_open():
    def plan(rows):
        search = CrossEntropy(BOX, PlanningProtocol(), 5)
        return search(
            lambda plans: np.square(plans - 0.3).sum(axis=(2, 3)), np.zeros((len(rows), 3, 2)), np.array(rows), 2
        )[0]

    np.testing.assert_array_equal(plan([0, 1, 2, 3, 4])[[1, 3]], plan([1, 3]))
    assert not np.array_equal(*plan([1, 3]))


def test_a_component_of_whole_numbers_stays_one():
    actions = ActionSet((), np.zeros(2), np.array([1.0, 5.0]), {1: np.array([0.0, 2.0, 5.0])})
    assert set(actions.drawn(np.random.default_rng(0), 200)[:, 1]) == {0, 2, 5}


def test_a_share_s_interval_is_student_s_with_two_more_of_each_outcome():
    won = np.r_[np.ones(17), np.zeros(3)]
    padded = stats.ttest_1samp(np.r_[won, 1, 1, 0, 0], 0).confidence_interval(1 - 0.05 / 4)
    assert share_interval(won, np.ones(20), np.arange(20), 1.0, looks=4) == pytest.approx((0.85, *padded))


def rounds_until_settled(rng, share, returns=False):
    """The last check of `relative`, and the number of problems, for a model with this true share of the gain."""
    reference, blind = (1.0 * (rng.random(200) < chance) for chance in (0.95, 0.15))
    reference, blind = (reference * rng.exponential(5, 200), blind - 40) if returns else (reference, blind)
    model, totals = np.where(rng.random(200) < share, reference, blind), PlanningProtocol(early_stop=True).rounds
    for count in totals:
        outcomes = Outcomes(model[:count], reference[:count], blind[:count], np.arange(count), not returns, len(totals))
        if is_settled(outcomes, PlanningGates()):
            break
    return relative_check(outcomes, PlanningGates()).passed, count


@pytest.mark.parametrize("returns", [False, True])
def test_rounds_keep_the_error_rate_and_decide_a_clear_case_early(returns):
    rng = np.random.default_rng(0)
    at_gate = [rounds_until_settled(rng, 0.7, returns)[0] for _ in range(200)]
    assert max(at_gate.count(True), at_gate.count(False)) <= 10
    for share, verdict in ((1.0, True), (0.2, False)):
        passed, counts = zip(*(rounds_until_settled(rng, share, returns) for _ in range(20)), strict=True)
        assert set(passed) == {verdict} and np.mean(counts) < 60


def test_the_network_is_least_squares_on_a_line_and_learns_a_curve_and_a_boundary():
    x, new = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 3))

    def fitted(function):
        return fit_network(Examples(x, function(x), x[:0], function(x)[:0], 400, 0))(new), function(new)

    np.testing.assert_allclose(*fitted(lambda x: x @ [[1.0], [2.0], [-3.0]] + 4), atol=1e-4)
    predicted, true = fitted(lambda x: np.c_[np.abs(x[:, 0]) * x[:, 1], np.sin(3 * x[:, 2])])
    assert (np.square(predicted - true).mean(axis=0) < 0.01 * true.var(axis=0)).all()
    odds, inside = fitted(lambda x: np.square(x[:, :2]).sum(axis=1, keepdims=True) < 0.3)
    assert np.mean((odds > 0) == inside) > 0.97
