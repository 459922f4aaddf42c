"""Getting episodes from a stored data set or a Gymnasium environment, through a user's encoder."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.calling import with_tensors
from latentcert.inputs.episodes.formats import Column, Dataset, open_dataset
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.inputs.episodes.playing import Simulator, encoded
from latentcert.inputs.episodes.values import discrete_actions
from latentcert.inputs.episodes.variables import Variables
from latentcert.inputs.observations import TIMING_ADVICE, Timing
from latentcert.workers.machine import user_path
from latentcert.workers.progress import progress

Keys = str | Sequence[str]

_BATCH_BYTES, _LARGEST_BATCH = 2**24, 256
_MOST_COMPONENTS = 4_096


def read_episodes(
    path: str | os.PathLike[str],
    *,
    observation: Keys,
    action: Keys,
    state: Keys | None = None,
    reward: str | None = None,
    encoder: Callable[[Any], Any] | None = None,
    action_timing: Timing = "from",
) -> tuple[pl.DataFrame, Any]:
    """Read a Minari folder, an HDF5 file or a LeRobot folder as the table and representations that `certify_*` take.

    Args:
        observation: A key of the data set, such as "obs/object". A list of keys is joined into one vector.
        action: The key, or keys, of the actions.
        state: The key, or keys, of the true state, if the data set has one.
        reward: The key of the rewards. The table then has `reward` and, if the data set flags endings, `terminated`.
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
        if reward is not None:
            ending = dataset.ending_key()
            ended = None if ending is None else _read_all(dataset, ending, "ending")
            table = table.with_columns(**framing.outcomes(_read_all(dataset, reward, "reward"), ended, action_timing))
        encode = with_tensors(encoder, None) if encoder else _as_own_representation
        latents = encoded(encode, _batches(dataset, seen, observation, "Encoding"))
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
        state: From an observation to the true state, a label, numbers, or a dictionary of those by name. By default,
            the observation itself, unless it is an image, a dictionary or longer than 64 numbers.
    """
    log = Simulator(env, encoder, state, policy, steps).play(episodes, seed)
    framing = Framing.of_lengths(log.lengths, flat=True)
    table, _ = framing.table(Ragged.of(log.actions, "the actions", True), None, None)
    states = {} if log.states is None else Variables.of(log.states, "the states", framing).named()
    rewards = None if log.rewards is None else Ragged.of(log.rewards, "the rewards", True)
    outcomes = framing.outcomes(rewards, Ragged.of(log.terminated, "the endings", True), None)
    return table.with_columns(**outcomes, **states), log.latents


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
