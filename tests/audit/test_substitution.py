"""Cross-fitting, intervals, pairs and caveats, forged so that every hash matches."""

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file, save_file

from latentcert.audit.run import audit_run
from latentcert.audit.substitution.fit import DECADES, Kernel
from tests.audit.forging import (
    bundle,
    caught,
    double,
    edit,
    edit_array,
    edit_json,
    edit_table,
    facts,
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


@pytest.mark.slow
@pytest.mark.parametrize("fold", [0, 3])
def test_every_fold_is_refitted(copy, fold):
    run = copy("folds")
    edit_array(bundle(run, "fitted"), f"fold/{fold}/compiler/2/weights", nudge)
    rewrite_all(run)
    assert caught(run, f"fold {fold}: compiler 2", "refit")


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
@pytest.mark.parametrize(
    ("place", "array", "table"),
    [(("fitted",), "fold/1/own/2/dev", "errors"), (("scored", "test_evidence"), "fold/2/own/3/test", "distances")],
)
def test_a_changed_answer_of_the_users_compiler(copy, place, array, table):
    run = copy("folds_own_compiler")
    edit_array(bundle(run, *place), array, nudge)
    rewrite_all(run)
    assert caught(run, f"table {table}")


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
def test_a_changed_embedding_compiler(copy):
    run = copy("folds_own_compiler")
    edit_array(bundle(run, "fitted"), "fold/0/compiler/1/mean", lambda mean: mean[::-1].copy())
    rewrite_all(run)
    assert caught(run, "compiler/1/mean")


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "keys", "new", "word"),
    [
        ("test_evidence", ["agreement", 0, "interval", 1], double, "has the interval"),
        ("test_responses", ["accuracy", 0, "interval", 0], double, "has the interval"),
        ("test_responses", ["accuracy", 0, "interval"], None, "has the interval"),
        ("test_responses", ["within_category", 0, "value"], lambda p: p + 0.1, "recomputed as"),
    ],
)
def test_a_changed_check(copy, stage, keys, new, word):
    run = copy("folds")
    forge(run, stage, ["checks", *keys], new)
    assert caught(run, f"of {keys[0]}", word)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("folds", "nmmse.test.sound.1.high"),
        ("folds", "stability"),
        ("folds", "nmmse.category_mean"),
        ("offsets", "nmmse.without_offsets"),
        ("folds_of_copies", "near_copies"),
        ("folds_own_compiler", "pair.hiss.touch"),
        ("folds_own_compiler", "fitted.nmmse.test.sound.0"),
    ],
)
def test_a_changed_metric(copy, name, metric):
    run = copy(name)
    forge(run, "test_responses", ["metrics", metric], lambda value: value + 0.05)
    assert caught(run, f"metric {metric}", "recomputed as")


def test_a_check_or_gate_that_the_auditor_does_not_know_is_named(copy):
    run = copy("two_sensors")
    edit(run / "frozen.json", ["identity", "cells", 0, "gates", "worst_entity"], 2.0)
    forge(run, "test_responses", ["checks", "accuracy"], lambda checks: [*checks, checks[0] | {"name": "worst_error"}])
    assert caught(run, "the gate worst_entity is not one that the auditor knows")
    assert caught(run, "check worst_error", "of accuracy", "is not one that the auditor makes")


@pytest.mark.slow
def test_stability_where_the_method_gives_none(copy):
    run = copy("folds_own_compiler")
    forge(run, "test_responses", ["metrics", "stability"], 1.0)
    assert caught(run, "metric stability is not one")


def test_stability_is_put_to_a_real_test(built):
    assert 0 < audit_run(built("folds")).recomputed["stability"] < 1


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("folds_own_compiler", "weak"),
        ("folds_of_copies", "category_only"),
        ("folds_of_copies", "near_copies"),
        ("offsets", "offset_only"),
    ],
)
def test_a_dropped_caveat(copy, name, code):
    run = copy(name)

    def drop(caveats):
        del caveats[code]
        return caveats

    edit(run / "certificate.json", ["caveats"], drop)
    forge(run, "test_responses", ["caveats"], drop)
    assert caught(run, "evidence/", "caveats", code)
    assert caught(run, "certificate.json", "caveats", code)


@pytest.mark.slow
def test_lost_repeats_rest_on_a_share_that_is_taken_as_given(built):
    run = built("lost_repeats")
    audit = audit_run(run)
    assert audit.faults == []
    assert "lost_repeats" in facts(bundle(run, "scored", "test_responses"))["caveats"]
    assert any("repeat_share" in sentence for sentence in audit.not_verified)


@pytest.mark.parametrize(("name", "measured"), [("seven_repeated", False), ("eight_repeated", True)])
def test_near_copies_need_eight_entities_in_all_folds(built, name, measured):
    audit = audit_run(built(name))
    assert audit.faults == []
    assert ("near_copies" in audit.recomputed) == measured


@pytest.mark.slow
def test_an_unstable_verdict_is_borderline(copy, monkeypatch):
    run = copy("offsets")
    assert "borderline" not in facts(bundle(run, "scored", "test_responses"))["caveats"]
    monkeypatch.setattr("latentcert.audit.substitution.method.stability", lambda *_: 0.45)
    assert caught(run, "caveats", "borderline")


def test_leaving_groups_out_from_one_fit_is_leaving_them_out():
    random = np.random.default_rng(0)
    groups = random.permutation(np.repeat(np.arange(6), [1, 1, 2, 2, 5, 9]))
    x, theta = random.standard_normal((20, 4)), random.standard_normal((20, 2))

    def missed(out, ridge):
        weights = np.linalg.solve(x[~out].T @ x[~out] + ridge * np.eye(4), x[~out].T @ theta[~out])
        return np.sum((x[out] @ weights - theta[out]) ** 2)

    plain = [sum(missed(groups == group, ridge) for group in range(6)) for ridge in DECADES]
    assert Kernel(x, theta).left_out_errors(groups) == pytest.approx(plain)
