"""Settling where episodes really end, by the data: padding, gaps in a clock, and resets that nothing marks."""

from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from latentcert.checks.arrays import LARGEST_VALUE, Array, Rows, row_blocks
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.errors import InputError, listed
from latentcert.inputs.clocks import clock_breaks
from latentcert.inputs.episodes.jumps import Resets, find_resets
from latentcert.inputs.episodes.order import refuse_contradicted, refuse_turns
from latentcert.inputs.episodes.steps import MOST_VARIABLES
from latentcert.inputs.fingerprints import mixed, row_keys
from latentcert.inputs.forest import REWARD, leaves, roots_and_depths, subforest
from latentcert.inputs.observations import FEW_GROUPS, LOGGED_TIMING, Observations, describe_cuts
from latentcert.inputs.splits import assign_splits

Jumps = Literal["cut", "keep"]
"""Whether episodes are cut where only the data shows an end."""
JUMP = "a jump that no action explains"
ACTIONS = pl.selectors.matches("^action(_.*)?$")
OF_STEPS = ACTIONS | pl.selectors.by_name(REWARD, require_all=False)
"""The columns that are null at a root."""

_KEEP = 'If that is how the world behaves, set jumps="keep".'


def with_true_ends(observations: Observations, latents: Rows, seed: int, shares: list[int]) -> Observations:
    """Leave out padding, and cut the episodes at gaps and resets. `latents` has a row for each row as it was given.

    Trees are left as they are.
    """
    if observations.branches or observations.rows.height < 3:
        return observations
    observations = _without_padding(observations, latents)
    if observations.clock is not None:
        name, times = observations.clock
        order, first = _in_time_order(observations)
        restarts = clock_breaks(times[observations.places[order]], first)[0]
        observations = _cut(observations, order[restarts], f"a restart of {name}", True, seed, shares)
        order, first = _in_time_order(observations)
        gaps = clock_breaks(times[observations.places[order]], first)[1]
        observations = _cut(observations, order[gaps], f"a gap in {name}", False, seed, shares)
    order, first = _in_time_order(observations)
    states = observations.rows.select(observations.variables)
    labels, actions = None, _action_codes(observations.rows)[order]
    if (numbers := _numbers(observations)) is not None:
        values = numbers[order]
        refuse_turns(observations.name, values, actions)
    else:
        values = sketch(Rows(latents.array, latents.index[observations.places[order]]))
        labels = _label_codes(states)[order] if states.width else None
    found = search(values, labels, actions, first)
    if found.doubt:
        ids = observations.rows["id"].gather(order[found.rows]).to_list()
        raise InputError(
            f"{observations.name} may hold episodes that run together. {len(ids):,} steps jump to where episodes "
            f"start, on the way to the frames {listed(ids)}, but {found.doubt}. If they are resets, start an episode "
            f"at each. {_KEEP}"
        )
    return _cut(observations, order[found.rows], JUMP, True, seed, shares)


def refuse_wrong_timing(observations: Observations) -> None:
    """Refuse an `action_timing` that the state's numbers contradict. `read_episodes` has checked its own."""
    timing = None if LOGGED_TIMING in observations.used else observations.timing
    if timing is None or observations.branches or (numbers := _numbers(observations)) is None:
        return
    order, first = _in_time_order(observations)
    own = _action_codes(observations.rows)[order]
    # The other timing's action is that of the next step or of the last, which one step of each episode lacks.
    back = -1 if timing == "from" else 1
    other = np.roll(own, back, axis=0)
    taken, led = (own, other) if timing == "from" else (other, own)
    refuse_contradicted(observations.name, timing, numbers[order], taken, led, first | np.roll(first, back))


def _numbers(observations: Observations) -> Array | None:
    """Some of the state's variables that are numbers, or None if it has none."""
    names = [name for name in observations.variables if observations.rows[name].dtype != pl.String]
    chosen = [names[index] for index in evenly_spaced(len(names), 4 * MOST_VARIABLES)]
    return observations.rows.select(chosen).to_numpy() if names else None


