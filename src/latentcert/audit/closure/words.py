"""The check `diverges`: the error in closed loop over long words of actions."""

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.closure.rows import SiteRows, Walked
from latentcert.audit.closure.scales import MOST_WORD_STARTS
from latentcert.audit.figures import Stage
from latentcert.audit.findings import Columns, as_frame, stacked
from latentcert.audit.forest import Walks, spread_evenly
from latentcert.audit.inference import Resampled, widened
from latentcert.audit.ridge import norms, small_blocks, take
from latentcert.checks.arrays import Floats

_LENGTHS = (3, 4, 6, 8, 12, 16)
_MOST_ENDS, _CAP = 100_000, 10


def long_words(stage: Stage, cell: Cell, rows: SiteRows) -> None:
    """Recomputes the table `words`, records each length's error, and adds the check at the worst length."""
    scales, gate, kind = rows.site.scales, cell.gates["composition_error"], cell.protocol["error"]
    pieces: list[Columns] = []
    found: dict[int, tuple[float, Resampled]] = {}
    for length in () if rows.given else _LENGTHS:
        words = _words(rows, length, sum(len(piece["row"]) for piece in pieces))
        cap = _CAP * (words["moved"] if kind == "relative" else np.sqrt(scales.variance))
        capped = words | {"key": np.zeros(len(words["row"]), np.int64), "map": np.minimum(words["map"], cap)}
        walked = Walked(capped, [""], scales, kind)
        if len(np.unique(walked.counted()["unit"])) < cell.gates["min_units"]:
            break
        error, interval = walked.error(), widened(walked.interval(kind, "map"), cell.gates["models"])
        if error is None or interval is None:
            break
        pieces.append(words)
        found[length] = error, interval
        stage.measure(f"word_error.{length}", error)
        # Where other draws could put the low end on either side, the evidence says whether the run went on.
        went_on = any(f"word_error.{later}" in stage.claimed.metrics for later in _LENGTHS if later > length)
        if interval[0].least >= gate or (interval[0].most >= gate and not went_on):
            break
    mine = as_frame(stacked(pieces))
    rows.settle("words", mine, rows.slacks(mine))
    if found:
        length = _worst(stage, {length: interval for length, (_, interval) in found.items()}, gate)
        error, interval = found[length]
        stage.check("composition", "diverges", error, "<", gate, "ours", {"length": str(length)}, interval=interval)


def _worst(stage: Stage, intervals: dict[int, Resampled], gate: float) -> int:
    """The length that fails, or else has the largest upper end. The stored one stands where draws could choose it."""
    *_, last = intervals
    if intervals[last][0].least >= gate:
        return last
    surely = max(high.least for _, high in intervals.values())
    possible = [length for length, (_, high) in intervals.items() if high.most >= surely - 1e-12]
    possible += [last] * (intervals[last][0].most >= gate)
    stored = [length for length in possible if stage.claimed.check("composition", "diverges", {"length": str(length)})]
    return stored[0] if stored else max(intervals, key=lambda length: intervals[length][1])


def _words(rows: SiteRows, length: int, start: int) -> Columns:
    """The rows of the table `words` for one length, which begin at the place `start`."""
    part, site = rows.part, rows.site
    kept = np.zeros(len(part.parent), bool)
    kept[part.steps_of(site.scored).end] = True
    scored = part.action.is_in(site.scored).fill_null(False).to_numpy()
    walks = part.walks(length, roots_only=False, ends=spread_evenly(len(kept), _MOST_ENDS))
    walks = walks[(kept & ~rows.repeat)[walks.rows[:, 1]]]
    walks = walks[spread_evenly(len(walks), MOST_WORD_STARTS)]
    walks = walks[np.flatnonzero(scored[walks.rows[:, 1:]].all(axis=1))]
    missed, slack = _distances(rows, walks)
    if (claimed := rows.stored("words", "map", slice(start, start + len(walks)))) is not None:
        missed = np.where((rows.live & (claimed >= 0)) | (np.abs(claimed - missed) <= slack), claimed, missed)
    if rows.live:
        rows.here.on_trust("The live predictor's errors on longer words: its outputs for them are not stored.")
    moved = site.scales.divisors(rows.points, walks, site.scales.largest_step(site.scored))
    columns = {"length": np.full(len(walks), length), "row": walks.end, "unit": part.unit[walks.source]}
    return columns | {"moved": moved, "map": missed}


def _distances(rows: SiteRows, walks: Walks) -> tuple[Floats, Floats]:
    """The distances of the maps' predicted ends from the true ones, and how far rounding could move each."""
    maps, random, found = rows.site.maps, np.random.default_rng(0), np.zeros((2, len(walks)))
    for block in small_blocks(len(walks), rows.map_width):
        some = walks[block]
        plain = shaken = take(rows.points, some.source)
        for step in some.rows.T[1:]:
            shaken = shaken + 1e-13 * rows.size * random.standard_normal(shaken.shape)
            plain, shaken = maps.apply(plain, rows.part, step), maps.apply(shaken, rows.part, step)
        found[:, block] = norms(plain - take(rows.points, some.end)), norms(plain - shaken) + 1e-11 * rows.size
    return np.where(np.isfinite(found[0]), found[0], np.inf), found[1]
