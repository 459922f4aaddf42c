"""What a log's steps show of the order of its rows: actions a row off, late resets, and environments that take turns.

The arrays `values`, `actions` and `first` are those of `Steps.of`.
"""

import numpy as np
from scipy.spatial.distance import cdist

from latentcert.checks.arrays import Array
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError
from latentcert.inputs.episodes.steps import ODD, coded, misses, standardised
from latentcert.inputs.observations import Timing

TURNS_ADVICE = "Save the arrays as (step, environment, ...), or with each environment's rows together."

_FITTED, _LEAST_FITTED, _COMPARED, _MOST_TURNS = 2_000, 100, 200, 512
_EXACT, _NEGLIGIBLE, _LEAST_FREEDOM, _BY_CHANCE = 1e-3, 1e-4, 0.02, 0.01
_UNBROKEN = 0.7
"""The share of turns that are taken to span no reset and no row that was left out."""


def favours_other_timing(
    timing: Timing, values: Array, taken: Array, led: Array, first: Array, most: float = 1.0
) -> bool:
    """Whether the other timing leaves far less of the steps unexplained, and at most the share `most` as much.

    `taken` and `led` hold the action on the way to each row under "from" and under "to". A policy's next action
    tells of a step too, but of no more than a frame tells of its action. So the gain must be well beyond that.
    """
    ends, frames = np.flatnonzero(~first), standardised(values)
    ends = ends[evenly_spaced(len(ends), _FITTED)]
    if len(ends) < _LEAST_FITTED or not frames.size:
        return False
    chosen, starts = coded(taken, ends, ends), np.c_[frames[ends - 1], np.ones(len(ends))]
    chosen = chosen[:, chosen.std(axis=0) > 0]
    if not chosen.size or len(ends) < 5 * (chosen.shape[1] + starts.shape[1]):
        return False
    freedom = ((chosen - starts @ np.linalg.lstsq(starts, chosen, rcond=None)[0]).var(axis=0) / chosen.var(0)).min()
    own, other = (_missed(frames, each, ends) for each in ((taken, led) if timing == "from" else (led, taken)))
    return bool(freedom > _LEAST_FREEDOM and own > _NEGLIGIBLE and other < min(freedom / 2, most) * own)


def refuse_contradicted(name: str, timing: Timing, values: Array, taken: Array, led: Array, first: Array) -> None:
    """Refuse the user's timing if the other explains the steps all but exactly, and theirs does not."""
    if favours_other_timing(timing, values, taken, led, first, _EXACT):
        other = "to" if timing == "from" else "from"
        raise InputError(
            f'{name}: action_timing is "{timing}", but under "{other}" the actions explain the state\'s steps over '
            f'{1 / _EXACT:,.0f} times as well. Set action_timing="{other}". If yours is right, leave it out, and give '
            "one action between each two frames: in a table, the one that led to each row, and none for a first row."
        )


def refuse_turns(name: str, values: Array, actions: Array) -> None:
    """Refuse rows each of which follows from the one a fixed number of rows before it, and not from its neighbour."""
    most, frames = min(_MOST_TURNS, len(values) // 8), standardised(values)
    if len(values) < _LEAST_FITTED or not frames.size:
        return
    rows = evenly_spaced(len(frames) - most, _COMPARED)
    apart = np.median([np.square(frames[row + 1 : row + most + 1] - frames[row]).sum(axis=1) for row in rows], axis=0)
    turns = 1 + int(np.argmax(apart <= 1.2 * apart.min()))
    if not apart[turns - 1] < apart[0] / 2:
        return
    ends = turns + evenly_spaced(len(frames) - turns, _FITTED)
    pairs, seconds = frames[np.c_[ends - turns, ends].ravel()], 2 * np.arange(len(ends)) + 1
    # A world that goes round in so many steps comes back too, but then the actions in between all count alike.
    early, late, between = (
        _missed(pairs, np.repeat(actions[ends - back], 2, axis=0), seconds, _UNBROKEN)
        for back in (turns - 1, 0, turns // 2 if turns > 2 else 2)
    )
    own = min(early, late)
    if own < _missed(frames, actions, ends, _UNBROKEN) / 10 and own < min(between, max(early, late)) / 2:
        raise InputError(
            f"{name}: each row follows from the one {turns} rows before it, and not from its neighbour. So {turns} "
            f'environments take turns. {TURNS_ADVICE} If that is how one world behaves, set jumps="keep".'
        )


def resets_come_late(
    values: Array, actions: Array, first: Array, after: Array, follows: Array, opens: Array, paid: Array | None
) -> bool:
    """Whether the rows `after` flags are last frames, which a reset follows, as under Gymnasium's next-step mode.

    `follows` marks the rows that were logged right after the one before, `opens` those that start a recording, and
    `paid` those with a reward. All of a log's flags are judged together.
    """
    frames, later = standardised(values), after[np.r_[follows[1:], False][after]] + 1
    ordinary = np.setdiff1d(np.flatnonzero(~first), later)
    ordinary = ordinary[evenly_spaced(len(ordinary), _FITTED)]
    # A reset is not rewarded.
    if not len(later) or not len(ordinary) or not frames.size or (paid is not None and paid[after].any()):
        return False
    usual, into, out = (np.sqrt(each) for each in misses(frames, actions, ordinary, later - 1, later))
    bar = max(float(np.quantile(usual, 0.7)), 1e-3)
    into = np.where(follows[later - 1], into, bar)
    jumps = out > ODD * np.maximum(into, bar)
    if jumps.mean() >= 0.75 and _is_unlikely(usual > ODD * bar, int(jumps.sum())):
        return True
    # Where steps have no size, as between the cells of a board, a reset still lands where recordings start.
    if opens.any() and len(later) > 2:
        starts = frames[opens][:_COMPARED]
        before, landed = (cdist(frames[rows[:_FITTED]], starts).min(axis=1) for rows in (later - 1, later))
        varied, alike = (np.ptp(frames[rows], axis=0).sum() for rows in (later - 1, later))
        if (landed < before / 10).mean() > 0.9 and alike <= varied:
            return True
    # Rewards that came with their frames are missing after each flag too, but also in a recording's first row.
    if paid is None or (out > into).mean() <= 0.5 or paid[opens | np.isin(np.arange(len(paid)), later)].mean() < 0.9:
        return False
    return bool(paid[opens].all()) and _is_unlikely(~np.delete(paid, after), len(after))


def _is_unlikely(elsewhere: Array, count: int) -> bool:
    """Whether a sign would hardly show so many times in a row by chance, given where else it shows."""
    return bool(count * np.log((elsewhere.sum() + 0.5) / (len(elsewhere) + 1)) < np.log(_BY_CHANCE))


def _missed(frames: Array, actions: Array, ends: Array, kept: float = 0.9) -> float:
    """The mean squared miss of a linear fit of the steps to these rows, over the share `kept` that fit best."""
    return float(np.sort(misses(frames, actions, ends)[0])[: int(kept * len(ends))].mean())
