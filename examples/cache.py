"""From a cache of activations, `{layer: (batch, position, width)}`: where does a network keep track of a triangle?

Each position is a frame, and the token at it is the action that led there. Any interpretability library gives such
a cache. Here it comes from a small recurrent network that is trained on the spot.
"""

import torch
from torch import nn

import latentcert


def words(count, length=16):
    """Random tokens, of which 0 turns the triangle and 1 flips it; and the corner that is on top after each."""
    tokens, corners = torch.randint(2, (count, length)), [torch.zeros(count, dtype=torch.long)]
    for token in tokens.T:
        corners.append(torch.where(token == 0, corners[-1] + 1, -corners[-1]) % 3)
    return tokens, torch.stack(corners[1:], dim=1)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.recur, self.head = nn.Embedding(2, 8), nn.GRU(8, 16, batch_first=True), nn.Linear(16, 3)

    def cache(self, tokens):
        embedded = self.embed(tokens)
        return {"layer0": embedded, "layer1": self.recur(embedded)[0]}


def main(updates=600):
    torch.manual_seed(0)
    network = Network()
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(updates):
        tokens, corners = words(64)
        optimiser.zero_grad()
        nn.functional.cross_entropy(network.head(network.cache(tokens)["layer1"]).mT, corners).backward()
        optimiser.step()

    tokens, corners = words(200)
    return latentcert.certify_closure(
        network.cache(tokens), actions=tokens, states=corners, action_timing="to", title="A triangle"
    )


if __name__ == "__main__":
    print(main())