def search(values: Array, labels: Array | None, actions: Array, first: Array) -> Resets:
    """Find a log's resets, as `find_resets` does. Where the state is only `labels`, `values` are representations.

    Those are on trial, so their jumps count only if the labels do something there that they rarely do. Labels have no
    distance to tell a reset from the world's noise, so the jumps must also keep a schedule.
    """
    found = find_resets(values, actions, first, scheduled_only=labels is not None)
    if labels is None or not len(found.rows):
        return found
    steps = pl.DataFrame({"from": np.roll(labels, 1), "by": actions if actions.ndim == 1 else 0 * labels, "to": labels})
    share = steps.select(pl.len().over("from", "by", "to") / pl.len().over("from", "by")).to_series().to_numpy()
    is_rare = share < np.quantile(share[~first], 0.5) / 2
    return found if is_rare[found.rows].mean() > 0.5 else Resets()


def sketch(latents: Array | Rows) -> Array:
    """Representations as a few columns, by sums with random signs, which keep distances. What is not finite is 0."""
    width = int(np.prod(latents.shape[1:]))
    signs, edges = stream(0, "sketch").choice([-1, 1], width).astype(np.float32), evenly_spaced(width, MOST_VARIABLES)
    with np.errstate(all="ignore"):
        blocks = (latents[block].reshape(-1, width) * signs for block in row_blocks(len(latents), width))
        sums = np.concatenate([np.add.reduceat(block, edges, axis=1) for block in blocks])
    return np.nan_to_num(sums, copy=False, posinf=0, neginf=0)


def as_codes(actions: Array) -> Array:
    """Actions or states as `find_resets` takes them: a whole number for each label, or rows of finite numbers."""
    if actions.dtype.kind not in "iufb" or (actions.ndim == 1 and actions.dtype.kind != "f"):
        return np.unique(actions.reshape(len(actions), -1)[:, 0], return_inverse=True)[1]
    numbers = np.nan_to_num(actions.reshape(len(actions), -1).astype(np.float64), posinf=0, neginf=0)
    return np.clip(numbers, -LARGEST_VALUE, LARGEST_VALUE)


def _action_codes(rows: pl.DataFrame) -> Array:
    """The action that led to each row of a table, as `find_resets` takes them."""
    if "action" in rows.columns:
        return rows["action"].rank("dense").fill_null(0).to_numpy().astype(np.int64)
    return as_codes(rows.select(ACTIONS).to_numpy())


def _label_codes(states: pl.DataFrame) -> Array:
    """A whole number for each row's state, which is the same only for the same state."""
    return states.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy().astype(np.int64)


def _in_time_order(observations: Observations) -> tuple[Array, Array]:
    """The rows, episode by episode and in time order, and which of those start an episode."""
    roots, depths = roots_and_depths(observations.rows["parent"].to_numpy())
    order = np.lexsort((depths, roots))
    return order, depths[order] == 0


