"""Train sheeprl's DreamerV3 world model briefly on Gymnasium's Pendulum, and rank its checkpoints. Needs sheeprl."""

import copy

import gymnasium
import hydra
import numpy as np
import torch
from lightning import Fabric
from omegaconf import OmegaConf
from sheeprl.algos.dreamer_v3.agent import build_agent
from sheeprl.algos.dreamer_v3.dreamer_v3 import world_model_loss, world_model_loss_kwargs
from sheeprl.utils.utils import dotdict

import latentcert

SMALL = (
    "exp=dreamer_v3 algo=dreamer_v3_XS env=gym env.num_envs=1 algo.dense_units=64 algo.cnn_keys.encoder=[] "
    "algo.cnn_keys.decoder=[] algo.mlp_keys.encoder=[state] algo.mlp_keys.decoder=[state] "
    "algo.world_model.stochastic_size=8 algo.world_model.discrete_size=8 "
    "algo.world_model.recurrent_model.recurrent_state_size=64 algo.world_model.transition_model.hidden_size=64 "
    "algo.world_model.representation_model.hidden_size=64"
)


def build(spaces, action_sizes, continuous=True, changes=""):
    """sheeprl's settings, and what it builds from them: the world model, actor, critic, target critic and player."""
    with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
        settings = hydra.compose("config", f"{SMALL} {changes}".split())
    settings = dotdict(OmegaConf.to_container(settings, resolve=True))
    fabric = Fabric(accelerator="cpu", devices=1)
    return settings, *build_agent(fabric, action_sizes, continuous, settings, spaces)


def play(env, episodes, steps, seed):
    """Observations (episode, step, 3), and the random torques and the rewards between them."""
    torques = np.random.default_rng(seed).uniform(-2, 2, (episodes, steps, 1)).astype(np.float32)
    seen, rewards = np.zeros((episodes, steps + 1, 3), np.float32), np.zeros((episodes, steps, 1), np.float32)
    for episode in range(episodes):
        seen[episode, 0], _ = env.reset(seed=seed + episode)
        for step in range(steps):
            seen[episode, step + 1], rewards[episode, step], *_ = env.step(torques[episode, step])
    return seen, torques, rewards


def checkpoints(env, saved_at):
    """Lower sheeprl's own loss on random play, and yield a copy of the world model at each of these updates."""
    settings, model, *_ = build({"state": env.observation_space}, [1])
    seen, torques, rewards = (torch.as_tensor(each).transpose(0, 1) for each in play(env, 2000, 11, seed=10_000))
    # As in sheeprl's buffer, a row has the scaled action that leaves its frame, and the reward that came with it.
    zeros = torch.zeros(12, 2000, 1)
    data = {"state": seen, "actions": torch.cat([torques / 2, zeros[:1]]), "rewards": torch.cat([zeros[:1], rewards])}
    data |= {"terminated": zeros, "is_first": torch.cat([1 + zeros[:1], zeros[1:]])}
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for update in range(max(saved_at) + 1):
        if update in saved_at:
            yield f"update {update}", copy.deepcopy(model)
        rows = torch.randint(2000, (32,))
        batch = {key: each[:, rows] for key, each in data.items()}
        optimiser.zero_grad()
        world_model_loss(model, batch, **world_model_loss_kwargs(settings), entropies=False)[0].backward()
        optimiser.step()


def main(saved_at=(0, 50, 400), episodes=200):
    torch.manual_seed(0)
    env = gymnasium.make("Pendulum-v1")
    wrapped = {name: latentcert.wrappers.DreamerV3(each, env.action_space) for name, each in checkpoints(env, saved_at)}
    seen, torques, _ = play(env, episodes, 15, seed=0)
    latents = {name: list(map(each.encoder, seen, torques)) for name, each in wrapped.items()}
    models = {name: each.model for name, each in wrapped.items()}
    return latentcert.certify_rollout(latents, actions=torques, states=seen, model=models, horizon=5).ranking()


if __name__ == "__main__":
    print(main())
