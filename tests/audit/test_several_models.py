"""Studies of several models, honest and then forged so that every hash matches."""

import functools
import shutil

import pytest

import latentcert
from latentcert.audit.run import audit_run
from tests.audit.forging import bundle, caught, certificate, edit, edit_table, first, ledger, nudge, rewrite_all
from tests.several import Drift

WORLD = Drift.of()


def frail(h, action):
    if len(h) > 100:
        raise MemoryError("The batch is too large.")
    return WORLD.predictor(1.0)(h, action)


def broken(h, action):
    raise FileNotFoundError("weights.pt")


TWO = {"weak": WORLD.predictor(0.5), "right": WORLD.predictor(1.0)}
GOAL = {"goal": ["state_0", "state_1"], "tolerance": 0.2, "horizon": 3, "problems": 30}
STUDIES = {
    "rollout": (latentcert.certify_rollout, TWO | {"broken": broken}, {"horizon": 2}),
    "closure": (
        latentcert.certify_closure,
        {"frail": frail} | TWO,
        {"unseal": "never", "protocol": {"diagnostics": []}},
    ),
    "planning": (latentcert.certify_planning, {"flipped": WORLD.predictor(-1.0), "right": TWO["right"]}, GOAL),
    "late": (latentcert.certify_rollout, {"frail": frail, "right": TWO["right"]}, {"horizon": 2}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @functools.cache
    def build(name):
        certify, models, options = STUDIES[name]
        out = tmp_path_factory.mktemp(name)
        return certify(WORLD.latents(), **WORLD.log, predictor=models, out=out, progress=False, **options).path

    return build


@pytest.fixture
def copied(runs, tmp_path, no_report):
    return lambda name: shutil.copytree(runs(name), tmp_path / name)


@pytest.mark.parametrize(
    ("name", "order", "figure"),
    [
        ("rollout", ["right", "weak", "broken"], "skill"),
        ("closure", ["right", "weak", "frail"], "dev.skill"),
        ("planning", ["right", "flipped"], "relative"),
    ],
)
def test_an_honest_run_passes(copied, name, order, figure):
    run = copied(name)
    rewrite_all(run)
    audit, models = audit_run(run), certificate(run)["models"]
    assert audit.faults == []
    assert [each["model"] for each in models] == order
    assert audit.recomputed[figure] == pytest.approx(models[0]["value"])
    assert any("said to have failed" in sentence for sentence in audit.not_verified) == (name != "planning")


def test_a_model_that_failed_on_the_test_rows_has_opened_them(copied):
    run = copied("late")
    assert ("failed", "test") in [(line["event"], line["subject"]) for line in ledger(run)]
    assert audit_run(run).faults == []
    faults = faults_after(run, [(run / "certificate.json", ["cells", 0, "unsealed"], False)])
    assert "cell 0: unsealed is False, not True" in faults


def faults_after(run, changes):
    """Makes each change, of a file at some keys, and returns the audit's faults as one text."""
    for path, keys, new in changes:
        edit(path, keys, new)
    rewrite_all(run)
    return "\n".join(audit_run(run).faults)


@pytest.mark.parametrize(
    ("name", "stage", "table"), [("closure", "development", "dev/ranking"), ("planning", "test", "ranking")]
)
def test_a_forged_influence(copied, name, stage, table):
    run = copied(name)
    edit_table(bundle(run, "scored", stage), table, first("influence", lambda value: value + 1e-6))
    rewrite_all(run)
    assert caught(run, f"table {table}", "column influence")


def test_a_skill_forged_in_both_the_evidence_and_the_certificate(copied):
    run = copied("rollout")
    changes = [
        (bundle(run, "scored", "test") / "bundle.json", ["facts", "metrics", "skill"], nudge),
        (run / "certificate.json", ["cells", 0, "metrics", "skill"], nudge),
        (run / "certificate.json", ["models", 1, "value"], nudge),
    ]
    faults = faults_after(run, changes)
    assert "cell 0: metric skill is" in faults
    assert "model weak: value is" in faults


def test_each_change_to_the_ranking_is_named(copied):
    run = copied("rollout")
    changes = {
        "model weak: tied_with_best": (["models", 1, "tied_with_best"], True),
        "model weak: difference is": (["models", 1, "difference"], nudge),
        "model weak: difference_high": (["models", 1, "difference_high"], nudge),
        "model broken: verdict": (["models", 2, "verdict"], "SUPPORTED"),
        "the order of the models": (["models"], lambda models: models[::-1]),
    }
    faults = faults_after(run, [(run / "certificate.json", *change) for change in changes.values()])
    assert [words for words in changes if words not in faults] == []


def test_another_leader(copied):
    run = copied("rollout")
    path, weak = run / "certificate.json", certificate(run)["cells"][0]
    changes = [(path, ["cells", number, "primary"], number == 0) for number in (0, 1)]
    faults = faults_after(run, [*changes, *((path, [key], weak[key]) for key in ("claims", "metrics"))])
    assert "cell 0: primary is True" in faults
    assert "certificate.json: the verdict of rollout" in faults
    assert "certificate.json: metric skill is" in faults


def test_only_the_leader_is_diagnosed(copied):
    run = copied("rollout")
    rewrite_all(run, [line | {"cell": 0} if line["event"] == "diagnosed" else line for line in ledger(run)])
    assert caught(run, "cell 0 was diagnosed")


def test_a_failure_takes_the_place_of_the_event_that_was_due(copied):
    run = copied("closure")
    rewrite_all(run, [line | {"subject": "train"} if line["event"] == "failed" else line for line in ledger(run)])
    assert caught(run, "cell 0 has", "('failed', 'development')] is due")


def test_each_change_to_the_frozen_models_is_named(copied):
    run = copied("rollout")
    changes = {
        "the gate models is under the number of models": (["identity", "cells", 0, "gates", "models"], 2),
        "first model in its seed": (["identity", "cells", 1, "seed"], 1),
        "first model in its counts": (["identity", "cells", 1, "counts", "test", "units"], 11),
        "the list of failures": (["failures"], {}),
    }
    faults = faults_after(run, [(run / "frozen.json", *change) for change in changes.values()])
    assert [words for words in changes if words not in faults] == []
