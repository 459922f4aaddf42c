"""What mistakes in fitting and scoring would have stored, planted in honest runs whose hashes are rewritten."""

import json

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

from latentcert.audit.run import audit_run
from tests.audit.forging import (
    bundle,
    caught,
    edit,
    edit_array,
    edit_table,
    facts,
    forge_check,
    read_table,
    rewrite_all,
)

RUN = "one_failed_part"


def entry(run, kind):
    """The first stored map of that kind."""
    return next(each for each in facts(bundle(run, "fitted"))["sites"]["latent"]["maps"] if each["kind"] == kind)


def read_map(run, kind):
    """A stored map as the matrix and the offset of its displacement."""
    arrays = load_file(bundle(run, "fitted") / "arrays.safetensors")
    centre, left, right, bias = (
        arrays[entry(run, kind)["displacement"][key]] for key in ("centre", "left", "right", "bias")
    )
    return left @ right, bias - centre @ left @ right


def write_map(run, kind, matrix, offset):
    fitted, names = bundle(run, "fitted"), entry(run, kind)["displacement"]
    centre = load_file(fitted / "arrays.safetensors")[names["centre"]]
    for key, array in {"left": np.eye(len(matrix)), "right": matrix, "bias": offset + centre @ matrix}.items():
        edit_array(fitted, names[key], lambda _, array=array: np.ascontiguousarray(array))
    rewrite_all(run)


def steps(run, part):
    """The starts and the ends of the first action's steps in a part."""
    folder = bundle(run, "loaded", part)
    rows = read_table(folder, "observations").with_row_index().filter(action=entry(run, "action")["word"][0])
    site = load_file(folder / "arrays.safetensors")["site/latent"]
    return site[rows["parent"].to_numpy()], site[rows["index"].to_numpy()]


def ridge(starts, ends, penalty, rank, scaled=True):
    x, y = starts - starts.mean(axis=0), ends - starts
    unit = np.trace(x.T @ x) / x.shape[1] if scaled else 1
    matrix = np.linalg.solve(x.T @ x + penalty * unit * np.eye(x.shape[1]), x.T @ y)
    axes = np.linalg.svd(x @ matrix, full_matrices=False)[2][:rank]
    matrix = matrix @ axes.T @ axes
    return matrix, y.mean(axis=0) - starts.mean(axis=0) @ matrix


def refit(run, leaked=0, **options):
    """Fits the first action's map again, on train and that many steps of test."""
    rows = (
        np.vstack([known, held[:leaked]]) for known, held in zip(steps(run, "train"), steps(run, "test"), strict=True)
    )
    write_map(run, "action", *ridge(*rows, **{key: entry(run, "action")[key] for key in ("penalty", "rank")} | options))


def test_a_map_that_is_refitted_without_a_fault_passes(copy):
    run = copy(RUN)
    refit(run)
    assert audit_run(run).faults == []


@pytest.mark.parametrize("fault", [{"scaled": False}, {"penalty": 1.0}, {"leaked": 1}], ids=str)
def test_a_map_with_another_penalty_or_one_test_row(copy, cli, fault):
    run = copy(RUN)
    refit(run, **fault)
    status, _, errors = cli("audit", run)
    assert status == 4
    assert "fitted/" in errors
    assert caught(run, "the action map", "refit")


def test_a_map_with_the_wrong_sign(copy):
    run = copy(RUN)
    write_map(run, "action", *map(np.negative, read_map(run, "action")))
    assert caught(run, "the action map", "refit")


def test_a_map_that_is_chosen_on_train(copy):
    run = copy(RUN)
    place = facts(bundle(run, "fitted"))["sites"]["latent"]["maps"].index(entry(run, "action"))
    keys = ["facts", "sites", "latent", "maps", place]
    edit(bundle(run, "fitted") / "bundle.json", keys, lambda old: old | {"penalty": 1e-10, "rank": None})
    refit(run)
    assert caught(run, "the action map", "dev selects")


def test_a_random_map_that_is_not_shuffled(copy):
    run = copy(RUN)
    write_map(run, "random", *read_map(run, "action"))
    assert caught(run, "the random map", "refit")


def test_a_probe_without_its_bias(copy):
    run = copy(RUN)
    fitted = bundle(run, "fitted")
    edit_array(fitted, facts(fitted)["sites"]["latent"]["probes"]["true"]["bias"], np.zeros_like)
    rewrite_all(run)
    assert caught(run, "the true probe", "refit")


