"""Several models in one study: the ranking, what they share, loading one at a time, and failures."""

import pickle
import weakref
from functools import partial

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError
from tests.several import Drift
from tests.trajectories.planning.worlds import glide, simulated

pytestmark = pytest.mark.usefixtures("no_report")

WORLD = Drift.of(episodes=50, frames=5)
GAINS = {"e10": 0.1, "e30": 1.0, "e20": 0.7}
OPTIONS = {**WORLD.log, "horizon": 1, "progress": False}


def missing():
    raise FileNotFoundError("/home/someone/checkpoints/e40.pt")


def fails_on_large_batches(h, action):
    if len(h) > 100:
        raise MemoryError("out of memory")
    return h


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Checkpoints with latents of their own, and how many of them were in memory whenever one was loaded."""
    alive, held = weakref.WeakSet(), []

    def load(gain):
        held.append(len(alive))
        alive.add(model := WORLD.predictor(gain, scale=1 + gain))
        return model

    latents = {name: partial(WORLD.latents, 1 + gain) for name, gain in GAINS.items()}
    latents |= {"e40": WORLD.latents(), "e50": WORLD.latents()}
    models = {name: partial(load, gain) for name, gain in GAINS.items()} | {
        "e40": missing,
        "e50": fails_on_large_batches,
    }
    out = tmp_path_factory.mktemp("several") / "run"
    return latentcert.certify_rollout(latents, predictor=models, out=out, **OPTIONS), held, len(alive)


def test_models_are_ranked_best_first_each_with_its_own_verdict(study):
    ranking = study[0].ranking()
    assert ranking.columns == ["model", "verdict", "value", "low", "high", "tied_with_best"]
    assert ranking["model"].to_list() == ["e30", "e20", "e10", "e40", "e50"]
    assert ranking["verdict"].to_list() == ["SUPPORTED", "SUPPORTED", "NOT_SUPPORTED", "NOT_TESTED", "NOT_TESTED"]
    assert ranking["tied_with_best"].to_list() == [True, False, False, False, False]
    # The actions make most of a step, so a gain g misses about (1 − g)² of it.
    assert ranking["value"][:3].to_list() == pytest.approx([1, 1 - 0.3**2, 1 - 0.9**2], abs=0.07)


def test_the_certificate_speaks_of_the_best_and_gives_any_models_evidence(study):
    made = study[0]
    assert (made.verdict, made.standing, made.gates_changed) == ("SUPPORTED", "first_look", {})
    assert made.claims["rollout"].reason.startswith('"e30" is the best of 5 models. 2 of the 5 are supported.')
    assert made.metrics["skill"] == made.ranking()["value"][0]
    assert made.predictions().equals(made.predictions("e30"))
    assert made.predictions("e10")["id"].equals(made.predictions()["id"])
    assert made.predictions("e10")["error"].mean() > 10 * made.predictions()["error"].mean()
    assert pickle.loads(pickle.dumps(made)).ranking(whole=True).equals(latentcert.load(made.path).ranking(whole=True))


def test_one_model_is_in_memory_at_a_time(study):
    _, held, left = study
    assert len(held) >= len(GAINS)
    assert (max(held), left) == (0, 0)


def test_a_failure_before_or_after_the_freeze_costs_only_its_model_and_leaks_no_path(study):
    made = study[0]
    reasons = dict(made.ranking(whole=True).select("model", "reason").rows())
    assert reasons["e40"] == "It failed. FileNotFoundError: e40.pt"
    assert "out of memory" in reasons["e50"]
    assert not any(b"someone" in file.read_bytes() for file in made.path.rglob("*") if file.is_file())


def test_the_figure_is_against_the_step_in_the_names(study):
    (axes,) = study[0].figure("ranking").axes
    assert axes.get_xlabel() == "training step"
    curve = next(line for line in axes.lines if np.isfinite(line.get_ydata()).sum() == 3)
    assert list(curve.get_xdata()) == [10, 20, 30, 40, 50]
    assert list(curve.get_ydata()[:3]) == sorted(study[0].ranking()["value"].drop_nulls())


def test_a_model_has_the_figures_of_its_own_study_with_wider_intervals():
    models = {"a": WORLD.predictor(0.6), "b": WORLD.predictor(0.2)}
    together = latentcert.score_rollout(WORLD.latents(), predictor=models, **OPTIONS)
    alone = latentcert.score_rollout(WORLD.latents(), predictor=models["a"], **OPTIONS)
    assert (together.metrics["skill"], together.metrics["captured"]) == (
        alone.metrics["skill"],
        alone.metrics["captured"],
    )
    wide, narrow = (each.claims["state_change"].checks[1].interval for each in (together, alone))
    assert wide[0] < narrow[0] < narrow[1] < wide[1]
    with pytest.raises(InputError, match="several models"):
        alone.ranking()


def test_skill_is_in_the_states_terms_so_a_tiny_latent_gains_nothing():
    latents = {"tiny": WORLD.latents(1e-3), "large": WORLD.latents(1e3)}
    models = {"tiny": WORLD.predictor(0.5, 1e-3), "large": WORLD.predictor(0.5, 1e3)}
    first, second = latentcert.score_rollout(latents, predictor=models, **OPTIONS).ranking()["value"]
    assert first == pytest.approx(second, abs=1e-6)


def test_staying_put_has_no_skill():
    score = latentcert.score_rollout(WORLD.latents(), predictor=lambda h, _: h, **OPTIONS)
    assert score.metrics["skill"] == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictor": {}}, "one or more models"),
        ({"predictor": {1: None, "1": None}}, "different name"),
        ({"predictor": {"a": None, "b": None}, "readout": {"a": None}}, 'readout has no entry for "b"'),
        ({"predictor": {name: lambda: WORLD.predictor(GAINS[name]) for name in GAINS}}, "all load the same"),  # noqa: B023
        ({"predictor": {"a": None}, "history": {"a": 2}}, "one history"),
        ({"models": True}, "by model"),
        ({"predictor": {"a": missing, "b": missing}}, "e40.pt"),
        ({"predictor": {"a": lambda: {"weights": 1}}}, "and not its weights"),
    ],
)
def test_a_call_that_cannot_be_meant_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        latentcert.score_rollout(WORLD.latents(), **OPTIONS | changes)


def test_a_loader_that_gives_another_model_the_next_time_fails(tmp_path):
    gains = iter([1.0, 0.2])
    models = {"latest": lambda: WORLD.predictor(next(gains)), "kept": partial(WORLD.predictor, 0.9)}
    ranking = latentcert.certify_rollout(WORLD.latents(), predictor=models, **OPTIONS).ranking(whole=True)
    assert ranking["model"].to_list() == ["kept", "latest"]
    assert "another one when it was called again" in ranking["reason"][1]


@pytest.mark.parametrize("broken", [missing, fails_on_large_batches])
def test_a_folder_does_not_give_back_the_failure_of_a_model_that_was_mended(broken, tmp_path):
    certify = partial(
        latentcert.certify_rollout, WORLD.latents(), **OPTIONS, out=tmp_path, protocol={"diagnostics": []}
    )
    certify(predictor={"a": WORLD.predictor(1), "b": broken})
    with pytest.raises(latentcert.IntegrityError, match='"b" failed there'):
        certify(predictor={"a": WORLD.predictor(1), "b": lambda h, _: h})


def test_the_noise_of_few_samples_is_not_held_against_a_model():
    exact = WORLD.predictor(1)
    models = {"short": WORLD.predictor(0.8), "random": lambda h, u: exact(h, u) + 0.2 * np.random.normal(size=h.shape)}
    ranking = latentcert.score_rollout(WORLD.latents(), predictor=models, samples=4, **OPTIONS).ranking()
    assert ranking["model"][0] == "random" and ranking["value"][0] == pytest.approx(1, abs=0.04)


def test_a_study_file_ranks_arrays_and_resumes(tmp_path, cli, monkeypatch):
    noisy = WORLD.latents() + 0.3 * np.random.default_rng(0).normal(size=WORLD.latents().shape)
    for name, array in {**WORLD.log, "a/z": noisy, "b/z": WORLD.latents()}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, array)
    study = tmp_path / "study.toml"
    study.write_text(
        'certificate = "rollout"\n[source]\nkind = "files"\nactions = "actions.npy"\nstates = "states.npy"\n'
        f"[protocol]\nhorizon = 1\n[models.noisy]\nrepresentations = '{tmp_path / 'a/z.npy'}'\n"
        f"[models.clean]\nrepresentations = '{tmp_path / 'b/z.npy'}'\n"
    )
    assert "with 2 models" in cli("check", study)[1]
    with monkeypatch.context() as patch:
        patch.setattr("latentcert.report.files.report_files", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert cli("run", study, "--out", tmp_path / "run")[0] == 130
    scored = (tmp_path / "run/ledger.jsonl").read_text()
    made = latentcert.run(tmp_path / "run", tmp_path / "run")
    assert (made.path / "ledger.jsonl").read_text().startswith(scored)
    assert (made.standing, made.ranking()["model"].to_list()) == ("first_look", ["clean", "noisy"])
    assert str(tmp_path) not in (made.path / "study.toml").read_text()
    assert '"clean": SUPPORTED' in cli("show", made.path)[1]
    assert "cannot go with" in cli("check", study, "--set", "sweep=[{seed=[0,1]}]")[2]


@pytest.mark.slow
def test_closure_ranks_arrays_only_when_told_that_they_are_models():
    blind = WORLD.states[..., :1] @ WORLD.code[:1]
    latents = {"blind": blind, "whole": WORLD.latents()}
    assert "site.blind.probe.accuracy" in latentcert.score_closure(latents, **WORLD.log).metrics
    made = latentcert.certify_closure(latents, **WORLD.log, models=True, workers=2)
    assert made.ranking().select("model", "verdict").rows() == [("whole", "SUPPORTED"), ("blind", "NOT_SUPPORTED")]
    assert made.maps(cell="blind")["all"] != made.maps()["all"]


@pytest.mark.slow
def test_planners_in_a_simulator_meet_the_same_problems():
    arguments = simulated(problems=30, protocol={"candidates": 16, "elites": 4, "iterations": 2})
    made = latentcert.certify_planning(**arguments | {"model": {"backwards": glide(-1), "right": partial(glide)}})
    assert made.ranking().select("model", "tied_with_best").rows() == [("right", True), ("backwards", False)]
    shared = pl.exclude("model", "lost")
    assert made.predictions("backwards").select(shared).equals(made.predictions("right").select(shared))
    assert made.predictions().height == 30
