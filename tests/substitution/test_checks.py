"""Each check of substitution on planted records, and what follows when one is added."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import scipy.stats

from latentcert.checks.check import check
from latentcert.substitution.checks import (
    CHECKS,
    Controls,
    Distances,
    Responses,
    SubstitutionGates,
    run_checks,
    undecided_if_few,
)
from tests.sensors import judge, related

GATES = SubstitutionGates()
TABLE = pl.DataFrame({"entity": range(24), "category": list("abc" * 8), "group": [f"g{i:02d}" for i in range(24)]})


def responses(measured, decoded):
    """A record in which sound predicts `decoded`. Touch is good but not exact, so that no figure of it is zero."""
    predicted = {("touch", 0): 0.8 * measured, ("sound", 0): decoded}
    errors = {branch: np.square(each - measured).sum(axis=1) for branch, each in predicted.items()}
    return Responses("touch", TABLE, errors, np.square(measured).sum(axis=1), np.zeros(24))


def controls(gain, *, copied=False, free=200, open_gain=0.5, **others):
    """A record in which sound has this `gain` under the control `unfamiliar`, of a repeatable part of 1 each."""
    names, errors = ("explained", "unfamiliar"), {("sound", panel): np.full(24, 0.5) for panel in (0, 1)}
    terms = pl.concat(
        TABLE.with_columns(
            gain=each + np.zeros(24), repeatable=1.0, copied=copied and name == "unfamiliar"
        ).with_columns(control=pl.lit(name), modality=pl.lit("sound"))
        for name, each in zip(names, (others.pop("first", 0.9), gain), strict=True)
    )
    refits = pl.DataFrame({"control": names, "modality": "sound", "free": free, "gain": open_gain})
    test = Responses("touch", TABLE, errors, np.ones(24), np.zeros(24))
    return Controls(test, terms, refits, **{"queries": 8} | others)


def outcomes(record):
    return {made.name: made.passed for made in run_checks("individual", record, GATES, 0) if not made.passed}


def failing(claim, record):
    return [(made.name, *made.scope.values()) for made in run_checks(claim, record, GATES, 0) if not made.passed]


@pytest.mark.parametrize("claim", ["development", "accuracy"])
def test_close_predictions_pass(claim, rng):
    measured = rng.standard_normal((24, 3))
    assert failing(claim, responses(measured, 0.9 * measured)) == []


def test_predicting_the_population_fails_for_that_branch_alone(rng):
    record = responses(rng.standard_normal((24, 3)), np.zeros((24, 3)))
    assert failing("development", record) == [("nmmse", "sound", "0")]
    assert failing("accuracy", record) == [("nmmse", "sound", "0")]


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


def test_a_controls_interval_is_students_widened_by_the_allowance(rng):
    gain = 0.5 + 0.2 * rng.standard_normal(24)
    low, high = scipy.stats.ttest_1samp(gain, 0).confidence_interval()
    for copied in (False, True):
        made = run_checks("individual", controls(gain, copied=copied, free=50), GATES, 0)[1]
        assert (made.value, *made.interval) == pytest.approx((gain.mean(), low - 0.1 * copied, high + 0.1))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (controls(0.5), {}),
        (controls(0.0), {"unfamiliar": False}),
        (controls(-0.5, free=40), {"unfamiliar": None}),
        (controls(0.3, free=12, copied=True), {"unfamiliar": None}),
        (controls(0.5, open_gain=0.05), {"stability": None}),
        (controls(0.5, repeat_share=0.2), {}),
        (controls(0.5, repeat_share=0.3), {"lost_repeats": None}),
        (controls(0.5, queries=1), {"explained": None}),
        (controls(0.0, own={"sound"}), {"unfamiliar": False}),
        (controls(0.0, first=0.0, own={"sound"}), {"explained": None, "unfamiliar": None}),
    ],
)
def test_what_passes_fails_or_leaves_undecided_a_control(record, expected):
    assert outcomes(record) == expected


@pytest.mark.parametrize(("gain", "size"), [(0.3, 2), (0.3, 6), (-0.5, 2)])
def test_a_control_that_does_not_pass_says_how_many_entities_it_counted_as_copies(gain, size):
    record = controls(gain, copied=True, free=12 if gain > 0 else 200)
    joined = record.terms.with_columns(group=pl.col("entity") // size)
    made = run_checks("individual", replace(record, terms=joined), GATES, 0)[1]
    assert f"24 of its 24 test entities as copies of others, which leaves {24 // size} units" in made.note + made.advice


@pytest.mark.parametrize(("trained", "tested", "passed"), [(30, 8, False), (29, 8, None), (30, 7, None)])
def test_a_failure_on_few_groups_is_undecided(trained, tested, passed, rng):
    measured = rng.standard_normal((24, 3))
    good, bad = undecided_if_few(
        run_checks("accuracy", responses(measured, -measured), GATES, 0), trained, tested, GATES
    )
    assert (good.passed, bad.passed, "times as many entities" in bad.note) == (True, passed, passed is None)


@pytest.mark.parametrize(
    ("wrong", "population", "failed"), [(2, 2, []), (1, 2, ["same_under_wrong"]), (2, 1, ["same_under_population"])]
)
def test_agreement_needs_the_same_entity_nearer_than_each_control(wrong, population, failed):
    record = Distances(("sound", "touch"), TABLE, *np.outer([1, wrong, population], np.ones(24)))
    assert failing("agreement", record) == [(name, "sound, touch") for name in failed]


@pytest.mark.parametrize("claim", ["development", "agreement", "accuracy"])
def test_a_check_that_is_only_listed_decides_the_headline_and_the_pairs(claim, rng, monkeypatch):
    def enough_entities(record, gates, seed):
        return [check("entities", record.entities.height, ">=", 1_000, origin="ours", measure="entities", fails="Few")]

    monkeypatch.setitem(CHECKS, claim, (*CHECKS[claim], enough_entities))
    data = related(rng)
    claims, metrics, _ = judge(data | {"smell": data["sound"] + rng.standard_normal(data["sound"].shape)})
    assert (claims[claim].checks[-1].name, claims["substitution"].verdict == "SUPPORTED") == ("entities", False)
    assert {value for name, value in metrics.items() if name.startswith("pair.")} == {0}
