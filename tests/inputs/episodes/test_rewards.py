"""Rewards and endings reach each split's table, however they were stored, and change no verdict."""

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert import InputError
from latentcert.runs.arguments import closure_draft
from latentcert.runs.plan import make_plan
from latentcert.stored.digests import bundle_digest
from latentcert.stored.studies import earlier_part_digest
from latentcert.workers.scheduler import Scheduler
from tests.worlds import as_table, judge_closure, judge_rollout

RNG = np.random.default_rng(0)
A = RNG.uniform(-1, 1, (50, 7, 2))
H = np.cumsum(np.concatenate([RNG.normal(size=(50, 1, 2)), A], axis=1), axis=1)
R = RNG.normal(size=(50, 7))
ENDED = np.arange(50) % 3 == 0
FLAGS = ENDED[:, None] & (np.arange(7) == 6)


def source_of(*data, actions=None, **source):
    arrays = {name: source.pop(name) for name in ("rewards", "terminated") if name in source}
    draft = closure_draft({"source": source | {name: f"memory:{name}" for name in arrays}}, *data, actions=actions)
    draft.attachments.update(arrays)
    return make_plan(draft, Scheduler()).first_primary.source


def rows_of(*data, **more):
    source = source_of(*data, **more)
    rows = pl.concat(source.load(part, Scheduler()).tables["observations"] for part in ("train", "dev", "test"))
    return rows.sort(pl.col("id").str.split("/").cast(pl.List(pl.Int64)))


def padded(values, before):
    return np.pad(values, [(0, 0), (before, 1 - before), *[(0, 0)] * (values.ndim - 2)])


def table_with(timing):
    table, latents = as_table(H, A, H)
    actions, rewards, flags = (padded(values, int(timing != "from")) for values in (A, R, FLAGS))
    if timing:
        table = table.with_columns(action_0=actions[..., 0].ravel(), action_1=actions[..., 1].ravel())
    return table.with_columns(reward=rewards.ravel(), terminated=flags.ravel()), latents


def assert_as_logged(rows):
    np.testing.assert_array_equal(rows["reward"].to_numpy().reshape(50, 8), np.c_[np.full(50, np.nan), R])
    np.testing.assert_array_equal(rows["terminated"].to_numpy().reshape(50, 8), padded(FLAGS, 1))


@pytest.mark.parametrize("timing", [None, "from", "to"])
def test_they_are_timed_as_the_actions_are(timing):
    actions, rewards, flags = (padded(each, int(timing == "to")) if timing else each for each in (A, R, FLAGS))
    timed = {"action_timing": timing} if timing else {}
    for ended in (flags, ENDED, list(flags)):
        assert_as_logged(rows_of(H, actions=actions, rewards=rewards, terminated=ended, **timed))
    assert_as_logged(rows_of(*table_with(timing), **timed))


def test_an_ending_whose_frame_is_not_kept_goes_to_the_last_that_is():
    rows = rows_of(H[:, :-1], actions=A, rewards=R, terminated=FLAGS, action_timing="from")
    np.testing.assert_array_equal(rows["terminated"].to_numpy().reshape(50, 7), FLAGS)
    rows = rows_of(H, actions=A, rewards=R, terminated=ENDED, stride=3)
    np.testing.assert_array_equal(rows["terminated"].to_numpy().reshape(50, 3), FLAGS[:, -3:])
    np.testing.assert_allclose(rows["reward"].to_numpy().reshape(50, 3)[:, 1:], R[:, :6].reshape(50, 2, 3).sum(axis=2))


def test_a_block_starts_without_a_reward():
    rows = rows_of(np.cumsum(A.reshape(-1, 2), axis=0), actions=A.reshape(-1, 2)[1:], rewards=R.ravel()[1:], blocks=20)
    assert rows["reward"].is_null().equals(rows["parent"] < 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rewards": np.where(FLAGS, np.nan, R)}, "rewards, on the way to episode 0, step 7"),
        ({"rewards": A}, "one number for each step"),
        ({"rewards": padded(R, 0)}, "action_timing"),
        ({"terminated": R}, "other than true and false"),
    ],
)
def test_what_is_no_reward_or_flag_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        source_of(H, actions=A, **given)


@pytest.mark.parametrize(("judge", "more"), [(judge_closure, {}), (judge_rollout, {"horizon": 2})])
def test_they_change_no_figure(judge, more):
    plain, rewarded = (
        judge({"observations": table, "representations": latents} | more)[1]
        for table, latents in (as_table(H, A, H), table_with(None))
    )
    assert plain == rewarded


def test_an_earlier_release_passed_them_over():
    plain, rewarded = (source_of(*data).load("test", Scheduler()) for data in (as_table(H, A, H), table_with(None)))
    assert earlier_part_digest({"method_version": 2}, {}, "test", rewarded) == bundle_digest(plain)


def test_a_data_set_gives_both(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "log.h5", "w") as file:
        for index in range(50):
            for key, values in {"seen": H, "actions": A, "rewards": R, "terminations": FLAGS}.items():
                file[f"episode_{index}/{key}"] = values[index]
    assert_as_logged(
        latentcert.read_episodes(tmp_path / "log.h5", observation="seen", action="actions", reward="rewards")[0]
    )


def test_an_environment_gives_both():
    env = pytest.importorskip("gymnasium").make("CartPole-v1")
    table, _ = latentcert.collect_forest(env, lambda seen: seen, episodes=10, steps=20)
    fallen = table["state_2"].abs() > env.unwrapped.theta_threshold_radians
    assert table["terminated"].equals(fallen) and 0 < fallen.sum() < 10
    assert table["reward"].to_list() == [1.0 if step else None for step in table["step"]]
