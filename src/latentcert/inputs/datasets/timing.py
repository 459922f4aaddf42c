"""Settling to which step a data set's actions, rewards and flags belong."""

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.errors import InputError
from latentcert.inputs.datasets.dataset import keys_called
from latentcert.inputs.datasets.log import Log, PerStep
from latentcert.inputs.episodes.ends import as_codes
from latentcert.inputs.episodes.order import favours_other_timing, refuse_contradicted, resets_come_late
from latentcert.inputs.episodes.steps import unexplained_share
from latentcert.inputs.observations import TIMING_ADVICE, Timing

_FEW_EPISODES = 5


def lasts_of(first: Array) -> Array:
    """Which frames end an episode, given those that start one."""
    return np.r_[first[1:], True]


def late_frames(log: Log, values: Array, rewards: PerStep | None) -> Array:
    """The frames that follow a last step's flag, if they are their episodes' last and the reset comes after them."""
    frames = np.flatnonzero(log.marks.follows_flag[log.rows] & ~log.is_next)
    if not len(frames) or not log.actions.each_frame or log.timing == "to":
        return frames[:0]
    paid = None if rewards is None or not rewards.each_frame else rewards.values
    for key in keys_called(log.dataset.keys, ("reward", "rewards")) if rewards is None else ():
        paid = log.marks.per_row(key) if paid is None else paid
    if paid is not None:
        is_number = paid.dtype.kind in "biuf" and paid.size == len(paid)
        paid = np.nan_to_num(paid.ravel()[log.rows]) != 0 if is_number else None
    opens = (log.marks.row[log.rows] == 0) & ~log.is_next
    follows = np.r_[False, np.where(log.is_next[1:], True, (np.diff(log.rows) == 1) & ~log.is_next[:-1])] & ~opens
    taken = as_codes(log.actions.values[log.led_by(log.actions, "from")])
    return frames if resets_come_late(values, taken, log.first, frames, follows, opens, paid) else frames[:0]


def action_timing(log: Log, values: Array, first: Array, are_states: bool) -> Timing:
    """The timing of actions that have a row for each frame. Refuses one that the steps speak against."""
    actions = log.actions
    taken, led = (as_codes(actions.values[log.led_by(actions, timing)]) for timing in ("from", "to"))
    if log.timing is not None:
        if are_states and (log.timing == "to" or log.seen.following is None):
            refuse_contradicted(actions.name, log.timing, values, taken, led, first)
        return log.timing
    if first.sum() > 1 and _is_filler(log, actions, first) and not _is_filler(log, actions, lasts_of(first)):
        is_taken = unexplained_share(values, taken, first) < 0.9 * unexplained_share(values, led, first)
        return "from" if is_taken else "to"
    if favours_other_timing("from", values, taken, led, first):
        raise InputError(
            f"{actions.name} has an action for each frame, and each explains the step to its frame far better than "
            f"the step from it, as when observations are logged after the step. {TIMING_ADVICE}"
        )
    return "from"


def reward_timing(log: Log, rewards: PerStep, timing: Timing | None, first: Array) -> Timing:
    """The rewards' timing. It is the actions', unless a first row has none and a last row one, as Dreamer's do."""
    lasts = lasts_of(first) & ~log.is_next
    if not rewards.each_frame or not _is_filler(log, rewards, first) or _is_filler(log, rewards, lasts):
        return timing or "from"
    # Sparse rewards look so too, where each row is a step. So the last row must be none, or only the first be unpaid.
    is_no_step = timing is None or _is_filler(log, log.actions, lasts) or keys_called(log.dataset.keys, ["is_last"])
    seconds = rewards.values[log.rows[np.r_[False, first[:-1]] & ~first]]
    is_dense = len(seconds) >= _FEW_EPISODES and np.count_nonzero(seconds) > 0.9 * len(seconds)
    return "to" if is_no_step or (is_dense and log.seen.following is None) else timing or "from"


def _is_filler(log: Log, steps: PerStep, frames: Array) -> bool:
    """Whether a key's own rows at these frames hold nothing but zeros and NaN."""
    return steps.values.dtype.kind in "iufb" and not np.nan_to_num(steps.values[log.rows[frames]]).any()
