"""Getting episodes from a stored data set or a Gymnasium environment, through a user's encoder."""

import copy
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError
from latentcert.inputs.arrays import read_arrays
from latentcert.inputs.calling import with_tensors
from latentcert.inputs.episodes.formats import Column, Dataset, open_dataset
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.inputs.episodes.values import as_numpy, discrete_actions
from latentcert.inputs.in_memory import Spool
from latentcert.inputs.observations import TIMING_ADVICE, Timing
from latentcert.workers.machine import user_path
from latentcert.workers.progress import progress

Keys = str | Sequence[str]

_BATCH_BYTES, _LARGEST_BATCH = 2**24, 256
_MOST_COMPONENTS = 4_096
_WIDEST_DEFAULT_STATE = 64


def read_episodes(
    path: str | os.PathLike[str],
    *,
    observation: Keys,
    action: Keys,
    state: Keys | None = None,
    encoder: Callable[[Any], Any] | None = None,
    action_timing: Timing = "from",
) -> tuple[pl.DataFrame, Any]:
    """Read a Minari folder, an HDF5 file or a LeRobot folder as the table and representations that `certify_*` take.

    Args:
        observation: A key of the data set, such as "obs/object". A list of keys is joined into one vector.
        action: The key, or keys, of the actions.
        state: The key, or keys, of the true state, if the data set has one.
        encoder: From a batch of observations (n, ...) to their representations (n, ...). By default they are their own.
        action_timing: Where each frame has an action, whether it is taken "from" that frame or led "to" it.
    """
    if action_timing not in ("from", "to"):
        raise InputError(f"action_timing is {action_timing!r}. {TIMING_ADVICE}")
    with open_dataset(user_path(path)) as dataset:
        seen = _column(dataset, observation, streamed=encoder is not None)
        framing = Framing(pl.Series(dataset.episodes), seen.counts, seen.counts)
        actions = _read_all(dataset, action, "action")
        states = None if state is None else _read_all(dataset, state, "state")
        table, _ = framing.table(actions, states, action_timing)
        encode = with_tensors(encoder, None) if encoder else _as_own_representation
        latents = _encoded(encode, _batches(dataset, seen, observation, "Encoding"))
    numbers = table["episode"].cast(pl.Int64, strict=False)
    return table if numbers.has_nulls() else table.with_columns(numbers), latents


def collect_forest(
    env: Any,
    encoder: Callable[[Array], Any],
    *,
    episodes: int = 100,
    steps: int = 20,
    policy: Callable[[Any], Any] | None = None,
    state: Callable[[Any], Any] | None = None,
    seed: int = 0,
) -> tuple[pl.DataFrame, Any]:
    """Play episodes, and return the observations and representations that `certify_closure` and `certify_rollout` take.

    Args:
        env: A Gymnasium environment.
        encoder: From one episode's stacked observations (n, ...) to their representations (n, ...). Dictionaries, and
            tuples of unlike parts, come as an array of n such objects.
        steps: The most actions in an episode. One that terminates earlier is kept as far as it went.
        policy: From an observation to an action. By default, actions are drawn at random.
        state: From an observation to the true state, a label or numbers. By default, the observation itself,
            unless it is an image, a dictionary or longer than 64 numbers.
    """
    if episodes < 1 or steps < 1:
        raise InputError(f"episodes is {episodes} and steps is {steps}. Give 1 or more of each.")
    if hasattr(env, "single_action_space"):
        raise InputError("This is a vector environment, which plays several at once. Give one, from gymnasium.make.")
    choices = _action_count(env.action_space)
    env.action_space.seed(stable_hash(seed, "actions") % 2**32)
    actions: list[Any] = []
    states: list[Any] = []
    lengths = []

    def played() -> Iterator[Array]:
        """Play each episode, record its actions, states and length, and yield its observations."""
        for episode in range(episodes):
            seen, own, taken = _play(env, stable_hash(seed, "episode", episode) % 2**32, steps, policy, state)
            is_plain = seen.ndim <= 2 and seen[:1].size <= _WIDEST_DEFAULT_STATE and seen.dtype != object
            states.extend(own if state is not None else seen.copy() if is_plain else ())
            actions.extend(taken)
            lengths.append(len(seen))
            yield seen

    def encode(seen: Array) -> Any:
        """Call the encoder, and add a hint to a `TypeError` that it raises."""
        try:
            return encoder(seen)
        except TypeError as error:
            error.add_note("The encoder gets a NumPy array. Wrap a torch module: lambda x: module(torch.as_tensor(x)).")
            raise

    latents, values = _encoded(encode, played()), as_numpy(actions, "the actions")
    if choices is not None:
        values = discrete_actions(values, choices)
    elif hasattr(env.action_space, "low"):
        values = values.reshape(len(values), -1)
    framing = Framing.of_lengths(np.array(lengths), flat=True)
    true = Ragged.of_values(states, "the states", True) if states else None
    return framing.table(Ragged.of(values, "the actions", True), true, None)[0], latents


