"""Windows, coordinates and linear dynamics, against plain loops and scikit-learn."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from latentcert.inputs.forest import Forest, bare_forest
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.frames import Frames
from latentcert.trajectories.rollout.settings import windows
from latentcert.trajectories.transitions import actions_at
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
