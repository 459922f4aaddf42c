"""Reading a stored data set of episodes, and encoding its observations."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from latentcert.readers.datasets.base import Column, Dataset
from latentcert.readers.datasets.formats import open_dataset
from latentcert.schema.base import Array
from latentcert.schema.errors import InputError
from latentcert.sources.calling import with_tensors
from latentcert.sources.episodes.encoding import encoded
from latentcert.sources.episodes.framing import Framing, Ragged
from latentcert.sources.episodes.values import discrete_actions
from latentcert.sources.observations import TIMINGS, Timing
from latentcert.work.folders import user_path
from latentcert.work.progress import progress

_BATCH_BYTES, _LARGEST_BATCH = 2**24, 256
_WIDEST = 4_096

Keys = str | Sequence[str]


def read_episodes(
    path: str | os.PathLike[str],
    *,
    observation: Keys,
    action: Keys,
    state: Keys | None = None,
    encoder: Callable[[Any], Any] | None = None,
    action_timing: Timing = "from",
) -> tuple[pl.DataFrame, Any]:
    """The table and the representations of a Minari folder, an HDF5 file or a LeRobot folder, for `certify_*`.

    Args:
        observation: A key of the data set, such as "obs/object". A list of keys is joined into one vector.
        action: Likewise.
        state: Likewise.
        encoder: From a batch of observations (n, ...) to their representations (n, ...). By default they are their own.
        action_timing: Where each frame has an action, whether it is taken "from" that frame or led "to" it.
    """
    if action_timing not in ("from", "to"):
        raise InputError(f"action_timing is {action_timing!r}. {TIMINGS}")
    with open_dataset(user_path(path)) as dataset:
        seen = _column(dataset, observation, streamed=encoder is not None)
        framing = Framing(pl.Series(dataset.episodes), seen.counts, seen.counts)
        actions, states = _whole(dataset, action, "action"), None if state is None else _whole(dataset, state, "state")
        table, _ = framing.table(actions, states, action_timing)
        encode = (
            with_tensors(encoder, None)
            if encoder
            else lambda batch: batch.reshape(len(batch), *batch.shape[1:] or (1,))
        )
        latents = encoded(encode, _batches(dataset, seen, observation, "Encoding"))
    numbers = table["episode"].cast(pl.Int64, strict=False)
    return table if numbers.has_nulls() else table.with_columns(numbers), latents


def _column(dataset: Dataset, keys: Keys, streamed: bool = False) -> Column:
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
        return np.hstack([column.read(episode, rows).reshape(rows.stop - rows.start, -1) for column in columns])

    return Column(first.counts, read)


def _batches(dataset: Dataset, column: Column, keys: Keys, label: str) -> Iterator[Array]:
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


def _whole(dataset: Dataset, keys: Keys, role: str) -> Ragged:
    column, parts = _column(dataset, keys), []
    for batch in _batches(dataset, column, keys, f"Reading each {role}"):
        if batch[:1].size > _WIDEST:
            raise InputError(
                f"{dataset.name}: {keys!r} has shape {batch.shape[1:]} in each row, and the limit for the {role} is "
                f"{_WIDEST:,} numbers. Name a key that holds it as a few numbers or a label."
            )
        parts.append(batch)
    values = np.concatenate(parts)
    if role == "action" and column.discrete:
        values = discrete_actions(values)
    return Ragged(values, column.counts, f"{dataset.name}: {keys!r}", f"{len(values):,} rows")
