"""Making the table of observations of a data set, once its data has settled the actions' timing and the resets."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.errors import listed
from latentcert.inputs.datasets import dataset
from latentcert.inputs.datasets.log import Log, PerStep
from latentcert.inputs.datasets.timing import action_timing, lasts_of, late_frames, reward_timing
from latentcert.inputs.episodes.ends import JUMP, as_codes, search, sketch
from latentcert.inputs.episodes.framing import Framing, Ragged
from latentcert.inputs.episodes.order import refuse_turns
from latentcert.inputs.episodes.values import as_columns, form_of
from latentcert.inputs.forest import TERMINATED
from latentcert.inputs.observations import CUT_BY, FEW_GROUPS, LOGGED_FORM, LOGGED_JUMPS, LOGGED_TIMING, Timing
from latentcert.inputs.tables.cells import normalise

_LATE = "a reset that comes a step after its flag"
_REWARDS = {
    "from": "Each reward is read as that of the step from its row.",
    "to": "Each reward is read as that of the step to its row.",
}


@dataclass(frozen=True)
class Choices:
    """What the user has settled of how a data set is read."""

    checks_order: bool
    """Whether to look for environments that take turns, and for resets that come a step after their flags."""
    cuts: bool
    """Whether an episode also ends at each clear reset."""
    reward_timing: Timing | None


def make_table(
    log: Log, states: Array | None, rewards: PerStep | None, latents: Array | None, choices: Choices
) -> tuple[pl.DataFrame, Array]:
    """The table of observations, and which of the log's frames it keeps.

    `latents` stand in for a state that has no numbers.
    """
    marks = log.marks
    if latents is None:
        assert states is not None
        values = as_codes(states.reshape(len(states), -1))
    else:
        values = sketch(latents)
    if choices.checks_order and not log.dataset.by_episode and log.seen.following is None:
        refuse_turns(log.dataset.name, values, as_codes(log.actions.values[log.led_by(log.actions, log.timing)]))
    causes = {frame: marks.cut_by.get(log.rows[frame]) for frame in np.flatnonzero(log.first).tolist()}
    late = late_frames(log, values, rewards) if choices.checks_order else log.rows[:0]
    first, kept = _with_late_resets(log, late)
    causes |= dict.fromkeys((frame + 1 for frame in late.tolist() if frame + 1 not in causes), _LATE)
    timing = action_timing(log, values, first, latents is None) if log.actions.each_frame else None
    if choices.cuts:
        labels = None if latents is None or states is None else as_codes(states.astype(str))
        found = search(values, labels, as_codes(log.actions.values[log.led_by(log.actions, timing)]), first)
        # A doubt is left for the certificate to raise, so that the encoding is not lost.
        if not found.doubt:
            first, joined = _with_resets(log, first, found.rows)
            kept &= joined
            causes |= dict.fromkeys(found.rows.tolist(), JUMP)
    starts = np.flatnonzero(first & kept)
    origins, lengths = pl.Series(marks.origin[log.rows[starts]].tolist()), np.bincount(np.cumsum(first[kept]) - 1)
    framing = Framing(_episode_names(origins), lengths, lengths)

    def between(steps: PerStep, timed: Timing | None) -> Ragged:
        """A key's values, with one between each two frames of an episode."""
        return Ragged(steps.values[log.led_by(steps, timed)[kept & ~first]], lengths - 1, steps.name, "")

    (table, taken), columns = framing.table(between(log.actions, timing), None, None), dict[str, pl.Series]()
    if states is not None and log.state is not None:
        given = Ragged(states[kept], lengths, f"{log.dataset.name}: {listed(log.state.keys)}", "")
        columns |= _named(as_columns("state", framing.at_frames(given)), [normalise(n) for n in log.state.column.names])
    if rewards is not None:
        timed = choices.reward_timing or reward_timing(log, rewards, timing, first)
        marks.notes += [_REWARDS[timed]] * rewards.each_frame
        columns |= framing.outcomes(between(rewards, timed), None, None)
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
    logged = {LOGGED_TIMING: timing, LOGGED_FORM: form_of(taken), LOGGED_JUMPS: None if choices.cuts else "keep"}
    columns |= {name: pl.repeat(value, table.height, eager=True) for name, value in logged.items() if value}
    return table.with_columns(**columns), kept


def _with_late_resets(log: Log, late: Array) -> tuple[Array, Array]:
    """Which frames start an episode, and which are kept, once the frames `late` end the episodes before them."""
    first, kept = log.first.copy(), np.ones(len(log.rows), bool)
    later = late[late + 1 < len(first)] + 1
    joins = (late > 0) & (log.rows[late - 1] == log.rows[late] - 1)
    first[late[joins]], first[later] = False, True
    # What is left alone is the last frame of an episode that was not asked for, or the start of one never played.
    kept[late[~joins]] = kept[later[log.is_next[later]]] = False
    return first, kept


def _with_resets(log: Log, marked: Array, resets: Array) -> tuple[Array, Array]:
    """Which frames start an episode once these resets do as well as those `marked`, and which frames are kept.

    A frame that is left alone before a reset is the last of the episode before it, whose flag came a row early. Any
    other frame that a reset leaves alone is left out.
    """
    first, row = marked.copy(), log.marks.row[log.rows]
    first[resets] = True
    alone = first & lasts_of(first) & ~(marked & lasts_of(marked))
    follows = marked & np.r_[False, (np.diff(log.rows) == 1) & ~log.is_next[:-1]] & (row > 0)
    joined = alone & follows & ~np.isin(log.rows, list(log.marks.cut_by))
    if joined.any():
        # No reset follows a recording's last frame, to show that its flag came early too.
        joined |= follows & lasts_of(row == 0)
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
    if not (flags := log.marks.flags(dataset.keys_called(log.dataset.keys, dataset.TERMINATED))):
        return {}
    episode, lasts = np.cumsum(first) - 1, lasts_of(first)
    # The flag stands on the last frame, or on the step to it.
    flagged = np.any(list(flags.values()), axis=0)[rows] & (lasts | (np.r_[lasts[1:], False] & (timing != "to")))
    return {TERMINATED: pl.Series(lasts & (np.bincount(episode, flagged) > 0)[episode])}
