"""Worlds that are random, wrapped, long or hard get their right verdicts, and reasons that the data bears out."""

import re
from functools import partial

import numpy as np
import pytest

import latentcert
from latentcert import InputError
from tests.families import joints
from tests.trajectories.rollout import worlds
from tests.worlds import judge_rollout

LONG = partial(worlds.leaky, count=20, steps=200)


def made(world, **options):
    return world(np.random.default_rng(0), **options)


def exhibit(opened, name):
    return next(each for each in opened.earlier["test"].exhibits if each.name == name)


@pytest.mark.parametrize(
    "world",
    [worlds.sampled, worlds.compass, LONG, partial(worlds.leaky, count=200, jolt=1.0)],
    ids=["a sampled model", "an angle in degrees", "few long episodes", "a random world"],
)
@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "SUPPORTED"), (0.2, "NOT_SUPPORTED")])
def test_the_right_model_passes_and_one_that_hardly_feels_the_actions_fails(world, gain, verdict):
    claim = judge_rollout(made(world, gain=gain))[0]["rollout"]
    assert claim.verdict == verdict, claim.reason


def test_a_random_model_is_averaged_unless_the_study_says_otherwise():
    data = made(worlds.sampled) | {"horizon": 1}
    (averaged, many), (single, one) = (judge_rollout(data | {"samples": n})[:2] for n in (None, 1))
    # One sample's noise is 0.35² against a squared change of 0.28, so 2% of that takes about 22.
    assert (one["samples"], many["samples"]) == (1, pytest.approx(22, abs=8))
    assert (single["state_change"].verdict != "SUPPORTED", averaged["rollout"].verdict) == (True, "SUPPORTED")


@pytest.mark.parametrize(("frequency", "known"), [(40, True), (4, False), (8, False)])
def test_only_the_right_model_passes_in_a_world_that_is_too_hard_to_learn(frequency, known):
    claim = judge_rollout(made(worlds.scrambled, known=known, frequency=frequency))[0]["rollout"]
    assert (claim.verdict == "SUPPORTED") == known, claim.reason


def test_a_place_that_several_folds_find_is_checked_once():
    claims, *_ = judge_rollout(joints(np.random.default_rng(0), felt=0), protocol={"folds": 3})
    places = [(made.name, *made.scope.items()) for made in claims["action_effect"].checks]
    assert len(places) == len(set(places)) > 2


def test_white_noise_for_actions_reaches_no_step():
    data = made(worlds.leaky)
    noise = np.random.default_rng(1).standard_normal(data["actions"].shape)
    claims, metrics, _ = judge_rollout(data | {"actions": noise, "predictor": None})
    assert (claims["rollout"].verdict != "SUPPORTED", metrics["reach"]) == (True, 0)


def test_losing_a_variable_lowers_captured_and_the_reach_and_is_not_blamed_on_an_angle():
    (_, kept, _), (claims, lost, _) = (judge_rollout(made(worlds.fading, kept=kept)) for kept in (1, 0))
    assert (kept["captured"], kept["reach"]) == (pytest.approx(1, abs=0.01), 4)
    assert (lost["captured"] < 0.1, lost["reach"], claims["state_available"].verdict) == (True, 0, "NOT_SUPPORTED")
    assert '"state_1"' in claims["rollout"].reason
    assert not re.search("angle|cosine", claims["rollout"].reason)


def test_a_readout_that_misreads_is_named_in_place_of_the_probe():
    claims, metrics, _ = judge_rollout(made(worlds.leaky) | {"readout": lambda h: h * [1, -1]})
    assert (claims["state_available"].verdict, metrics["reach"]) == ("NOT_SUPPORTED", 0)
    assert 'Your readout cannot read "state_1"' in claims["state_available"].reason
    assert not re.search("angle|linear probe", claims["rollout"].reason)


def test_a_variable_of_pure_noise_is_named_as_outside_the_claim():
    claims, _, opened = judge_rollout(made(worlds.with_flicker))
    assert claims["rollout"].verdict == "SUPPORTED", claims["rollout"].reason
    (note,) = opened.earlier["test"].notes
    assert (note.startswith("Outside the claim"), re.findall(r"state_\d", note)) == (True, ["state_2"])


def test_the_worst_episode_is_tabled_in_the_users_units():
    data = made(worlds.compass, gain=-1.0)
    table = exhibit(judge_rollout(data)[2], "worst-episodes")
    assert len({row[0] for row in table.rows}) == len(table.rows) == 10
    assert [row[-1] for row in table.rows] == sorted((row[-1] for row in table.rows), reverse=True)
    episode, start, _, step, true, predicted, _ = table.rows[0]
    episode, first = int(episode), int(start.split("/")[1])
    assert true == pytest.approx(data["states"][episode, first + step, 0])
    missed = -80 * data["actions"][episode, first : first + step].sum()
    assert predicted - true == pytest.approx((missed + 180) % 360 - 180, abs=5)


@pytest.mark.usefixtures("no_report")
class TestDiagnostics:
    def test_references_are_not_run_beside_a_model_that_passes(self):
        found = latentcert.certify_rollout(**made(worlds.bouncing, bounces=True))
        assert found.verdict == "SUPPORTED"
        assert {found.diagnostics[name].status for name in ("fitted", "true_state")} == {"not_applicable"}

    def test_a_reference_that_passes_puts_the_fault_in_the_model(self):
        found = latentcert.certify_rollout(**made(worlds.leaky, gain=0.2)).diagnostics
        for name, words in (("fitted", "the model falls short"), ("true_state", "can be foreseen")):
            assert (found[name].metrics["reach"], words in found[name].findings[0].text) == (4, True)

    def test_a_reference_that_fails_at_a_wall_says_nothing_of_the_world(self):
        found = latentcert.certify_rollout(**made(worlds.bouncing, bounces=False))
        references = [found.diagnostics[name] for name in ("fitted", "true_state")]
        assert (found.verdict, [(each.status, each.findings) for each in references]) == (
            "NOT_SUPPORTED",
            [("done", [])] * 2,
        )
        assert not re.search("random|curved", found.claims["rollout"].reason + references[1].summary)


@pytest.mark.usefixtures("no_report")
class TestFolds:
    @pytest.mark.parametrize(("gain", "verdict"), [(1.0, "SUPPORTED"), (0.2, "NOT_SUPPORTED")])
    def test_every_episode_is_judged_and_predicted(self, gain, verdict):
        data = made(worlds.leaky, count=30, gain=gain)
        found = latentcert.certify_rollout(**data, protocol={"folds": 3, "diagnostics": []})
        rows = found.predictions().filter(step=1)
        assert (found.verdict, found.metrics["starts"], rows["id"].n_unique()) == (verdict, 30 * 8, 30 * 8)
        assert set(rows["part"]) == {"train", "dev", "test"}
        episode, frame = np.array([name.split("/") for name in rows["id"]], int).T
        assert rows["state_0"].to_numpy() == pytest.approx(data["states"][episode, frame, 0])
        predicted = data["predictor"](data["states"][episode, frame - 1], data["actions"][episode, frame - 1])
        assert rows["predicted_state_0"].to_numpy() == pytest.approx(predicted[:, 0], abs=0.02)

    @pytest.mark.parametrize(
        ("more", "message"), [({"predictor": None}, "needs a model of your own"), ({"unseal": "never"}, "tests none")]
    )
    def test_they_are_refused_for_fitted_dynamics_and_for_exploring(self, more, message):
        with pytest.raises(InputError, match=message):
            latentcert.certify_rollout(**made(worlds.leaky) | more, protocol={"folds": 3})
