"""Substitution's folds, fits, controls and checks, forged so that every hash matches."""

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file, save_file

from latentcert.audit.run import audit_run
from latentcert.audit.substitution.fit import Screen
from tests.audit.forging import (
    bundle,
    caught,
    certificate,
    double,
    edit,
    edit_array,
    edit_json,
    edit_table,
    first,
    nudge,
    rewrite_all,
)

PARTS = ("train", "dev", "test_evidence", "test_responses")


def forge(run, stage, keys, new):
    edit(bundle(run, "scored", stage) / "bundle.json", ["facts", *keys], new)
    rewrite_all(run)


@pytest.mark.slow
def test_an_entity_scored_by_a_fit_that_saw_it(copy):
    run = copy("folds")
    path = bundle(run, "fitted") / "arrays.safetensors"
    arrays = load_file(path)
    # Fold 1's fit is a sound one, and was trained on fold 0.
    save_file(arrays | {name.replace("fold/1/", "fold/0/"): arrays[name] for name in arrays if "fold/1/" in name}, path)
    rewrite_all(run)
    assert caught(run, "fold 0", "standardiser/mean is not the refit's")


@pytest.mark.parametrize(
    ("name", "place", "array", "change", "words"),
    [
        ("folds", ["fitted"], "fold/3/coordinates", nudge, "fold 3: the array coordinates"),
        ("folds", ["fitted"], "fold/1/screen/high", lambda high: high + 1e5, "fold 1: standardiser/mean"),
        ("folds", ["fitted"], "fold/1/screen/live", np.ones_like, "fold 1: standardiser/gain"),
        ("folds_own_compiler", ["fitted"], "fold/0/ridge/1/dev", nudge, "fold 0: compiler 1"),
        ("folds_own_compiler", ["scored", "test_evidence"], "fold/2/ridge/3/test", nudge, "fold 2: compiler 3"),
        ("folds_own_compiler", ["fitted"], "fold/1/own/2/dev", nudge, "table errors"),
        ("folds_own_compiler", ["scored", "test_evidence"], "fold/2/own/3/test", nudge, "table distances"),
        ("one_query", ["fitted"], "ridge/1/dev", nudge, "compiler 1"),
        ("one_query", ["fitted"], "chart/axes", lambda axes: axes[:, :1].copy(), "has 1 axes, not 2"),
    ],
)
def test_a_changed_array(copy, name, place, array, change, words):
    run = copy(name)
    edit_array(bundle(run, *place), array, change)
    rewrite_all(run)
    assert caught(run, words)


@pytest.mark.parametrize(("key", "new", "word"), [("ridge", 0.1, "penalty"), ("view", "screened", "view")])
def test_the_papers_fit_cannot_pass_for_another(copy, key, new, word):
    run = copy("one_query")
    edit(bundle(run, "fitted") / "bundle.json", ["facts", "compilers", 0, key], new)
    rewrite_all(run)
    assert caught(run, "compiler 0", word)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "change", "word"),
    [
        (PARTS, first("fold", lambda fold: (fold + 1) % 4), "lies in two folds"),
        (PARTS, first("fold", lambda fold: fold + 4), "not the 4"),
        (PARTS[2:], lambda table: table.with_columns((pl.col("fold") + 2) % 4), "folds are not train's"),
    ],
)
def test_changed_folds(copy, parts, change, word):
    run = copy("folds")
    for part in parts:
        edit_table(bundle(run, "loaded", part), "entities", change)
    rewrite_all(run)
    assert caught(run, "data/", word)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "array"),
    [
        ("dev", "responses"),
        ("test_evidence", "evidence/sound"),
        ("test_responses", "responses"),
        ("test_responses", "repeated"),
    ],
)
def test_a_part_with_other_values(copy, part, array):
    run = copy("folds")
    edit_array(bundle(run, "loaded", part), array, nudge)
    rewrite_all(run)
    assert caught(run, part, f"the array {array} is not that of the other parts")


