"""Logs that were once misread are read rightly or refused, and right logs that look like them are left alone."""

import shutil

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError, read_episodes
from tests.inputs.episodes.test_forms import plan_of

RNG = np.random.default_rng(0)
EFFECT = RNG.normal(size=(2, 4)) / 10
LENGTHS = RNG.integers(12, 20, 24)
A = [RNG.uniform(-1, 1, (n, 2)) for n in LENGTHS]
H = [np.cumsum(np.vstack([RNG.normal(size=4), a @ EFFECT]), axis=0) for a in A]
IDS, STEP = np.repeat(np.arange(24), LENGTHS), np.concatenate([np.arange(n) for n in LENGTHS])
ROW, LAST = np.arange(len(IDS)), np.roll(STEP == 0, -1)
FLAT = {"obs": np.vstack([h[:-1] for h in H]), "act": np.vstack(A)}
SEAMLESS = FLAT | {"obs": np.cumsum(np.roll(FLAT["act"], 1, axis=0) @ EFFECT, axis=0)}
"""Each episode starts where the last one ended, so only the keys show the ends."""


def read(log, **more):
    return read_episodes(log, observation="obs", action="act", state="obs", **more)


def lengths(log, **more):
    return read(log, **more)[0]["episode"].unique_counts().to_list()


def notes(table, latents, **more):
    return " ".join(plan_of({"observations": table, "representations": latents} | more).first_primary.inventory.notes)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("keys", [("reward", "next_obs"), ("reward",), ()])
@pytest.mark.parametrize(("name", "steps"), [("FrozenLake-v1", 60), ("MountainCar-v0", 62), ("CartPole-v1", 50)])
def test_no_reset_of_a_vector_environment_is_a_step_and_no_step_is_lost(name, steps, keys, mode):
    gymnasium = pytest.importorskip("gymnasium", minversion="1.1")
    envs = gymnasium.make_vec(name, 2, "sync", {"autoreset_mode": mode}, max_episode_steps=30)
    (seen, _), rows = envs.reset(seed=0), []
    for taken in np.random.default_rng(0).integers(envs.single_action_space.n, size=(steps, 2)):
        after, reward, ended, stopped, _ = envs.step(taken)
        rows.append((seen, taken, ended | stopped, reward, after))
        seen = after
    log = dict(zip(["obs", "act", "done", "reward", "next_obs"], map(np.array, zip(*rows, strict=True)), strict=True))
    is_reset = log["done"] if mode == "SameStep" else np.r_[[[False, False]], log["done"][:-1]]
    is_true = ~is_reset & ((np.arange(steps) < steps - 1)[:, None] | ("next_obs" in keys) & ~log["done"])
    table, frames = read({key: log[key] for key in ("obs", "act", "done", *keys)})
    later = np.flatnonzero(table["step"] > 0)
    for found, key in ((frames[later - 1], "obs"), (frames[later], "next_obs")):
        np.testing.assert_array_equal(found.ravel(), log[key].swapaxes(0, 1)[is_true.T].ravel())


@pytest.mark.parametrize("log", [FLAT, SEAMLESS])
def test_rewards_that_came_with_their_frames_move_no_end(log):
    table, _ = read(log | {"done": LAST, "reward": 1.0 * STEP}, reward="reward")
    assert table["step"].to_list() == STEP.tolist()
    assert table["reward"].to_list() == [step or None for step in STEP]


