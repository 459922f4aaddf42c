"""How checks decide claims, and how the reasons read."""

import pytest

from latentcert.checks.check import check
from latentcert.checks.verdicts import DEVELOPMENT, Rule, combine, decide

RULES = (
    Rule("ready", "?", "Ready.", DEVELOPMENT),
    Rule("a", "?", "A holds.", "test"),
    Rule("b", "?", "B holds.", "test"),
    Rule("headline", "?", "Both hold.", "test", parts=("a", "b")),
)


def made(value, **options):
    return check(
        "x",
        value,
        "<",
        1.0,
        **{"origin": "paper", "measure": "size", "fails": "Too large", "lacks": "Add rows."} | options,
    )


PASS, FAIL, LACK, BLOCK = made(0.5), made(2.0), made(float("nan")), made(2.0, prerequisite=True)


def undecided(value, **options):
    return check("x", value, "<", 1.0, origin="paper", measure="size", fails="", interval=(0.5, 1.5), **options)


def claims(a, b=(PASS,), ready=(PASS,), stages=(DEVELOPMENT, "test")):
    return decide(RULES, {"ready": ready, "a": a, "b": b}, stages, {})


@pytest.mark.parametrize(
    ("checks", "verdict"),
    [
        ([PASS, PASS], "SUPPORTED"),
        ([PASS, LACK], "UNTESTABLE"),
        ([PASS, undecided(0.9)], "UNTESTABLE"),
        ([undecided(1.1), FAIL], "NOT_SUPPORTED"),
        ([undecided(1.1, prerequisite=True)], "UNTESTABLE"),
        ([], "UNTESTABLE"),
        ([LACK, FAIL], "NOT_SUPPORTED"),
        ([FAIL, BLOCK], "NOT_TESTED"),
    ],
)
def test_the_first_rule_that_applies_gives_the_verdict(checks, verdict):
    assert claims(checks)["a"].verdict == verdict


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (BLOCK, FAIL, "NOT_SUPPORTED"),
        (LACK, BLOCK, "NOT_TESTED"),
        (PASS, LACK, "UNTESTABLE"),
        (PASS, PASS, "SUPPORTED"),
    ],
)
def test_parts_and_replicates_take_the_weakest(a, b, verdict):
    decided = claims([a], [b])
    assert decided["headline"].verdict == verdict
    assert combine([("one", decided["a"]), ("two", decided["b"])]).verdict == verdict


def test_opening_the_rows_lifts_no_prerequisite():
    decided = claims([PASS], ready=[FAIL])
    assert (decided["a"].verdict, decided["a"].checks, decided["headline"].verdict) == (
        "NOT_TESTED",
        [PASS],
        "NOT_TESTED",
    )


def test_sealed_rows_test_nothing():
    assert claims([], stages=(DEVELOPMENT,))["a"].verdict == "NOT_TESTED"


def test_the_papers_verdict_leaves_out_our_checks():
    headline = claims([PASS, made(2.0, origin="ours")], ready=[made(2.0, origin="ours")])["headline"]
    assert (headline.verdict, headline.paper_verdict) == ("NOT_TESTED", "SUPPORTED")


def test_a_reason_gives_the_figure_and_the_gate():
    assert claims([PASS, FAIL])["a"].reason == "Too large (size = 2; under 1 needed)."


def test_a_reason_does_not_round_a_near_miss_to_its_gate():
    assert claims([made(1.00004)])["a"].reason == "Too large (size = 1.00004; under 1 needed)."
    assert "(size = 100.004%; under 100% needed)" in claims([made(1.00004, form="percent")])["a"].reason


def test_a_reason_is_about_the_worst_of_the_first_kind_that_fails():
    errors = {"left": 1.5, "right": 0.5, "up": 3.0}
    checks = [made(v, scope={"action": a}, fails=f'"{a}" misses', advice="Try more.") for a, v in errors.items()]
    later = check("y", 9.0, "<", 1.0, origin="ours", measure="drift", fails="It drifts")
    assert (
        claims([*checks, later])["a"].reason == '"up" misses (size = 3; under 1 needed; 2 of 3 actions fail). Try more.'
    )


def test_a_headline_gives_each_failing_parts_sentence_and_then_the_first_advice():
    a, b = (made(2.0, fails=f"{name} fails", advice=f"Mend {name}.") for name in "AB")
    figure = "(size = 2; under 1 needed)"
    assert claims([a], [b])["headline"].reason == f"A fails {figure}. B fails {figure}. Mend A."


@pytest.mark.parametrize(("value", "verdict"), [(0.9, "SUPPORTED"), (1.1, "NOT_SUPPORTED")])
def test_the_papers_judge_an_undecided_check_by_its_value(value, verdict):
    headline = claims([undecided(value)])["headline"]
    assert (headline.verdict, headline.paper_verdict) == ("UNTESTABLE", verdict)


def test_a_claim_that_is_wholly_ours_keeps_its_intervals_for_the_papers():
    assert claims([undecided(0.9).model_copy(update={"origin": "ours"})])["a"].paper_verdict == "UNTESTABLE"


def test_a_reason_words_the_undecided_check_nearest_to_failing_and_counts_the_others():
    far, near, nearest = (undecided(value) for value in (0.7, 0.9, 1.2))
    decided = claims([far, PASS, near], [nearest])
    assert decided["a"].reason == f"{near.note} 1 other check is undecided too."
    assert decided["b"].reason == nearest.note
    assert decided["headline"].reason == f"{nearest.note} 2 other checks are undecided too."


def test_what_more_data_may_not_mend_is_named_before_an_undecided_check():
    assert claims([undecided(0.9), LACK])["a"].reason == "Add rows."
    assert claims([undecided(0.9)], [LACK])["headline"].reason == "Add rows."
