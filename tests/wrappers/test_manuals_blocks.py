"""The code blocks of the manual's page on wrappers, on stand-ins that model a gliding point exactly."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import latentcert
from tests.test_manual import BLOCK, DOCS
from tests.trajectories.planning.worlds import SEARCH, Glider
from tests.wrappers.test_stand_ins import Part, Tdmpc2, gymnasium, keyed, torch

BLOCKS = [code for *_, code in BLOCK.findall((DOCS / "reference/wrappers.md").read_text("utf-8"))]
SPACE = gymnasium.spaces.Box(-1, 1, (2,))
DATASET = dict.fromkeys(["action", "proprio"], np.array([[-1, -1], [1, 1]]))  # Its mean is 0 and its SD 1.
SHADES = 20
PER_UNIT = SHADES / 255 / torch.tensor([0.229, 0.224])
"""How far a unit of distance moves the first two channels of an image, once it is scaled as ImageNet's are."""


def pictured(places):
    """Images of 2 × 2 whose red and green show the place."""
    colours = np.clip(128 + SHADES * places[..., [0, 1, 0]], 0, 255).round().astype(np.uint8)
    return colours[..., None, None, :] * np.ones((2, 2, 1), np.uint8)


class Filmed(Glider):
    def __init__(self):
        self.action_space, self.noise = SPACE, 0

    def seen(self):
        return {"pixels": pictured(self.place), "proprio": self.place, "state": self.place}

    def reset(self, seed=None):
        super().reset(seed)
        return self.seen(), {}

    def step(self, action):
        rest = super().step(action)[1:]
        return self.seen(), *rest


def log():
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (60, 12, 2))
    return actions, np.cumsum(np.concatenate([rng.uniform(-1, 1, (60, 1, 2)), 0.3 * actions], 1), 1)


def moved(blocks):
    return 0.3 * (blocks[..., :2] + blocks[..., 2:])


def lewm():
    actions, places = log()
    with pytest.importorskip("h5py").File("held-out.h5", "w") as file:
        for key, values in {"pixels": pictured(places[:, :-1]), "action": actions, "state": places[:, :-1]}.items():
            file[key] = values.reshape(-1, *values.shape[2:])
        file["episode_lengths"] = np.full(60, 12)
    model = Part(
        encode=lambda info: {"emb": info["pixels"][..., :2, 0, 0]},
        predict=torch.add,
        action_encoder=Part(lambda blocks: PER_UNIT * moved(blocks), input_dim=4),
        predictor=Part(num_frames=2),
    )
    return {"model": model, "dataset": DATASET}


def dino_wm():
    def encode(info, emb_keys):
        return {"emb": torch.cat([info["pixels"][..., :2, 0, 0], info["proprio"]], -1)[:, :, None]}

    def predict(tokens):
        image, proprio, move = tokens.split(2, -1)
        return torch.cat([image + PER_UNIT * move, proprio + move, move], -1)

    extras = torch.nn.ModuleDict({"proprio": Part(emb_dim=2), "action": Part(moved, in_chans=4, emb_dim=2)})
    model = Part(encode=encode, predict=predict, extra_encoders=extras, history_size=2)
    return {"model": model, "dataset": DATASET, "env": Filmed()}


def dreamers():
    def world_model(gain):
        def imagination(sample, memory, action):
            return (sample + gain * action)[..., None], memory

        rssm = Part(
            get_initial_states=lambda shape: (torch.zeros(*shape, 1), torch.zeros(*shape, 2, 1)),
            _representation=lambda memory, seen: (None, seen[..., None]),
            recurrent_model=lambda inputs, memory: memory,
            imagination=imagination,
            initial_recurrent_state=torch.zeros(1),
        )
        embed = Part(lambda seen: seen["state"], cnn_keys=[], mlp_keys=["state"])
        return Part(rssm=rssm, encoder=embed, reward_model=Part())

    actions, places = log()
    models = {"early": world_model(0.05), "late": world_model(0.3)}
    return {"world_models": models, "env": Filmed(), "observations": places, "actions": actions, "states": places}


class Gliding(Tdmpc2):
    def next(self, z, action, task):
        return z + 0.3 * action

    def reward(self, z, action, task):
        return self.next(z, action, task)[:, :1]


def tdmpc2():
    return {"agent": SimpleNamespace(model=Gliding(obs_shape={"state": (2,)}, action_dim=2)), "env": Glider()}


def torchrl():
    dynamics = keyed(lambda z, action: z + 0.3 * action, "z action", "z'")
    model = Part(encoder=keyed(torch.clone, "observation", "z"), dynamics=dynamics, reward_head=Part())
    return {"world_model": model, "env": Glider()}


READERS_OWN = [lewm, dino_wm, dreamers, tdmpc2, torchrl]


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("code", "readers_own"), list(zip(BLOCKS, READERS_OWN, strict=True)), ids=[each.__name__ for each in READERS_OWN]
)
def test_each_block_certifies_an_exact_model(code, readers_own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller = SimpleNamespace(
        wrappers=latentcert.wrappers,
        read_episodes=latentcert.read_episodes,
        certify_rollout=partial(latentcert.certify_rollout, horizon=2),
        certify_planning=partial(latentcert.certify_planning, horizon=3, protocol=SEARCH),
    )
    names = readers_own() | {"latentcert": smaller}
    exec(code.replace("image_size=224", "image_size=2"), names)
    assert names["certificate"].verdict == "SUPPORTED", names["certificate"]
