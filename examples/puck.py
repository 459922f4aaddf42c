"""What the world-model examples share: a synthetic puck in a bowl, a training loop, and the three models to judge."""

import torch
from torch import nn


def play(episodes, steps=20):
    """States (episode, step, 4), the puck's position and then its velocity; and the random forces between them."""
    forces = 2 * torch.rand(episodes, steps, 2) - 1
    states = [(2 * torch.rand(episodes, 4) - 1) * torch.tensor([0.7, 0.7, 0.4, 0.4])]
    for force in forces.unbind(1):
        position, velocity = states[-1].split(2, dim=1)
        slope = position * (0.1 + 0.2 * position.square().sum(1, keepdim=True))
        velocity = 0.85 * velocity - slope + 0.35 * force
        states.append(torch.cat([position + 0.25 * velocity, velocity], dim=1))
    return torch.stack(states, dim=1), forces


def network(inputs, outputs, hidden=64):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def training(model, updates, frames, rate=1e-2):
    """Lowers `model.loss` on windows of so many frames, and yields after each update."""
    states, forces = play(500)
    seen = model.observe(states)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=updates)
    for update in range(1, updates + 1):
        episode = torch.randint(len(seen), (64, 1))
        time = torch.randint(seen.shape[1] - frames + 1, (64, 1)) + torch.arange(frames)
        loss = model.loss(seen[episode, time], forces[episode, time[:, :-1]])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        yield update


def three_ways(make, certify, updates, frames, episodes):
    """The certificates of an untrained model, of one trained blind to the forces, and of the real one."""
    certificates = {}
    for name, budget, felt in (("untrained", 0, 1.0), ("blind to actions", updates, 0.0), ("trained", updates, 1.0)):
        torch.manual_seed(0)
        model = make(felt)
        if budget:
            list(training(model, budget, frames))
        states, forces = play(episodes)  # New episodes: the model has seen none of them.
        with torch.no_grad():
            certificates[name] = certify(model, states, forces, f"{make.__name__}, {name} (synthetic)")
    return certificates