@pytest.mark.slow
@pytest.mark.parametrize(("missing", "words"), [(False, "the chart of all entities: chart/axes"), (True, "lacks")])
def test_the_chart_of_all_entities(copy, missing, words):
    run = copy("folds")
    edit_array(bundle(run, "fitted"), "chart/axes", nudge)
    if missing:
        edit_json(bundle(run, "fitted") / "bundle.json", lambda index: index["arrays"].pop("chart/axes"))
    rewrite_all(run)
    assert caught(run, "fitted/", words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bridge", "word"), [(["9", "12", "8"], "table errors"), (None, "the bridge has a query of a panel")]
)
def test_another_bridge(copy, bridge, word):
    run = copy("folds_own_compiler")
    frozen, keys = run / "frozen.json", ["identity", "cells", 0, "protocol"]
    edit(frozen, keys, lambda old: old | {"bridge": bridge or ["9", "12", old["panels"][0][0]]})
    rewrite_all(run)
    assert caught(run, word)


@pytest.mark.parametrize(
    ("name", "stage", "keys", "new", "word"),
    [
        ("folds", "test_evidence", ["agreement", 0, "interval", 1], double, "has the interval"),
        ("two_sensors", "test_responses", ["accuracy", 0, "interval", 0], double, "has the interval"),
        ("two_sensors", "test_responses", ["accuracy", 0, "interval"], None, "has the interval"),
        ("two_sensors", "test_responses", ["individual", 0, "interval", 1], nudge, "has the interval"),
        ("two_sensors", "test_responses", ["individual"], lambda checks: checks[:-1], "is missing"),
        ("two_sensors", "test_responses", ["within_category", 0, "value"], nudge, "recomputed as"),
        ("lost_repeats", "test_responses", ["individual", -1, "threshold"], nudge, "has the threshold"),
        ("category_only", "test_responses", ["within_category", 0, "passed"], None, "passed is None, not False"),
        ("one_query", "test_responses", ["accuracy", 0, "passed"], False, "passed is False, not None"),
        ("three_sensors", "test_responses", ["individual", 0, "passed"], False, "passed is False, not None"),
    ],
)
def test_a_changed_check(copy, name, stage, keys, new, word):
    run = copy(name)
    forge(run, stage, ["checks", *keys], new)
    assert caught(run, f"of {keys[0]}", word)


def test_a_failure_is_left_undecided_for_too_few_entities_or_the_users_compiler(built):
    few, own = (certificate(built(name))["claims"] for name in ("one_query", "three_sensors"))
    few, own = few["accuracy"]["checks"][0], own["individual"]["checks"][0]
    assert few["interval"][0] > few["threshold"] and few["passed"] is None
    assert own["interval"][1] < own["threshold"] and own["passed"] is None


@pytest.mark.parametrize(("key", "new"), [("verdict", "SUPPORTED"), ("paper_verdict", "NOT_SUPPORTED")])
def test_the_controls_decide_the_headline_but_not_the_papers_verdict(copy, key, new):
    run = copy("category_only")
    edit(run / "certificate.json", ["claims", "substitution", key], new)
    rewrite_all(run)
    assert caught(run, f"the {key} of substitution")


UNFAMILIAR = pl.col("control") == "unfamiliar"
CHANGED_CONTROLS = {
    "gain": ("controls", first("gain", nudge), "check explained"),
    "no copies": ("controls", lambda rows: rows.with_columns(copied=False), "check unfamiliar"),
    "a training entity": ("controls", first("entity", lambda _: pl.lit("e000")), "not a test entity's"),
    "a row twice": ("controls", lambda rows: pl.concat([rows, rows[:1]]), "an entity twice"),
    "another group": ("controls", first("group", lambda _: pl.lit("new")), "groups are not those"),
    "negative repeatable": ("controls", first("repeatable", lambda value: -value), "negative"),
    "allowance": ("refits", first("free", lambda free: free + 1), "has the interval"),
    "negative allowance": ("refits", first("free", lambda free: -free), "free is under 1"),
    "known gain": ("refits", lambda rows: rows.with_columns(nudge(pl.col("gain"))), "check stability"),
    "dropped control": ("refits", lambda rows: rows.filter(~UNFAMILIAR), "one row for each"),
}


