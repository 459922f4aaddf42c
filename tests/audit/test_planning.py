"""Planning runs of each kind, honest and then forged so that every hash matches."""

import functools
import shutil

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

import latentcert
from latentcert.audit.run import audit_run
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
    ledger,
    rewrite_all,
)
from tests.trajectories.planning.worlds import earning, glide, gliding, simulated


def labelled():
    """A goal with a whole number and a text, which each episode keeps."""
    given, episodes = gliding(goal=["x", "y", "floor", "room"], history=2), np.tile(np.arange(150)[:, None], 9)
    given["states"] |= {"floor": 10 * (episodes % 3 - 1), "room": np.where(episodes % 2, "hall", "den")}
    return given


def lost(context, actions):
    return np.where(context[..., 1:] > 0, np.nan, glide()(context, actions))


def ending():
    given = earning(problems=500, rewards=np.ones((150, 8)))
    x = given["states"]["x"]
    lengths = np.minimum((np.maximum.accumulate(x, axis=1) <= 1).sum(axis=1) + 1, 9)
    return given | {"lengths": lengths, "terminated": (x > 1).any(axis=1)}


def dial(seen):
    return {"turn": (3 * seen[0] - 1) % (2 * np.pi), "side": "right" if seen[0] > 0 else "left"}


def drifting():
    given = gliding(goal="x", episodes=20)
    return given | {"states": given["states"] | {"x": given["states"]["x"][:, :1] + 0.2 * np.arange(9)}}


def reckless():
    """A user's planner leaps to its goal, often by more than any logged action. The log's range lacks zero."""
    given = gliding(model=None, planner=lambda context, actions, goals: 5 + 3 * (goals[:, None] - context), problems=30)
    return given | {"actions": given["actions"] + 5}


def rippled():
    """The frames have a part that the fitted encoder misses, so that `encoder_misfit` is well over 0."""
    given = gliding(model=None, problems=30, episodes=60, gates={"encoder_misfit": 0.01})
    return given | {"representations": np.dstack([given["representations"], np.sin(25 * given["states"]["x"])])}


