"""Closure on a table of prompts, read by a tiny language model."""

import itertools

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.lm.prompts import ModelSettings
from latentcert.method import SPLITS
from latentcert.papers.alchemy import AlchemySettings, alchemy_table
from latentcert.runs.arguments import closure_draft
from latentcert.stored.run import StoredRun
from latentcert.trajectories.closure.language_model import PromptModel
from latentcert.trajectories.closure.untrained import untrained_parts
from latentcert.workers.scheduler import Scheduler
from tests.tiny_models import tiny_model, tiny_tokenizer
from tests.worlds import judge_closure


def test_a_single_possible_answer_earns_no_behaviour(cli, tmp_path, no_report):
    settings = AlchemySettings(kind="alchemy", model="none", train_contexts=8, dev_contexts=2, test_contexts=2)
    table = pl.concat(alchemy_table(settings, 0, split) for split in SPLITS).with_columns(answer=pl.lit("red"))
    certificate = latentcert.certify_closure(
        table,
        model=tiny_model("llama"),
        tokenizer=tiny_tokenizer(),
        source={"sites": ["h2"]},
        protocol={"diagnostics": []},
        out=tmp_path,
    )
    assert [certificate.claims[name].verdict for name in ("behaviour", "causal_use")] == ["UNTESTABLE"] * 2
    assert any('Every answer is "red"' in note for note in certificate.notes)
    assert cli("audit", tmp_path)[0] == 0


def paintings():
    """Each row is the whole story of its tree's path, and says which of its tokens to read."""
    colours, things = ["red", "green", "blue"], ["jar", "cup", "bowl", "flask", "vial", "bottle", "beaker"]
    for thing, other, start in itertools.product(things, things[:3], colours):
        tree = f"{thing} {other} {start}"
        for walk in [(), *itertools.permutations(colours, 1), *itertools.permutations(colours, 2)]:
            text = f"the {other} and the {thing} is {start}" + "".join(f" then {colour}" for colour in walk)
            yield {
                "id": "/".join([tree, *walk]),
                "parent": "/".join([tree, *walk[:-1]]) if walk else None,
                "action": walk[-1] if walk else None,
                "text": f"{text} now it is",
                "state": (start, *walk)[-1],
                "answer": (start, *walk)[-1],
                "position": len(tiny_tokenizer().encode(text)) - 1,
            }


def certified(table, out, source=None, model=None, **options):
    options["protocol"] = {"diagnostics": [], "patch_pairs": 20} | options.get("protocol", {})
    model, source = model or tiny_model("llama"), {"sites": ["h2"]} | (source or {})
    return latentcert.certify_closure(table, model=model, tokenizer=tiny_tokenizer(), source=source, out=out, **options)


def test_a_position_column_picks_each_rows_token(tmp_path, no_report):
    table = pl.DataFrame(paintings())
    by_row = certified(table, tmp_path / "rows")
    counted_back = certified(table, tmp_path / "back", {"position": -4, "ignore": ["position"]})
    assert np.allclose(by_row.latents("test"), counted_back.latents("test"), atol=1e-5)
    assert by_row.metrics["causal.effect"] == pytest.approx(counted_back.metrics["causal.effect"], abs=1e-4)
    assert any(note.startswith("The token that is read is") and '" red"' in note for note in by_row.notes)
    with pytest.raises(latentcert.InputError, match='has the column "position"'):
        certified(table, tmp_path / "both", {"position": "mean"})
    with pytest.raises(latentcert.InputError, match=r'ignore = \["position"\]'):
        certified(table.with_columns(position=pl.lit("left")), tmp_path / "words")
    with pytest.raises(latentcert.InputError, match="its text has another answer"):
        certified(table.with_columns(text=pl.lit("the jar is"), position=0), tmp_path / "shared")


def test_a_patch_in_a_subspace_replaces_that_part_alone(tmp_path, no_report):
    from tests.lm.reference import reference

    model, table = tiny_model("llama"), pl.DataFrame(paintings()).drop("position")
    directions = np.random.default_rng(0).standard_normal((32, 5))
    certificate = certified(table, tmp_path, model=model, protocol={"subspace": directions})
    run = StoredRun(certificate.path)
    rows, patches = run.bundle("loaded", 0, "test").tables["observations"], run.bundle("scored", 0, "test").tables
    start, target = patches["patches/h2"].select("source_row", "target_row").to_numpy().T
    h, projector = np.asarray(certificate.latents("test")), directions @ np.linalg.pinv(directions)
    vectors = h[start] + (h[target] - h[start]) @ projector
    logits = reference(model, rows["text"].gather(start).to_list(), depth=2, vectors=vectors)[1]
    answer, pair = rows["answer"].rank("dense").to_numpy() - 1, np.arange(len(start))
    margins = logits[pair, answer[target]] - logits[pair, answer[start]]
    assert patches["patches/h2"]["target"].to_numpy() == pytest.approx(margins, abs=1e-4)
    assert patches["patches/h2"]["flip_target"].to_list() == (logits.argmax(axis=1) == answer[target]).tolist()


