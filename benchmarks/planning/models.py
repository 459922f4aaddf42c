"""Small latent world models, which differ in objective, size, budget and data."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from benchmarks.planning.tasks import Task

_BATCH, _UNROLLED, STEPS = 128, 3, 20


@dataclass(frozen=True)
class Recipe:
    objective: str
    """What keeps the latent from collapsing: a decoder, a variance and covariance penalty, or an inverse model."""
    hidden: int
    updates: int
    episodes: int


RECIPES = [
    Recipe(*each) for each in product(("decoder", "variance", "inverse"), (24, 96), (100, 600, 3_000), (25, 1_000))
]


def _network(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, outputs)
    )


class WorldModel(nn.Module):
    def __init__(self, features: int, components: int, hidden: int) -> None:
        super().__init__()
        width = 4 + hidden // 12
        self.encoder = _network(features, hidden, width)
        self.dynamics = _network(width + components, hidden, width)
        self.decoder = _network(width, hidden, features)
        self.inverse = _network(2 * width, hidden, components)

    def step(self, h: Tensor, action: Tensor) -> Tensor:
        return h + 0.2 * self.dynamics(torch.cat([h, action], -1))

    def forward(self, context: Tensor, actions: Tensor) -> Tensor:
        frames = [context[:, -1]]
        for action in actions.unbind(1):
            frames.append(self.step(frames[-1], action))
        return torch.stack(frames[1:], 1)

    def loss(self, objective: str, seen: Tensor, actions: Tensor) -> Tensor:
        h = self.encoder(seen)
        predicted = self(h[:, :1], actions)
        missed = (predicted - h[:, 1:]).square().mean()
        if objective == "decoder":
            return missed + (self.decoder(torch.cat([h[:, :1], predicted], 1)) - seen).square().mean()
        covariance = torch.cov(h.flatten(0, 1).T)
        spread = (covariance - torch.eye(len(covariance))).square().mean()
        if objective == "variance":
            return missed + 0.3 * spread
        guessed = self.inverse(torch.cat([h[:, :-1], 5 * h.diff(dim=1)], -1))
        return missed + 0.03 * spread + 0.1 * (guessed - actions).square().mean()


def train(task: Task, recipe: Recipe) -> tuple[WorldModel, float]:
    """With its mean loss over the last tenth of training."""
    states, actions = task.play(recipe.episodes, STEPS)
    seen = task.observe(states)
    model = WorldModel(seen.shape[-1], actions.shape[-1], recipe.hidden)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=recipe.updates)
    losses = []
    for _ in range(recipe.updates):
        episode = torch.randint(recipe.episodes, (_BATCH, 1))
        time = torch.randint(STEPS - _UNROLLED + 1, (_BATCH, 1)) + torch.arange(_UNROLLED + 1)
        loss = model.loss(recipe.objective, seen[episode, time], actions[episode, time[:, :-1]])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return model.eval(), torch.tensor(losses[-recipe.updates // 10 :]).mean().item()