STUDIES = {
    "goal": labelled,
    "lost": lambda: earning(model=lost, encoder=np.asarray, samples=2, problems=30),
    "ending": ending,
    "wrong": lambda: gliding(model=glide(-1), problems=20, episodes=60),
    "unsure": lambda: gliding(model=None, problems=20, episodes=60, gates={"follows": 0.95}),
    "reckless": reckless,
    "rippled": rippled,
    "no_problem": drifting,
    "rehearsal": lambda: gliding(model=glide(-1), problems=20, episodes=60, unseal="never"),
    "simulated": lambda: simulated(problems=60, gates={"relative": 0.85}),
    "simulated_return": lambda: simulated(state=None, goal=None, tolerance=None, reward_model=lambda z: z[:, 0]),
    # The two sides are 1 apart in their places, and so would be within the tolerance if they were numbers.
    "dial": lambda: simulated(state=dial, goal=["turn", "side"], tolerance=1.2, problems=20),
    "rare_goals": lambda: simulated(tolerance=0.62, problems=3, unseal="never"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @functools.cache
    def build(name):
        return latentcert.certify_planning(**STUDIES[name](), out=tmp_path_factory.mktemp(name), progress=False).path

    return build


@pytest.fixture
def copied(runs, tmp_path, no_report):
    return lambda name: shutil.copytree(runs(name), tmp_path / name)


@pytest.mark.parametrize(
    ("name", "verdicts", "trusted"),
    [
        ("goal", {"planning": "SUPPORTED"}, ["The stand-in"]),
        ("lost", {"planning": "NOT_SUPPORTED"}, ["The stand-in"]),
        ("ending", {"stand_in": "SUPPORTED"}, ["The stand-in"]),
        ("wrong", {"planning": "NOT_SUPPORTED"}, ["The stand-in", "blame."]),
        ("unsure", {"stand_in": "UNTESTABLE", "separation": "SUPPORTED", "planning": "UNTESTABLE"}, ["The stand-in"]),
        ("reckless", {"stand_in": "NOT_SUPPORTED", "planning": "UNTESTABLE"}, ["The stand-in"]),
        ("rippled", {"stand_in": "NOT_SUPPORTED", "planning": "UNTESTABLE"}, ["The stand-in"]),
        ("no_problem", {"planning": "UNTESTABLE"}, ["to be had"]),
        ("rehearsal", {"planning": "NOT_TESTED"}, ["The stand-in"]),
        ("simulated", {"stand_in": "NOT_TESTED", "planning": "SUPPORTED"}, ["the simulator"]),
        ("simulated_return", {"planning": "SUPPORTED"}, ["the simulator"]),
        ("dial", {"stand_in": "NOT_TESTED"}, ["the simulator"]),
        ("rare_goals", {"planning": "NOT_TESTED"}, ["the simulator", "to be had"]),
    ],
)
def test_an_honest_run_passes_and_says_what_it_took_as_evidence(runs, no_report, name, verdicts, trusted):
    audit, stored = audit_run(runs(name)), certificate(runs(name))
    assert audit.faults == []
    assert {claim: stored["claims"][claim]["verdict"] for claim in verdicts} == verdicts
    assert audit.recomputed == pytest.approx({key: stored["metrics"][key] for key in audit.recomputed})
    assert all("blame." in key or "samples" in key for key in stored["metrics"].keys() - audit.recomputed.keys())
    said = " ".join(audit.not_verified)
    assert [words for words in ("The stand-in", "the simulator", "blame.", "to be had") if words in said] == trusted


def test_just_the_attempts_that_leave_the_log_s_range_count_against_agreeing(runs, no_report):
    arrays = load_file(bundle(runs("reckless"), "scored", "test") / "arrays.safetensors")
    taken = np.arange(8) < arrays["model/lengths"][:, None]
    left = ((np.abs(arrays["model/actions"] - 5) > 1.1).any(axis=2) & taken).any(axis=1)
    assert 0 < left.mean() < 1 and (np.isnan(arrays["stand_in/twin/model"]).all(axis=(1, 2)) == left).all()
    checks = certificate(runs("reckless"))["claims"]["stand_in"]["checks"]
    assert [check["value"] for check in checks if check["name"] == "agrees"] == pytest.approx([1 - left.mean(), 1])


def test_a_sweep_passes(copied, tmp_path, cli):
    run = copied("unsure")
    assert cli("export", run, tmp_path / "files")[0] == 0
    study = tmp_path / "files" / "study.toml"
    study.write_text(study.read_text() + '\n[[sweep]]\n"gates.min_units" = [8, 13]\n')
    audit = audit_run(latentcert.run(study, tmp_path / "swept", progress=False).path)
    assert audit.faults == []
    assert "Cells of the sweep that agree with the certificate: 2." in audit.verified


def moved(where, by=0.5):
    def change(array):
        array[where] += by
        return array

    return change


@pytest.mark.parametrize(
    ("name", "array", "change", "words"),
    [
        ("goal", "model/paths", moved(np.s_[0, 1:]), "column model"),
        ("unsure", "reference/paths", moved(np.s_[0, -1]), "moves after the attempt's end"),
        ("goal", "model/paths", moved(np.s_[0, 0]), "does not begin at the problem's start"),
        ("goal", "blind/paths", moved(np.s_[0, 0]), "the start is not the logged state"),
        ("unsure", "model/lengths", moved(0, 1), "does not end at its goal"),
        ("goal", "targets", moved(0, 0.001), "the target is not"),
        ("unsure", "periods", moved(0), "no whole turn"),
        ("unsure", "stand_in/logged", moved(0), "check follows"),
        ("unsure", "stand_in/twin/reference", moved(np.s_[0, 0]), "check agrees {'planner': 'reference'}"),
        ("unsure", "stand_in/twin/model", moved(np.s_[0, 1]), "check agrees {'planner': 'model'}"),
        ("goal", "stand_in/twin/model", moved(np.s_[0, 1, 3], np.nan), "check agrees {'planner': 'model'}"),
        ("unsure", "stand_in/twin/model", moved(0, np.inf), "finite"),
        ("reckless", "stand_in/twin/model", np.nan_to_num, "a result for an action beyond the log's"),
        ("unsure", "model/actions", moved(np.s_[0, 0], 3), "a result for an action beyond the log's"),
        ("unsure", "stand_in/encoder_misfit", moved(np.s_[:]), "check encoder_misfit"),
        ("rippled", "stand_in/encoder_misfit", np.negative, "recomputed as 0.0"),
        ("dial", "periods", np.zeros_like, "column model"),
        ("lost", "blind/paths", moved(np.s_[0, -1]), "column blind"),
        ("lost", "blind/lengths", moved(0, -1), "does not end at its goal or its last step"),
        ("ending", "targets", moved(0), "the target is not"),
        ("simulated", "blind/paths", lambda paths: paths * np.nan, "finite"),
        ("rehearsal", "dev/targets", moved(0), "the target is not"),
    ],
)
def test_a_changed_array(copied, name, array, change, words):
    run = copied(name)
    edit_array(bundle(run, "scored", "development" if array.startswith("dev/") else "test"), array, change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("unsure", first("blind", lambda outcome: 1 - outcome), "column blind"),
        ("unsure", first("unit", lambda unit: unit + 1), "column unit"),
        ("unsure", first("id", lambda ids: ids.last()), "is repeated"),
        ("unsure", first("id", lambda _: pl.lit("nowhere")), "starts no window"),
        ("lost", lambda table: table.with_columns(lost=False), "column model"),
        ("simulated", first("unit", lambda units: units.last()), "no fresh one"),
    ],
)
def test_a_changed_row(copied, name, change, words):
    run = copied(name)
    edit_table(bundle(run, "scored", "test"), "problems", change)
    rewrite_all(run)
    assert caught(run, "evidence/", words)


def keep_rows(run, rows):
    evidence = bundle(run, "scored", "test")
    edit_table(evidence, "problems", lambda table: table[rows])
    for name in load_file(evidence / "arrays.safetensors").keys() - {"periods"}:
        edit_array(evidence, name, lambda array: array[rows])
    rewrite_all(run)


def test_a_goal_that_is_met_at_the_start(copied):
    run = copied("simulated")
    evidence = bundle(run, "scored", "test")
    starts = load_file(evidence / "arrays.safetensors")["blind/paths"][:, 0]
    edit_array(evidence, "targets", lambda _: starts + 0.1)
    rewrite_all(run)
    assert caught(run, "begins within the tolerance")


@pytest.mark.parametrize(("name", "count"), [("simulated", 25), ("simulated_return", 20), ("lost", 29)])
def test_an_early_stop(copied, name, count):
    run = copied(name)
    keep_rows(run, np.arange(count))
    assert caught(run, f"stops early, at {count} problems")


def test_a_late_stop(copied):
    run = copied("simulated_return")
    keep_rows(run, np.arange(50) % 25)
    assert caught(run, "had to stop at 25")


def test_problems_that_were_all_left_out(copied):
    run = copied("lost")
    edit_json(bundle(run, "scored", "test") / "bundle.json", lambda index: index["tables"].clear())
    rewrite_all(run)
    assert caught(run, "stops early, at 0 problems")


@pytest.mark.parametrize(
    ("name", "claim", "check", "change", "words"),
    [
        ("lost", "planning", "relative", {"value": 0.9, "interval": [0.8, 1.0], "passed": True}, "recomputed as"),
        ("simulated", "separation", "separation", {"interval": [0.7, 0.9]}, "has the interval"),
        ("unsure", "planning", "relative", {"value": 1.0, "op": ">=", "threshold": 0.7, "passed": True}, "as None"),
        ("unsure", "stand_in", "encoder_misfit", None, "is missing"),
    ],
)
def test_a_changed_check(copied, name, claim, check, change, words):
    run = copied(name)
    forge_check(run, claim, check, lambda stored: [stored | change] if change else [])
    assert caught(run, f"check {check} of {claim}", words)


@pytest.mark.parametrize(
    ("name", "metric"), [("lost", "lost"), ("unsure", "blame.cost"), ("rehearsal", "dev.planning"), ("lost", "samples")]
)
def test_a_changed_metric(copied, name, metric):
    run = copied(name)
    evidence = bundle(run, "scored", "development" if metric.startswith("dev.") else "test")
    edit(evidence / "bundle.json", ["facts", "metrics", metric], 1.0)
    edit(run / "certificate.json", ["metrics", metric], 1.0)
    rewrite_all(run)
    assert caught(run, evidence.name, f"metric {metric} ")


def test_a_verdict_changed_in_both_the_ledger_and_the_certificate(copied):
    run = copied("lost")
    lines = ledger(run)
    decided = next(line for line in lines if (line["event"], line["subject"]) == ("decided", "test"))
    decided["data"]["verdicts"]["planning"] = "SUPPORTED"
    edit(run / "certificate.json", ["claims", "planning", "verdict"], "SUPPORTED")
    rewrite_all(run, lines)
    assert caught(run, "ledger.jsonl", "verdict of planning") and caught(run, "certificate.json", "verdict of planning")
