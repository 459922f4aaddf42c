"""Episodes like users' get their right verdicts, for the right reasons. LATENTCERT_TEST_SEEDS=20 runs more seeds."""

import os
import re
from functools import partial

import numpy as np
import pytest

from tests.families import FAMILIES, episodes, play, wheel
from tests.trajectories.rollout.worlds import leaky
from tests.worlds import judge_rollout

SEEDS = range(int(os.environ.get("LATENTCERT_TEST_SEEDS", "1")))
# A check that must not pass, by its claim.
STOPPED_BY = {
    "cursor that ignores its keys": ("action_effect", "effect"),
    "counter that the latent lacks": ("state_available", "probe"),
    "rare alarms": ("state_available", "probe_gain"),
    "paddle with a frozen block": ("state_change", "captured"),
    "encoder blind to the block": ("state_available", "shown"),
    "swelling predictor": ("state_change", "captured"),
    "double well, deaf": ("action_effect", "effect_captured"),
    "double well, a quarter of the push": ("action_effect", "effect"),
    "double well, thrice the push": ("action_effect", "effect"),
    "fixed policy, no force": ("action_effect", "overlap"),
    "tanks with white noise": ("action_effect", "effect"),
    "model that feels its first push only": ("action_effect", "effect_captured"),
    "model that reverses its last push": ("action_effect", "effect_captured"),
    "model that makes a detour": ("state_change", "captured"),
    "goal that the model forgets": ("state_change", "captured"),
    "passenger, exactly": ("action_effect", "overlap"),
    "joints, one motor ignored": ("action_effect", "effect_captured"),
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
        assert [metrics[f"{name}.{step}"] for name in ("captured", "latent_error")] == pytest.approx([1, 0], abs=1e-6)
    assert [metrics[name] for name in ("reach", "effect", "samples")] == pytest.approx([10, 1, 1], abs=1e-6)
    assert metrics["starts"] == 24 * 13


def test_a_model_that_stays_put_has_a_latent_error_of_one_and_captures_nothing():
    _, metrics, _ = judged("joints simulator", predictor=lambda h, torque: h, horizon=3)
    assert (metrics["latent_error.3"], metrics["reach"]) == (pytest.approx(1), 0)
    assert metrics["captured"] == pytest.approx(0, abs=0.05)


def test_a_growing_error_ends_the_reach_and_is_named_with_its_variable_and_step():
    data = leaky(np.random.default_rng(0))

    def model(context, pushes):
        frames = play(data["predictor"], context[:, -1], pushes)[:, 1:]
        return frames + np.outer([0, 0, 1, 2], [0, 1])[: pushes.shape[1]]

    claims, metrics, _ = judge_rollout(data | {"predictor": None, "model": model})
    assert (claims["rollout"].verdict, metrics["reach"]) == ("NOT_SUPPORTED", 2)
    assert re.search(r'step 3 .* "state_1".*reach is 2 of 4 steps', claims["rollout"].reason)


def test_a_history_lets_linear_dynamics_find_a_hidden_velocity():
    data = FAMILIES["coasting"].make(np.random.default_rng(0))
    data["representations"] = data["states"]
    errors = [judge_rollout(data | {"history": frames})[1]["latent_error.10"] for frames in (1, 2)]
    assert errors[0] > 0.1 > 1e-4 > errors[1]


def test_without_states_the_headline_is_untestable_and_the_latent_figures_stand():
    claims, metrics, _ = judged("joints simulator", states=None)
    assert (claims["rollout"].verdict, metrics["latent_error.10"]) == ("UNTESTABLE", pytest.approx(0, abs=1e-6))


def test_a_constant_latent_is_not_informative():
    data = wheel(np.random.default_rng(0))
    claims, _, _ = judge_rollout(data | {"representations": np.ones_like(data["representations"])})
    assert (claims["informative"].verdict, claims["rollout"].verdict) == ("NOT_SUPPORTED", "NOT_TESTED")


@pytest.mark.slow
def test_several_labels_are_rolled_out_each_by_itself():
    claims, metrics, _ = judged("dials", horizon=2)
    assert (claims["rollout"].verdict, metrics["captured.2.state_7"]) == ("SUPPORTED", 1)
    stuck = judged("dials", horizon=1, predictor=lambda h, key: h)[0]
    assert stuck["state_change"].verdict == "NOT_SUPPORTED"


def test_only_exact_repeats_of_training_windows_are_left_out():
    data = wheel(np.random.default_rng(0))
    alike = {name: np.repeat(values[:1], 120, axis=0) for name, values in data.items()}
    claims, metrics, _ = judge_rollout(alike)
    assert (claims["state_change"].verdict, metrics["starts"], metrics["left_out.repeats"]) == (
        "UNTESTABLE",
        0,
        24 * 13,
    )
    jitter = 1e-6 * np.random.default_rng(1).standard_normal(alike["representations"].shape)
    assert "episodes are copies" in claims["rollout"].reason
    assert (
        judge_rollout(alike | {"horizon": 1, "representations": alike["representations"] + jitter})[1][
            "left_out.repeats"
        ]
        == 0
    )


@pytest.mark.parametrize("share_of_starts", [0.2, 1.0])
def test_an_error_that_cannot_be_learnt_stops_a_pass_only_where_it_is_confined_to_a_part(share_of_starts):
    rng = np.random.default_rng(0)
    actions, states = rng.uniform(-1, 1, (150, 12, 1)), np.empty((150, 13, 2))
    states[:, 0] = rng.uniform(-1, 1, (150, 2))
    for step in range(12):
        rough = states[:, step, 1] < 2 * share_of_starts - 1
        states[:, step + 1] = states[:, step]
        states[:, step + 1, 0] = 0.9 * states[:, step, 0] + actions[:, step, 0] + 0.4 * rough * rng.normal(size=150)

    def smooth(h, action):
        return h * [0.9, 1] + action * [1, 0]

    arguments = {"representations": states, "actions": actions, "states": states, "predictor": smooth, "horizon": 2}
    claim = judge_rollout(arguments)[0]["rollout"]
    assert claim.verdict == ("SUPPORTED" if share_of_starts == 1 else "UNTESTABLE"), claim.reason
    assert share_of_starts == 1 or 'where "state_1" ≤ -0.' in claim.reason


def _bounce(x, push, bias=0.0):
    speed = x[:, 1] - 0.25 + 0.3 * push[:, 0] + bias
    moved = np.column_stack([x[:, 0] + 0.2 * speed, speed])
    return np.where(moved[:, :1] < 0, -0.85 * moved, moved)


@pytest.mark.parametrize("bias", [0.0, 0.04])
def test_a_small_error_that_bounces_magnify_at_a_few_starts_stops_a_pass(bias):
    rng = np.random.default_rng(0)
    pushes = rng.uniform(-1, 1, (120, 18, 1))
    states = play(_bounce, rng.uniform([0, -1], [1, 1], (120, 2)), pushes)
    claim = judge_rollout(episodes(states, pushes, states, predictor=partial(_bounce, bias=bias), horizon=6))[0]
    assert (claim["rollout"].verdict == "SUPPORTED") == (not bias), claim["rollout"].reason


def test_a_fault_of_a_later_action_is_found_in_noise_and_named():
    rng = np.random.default_rng(0)
    pushes = rng.uniform(-1, 1, (150, 20, 2))
    states = play(lambda x, a: 0.9 * x + a[:, 1:] + 0.5 * rng.normal(size=x.shape), rng.normal(size=(150, 1)), pushes)

    def lagging(context, a):
        felt = np.concatenate([a[:, :1, 1:], np.where(a[:, 1:, :1] > 0.6, a[:, :-1, 1:], a[:, 1:, 1:])], axis=1)
        return play(lambda x, push: 0.9 * x + push, context[:, -1], felt)[:, 1:]

    claim = judge_rollout(episodes(states, pushes, states, model=lagging, horizon=3))[0]["rollout"]
    assert claim.verdict == "NOT_SUPPORTED" and re.search(r"step 2 where .*action 0 > 0\.[56]", claim.reason)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("exploration", [0.0, 0.25])
def test_a_discrete_policy_has_overlap_only_if_it_explores(exploration, seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, (80, 1)) + 0.5 * np.arange(11)
    states = rng.uniform(1, 3, (80, 1, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    actions = np.digitize(states[:, :-1] @ [1, 0.7], [-1, 1])
    actions = np.where(rng.random(actions.shape) < exploration, rng.integers(3, size=actions.shape), actions)
    assert (judge_rollout(episodes(states, actions, states, horizon=1))[1]["overlap"] > 0) == (exploration > 0)


def test_an_exact_model_passes_through_a_sharply_squashed_code_and_glitches():
    rng = np.random.default_rng(0)
    pushes, turn = rng.normal(size=(100, 15, 4)), np.linalg.qr(rng.normal(size=(4, 4)))[0]
    states = play(lambda x, a: x + 0.2 * a, rng.normal(size=(100, 4)), pushes)
    logged = states + 10 * rng.normal(size=states.shape) * (rng.random(states.shape) < 0.003)

    def predictor(h, a):
        return np.arcsinh(np.sinh(h) + 3 * 0.2 * a @ turn)

    claim = judge_rollout(episodes(np.arcsinh(3 * states @ turn), pushes, logged, predictor=predictor, horizon=3))[0]
    assert claim["rollout"].verdict == "SUPPORTED", claim["rollout"].reason


@pytest.mark.parametrize("horizon", [5, 9])
@pytest.mark.parametrize("dropped", [[2], [2, 3, 4, 5, 6, 7, 8]], ids=["the third", "from the third on"])
def test_the_reach_ends_where_the_effect_is_first_missed_whatever_the_horizon(dropped, horizon):
    rng = np.random.default_rng(0)
    pushes, turn = rng.normal(size=(120, 16, 2)), np.array([[0.8, 0.6], [-0.6, 0.8]])

    def step(x, push):
        return x @ turn + 0.1 * push

    def model(context, taken):
        return play(step, context[:, -1], taken * ~np.isin(np.arange(taken.shape[1]), dropped)[:, None])[:, 1:]

    states = play(step, 2 * rng.normal(size=(120, 2)), pushes)
    claims, metrics, _ = judge_rollout(episodes(states, pushes, states, model=model, horizon=horizon))
    assert (claims["rollout"].verdict, metrics["reach"]) == ("NOT_SUPPORTED", 2)


@pytest.mark.parametrize("lasts", [1, 3])
def test_a_fault_in_a_part_of_the_starts_at_middle_steps_ends_the_reach_there(lasts):
    data = leaky(np.random.default_rng(0), steps=16)

    def model(context, pushes):
        frames = play(data["predictor"], context[:, -1], pushes)[:, 1:]
        frames[context[:, -1, 0] > 0.5, 3 : 3 + lasts, 1] += 3
        return frames

    claims, metrics, _ = judge_rollout(data | {"predictor": None, "model": model, "horizon": 8})
    assert (claims["rollout"].verdict, metrics["reach"]) == ("NOT_SUPPORTED", 3)
    assert re.search(r'step 4,? where "state_0" > 0\.[45]', claims["rollout"].reason)


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_too_intricate_to_learn_has_no_overlap(seed):
    rng = np.random.default_rng(seed)
    weights, states, actions = 1.6 * rng.normal(size=(5, 5)), [rng.normal(size=(100, 5))], []
    for _ in range(20):
        actions.append(np.cos(states[-1] @ weights))
        states.append(states[-1] + 0.3 * actions[-1])
    states = np.stack(states, axis=1)
    assert judge_rollout(episodes(states, np.stack(actions, axis=1), states, horizon=1))[1]["overlap"] == 0


def cargo_left_behind(left):
    """An arm carries a cargo that the representation lacks, except in the episodes marked `left`."""
    rng = np.random.default_rng(0)
    pushes = rng.normal(size=(120, 16, 1))
    arm = play(lambda x, push: x + 0.2 * push, rng.normal(size=(120, 1)), pushes)
    cargo = np.where(left[:, None, None], arm[:, :1], arm)
    return episodes(arm, pushes, np.dstack([arm, cargo]), predictor=lambda x, push: x + 0.2 * push, horizon=2)


def test_a_misread_variable_is_found_though_its_episodes_lie_in_one_half_of_the_challengers(monkeypatch):
    monkeypatch.setattr("latentcert.trajectories.trial.GROUPS", 1)
    given = cargo_left_behind(np.arange(120) % 7 == 0)
    checks = judge_rollout(given)[0]["state_available"].checks
    assert "shown_in_part" in {made.name for made in checks if not made.passed}


@pytest.mark.parametrize("first", range(4))
def test_a_variable_that_is_misread_in_a_few_episodes_of_unequal_weight_stops_a_pass(first):
    given = cargo_left_behind(np.arange(120) % 12 == first)
    assert judge_rollout(given)[0]["state_available"].verdict != "SUPPORTED"


@pytest.mark.parametrize(("drive", "verdict"), [(0.1, "NOT_SUPPORTED"), (0.0, "SUPPORTED")])
def test_an_unseen_variable_is_excused_only_if_the_seen_ones_do_not_drive_it(drive, verdict):
    rng = np.random.default_rng(0)
    pushes = rng.normal(size=(100, 12, 1))
    speed = play(lambda v, push: 0.95 * v + 0.2 * push, rng.normal(size=(100, 1)), pushes)
    steps = drive * speed[:, :-1] + 0.05 * rng.normal(size=pushes.shape)
    place = play(np.add, 5 * rng.normal(size=(100, 1)), steps)
    given = episodes(speed, pushes, np.dstack([speed, place]), predictor=lambda v, push: 0.95 * v + 0.2 * push)
    assert judge_rollout(given | {"horizon": 3})[0]["rollout"].verdict == verdict


def test_unseen_noise_with_no_memory_does_not_count_as_moving():
    rng = np.random.default_rng(0)
    pushes = rng.normal(size=(100, 12, 1))
    speed = play(lambda v, push: 0.95 * v + 0.2 * push, rng.normal(size=(100, 1)), pushes)
    states = np.dstack([speed, rng.normal(size=speed.shape)])
    given = episodes(speed, pushes, states, predictor=lambda v, push: 0.95 * v + 0.2 * push)
    scored = judge_rollout(given | {"horizon": 3})[2].earlier["test"]
    assert scored.tables["variables"]["moves"].to_list() == [True, False]
