"""Each wrapper beside its library's own rollout, on tiny models that the library builds. See `make test-wrappers`."""

import os
import pickle
import sys
from importlib import import_module, util
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import latentcert
from latentcert import wrappers

if not os.environ.get("LATENTCERT_WRAPPED_LIBRARIES"):
    pytest.skip("needs the libraries of `make test-wrappers`", allow_module_level=True)

import gymnasium
import torch
import transformers
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from latentcert.inputs.calling import seeded

# The libraries use what their own dependencies deprecate.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_report")]
RNG = np.random.default_rng(0)


@pytest.fixture
def same_draws(monkeypatch):
    """An encoder draws as a library does under the seed 0."""
    monkeypatch.setattr("latentcert.wrappers.base.seeded", lambda _: seeded(0))


def shaken(module):
    """Many layers start at zero, where neither actions nor rewards would matter."""
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return module


def images(*shape):
    return RNG.integers(256, size=shape, dtype=np.uint8)


# ---- stable-worldmodel


def swm(name):
    """One of its modules, without its packages' own imports, which need torchvision and much else."""
    if "stable_worldmodel" not in sys.modules:
        (folder,) = util.find_spec("stable_worldmodel").submodule_search_locations
        for package in ("", ".wm", ".data"):
            module = sys.modules[f"stable_worldmodel{package}"] = ModuleType(f"stable_worldmodel{package}")
            module.__path__ = [folder + package.replace(".", "/")]
    return import_module(f"stable_worldmodel.{name}")


def vit():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))


def lewm(action_width):
    parts = swm("wm.lewm.module")
    predictor = parts.Predictor(num_frames=3, depth=1, heads=1, mlp_dim=8, input_dim=8, hidden_dim=8, dropout=0.1)
    heads = [parts.MLP(8, 8, norm_fn=nn.BatchNorm1d) for _ in range(2)]
    return shaken(swm("wm.lewm").LeWM(vit(), predictor, parts.Embedder(action_width, emb_dim=8), *heads))


def dino_wm(**widths):
    parts = swm("wm.prejepa.module")
    extras = {key: parts.Embedder(in_chans=width, emb_dim=2 + len(key) % 2) for key, width in widths.items()}
    width = 8 + sum(each.emb_dim for each in extras.values())
    predictor = parts.CausalPredictor(num_patches=4, num_frames=3, dim=width, depth=1, heads=1, mlp_dim=8, dropout=0.1)
    return shaken(swm("wm.prejepa").PreJEPA(vit(), predictor, nn.ModuleDict(extras), history_size=3))


