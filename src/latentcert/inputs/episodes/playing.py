"""Playing a Gymnasium environment, and encoding what it shows."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError
from latentcert.inputs.answers import Call
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.calling import seeded, takes
from latentcert.inputs.episodes.values import as_numpy, discrete_actions
from latentcert.inputs.episodes.variables import by_variable
from latentcert.inputs.in_memory import Spool
from latentcert.inputs.loading import new_token

_WIDEST_DEFAULT_STATE = 64
_FINAL_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")


@dataclass
class Walk:
    """What an environment showed along some steps. All are copies, since it may write each into the same array."""

    seen: list[Any] = field(default_factory=list)
    states: list[Any] = field(default_factory=list)
    """One for each observation, or none if there is no state."""
    actions: list[Any] = field(default_factory=list)
    over: bool = False
    """Whether the episode ended at the last observation."""
    rewards: list[float] = field(default_factory=list)
    """One for each action. It is NaN where the environment gave no single number."""
    terminated: bool = False
    """Whether the world itself ended the episode there, and not a time limit."""

    def __len__(self) -> int:
        """The number of observations."""
        return len(self.seen)

    def until(self, steps: int) -> "Walk":
        """A new walk with the first few steps of this one."""
        whole, frames = steps >= len(self.actions), steps + 1
        lists = self.seen[:frames], self.states[:frames], self.actions[:steps]
        return Walk(*lists, whole and self.over, self.rewards[:steps], whole and self.terminated)


@dataclass(frozen=True)
class Log:
    """Played episodes end to end, in the form of flat arrays."""

    latents: Array | dict[str, Array]
    actions: Array
    states: Any
    """A list with one for each frame, a dictionary of such lists, or None."""
    lengths: Array
    like: Any
    """What the encoder first returned, whose type a model of the user's expects."""
    rewards: Array | None
    """One for each action. None unless the environment gave a finite number for every one."""
    terminated: Array
    """For each episode, whether the world itself ended it."""


@dataclass(frozen=True)
class SharedEnvironment:
    """A user's environment in which several models are judged, with the `token` and `shared` of their simulators."""

    env: Any
    token: str
    shared: dict[str, Any] | None


