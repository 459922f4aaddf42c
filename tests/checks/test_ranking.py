import numpy as np
import pytest
import scipy

from latentcert.checks.findings import Findings
from latentcert.checks.ranking import RANKING, add_influences, contest
from latentcert.report.ranking import training_steps


def contest_of(scores):
    """The contest of models whose figures are the means of these rows, with a column for each unit."""
    tables = []
    for row in scores:
        add_influences(found := Findings(), np.arange(len(row)), (row - row.mean()) / len(row))
        tables.append(found.tables[RANKING])
    return contest(scores.mean(axis=1), tables)


def test_two_models_differ_by_scipys_paired_interval():
    scores = np.random.default_rng(0).normal(size=(2, 15)) + np.array([[0], [1]])
    found, expected = contest_of(scores), scipy.stats.ttest_rel(*scores).confidence_interval()
    assert (found.behind[0] - found.margin[0], found.behind[0] + found.margin[0]) == pytest.approx(tuple(expected))


def test_pairing_tells_a_small_steady_lead_from_a_large_unsteady_one():
    rng = np.random.default_rng(0)
    hardness = rng.normal(size=40)
    erratic = rng.normal(size=40)
    scores = np.stack(
        [hardness, hardness - 0.01 + 0.001 * rng.normal(size=40), hardness - 0.1 + erratic - erratic.mean()]
    )
    assert contest_of(scores).tied.tolist() == [True, False, True]


def test_the_best_of_many_equals_is_seldom_dropped():
    rng = np.random.default_rng(0)
    assert np.mean([contest_of(rng.normal(size=(8, 12))).tied for _ in range(40)]) >= 0.95


@pytest.mark.parametrize(
    ("names", "word", "steps"),
    [
        (["e10", "e200"], "training step", [10, 200]),
        (["run3_epoch_5.pt", "run3_epoch_12.pt"], "epoch", [5, 12]),
        (["step-500k", "step-1.5M"], "step", [5e5, 1.5e6]),
        (["7", "8"], "training step", [7, 8]),
        (["gru", "lstm"], "", []),
        (["e10", "final"], "", []),
        (["w64_e1", "w128_e2"], "", []),
        (["alone1"], "", []),
    ],
)
def test_names_give_a_step_only_if_they_differ_in_one_number(names, word, steps):
    counted, found = training_steps(names)
    assert (counted, list(found.values())) == (word, steps)
