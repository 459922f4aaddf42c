"""A TD-MPC-like world model: a Markov latent on simplices, shaped by reward and value, with no decoder."""

import torch
from torch import nn

import latentcert
from examples import puck

WIDTH, SIMPLEX, DISCOUNT = 32, 8, 0.8


def simplices(h):
    return h.unflatten(-1, (-1, SIMPLEX)).softmax(-1).flatten(-2)


class Tdmpc(nn.Module):
    def __init__(self, felt):
        super().__init__()
        self.felt = felt
        self.encoder = puck.network(4, WIDTH)
        self.dynamics = puck.network(WIDTH + 2, WIDTH)
        self.reward_and_value = puck.network(WIDTH, 2)

    def observe(self, states):
        return states

    def encode(self, seen):
        return simplices(self.encoder(seen))

    def forward(self, h, force):
        """One step, so it is given as a `predictor`."""
        return simplices(self.dynamics(torch.cat([SIMPLEX * h - 1, self.felt * force], dim=-1)))

    def loss(self, seen, forces):
        """Consistency with the encoded future, the reward, and the random policy's value by temporal differences."""
        rewards = -(seen[..., :2] - 0.3).square().sum(-1)
        with torch.no_grad():
            targets = self.encode(seen)
            values = self.reward_and_value(SIMPLEX * targets - 1)[..., 1]
        latents = [self.encode(seen[:, 0])]
        for force in forces.unbind(1):
            latents.append(self(latents[-1], force))
        latents = torch.stack(latents, dim=1)
        reward, value = self.reward_and_value(SIMPLEX * latents - 1).unbind(-1)
        returns = (1 - DISCOUNT) * rewards[:, :-1] + DISCOUNT * values[:, 1:]
        consistency = (latents - targets).square().mean()
        return 20 * consistency + (reward - rewards).square().mean() + (value[:, :-1] - returns).square().mean()


def certify(model, states, forces, title):
    return latentcert.certify_rollout(model.encode(states), actions=forces, states=states, predictor=model, title=title)


def main(updates=2000, episodes=200):
    return puck.three_ways(Tdmpc, certify, updates, 6, episodes)


if __name__ == "__main__":
    print(*main().values(), sep="\n\n")
