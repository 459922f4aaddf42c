"""Episodes end where the data shows that they do, and nowhere else."""

import numpy as np
import polars as pl
import pytest

from benchmarks.resets import draw_log, outcome
from latentcert import InputError
from latentcert.inputs.episodes.jumps import find_resets
from latentcert.stored.digests import bundle_digest
from latentcert.stored.studies import earlier_part_digest
from latentcert.workers.scheduler import Scheduler
from tests.inputs.episodes.test_forms import plan_of
from tests.worlds import judge_rollout

RNG = np.random.default_rng(5)
A = RNG.normal(size=(60, 16, 3))
S = np.cumsum(np.concatenate([RNG.normal(size=(60, 1, 3)), A / 10], axis=1), axis=1)
CODE = RNG.normal(size=(3, 5))
TAKEN = np.concatenate([A, A[:, :1]], axis=1)


def read(states, actions, /, **more):
    return plan_of({"representations": states @ CODE, "actions": actions, "states": states} | more).first_primary


def steps_of(cell):
    """The states before and after every step that was kept."""
    tables = [cell.source.load(part, Scheduler()).tables["observations"] for part in ("train", "dev", "test")]
    pairs = [(t.select(pl.col("^state_.*$")).to_numpy(), t["parent"].to_numpy()) for t in tables]
    return {(*states[parent[row]], *states[row]) for states, parent in pairs for row in np.flatnonzero(parent >= 0)}


def true_steps(kept=np.s_[:, :]):
    return set(map(tuple, np.concatenate([S[:, :-1], S[:, 1:]], axis=2)[kept].reshape(-1, 6)))


@pytest.mark.parametrize("joined", [2, 12, 60])
@pytest.mark.parametrize("state", ["numbers", None])
def test_episodes_that_run_together_are_cut_and_the_certificate_says_so(joined, state):
    states, actions = S.reshape(-1, 17 * joined, 3), TAKEN.reshape(-1, 17 * joined, 3)
    cell = read(states, actions, action_timing="from", **{} if state else {"states": None})
    assert cell.inventory.notes[0].startswith("Read 60 episodes of 17 frames")
    assert f"cut in {60 - 60 // joined} places by a jump that no action explains" in cell.inventory.notes[1]
    assert sum(counts["units"] for counts in cell.inventory.counts.values()) == 60
    assert not state or steps_of(cell) == true_steps()


@pytest.mark.slow
def test_an_exact_model_then_passes_and_a_wrong_one_does_not():
    data = {"representations": S.reshape(2, -1, 3), "actions": TAKEN.reshape(2, -1, 3), "horizon": 2}
    data["states"] = data["representations"]
    verdicts = [
        judge_rollout(data | {"predictor": lambda h, a, gain=gain: h + gain * a}, action_timing="from")[0][
            "rollout"
        ].verdict
        for gain in (0.1, 0.02)
    ]
    assert verdicts == ["SUPPORTED", "NOT_SUPPORTED"]


def test_a_frame_of_another_episode_at_either_end_is_left_out():
    ids = np.cumsum(np.arange(60 * 17) % 17 == 16)
    summed = read(S.reshape(-1, 3), TAKEN.reshape(-1, 3), episode=ids, action_timing="from")
    replaced = read(np.concatenate([S[:, :-1], np.roll(S[:, :1], -1, axis=0)], axis=1), A)
    assert steps_of(summed) == steps_of(replaced) == true_steps(np.s_[:, :-1])


@pytest.mark.parametrize("fill", ["zeros", "the last frame and action", "the last frame"])
def test_padding_is_left_out_without_lengths(fill):
    lengths = np.random.default_rng(0).integers(8, 18, 60)
    real, episode = np.arange(17) < lengths[:, None], np.arange(60)[:, None]
    at = np.minimum(np.arange(17), lengths[:, None] - 1)
    states, actions = S[episode, at], A[episode, at[:, 1:] - 1]
    states = states * real[..., None] if fill == "zeros" else states
    actions = actions if "action" in fill else actions * real[:, 1:, None]
    cell = read(states, actions)
    assert cell.inventory.part_digests == read(S, A, lengths=lengths).inventory.part_digests
    assert "left out as padding" in cell.inventory.notes[1]
    assert read(states, actions, jumps="keep").inventory.notes[0].startswith("Read 60 episodes of 17 frames")


def test_a_world_that_comes_to_rest_is_not_padding():
    pushes = np.repeat(np.random.default_rng(0).choice([-1.0, 1.0], (60, 1, 3)), 16, axis=1)
    walled = np.clip(np.cumsum(np.concatenate([S[:, :1].round(), pushes], axis=1), axis=1), -5, 5)
    frozen = np.concatenate([S[:, :9], np.repeat(S[:, 8:9], 8, axis=1)], axis=1)
    for states, actions in ((walled, pushes), (frozen, A)):
        assert read(states, actions).inventory.notes[0].startswith("Read 60 episodes of 17 frames")


