"""Episodes like users' get their right verdicts, for the right reasons. LATENTCERT_TEST_SEEDS=20 runs more seeds."""

import os
import re

import numpy as np
import pytest

from tests.families import FAMILIES, wheel
from tests.worlds import judge_rollout

SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "1")))
# A check that must not pass, by its claim.
STOPPED_BY = {
    "cursor that ignores its keys": ("state_change", "change"),
    "counter that the latent lacks": ("state_available", "probe"),
    "rare alarms": ("state_available", "probe_gain"),
    "paddle with a frozen block": ("state_change", "change"),
    "encoder blind to the block": ("state_change", "change"),
    "swelling predictor": ("state_change", "change"),
    "double well, deaf": ("action_effect", "effect"),
    "double well, a quarter of the push": ("action_effect", "effect"),
    "double well, thrice the push": ("action_effect", "effect"),
    "fixed policy, no force": ("action_effect", "effect"),
    "tanks with white noise": ("action_effect", "effect"),
    "model that feels its first push only": ("action_effect", "missed_step"),
    "model that reverses its last push": ("action_effect", "missed_step"),
    "model that makes a detour": ("state_change", "throughout"),
    "goal that the model forgets": ("state_change", "kept"),
    "passenger": ("action_effect", "missed_step"),
    "passenger, exactly": ("action_effect", "effect"),
    "joints, one motor ignored": ("action_effect", "missed"),
}


def judged(name, seed=0, **arguments):
    return judge_rollout(FAMILIES[name].make(np.random.default_rng(seed)) | arguments, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.rollout is not None])
def test_each_family_gets_its_right_verdict(name, seed):
    claims, _, _ = judged(name, seed)
    assert (claims["rollout"].verdict == "SUPPORTED") == FAMILIES[name].rollout, claims["rollout"].reason
    if name in STOPPED_BY:
        claim, check = STOPPED_BY[name]
        assert check in {made.name for made in claims[claim].checks if not made.passed}


def test_an_exact_simulator_scores_one_at_every_step():
    _, metrics, _ = judged("joints simulator")
    for step in range(1, 11):
        assert [metrics[f"{name}.{step}"] for name in ("captured", "choice", "latent_error")] == pytest.approx(
            [1, 1, 0], abs=1e-6
        )
    assert (metrics["reach"], metrics["effect"], metrics["missed"]) == pytest.approx((10, 1, 0), abs=1e-6)


def test_a_model_that_stays_put_has_a_latent_error_of_one_and_chooses_by_chance():
    _, metrics, _ = judged("joints simulator", predictor=lambda h, torque: h)
    assert (metrics["latent_error.7"], metrics["choice.7"]) == pytest.approx((1, 1 / 16))
    assert (metrics["reach"], metrics["effect"], metrics["captured"] <= 0) == (0, 0, True)


def test_a_growing_error_is_named_with_its_variable_and_step():
    claims, metrics, _ = judged("swelling predictor")
    reach = metrics["reach"]
    assert metrics[f"captured.{reach}"] >= 0.5 > metrics[f"captured.{reach + 1}"]
    assert re.search(rf'reach is {reach} of 10 steps: "state_." fails at step {reach + 1}\.', claims["rollout"].reason)
    assert judged("swelling predictor", horizon=2)[0]["rollout"].verdict == "SUPPORTED"


def test_a_history_lets_linear_dynamics_find_a_hidden_velocity():
    data = FAMILIES["coasting"].make(np.random.default_rng(0))
    data["representations"] = data["states"]
    errors = [judge_rollout(data | {"history": frames})[1]["latent_error.10"] for frames in (1, 2)]
    assert errors[0] > 0.1 > 1e-4 > errors[1]


def test_without_states_the_headline_is_untestable_and_the_latent_figures_stand():
    claims, metrics, _ = judged("joints simulator", states=None)
    assert (claims["rollout"].verdict, metrics["choice.10"]) == ("UNTESTABLE", 1)


def test_a_constant_latent_is_not_informative():
    data = wheel(np.random.default_rng(0))
    claims, _, _ = judge_rollout(data | {"representations": np.ones_like(data["representations"])})
    assert (claims["informative"].verdict, claims["rollout"].verdict) == ("NOT_SUPPORTED", "NOT_TESTED")


@pytest.mark.slow
def test_several_labels_are_rolled_out_each_by_itself():
    claims, metrics, _ = judged("dials", horizon=4)
    assert (claims["rollout"].verdict, metrics["captured.4.state_7"]) == ("SUPPORTED", 1)
    stuck = judged("dials", horizon=4, predictor=lambda h, key: h)[0]
    assert stuck["state_change"].verdict == "NOT_SUPPORTED"


def test_only_exact_repeats_of_training_windows_are_left_out():
    data = wheel(np.random.default_rng(0))
    alike = {name: np.repeat(values[:1], 120, axis=0) for name, values in data.items()}
    claims, metrics, _ = judge_rollout(alike)
    assert (claims["state_change"].verdict, metrics["starts"], metrics["left_out.repeats"]) == ("UNTESTABLE", 0, 24 * 4)
    jitter = 1e-6 * np.random.default_rng(1).standard_normal(alike["representations"].shape)
    assert judge_rollout(alike | {"representations": alike["representations"] + jitter})[1]["left_out.repeats"] == 0
