"""Rules whose expected values are worked out from the manual."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from latentcert.audit.cell import decide
from latentcert.audit.closure.method import CLOSURE
from latentcert.audit.closure.scales import repeat_radius
from latentcert.audit.execution.method import EXECUTION
from latentcert.audit.figures import passes
from latentcert.audit.substitution.method import SUBSTITUTION
from latentcert.checks.records import Check
from tests.audit.forging import bundle, caught, edit, facts, rewrite_all


@pytest.mark.parametrize(
    ("positions", "units", "radius"),
    [
        pytest.param([0, 1, 3, 6], [0, 1, 2, 3], 0.15, id="apart"),
        pytest.param([0, 0.001, 3, 3.001], [0, 0, 1, 1], 0.29995, id="copies within a unit"),
        pytest.param([0, 0.001, 3, 3.001], [0, 1, 0, 1], 0.3, id="clumps"),
        pytest.param([0, 0.001, 0.1, 0.101], [0, 1, 0, 1], 0.0001, id="clumps too close to count"),
        pytest.param([0, 0.04, 3, 3.04], [0, 1, 0, 1], 0.004, id="too far apart to be copies"),
        pytest.param([0, 0.001, 0.002], [0, 1, 2], 0.0001, id="one clump"),
        pytest.param([0, 1, 3], [0, 0, 0], 1e-6, id="one unit"),
    ],
)
def test_the_repeat_radius(positions, units, radius):
    site = np.array(positions, float)[:, None]
    assert repeat_radius(site, np.arange(len(site)), np.array(units), 1.0, 256) == pytest.approx(radius)


@pytest.mark.parametrize(
    ("page", "method"), [("closure", CLOSURE), ("substitution", SUBSTITUTION), ("execution", EXECUTION)]
)
def test_claims_are_in_the_order_of_the_manual(page, method):
    text = (Path(__file__).parents[2] / "docs" / "spec" / f"{page}.md").read_text(encoding="utf-8")
    table = text.split("\n| Claim |")[1].split("\n\n")[0]
    assert list(decide(method.rules, {}, [])) == re.findall(r"^\| `(\w+)`", table, re.MULTILINE)


@pytest.mark.parametrize(("passed", "verdict"), [(True, "SUPPORTED"), (False, "NOT_TESTED")])
def test_a_claim_requires_a_development_claim_that_is_listed_after_it(passed, verdict):
    def checks(passed):
        return [Check(name="any", origin="paper", value=float(passed), op=">", threshold=0.5, passed=passed)]

    given = {"design": checks(True), "attribute_access": checks(True), "oracle_development": checks(passed)}
    assert decide(EXECUTION.rules, given, ["development", "test"])["attribute_access"].verdict == verdict


@pytest.mark.parametrize(
    ("interval", "passed", "verdict"),
    [((0.6, 0.9), True, "SUPPORTED"), ((0.4, 0.9), None, "UNTESTABLE"), ((0.1, 0.4), False, "NOT_SUPPORTED")],
)
def test_an_interval_decides_a_check_and_its_value_the_papers_verdict(interval, passed, verdict):
    check = Check(name="any", origin="paper", value=0.7, interval=interval, op=">", threshold=0.5, passed=passed)
    assert passes(check) is passed
    claim = decide(SUBSTITUTION.rules, {"development": [check]}, ["development"])["development"]
    assert (claim.verdict, claim.paper_verdict) == (verdict, "SUPPORTED")


@pytest.mark.slow
def test_the_action_guard_is_the_shared_guard_with_the_wrong_action(built):
    run = built("live_predictor")
    evidence = bundle(run, "scored", "test")
    file = json.loads((evidence / "bundle.json").read_text())["tables"]["steps/latent"]
    kept = pl.read_parquet(evidence / file).filter(~pl.col("repeat"))
    rms = kept.group_by("key").agg(pl.col("map", "wrong_action").pow(2).mean().sqrt())
    floor = 1e-6 * facts(bundle(run, "fitted"))["sites"]["latent"]["scales"]["displacement"]
    (guard,) = (check for check in facts(evidence)["checks"]["one_step"] if check["name"] == "guard_action")
    assert guard["value"] == pytest.approx((rms["map"].mean() + floor) / (rms["wrong_action"].mean() + floor), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "claim", "dropped", "word"),
    [
        ("live_predictor", "one_step", lambda check: check["name"] == "guard_action", "guard_action"),
        ("stratum_not_in_test", "state_available", lambda check: check["value"] is None, "early"),
    ],
)
def test_a_check_that_withholds_support_cannot_be_dropped(copy, name, claim, dropped, word):
    run = copy(name)
    index = bundle(run, "scored", "test") / "bundle.json"
    edit(index, ["facts", "checks", claim], lambda checks: [check for check in checks if not dropped(check)])
    rewrite_all(run)
    assert caught(run, word, "is missing")
