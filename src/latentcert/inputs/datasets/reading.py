"""Reading a stored data set as a table of observations and its representations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, row_blocks
from latentcert.errors import InputError, listed
from latentcert.inputs.calling import with_tensors
from latentcert.inputs.datasets.log import Field, Log
from latentcert.inputs.datasets.opening import open_dataset
from latentcert.inputs.datasets.tabling import Choices, make_table
from latentcert.inputs.description import describe_table
from latentcert.inputs.episodes.ends import Jumps
from latentcert.inputs.episodes.playing import encoded, encodings
from latentcert.inputs.in_memory import spooled
from latentcert.inputs.observations import TIMING_ADVICE, Timing
from latentcert.workers.progress import tell

Keys = str | Sequence[str]


def read_episodes(
    path: Any,
    *,
    observation: Keys,
    action: Keys,
    state: Keys | None = None,
    reward: str | None = None,
    encoder: Callable[[Any], Any] | None = None,
    action_timing: Timing | None = None,
    reward_timing: Timing | None = None,
    ends: Keys | None = None,
    episodes: Sequence[int | str] | None = None,
    jumps: Jumps = "cut",
    progress: bool = True,
) -> tuple[pl.DataFrame, Any]:
    """Read a stored data set as the table and representations that `certify_*` take, and say what was understood.

    Args:
        path: An HDF5 or .npz file, or a folder of those; a zarr store; a Minari or LeRobot folder; or a saved
            TensorDict or replay buffer. Or, in memory, a TensorDict, a dictionary of arrays, or a list of those.
        observation: A key of the data set, such as "obs/object". A list of keys is joined into one vector.
        action: The key, or keys, of the actions.
        state: The key, or keys, of the true state, if the data set has one.
        reward: The key of the rewards. The table then has `reward` and, if the data set flags endings, `terminated`.
        encoder: From a batch of observations (n, ...) to their representations (n, ...). By default they are their own.
        action_timing: Where each frame has an action, whether it is taken "from" that frame or led "to" it. By
            default "from", unless every episode's first action is a filler.
        reward_timing: The same, for the rewards. By default as the actions, unless they plainly came with their frames.
        ends: The key, or keys, that say where episodes end: flags, ids, a counter, lengths or ends. No other key, and
            no jump in the data, then ends one. An empty list makes each recording one episode.
        episodes: The names or numbers of the episodes to read. By default, all.
        jumps: "keep" ends no episode at a reset that only the data shows, nor at a gap in a clock, and leaves
            out no filler. That holds in `certify_*` too.
        progress: Whether to show progress and what was understood, on standard error.
    """
    if action_timing not in (None, "from", "to"):
        raise InputError(f"action_timing is {action_timing!r}. {TIMING_ADVICE}")
    if reward_timing not in (None, "from", "to") or (reward_timing and reward is None):
        raise InputError(f'reward_timing is {reward_timing!r}. Give "from" or "to", and the key of the rewards.')
    if jumps not in ("cut", "keep"):
        raise InputError(f'jumps is {jumps!r}. Give "cut" or "keep".')
    seen, taken = _as_keys(observation, "observation"), _as_keys(action, "action")
    only, cuts = [] if episodes is None else [str(each) for each in np.atleast_1d(episodes)], jumps == "cut"
    if episodes is not None and not only:
        raise InputError("episodes names none. Give their names or numbers, or leave it out.")
    marking = None if ends is None else [] if isinstance(ends, list | tuple) and not ends else _as_keys(ends, "ends")
    choices = Choices(cuts, cuts and ends is None, reward_timing)
    with open_dataset(path, seen[0], taken[0], only) as dataset:
        frames = Field.of(dataset, seen, streamed=encoder is not None)
        truth = None if state is None else Field.of(dataset, _as_keys(state, "state"))
        log = Log(dataset, frames, truth, taken, action_timing, marking, cuts)
        if only:
            log.pick(only)
        rewards = None if reward is None else log.per_step(_as_keys(reward, "reward"), "reward")
        if rewards is not None and reward_timing == "to" and not rewards.each_frame:
            raise InputError(f'{rewards.name} has one reward between each two frames. Leave reward_timing="to" out.')
        states = None if truth is None else np.concatenate(list(log.batches(truth, "Reading each state", progress)))
        # A state of numbers settles the table, so that any fault is named before the long work of encoding.
        has_numbers = states is not None and states.dtype.kind in ("iufb" if states.ndim > 1 else "f")
        settled = make_table(log, states, rewards, None, choices) if has_numbers else None
        encode = partial(encodings, with_tensors(encoder, None) if encoder else _as_own_representation)
        latents = encoded(encode, log.batches(frames, "Encoding", progress), as_given=True)
        sites = latents if isinstance(latents, dict) else {"": latents}
        table, kept = settled or make_table(log, states, rewards, next(iter(sites.values())), choices)
    if progress:
        by = f" Its episodes end by {listed(log.marks.keys)}." if log.marks.keys else ""
        tell(" ".join([f"{dataset.name}: {dataset.layout}.{by}", *describe_table(table), *log.marks.notes]))
    sites = sites if kept.all() else {site: _rows_of(values, kept) for site, values in sites.items()}
    return table, sites if isinstance(latents, dict) else sites[""]


def _as_keys(keys: Keys, role: str) -> list[str]:
    """One key or several, as a list."""
    found = [keys] if isinstance(keys, str) else list(keys) if isinstance(keys, Sequence) else []
    if not found or not all(isinstance(key, str) for key in found):
        raise InputError(f'{role} is {keys!r:.60}. Give a key of the data set, such as "group/key", or a list of keys.')
    return [key.strip("/") for key in found]


def _as_own_representation(batch: Array) -> Array:
    """The encoder that changes nothing, but gives scalar observations a last axis."""
    return batch.reshape(len(batch), *batch.shape[1:] or (1,))


def _rows_of(values: Array, kept: Array) -> Array:
    """The kept rows of an array, on disk if they are many."""
    return spooled(values[block][kept[block]] for block in row_blocks(len(values), values[:1].size))