@pytest.mark.slow
def test_the_untrained_diagnostic_is_the_study_of_a_random_twin(tmp_path, no_report):
    table, protocol = pl.DataFrame(paintings()), {"diagnostics": ["untrained"]}
    found = certified(table, tmp_path / "a", model=tiny_model("llama", seed=5), protocol=protocol)
    twin, floor = certified(table, tmp_path / "b", model=tiny_model("llama", seed=0)), found.diagnostics["untrained"]
    assert floor.metrics["one_step"] == pytest.approx(twin.metrics["one_step.relative"], rel=1e-3)
    assert floor.metrics["one_step"] != pytest.approx(found.metrics["one_step.relative"], rel=1e-3)
    assert floor.metrics["passes.state_available"] == (twin.claims["state_available"].verdict == "SUPPORTED")


def test_a_language_model_is_set_against_random_weights_where_that_is_cheap_or_asked_for():
    table, source = pl.DataFrame(paintings()), {"sites": ["h2"]}
    study = {"observations": table, "model": tiny_model("llama", seed=5), "tokenizer": tiny_tokenizer()}
    claims, metrics, opened = judge_closure(study, source=source)
    twin = PromptModel(ModelSettings(model="twin", **source), [], (tiny_model("llama", seed=0), tiny_tokenizer()))
    rows = twin.answer(table["text"].to_list(), Scheduler(), positions=table["position"].to_numpy()).activations["h2"]
    test = opened.parts["test"].tables["observations"]["id"]
    expected = rows[[table["id"].to_list().index(name) for name in test]]
    assert untrained_parts(opened)["test"].arrays["site/h2"] == pytest.approx(expected, abs=1e-4)
    assert claims["learned"].verdict != "SUPPORTED"
    assert 0 <= metrics["state_error.untrained"] <= 1

    live_model, texts = opened.cell.live_model, table["text"].to_list()
    assert not live_model.wants_untrained(texts, scale=1e6)
    for setting in (True, False):
        live_model.settings = live_model.settings.model_copy(update={"untrained": setting})
        assert [live_model.wants_untrained(texts, scale) for scale in (1, 1e6)] == [setting] * 2
    assert closure_draft({}, **study, untrained=False).document["source"]["untrained"] is False


@pytest.mark.slow
def test_compare_pairs_prompts_with_their_stored_activations_and_warns_across_spaces(cli, tmp_path, no_report):
    table = pl.DataFrame(paintings()).drop("position")
    certified(table, tmp_path / "prompts")
    latents = np.random.default_rng(0).standard_normal((table.height, 8))
    latentcert.certify_closure(table, latents, protocol={"diagnostics": []}, out=tmp_path / "files")
    said = " ".join(
        " ".join(cli("compare", tmp_path / "prompts", tmp_path / "files", "--out", tmp_path / "page")[1:]).split()
    )
    assert "a lower one need not mean a better model" in said
    assert "share no opened test item" not in said


@pytest.mark.slow
def test_a_scan_gets_one_figure_of_every_gated_value_against_depth(tmp_path):
    sites = ["all", *(f"h{depth}.mlp" for depth in (1, 2))]
    certificate = certified(pl.DataFrame(paintings()), tmp_path, {"sites": sites})
    exhibits = StoredRun(tmp_path).bundle("scored", 0, "test").facts["exhibits"]
    (figure,) = (each for each in exhibits if each["name"] == "sites")
    panels = {panel["title"]: panel for panel in figure["panels"]}
    errors, grid = panels["one_step: error"], panels["one_step: every check"]
    assert {one["name"]: one["x"] for one in errors["series"]} == {"hN.mlp": [1, 2], "hN": [1, 2, 3, 4]}
    assert errors["series"][1]["values"][2] == certificate.metrics["site.h3.one_step.worst_action"]
    gated = {made.name for made in certificate.claims["one_step"].checks if made.passed is not None}
    assert gated <= {row.split()[0] for row in grid["rows"]}
    assert "By depth" in certificate.report.read_text()
