"""Data sets as their own libraries write them. Those are heavy, so only `make test-writers` installs them."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from latentcert import read_episodes
from tests.inputs.datasets import writers
from tests.inputs.datasets.writers import ACTIONS, ENDED, LENGTHS, REWARDS, STATES, shade

OLDER = os.environ.get("LATENTCERT_OLDER_WRITERS")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not OLDER, reason="needs the libraries of `make test-writers`")]
FRAMES = np.vstack([each[:-1] for each in STATES])


def written(library, folder, older=False):
    assert find_spec(library)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    environment |= {"PYTHONPATH": str(Path(OLDER).resolve())} if older else {}
    subprocess.run([sys.executable, writers.__file__, library, folder / library], env=environment, check=True)
    return folder / library


def assert_episodes(table):
    assert table["episode"].unique_counts().to_list() == LENGTHS
    taken = table.select("action_0", "action_1").drop_nulls().to_numpy()
    np.testing.assert_array_equal(taken, np.vstack([each[:-1] for each in ACTIONS]), strict=True)


@pytest.mark.parametrize(("older", "version"), [(False, "v3.0"), (True, "v2.1")])
def test_lerobot(tmp_path, capsys, older, version):
    folder, keys = written("lerobot", tmp_path, older), {"action": "action", "state": "observation.state"}
    table, grids = read_episodes(folder, observation="observation.grid", **keys)
    assert_episodes(table)
    assert f"LeRobot {version}" in capsys.readouterr().err
    np.testing.assert_array_equal(table.select("state_shoulder.pos", "state_elbow.pos").to_numpy(), FRAMES)
    np.testing.assert_array_equal(grids, FRAMES[..., None] * np.float32([1, 2, 3]))
    shades = [shade(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length)]
    for camera, loss in (("wrist", 0), ("top", 1.4)):
        _, frames = read_episodes(folder, observation=f"observation.images.{camera}", **keys)
        np.testing.assert_allclose(frames.mean(axis=(1, 2, 3)), shades, rtol=0, atol=loss)


def test_d3rlpy(tmp_path):
    table, frames = read_episodes(
        written("d3rlpy", tmp_path), observation="observations", action="actions", reward="rewards"
    )
    assert_episodes(table)
    np.testing.assert_array_equal(frames, FRAMES)
    np.testing.assert_array_equal(table["reward"].drop_nulls(), np.concatenate([each[:-1] for each in REWARDS]))
    assert table.group_by("episode", maintain_order=True).agg(pl.last("terminated"))["terminated"].to_list() == ENDED


@pytest.mark.parametrize(("older", "marker"), [(False, "zarr.json"), (True, ".zgroup")])
def test_zarr(tmp_path, older, marker):
    table, frames = read_episodes(store := written("zarr", tmp_path, older), observation="state", action="action")
    assert_episodes(table)
    assert (store / marker).is_file() and np.array_equal(frames, FRAMES)


@pytest.mark.filterwarnings("ignore")
def test_torchrl(tmp_path):
    from tensordict import TensorDict

    folder = written("torchrl", tmp_path)
    for name in ("one", "three"):
        with np.load(folder / f"{name}.npz") as own:
            seen, following, done = (own[key].reshape(-1, own[key].shape[-1]) for key in ("seen", "next", "done"))
        for data in (folder / name, folder / f"{name}-buffer", TensorDict.load_memmap(folder / name)):
            table, frames = read_episodes(data, observation="observation", action="action", reward="next/reward")
            later = np.flatnonzero(table["step"] > 0)
            np.testing.assert_array_equal(frames[later - 1], seen)
            np.testing.assert_array_equal(frames[later], following)
            np.testing.assert_array_equal(table["terminated"].gather(later), done.ravel())
