"""The evidence on the state that closure and rollout share, and its checks, forged so that every hash matches."""

import json

import numpy as np
import polars as pl
import pytest

from latentcert.audit.run import audit_run
from latentcert.audit.state.ratios import ratio
from tests.audit.forging import (
    bundle,
    caught,
    certificate,
    edit,
    edit_array,
    edit_json,
    edit_table,
    first,
    forge_check,
    nudge,
    read_table,
    rewrite_all,
)
from tests.audit.studies import few, joints, rollout


def test_a_ratio_has_students_interval():
    # Three units with sums 1, 2 and 3 over 2 each: R = 1, its error is √(2 × 3/2) / 6, and t(2) is 4.303 or 6.205.
    found = ratio(np.array([1.0, 1, 1, 3]), np.array([2.0, 1, 1, 2]), np.array([7, 8, 8, 9]), searched=2)
    error = np.sqrt(3) / 6
    assert (found.value, found.low, found.high) == pytest.approx((1, 1 - 6.205 * error, 1 + 4.303 * error), abs=1e-3)


def in_one_row(change):
    def changed(array):
        array[0] = change(array[0])
        return array

    return changed


@pytest.mark.parametrize(
    ("name", "array", "change", "words"),
    [
        ("linear_rollout", "read", in_one_row(nudge), "state/read is not what the linear reader"),
        ("linear_rollout", "predicted", in_one_row(nudge), "state/predicted is not what the linear reader"),
        ("noisy", "read", in_one_row(lambda row: np.roll(row, 1, axis=1)), "state/read is not what the linear reader"),
        ("noisy", "predicted", in_one_row(np.zeros_like), "state/predicted is not what the linear reader"),
        ("deaf", "predicted", in_one_row(nudge), "state/predicted is not what the linear reader"),
        ("deaf", "valid", in_one_row(np.logical_not), "state/valid"),
        ("deaf", "units", lambda units: np.arange(len(units)), "state/units"),
        ("deaf", "fold", in_one_row(lambda fold: fold + 1), "state/fold"),
        ("deaf", "correction", in_one_row(lambda row: row + 0.1), "check captured"),
        ("deaf", "other_correction", in_one_row(lambda row: row + 0.1), "check effect"),
        ("deaf", "other", in_one_row(lambda row: row + 1e3), "state/wild"),
        ("deaf", "added", lambda added: added - 1, "state/added is negative"),
        ("deaf", "suspect/0/inside", np.zeros_like, "recomputed as None"),
        ("deaf", "limit", lambda limit: limit[:, 1:], "does not hold state/limit"),
        ("sampled", "wild", np.zeros_like, "state/wild"),
        ("stored_predictions", "predicted", in_one_row(np.zeros_like), "state/predicted"),
        ("long_compass", "units", lambda units: units // 2, "state/units"),
    ],
)
def test_a_changed_array(copy, name, array, change, words):
    run = copy(name)
    edit_array(bundle(run, "scored", "test"), f"state/{array}", change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


@pytest.mark.parametrize(
    ("name", "table", "change", "words"),
    [
        ("deaf", "probe", first("state_0", nudge), "table probe: column state_0"),
        ("deaf", "probe", first("read_0", nudge), "table probe: column read_0"),
        ("deaf", "starts", lambda table: table[1:], "table starts"),
        ("deaf", "suspects", lambda table: table[:-1], "table suspects"),
        ("deaf", "variables", lambda table: table[1:], "in that place of the state"),
        ("deaf", "variables", lambda table: table.with_columns(kind=pl.lit("angle"), period=1e9), "is not the angle"),
        (
            "deaf",
            "variables",
            lambda table: table.with_columns(acted=False),
            "check effect of action_effect is missing",
        ),
        ("deaf", "variables", lambda table: table.with_columns(is_clock=True), "it is a suspect"),
        ("noisy", "starts", first("row_2", lambda row: row - 1), "table starts: column row_2"),
        ("long_compass", "probe/latent", first("read_0", lambda read: read + 0.01), "column read_0"),
    ],
)
def test_a_changed_table(copy, name, table, change, words):
    run = copy(name)
    edit_table(bundle(run, "scored", "test"), table, change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


PASSED = {"value": 1.0, "interval": [0.9, 1.0], "passed": True}


@pytest.mark.parametrize(
    ("name", "claim", "check", "change", "words"),
    [
        ("deaf", "state_change", "captured", lambda c: [c | PASSED], "recomputed as"),
        ("deaf", "state_change", "captured", lambda c: [c | {"passed": not c["passed"]}], "passed is"),
        ("deaf", "state_change", "captured", lambda c: [c | {"interval": [c["value"]] * 2}], "has the interval"),
        ("deaf", "state_change", "wild", lambda c: [], "is missing"),
        ("deaf", "state_available", "probe", lambda c: [c | {"interval": None}], "has the interval"),
        ("deaf", "action_effect", "effect", lambda c: [c | PASSED], "recomputed as"),
        ("deaf", "action_effect", "effect_captured", lambda c: [], "is missing"),
        ("noisy", "state_available", "shown", lambda c: [], "is missing"),
        ("noisy", "state_available", "probe_gain", lambda c: [c | {"value": 0.9}], "recomputed as"),
        ("noisy", "composition", "captured", lambda c: [c | {"scope": {"step": "1"}}], "is not one that the auditor"),
        ("sampled", "state_change", "wild", lambda c: [c | {"value": 0.0, "passed": True}], "recomputed as"),
    ],
)
def test_a_check_forged_in_both_the_evidence_and_the_certificate(copy, name, claim, check, change, words):
    run = copy(name)
    forge_check(run, claim, check, change)
    assert caught(run, "evidence/", f"check {check} ", f"of {claim}", words)


@pytest.mark.parametrize(
    ("name", "claim"),
    [("rough_rollout", "state_change"), ("rough_closure", "one_step"), ("rough_closure", "composition")],
)
def test_an_unexplained_part_cannot_be_passed(copy, name, claim):
    run = copy(name)
    assert audit_run(run).faults == []
    assert certificate(run)["claims"][claim]["verdict"] == "UNTESTABLE"
    forge_check(run, claim, "explained_in_part", lambda check: [check | PASSED])
    assert caught(run, "evidence/", "check explained_in_part ", f"of {claim}", "recomputed as")


@pytest.mark.parametrize(
    ("name", "claim", "check", "step"),
    [
        ("stumbling", "action_effect", "effect_captured", 3),
        ("edgy_rollout", "state_change", "explained_in_part", 2),
        ("edgy_closure", "composition", "explained_in_part", 2),
    ],
)
def test_a_suspect_of_all_the_starts_at_a_later_step(copy, name, claim, check, step):
    run = copy(name)
    assert audit_run(run).faults == []
    found = next(each for each in certificate(run)["claims"][claim]["checks"] if each["name"] == check)
    assert found["scope"]["step"] == str(step) and "where" not in found["scope"] and not found["passed"]
    forge_check(run, claim, check, lambda _: [found | PASSED])
    assert caught(run, "evidence/", f"check {check} ", f"of {claim}", "recomputed as")


def test_a_suspect_cannot_be_moved_to_another_step(copy):
    run = copy("stumbling")
    edit_table(bundle(run, "scored", "test"), "suspects", first("step", lambda step: step + 1))
    rewrite_all(run)
    assert caught(run, "check effect_captured ", "is missing")


def test_a_glitch_costs_the_probe_no_more_than_the_cap(copy):
    run = copy("glitchy")
    evidence = bundle(run, "scored", "test")
    rows, jitter = read_table(evidence, "probe"), read_table(evidence, "variables")["jitter"][0]
    state, read = rows["state_0"].to_numpy(), rows["read_0"].to_numpy()

    def score(cap):
        loss, constant = (np.minimum((state - guess) ** 2, cap).mean() - jitter for guess in (read, state.mean()))
        return 1 - loss / constant

    honest = audit_run(run)
    assert honest.faults == [] and jitter > 0
    assert honest.recomputed["probe.state_0"] == pytest.approx(score(4))
    forge_check(run, "state_available", "probe", lambda check: [check | {"value": score(9)}])
    assert caught(run, "evidence/", "check probe ", "recomputed as")


@pytest.mark.parametrize(
    ("column", "change", "words"),
    [("period", lambda _: 360.0, "is no angle of period 360"), ("scale", nudge, "recomputed as")],
)
def test_an_angle_that_seldom_wraps(copy, column, change, words):
    run = copy("seldom_wraps")
    evidence = bundle(run, "scored", "test")
    assert audit_run(run).faults == []
    assert read_table(evidence, "variables").select("kind", "period").rows() == [("angle", 2 * np.pi)]
    edit_table(evidence, "variables", first(column, change))
    rewrite_all(run)
    assert caught(run, "evidence/", words)


@pytest.mark.parametrize("name", ["clocked_rollout", "clocked_closure"])
def test_a_clock_and_half_an_angle_are_audited(built, name):
    run = built(name)
    audit, variables = audit_run(run), read_table(bundle(run, "scored", "test"), "variables")
    assert audit.faults == []
    assert "Clocks that were held to the logged states: 1." in audit.verified
    assert variables.filter("is_clock")["name"].to_list() == ["time"] and "half_angle" in variables["kind"]
    checks = certificate(run)["claims"]["state_available"]["checks"]
    shown = {check["scope"]["variable"] for check in checks if check["name"] == "shown"}
    assert shown == set(variables["name"]) - {"time"}


@pytest.mark.parametrize("variable", ["place", "count"])
@pytest.mark.parametrize("name", ["clocked_rollout", "clocked_closure"])
def test_a_check_cannot_be_switched_off_by_calling_its_variable_a_clock(copy, name, variable):
    run = copy(name)
    flag = pl.col("is_clock") | (pl.col("name") == variable)
    edit_table(bundle(run, "scored", "test"), "variables", lambda table: table.with_columns(is_clock=flag))
    checks = certificate(run)["claims"]["state_available"]["checks"]
    scope = next(
        each["scope"] for each in checks if (each["name"], each["scope"].get("variable")) == ("shown", variable)
    )
    forge_check(run, "state_available", "shown", lambda _: [], scope)
    assert caught(run, f'"{variable}" has is_clock', "does not change by one amount")
    assert not caught(run, "check shown")


def test_with_folds_a_clock_is_told_from_all_but_the_last(tmp_path, no_report):
    given = few(joints(), episodes=25)
    skipping = {f"skips_{n}": np.arange(8.0) + np.outer(np.arange(25) == n, np.arange(8) > 3) for n in range(6)}
    rollout(tmp_path, given, {"folds": 2}, states=skipping | {"joint": given["states"]}, source={"jumps": "keep"})
    assert 0 < read_table(bundle(tmp_path, "scored", "test"), "variables")["is_clock"].sum() < 6
    assert audit_run(tmp_path).faults == []


def test_two_numbers_cannot_be_called_half_an_angle(copy):
    run = copy("clocked_rollout")
    shifted = {
        "name": ["time", "half_0", "half_1 to place", "count"],
        "kind": ["number"] * 2 + ["half_angle", "number"],
    }
    evidence = bundle(run, "scored", "test")
    edit_table(evidence, "variables", lambda table: table.update(pl.DataFrame(shifted)))
    # The suspects' widths would give it away first.
    edit_table(evidence, "suspects", lambda table: table.clear())
    edit(evidence / "bundle.json", ["arrays"], lambda old: {name: old[name] for name in old if "suspect" not in name})
    rewrite_all(run)
    assert caught(run, '"half_1 to place" is no half_angle')


def test_an_undecided_check_cannot_be_passed_by_its_value(copy):
    run = copy("slippery")
    check = next(check for check in certificate(run)["claims"]["intervention"]["checks"] if check["passed"] is None)
    assert check["interval"][0] < check["threshold"] < check["value"]
    forge_check(run, "intervention", check["name"], lambda _: [check | {"passed": True}], check["scope"])
    assert caught(run, "evidence/", f"check {check['name']} ", "passed is True, not None")


@pytest.mark.parametrize(("name", "prefix"), [("deaf", ""), ("noisy", "one_step.")])
def test_what_was_learnt_is_listed_as_not_verified(built, name, prefix):
    audit = audit_run(built(name))
    assert any("challenger" in sentence for sentence in audit.not_verified)
    assert any(f"{prefix}last_action, {prefix}overlap" in sentence for sentence in audit.not_verified)
    assert f"{prefix}overlap" not in audit.recomputed


def test_an_effect_is_not_checked_without_overlap(copy):
    run = copy("deaf")
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "metrics", "overlap"], 0.0)
    rewrite_all(run)
    assert caught(run, "check overlap of action_effect is missing")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "subject", "kind"), [("fitted", "", "arrays"), ("scored", "test", "tables"), ("scored", "test", "arrays")]
)
def test_whatever_a_bundle_lacks_is_a_fault_that_names_it(copy, event, subject, kind):
    run = copy("deaf")
    index = bundle(run, event, subject) / "bundle.json"
    whole = index.read_text()
    for name in json.loads(whole)[kind]:
        edit_json(index, lambda value, name=name: value[kind].pop(name))
        rewrite_all(run)
        assert caught(run, index.parent.name), name
        index.write_text(whole)
