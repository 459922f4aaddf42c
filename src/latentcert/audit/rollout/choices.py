"""Recomputes the table `choices`: whether the true actions' prediction is the nearest to the true frame."""

import numpy as np
import polars as pl

from latentcert.audit.forest import Walks, spread_evenly
from latentcert.audit.inference import stream
from latentcert.audit.rollout.fit import has_model
from latentcert.audit.rollout.readings import squared_distances
from latentcert.audit.rollout.rows import Rows
from latentcert.audit.rollout.windows import action_codes
from latentcert.checks.arrays import Array, Floats

_NAME = "choices"
_MOST_CHOSEN, _RIVALS = 256, 15
_TIE = 1 + 1e-9


def choices_table(rows: Rows) -> pl.DataFrame:
    chosen = spread_evenly(len(rows.kept), _MOST_CHOSEN)
    starts, count = rows.kept[chosen], len(chosen) * rows.horizon
    draws = stream(rows.cell.seed, "rival-actions").random((len(chosen), _RIVALS))
    rivals = rows.pool.rows[(len(rows.pool) * draws).astype(np.int64)]
    own, theirs = action_codes(rows.part, rows.train)
    differs = own[starts.rows[:, None, rows.history :]] != theirs[rivals[..., rows.history :]]
    parted = np.logical_or.accumulate(differs, axis=2)
    claimed = rows.taken(_NAME, "choice", count).reshape(-1, rows.horizon)
    if has_model(rows.cell):
        # The chosen starts are rolled out afresh, so all that is known is how many rivals could share the credit.
        found = _settled(claimed, np.zeros(claimed.shape), True, 1, 1 + parted.sum(axis=1), True)
    else:
        blocks = rows.blocks(len(starts), 1 + _RIVALS)
        found = np.vstack([_credit(rows, starts[each], rivals[each], parted[each], claimed[each]) for each in blocks])
    step = np.tile(np.arange(rows.horizon) + 1, len(chosen))
    return rows.settle(_NAME, {"start": chosen.repeat(rows.horizon), "step": step, "choice": found.ravel()})


def _credit(rows: Rows, starts: Walks, rivals: Array, parted: Array, claimed: Floats) -> Floats:
    own = rows.roll(starts)
    other = rows.roll(Walks(starts.rows.repeat(_RIVALS, axis=0)), Walks(rivals.reshape(-1, starts.length + 1)))
    true = rows.frames[starts.rows[:, rows.history :]]
    ours = squared_distances(own.frames, true, own.drift + rows.blur)
    theirs = squared_distances(other.frames, true.repeat(_RIVALS, axis=0), other.drift + rows.blur)
    counts = parted & ~other.diverged.reshape(parted.shape)
    distances = np.where(counts, theirs.values.reshape(parted.shape), np.inf)

    def outcome(side: int) -> tuple[Array, Array]:
        """Whether the true actions win, and how many share the credit, with rounding for them (1) or against (-1)."""
        near, far = ours.values - side * ours.slack, distances + side * theirs.slack.reshape(parted.shape)
        least = _TIE * np.minimum(near, far.min(axis=1)).clip(min=0)
        shared_with = far <= (least if side >= 0 else _TIE * near)[:, None]
        return (near <= least) & ~own.diverged, 1 + shared_with.sum(axis=1)

    (must_win, most), (wins, sharing), (may_win, fewest) = map(outcome, (-1, 0, 1))
    return _settled(claimed, wins / sharing, may_win, fewest, most, ~must_win)


def _settled(
    claimed: Floats, mine: Floats, may_win: Array | bool, fewest: Array | int, most: Array, may_lose: Array | bool
) -> Floats:
    """The claimed credit where it is possible: none, or a win that is shared among `fewest` to `most`."""
    sharing = np.round(1 / claimed)
    won = may_win & (fewest <= sharing) & (sharing <= most) & (np.abs(claimed * sharing - 1) <= 1e-12)
    return np.where(won | (may_lose & (claimed == 0)), claimed, mine)
