"""A recurrent state-space model, as in Dreamer: its latent is a GRU's state beside a sample."""

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

import latentcert
from examples import puck

MEMORY, SAMPLE = 24, 4


def normal(parameters):
    mean, spread = parameters.chunk(2, dim=-1)
    return Normal(mean, nn.functional.softplus(spread - 2) + 0.01, validate_args=False)


class Recurrent(nn.Module):
    def __init__(self, felt):
        super().__init__()
        self.felt = felt
        self.cell = nn.GRUCell(SAMPLE + 2, MEMORY)
        self.prior = nn.Linear(MEMORY, 2 * SAMPLE)
        self.posterior = puck.network(MEMORY + 4, 2 * SAMPLE)
        self.decoder = nn.Linear(MEMORY + SAMPLE, 4)

    def observe(self, states):
        return states + 0.02 * torch.randn_like(states)

    def advance(self, latent, force):
        return self.cell(torch.cat([latent[:, MEMORY:], self.felt * force], dim=1), latent[:, :MEMORY])

    def filter(self, seen, forces):
        """The latents of what was seen, and how far their posteriors lie from their priors."""
        memory, latents, surprise = seen.new_zeros(len(seen), MEMORY), [], 0
        for step, observation in enumerate(seen.unbind(1)):
            memory = self.advance(latents[-1], forces[:, step - 1]) if step else memory
            posterior = normal(self.posterior(torch.cat([memory, observation], dim=1)))
            surprise += kl_divergence(posterior, normal(self.prior(memory))).mean()
            latents.append(torch.cat([memory, posterior.rsample()], dim=1))
        return torch.stack(latents, dim=1), surprise / seen.shape[1]

    def forward(self, context, actions):
        """It imagines by sampling its prior, from torch's global generator."""
        latents = [context[:, -1]]
        for force in actions.unbind(1):
            memory = self.advance(latents[-1], force)
            latents.append(torch.cat([memory, normal(self.prior(memory)).rsample()], dim=1))
        return torch.stack(latents[1:], dim=1)

    def loss(self, seen, forces):
        latents, surprise = self.filter(seen, forces)
        return 100 * (self.decoder(latents) - seen).square().mean() + surprise


def certify(model, states, forces, title):
    latents, _ = model.filter(model.observe(states), forces)
    return latentcert.certify_rollout(latents, actions=forces, states=states, model=model, samples=8, title=title)


def main(updates=1500, episodes=200):
    return puck.three_ways(Recurrent, certify, updates, 8, episodes)


if __name__ == "__main__":
    print(*main().values(), sep="\n\n")
