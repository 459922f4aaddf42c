"""Rollout on the pipeline that every certificate shares."""

import json

import numpy as np
import pytest

import latentcert
from latentcert import IntegrityError
from tests.families import joints, swelling, wheel

SMALL = ["--set", "source.episodes=64", "--set", "source.steps=20"]


@pytest.fixture
def data():
    return joints(np.random.default_rng(0), felt=1)


@pytest.mark.slow
def test_the_report_draws_the_shares_the_trajectories_and_the_worst_episodes(tmp_path):
    certificate = latentcert.certify_rollout(**swelling(np.random.default_rng(0)), out=tmp_path)
    drawn = {file.stem: file.read_text() for file in (tmp_path / "figures").glob("*.svg")}
    assert {"captured", "trajectories", "latent"} <= drawn.keys()
    assert all(word in drawn["captured"] for word in ("gate", "state_0", "state_1"))
    assert all(word in drawn["trajectories"] for word in ("Typical", "Worst"))
    assert certificate.diagnostics["fitted"].metrics["reach"] == 10 > certificate.metrics["reach"]
    assert all(words in certificate.report.read_text() for words in ("the model falls short", "The worst episodes"))


@pytest.mark.usefixtures("no_report")
class TestWithoutReport:
    def test_a_frozen_sweep_runs_and_an_export_gives_its_figures(self, cli, tmp_path):
        sweep = [*SMALL, "--set", 'sweep=[{"source.torque"=[0.0,0.5]}]']
        assert cli("freeze", "pendulum", *sweep, "--out", tmp_path / "run")[0] == 0
        assert cli("run", "pendulum", *sweep, "--out", tmp_path / "run", "--require", "rollout")[0] == 3
        idle, driven = latentcert.load(tmp_path / "run").cells
        assert (idle.claims["rollout"].verdict != "SUPPORTED", driven.claims["rollout"].verdict) == (True, "SUPPORTED")
        assert cli("export", "pendulum", tmp_path / "files", *SMALL)[0] == 0
        exported = latentcert.run(tmp_path / "files", tmp_path / "exported")
        assert exported.metrics == pytest.approx(driven.metrics)

    @pytest.mark.slow
    def test_calibration_passes_no_null_and_the_planted_system_at_the_runs_own_noise(self, cli, tmp_path):
        cli("run", "pendulum", *SMALL, "--set", "protocol.horizon=4", "--out", tmp_path / "run")
        found = json.loads(cli("calibrate", tmp_path / "run", "--trials", 2, "--power-trials", 1, "--json")[1])
        assert {name: null["passes"] for name, null in found["nulls"].items()} == {
            "permuted": 0,
            "remembered_action": 0,
        }
        passes = {point["noise"]: point["passes"] for point in found["power"]}
        assert (passes[found["own_noise"]], passes[max(passes)]) == (1, 0)

    @pytest.mark.slow
    def test_two_models_are_compared_on_the_same_starts(self, cli, data, tmp_path):
        latentcert.certify_rollout(**data, out=tmp_path / "right")
        wrong = latentcert.certify_rollout(**joints(np.random.default_rng(0), felt=0), out=tmp_path / "deaf")
        status, text, _ = cli("compare", tmp_path / "right", tmp_path / "deaf", "--out", tmp_path / "page.html")
        assert (status, wrong.standing) == (0, "outcome_aware")
        assert all(word in text for word in ("reach", "NOT_SUPPORTED", "96"))

    @pytest.mark.slow
    def test_a_folder_knows_its_model_by_its_answers(self, data, tmp_path):
        first = latentcert.certify_rollout(**data, out=tmp_path)
        assert latentcert.certify_rollout(**joints(np.random.default_rng(0), felt=1), out=tmp_path) == first
        with pytest.raises(IntegrityError, match="different study"):
            latentcert.certify_rollout(**joints(np.random.default_rng(0), felt=0.9), out=tmp_path)

    def test_exploring_rehearses_the_model_on_dev(self, data):
        certificate = latentcert.certify_rollout(**data, unseal="never")
        assert (certificate.verdict, certificate.metrics["dev.rollout"]) == ("NOT_TESTED", 1)
        assert "reach" not in certificate.metrics

    def test_the_site_with_the_state_is_chosen(self):
        rng = np.random.default_rng(0)
        data = wheel(rng)
        sites = {"noise": rng.standard_normal((120, 14, 5)), "wheel": data["representations"]}
        certificate = latentcert.certify_rollout(**data | {"representations": sites})
        assert certificate.verdict == "SUPPORTED"
        np.testing.assert_array_equal(certificate.latents("dev").shape, (24 * 14, 20))

    def test_a_model_with_its_own_generator_is_pointed_out(self, data):
        rng, step = np.random.default_rng(0), data["predictor"]
        data["predictor"] = lambda h, torque: step(h, torque) + 0.05 * rng.standard_normal(h.shape)
        assert any("generator of its own" in note for note in latentcert.certify_rollout(**data).notes)

    def test_a_study_file_cannot_name_code(self, cli, tmp_path):
        cli("export", "pendulum", tmp_path, *SMALL)
        status, _, errors = cli("check", tmp_path, "--set", "source.model=model.py")
        assert (status, "never names code" in " ".join(errors.split())) == (2, True)