def _without_padding(observations: Observations, latents: Rows) -> Observations:
    """Leave out the rows that fill episodes up to one length: blank frames, or copies of the last real one.

    Under a single action, such a tail stands still as the log never does elsewhere.
    """
    order, first = _in_time_order(observations)
    episodes, rows = int(first.sum()), observations.rows
    if episodes < 2 or len(order) % episodes or len(order) < 3 * episodes or not first[:: len(order) // episodes].all():
        return observations
    grid = order.reshape(episodes, -1)

    def frames(at: Array) -> Rows:
        """The representations of these rows."""
        return Rows(latents.array, latents.index[observations.places[at.ravel()]])

    if not (row_keys(frames(grid[:, -1])) == row_keys(frames(grid[:, -2]))).any():
        return observations
    states = _label_codes(rows.select(observations.variables)) if observations.variables else 0 * order
    actions = row_keys(_action_codes(rows).reshape(len(order), -1))[grid]
    keys = mixed(row_keys(frames(grid)).reshape(grid.shape) + states[grid].astype(np.uint64))
    still = np.c_[np.zeros(episodes, bool), keys[:, 1:] == keys[:, :-1]]
    # The first step of a tail may have the last real action.
    held = still & np.c_[actions[:, :-1] == actions[:, -1:], np.ones(episodes, bool)]
    tail = np.logical_and.accumulate(held[:, ::-1], axis=1)[:, ::-1]
    tail[:, :-1] |= still[:, :-1] & tail[:, 1:]
    tailed, last = tail.any(axis=1), frames(grid[:, -1])[:].reshape(episodes, -1)
    if (still & ~tail).sum() > tail.sum() / 10 or tail.sum() < 3:
        return observations
    is_blank = (last == (last[:, :1] if last.shape[1] > 1 else 0)).all(axis=1)
    blank = np.logical_and.accumulate((keys == keys[:, -1:])[:, ::-1], axis=1)[:, ::-1] & is_blank[:, None]
    ends, counts = np.unique(keys[tailed, -1], return_counts=True)
    moved = mixed(keys[:, :-1] + actions[:, 1:])[~still[:, 1:]]
    # A frame in which several episodes rest, under an action that never moves it, is a place where the world stops.
    rests = np.isin(keys[:, -1], ends[counts > 1]) & ~np.isin(mixed(keys[:, -1] + actions[:, -1]), moved)
    if is_blank[tailed].mean() > 0.5 and not np.isin(keys[~blank], keys[is_blank, -1]).any():
        padding, what = blank, "are blank"
    elif rests[tailed].mean() < 0.5:
        padding, what = tail, "repeat the last frame, under one action"
    else:
        return observations
    padding[:, 0] = False
    change = (
        f"{padding.sum():,} rows at the end of {padding.any(axis=1).sum():,} episodes {what}, and were left out as "
        f"padding. {_KEEP}"
    )
    return replace(kept_rows(observations, rows, np.sort(grid[~padding])), changes=[*observations.changes, change])


def _cut(
    observations: Observations, starts: Array, cause: str, independent: bool, seed: int, shares: list[int]
) -> Observations:
    """Start a new episode at each of these rows. A frame that is left with no step is left out.

    A new episode stays in its group and split, unless there were too few groups to deal. An `independent` one is a unit
    of its own.
    """
    if not len(starts):
        return observations
    rows, is_cut = observations.rows, pl.Series(np.isin(np.arange(observations.rows.height), starts))
    before = rows["parent"].to_numpy()
    parent = np.where(is_cut.to_numpy(), -1, before)
    roots = roots_and_depths(parent)[0]
    trees = rows["id"].gather(roots).zip_with(is_cut.gather(roots), observations.trees)
    rows = rows.with_columns(*(column.set(is_cut, None) for column in rows.select(OF_STEPS)), parent=parent)
    own = {"group", "unit"} & set(observations.used)
    if rows["group"].n_unique() < FEW_GROUPS and not own and "split" not in observations.used:
        rows = rows.with_columns(group=trees, unit=trees, split=assign_splits(trees, None, seed, shares))
    elif independent and not own:
        rows = rows.with_columns(unit=trees)
    alone = (parent < 0) & leaves(parent) & ~((before < 0) & leaves(before))
    causes = pl.repeat(cause, len(starts), eager=True)
    change = describe_cuts(causes, rows["id"].gather(starts))[0] + f" {_KEEP}"
    changed = replace(observations, trees=trees, changes=[*observations.changes, change])
    return kept_rows(changed, rows, np.flatnonzero(~alone))


def kept_rows(observations: Observations, rows: pl.DataFrame, kept: Array) -> Observations:
    """The observations cut down to the rows `kept`, whose table is taken from `rows`."""
    return replace(
        observations,
        rows=subforest(rows, kept),
        places=observations.places[kept],
        trees=observations.trees.gather(kept),
    )