def walk(move, start=lambda rng: rng.uniform(-1, 1, 2), episodes=30, steps=100):
    rng, states = np.random.default_rng(0), []
    actions = rng.integers(5, size=episodes * steps)
    for row, action in enumerate(actions):
        pushed = (
            states[-1] + 0.1 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1], [1, 1]])[action] if row % steps else None
        )
        states.append(start(rng) if pushed is None else move(pushed, action, rng))
    return np.array(states), actions, np.arange(episodes * steps) % steps == 0


@pytest.mark.parametrize(
    "move",
    [
        lambda at, action, rng: (at + 1) % 2 - 1,
        lambda at, action, rng: np.array([-2.0, -2.0]) if at.sum() > 1.5 else at,
        lambda at, action, rng: rng.uniform(-1, 1, 2) if action == 4 else at,
        lambda at, action, rng: np.r_[at[0], rng.uniform(-1, 1)] if rng.random() < 0.03 else at,
    ],
    ids=["a torus", "a portal", "an action that scatters", "a goal that is drawn again"],
)
def test_the_worlds_own_jumps_are_no_resets(move):
    assert not len(find_resets(*walk(move)).rows)


def test_glitches_are_no_resets_and_endings_at_no_fixed_time_are():
    states, actions, first = walk(lambda at, action, rng: at)
    rng = np.random.default_rng(1)
    glitched = np.where(rng.random((len(states), 1)) < 0.03, rng.uniform(-1, 1, states.shape), states)
    assert not len(find_resets(glitched, actions, first).rows)
    states, actions, first = walk(lambda at, action, rng: rng.uniform(-1, 1, 2) if at.max() > 1.5 else at)
    resets = np.flatnonzero((np.abs(np.diff(states, axis=0, prepend=0)).max(axis=1) > 0.11) & ~first)
    assert len(resets) > 30 and np.array_equal(find_resets(states, actions, first).rows, resets)


def test_jumps_that_may_be_either_are_refused_by_their_rows():
    states, actions, _ = walk(lambda at, action, rng: 0 * at if at.min() > 0.45 else at, lambda rng: np.zeros(2))
    data = {
        "representations": states,
        "actions": actions,
        "states": states,
        "lengths": [100] * 30,
        "action_timing": "to",
    }
    first = np.flatnonzero(np.diff(states[:100].sum(axis=1)) < -0.5)[0] + 1
    with pytest.raises(InputError, match=f'frames "0/{first}", .* foretell each of them.* jumps="keep"'):
        plan_of(data)
    assert plan_of(data | {"jumps": "keep"}).first_primary.inventory.notes[0].startswith("Read 30 episodes of 100")


def test_a_representation_that_jumps_by_itself_cuts_no_episode():
    jumping = S.reshape(30, 34, 3)
    turns = np.random.default_rng(0).integers(3, size=(30, 33))
    for states in (np.cumsum(np.c_[np.zeros(30, int), turns], axis=1) % 3, np.cumsum(np.ones((30, 34, 1)), axis=1)):
        cell = plan_of({"representations": jumping, "actions": turns, "states": states}).first_primary
        assert cell.inventory.notes[0].startswith("Read 30 episodes of 34 frames")


def test_a_table_is_cut_at_a_gap_in_its_timestamps():
    episode, step = np.divmod(np.arange(60 * 17), 17)
    columns = {"episode": episode, "timestamp": step / 50, "action": TAKEN.reshape(-1, 3), "state": S.reshape(-1, 3)}
    table = pl.DataFrame(columns).filter(step != 8)
    cell = plan_of({"observations": table, "representations": table["state"].to_numpy(), "action_timing": "from"})
    assert steps_of(cell.first_primary) == true_steps(np.s_[:, np.r_[:7, 9:16]])


def test_a_folder_that_an_earlier_release_froze_knows_data_that_is_now_cut_and_counted():
    states, actions = S.reshape(30, 34, 3), TAKEN.reshape(30, 34, 3)
    counts = np.cumsum(np.ones((30, 34), int), axis=1) // 2
    today = read(states, actions, action_timing="from", states={"at": states, "count": counts}).source
    marked = read(states, actions, action_timing="from", states=np.dstack([states, counts]), jumps="keep")
    then = marked.source.load("test", Scheduler())
    then.tables["observations"] = then.tables["observations"].cast({"state_3": pl.Int64}).cast({"state_3": pl.String})
    assert "cut in 30 places" in " ".join(today.inventory(Scheduler()).notes)
    for part, is_same in ((today.as_read_earlier("test", Scheduler()), True), (today.load("test", Scheduler()), False)):
        assert (earlier_part_digest({"method_version": 2}, {}, "test", part) == bundle_digest(then)) == is_same


def test_contacts_bounces_and_kicks_split_no_episode():
    """`benchmarks/resets.py` has a thousand."""
    assert {outcome(draw_log(seed), 1) for seed in range(60)} == {"left alone"}