def test_a_headline_that_takes_its_strongest_part(copy):
    run = copy(RUN)
    claims = json.loads((run / "certificate.json").read_text())["claims"]
    assert [claims[name]["verdict"] for name in ("one_step", "closure")] == ["SUPPORTED", "NOT_SUPPORTED"]
    edit(run / "certificate.json", ["claims", "closure", "verdict"], "SUPPORTED")
    rewrite_all(run)
    assert caught(run, "verdict of closure")


def columns(**expressions):
    return lambda table: table.with_columns(**expressions)


WRONG_ROWS = {
    "swapped order": (RUN, "test", "paths/latent", columns(map="reversed", reversed="map")),
    "reversal that is none": (RUN, "test", "paths/latent", columns(reversed="map")),
    "rows as units": (RUN, "test", "steps/latent", columns(unit="row")),
    "no least step": ("lamp", "test", "steps/latent", columns(moved="identity")),
    "words that are too short": ("closed", "test", "words/latent", columns(map=pl.col("map") / 2)),
    "same panel on both sides": ("two_sensors", "test_evidence", "distances", columns(same=pl.col("same") / 2)),
    "own entity among the wrong": (
        "two_sensors",
        "test_evidence",
        "distances",
        columns(wrong=pl.col("wrong") + (pl.col("same") - pl.col("wrong")) / pl.len()),
    ),
    "error inside the chart alone": (
        "two_sensors",
        "test_responses",
        "errors",
        columns(error=pl.col("error") - pl.col("floor")),
    ),
}


@pytest.mark.parametrize(("name", "stage", "table", "change"), WRONG_ROWS.values(), ids=WRONG_ROWS)
def test_wrong_rows(copy, name, stage, table, change):
    run = copy(name)
    edit_table(bundle(run, "scored", stage), table, change)
    rewrite_all(run)
    assert caught(run, f"table {table}", "differs in")


def narrowed(check):
    """The check with a 68% interval in place of its 95% one."""
    return check | {"interval": [(check["value"] + end) / 2 for end in check["interval"]]}


WRONG_CHECKS = {
    "backward sign-flip": (RUN, "one_step", "beats_identity", lambda c: [c | {"value": 1.0, "passed": False}]),
    "p-value over rows": (RUN, "one_step", "beats_identity", lambda c: [c | {"value": 1e-4}]),
    "narrow interval": (RUN, "one_step", "error", lambda c: [narrowed(c)]),
    "variable outside the claim": (
        "lamp",
        "state_available",
        "probe",
        lambda c: [c, c | {"scope": {"variable": "state_mass"}}],
    ),
    "guard beside a readable state": (RUN, "one_step", "wild", lambda c: [c, c | {"name": "guard_shared"}]),
    "no long words": ("lamp", "composition", "diverges", lambda c: []),
    "failure on too few steps": ("few_steps", "one_step", "error", lambda c: [c | {"passed": False}]),
    "gap that gates a predictor": ("lamp", "composition", "error", lambda c: [c, c | {"name": "direct_gap"}]),
}


@pytest.mark.parametrize(("name", "claim", "check", "change"), WRONG_CHECKS.values(), ids=WRONG_CHECKS)
def test_a_wrong_check(copy, name, claim, check, change):
    run = copy(name)
    forge_check(run, claim, check, change)
    assert caught(run, "evidence/", "check ", f"of {claim}")


WRONG_METRICS = {
    "unsquared NRMSE": (RUN, "one_step.nrmse", np.square),
    "unseen labels as misses": ("lamp", "probe.state_lamp", lambda share: 0.98 * share),
    "best variable for the worst": ("lamp", "one_step.captured", lambda share: (1 + share) / 2),
    "effect upside down": ("lamp", "one_step.effect", np.reciprocal),
}


@pytest.mark.parametrize(("name", "metric", "change"), WRONG_METRICS.values(), ids=WRONG_METRICS)
def test_a_wrong_metric(copy, name, metric, change):
    run = copy(name)
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "metrics", metric], change)
    edit(run / "certificate.json", ["metrics", metric], change)
    rewrite_all(run)
    assert caught(run, "evidence/", f"metric {metric} is")


def test_a_caveat_that_is_not_due(copy):
    run, code = copy(RUN), "borderline"
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "caveats"], {code: "Not so."})
    edit(run / "certificate.json", ["caveats"], {code: "Not so."})
    rewrite_all(run)
    assert caught(run, "evidence/", "caveats", code)


def test_a_sample_sd_in_substitution(copy):
    run = copy("two_sensors")
    edit_array(bundle(run, "fitted"), "standardiser/gain", lambda gain: np.sqrt(1 - 1 / 1000) * gain)
    rewrite_all(run)
    assert caught(run, "fitted/", "standardiser/gain")