@pytest.mark.parametrize("order", [("action",), ("proprio", "action"), ("action", "proprio"), "LeWM"], ids=str)
def test_stable_worldmodel(order):
    data = {"action": RNG.normal([3, -1], [2, 5], (50, 2)), "proprio": RNG.normal(7, 3, (50, 3))}
    data["action"][9::10] = np.nan  # As after each episode's last frame.
    model = lewm(4) if order == "LeWM" else dino_wm(**{key: {"action": 4, "proprio": 3}[key] for key in order})
    wrapped = (wrappers.LeWM if order == "LeWM" else wrappers.DinoWM)(model, data, image_size=8)
    assert (wrapped.history, wrapped.stride, wrapped.reward_model) == (3, 2, None)
    seen, actions = {"pixels": images(4, 8, 8, 3), "proprio": data["proprio"][:4]}, RNG.normal(3, 2, (5, 6, 2, 2))
    latents = wrapped.encoder(seen)
    ours = wrapped.model(latents[:3].expand(5, *latents[:3].shape), actions.reshape(5, 6, 4))

    def scaled(key, values):
        return swm("data.normalization").ZScoreScaler().fit(data[key])(torch.as_tensor(values)).reshape(values.shape)

    pixels = (seen["pixels"] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    pixels, proprio = torch.tensor(pixels).float().movedim(-1, 1), scaled("proprio", seen["proprio"])
    info = {"pixels": pixels[:3], "proprio": proprio[:3], "goal": pixels[3:], "goal_proprio": proprio[3:]}
    info = {key: each.expand(1, 5, *each.shape) for key, each in info.items()}
    plans = scaled("action", actions).reshape(1, 5, 6, 4)
    info |= {"action": plans[:, :, :3], "id": torch.zeros(1, 5), "step_idx": torch.zeros(1, 5)}
    with torch.no_grad():
        rolled = model.eval().rollout(dict(info), plans)
    if order == "LeWM":
        assert_close(ours, rolled["predicted_emb"][0, :, 3:])
        return
    assert_close(ours[..., :8], rolled["predicted_pixels_emb"][0, :, 3:])
    if "proprio" in order:
        start = 8 + 2 * (order[0] == "action")
        assert_close(ours[..., 8:], rolled["predicted_embedding"][0, :, 3:, :, start : start + 3])
    costs = wrapped.cost(ours[:, -1], latents[3].expand(5, -1, -1))
    assert_close(costs, model.get_cost(info, plans)[0].detach())


# ---- sheeprl

PIXELS = (
    "algo.cnn_keys.encoder=[rgb] algo.cnn_keys.decoder=[rgb] env.screen_size=16 "
    "algo.world_model.encoder.cnn_channels_multiplier=2"
)


@pytest.mark.parametrize(
    ("space", "sizes", "changes"),
    [
        (Box(np.float32([-2, 0]), np.float32([2, 5])), [2], PIXELS),
        (Discrete(3), [3], ""),
        (MultiDiscrete([2, 3]), [2, 3], "algo.world_model.decoupled_rssm=True"),
    ],
    ids=["pixels", "labels", "decoupled"],
)
def test_sheeprl(space, sizes, changes, same_draws):
    from sheeprl.algos.dreamer_v3.dreamer_v3 import imagine
    from sheeprl.algos.dreamer_v3.utils import prepare_obs
    from sheeprl.envs.wrappers import NormalizeAction
    from sheeprl.utils.distribution import BernoulliSafeMode, TwoHotEncodingDistribution

    from examples.dreamer import build

    spaces, is_box = {"state": Box(-9, 9, (3,)), "rgb": Box(0, 255, (3, 16, 16), np.uint8)}, isinstance(space, Box)
    _, model, _, critic, _, player = build(spaces, sizes, is_box, changes)
    wrapped = wrappers.DreamerV3(shaken(model), space)
    if is_box:  # The actor chooses from −1 to 1, and sheeprl's wrapper of the environment scales that.
        env = gymnasium.Env()
        env.action_space, inner = space, 2 * torch.rand(11, 2) - 1
        actions = NormalizeAction(env).action(inner.numpy())
    else:
        actions = RNG.integers(sizes, size=(11, len(sizes)))
        inner = torch.cat([torch.eye(size)[each] for size, each in zip(sizes, actions.T, strict=True)], 1)
        actions = actions.reshape(11, *space.shape)
    script = iter([*inner[:6, None, None], *inner[5:, None, None], inner[:1, None]])

    def actor(*_, **__):
        return [next(script)], None

    seen = [{"state": RNG.normal(0, 4, 3).astype(np.float32), "rgb": images(16, 16, 3)} for _ in range(6)]
    latents, played = wrapped.encoder(seen, actions[:5]), []
    del player.actor
    player.actor = actor
    with seeded(0), torch.no_grad():
        player.init_states()
        for each in seen:
            each = each | {"rgb": each["rgb"].transpose(2, 0, 1)}
            player.get_actions(prepare_obs(SimpleNamespace(device="cpu"), each, cnn_keys=["rgb"]))
            played.append(torch.cat([player.stochastic_state, player.recurrent_state], -1)[0, 0])
    assert_close(latents, torch.stack(played), atol=1e-4, rtol=1e-4)

    with seeded(1):
        ours = wrapped.model(latents[None, -1:], actions[None, 5:])[0]
    with seeded(1), torch.no_grad():
        start = latents[-1, :64].view(1, 8, 8), latents[-1:, 64:], torch.zeros(1)
        theirs = imagine(model, actor, critic, *start, horizon=6, gamma=1.0, lmbda=1.0)[0][:, 0]
        rewards = TwoHotEncodingDistribution(model.reward_model(theirs[1:]), dims=1).mean[:, 0]
        goes_on = BernoulliSafeMode(logits=model.continue_model(theirs[1:])).mode[:, 0]
    assert_close(ours, theirs[1:], atol=1e-4, rtol=1e-4)
    assert_close(wrapped.reward_model(ours), (rewards, goes_on == 0), atol=1e-4, rtol=1e-3)


# ---- TorchRL


def torchrl_tdmpc2(observation_dim=3, action_dim=1):
    from torchrl.trainers.algorithms.configs.modules import _make_tdmpc2_world_model as make

    return shaken(make(observation_dim=observation_dim, action_dim=action_dim, latent_dim=16, encoder_dim=8, mlp_dim=8))


def torchrl_dreamer(third):
    from torchrl import modules
    from torchrl.data import Unbounded
    from torchrl.trainers.helpers.models import _dreamer_make_world_model

    def part(module, reads, writes):
        return TensorDictModule(module, [("next", k) for k in reads.split()], [("next", k) for k in writes.split()])

    if not third:
        prior = modules.RSSMPrior(Unbounded(1), hidden_dim=6, rnn_hidden_dim=6, state_dim=8, action_dim=1)
        posterior = modules.RSSMPosterior(hidden_dim=6, state_dim=8, rnn_hidden_dim=6, obs_embed_dim=18)
        encoder, (decoder, reward) = modules.ObsEncoder(2, 1, 3), (modules.MLP(14, 1, depth=1) for _ in range(2))
        return shaken(_dreamer_make_world_model(encoder, decoder, prior, posterior, reward))
    sizes = {"hidden_dim": 6, "rnn_hidden_dim": 6, "num_categoricals": 2, "num_classes": 4}
    writes = [("next", name) for name in ("prior_logits", "state", "belief")]
    prior = modules.RSSMPriorV3(action_shape=(1,), action_dim=1, **sizes)
    posterior = modules.RSSMPosteriorV3(obs_embed_dim=5, **sizes)
    rssm = modules.RSSMRolloutV3(
        TensorDictModule(prior, ["state", "belief", "action"], writes),
        part(posterior, "belief encoded_latents", "posterior_logits state"),
    )
    heads = part(modules.MLP(14, 9, depth=1), "state belief", "reward_logits")
    heads = TensorDictSequential(heads, part(modules.SymExpTwoHot(9), "reward_logits", "reward"))
    return shaken(TensorDictSequential(part(nn.Linear(3, 5), "observation", "encoded_latents"), rssm, heads))


def imagined(env, start, actions):
    """A model-based environment's own rollout under these actions, (n, steps, ...)."""
    steps = iter(actions.unbind(1))
    policy = TensorDictModule(lambda: next(steps), [], ["action"])
    with torch.no_grad():
        return env.rollout(actions.shape[1], policy, tensordict=start, auto_reset=False, break_when_any_done=False)


@pytest.mark.parametrize("kind", ["labels", "TD-MPC2"])
def test_torchrl_world_model(kind):
    from torchrl.data import Composite, Unbounded
    from torchrl.envs import GymEnv
    from torchrl.envs.model_based import WorldModelEnv
    from torchrl.modules import MLP, WorldModel
    from torchrl.modules.planners.tdmpc2 import symlog_two_hot_decode

    seen, spec = torch.randn(5, 4), {"latent": Unbounded((5, 16))}
    if kind == "labels":
        encoder = TensorDictModule(nn.Linear(4, 16), ["observation"], ["latent"])
        dynamics = TensorDictModule(MLP(18, 16, depth=1), ["action", "latent"], [("next", "latent")])
        reward = TensorDictModule(nn.Linear(16, 1), [("next", "latent")], [("next", "reward")])
        model, actions = WorldModel(encoder, dynamics, reward), torch.randint(2, (5, 6))
        wrapped, inner = wrappers.TorchRL(model, choices=2), torch.eye(2)[actions]
    else:
        model, actions, spec = torchrl_tdmpc2(4), torch.randn(5, 6, 1), spec | {"reward_logits": Unbounded((5, 101))}
        wrapped, inner = wrappers.TorchRL(model, reward_range=(-10, 10)), actions
    env = WorldModelEnv(model, GymEnv("Pendulum-v1"), observation_spec=Composite(spec, shape=[5]), batch_size=[5])
    theirs = imagined(env, model.encode(TensorDict(observation=seen, batch_size=[5])).detach(), inner)
    assert_close(wrapped.model(wrapped.encoder(seen)[:, None], actions), theirs["next", "latent"])
    steps = theirs.reshape(-1)["next"]
    rewards = steps["reward"] if kind == "labels" else symlog_two_hot_decode(steps["reward_logits"], -10, 10, 101)
    ours = wrapped.reward_model(steps["latent"], actions.flatten(0, 1), theirs["latent"].flatten(0, 1))
    assert_close(ours[0], rewards.flatten(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("third", [False, True], ids=["Dreamer", "DreamerV3"])
def test_torchrl_dreamer(third, same_draws):
    from torchrl.data import Unbounded
    from torchrl.envs import GymEnv, TensorDictPrimer, ToTensorImage
    from torchrl.modules import RSSMStateEstimatorV3
    from torchrl.trainers.helpers.models import _dreamer_make_mbenv

    model, actions = torchrl_dreamer(third), torch.randn(1, 11, 1)
    seen = torch.randn(6, 3) if third else torch.as_tensor(images(6, 8, 8, 3))
    wrapped, (encoder, rssm, *_) = wrappers.TorchRLDreamer(model), model if third else model[0]
    latents, prior, posterior = wrapped.encoder(seen, actions[0, :5]), rssm.rssm_prior, rssm.rssm_posterior.module
    with seeded(0), torch.no_grad():
        embedded = encoder.module(seen if third else ToTensorImage()._apply_transform(seen))
        now = TensorDict(state=torch.zeros(1, 8), belief=torch.zeros(1, 6), batch_size=[1])
        if third:
            estimator, played = RSSMStateEstimatorV3(prior.module, posterior), []
            for step in range(6):
                now.update({"previous_action": actions[:, step - 1], "encoded_latents": embedded[step, None]})
                played.append(estimator(now.set("is_init", torch.tensor([step == 0]))).clone())
        else:  # Its policy sees the first observation from a belief of zeros, and its rollout goes on from there.
            now["state"] = posterior(now["belief"], embedded[:1])[-1]
            steps = now.expand(5).clone().update({"action": actions[0, :5], ("next", "encoded_latents"): embedded[1:]})
            played = [now, rssm(steps[None])[0]["next"].select("state", "belief")]
    played = torch.cat(played)
    assert_close(latents, torch.cat([played["state"], played["belief"]], 1))

    with seeded(1):
        ours = wrapped.model(latents[None, -1:], actions[:, 5:])[0]
    now = TensorDict(state=latents[-1:, :8], belief=latents[-1:, 8:], batch_size=[1])
    with seeded(1), torch.no_grad():
        if third:  # It has no environment of its own, so its prior and its heads are stepped.
            theirs = []
            for action in actions[0, 5:, None]:
                theirs.append(now := model[2](prior(now.clone().set("action", action)))["next"])
            theirs = torch.cat(theirs)
        else:
            real = GymEnv("Pendulum-v1").append_transform(TensorDictPrimer(state=Unbounded(8), belief=Unbounded(6)))
            env = _dreamer_make_mbenv(model[1].module, prior.module, None, real, False, 8, 6)
            with seeded(1):
                theirs = imagined(env, now, actions[:, 5:])[0]["next"]
    assert_close(ours, torch.cat([theirs["state"], theirs["belief"]], 1))
    assert_close(wrapped.reward_model(ours)[0], theirs["reward"][:, 0])


# ---- In whole studies


def painted(seen):
    """The pendulum's observation beside an image of it."""
    pixels = np.broadcast_to(127 + 120 * seen / [1, 1, 8], (8, 8, 3)).astype(np.uint8)
    return {"pixels": pixels, "proprio": seen, "observation": seen, "state": seen}


def sheeprl_dreamer(env):
    from examples.dreamer import build

    return wrappers.DreamerV3(shaken(build({"state": Box(-8, 8, (3,))}, [1])[1]), env.action_space)


DATA = {"action": RNG.uniform(-2, 2, (99, 1)), "proprio": RNG.normal(size=(99, 3))}
WRAPPED = {
    "LeWM": lambda env: wrappers.LeWM(lewm(2), DATA, image_size=8),
    "DinoWM": lambda env: wrappers.DinoWM(dino_wm(proprio=3, action=2), DATA, image_size=8),
    "DreamerV3": sheeprl_dreamer,
    "TorchRL": lambda env: wrappers.TorchRL(torchrl_tdmpc2(), reward_range=(-10, 10)),
    "TorchRLDreamer": lambda env: wrappers.TorchRLDreamer(torchrl_dreamer(third=True)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_it_is_judged_from_a_log_and_in_a_simulator(name, tmp_path):
    from examples.dreamer import play

    env = gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), painted, None)
    wrapped = pickle.loads(pickle.dumps(WRAPPED[name](env)))
    common = {"model": wrapped.model, "history": wrapped.history, "horizon": 2, "samples": 1, "unseal": "always"}
    task = {"reward_model": wrapped.reward_model} if wrapped.reward_model else {"goal": [0, 1], "tolerance": 0.05}
    task |= {"cost": wrapped.cost} if name == "DinoWM" else {}
    task |= {"problems": 10, "protocol": {"candidates": 8, "elites": 2, "iterations": 1}}

    seen, actions, rewards = play(env.env, 50, 6 * wrapped.stride, seed=0)
    episodes = [[painted(frame) for frame in episode] for episode in seen]
    latents = list(map(wrapped.encoder, episodes, *[actions] * ("Dreamer" in name)))
    log = {"representations": latents, "actions": actions, "states": seen, "stride": wrapped.stride}
    world = {"simulator": wrappers.FrameSkip(env, wrapped.stride), "encoder": wrapped.encoder, "steps": 6}
    world["state"] = lambda seen: seen["state"]
    earned = {"rewards": rewards[..., 0]} if wrapped.reward_model else {}
    for made in (
        latentcert.certify_rollout(**log, **common),
        latentcert.certify_rollout(**world, **common, episodes=50, source={"branches": 10}),
        latentcert.certify_planning(**log, **common, **task, **earned),
        latentcert.certify_planning(**world, **common, **task),
    ):
        assert made.verdict in ("NOT_SUPPORTED", "UNTESTABLE")  # Its weights are random.
