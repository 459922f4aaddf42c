"""Does a latent world model's own predictor carry Gymnasium's Pendulum one step ahead?"""

import gymnasium
import numpy as np
import torch
from torch import nn

import latentcert


class WorldModel(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, width))
        self.dynamics = nn.Sequential(nn.Linear(width + 1, 64), nn.SiLU(), nn.Linear(64, width))
        self.decoder = nn.Linear(width, 3)

    def encode(self, observations):
        return self.encoder(torch.as_tensor(observations) / torch.tensor([1.0, 1.0, 4.0]))

    def forward(self, h, torque):
        return h + 0.1 * self.dynamics(torch.cat([h, torque], dim=-1))


def training(model, env, updates):
    """Yields the number and the loss of each update."""
    table, seen = latentcert.collect_forest(env, lambda observations: observations, episodes=200, seed=1)
    seen, torque = torch.as_tensor(seen), torch.tensor(table.select("action_0").to_numpy(), dtype=torch.float32)
    rows = torch.as_tensor(np.flatnonzero(table["step"] > 0))
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=updates)
    for update in range(1, updates + 1):
        batch = rows[torch.randint(len(rows), (256,))]
        predicted = model(model.encode(seen[batch - 1]), torque[batch])
        # Decoding the prediction keeps the latent from collapsing to a point.
        loss = (model.decoder(predicted) - seen[batch]).square().mean()
        loss += 10 * (predicted - model.encode(seen[batch])).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        yield update, loss.item()


def main(updates=4000, episodes=150):
    torch.manual_seed(0)
    env, model = gymnasium.make("Pendulum-v1"), WorldModel()

    def certify(title):
        observations, latents = latentcert.collect_forest(env, model.encode, episodes=episodes, steps=10, seed=2)
        return latentcert.certify_closure(observations, latents, predictor=model, title=title)

    untrained = certify("Pendulum: an untrained world model")
    list(training(model, env, updates))
    return untrained, certify("Pendulum: a trained world model")


if __name__ == "__main__":
    print(*main(), sep="\n\n")
