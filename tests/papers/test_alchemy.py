"""Alchemy and its export, through tiny random models."""

import json
import re
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

import latentcert
from latentcert.papers import CATALOGUE
from latentcert.papers.alchemy import ANSWERS, SETTERS, AlchemySettings, alchemy_table
from latentcert.runs.plan import make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    from tests.tiny_models import save_tiny

    model = save_tiny("llama", tmp_path_factory.mktemp("llama"))
    sizes = {"source.train_contexts": 10, "source.dev_contexts": 2, "source.test_contexts": 8}
    return {"source.model": str(model), "source.sites": ["h2", "h4"], "protocol.patch_pairs": 8, **sizes}


def test_prompts_tell_the_truth_and_hold_containers_out():
    settings = AlchemySettings(kind="alchemy", model="none", train_contexts=40)
    tables = [alchemy_table(settings, 0, split) for split in ("train", "dev", "test")]
    groups = [set(table["group"]) for table in tables]
    assert ([len(names) for names in groups], len(set.union(*groups))) == ([4, 1, 2], 7)
    assert tables[0].height == settings.prompts("train")
    rows = {row["id"]: row for row in tables[0].iter_rows(named=True)}
    for row in rows.values():
        root = rows[row["unit"]]
        assert row["state"] == SETTERS.get(row["action"], root["state"])
        assert row["text"].rpartition(" ")[0].endswith(f"the {row['group']}")
        assert re.search(f"The {row['group']} (has|holds) {ANSWERS[root['state']]} ", row["text"])
    assert tables[0].filter(tag_stratum="conflict").height == 4 * 40


@pytest.mark.slow
def test_a_model_is_captured_once_whatever_the_gates(small, tmp_path, monkeypatch):
    from latentcert.lm.runner import FORWARD

    first = latentcert.run("alchemy", tmp_path / "first", set=small)
    assert first.verdict == "NOT_SUPPORTED"
    assert json.loads((tmp_path / "first/provenance.json").read_text())["model"] == Path(small["source.model"]).name
    assert first.claims["inverse"].verdict == "NOT_TESTED"
    for name in ("probe.accuracy", "causal.effect", "one_step.relative", "composition.relative", "commutativity.dz"):
        assert {f"site.h2.{name}", f"site.h4.{name}"} <= first.metrics.keys()

    refusing = replace(FORWARD, run=lambda *_: pytest.fail("the model ran again"))
    monkeypatch.setattr("latentcert.lm.runner.FORWARD", refusing)
    changes = {"gates.one_step_error": 0.3, "gates.behaviour": 0.5}
    assert latentcert.run("alchemy", tmp_path / "second", set=small | changes).metrics == first.metrics
    (look,) = json.loads((tmp_path / "second/frozen.json").read_text())["earlier_looks"]
    assert look["digest"] == first.digest
    # Each context has a fingerprint for these weights, and one for any model.
    before, after = (
        set(make_plan(read_study("alchemy", study, CATALOGUE), Scheduler()).cells[0].inventory.fingerprints)
        for study in (small, small | changes)
    )
    assert len(before & after) == 2 * small["source.test_contexts"]


@pytest.mark.slow
def test_the_exported_prompts_at_another_batch_size_give_the_same_verdicts(small, cli, tmp_path, monkeypatch):
    direct = latentcert.run("alchemy", tmp_path / "direct", set=small)
    assert (
        cli("export", "alchemy", tmp_path / "files", *(f"--set={key}={value}" for key, value in small.items()))[0] == 0
    )
    assert pl.read_csv(tmp_path / "files/prompts.csv").height == 12 * 19 + 8 * 34
    monkeypatch.setenv("LATENTCERT_HOME", str(tmp_path / "another"))
    exported = latentcert.run(tmp_path / "files", tmp_path / "exported", set={"source.batch_size": 3})
    assert [claim.verdict for claim in exported.claims.values()] == [claim.verdict for claim in direct.claims.values()]
    assert exported.metrics["one_step.relative"] == pytest.approx(direct.metrics["one_step.relative"], rel=1e-3)
    assert 0 < exported.metrics["displacement.rounding"] < 1e-4 * exported.metrics["displacement.rms"]


def test_a_model_that_does_not_load_leaves_nothing(small, cli, tmp_path):
    from tests.tiny_models import save_tiny

    broken = save_tiny("llama", tmp_path / "broken")
    weights = broken / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    (tmp_path / "empty").mkdir()
    for model in (broken, tmp_path / "empty"):
        status, _, error = cli("run", "alchemy", "--out", tmp_path / "run", "--set", f"source.model={model}")
        assert (status, (tmp_path / "run").exists()) == (2, False)
        assert model.name in error
