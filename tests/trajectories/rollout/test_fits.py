"""Windows, coordinates and linear dynamics, against plain loops and scikit-learn."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from latentcert.inputs.forest import Forest, Moves, bare_forest, forest_part
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.fitting import _sizes
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.rollout.predicting import _exceed
from latentcert.trajectories.rollout.settings import repeats, windows
from latentcert.trajectories.transitions import Transitions, actions_at
from tests.families import coasting
from tests.worlds import judge_rollout


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_the_windows_are_every_run_of_ancestors(seed, frames):
    rng = np.random.default_rng(seed)
    order = rng.permutation(30)
    parent = np.full(30, -1)
    for place in range(1, 30):
        parent[order[place]] = order[rng.integers(max(place - 3, 0), place)] if rng.random() < 0.85 else -1
    runs = [[row] for row in range(30)]
    for _ in range(frames - 1):
        runs = [[parent[run[0]], *run] for run in runs if parent[run[0]] >= 0]
    assert sorted(windows(bare_forest(pl.DataFrame({"parent": parent})), frames).tolist()) == sorted(runs)


def test_wide_frames_are_projected_on_their_principal_axes():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((80, 12)) * np.arange(1, 13) @ rng.standard_normal((12, 1500)) + 5
    frames = Frames.of(rows, history=1)
    np.testing.assert_allclose(np.abs(frames(rows)), np.abs(PCA(12, svd_solver="full").fit_transform(rows)), atol=1e-6)
    np.testing.assert_allclose(frames.decode(frames(rows)), rows, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_coordinates_that_are_made_in_blocks_are_the_plain_product(dtype):
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal((600, 12)) * np.logspace(0, -4, 12) @ rng.standard_normal((12, 8000)) + 5).astype(dtype)
    frames = Frames.of(rows, history=1)
    plain = (rows - frames.mean) @ frames.axes
    assert plain.shape == (600, 12)
    np.testing.assert_allclose(Coordinates(frames, rows)[np.arange(600)], plain, rtol=0, atol=1e-11)
    np.testing.assert_allclose(frames.of_predicted(rows), plain, rtol=0, atol=1e-3)


def test_the_sizes_count_a_shared_start_once_and_lose_nothing_to_a_large_mean():
    rng = np.random.default_rng(0)
    parent = np.array([-1, *(rng.integers(row) for row in range(1, 300))])
    frames = rng.standard_normal((300, 2000)) + 1e8
    forest = Forest(forest_part(pl.DataFrame({"parent": parent}), {"h": frames}, {"h": 0.0}), False)
    starts, moved = frames[np.unique(parent[1:])], frames[1:] - frames[parent[1:]]
    expected = {
        "spread": np.sqrt(starts.var(axis=0).sum()),
        "displacement": np.sqrt(np.square(moved).sum(axis=1).mean()),
        "rounding": 0,
        "norm": np.linalg.norm(starts.mean(axis=0)),
    }
    assert _sizes(forest, "h", Moves(windows(forest, 2))) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("largest", [1e-30, 1.0, 1e30])
def test_a_frame_diverges_by_its_largest_value_and_not_by_its_length(dtype, largest):
    rng = np.random.default_rng(0)
    frames = (rng.uniform(-1, 1, (6, 5, 40)) * largest * np.array([0, 0.01, 0.99, 1.02, 9])[:, None]).astype(dtype)
    frames[0, 1, 3], frames[1, 0, 0], frames[2, 1, 7] = np.nan, -np.inf, -1.01 * largest
    with np.errstate(all="ignore"):
        assert np.array_equal(_exceed(frames, largest), ~(np.abs(frames).astype(float) <= largest).all(axis=2))


def test_a_start_repeats_only_with_the_same_frames_actions_and_length():
    rng = np.random.default_rng(0)

    def episodes():
        parent = np.where(np.arange(120) % 6, np.arange(120) - 1, -1)
        table = pl.DataFrame({"parent": parent, "action": rng.choice(["a", "b"], 120)})
        return Forest(forest_part(table, {"h": rng.integers(2, size=(120, 1)).astype(float)}, {"h": 0.0}), False)

    def contents(starts):
        frames, actions = starts.forest.at("h")[starts.context], starts.forest.table["action"].to_numpy()
        return [str(each) for each in zip(frames, actions[starts.rows[:, 1:]], starts.valid.sum(axis=1), strict=True)]

    known, held = (Transitions.of(episodes(), 2, 3, 120) for _ in range(2))
    expected = np.isin(contents(held), contents(known))
    assert 0 < expected.mean() < 1
    assert np.array_equal(repeats(known.forest, held, "h"), expected)


def test_linear_dynamics_are_ridge_regression_on_the_window():
    rng = np.random.default_rng(0)
    data = coasting(rng)
    data["representations"] += 0.3 * rng.standard_normal(data["representations"].shape)
    opened = judge_rollout(data | {"history": 2, "horizon": 1})[2]
    fitted, train = Fitted.from_bundle(opened.fitted), Forest(opened.parts["train"], False)
    rows = windows(train, 3)
    frames, actions = train.at(fitted.site)[rows], fitted.code(actions_at(train, rows[:, 1:]))
    x = np.hstack([frames[:, :2].reshape(len(rows), -1) / fitted.dynamics.scale, actions.reshape(len(rows), -1)])
    alpha = fitted.dynamics.penalties[0] * len(x) * x.var(axis=0).mean()
    expected = frames[:, 1] + Ridge(alpha).fit(x, frames[:, 2] - frames[:, 1]).predict(x)
    assert fitted.dynamics.roll(frames[:, :2], actions)[:, 0] == pytest.approx(expected, abs=1e-8)
