"""Episodes like users' get their right verdicts, for the right reasons. LATENTCERT_TEST_SEEDS=20 runs more seeds."""

import os

import numpy as np
import pytest

from examples import tomita
from tests.families import FAMILIES, double_well
from tests.worlds import judge_closure

SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "1")))
# What stops each: the claim, its verdict, and a check that did not pass.
STOPPED_BY = {
    "cursor that ignores its keys": ("one_step", "NOT_SUPPORTED", "guard_change"),
    "counter that the latent lacks": ("state_available", "NOT_SUPPORTED", "probe"),
    "rare alarms": ("state_available", "NOT_SUPPORTED", "probe_gain"),
    "paddle with a frozen block": ("composition", "NOT_SUPPORTED", "guard_change"),
    "encoder blind to the block": ("one_step", "UNTESTABLE", "guard_change"),
    "double well, deaf": ("one_step", "NOT_SUPPORTED", "guard_effect"),
    "double well, a quarter of the push": ("one_step", "NOT_SUPPORTED", "guard_effect"),
    "double well, thrice the push": ("one_step", "NOT_SUPPORTED", "guard_effect"),
    "double well, stored and deaf": ("one_step", None, "guard_effect"),
    "exploring policy, no force": ("one_step", None, "guard_effect"),
    "fixed policy, no force": ("one_step", None, "guard_effect"),
    "tanks with white noise": ("one_step", None, "guard_effect"),
    "joints, one motor ignored": ("one_step", "NOT_SUPPORTED", "guard_missed"),
    "passenger": ("one_step", "NOT_SUPPORTED", "guard_missed"),
    "cursor through walls": ("one_step", "NOT_SUPPORTED", "error"),
    "dials as one label": ("state_available", "UNTESTABLE", "probe"),
}


def judged(name, seed=0, **options):
    return judge_closure(FAMILIES[name].make(np.random.default_rng(seed)), seed=seed, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.closure is not None])
def test_each_family_gets_its_right_verdict(name, seed):
    claims, _, _ = judged(name, seed)
    assert (claims["closure"].verdict == "SUPPORTED") == FAMILIES[name].closure, claims["closure"].reason
    if name in STOPPED_BY:
        claim, verdict, check = STOPPED_BY[name]
        assert verdict in (None, claims[claim].verdict)
        assert check in {made.name for made in claims[claim].checks if not made.passed}


@pytest.mark.parametrize(
    ("felt", "effect"), [("", 1.0), (", a quarter of the push", 4.0), (", thrice the push", 1 / 3)]
)
def test_the_effect_is_the_real_force_over_the_one_that_the_model_feels(felt, effect):
    _, metrics, _ = judged(f"double well{felt or ' simulator'}")
    assert metrics["one_step.effect"] == pytest.approx(effect, rel=0.15)


def test_a_blind_encoder_does_not_pass_where_the_test_episodes_happen_to_flatter_it():
    # In these, the paddle touches the block so often that reading the one shows over half of the other's change.
    claims, _, _ = judged("encoder blind to the block", seed=1033)
    assert claims["closure"].verdict == "UNTESTABLE"


def test_stored_predictions_of_an_effect_too_faint_for_affine_maps_ask_for_the_callable():
    claims, _, _ = judge_closure(double_well(np.random.default_rng(0), stored=True))
    assert (claims["closure"].verdict, "callable" in claims["closure"].reason) == ("UNTESTABLE", True)


def test_a_frozen_variable_captures_nothing_and_the_others_all():
    _, metrics, _ = judged("paddle with a frozen block")
    captured = [metrics[f"one_step.captured.state_{index}"] for index in range(4)]
    assert captured == pytest.approx([1, 1, 0, 0], abs=0.05)


@pytest.mark.parametrize(("grammar", "error"), [(3, 0.09), (4, 0.15), (5, 0.04), (6, None), (7, 0.11)])
def test_networks_that_others_trained_on_tomita_grammars(shared_data, grammar, error):
    claims, metrics, _ = judge_closure(tomita.episodes(shared_data / "tomita", grammar, np.random.default_rng(0)))
    if error is None:
        assert (claims["state_available"].verdict, claims["closure"].verdict) == ("NOT_SUPPORTED", "NOT_SUPPORTED")
        assert metrics["probe.accuracy"] == pytest.approx(0.57, abs=0.03)
    else:
        assert claims["closure"].verdict == "SUPPORTED"
        assert metrics["one_step.relative"] == pytest.approx(error, abs=0.015)
