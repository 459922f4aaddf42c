"""Small latent world models, which differ in objective, size, budget and data."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import nn

_BATCH, _UNROLLED = 128, 3


@dataclass(frozen=True)
class Recipe:
    objective: str
    """What keeps the latent from collapsing: a decoder, a variance and covariance penalty, or an inverse model."""
    updates: int
    hidden: int
    episodes: int


RECIPES = [
    Recipe(objective, updates, *size)
    for objective, updates, size in product(
        ("decoder", "variance", "inverse"), (60, 300, 1_500), ((24, 1_000), (64, 20), (64, 1_000))
    )
]


def _network(inputs, hidden, outputs):
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )


class WorldModel(nn.Module):
    def __init__(self, features, choices, components, hidden):
        super().__init__()
        width, self.choices = 4 + hidden // 16, choices
        self.encoder = _network(features, hidden, width)
        self.dynamics = _network(width + (choices or components), hidden, width)
        self.decoder = _network(width, hidden, features)
        self.inverse = _network(2 * width, hidden, choices or components)
        self.survival = nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 1))

    def coded(self, actions):
        return 2 * nn.functional.one_hot(actions, self.choices).float() - 1 if self.choices else actions.float()

    def forward(self, context, actions):
        frames = [context[:, -1]]
        for action in self.coded(actions).unbind(1):
            frames.append(frames[-1] + 0.2 * self.dynamics(torch.cat([frames[-1], action], -1)))
        return torch.stack(frames[1:], 1)

    def reward(self, latents):
        return self.survival(latents)[..., 0].sigmoid()

    def loss(self, objective, seen, actions, alive):
        h = self.encoder(seen)
        predicted = self(h[:, :1], actions)
        loss = (predicted - h[:, 1:]).square().mean()
        if alive is not None:
            loss = loss + 0.3 * nn.functional.binary_cross_entropy_with_logits(self.survival(h)[..., 0], alive)
        if objective == "decoder":
            decoded = self.decoder(torch.cat([h[:, :1], predicted], 1))
            return loss + (decoded - seen).square().mean() / seen.var((0, 1)).mean()
        covariance = torch.cov(h.flatten(0, 1).T)
        spread = (covariance - torch.eye(len(covariance))).square().mean()
        if objective == "variance":
            return loss + 0.3 * spread
        guessed = self.inverse(torch.cat([h[:, :-1], 5 * h.diff(dim=1)], -1))
        return loss + 0.03 * spread + 0.1 * (guessed - self.coded(actions)).square().mean()


def train(task, recipe, seed):
    """A model, and its mean loss over the last tenth of training. It sees a few frames past each ending."""
    rng, world = np.random.default_rng([1, seed]), task.world
    torch.manual_seed(seed)
    states, actions = task.play(rng, recipe.episodes)
    starts = np.argwhere(np.arange(task.steps - _UNROLLED + 1) < task.lengths(states)[:, None] + _UNROLLED)
    seen, actions = torch.as_tensor(task.sensor()(rng, states)), torch.as_tensor(actions)
    alive = torch.as_tensor(task.alive(states)).float() if task.alive else None
    model = WorldModel(seen.shape[-1], world.choices, world.components, recipe.hidden)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=recipe.updates)
    losses = []
    for _ in range(recipe.updates):
        episode, time = torch.as_tensor(starts[rng.integers(len(starts), size=_BATCH)]).split(1, 1)
        time = time + torch.arange(_UNROLLED + 1)
        batch = seen[episode, time], actions[episode, time[:, :-1]], None if alive is None else alive[episode, time]
        loss = model.loss(recipe.objective, *batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return model.eval().requires_grad_(False), float(np.mean(losses[-recipe.updates // 10 :]))
