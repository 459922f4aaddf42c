"""Noise is excused only where it is the world's or the log's own, and hides no mistake that can be found."""

import numpy as np
import polars as pl
import pytest

from tests.families import episodes, play
from tests.trajectories.rollout.worlds import leaky
from tests.worlds import as_table, judge_rollout


def unpassed(claims, claim):
    return {(made.name, made.scope.get("step")) for made in claims[claim].checks if not made.passed}


@pytest.mark.parametrize("noisy", ["states", "representations"])
def test_noise_in_the_logged_truth_is_left_out_of_the_probe_and_noise_in_the_representation_is_not(noisy):
    rng = np.random.default_rng(0)
    data = leaky(rng, count=300) | {"horizon": 1}
    data[noisy] = data[noisy] + 0.6 * rng.standard_normal(data[noisy].shape)
    claims, metrics, _ = judge_rollout(data)
    share = 0.6**2 / data[noisy].var()
    assert metrics["probe.accuracy"] == pytest.approx(1 if noisy == "states" else 1 - share, abs=0.08)
    assert claims["state_available"].verdict == ("SUPPORTED" if noisy == "states" else "NOT_SUPPORTED")


@pytest.mark.parametrize("false_effect", [0.0, 0.1])
def test_an_effect_that_the_world_lacks_stops_a_pass_though_noise_is_far_larger(false_effect):
    rng = np.random.default_rng(0)
    pushes, gusts = rng.standard_normal((2, 200, 12, 1))

    def step(x, push, false_effect=0.0):
        return x @ np.array([[0.5, 0.8], [0, 0.2]]) + push * [1, false_effect]

    felt = np.dstack([pushes, gusts])
    states = play(lambda x, a: step(x, a[:, :1]) + a[:, 1:] * [0, 0.9], rng.standard_normal((200, 2)), felt)
    data = episodes(states, pushes, states, predictor=lambda x, push: step(x, push, false_effect), horizon=1)
    claims = judge_rollout(data)[0]
    assert (claims["rollout"].verdict == "SUPPORTED") == (not false_effect), claims["rollout"].reason
    assert unpassed(claims, "action_effect") == ({("effect_captured", "1")} if false_effect else set())


@pytest.mark.parametrize("miss", [0.0, 1.0])
def test_an_error_that_only_the_test_episodes_have_is_not_taken_for_noise(miss):
    data = leaky(np.random.default_rng(0), count=100)
    states, exact = data["states"], data["predictor"]
    splits = np.repeat(["train", "dev", "test"], [60, 20, 20])
    is_new = np.broadcast_to((splits == "test")[:, None, None], (*states.shape[:2], 1))
    table, latents = as_table(np.dstack([states, is_new]), data["actions"], states)

    def memoriser(h, push):
        return np.hstack([exact(h[:, :2], push) + miss * h[:, 2:] * np.sin(50 * h[:, :2]), h[:, 2:]])

    table = table.with_columns(split=pl.Series(np.repeat(splits, states.shape[1])))
    arguments = {"observations": table, "representations": latents, "predictor": memoriser, "horizon": 1}
    claim = judge_rollout(arguments)[0]["state_change"]
    assert claim.verdict == ("UNTESTABLE" if miss else "SUPPORTED"), claim.reason
