"""A rollout's fits, rows, metrics and verdicts, forged so that every hash matches."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.audit.findings import Findings
from latentcert.audit.rollout.frames import Frames, check_projection, refit_projection
from latentcert.audit.run import audit_run
from tests.audit.forging import (
    bundle,
    caught,
    certificate,
    edit,
    edit_array,
    edit_table,
    first,
    forge_check,
    ledger,
    nudge,
    read_table,
    rewrite_all,
)


@pytest.mark.parametrize(
    ("name", "verdict", "metric"),
    [
        ("linear_rollout", "SUPPORTED", "reach"),
        ("deaf", "NOT_SUPPORTED", "effect"),
        ("sampled", "NOT_SUPPORTED", "diverged.1"),
        ("branching_labels", "SUPPORTED", "left_out.repeats"),
        ("stateless_rollout", "UNTESTABLE", "starts"),
        ("unseen_action", "UNTESTABLE", "starts"),
        ("rehearsed_rollout", "NOT_TESTED", "dev.rollout"),
    ],
)
def test_a_run_takes_the_branch_that_it_is_there_for(built, name, verdict, metric):
    stored = certificate(built(name))
    assert stored["claims"]["rollout"]["verdict"] == verdict
    assert stored["metrics"][metric] > 0


@pytest.mark.slow
def test_a_sweep_of_the_pendulum_passes(tmp_path, no_report):
    path = tmp_path / "study.toml"
    path.write_text(
        'certificate = "rollout"\n[source]\nkind = "pendulum"\nepisodes = 10\nsteps = 14\n'
        '[protocol]\nhorizon = 2\ndiagnostics = []\n[[sweep]]\n"protocol.history" = [1, 2]\n'
    )
    latentcert.run(path, tmp_path / "run")
    audit = audit_run(tmp_path / "run")
    assert audit.faults == []
    assert "Cells of the sweep that agree with the certificate: 2." in audit.verified


@pytest.mark.parametrize(("name", "trusted"), [("linear_rollout", []), ("deaf", ["model"]), ("readout", ["readout"])])
def test_it_says_what_it_took_as_stored(built, name, trusted):
    said = " ".join(audit_run(built(name)).not_verified)
    assert [word for word in ("model", "readout") if f"user's {word}" in said] == trusted


@pytest.mark.parametrize(
    ("name", "array", "change", "word"),
    [
        ("linear_rollout", "map/2/right", nudge, "map 2"),
        ("linear_rollout", "map/0/left", lambda left: left[1:], "malformed"),
        ("linear_rollout", "probe/reader/weights", nudge, "the reader"),
        ("deaf", "actions/scale", nudge, "actions/scale"),
        ("deaf", "probe/permuted/weights", nudge, "the permuted probe"),
        ("wide", "frames/axes", lambda axes: np.ascontiguousarray(axes[:, ::-1]), "frames/axes"),
        ("wide", "frames/mean", nudge, "frames/mean"),
    ],
)
def test_a_changed_fit(copy, name, array, change, word):
    run = copy(name)
    edit_array(bundle(run, "fitted"), array, change)
    rewrite_all(run)
    assert caught(run, "fitted/", word)


@pytest.mark.parametrize(
    ("array", "change", "words"),
    [
        ("span", nudge, "span is not orthonormal"),
        ("span", lambda span: span[1:], "span has the shape"),
        ("span", lambda span: np.eye(len(span)), "the reader: does not behave as its refit"),
        ("probe/reader/weights", nudge, "the reader: does not behave as its refit"),
    ],
)
def test_a_reader_that_is_held_to_a_span(copy, array, change, words):
    run = copy("spanned")
    honest = audit_run(run)
    assert honest.faults == []
    assert any("span is only checked" in sentence for sentence in honest.not_verified)
    edit_array(bundle(run, "fitted"), array, change)
    rewrite_all(run)
    assert caught(run, "fitted/", words)


@pytest.mark.parametrize(
    ("name", "keys", "new", "word"),
    [
        ("deaf", ["map_penalties", 0], 10.0, "dev selects"),
        ("deaf", ["probe_penalties", "true", 0], 10.0, "dev selects"),
        ("deaf", ["scale"], nudge, "scale"),
        ("deaf", ["sizes", "displacement"], nudge, "displacement"),
        ("wide", ["site"], "half", "the rule gives"),
    ],
)
def test_a_changed_choice(copy, name, keys, new, word):
    run = copy(name)
    edit(bundle(run, "fitted") / "bundle.json", ["facts", *keys], new)
    rewrite_all(run)
    assert caught(run, "fitted/", word)


@pytest.mark.parametrize(
    ("name", "table", "change"),
    [
        ("linear_rollout", "steps", lambda table: table.with_columns(error="staying")),
        ("linear_rollout", "steps", first("diverged", lambda diverged: ~diverged)),
        ("deaf", "steps", first("read_0", nudge)),
        ("deaf", "steps", first("state_0", nudge)),
        ("deaf", "steps", first("error", nudge)),
        ("deaf", "steps", lambda table: table.drop("read_0", "read_1")),
        ("sampled", "steps", lambda table: table.with_columns(diverged=False)),
        ("readout", "steps", first("staying", nudge)),
        ("rehearsed_rollout", "dev/steps", first("read_0", nudge)),
    ],
)
def test_a_changed_row(copy, name, table, change):
    run = copy(name)
    edit_table(bundle(run, "scored", "development" if table.startswith("dev/") else "test"), table, change)
    rewrite_all(run)
    assert caught(run, "evidence/", f"table {table}")


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("simulated", "read", "intervention/read is not what"),
        ("simulated", "predicted", "intervention/predicted is not what"),
        ("slippery", "predicted", "of intervention"),
    ],
)
def test_changed_evidence_of_intervention(copy, name, array, words):
    run = copy(name)
    edit_array(bundle(run, "scored", "test"), f"intervention/{array}", lambda columns: columns + 0.1)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


def test_a_log_supports_no_intervention_and_no_exact_variable(copy):
    run = copy("deaf")
    edit_table(bundle(run, "scored", "test"), "variables", lambda table: table.with_columns(exact=True))
    forge_check(run, "intervention", "drawn", lambda check: [check | {"value": 1.0, "passed": True}])
    faults = " ".join(audit_run(run).faults)
    assert "the column exact" in faults
    assert "check drawn of intervention" in faults


@pytest.mark.parametrize("name", ["jittery", "jittery_folds"])
def test_a_jitter_is_held_to_the_log(copy, name):
    run = copy(name)
    honest, evidence = audit_run(run), bundle(run, "scored", "test")
    count = (read_table(evidence, "variables")["jitter"] > 0).sum()
    assert honest.faults == []
    assert f"Jitters that were held to the logged states: {count}." in honest.verified
    edit_table(evidence, "variables", first("jitter", nudge))
    rewrite_all(run)
    assert caught(run, '"state_0" has the jitter', "the log shows only")


@pytest.mark.parametrize(
    ("name", "jitter", "words"),
    [
        ("jittery", 0.0, "check probe "),
        ("jittery", 0.005, "neither 0 nor"),
        ("jittery", float("nan"), "neither 0 nor"),
        ("deaf", 0.2, "the log shows only"),
        ("clocked_rollout", 0.2, "it is a half_angle"),
    ],
)
def test_a_forged_jitter(copy, name, jitter, words):
    run = copy(name)
    edit_table(bundle(run, "scored", "test"), "variables", lambda table: table.with_columns(jitter=pl.lit(jitter)))
    rewrite_all(run)
    assert caught(run, "evidence/", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [(nudge, "column influence"), (np.negative, "sampling is negative"), (lambda each: each[1:], "hold sampling")],
)
def test_a_changed_variance_of_the_samples(copy, change, words):
    run = copy("dithered")
    honest = audit_run(run)
    assert honest.faults == []
    assert any("sampling is scored as stored" in sentence for sentence in honest.not_verified)
    edit_array(bundle(run, "scored", "test"), "sampling", change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


def test_only_a_mean_of_samples_has_a_variance(copy):
    run = copy("dithered")
    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "metrics", "samples"], 1.0)
    rewrite_all(run)
    assert caught(run, "holds sampling, though no samples")


def test_changed_frames_of_a_model(copy):
    run = copy("deaf")
    edit_array(bundle(run, "scored", "test"), "predicted/frames", nudge)
    rewrite_all(run)
    assert caught(run, "table steps", "column error")


@pytest.mark.parametrize(
    ("name", "metric", "value"),
    [
        ("deaf", "reach", 2.0),
        ("deaf", "captured", 1.0),
        ("deaf", "effect", 1.0),
        ("sampled", "latent_error.1", 0.1),
        ("branching_labels", "left_out.repeats", 0.0),
        ("rehearsed_rollout", "dev.rollout", 0.0),
    ],
)
def test_a_metric_changed_in_both_the_evidence_and_the_certificate(copy, name, metric, value):
    run = copy(name)
    evidence = bundle(run, "scored", "development" if metric.startswith("dev.") else "test")
    edit(evidence / "bundle.json", ["facts", "metrics", metric], value)
    edit(run / "certificate.json", ["metrics", metric], value)
    rewrite_all(run)
    assert caught(run, evidence.name, f"metric {metric} ")


def test_a_verdict_changed_in_both_the_ledger_and_the_certificate(copy):
    run = copy("deaf")
    lines = ledger(run)
    decided = next(line for line in lines if (line["event"], line["subject"]) == ("decided", "test"))
    for claim in decided["data"]["verdicts"]:
        decided["data"]["verdicts"][claim] = "SUPPORTED"
        edit(run / "certificate.json", ["claims", claim, "verdict"], "SUPPORTED")
    rewrite_all(run, lines)
    faults = audit_run(run).faults
    assert {fault.split(":")[0] for fault in faults if "verdict of rollout" in fault} == {
        "ledger.jsonl",
        "certificate.json",
    }


def test_wide_frames_are_never_all_in_memory(monkeypatch):
    monkeypatch.setattr("latentcert.checks.arrays._BLOCK_VALUES", 2**16)
    rng = np.random.default_rng(0)
    site = rng.integers(-9, 9, (300, 4), np.int8) @ rng.integers(-2, 3, (4, 30_000), np.int8)
    found = Findings()
    tracemalloc.start()
    try:
        projection = check_projection(site, 1, vars(refit_projection(site, 1)), found)
        scores = Frames(site, projection)[np.arange(300)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.faults, scores.shape) == ([], (300, 4))
    assert peak < site.nbytes