@dataclass(frozen=True)
class Simulator:
    """A user's environment, with the means to encode its observations, tell their state and choose actions."""

    env: Any
    encoder: Callable[..., Any]
    state: Callable[[Any], Any] | None
    policy: Callable[[Any], Any] | None
    steps: int
    """The most actions in an episode."""
    token: str = field(default_factory=new_token)
    """Code has no content to hash, so results in this environment are shared only among those who have this."""
    shared: dict[str, Any] | None = None
    """Where several models have one encoder: what was played for the first of them."""

    def __post_init__(self) -> None:
        if hasattr(self.env, "single_action_space"):
            raise InputError(
                "This is a vector environment, which plays several at once. Give one, from gymnasium.make."
            )
        if not all(hasattr(self.env, name) for name in ("reset", "step", "action_space")):
            raise InputError(f"The environment is a {type(self.env).__name__}. Give one from gymnasium.make.")
        action_count(self.env.action_space)

    def play(self, episodes: int, seed: int) -> Log:
        """Play and encode episodes, each from a seed of its own."""
        if episodes < 1 or self.steps < 1:
            raise InputError(f"episodes is {episodes} and steps is {self.steps}. Give 1 or more of each.")
        self.env.action_space.seed(stable_hash(seed, "actions") % 2**32)
        every, lengths, ended, results = Walk(), [], [], list[Any]()

        def played() -> Iterator[Walk]:
            """Play each episode, record its actions, states and length, and yield it."""
            for episode in range(episodes):
                walk = self.episode(stable_hash(seed, "episode", episode) % 2**32, self.steps, self.env.action_space)
                every.states += walk.states
                every.actions += walk.actions
                every.rewards += walk.rewards
                lengths.append(len(walk.seen))
                ended.append(walk.terminated)
                yield walk

        def encode(walk: Walk) -> Any:
            """Encode an episode, and remember the first result."""
            results[1:] = []
            results.append(self.encode(walk))
            return results[-1]

        latents, states = encoded(encode, played(), as_given=True), by_variable(every.states, "the states")
        rewards = np.array(every.rewards) if np.isfinite(every.rewards).all() else None
        actions = self.as_logged(every.actions)
        return Log(latents, actions, states or None, np.array(lengths), results[0], rewards, np.array(ended))

    def episode(self, seed: int, steps: int, space: Any) -> Walk:
        """Play one episode of at most `steps` actions, which are the policy's or else drawn from `space`."""
        walk = Walk()
        observation, _ = self.env.reset(seed=seed)
        self.note(walk, observation)
        while not walk.over and len(walk.actions) < steps:
            observation = self.step(
                self.env, walk, _chosen(self.policy(observation), space) if self.policy else space.sample()
            )
        return walk

    def random_episode(self, seed: int) -> Walk:
        """Play the one whole episode that this seed stands for, whatever was played before."""
        space = copy.deepcopy(self.env.action_space)
        space.seed(stable_hash(seed, "actions") % 2**32)
        with seeded(seed):
            return self.episode(seed, self.steps, space)

    def step(self, env: Any, walk: Walk, action: Any) -> Any:
        """Take an action in this environment or a copy of it, add the step to the walk, and return the observation."""
        walk.actions.append(_copied(action))
        observation, reward, terminated, truncated, info = env.step(action)
        walk.over, walk.terminated = bool(terminated or truncated), bool(terminated)
        if walk.over and isinstance(info, Mapping):
            # An environment that resets within its last step returns the next episode's first observation.
            observation = next((info[key] for key in _FINAL_OBSERVATION if info.get(key) is not None), observation)
        walk.rewards.append(_reward(reward))
        self.note(walk, observation)
        return observation

    def note(self, walk: Walk, observation: Any) -> None:
        """Add an observation and its state to a walk. Without a `state`, a few plain numbers are their own."""
        walk.seen.append(copy.deepcopy(observation))
        if self.state is not None:
            state = self.state(observation)
            named = isinstance(state, Mapping)
            walk.states.append({key: _as_array(v) for key, v in state.items()} if named else _as_array(state))
        elif (own := stacked(walk.seen[-1:])).ndim <= 2 and own.size <= _WIDEST_DEFAULT_STATE and own.dtype != object:
            walk.states.append(own[0])

    @cached_property
    def shows_actions(self) -> bool:
        """Whether the encoder is also given the actions between the observations."""
        return takes(self.encoder, 1, "actions")

    def encode(self, walk: Walk) -> Any:
        """Call the encoder on a walk's observations, and on the actions between them if it takes those."""
        if not self.shows_actions:
            return encodings(self.encoder, stacked(walk.seen))
        actions = walk.actions or [copy.deepcopy(self.env.action_space).sample()]
        example = self.as_logged(actions)
        # A label that was joined from several reaches the encoder in its parts, as it does the model.
        if example.dtype.kind == "U" and action_count(self.env.action_space):
            example = np.reshape([as_numpy(action, "the action") for action in actions], (len(actions), -1))
        return encodings(self.encoder, stacked(walk.seen), actions=example[: len(walk.actions)])

    def as_logged(self, actions: list[Any]) -> Array:
        """Actions as one array: of labels if the declared space is discrete, and else with an axis of components."""
        values = as_numpy([as_numpy(_boxed(action), "the action") for action in actions], "the actions")
        if (choices := action_count(self.env.action_space)) is not None:
            return discrete_actions(values, choices)
        shape = getattr(self.env.action_space, "shape", None) or (-1,)
        if not hasattr(self.env.action_space, "low"):
            return values
        return values.reshape(len(values), *(shape if math.prod(shape) == values[:1].size else (-1,)))


