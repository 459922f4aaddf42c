"""Three simulated tasks. Each asks a planner to bring an object to where some hidden actions once brought it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

HORIZON = 10
_FEATURES, _DISTRACTORS, _NOISE = 24, 4, 0.01
_FAR = 2.5
"""A goal lies at least this many tolerances from where the object starts, and from where it ends if left alone."""


@dataclass(frozen=True)
class Task:
    step: Callable[[Tensor, Tensor], Tensor]
    reset: Callable[[int], Tensor]
    policy: Callable[[Tensor], Tensor]
    """What the random actions are centred on."""
    object: slice
    """The state's variables that a goal speaks of."""
    tolerance: float

    def play(self, episodes: int, steps: int) -> tuple[Tensor, Tensor]:
        """States and actions. The actions persist a little, or they would cancel and go nowhere."""
        states, actions = [self.reset(episodes)], []
        noise = torch.randn_like(self.policy(states[0]))
        for _ in range(steps):
            noise = 0.7 * noise + 0.71 * torch.randn_like(noise)
            actions.append((self.policy(states[-1]) + 0.7 * noise).clamp(-1, 1))
            states.append(self.step(states[-1], actions[-1]))
        return torch.stack(states, 1), torch.stack(actions, 1)

    def problems(self, count: int) -> tuple[Tensor, Tensor]:
        """Starts and goals."""
        states, actions = self.play(40 * count, HORIZON)
        starts, goals = states[:, 0], states[:, -1]
        idle = starts
        for action in actions.unbind(1):
            idle = self.step(idle, 0 * action)
        far = torch.minimum(self.distance(idle, goals), self.distance(starts, goals)) > _FAR * self.tolerance
        return starts[far][:count], goals[far][:count]

    def distance(self, states: Tensor, goals: Tensor) -> Tensor:
        return (states - goals)[..., self.object].norm(dim=-1)

    @cached_property
    def _sensor(self) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        with torch.random.fork_rng():
            width = self.reset(1).shape[1]
        weights = torch.randn(width, _FEATURES, generator=generator) * 1.5 / width**0.5
        return weights, 0.5 * torch.randn(_FEATURES, generator=generator)

    def observe(self, states: Tensor) -> Tensor:
        """Curved features of the state under a little noise, beside columns of pure noise."""
        weights, bias = self._sensor
        features = torch.tanh(states @ weights + bias)
        distractors = 0.3 * torch.randn(*states.shape[:-1], _DISTRACTORS)
        return torch.cat([features + _NOISE * torch.randn_like(features), distractors], -1)


def _uniform(count: int, *sizes: float) -> Tensor:
    return (2 * torch.rand(count, len(sizes)) - 1) * torch.tensor(sizes)


def _direction(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], -1)


def _swing(x: Tensor, torque: Tensor) -> Tensor:
    """The state is the angle's cosine and sine, and a quarter of the speed."""
    angle = torch.atan2(x[..., 1], x[..., 0])
    speed = 0.98 * 4 * x[..., 2] + 0.1 * (3 * torque[..., 0] - 6 * angle.sin())
    return torch.cat([_direction(angle + 0.1 * speed), speed[..., None] / 4], -1)


def _hang(count: int) -> Tensor:
    angle, speed = _uniform(count, 2.5, 0.5).T
    return torch.cat([_direction(angle), speed[:, None]], -1)


def _push(x: Tensor, move: Tensor) -> Tensor:
    """The state is where the hand is, and the puck. They are discs that cannot overlap."""
    hand = x[..., :2] + 0.08 * move
    gap = x[..., 2:] - hand
    length = gap.norm(dim=-1, keepdim=True)
    return torch.cat([hand, hand + gap * (0.4 / length).clamp(min=1)], -1)


def _beside_the_puck(count: int) -> Tensor:
    puck = _uniform(count, 0.6, 0.6)
    return torch.cat([puck + 0.45 * _direction(_uniform(count, torch.pi)[:, 0]), puck], -1)


def _towards_the_puck(x: Tensor) -> Tensor:
    return 0.5 * torch.nn.functional.normalize(x[..., 2:] - x[..., :2], dim=-1)


def _tow(x: Tensor, move: Tensor) -> Tensor:
    """The state is where a tug is, a barge on an elastic rope that can go slack, and the barge's velocity."""
    tug = x[..., :2] + 0.12 * move
    rope = tug - x[..., 2:4]
    pull = rope * (1 - 0.2 / rope.norm(dim=-1, keepdim=True)).clamp(min=0)
    current = 0.04 * torch.stack([-x[..., 3], x[..., 2]], -1)
    velocity = 0.7 * x[..., 4:] + 1.2 * pull + current
    return torch.cat([tug, x[..., 2:4] + 0.1 * velocity, velocity], -1)


def _moored(count: int) -> Tensor:
    barge = _uniform(count, 0.6, 0.6)
    return torch.cat([barge + _uniform(count, 0.25, 0.25), barge, _uniform(count, 0.2, 0.2)], -1)


TASKS = {
    "pendulum": Task(_swing, _hang, lambda x: 0 * x[..., :1], slice(0, 3), 0.15),
    "pusher": Task(_push, _beside_the_puck, _towards_the_puck, slice(2, 4), 0.1),
    "barge": Task(_tow, _moored, lambda x: -0.2 * x[..., :2], slice(2, 4), 0.1),
}
UNSEEN = "barge"
"""No model was trained on it until every rule of the certificate and of this benchmark had been fixed."""
