"""A JEPA-like world model: patch tokens of images, predicted from three frames, with no decoder."""

import torch
from torch import nn

import latentcert
from examples import puck

HISTORY, PATCHES, TOKEN = 3, 9, 4


class Jepa(nn.Module):
    def __init__(self, felt):
        super().__init__()
        self.felt = felt
        self.encoder = nn.Conv2d(1, TOKEN, kernel_size=4, stride=4)
        self.norm = nn.BatchNorm1d(PATCHES * TOKEN, affine=False)
        self.predictor = puck.network(HISTORY * PATCHES * TOKEN + 2, PATCHES * TOKEN, hidden=128)

    def observe(self, states):
        """Images of 12 × 12 pixels. One frame shows no velocity, which is why the model needs a history."""
        pixels = torch.cartesian_prod(*[torch.linspace(-1.6, 1.6, 12)] * 2)
        return torch.exp(-(pixels - states[..., None, :2]).square().sum(-1) / 2).unflatten(-1, (12, 12))

    def encode(self, images):
        """(episode, step, 12, 12) → (episode, step, patch, token). The normalisation stops a collapse."""
        tokens = self.encoder(images.flatten(0, 1)[:, None]).flatten(2).mT
        return self.norm(tokens.flatten(1)).view(*images.shape[:2], PATCHES, TOKEN)

    def forward(self, context, actions):
        frames = list(context.flatten(2).unbind(1))
        for force in actions[:, HISTORY - 1 :].unbind(1):
            window = torch.stack(frames[-HISTORY:], dim=1)
            inputs = torch.cat([window[:, -1], 3 * window.diff(dim=1).flatten(1), 2 * self.felt * force], dim=1)
            frames.append(frames[-1] + 0.1 * self.predictor(inputs))
        return torch.stack(frames[HISTORY:], dim=1).unflatten(2, (PATCHES, TOKEN))

    def loss(self, images, forces):
        tokens = self.encode(images)
        return (self(tokens[:, :HISTORY], forces) - tokens[:, HISTORY:]).square().mean()


def certify(model, states, forces, title):
    tokens = model.eval().encode(model.observe(states))
    return latentcert.certify_rollout(tokens, actions=forces, states=states, model=model, history=HISTORY, title=title)


def main(updates=2000, episodes=200):
    return puck.three_ways(Jepa, certify, updates, HISTORY + 4, episodes)


if __name__ == "__main__":
    print(*main().values(), sep="\n\n")
