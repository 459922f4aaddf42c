"""Planning in a user's simulator."""

import threading

import numpy as np
import pytest

import latentcert
from latentcert.inputs.episodes.playing import Simulator
from latentcert.inputs.episodes.repeating import Rewinder
from tests.trajectories.planning.worlds import Glider, glide, simulated
from tests.worlds import judge_planning


def test_a_clear_pass_takes_one_round_and_names_its_world():
    claims, found, _ = judge_planning(**simulated())
    assert [claim.verdict for claim in claims.values()] == ["NOT_TESTED", "SUPPORTED", "SUPPORTED"]
    assert "your simulator" in claims["planning"].reason and found.metrics["problems"] <= 50
    np.testing.assert_allclose(found.arrays["model/paths"], found.arrays["reference/paths"], atol=1e-5)


def test_a_reversed_model_fails_for_its_dynamics():
    claim = judge_planning(True, **simulated(model=glide(-1)))[0]["planning"]
    assert claim.verdict == "NOT_SUPPORTED" and "The dynamics are to blame" in claim.reason


class Locked(Glider):
    """It cannot be copied."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Forgetful(Glider):
    """Its copies lose their place, as MuJoCo's do."""

    def __deepcopy__(self, memo):
        copied = Forgetful()
        copied.reset(0)
        return copied


@pytest.mark.parametrize("kind", [Locked, Forgetful])
def test_replaying_from_the_seed_equals_copying(kind):
    replayed, copied = (judge_planning(**simulated(env, problems=8))[1].arrays for env in (kind(), Glider()))
    assert not Rewinder.of(Simulator(kind(), np.asarray, None, None, 4)).copies
    for name in ("model/paths", "reference/paths", "blind/actions"):
        np.testing.assert_array_equal(replayed[name], copied[name])


def test_the_reference_does_not_foresee_the_world_s_noise():
    given = simulated(Glider(noise=0.1), horizon=1, tolerance=0.05, problems=12)
    assert judge_planning(**given)[1].metrics["success.reference"] < 0.5


def test_pixels_and_rewards_suffice_and_a_recurrent_encoder_sees_every_observation_and_action():
    class Camera(Glider):
        """It shows only how far the point has just moved, in an image."""

        def reset(self, seed=None):
            return np.zeros((9, 9, 2)) + super().reset(seed)[0], {}

        def step(self, action):
            return np.zeros((9, 9, 2)) + 0.3 * action, *super().step(action)[1:]

    def encoder(images, actions):
        np.testing.assert_allclose(images[1:, 0, 0], 0.3 * actions, atol=1e-6)
        return images[:, 0, 0].cumsum(axis=0)

    given = simulated(Camera(), encoder=encoder, state=None, goal=None, tolerance=None, reward_model=lambda z: z[:, 0])
    claims, found, opened = judge_planning(**given)
    assert claims["planning"].verdict == "SUPPORTED" and opened.fitted.facts["state"] is None
    assert found.metrics["return"] == pytest.approx(found.metrics["return.reference"], abs=1e-4)


def test_an_encoder_that_remembers_is_not_taken_for_one_that_does_not():
    def encoder(seen):
        return seen - seen[0]

    assert judge_planning(**simulated(encoder=encoder, problems=10))[1].metrics["relative"] == 1


def test_an_environment_that_its_seed_does_not_repeat_is_refused_before_any_planning(tmp_path):
    class Unseeded(Glider):
        def reset(self, seed=None):
            return super().reset(None)

    with pytest.raises(latentcert.InputError, match="does not repeat"):
        latentcert.certify_planning(**simulated(Unseeded(), model=pytest.fail), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_discrete_actions_and_endings_in_gymnasium():
    gymnasium = pytest.importorskip("gymnasium")
    env = gymnasium.make("FrozenLake-v1", desc=["HFSFG"], is_slippery=False)

    def predictor(h, action):
        return np.where((h == 0) | (h == 4), h, h + {0: -1, 2: 1}.get(action, 0))

    given = {"simulator": env, "encoder": lambda seen: seen[:, None] * 1.0, "predictor": predictor, "horizon": 3}
    search = {"candidates": 12, "elites": 3, "iterations": 2}
    metrics = judge_planning(**given, reward_model=lambda z: z[:, 0], problems=12, protocol=search)[1].metrics
    assert metrics["return"] == 1 and metrics["return.blind"] < 0.7


def test_mujoco_is_replayed():
    gymnasium, _ = pytest.importorskip("gymnasium"), pytest.importorskip("mujoco")
    rewinder = Rewinder.of(Simulator(gymnasium.make("Reacher-v5"), np.asarray, None, None, 6))
    assert (rewinder.copies, rewinder.is_noisy) == (False, False)
