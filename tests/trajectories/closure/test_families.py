"""Episodes like users' get their right verdicts, for the right reasons. LATENTCERT_TEST_SEEDS=20 runs more seeds."""

import os

import numpy as np
import pytest

from examples import tomita
from tests.families import FAMILIES, double_well
from tests.worlds import judge_closure

SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "1")))
# What stops each: the verdict, and a check that did not pass.
STOPPED_BY = {
    "cursor that ignores its keys": ("NOT_SUPPORTED", "effect"),
    "counter that the latent lacks": ("NOT_SUPPORTED", "probe"),
    "rare alarms": ("NOT_SUPPORTED", "probe_gain"),
    "paddle with a frozen block": ("NOT_SUPPORTED", "captured"),
    "encoder blind to the block": (None, "shown"),
    "double well, deaf": ("NOT_SUPPORTED", "effect_captured"),
    "double well, a quarter of the push": ("NOT_SUPPORTED", "effect"),
    "double well, thrice the push": ("NOT_SUPPORTED", "effect"),
    "double well, stored and deaf": ("NOT_SUPPORTED", "effect_captured"),
    "exploring policy, no force": ("NOT_SUPPORTED", "effect"),
    "fixed policy, no force": (None, "overlap"),
    "tanks with white noise": ("NOT_SUPPORTED", "effect"),
    "swelling predictor": ("NOT_SUPPORTED", "diverges"),
    "joints, one motor ignored": ("NOT_SUPPORTED", "effect_captured"),
    "passenger": ("NOT_SUPPORTED", "effect"),
    "cursor through walls": ("NOT_SUPPORTED", "error"),
    "dials as one label": ("UNTESTABLE", "probe"),
}


def judged(name, seed=0, **options):
    return judge_closure(FAMILIES[name].make(np.random.default_rng(seed)), seed=seed, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.closure is not None])
def test_each_family_gets_its_right_verdict(name, seed):
    claims, _, _ = judged(name, seed)
    assert (claims["closure"].verdict == "SUPPORTED") == FAMILIES[name].closure, claims["closure"].reason
    if name in STOPPED_BY:
        verdict, check = STOPPED_BY[name]
        assert verdict in (None, claims["closure"].verdict)
        assert check in {
            made.name for part in claims["closure"].parts for made in claims[part].checks if not made.passed
        }


@pytest.mark.parametrize(
    ("felt", "effect"), [("", 1.0), (", a quarter of the push", 4.0), (", thrice the push", 1 / 3)]
)
def test_the_effect_is_the_real_force_over_the_one_that_the_model_feels(felt, effect):
    _, metrics, _ = judged(f"double well{felt or ' simulator'}")
    assert metrics["one_step.effect"] == pytest.approx(effect, rel=0.15)


def test_a_blind_encoder_does_not_pass_where_the_test_episodes_happen_to_flatter_it():
    # In these, the paddle touches the block so often that reading the one shows over half of the other's change.
    claims, _, _ = judged("encoder blind to the block", seed=1033)
    assert claims["closure"].verdict != "SUPPORTED"


@pytest.mark.parametrize(("felt", "verdict"), [(1.0, "SUPPORTED"), (3.0, "NOT_SUPPORTED")])
def test_stored_predictions_are_judged_on_an_effect_too_faint_for_affine_maps(felt, verdict):
    claims, metrics, _ = judge_closure(double_well(np.random.default_rng(0), felt=felt, stored=True))
    assert (claims["closure"].verdict, metrics["one_step.effect"]) == (verdict, pytest.approx(1 / felt, abs=0.1))


@pytest.mark.parametrize("felt", [0.0, 0.25])
def test_stored_predictions_that_hardly_feel_a_faint_effect_fail(felt):
    claims, _, _ = judge_closure(double_well(np.random.default_rng(0), felt=felt, stored=True))
    assert claims["closure"].verdict == "NOT_SUPPORTED"


def test_a_frozen_variable_captures_nothing_and_the_others_all():
    _, metrics, _ = judged("paddle with a frozen block")
    captured = [metrics[f"one_step.captured.state_{index}"] for index in range(4)]
    # The miss is set against the change that the challenger foresees, which is a little less than all of it.
    assert captured == pytest.approx([1, 1, -0.05, -0.05], abs=0.1)


@pytest.mark.parametrize(("grammar", "error"), [(3, 0.09), (4, 0.15), (5, 0.04), (6, None), (7, 0.11)])
@pytest.mark.slow
def test_networks_that_others_trained_on_tomita_grammars(shared_data, grammar, error):
    claims, metrics, _ = judge_closure(tomita.episodes(shared_data / "tomita", grammar, np.random.default_rng(0)))
    assert claims["learned"].verdict == ("SUPPORTED" if error else "NOT_SUPPORTED")
    if error is None:
        assert (claims["state_available"].verdict, claims["closure"].verdict) == ("NOT_SUPPORTED", "NOT_SUPPORTED")
        assert metrics["probe.accuracy"] == pytest.approx(0.57, abs=0.03)
    else:
        assert claims["closure"].verdict == "SUPPORTED"
        assert metrics["one_step.relative"] == pytest.approx(error, abs=0.015)
