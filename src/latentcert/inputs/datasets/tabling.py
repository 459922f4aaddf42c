"""Making the table of observations of a data set, once its data has settled the actions' timing and the resets."""

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import listed
from latentcert.inputs.datasets import dataset
from latentcert.inputs.datasets.log import Log, PerStep
from latentcert.inputs.episodes.ends import JUMP, as_codes, search, sketch
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.inputs.episodes.steps import unexplained_share
from latentcert.inputs.episodes.values import as_columns
from latentcert.inputs.forest import TERMINATED
from latentcert.inputs.observations import CUT_BY, FEW_GROUPS, LOGGED_TIMING, Timing
from latentcert.inputs.tables.cells import normalise


def make_table(
    log: Log, states: Array | None, rewards: PerStep | None, latents: Array | None, cuts: bool
) -> tuple[pl.DataFrame, Array]:
    """The table of observations, and which of the log's frames it keeps.

    `latents` stand in for a state that has no numbers. With `cuts`, an episode also ends at each clear reset.
    """
    marks, first, kept = log.marks, log.first, np.ones(len(log.rows), bool)
    if latents is None:
        assert states is not None
        values = as_codes(states.reshape(len(states), -1))
    else:
        values = sketch(latents)
    timing = (log.timing or _timing(log, values)) if log.actions.each_frame else None
    causes = {frame: marks.cut_by.get(log.rows[frame]) for frame in np.flatnonzero(first).tolist()}
    if cuts:
        labels = None if latents is None or states is None else as_codes(states.astype(str))
        found = search(values, labels, as_codes(log.actions.values[log.led_by(log.actions, timing)]), first)
        # A doubt is left for the certificate to raise, so that the encoding is not lost.
        if not found.doubt:
            first, kept = _with_resets(log, found.rows)
            causes |= dict.fromkeys(found.rows.tolist(), JUMP)
    starts = np.flatnonzero(first & kept)
    origins, lengths = pl.Series(marks.origin[log.rows[starts]].tolist()), np.bincount(np.cumsum(first[kept]) - 1)
    framing = Framing(_episode_names(origins), lengths, lengths)

    def between(steps: PerStep, timed: Timing | None) -> Ragged:
        """A key's values, with one between each two frames of an episode."""
        return Ragged(steps.values[log.led_by(steps, timed)[kept & ~first]], lengths - 1, steps.name, "")

    table, columns = framing.table(between(log.actions, timing), None, None)[0], dict[str, pl.Series]()
    if states is not None and log.state is not None:
        given = Ragged(states[kept], lengths, f"{log.dataset.name}: {listed(log.state.keys)}", "")
        columns |= _named(as_columns("state", framing.at_frames(given)), [normalise(n) for n in log.state.column.names])
    if rewards is not None:
        columns |= framing.outcomes(between(rewards, _reward_timing(log, rewards, timing)), None, None)
        columns |= _endings(log, timing, first[kept], log.rows[kept])
    resumes = np.isin(log.rows[starts], marks.resumes)
    if resumes.any() and (~resumes).sum() >= FEW_GROUPS:
        # The parts of one episode are not independent, and so must stay in one split.
        groups = origins if origins.n_unique() == (~resumes).sum() else pl.Series(np.cumsum(~resumes) - 1)
        columns["group"] = groups.cast(pl.String).gather(framing.episode)
    if any(shown := [causes.get(frame) for frame in starts.tolist()]):
        columns[CUT_BY] = (
            pl.Series(shown, dtype=pl.String).gather(framing.episode).set(pl.Series(framing.step > 0), None)
        )
    if timing is not None:
        columns[LOGGED_TIMING] = pl.repeat(timing, table.height, eager=True)
    return table.with_columns(**columns), kept


def _lasts(first: Array) -> Array:
    """Which frames end an episode, given those that start one."""
    return np.r_[first[1:], True]


def _is_filler(log: Log, steps: PerStep, frames: Array) -> bool:
    """Whether a key's own rows at these frames hold nothing but zeros and NaN."""
    return steps.values.dtype.kind in "iufb" and not np.nan_to_num(steps.values[log.rows[frames]]).any()


def _timing(log: Log, values: Array) -> Timing:
    """The actions' timing: "to" if each episode's first is a filler and the steps agree, and else "from"."""
    actions, first = log.actions, log.first
    if first.sum() < 2 or not _is_filler(log, actions, first) or _is_filler(log, actions, _lasts(first)):
        return "from"
    taken, led = (as_codes(actions.values[log.led_by(actions, timing)]) for timing in ("from", "to"))
    return "from" if unexplained_share(values, taken, first) < 0.9 * unexplained_share(values, led, first) else "to"


def _reward_timing(log: Log, rewards: PerStep, timing: Timing | None) -> Timing:
    """The rewards' timing. It is the actions', unless a last row that takes no action has one, as Dreamer's do."""
    lasts = _lasts(log.first) & ~log.is_next
    takes_none = timing is None or (lasts.any() and _is_filler(log, log.actions, lasts))
    if (
        rewards.each_frame
        and takes_none
        and _is_filler(log, rewards, log.first)
        and not _is_filler(log, rewards, lasts)
    ):
        return "to"
    return timing or "from"


def _with_resets(log: Log, resets: Array) -> tuple[Array, Array]:
    """Which frames start an episode once these resets do too, and which frames are kept.

    A frame that is left alone before a reset is the last of the episode before it, whose flag came a row early. Any
    other frame that a reset leaves alone is left out.
    """
    marked, first, row = log.first, log.first.copy(), log.marks.row[log.rows]
    first[resets] = True
    alone = first & _lasts(first) & ~(marked & _lasts(marked))
    follows = marked & np.r_[False, (np.diff(log.rows) == 1) & ~log.is_next[:-1]] & (row > 0)
    joined = alone & follows & ~np.isin(log.rows, list(log.marks.cut_by))
    if joined.any():
        # No reset follows a recording's last frame, to show that its flag came early too.
        joined |= follows & _lasts(row == 0)
    return first & ~joined, ~alone | joined


def _episode_names(origins: pl.Series) -> pl.Series:
    """The data set's own names for the episodes, as numbers if they are such. If some share one, they are counted."""
    if origins.is_duplicated().any():
        return pl.Series(np.arange(len(origins)))
    numbers = origins.cast(pl.Int64, strict=False)
    return origins if numbers.has_nulls() or numbers.is_duplicated().any() else numbers


def _named(columns: dict[str, pl.Series], names: list[str]) -> dict[str, pl.Series]:
    """The state's columns under the data set's own names for them, if it has a different one for each."""
    if "state" in columns or not len(set(names)) == len(names) == len(columns):
        return columns
    return {f"state_{name}": column for name, column in zip(names, columns.values(), strict=True)}


def _endings(log: Log, timing: Timing | None, first: Array, rows: Array) -> dict[str, pl.Series]:
    """The column `terminated` for the frames of these rows, if the data set flags endings."""
    if not (flags := log.marks.flags(dataset.TERMINATED)):
        return {}
    episode, lasts = np.cumsum(first) - 1, _lasts(first)
    # The flag stands on the last frame, or on the step to it.
    flagged = np.any(list(flags.values()), axis=0)[rows] & (lasts | (np.r_[lasts[1:], False] & (timing != "to")))
    return {TERMINATED: pl.Series(lasts & (np.bincount(episode, flagged) > 0)[episode])}
