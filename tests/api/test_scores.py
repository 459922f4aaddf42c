"""Scores are a certificate's rehearsal on `dev`, with nothing written and no look spent."""

import numpy as np
import pytest

import latentcert
from tests.families import joints

pytestmark = pytest.mark.usefixtures("no_report")
TWINS = pytest.mark.parametrize(
    ("score", "certify"),
    [(latentcert.score_closure, latentcert.certify_closure), (latentcert.score_rollout, latentcert.certify_rollout)],
)


@TWINS
def test_a_score_has_the_figures_of_exploring_and_leaves_no_trace(score, certify, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = joints(np.random.default_rng(0), felt=1)
    scored = score(**data, seed=3)
    assert (scored.verdict, list(home.rglob("*")), list(tmp_path.iterdir())) == ("SUPPORTED", [], [])
    explored = certify(**data, seed=3, unseal="never").metrics
    assert scored.metrics == {name: explored.get(f"dev.{name}", explored.get(name)) for name in scored.metrics}
    assert certify(**data, seed=3).standing == "first_look"


@TWINS
def test_a_score_refuses_a_wrong_model_and_a_folder(score, certify):
    data = joints(np.random.default_rng(0), felt=0)
    assert score(**data).verdict == "NOT_SUPPORTED"
    with pytest.raises(latentcert.InputError, match="writes nothing"):
        score(**data, out="run")


@TWINS
def test_the_test_episodes_change_no_score(score, certify):
    data = joints(np.random.default_rng(0), felt=1)
    held = np.isin(data["states"][:, 0, 0], certify(**data).latents("test")[:, 0])
    altered = np.where(held[:, None, None], -3 * data["states"], data["states"])
    assert held.sum() == 24
    assert score(**data | {"representations": altered}).metrics == score(**data).metrics