def _encoded(encoder: Callable[[Array], Any], batches: Iterable[Array]) -> Array | dict[str, Array]:
    """Run an encoder on every batch and join its results: one array, or a dictionary if it returns several sites."""
    with ExitStack() as stack:
        spools: dict[str, Spool] = defaultdict(lambda: Spool(stack))
        first = None
        for batch in batches:
            count, sites = len(batch), read_arrays(encoder(batch), "the encoder's result")
            shapes = {site: stored.values.shape for site, stored in sites.items()}
            first = first or shapes
            for site, shape in shapes.items():
                if len(shape) < 2 or shape[0] != count or sites[site].values.dtype.kind != "f":
                    raise InputError(
                        f"The encoder returned shape {shape} for {count} observations. Return one row of numbers each."
                    )
                if shapes.keys() != first.keys() or shape[1:] != first[site][1:]:
                    raise InputError(f"The encoder returned {shapes}, and earlier {first}. Return rows of one shape.")
                spools[site].add(sites[site].values)
        arrays = {site: spool.array() for site, spool in spools.items()}
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))


def _as_own_representation(batch: Array) -> Array:
    """The encoder that changes nothing, but gives scalar observations a last axis."""
    return batch.reshape(len(batch), *batch.shape[1:] or (1,))


def _column(dataset: Dataset, keys: Keys, streamed: bool = False) -> Column:
    """Open one key of a data set for reading, or several keys of equal length joined into one vector."""
    if isinstance(keys, str):
        return dataset.column(keys, streamed)
    first, *others = columns = [dataset.column(key, streamed) for key in keys or [""]]
    for key, other in zip(keys[1:], others, strict=True):
        if len(unequal := np.flatnonzero(other.counts != first.counts)):
            raise InputError(
                f'{dataset.name}, episode {dataset.episodes[unequal[0]]}: "{keys[0]}" has {first.counts[unequal[0]]} '
                f'rows and "{key}" has {other.counts[unequal[0]]}. Join only keys of equal length.'
            )

    def read(episode: int, rows: slice) -> Array:
        """Read some rows of one episode from every key, side by side."""
        return np.hstack([column.read(episode, rows).reshape(rows.stop - rows.start, -1) for column in columns])

    return Column(first.counts, read)


def _batches(dataset: Dataset, column: Column, keys: Keys, label: str) -> Iterator[Array]:
    """Yield a column's rows in batches of bounded size, episode by episode, under a progress bar."""
    if not column.counts.any():
        raise InputError(f"{dataset.name} has no rows of {keys!r}. Check that it was written to its end.")
    first = column.read(int(np.argmax(column.counts > 0)), slice(0, 1))
    size = int(np.clip(_BATCH_BYTES // max(first.nbytes, 1), 1, _LARGEST_BATCH))
    pieces = [
        (e, slice(at, min(at + size, n))) for e, n in enumerate(column.counts.tolist()) for at in range(0, n, size)
    ]
    with progress(label, len(pieces), True) as advance:
        for episode, rows in pieces:
            if (batch := column.read(episode, rows)).shape[1:] != first.shape[1:]:
                raise InputError(
                    f"{dataset.name}, episode {dataset.episodes[episode]}, from step {rows.start}: the rows of "
                    f"{keys!r} have shape {batch.shape[1:]}, and earlier ones {first.shape[1:]}. Give all one shape."
                )
            yield batch
            advance()


def _read_all(dataset: Dataset, keys: Keys, role: str) -> Ragged:
    """Read the actions or the states of a data set whole. Refuses a key that is too wide to be either."""
    column, parts = _column(dataset, keys), []
    for batch in _batches(dataset, column, keys, f"Reading each {role}"):
        if batch[:1].size > _MOST_COMPONENTS:
            raise InputError(
                f"{dataset.name}: {keys!r} has shape {batch.shape[1:]} in each row, and the limit for the {role} is "
                f"{_MOST_COMPONENTS:,} numbers. Name a key that holds it as a few numbers or a label."
            )
        parts.append(batch)
    values = np.concatenate(parts)
    if role == "action" and column.discrete:
        values = discrete_actions(values)
    return Ragged(values, column.counts, f"{dataset.name}: {keys!r}", f"{len(values):,} rows")


def _action_count(space: Any) -> int | None:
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


def _play(
    env: Any, seed: int, steps: int, policy: Callable[[Any], Any] | None, state: Callable[[Any], Any] | None
) -> tuple[Array, list[Array], list[Array]]:
    """Play one episode of at most `steps` actions, and return its observations, states and actions."""
    observation, _ = env.reset(seed=seed)
    actions: list[Array] = []
    seen, states, over = [], [], False
    while True:
        # Copies, because an environment or a policy may write each value into the same array or dictionary.
        seen.append(copy.deepcopy(observation))
        if state is not None:
            states.append(as_numpy(_boxed(state(observation)), "the state").copy())
        if over or len(actions) == steps:
            return _stacked(seen), states, actions
        action = policy(observation) if policy else env.action_space.sample()
        actions.append(as_numpy(_boxed(action), "the action").copy())
        observation, _, terminated, truncated, _ = env.step(action)
        over = terminated or truncated


def _boxed(value: Any) -> Any:
    """Wrap a string in an array, so that it is read as a label and not as a path. Other values pass unchanged."""
    return np.array(value) if isinstance(value, str) else value


def _stacked(seen: list[Any]) -> Array:
    """Stack an episode's observations into one array, which holds objects if their parts differ in shape."""
    try:
        return np.stack([np.asarray(observation) for observation in seen])
    except ValueError:
        return np.fromiter(seen, object, len(seen))