@pytest.mark.parametrize(("table", "change", "words"), CHANGED_CONTROLS.values(), ids=CHANGED_CONTROLS)
def test_changed_rows_of_the_controls(copy, table, change, words):
    run = copy("two_sensors")
    edit_table(bundle(run, "scored", "test_responses"), table, change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


def test_a_group_cannot_be_split_to_narrow_an_interval(copy):
    run, group = copy("folds"), pl.when(UNFAMILIAR).then("entity").otherwise("group")
    edit_table(bundle(run, "scored", "test_responses"), "controls", lambda rows: rows.with_columns(group=group))
    rewrite_all(run)
    assert caught(run, "table controls", "groups are not those")


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("folds", "nmmse.test.sound.1.high"),
        ("folds", "lost.test"),
        ("two_sensors", "unfamiliar.sound"),
        ("folds_own_compiler", "pair.hiss.touch"),
        ("folds_own_compiler", "fitted.nmmse.test.sound.0"),
    ],
)
def test_a_changed_metric(copy, name, metric):
    run = copy(name)
    forge(run, "test_responses", ["metrics", metric], lambda value: value + 0.05)
    assert caught(run, f"metric {metric}", "recomputed as")


@pytest.mark.parametrize(
    ("values", "strays"),
    [
        pytest.param([0, 1, 2, 9], [9], id="a spike"),
        pytest.param([9, 10, -11, 80], [], id="a large entity"),
        pytest.param([9, 10, -11, 81], [81], id="a spike in a large entity"),
        pytest.param([1, 2, 20, 21], [20, 21], id="the lower median"),
        pytest.param([2, 3, 9, 10], [9, 10], id="a size of just 3"),
        pytest.param([1, 20, 21, np.nan, 1e100], [], id="values with no distance"),
        pytest.param([-999, -999, 1, np.nan], [-999, -999], id="marks"),
        pytest.param([-20, -20, 20, 1], [], id="just half are equal"),
        pytest.param([9], [9], id="one query"),
    ],
)
def test_which_values_are_strays(values, strays):
    # Between these limits, a value's distance is its size.
    values, high = np.array(values, float), np.full((len(values), 1), 8.0)
    kept = Screen(-high, high, np.ones(1, bool)).kept(values[None, :, None]).ravel()
    assert values[np.isnan(kept) & (np.abs(values) < 1e100)].tolist() == strays


@pytest.mark.parametrize("name", ["pressed_once", "pressed_twice"])
def test_a_large_entity_cannot_be_said_to_be_lost(copy, name):
    run = copy(name)
    honest, fitted = audit_run(run), load_file(bundle(run, "fitted") / "arrays.safetensors")
    assert honest.faults == []
    # A spike, an empty value, eight marks, and the four and the three readings that are too few to make a size.
    assert honest.recomputed["lost.test"] == pytest.approx(17 / (30 * 8))
    responses = load_file(bundle(run, "loaded", "test_responses") / "arrays.safetensors")["responses"]
    assert np.sum(responses > fitted["screen/high"].max()) > 17
    forge(run, "test_responses", ["metrics", "lost.test"], double)
    assert caught(run, "metric lost.test", "recomputed as")


@pytest.mark.parametrize("name", ["pressed_once", "pressed_twice"])
def test_a_large_entitys_error_cannot_be_left_out(copy, name):
    run, error = copy(name), pl.when(pl.col("entity") != "140").then("error").otherwise(0.0)
    edit_table(bundle(run, "scored", "test_responses"), "errors", lambda rows: rows.with_columns(error=error))
    rewrite_all(run)
    assert caught(run, "table errors", "column error")


def test_a_check_or_gate_that_the_auditor_does_not_know_is_named(copy):
    run = copy("two_sensors")
    edit(run / "frozen.json", ["identity", "cells", 0, "gates", "worst_entity"], 2.0)
    forge(run, "test_responses", ["checks", "accuracy"], lambda checks: [*checks, checks[0] | {"name": "worst_error"}])
    assert caught(run, "the gate worst_entity is not one that the auditor knows")
    assert caught(run, "check worst_error", "of accuracy", "is not one that the auditor makes")
