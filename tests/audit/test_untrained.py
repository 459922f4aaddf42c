"""Forgeries of the claim `learned`, and of the q-values across actions."""

import polars as pl
import pytest

from tests.audit.forging import bundle, caught, certificate, edit, edit_table, first, forge_check, nudge, rewrite_all

# A run has this name too, and a test that spells it out is marked slow.
CLAIM = "learned"
ROWS = {
    "a trained reading": (first("read_0", lambda label: (label + 1) % 12), "column read_0 differs"),
    "a true state": (first("state_0", lambda label: (label + 1) % 12), "column state_0 differs"),
    "a unit": (first("unit", lambda unit: unit + 1), "column unit differs"),
    "a walk left out": (lambda table: table[1:], "table learned"),
    "a walk given twice": (lambda table: pl.concat([table, table[:1]]), "the number of rows"),
    "a better control": (lambda table: table.with_columns(untrained_read_0="state_0"), "check gain of learned"),
    "a reading that is no label": (first("untrained_read_0", lambda label: label + 12), "not always a label"),
}
CHECKS = {
    "a value": ("gain", lambda check: [check | {"value": nudge(check["value"])}], "recomputed as"),
    "an interval": ("gain", lambda check: [check | {"interval": [check["value"]] * 2}], "has the interval"),
    "a gate": ("gain", lambda check: [check | {"threshold": 0.1}], "has the threshold"),
    "a check left out": ("error_ratio", lambda check: [], "is missing"),
}


@pytest.mark.parametrize(("change", "words"), ROWS.values(), ids=ROWS)
def test_a_forged_row(copy, change, words):
    run = copy("against_a_control")
    edit_table(bundle(run, "scored", "test"), CLAIM, change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


@pytest.mark.parametrize(("check", "change", "words"), CHECKS.values(), ids=CHECKS)
def test_a_forged_check(copy, check, change, words):
    run = copy("against_a_control")
    forge_check(run, CLAIM, check, change)
    assert caught(run, f"check {check} of learned", words)


def test_a_forged_verdict(copy):
    run = copy("noisy")
    edit(run / "certificate.json", ["claims", CLAIM, "verdict"], "SUPPORTED")
    rewrite_all(run)
    assert caught(run, "certificate.json", CLAIM)


def test_a_control_cannot_be_invented(copy, built):
    run, checks = copy("noisy"), certificate(built("against_a_control"))["claims"][CLAIM]["checks"]
    forge_check(run, CLAIM, "control", lambda _: checks)
    assert caught(run, "check control of learned is missing")


def test_a_control_cannot_be_denied(copy, built):
    run, checks = copy("against_a_control"), certificate(built("noisy"))["claims"][CLAIM]["checks"]
    forge_check(run, CLAIM, "gain", lambda _: checks)
    assert caught(run, "check gain of learned is missing")


def test_the_fitted_maps_are_read_afresh_beside_a_predictor(copy):
    run = copy("control_beside_a_predictor")
    edit_table(bundle(run, "scored", "test"), CLAIM, first("read_2", lambda read: read + 0.01))
    rewrite_all(run)
    assert caught(run, "table learned", "column read_2 differs")


def test_a_q_value_cannot_lose_its_adjustment(copy):
    run = copy("rare_actions")
    checks = certificate(run)["claims"]["one_step"]["checks"]
    family = [each for each in checks if each["name"] == "beats_identity" and each["scope"]["action"] in "4567"]
    scope = min(family, key=lambda each: each["value"])["scope"]
    forge_check(run, "one_step", "beats_identity", lambda check: [check | {"value": check["value"] / 4}], scope)
    assert caught(run, "beats_identity", "recomputed as")
