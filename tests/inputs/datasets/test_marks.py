"""What a data set says of its episodes is all used, and what it gets wrong is mended or refused."""

import numpy as np
import polars as pl
import pytest

from latentcert import InputError, read_episodes
from tests.inputs.datasets.test_layouts import EPISODES, draw, logs
from tests.inputs.episodes.test_forms import plan_of

H, A = draw(0, discrete=False)
LOGS = dict(logs(H, A))
KEYS = {"observation": "obs", "action": "act", "state": "obs"}


def test_a_gap_in_time_cuts_an_episode_whose_parts_stay_in_one_split():
    log = LOGS["timestamps"] | LOGS["ids"]
    kept = (LOGS["a counter"]["step_count"] != 3) | (log["episode_id"] % 2 == 0)
    log = {key: each[kept] for key, each in log.items()}
    table, latents = read_episodes(log, **KEYS)
    assert (table["episode"].n_unique(), table["group"].n_unique()) == (EPISODES * 3 // 2, EPISODES)
    cell = plan_of({"observations": table, "representations": latents}).first_primary
    assert any("cut in 12 places by a gap in timestamp" in note for note in cell.inventory.notes)
    assert sum(counts["groups"] for counts in cell.inventory.counts.values()) == EPISODES
    assert read_episodes(log, **KEYS, jumps="keep")[0]["episode"].n_unique() == EPISODES


def test_a_clock_that_only_jitters_cuts_nothing():
    ticks = np.random.default_rng(0).uniform(0.6, 1.4, len(LOGS["ids"]["obs"]))
    stamps = 1_700_000_000 * 10**9 + np.cumsum(ticks * 10**7).astype(np.int64)
    assert read_episodes(LOGS["ids"] | {"timestamps": stamps}, **KEYS)[0]["episode"].n_unique() == EPISODES


def test_shuffled_transitions_are_refused():
    order = np.random.default_rng(0).permutation(len(LOGS["next observations"]["obs"]))
    with pytest.raises(InputError, match=r"next_obs is not the next row's observation.* shuffled"):
        read_episodes({key: each[order] for key, each in LOGS["next observations"].items()}, **KEYS)


def test_a_reset_that_was_stored_as_the_next_observation_is_no_frame():
    flat = LOGS["flags"]
    table, latents = read_episodes(flat | {"next_obs": np.roll(flat["obs"], -1, axis=0)}, **KEYS)
    np.testing.assert_array_equal(latents, np.vstack(H))
    assert table["episode"].n_unique() == EPISODES


def test_a_flag_of_success_cuts_no_declared_episode():
    episodes = [{"obs": h, "act": a, "dones": np.arange(len(a)) >= 2} for h, a in zip(H, A, strict=True)]
    groups = {f"demo_{index}": each for index, each in enumerate(episodes)}
    np.testing.assert_array_equal(read_episodes(groups, **KEYS)[1], np.vstack(H))


def test_a_first_action_of_zero_that_was_truly_taken_stays_where_it_is():
    taken = [np.vstack([0 * a[:1], a, a[-1:]]) for a in A]
    log = [{"obs": np.vstack([h[:1], h]), "act": a} for h, a in zip(H, taken, strict=True)]
    assert read_episodes(log, **KEYS)[0]["logged_timing"][0] == "from"


@pytest.mark.parametrize("timing", ["from", "to"])
def test_dreamers_rewards_and_endings_stand_on_the_frame_that_they_came_with(timing):
    def episode(h, a):
        step, blank = np.arange(len(h)), 0 * a[:1]
        flags = {"is_first": step == 0, "is_last": step == step[-1], "is_terminal": (step == step[-1]) & (h[0, 0] > 0)}
        return {
            "obs": h,
            "act": np.vstack([a, blank] if timing == "from" else [blank, a]),
            "reward": 1.0 * step,
        } | flags

    table, _ = read_episodes(list(map(episode, H, A)), **KEYS, reward="reward")
    np.testing.assert_array_equal(table.drop_nulls().select(pl.col("^action_.*$")).to_numpy(), np.vstack(A))
    assert table["reward"].to_list() == [step or None for step in table["step"]]
    assert table.filter("terminated")["step"].to_list() == [len(h) - 1 for h in H if h[0, 0] > 0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_log_of_a_real_vector_environment_has_only_true_steps(mode):
    gymnasium = pytest.importorskip("gymnasium", minversion="1.1")
    envs = gymnasium.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode})
    (seen, _), steps = envs.reset(seed=0), []
    for taken in np.random.default_rng(0).integers(2, size=(150, 4)):
        after, _, ended, _, _ = envs.step(taken)
        steps.append((seen, taken, ended))
        seen = after
    table, latents = read_episodes(
        dict(zip(["obs", "act", "dones"], map(np.array, zip(*steps, strict=True)), strict=True)), **KEYS
    )
    later = np.flatnonzero(table["step"] > 0)
    # The cart's position moves by its speed in every true step.
    np.testing.assert_allclose(latents[later, 0], latents[later - 1, 0] + 0.02 * latents[later - 1, 1], atol=1e-6)
    fallen = np.abs(latents[:, 2]) > 0.2095
    assert len(latents) > 595 and fallen.any() == (mode == "NextStep") and (table["step"].to_numpy()[fallen] > 0).all()