@pytest.mark.parametrize("turns", [2, 3, 8])
def test_environments_that_take_turns_are_refused(turns):
    rows = ROW[: len(ROW) // turns * turns].reshape(turns, -1).T.ravel()
    log = {key: each[rows] for key, each in (FLAT | {"done": LAST}).items()}
    for each in (log, log | {"env_id": np.arange(len(rows)) % turns}):
        with pytest.raises(InputError, match=f"{turns} environments take turns"):
            read(each)
    arrays = {"representations": log["obs"], "states": log["obs"], "actions": log["act"], "action_timing": "from"}
    with pytest.raises(InputError, match="take turns"):
        plan_of(arrays | {"episode": np.arange(len(rows)) // 40})


@pytest.mark.parametrize("period", [2, 3, 8])
def test_a_world_that_goes_round_takes_no_turns(period):
    phases = np.random.default_rng(1).normal(size=(period, 4)) * 3
    assert lengths(SEAMLESS | {"obs": SEAMLESS["obs"] + phases[ROW % period], "done": LAST}) == LENGTHS.tolist()


def test_a_timing_that_the_steps_speak_against_is_refused():
    log = [{"obs": h[1:], "act": a} for h, a in zip(H, A, strict=True)]
    with pytest.raises(InputError, match="logged after the step"):
        read(log)
    with pytest.raises(InputError, match='Set action_timing="to"'):
        read(log, action_timing="from")
    assert lengths(log, action_timing="to") == LENGTHS.tolist()
    table = pl.DataFrame({"episode": IDS, "action": FLAT["act"], "state": FLAT["obs"]})
    with pytest.raises(InputError, match='Set action_timing="from"'):
        notes(table, FLAT["obs"], action_timing="to")
    assert "taken from" in notes(table, FLAT["obs"], action_timing="from")


@pytest.mark.parametrize("exploring", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize("policy", [np.positive, np.sign])
def test_a_policy_that_answers_the_worlds_noise_is_no_wrong_timing(exploring, policy):
    rng, log = np.random.default_rng(0), {"obs": np.zeros((600, 2)), "act": np.zeros((600, 2))}
    at = np.ones(2)
    for row in range(600):
        log["obs"][row], log["act"][row] = at, exploring * rng.normal(size=2) - policy(at)
        at = at + log["act"][row] + rng.normal(size=2)
    assert read(log)[0]["logged_timing"][0] == "from"


def test_a_board_on_which_most_steps_stand_still_has_no_wrong_timing():
    env, rows = pytest.importorskip("gymnasium").make("FrozenLake-v1", max_episode_steps=40), []
    env.action_space.seed(1)
    seen, _ = env.reset(seed=1)
    for _ in range(800):
        after, _, ended, stopped, _ = env.step(taken := env.action_space.sample())
        rows.append((seen, taken, ended or stopped))
        seen = env.reset()[0] if ended or stopped else after
    log = dict(zip(["obs", "act", "done"], map(np.array, zip(*rows, strict=True)), strict=True))
    assert read(log)[0]["logged_timing"][0] == "from"


def test_dreamers_rewards_need_no_blank_last_action_and_sparse_ones_stay(capsys):
    log = FLAT | {"is_first": STEP == 0, "reward": 1.0 * (LAST | (STEP == 5))}
    for more, told, step in (({"is_last": LAST}, None, 5), ({}, None, 6), ({"is_last": LAST}, "from", 6)):
        table, _ = read(log | more, reward="reward", reward_timing=told)
        assert table.filter(reward=1)["step"][0] == step
        assert f"the step {'to' if step == 5 else 'from'} its row" in capsys.readouterr().err


@pytest.mark.parametrize("fill", [0.0, np.nan, FLAT["obs"]], ids=["zeros", "NaN", "copies"])
def test_a_last_next_observation_that_is_filler_is_no_frame(fill):
    following = np.where(LAST[:, None], fill, np.roll(FLAT["obs"], -1, axis=0))
    np.testing.assert_array_equal(read(FLAT | {"done": LAST, "next_obs": following})[1], FLAT["obs"])


def test_a_reset_is_no_last_frame_where_ids_give_the_episodes():
    log = FLAT | {"episode": IDS, "next_obs": np.roll(FLAT["obs"], -1, axis=0)}
    np.testing.assert_array_equal(read(log)[1], FLAT["obs"])


@pytest.mark.parametrize("written", [len(ROW), len(ROW) - 5])
def test_the_unwritten_end_of_a_buffer_is_left_out(written):
    log = FLAT | {"done": LAST, "step": STEP}
    log = {key: np.concatenate([each[:written], np.zeros_like(each)]) for key, each in log.items()}
    np.testing.assert_array_equal(read(log)[1], FLAT["obs"][:written])


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_padding_after_a_flag_is_no_episode(mode):
    def padded(episodes):
        return np.stack([np.pad(each, ((0, 22 - len(each)), (0, 0)), mode) for each in episodes])

    log = {"obs": padded([h[:-1] for h in H]), "act": padded(A), "done": np.arange(22) == LENGTHS[:, None] - 1}
    np.testing.assert_array_equal(read(log)[1], FLAT["obs"])


def test_a_world_that_really_reaches_zero_keeps_its_frames():
    home = [h - h[-1] for h in H]
    pairs = {"obs": np.vstack([h[:-1] for h in home]), "next_obs": np.vstack([h[1:] for h in home])}
    assert lengths(FLAT | pairs | {"done": LAST}) == (LENGTHS + 1).tolist()
    resting = [
        {"obs": np.vstack([h, 0 * h[:2]]), "act": np.vstack([a, 0 * a[:3]])} for h, a in zip(home, A, strict=True)
    ]
    assert lengths(resting) == (LENGTHS + 3).tolist()


@pytest.mark.parametrize(
    "taken",
    [FLAT["act"][:, 0], FLAT["act"] > 0, FLAT["act"].astype(np.float16), FLAT["act"][:, :, None].astype(np.float32)],
)
def test_actions_reach_the_model_in_their_type_and_shape(taken):
    def model(context, actions):
        assert (actions.dtype, actions.shape[2:]) == (taken.dtype, taken.shape[1:])
        pytest.exit("called")

    with pytest.raises(pytest.exit.Exception):
        latentcert.score_rollout(*read(FLAT | {"act": taken, "done": LAST}), model=model, horizon=2)


def test_ends_that_were_settled_in_reading_stay_so():
    for told in ({"jumps": "keep"}, {"ends": "episode"}):
        data = read(FLAT | {"episode": IDS // 2}, **told)
        assert "Read 12 episodes" in notes(*data)
    assert "Read 24 episodes" in notes(*data, jumps="cut")


@pytest.mark.parametrize(
    "values",
    [LAST, 0.99 * ~LAST, STEP == 0, IDS + 7, IDS.astype("S"), STEP, LENGTHS, LENGTHS.cumsum()],
    ids=["last", "discount", "first", "ids", "names", "counter", "lengths", "ends"],
)
def test_the_key_that_the_user_names_overrides_the_others(values):
    log = SEAMLESS | {"mine": values, "done": ROW % 7 == 0, "episode": ROW // 50, "step": ROW % 9}
    assert lengths(log, ends="mine") == LENGTHS.tolist()


def test_a_key_that_may_end_episodes_is_read_or_asked_about():
    for more in ({"traj_id": IDS}, {"end_of_episode": LAST}, {"not_done": ~LAST}, {"sim/done": LAST}):
        assert lengths(SEAMLESS | more) == LENGTHS.tolist()
    with pytest.raises(InputError, match='give ends="demo_number"'):
        read(SEAMLESS | {"demo_number": IDS})
    assert lengths(SEAMLESS | {"demo_number": IDS}, ends=[]) == [len(ROW)]
    for key, message in (("obs", "has shape"), ("absent", "has no key")):
        with pytest.raises(InputError, match=message):
            read(SEAMLESS, ends=key)


@pytest.mark.parametrize(
    "more",
    [
        {"timestamp": ROW / 25, "camera/timestamp": np.floor(ROW * 1.04) / 26},
        {"camera/timestamp": np.floor(ROW * 1.2) / 30},
        {"gripper/done": ROW % 7 == 0},
        {"gait/step": ROW % 8},
        {"done": None, "terminals": LAST & (IDS % 2 == 0), "sim/timeouts": LAST & (IDS % 2 == 1)},
    ],
)
def test_the_keys_of_a_part_give_way_to_the_logs_own(more):
    assert lengths(SEAMLESS | {"done": LAST} | more) == LENGTHS.tolist()


def test_next_observations_may_be_stored_less_precisely():
    following = np.vstack([h[1:] for h in H]).astype(np.float16)
    assert lengths(FLAT | {"next_obs": following}) == (LENGTHS + 1).tolist()


def test_extensions_count_in_either_case(tmp_path):
    for index in range(4):
        with (tmp_path / f"episode_{index}.{['npz', 'NPZ'][index % 2]}").open("wb") as file:
            np.savez(file, obs=H[index], act=A[index])
    assert lengths(tmp_path) == (LENGTHS[:4] + 1).tolist()


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_may_be_zipped_with_its_folder(tmp_path, version):
    root = pytest.importorskip("zarr").open_group(tmp_path / "in/log.zarr", mode="w", zarr_format=version)
    for key, values in (FLAT | {"done": LAST}).items():
        root.create_array(key, data=values)
    assert lengths(shutil.make_archive(str(tmp_path / "log"), "zip", tmp_path / "in")) == LENGTHS.tolist()


def test_only_a_flag_on_a_last_frame_counts_as_an_ending():
    table = pl.DataFrame({"episode": IDS // 2, "action": FLAT["act"], "state": FLAT["obs"], "terminated": LAST})
    said = notes(table, FLAT["obs"], action_timing="from", jumps="keep")
    assert "ends 12 of the episodes. Another 12 frames" in said


def test_a_label_in_brackets_among_plain_ones_stays_text():
    taken = np.array(["[a|b]", "stop"])[ROW % 3 % 2]

    def model(context, actions):
        assert actions.ndim == 2 and set(actions.ravel()) <= set(taken)
        pytest.exit("called")

    arrays = {"actions": taken, "states": FLAT["obs"], "episode": IDS, "action_timing": "from"}
    for data, more in (((FLAT["obs"],), arrays), (read(FLAT | {"act": taken, "done": LAST}), {})):
        with pytest.raises(pytest.exit.Exception):
            latentcert.score_rollout(*data, model=model, horizon=2, **more)
