"""Synthetic episodes, written by each format's own library: `python writers.py FORMAT PATH`.

Each runs in a process of its own, so that an older release of a library can be put ahead of the installed one.
"""

import sys
from pathlib import Path

import numpy as np

LENGTHS = [9, 14, 11, 8]
_RNG = np.random.default_rng(0)
ACTIONS = [_RNG.uniform(-1, 1, (n, 2)).astype(np.float32) for n in LENGTHS]
STATES = [np.cumsum(np.vstack([_RNG.uniform(-9, 9, 2), a]), axis=0).astype(np.float32) for a in ACTIONS]
"""With the frame that the last action led to."""
REWARDS = [a.sum(axis=1) for a in ACTIONS]
ENDED = [True, False, True, False]


def shade(episode, step):
    return 20 + 15 * step + 3 * episode


def lerobot(path):
    import torch

    # The published torchvision registers these two operators, which it finds only beside a CUDA build of torch.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    picture = {"shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["shoulder.pos", "elbow.pos"]},
        "observation.grid": {"dtype": "float32", "shape": (2, 3), "names": None},
        "observation.images.top": {"dtype": "video", **picture},
        "observation.images.wrist": {"dtype": "image", **picture},
        "action": {"dtype": "float32", "shape": (2,), "names": ["shoulder.pos", "elbow.pos"]},
    }
    made = LeRobotDataset.create("made/here", 30, features, root=path)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            image = np.full((64, 64, 3), shade(episode, step), np.uint8)
            state = STATES[episode][step]
            values = [state, np.outer(state, np.float32([1, 2, 3])), image, image, ACTIONS[episode][step]]
            frame = dict(zip(features, values, strict=True))
            made.add_frame(*([frame, "move"] if CODEBASE_VERSION < "v3" else [frame | {"task": "move"}]))
        made.save_episode()
    getattr(made, "finalize", lambda: None)()


def d3rlpy(path):
    import d3rlpy

    last = np.isin(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS) - 1)
    ended = last & np.repeat(ENDED, LENGTHS)
    seen, taken = np.vstack([s[:-1] for s in STATES]), np.vstack(ACTIONS)
    with path.open("w+b") as file:
        d3rlpy.dataset.MDPDataset(seen, taken, np.concatenate(REWARDS), ended, last & ~ended).dump(file)


def zarr(path):
    """A replay buffer in the layout of Diffusion Policy, in the installed release's own format."""
    import zarr

    root = zarr.open_group(str(path), mode="w")
    arrays = {"data/state": np.vstack([s[:-1] for s in STATES]), "data/action": np.vstack(ACTIONS)}
    for key, values in (arrays | {"meta/episode_ends": np.cumsum(LENGTHS)}).items():
        create = getattr(root, "create_array", None) or root.create_dataset
        create(key, data=values, chunks=(5, *values.shape[1:]))


def torchrl(path):
    """CartPole, rolled out by one environment and by three, and stored in a replay buffer that is not full."""
    import torch
    from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
    from torchrl.envs import GymEnv, SerialEnv

    def make():
        return GymEnv("CartPole-v1", categorical_action_encoding=True)

    torch.manual_seed(0)
    for name, env in {"one": make(), "three": SerialEnv(3, make)}.items():
        env.set_seed(0)
        rollout = env.rollout(120, break_when_any_done=False).contiguous()
        rollout.memmap(path / name)
        np.savez(
            path / f"{name}.npz",
            seen=rollout["observation"],
            next=rollout["next", "observation"],
            done=rollout["next", "done"],
        )
        buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(600, ndim=rollout.ndim))
        buffer.extend(rollout)
        buffer.dumps(path / f"{name}-buffer")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
