"""Each check of substitution on planted records, and what follows when one is added."""

import numpy as np
import polars as pl
import pytest

from latentcert.checks.check import check
from latentcert.substitution.checks import CHECKS, Distances, Responses, SubstitutionGates, run_checks
from tests.sensors import judge, related

GATES = SubstitutionGates()
TABLE = pl.DataFrame({"entity": range(24), "category": list("abc" * 8), "group": [f"g{i:02d}" for i in range(24)]})


def responses(measured, decoded):
    """A record in which sound predicts `decoded`. Touch is good but not exact, so that no figure of it is zero."""
    return Responses("touch", TABLE, {("touch", 0): 0.8 * measured, ("sound", 0): decoded}, measured, np.zeros(24))


def failing(claim, record):
    return [(made.name, *made.scope.values()) for made in run_checks(claim, record, GATES, 0) if not made.passed]


@pytest.mark.parametrize("claim", ["development", "accuracy", "within_category"])
def test_close_predictions_pass(claim, rng):
    measured = rng.standard_normal((24, 3))
    assert failing(claim, responses(measured, 0.9 * measured)) == []


def test_predicting_the_population_fails_for_that_branch_alone(rng):
    record = responses(rng.standard_normal((24, 3)), np.zeros((24, 3)))
    assert failing("development", record) == [("nmmse", "sound", "0")]
    assert failing("accuracy", record) == [("nmmse", "sound", "0"), ("beats_population", "sound", "0")]


def test_the_test_nmmse_is_a_ratio_of_sums_inside_its_interval(rng):
    measured, miss = rng.standard_normal((2, 24, 3))
    made = run_checks("accuracy", responses(measured, measured + miss / 2), GATES, 0)[1]
    assert made.value == pytest.approx(np.square(miss / 2).sum() / np.square(measured).sum())
    assert made.interval[0] < made.value < made.interval[1]


def test_an_nmmse_near_its_gate_is_undecided_on_test_and_passes_on_dev():
    measured = np.ones((24, 1))
    record = responses(measured, measured + np.tile([[0.0], [1.3]], (12, 1)))
    made = run_checks("accuracy", record, GATES, 0)[1]
    assert (made.value, made.passed, failing("development", record)) == (pytest.approx(0.845), None, [])
    assert made.note.startswith('For the sensor "sound" on panel 0, the NMMSE is undecided')
    assert "more test entities, beyond these 24" in made.note


def test_agreement_near_its_gate_is_undecided_and_asks_for_groups():
    table = TABLE.with_columns(group=np.arange(24) // 2)
    record = Distances(("sound", "touch"), table, np.tile([0, 0, 1.8, 1.8], 6), np.ones(24), np.full(24, 3.0))
    wrong, population = run_checks("agreement", record, GATES, 0)
    assert (wrong.undecided, population.passed) == (True, True)
    assert "more test groups of entities, beyond these 12" in wrong.note


def test_knowing_the_category_alone_is_accurate_and_fails_within_it(rng):
    centres = np.tile(3 * np.eye(3), (8, 1))
    record = responses(centres + rng.standard_normal((24, 3)), centres)
    assert (failing("accuracy", record), failing("within_category", record)) == ([], [("permutation", "sound", "0")])


@pytest.mark.parametrize(
    ("wrong", "population", "failed"), [(2, 2, []), (1, 2, ["same_under_wrong"]), (2, 1, ["same_under_population"])]
)
def test_agreement_needs_the_same_entity_nearer_than_each_control(wrong, population, failed):
    record = Distances(("sound", "touch"), TABLE, *np.outer([1, wrong, population], np.ones(24)))
    assert failing("agreement", record) == [(name, "sound, touch") for name in failed]


@pytest.mark.parametrize("claim", ["development", "agreement", "accuracy"])
@pytest.mark.parametrize("passes", [True, False])
def test_a_check_that_is_only_listed_decides_the_headline_and_the_pairs(claim, passes, rng, monkeypatch):
    def enough_entities(record, gates, seed):
        least = 10 if passes else 1_000
        return [check("entities", record.entities.height, ">=", least, origin="ours", measure="entities", fails="Few")]

    monkeypatch.setitem(CHECKS, claim, (*CHECKS[claim], enough_entities))
    data = related(rng)
    claims, metrics, _ = judge(data | {"smell": data["sound"] + rng.standard_normal(data["sound"].shape)})
    assert (claims[claim].checks[-1].name, claims["substitution"].verdict == "SUPPORTED") == ("entities", passes)
    assert {value for name, value in metrics.items() if name.startswith("pair.")} == {passes}