def encodings(encoder: Callable[..., Any], observations: Array, **more: Array) -> Any:
    """Call a user's encoder, and check that it returns a row for each observation."""
    return Call("encoder", encoder, observations=observations, **more).encodings(len(observations))


def encoded(
    encoder: Callable[[Any], Any], batches: Iterable[Array | Walk], as_given: bool = False
) -> Array | dict[str, Array]:
    """Run an encoder on every batch and join its results: one array, or a dictionary if it returns several sites.

    They are floats of at least 32 bits or, with `as_given`, of the encoder's own type.
    """
    with ExitStack() as stack:
        spools: dict[str, Spool] = defaultdict(lambda: Spool(stack))
        first, types = None, dict[str, Any]()
        for batch in batches:
            sites = read_arrays(encoder(batch), "the encoder's result")
            shapes = {site: stored.values.shape for site, stored in sites.items()}
            first = first or shapes
            for site, shape in shapes.items():
                if shapes.keys() != first.keys() or shape[1:] != first[site][1:]:
                    raise InputError(f"The encoder returned {shapes}, and earlier {first}. Return rows of one shape.")
                values, own = sites[site].values, sites[site].given_as if as_given else None
                if (earlier := types.setdefault(site, own)) is not None and str(earlier) != str(own):
                    raise InputError(
                        f"The encoder returned {own or values.dtype}, and earlier {earlier}. Return one type."
                    )
                spools[site].add(values if earlier is None else values.astype(earlier))
        arrays = {site: spool.array() for site, spool in spools.items()}
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))


def action_count(space: Any) -> int | None:
    """How many actions a discrete space has, or None for a continuous one.

    Spaces are known by their fields, so that Gym's serve as well as Gymnasium's.
    """
    if hasattr(space, "nvec"):
        return math.prod(np.ravel(space.nvec).tolist())
    if hasattr(space, "n"):
        return 2 ** math.prod(space.shape) if getattr(space, "shape", ()) else 1
    parts = getattr(space, "spaces", None)
    if parts is None:
        return None
    if isinstance(parts, dict) or len({part.shape for part in parts}) > 1 or parts[0].shape is None:
        raise InputError(
            f"The actions are a {type(space).__name__} of unlike parts. Wrap the environment so that it takes one "
            "array or one label, as gymnasium.wrappers.TransformAction can."
        )
    return math.prod(int(part.n) for part in parts) if all(hasattr(p, "n") and not p.shape for p in parts) else None


def _chosen(result: Any, space: Any) -> Any:
    """A policy's action. Many return a pair of it and their own state, as `predict` of Stable-Baselines3 does."""
    if not isinstance(result, tuple) or len(result) != 2:
        return result
    size = len(space.spaces) if hasattr(space, "spaces") else math.prod(getattr(space, "shape", None) or ())
    first = result[0]
    return first if (len(first) if isinstance(first, tuple) else math.prod(np.shape(first))) == size else result


def _reward(given: Any) -> float:
    """An environment's reward as a float, or NaN if it is no single number."""
    values = as_numpy(_boxed(given), "the reward")
    return float(values.item()) if values.size == 1 and values.dtype.kind in "iufb" else math.nan


def _copied(action: Any) -> Any:
    """A copy of an action. A tensor that has a gradient cannot be deep-copied."""
    return action.detach().clone() if hasattr(action, "detach") else copy.deepcopy(action)


def _as_array(value: Any) -> Array:
    """A copy of a state, or of one of its variables, as an array."""
    return as_numpy(_boxed(value), "the state").copy()


def _boxed(value: Any) -> Any:
    """Wrap a string in an array, so that it is read as a label and not as a path. Other values pass unchanged."""
    return np.array(value) if isinstance(value, str) else value


def stacked(seen: list[Any]) -> Array:
    """Stack an episode's observations into one array, which holds objects if their parts differ in shape."""
    try:
        return np.stack([np.asarray(observation) for observation in seen])
    except ValueError:
        return np.fromiter(seen, object, len(seen))
