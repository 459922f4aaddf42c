"""Each check of execution, on planted evidence."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from latentcert.checks.arrays import Bundle
from latentcert.checks.verdicts import decide
from latentcert.execution.checks import (
    Scores,
    attribute_checks,
    form_checks,
    fusion_checks,
    off_diagonal_checks,
    oracle_checks,
    order_checks,
    passed_of_sixteen,
)
from latentcert.execution.claims import RULES, ExecutionGates
from latentcert.execution.design import design_checks
from latentcert.execution.settings import ExecutionProtocol
from tests.execution import tanks

GATES = ExecutionGates()
LEVELS = {"prior": 1.0, "modality.a": 0.6, "modality.b": 0.6, "fused": 0.2, "diagonal": 0.4, "point": 0.4, "wrong": 0.9}
INFORMATION = {
    "trace.modality.a": 1.2,
    "trace.modality.b": 1.1,
    "trace.fused": 0.3,
    "least_information": 1,
    "commutator": 2,
}
SCORES = ("energy", "squared_error", "commutator_error")
PARTS = ("fusion_closure", "ordered_execution", "belief_form", "off_diagonal")


def judged(changes=(), groups=12, oracle=(0.1, 1.0, 1.0), rank=3):
    """`changes` replaces a (row, score) or a column of the information, by one value or twelve."""
    changes, rng = dict(changes), np.random.default_rng(0)
    entities = pl.DataFrame({"entity": range(12), "group": [str(number % groups) for number in range(12)]})

    def column(key, level):
        return np.zeros(12) + changes.get(key, level + rng.uniform(0, 0.01, 12))

    rows = [
        entities.with_columns(row=pl.lit(row), **{score: column((row, score), level) for score in SCORES})
        for row, level in LEVELS.items()
    ]
    information = entities.with_columns(**{name: column(name, level) for name, level in INFORMATION.items()})
    scores = Scores(GATES, ["a", "b"], pl.concat(rows), information)
    good, given = (
        entities.with_columns(oracle=np.zeros(12) + error, centre=centre, blind=blind)
        for error, centre, blind in ((0.1, 1.0, 1.0), oracle)
    )
    checks = {
        "oracle_development": oracle_checks(good, GATES, "dev"),
        "oracle_execution": oracle_checks(given, GATES, "test"),
        "fusion_closure": fusion_checks(scores),
        "ordered_execution": order_checks(scores),
        "belief_form": form_checks(scores),
        "off_diagonal": off_diagonal_checks(scores, rank),
    }
    claims = decide([rule for rule in RULES if rule.name != "design"], checks, ["development", "test"], {})
    return claims, [made for each in checks.values() for made in each]


def test_good_rows_pass_all_sixteen():
    claims, checks = judged()
    assert (claims["execution"].verdict, passed_of_sixteen(checks)) == ("SUPPORTED", 16)


@pytest.mark.parametrize(
    ("changes", "failed", "claim"),
    [
        ({("modality.a", "energy"): 1.1}, {3}, "fusion_closure"),
        ({("modality.b", "energy"): 1.1}, {4}, "fusion_closure"),
        ({("modality.b", "energy"): 0.1}, {5}, "fusion_closure"),
        ({("prior", "energy"): 0.1}, {3, 4, 6}, "fusion_closure"),
        ({("wrong", "energy"): 0.1}, {7}, "fusion_closure"),
        ({("point", "energy"): 0.1}, {8}, "fusion_closure"),
        ({("modality.a", "squared_error"): 0.1}, {9}, "fusion_closure"),
        ({"trace.fused": 1.0 - 1e-14, "trace.modality.b": 1.0}, {10}, "fusion_closure"),
        ({"least_information": [1.0] * 11 + [1e-9]}, {11}, "belief_form"),
        ({"commutator": 0.1}, {12}, "ordered_execution"),
        ({("prior", "commutator_error"): 0.1}, {13}, "ordered_execution"),
        ({("point", "commutator_error"): 0.1}, {14}, "belief_form"),
        ({("diagonal", "energy"): 0.1}, {15}, "off_diagonal"),
        ({("diagonal", "commutator_error"): 0.1}, {16}, "off_diagonal"),
    ],
)
def test_each_check_fails_for_its_own_cause(changes, failed, claim):
    claims, checks = judged(changes)
    assert {int(made.scope["check"]) for made in checks if not made.passed and "check" in made.scope} == failed
    assert {name for name in PARTS if claims[name].verdict == "NOT_SUPPORTED"} == {claim}
    assert (passed_of_sixteen(checks), claims["execution"].paper_verdict) == (16 - len(failed), "NOT_SUPPORTED")
    assert claims["execution"].verdict == ("NOT_SUPPORTED" if claim in claims["execution"].parts else "SUPPORTED")


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"commutator": 0.3}, "commutator_error"),
        ({("fused", "energy"): 0.2, ("modality.a", "energy"): 0.201}, "fusion_gain"),
    ],
)
def test_beating_every_control_is_not_enough(changes, name):
    claims, checks = judged(changes)
    assert [made.name for made in checks if not made.passed] == [name]
    assert (claims["execution"].verdict, claims["execution"].paper_verdict) == ("NOT_SUPPORTED", "SUPPORTED")


@pytest.mark.parametrize(("first", "paper"), [(1.0, "SUPPORTED"), (0.6, "NOT_SUPPORTED")])
def test_a_comparison_that_one_entity_decides_is_undecided_and_the_paper_goes_by_its_mean(first, paper):
    claim = judged({("wrong", "energy"): [first] + [0.15] * 11})[0]["execution"]
    assert (claim.verdict, claim.paper_verdict) == ("UNTESTABLE", paper)


def test_against_a_constant_control_the_interval_is_students_with_unequal_tails():
    energy = np.random.default_rng(1).uniform(0.1, 0.3, 12)
    checks = judged({("fused", "energy"): energy, ("prior", "energy"): 1.0})[1]
    (made,) = (made for made in checks if made.name == "fused_beats_prior")
    assert made.interval == pytest.approx(stats.t.ppf([0.01, 0.96], 11, energy.mean(), stats.sem(energy)))


def test_an_executor_that_beats_only_its_own_centre_is_no_evidence_about_the_sensors():
    claims, _ = judged(oracle=(2.4, 3.7, 1.0))
    oracle = claims["oracle_execution"]
    assert (oracle.verdict, oracle.paper_verdict) == ("NOT_SUPPORTED", "SUPPORTED")
    assert {claims[name].verdict for name in (*PARTS, "execution")} == {"NOT_TESTED"}


@pytest.mark.parametrize(
    ("given", "claim", "reason"),
    [
        ({"groups": 4}, "fusion_closure", "4 independent units"),
        ({"changes": {("wrong", "energy"): np.nan}}, "fusion_closure", "match_on"),
        ({"changes": {("fused", "commutator_error"): np.nan}}, "ordered_execution", "reverse"),
        ({"changes": {"commutator": 0.0}}, "ordered_execution", "has no effect"),
        ({"rank": 1}, "off_diagonal", "rank 1"),
    ],
)
def test_what_cannot_be_tested_says_why(given, claim, reason):
    claims, _ = judged(**given)
    assert (claims[claim].verdict, claims["execution"].paper_verdict) == ("UNTESTABLE", "UNTESTABLE")
    assert reason in claims[claim].reason


def test_reversed_words_that_differ_in_more_than_order_are_untestable():
    (made,) = order_checks(None, false_order="They have no shared tail.")
    assert (made.name, made.passed, made.note) == ("shared_tail", None, "They have no shared tail.")


def test_an_oracle_near_its_gate_is_undecided_on_test_and_still_opens_it_on_dev():
    errors = np.tile([0.1, 1.3], 6)
    oracle = judged(oracle=(errors, 1.0, 1.0))[0]["oracle_execution"]
    assert (oracle.verdict, oracle.paper_verdict) == ("UNTESTABLE", "SUPPORTED")
    assert "more test entities, beyond these 12" in oracle.reason
    rows = pl.DataFrame({"group": range(12), "oracle": errors, "centre": 1.0, "blind": 1.0})
    assert [(made.passed, made.interval) for made in oracle_checks(rows, GATES, "dev")] == [(True, None)] * 2


def test_every_attribute_must_be_read_beyond_doubt():
    true = np.tile([-1.0, 1.0], 10)
    one_far_off = true + np.sqrt(3) * (np.arange(20) == 0)
    readings = {"a": (0.9 * true, true), "b": (0.5 * true, true), "c": (one_far_off, true), "d": (true, 0 * true)}
    checks = attribute_checks(readings, np.arange(20), GATES)
    assert [made.passed for made in checks] == [True, False, None, None]
    assert [made.value for made in checks] == pytest.approx([0.99, 0.75, 0.85, None])
    assert 'For the attribute "c"' in checks[2].note and 'the same "d"' in checks[3].note
    assert [made.passed for made in attribute_checks({}, np.arange(20), GATES)] == [None]


@pytest.mark.parametrize(
    ("changes", "copies", "failed"),
    [
        ({}, [], []),
        ({"test_words": ["top fill drain"]}, [], ["seen_adjacencies"]),
        ({"test_words": ["fill top", "fill"]}, [], ["shared_words"]),
        ({}, [["007", "150"]], ["shared_entities"]),
        ({"blind": {"drip": ["pump"]}}, [], []),
        ({"blind": {"hum": ["pump"]}}, [], ["blindness"]),
    ],
)
def test_each_fault_of_the_design_fails_its_own_check(changes, copies, failed):
    evidence = {"evidence/drip": np.zeros((2, 1, 1)), "evidence/hum": np.arange(2.0).reshape(2, 1, 1)}
    part = Bundle(evidence, {"entities": pl.DataFrame({"attribute_pump": [1.0, 2.0]})}, {"copies": copies})
    checks = design_checks(ExecutionProtocol(**tanks.PROTOCOL | changes), part, part)
    assert [made.name for made in checks if not made.passed] == failed
