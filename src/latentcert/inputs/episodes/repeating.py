"""Making a simulator repeat itself: seeding its noise, and going back to a moment by a copy or by a replay."""

import copy
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Self

import numpy as np

from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError
from latentcert.inputs.calling import seeded
from latentcert.inputs.episodes.playing import Simulator, Walk
from latentcert.inputs.in_memory import comes_from

_TRIED_EPISODES = 10
_DESCRIPTIONS = ("spec", "_cached_spec", "_saved_kwargs", "observation_space", "action_space", "metadata")
"""Attributes that describe an environment or a wrapper. They take most of a copy's time, and no step changes them."""
_SEARCHED_OBJECTS, _SEARCHED_ITEMS = 2_000, 16
_PLAIN = (type(None), int, float, str, np.ndarray, np.generic, type, ModuleType, FunctionType)
"""Types that hold no generator of an environment's own."""
UNREPEATABLE = (
    "The simulator does not repeat: from the same seed and actions, it shows other observations, states or rewards. "
    "So it cannot be taken back to a start. Draw all its noise from self.np_random, call super().reset(seed=seed) in "
    "reset, and keep nothing from one episode to the next."
)


class Unfaithful(Exception):
    """A copy of the environment does not behave as the environment does."""


@dataclass(frozen=True)
class Rewinder:
    """Takes a simulator back to a moment of an episode, many times over."""

    simulator: Simulator
    copies: bool
    """Whether copies of the environment are faithful. If not, the episode is replayed from its seed."""
    is_noisy: bool

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        """Try some episodes, and refuse a simulator that its seed does not repeat."""
        copies, is_noisy = True, False
        with global_noise(0):
            for seed in range(_TRIED_EPISODES):
                actions = simulator.random_episode(seed).actions
                if not alike(replayed(simulator, seed, actions), replayed(simulator, seed, actions)):
                    raise InputError(UNREPEATABLE)
                lead, rest = actions[: len(actions) // 3], actions[len(actions) // 3 :]
                real, other = (cls(simulator, False, True)._branch(seed, lead, rest, noise) for noise in (0, 1))
                is_noisy |= not alike(real, other)
                try:
                    copies = copies and alike(cls(simulator, True, is_noisy)._branch(seed, lead, rest, 0), real)
                except Exception:
                    copies = False
        return cls(simulator, copies, is_noisy)

    def kept(self, seed: int, actions: list[Any]) -> Any:
        """A copy of the environment after these actions, or None if copies are not faithful."""
        return self.again(self.again(None, seed, actions), seed, actions) if self.copies else None

    def again(self, kept: Any, seed: int, actions: list[Any]) -> Any:
        """An environment that stands after these actions: a copy of the one `kept` there, or else the user's own."""
        if kept is not None:
            return copy.deepcopy(kept, {} if self.is_noisy else _descriptions(kept))
        seed_episode(self.simulator, seed)
        self.simulator.env.reset(seed=seed)
        for action in actions:
            self.simulator.env.step(copy.copy(action))
        return self.simulator.env

    def _branch(self, seed: int, lead: list[Any], rest: list[Any], noise: int) -> Walk:
        """What follows the actions `lead`, under this noise. The user's own environment is moved away meanwhile."""
        kept = self.kept(seed, lead)
        self.simulator.env.reset(seed=seed + 1)
        env = self.again(kept, seed, lead)
        reseed(env, noise)
        return walked(self.simulator, env, rest, Walk())


def _descriptions(env: Any) -> dict[int, Any]:
    """The objects that describe an environment and its wrappers, by their ids, for `deepcopy` to leave shared."""
    own = getattr(env, "__dict__", {})
    inner = _descriptions(own["env"]) if "env" in own else {}
    return inner | {id(own[name]): own[name] for name in _DESCRIPTIONS if name in own}


def seed_episode(simulator: Simulator, seed: int) -> None:
    """Seed what `reset(seed=...)` leaves alone: the global generators, and the space of actions."""
    reseed(None, seed)
    simulator.env.action_space.seed(seed)


def replayed(simulator: Simulator, seed: int, actions: list[Any]) -> Walk:
    """Reset the environment with this seed, and take these actions."""
    seed_episode(simulator, seed)
    walk = Walk()
    simulator.note(walk, simulator.env.reset(seed=seed)[0])
    return walked(simulator, simulator.env, actions, walk)


def walked(simulator: Simulator, env: Any, actions: list[Any], walk: Walk) -> Walk:
    """Take these actions in an environment, until its episode ends, and add the steps to the walk."""
    for action in actions:
        if not walk.over:
            simulator.step(env, walk, copy.copy(action))
    return walk


@contextmanager
def global_noise(seed: int) -> Iterator[None]:
    """Seed the global generators that an environment may draw from, and afterwards put them back as they were."""
    before = random.getstate()
    try:
        with seeded(seed % 2**32):
            random.seed(seed)
            yield
    finally:
        random.setstate(before)


def copy_of(env: Any) -> Any:
    """A deep copy of an environment. One that cannot be copied, for whatever reason, is `Unfaithful`."""
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise Unfaithful from error


def alike(one: Walk, other: Walk) -> bool:
    """Whether two walks show exactly the same observations, states and rewards, and end alike."""
    return one.over == other.over and all(
        _same(getattr(one, n), getattr(other, n)) for n in ("seen", "states", "rewards")
    )


def _same(one: Any, other: Any) -> bool:
    """Whether two arrays, or nested lists, tuples and dictionaries of them, hold the same values."""
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    one, other = np.asarray(one), np.asarray(other)
    return one.tobytes() == other.tobytes() or np.array_equal(one, other)


def reseed(env: Any, seed: int) -> None:
    """Give fresh noise to the global generators, and to every generator that an environment or its wrappers hold."""
    np.random.seed(seed)
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    for number, generator in enumerate(_generators(env)):
        own = stable_hash(seed, number) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(own)
        else:
            generator.manual_seed(own)


def _generators(env: Any) -> Iterator[Any]:
    """The random generators among an object's attributes, and theirs in turn, the nearest first."""
    queue, met = [env], {id(env)}
    for _, each in zip(range(_SEARCHED_OBJECTS), queue, strict=False):
        if isinstance(each, np.random.Generator | np.random.RandomState | random.Random) or comes_from(
            each, "torch", "Generator"
        ):
            yield each
            continue
        if isinstance(each, dict | list | tuple):
            inner = () if len(each) > _SEARCHED_ITEMS else each.values() if isinstance(each, dict) else each
        else:
            inner = getattr(each, "__dict__", {}).values()
        for value in inner:
            if not isinstance(value, _PLAIN) and id(value) not in met:
                met.add(id(value))
                queue.append(value)
