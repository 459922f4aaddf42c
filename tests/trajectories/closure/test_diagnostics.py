"""Each labelled diagnostic on planted data that yields its label, and on data that yields the opposite."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.trajectories.closure.method import METHOD
from tests import stand_in, worlds
from tests.worlds import carried, judge

pytestmark = pytest.mark.usefixtures("no_report")
DIAGNOSTICS = METHOD.diagnostics
THINKING = "{{ messages[0].content }}\n{% if enable_thinking is false %}<think></think>\n{% endif %}"
SIZES = {"source.train_contexts": 60, "source.dev_contexts": 15, "source.test_contexts": 20, "source.gap_share": 1.0}


def diagnose(name, data, **protocol):
    return DIAGNOSTICS[name](judge(data, **protocol)[2]).diagnostic


@pytest.fixture
def alchemy(tmp_path, monkeypatch):
    def run(model, wanted=(), **changes):
        monkeypatch.setattr("latentcert.papers.alchemy.AlchemyModel", model)
        return latentcert.run(
            "alchemy", tmp_path / model.__name__, set=SIZES | {"protocol.diagnostics": list(wanted)} | changes
        )

    return run


def test_a_model_that_tracks_the_state_is_supported(alchemy):
    certificate = alchemy(
        stand_in.Tracker,
        ["lexical", "early_sites", "causal_depth", "families", "held_template"],
        sweep=[{"seed": [0, 1]}],
    )
    for name in ("state_available", "behaviour", "causal_use", "one_step", "composition", "commutativity", "closure"):
        assert certificate.claims[name].verdict == "SUPPORTED", certificate.claims[name].reason
    # It answers the inverse prompts, but a setter has erased what an undoing would need.
    assert certificate.claims["inverse"].verdict == "NOT_SUPPORTED"
    assert {name: d.label for name, d in certificate.diagnostics.items() if d.label} == {
        "causal_depth": "CAUSAL_DEPTH_PATTERN_REPLICATED",
        "early_sites": "EARLY_LAYER_GEOMETRY_ONLY",
        "lexical": "LEXICAL_ROLE_EXCLUDED",
    }
    assert certificate.diagnostics["held_template"].metrics["new_template"] < 1e-3
    assert certificate.diagnostics["families"].metrics["probe_gain.empty with fill"] == 1


def test_a_patch_that_moves_the_margin_and_flips_no_answer_says_so(alchemy):
    class Stubborn(stand_in.Tracker):
        def patch(self, texts, site, vectors, scheduler, positions=None):
            return self.answer(texts, scheduler).logits + 0.2 * super().patch(texts, site, vectors, scheduler)

    follows, resists = alchemy(stand_in.Tracker), alchemy(Stubborn)
    rates = [[each.metrics[f"causal.flip_rate.{d}"] for d in ("target", "map", "wrong")] for each in (follows, resists)]
    assert rates == [[1, 1, 0], [0, 0, 0]]
    assert resists.claims["causal_use"].verdict == "SUPPORTED"
    assert "in 0 of 60 pairs, so it does not decide the answer" in resists.claims["causal_use"].reason


def test_a_model_that_copies_the_last_colour_is_refused_by_the_conflict_stratum_alone(alchemy):
    certificate = alchemy(stand_in.Copier, ["lexical", "strata"])
    assert [certificate.claims[name].verdict for name in ("one_step", "closure")] == ["SUPPORTED", "NOT_SUPPORTED"]
    assert certificate.metrics["probe.accuracy"] >= 0.8 > certificate.metrics["probe.tag_stratum.conflict"]
    assert certificate.claims["closure"].paper_verdict == "SUPPORTED"
    assert certificate.claims["inverse"].verdict == "NOT_TESTED"
    assert certificate.diagnostics["lexical"].label == "LEXICAL_ROLE_UNRESOLVED"
    assert '"conflict"' in certificate.diagnostics["strata"].findings[0].text


def test_a_model_that_remembers_can_undo(alchemy):
    certificate = alchemy(stand_in.Rememberer)
    assert certificate.claims["inverse"].verdict == "SUPPORTED"
    # Only its inverse prompts have any mass, and those belong to no behaviour figure.
    assert certificate.metrics["behaviour.answer_mass"] == 0


@pytest.mark.slow
def test_the_opposite_labels_of_sites_and_words(alchemy):
    class Fickle(stand_in.Tracker):
        """Its words carry the state, and so does h1, which the answer follows in one seed only."""

        lexical_embeddings = True

        def represent(self, text):
            return dict.fromkeys(self.sites, super().represent(text)["h2"])

        def patch(self, texts, site, vectors, scheduler, positions=None):
            return super().patch(texts, "h2" if self._arguments[1] else site, vectors, scheduler)

    found = alchemy(Fickle, ["lexical", "early_sites", "causal_depth"], sweep=[{"seed": [0, 1]}]).diagnostics
    assert [d.label for d in found.values()] == [
        "CAUSAL_DEPTH_PATTERN_NOT_REPLICATED",
        "EARLY_LAYER_NOT_GEOMETRY_ONLY",
        "LEXICAL_CARRIER_SUFFICES",
    ]


def test_the_learning_curve_tells_a_lack_of_rows_from_a_lack_of_structure():
    rng = np.random.default_rng(0)
    data = worlds.grow(worlds.dihedral()[0], rng)

    def rotated(width):
        turns, latents = (
            np.linalg.qr(rng.standard_normal((3, width, width)))[0],
            rng.standard_normal((100, width))[data.tree],
        )
        for row in np.flatnonzero(data.depth == 1):
            latents[row] = latents[row] @ turns[data.last[row]]
        return data.with_latents(latents)

    assert diagnose("learning_curve", rotated(120), sources="roots").label == "LACKS_ROWS"
    assert diagnose("learning_curve", rotated(10), sources="roots").label == "GATE_MET"
    assert diagnose("learning_curve", data.with_latents(rng.standard_normal((1000, 5)))).label == "LACKS_STRUCTURE"


@pytest.mark.parametrize(
    ("own_axes", "label"), [(False, "ACTION_DOMINANT_GEOMETRY"), (True, "ACTION_DOMINANCE_NOT_SHOWN")]
)
def test_entity_conditioning(own_axes, label):
    rng = np.random.default_rng(0)
    data = carried(*worlds.dihedral(), rng, trees=250, width=10, noise=0.05)
    entity = data.tree % 5
    axes = np.linalg.qr(rng.standard_normal((5, 10, 10)))[0][entity * own_axes]
    data = replace(
        data,
        table=data.table.with_columns(group=entity, unit=data.tree),
        latents=np.einsum("nd,nde->ne", data.latents, axes),
    )
    assert diagnose("entity_conditioning", data, sources="roots").label == label


def test_the_refit_bridge_credits_weighting_only_where_large_steps_mislead():
    rng = np.random.default_rng(0)
    data = carried(*worlds.dihedral(), rng, width=10, noise=0.02)
    assert diagnose("refit_bridge", data).label == "WEIGHTING_ATTRIBUTION_NOT_SUPPORTED; A_REFIT_COMPOSES"
    wild = (data.depth > 0) & (rng.random(len(data.depth)) < 0.15)
    spoiled = data.with_latents(data.latents + 10 * wild[:, None] * rng.standard_normal(data.latents.shape))
    assert diagnose("refit_bridge", spoiled, sources="roots").label.startswith("WEIGHTING_HELPS")
    noise = data.with_latents(rng.standard_normal(data.latents.shape))
    assert diagnose("refit_bridge", noise).label.endswith("METRIC_ALIGNED_COMPOSITION_NOT_SUPPORTED")


@pytest.mark.slow
def test_references_find_a_curved_map_and_a_shifted_domain():
    rng = np.random.default_rng(0)
    data = worlds.grow(worlds.setters(2)[0], rng, trees=400)
    start = rng.uniform(-1, 1, (400, 2))[data.tree]
    curved = np.where(data.depth[:, None] > 0, np.cos(4 * start + data.last[:, None]), start)
    found = diagnose("references", data.with_latents(curved), sources="roots")
    assert max(found.metrics["rbf"], found.metrics["mlp"]) < 0.3 * found.metrics["affine"]
    assert "nonlinear" in found.findings[0].text

    exact = carried(*worlds.dihedral(), rng, trees=200, width=10)
    shifted = diagnose(
        "references", exact.with_latents(np.where(exact.is_test[:, None], exact.latents[:, ::-1], exact.latents))
    )
    assert max(shifted.metrics["cross_fit"], shifted.metrics["ceiling"]) < 1e-3 < 0.5 < shifted.metrics["affine"]


def test_one_scalar_changes_no_error_and_unit_lengths_remove_a_random_gain():
    rng = np.random.default_rng(0)
    data = carried(*worlds.dihedral(), rng, trees=50, width=10)
    lengths = 300 * rng.uniform(0.5, 2, (len(data.depth), 1))
    _, metrics, opened = judge(data.with_latents(lengths * data.latents), sources="roots")
    found = {name.split(".")[1]: v for name, v in DIAGNOSTICS["site_statistics"](opened).diagnostic.metrics.items()}
    assert found["rms_scaled_error"] == pytest.approx(metrics["one_step.relative"], rel=1e-6)
    assert found["normalised_error"] < 1e-6 < 0.2 < found["rms_scaled_error"]


def test_a_root_unlike_later_states_is_traced_to_depth():
    rng = np.random.default_rng(0)
    data = carried(*worlds.dihedral(), rng, width=10)
    # The code has a second copy that roots leave blank, so maps fitted on roots never learn to move it.
    data = data.with_latents(np.hstack([data.latents, 3 * data.latents * (data.depth > 0)[:, None]]))
    opened = judge(data, sources="roots")[2]
    found = {
        name: DIAGNOSTICS[name](opened).diagnostic.metrics
        for name in ("seen_sources", "teacher_forcing", "depth_one", "both_depths", "word_length")
    }
    assert found["seen_sources"]["held"] < 1e-6
    assert found["teacher_forcing"]["teacher_forced"] == pytest.approx(found["teacher_forcing"]["closed_loop"])
    assert (
        max(found["depth_one"]["depth_one_maps"], found["both_depths"]["both_depths"])
        < 1e-6
        < 0.5
        < found["both_depths"]["roots"]
    )
    assert found["word_length"]["length.1"] < 1e-6 < 0.5 < found["word_length"]["length.2"]


def test_templates_in_a_users_own_files():
    rng = np.random.default_rng(0)
    data = worlds.grow(worlds.dihedral()[0], rng)
    template, shifts = data.tree % 2, rng.standard_normal((2, 3, 8))
    latents = (
        rng.standard_normal((100, 8))[data.tree]
        + 9 * template[:, None]
        + (data.depth > 0)[:, None] * shifts[template, data.last]
    )
    opened = judge(
        replace(data, table=data.table.with_columns(tag_template=template), latents=latents), sources="roots"
    )[2]
    assert DIAGNOSTICS["template_translation"](opened).diagnostic.metrics["per_template_translation"] < 1e-9
    held = DIAGNOSTICS["held_template"](opened).diagnostic.metrics
    assert held["fitted_templates"] < 0.2 < 0.9 < held["without.0"]


def test_a_diagnostic_that_fails_or_does_not_apply_changes_no_claim(tmp_path, monkeypatch):
    study = carried(*worlds.dihedral(), np.random.default_rng(0), trees=50, width=12).write(tmp_path / "study")
    bare = latentcert.run(study, tmp_path / "bare", set={"protocol.diagnostics": []})
    monkeypatch.setitem(DIAGNOSTICS, "quintiles", lambda opened: 1 / 0)
    full = latentcert.run(study, tmp_path / "full", set={"protocol.diagnostics": "all"})
    assert (full.claims, full.metrics, list(full.diagnostics)) == (bare.claims, bare.metrics, list(DIAGNOSTICS))
    assert [(n, d.summary) for n, d in full.diagnostics.items() if d.status == "failed"] == [
        ("quintiles", "ZeroDivisionError: division by zero")
    ]
    assert (full.diagnostics["lexical"].status, "language model" in full.diagnostics["lexical"].summary) == (
        "not_applicable",
        True,
    )
    sealed = latentcert.run(study, tmp_path / "sealed", set={"protocol.diagnostics": "all", "unseal": "never"})
    assert [name for name, d in sealed.diagnostics.items() if d.status != "not_applicable"] == [
        "true_state",
        "quintiles",
        "learning_curve",
    ]


@pytest.mark.slow
def test_the_papers_preset_runs_on_a_tiny_qwen3_and_diagnostics_capture_only_new_prompts(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from latentcert.lm import runner as shard_tasks
    from tests.tiny_models import save_tiny, tiny_tokenizer

    model = save_tiny("qwen3", tmp_path / "qwen3", num_hidden_layers=36, max_position_embeddings=1024)
    tiny_tokenizer(chat_template=THINKING).save_pretrained(model)
    sizes = {"source.train_contexts": 40, "source.dev_contexts": 10, "source.test_contexts": 20, "source.fit_paths": 2}
    changes = {"source.model": str(model), "source.gap_share": 0.1, "protocol.patch_pairs": 8, "seed": 0} | sizes
    changes["source.untrained"] = False
    read = []

    def counting(shard, scheduler, real=shard_tasks.FORWARD.run):
        if shard.runner is None:  # The untrained twin reads every prompt anew.
            read.extend(prompt.tobytes() for prompt in shard.job.prompts)
        return real(shard, scheduler)

    monkeypatch.setattr(shard_tasks, "FORWARD", replace(shard_tasks.FORWARD, run=counting))
    first = latentcert.run("alchemy-paper", tmp_path / "first", set=changes | {"protocol.diagnostics": []})
    before, read[:] = set(read), []
    second = latentcert.run("alchemy-paper", tmp_path / "second", set=changes, follows=first.path)
    assert (len(read), before & set(read)) == (6 * (20 + 2 * (4 + 1 + 2)), set())
    # No Alchemy prompt has three actions in a row.
    assert [name for name, d in second.diagnostics.items() if d.status != "done"] == [
        "alignment",
        "subspace_contents",
        "sparse_features",
    ]
    assert (second.claims, second.standing) == (first.claims, "outcome_aware")
    assert pl.read_parquet(next(second.path.glob("data/test-*/*.parquet")))["final_token"].n_unique() == 1
