"""Scores are a certificate's rehearsal on `dev`, with no run written and no test row seen."""

import numpy as np
import pytest

import latentcert
from tests.families import joints

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
TWINS = pytest.mark.parametrize(
    ("score", "certify"),
    [(latentcert.score_closure, latentcert.certify_closure), (latentcert.score_rollout, latentcert.certify_rollout)],
)


@TWINS
def test_a_score_has_the_figures_of_exploring_and_spends_no_look(score, certify, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = joints(np.random.default_rng(0), felt=1)
    scored = score(**data, seed=3)
    assert (scored.verdict, list(tmp_path.iterdir())) == ("SUPPORTED", [])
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


@pytest.mark.parametrize(
    ("score", "certify", "how"),
    [
        (latentcert.score_closure, latentcert.certify_closure, "another seed"),
        (latentcert.score_rollout, latentcert.certify_rollout, "a buffer that grows at its start"),
        (latentcert.score_closure, latentcert.certify_rollout, "episodes that grow"),
    ],
)
def test_a_certificate_says_that_a_score_saw_one_of_its_test_episodes(score, certify, how):
    data = joints(np.random.default_rng(0), felt=1)
    earlier = data | {"representations": 2 * data["states"]}
    if how == "another seed":
        score(**earlier, seed=1)
    else:
        rows, seed = (np.s_[:, :-3], 1) if how == "episodes that grow" else (np.s_[50:], 0)
        score(**{name: values if callable(values) else values[rows] for name, values in earlier.items()}, seed=seed)
    assert certify(**data).standing == "outcome_aware"
    assert certify(**joints(np.random.default_rng(1), felt=1)).standing == "first_look"


def test_episodes_too_short_to_know_by_their_actions_are_known_by_their_latents():
    rng = np.random.default_rng(0)
    actions, start = rng.integers(2, size=(200, 2)), rng.normal(size=(200, 1, 3))
    latents = np.concatenate([start, start + np.cumsum(actions - 0.5, axis=1)[..., None]], axis=1)
    latentcert.score_closure(latents, actions=actions, seed=1)
    assert latentcert.certify_closure(latents, actions=actions).standing == "outcome_aware"


def test_scores_of_the_same_episodes_do_not_grow_the_record_and_one_may_keep_out_of_it(home):
    data = joints(np.random.default_rng(0), felt=1)
    latentcert.score_rollout(**data, record=False)
    assert list(home.rglob("*")) == []
    sizes = set()
    for epoch in (1, 2):
        latentcert.score_rollout(**data | {"representations": epoch * data["states"]})
        sizes.add(sum(file.stat().st_size for file in home.rglob("*.npy")))
    assert len(sizes) == 1
