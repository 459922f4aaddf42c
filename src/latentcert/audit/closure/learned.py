"""The claim `learned`: the fitted maps carry the state further than those of an untrained network do."""

from collections.abc import Iterator
from itertools import islice, product

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.closure.rows import SiteRows, Walked
from latentcert.audit.figures import Near, Stage, agrees
from latentcert.audit.findings import Columns, as_frame, stacked, states_in
from latentcert.audit.ridge import Tall
from latentcert.audit.state.level import Losses
from latentcert.audit.state.ratios import ROUNDING, ratio
from latentcert.audit.state.readers import Probes
from latentcert.checks.arrays import Array, Floats

LEARNED_GATES = {"learned_gain": 0.25, "learned_ratio": 0.5}
_LEARNED, _CONTROL = "learned", "untrained_read"
_SAME, _MOST_TIES = 1e-12, 1000


def learned(stage: Stage, cell: Cell, rows: SiteRows, steps: Walked, paths: Walked) -> None:
    """Adds the checks and metrics of the claim `learned`, from the primary site's recomputed steps and paths."""
    probes, controlled = rows.site.probes, _has_control(cell, rows)
    walks = {length: each.kept for length, each in ((1, steps), (2, paths)) if len(each.kept)}
    if controlled and probes and walks:
        _compare(stage, cell, rows, probes, _table(rows, probes, walks))
        return
    rows.held.settle(_LEARNED, pl.DataFrame(), 0.0)
    if controlled:
        stage.untestable(_LEARNED, "gain", origin="ours")
    else:
        stage.check(_LEARNED, "control", 0.0, ">", 0.0, "ours", prerequisite=True)


def _has_control(cell: Cell, rows: SiteRows) -> bool:
    """Whether there was an untrained network. A language model's is not stored, so its evidence has to say."""
    if "text" not in rows.train.table.columns:
        return bool(rows.train.bundle.under("untrained"))
    if cell.identity["source"].get("untrained") is False:
        return False
    rows.here.on_trust("Whether the language model was also run with random weights.")
    if rows.held.prefix:
        return rows.held.table(_LEARNED) is not None
    return not rows.held.claimed.check(_LEARNED, "control", {})


def _table(rows: SiteRows, probes: Probes, walks: dict[int, Walked]) -> pl.DataFrame:
    """Recomputes the table `learned`, but for the control's readings, and compares it with the stored one."""
    pieces, start = list[Columns](), 0
    for length, kept in walks.items():
        claimed = rows.held.stored(_LEARNED, "read", slice(start, start + len(kept)))
        read = _fitted_reading(rows, probes, length, kept["row"], claimed) if rows.own else kept["read"]
        shared = {name: kept[name] for name in ("row", "unit", "state")}
        pieces.append({"length": np.full(len(kept), length), "read": read} | shared)
        start += len(kept)
    control = rows.held.taken(_LEARNED, _CONTROL, start)
    rows.here.on_trust("What was read from the untrained network's maps: it is scored as stored.")
    for variable, read in zip(probes.variables, control.T, strict=True):
        possible = variable.labels is None or np.isin(read, range(variable.width)).all()
        rows.here.require(possible, f"the untrained network's reading of {variable.name} is not always a label")
    mine = as_frame(stacked(pieces) | {_CONTROL: control})
    return rows.held.settle(_LEARNED, mine, rows.slacks(mine))


def _fitted_reading(rows: SiteRows, probes: Probes, length: int, ends: Array, claimed: Array | None) -> Floats:
    """What the reader makes of the fitted maps' endpoints, on the walks of that length with these ends."""
    walks, site = rows.part.walks(length, False, ends), rows.site
    points = Tall(len(walks), rows.points.shape[1], lambda some: site.maps.follow(rows.part, site.name, walks[some]))
    return probes.read("reader", points, 0.0, claimed).values


def _losses(probes: Probes, still: list[bool], table: pl.DataFrame) -> Iterator[Floats]:
    """Each walk's trained, untrained and constant loss, as (3, walks), for each choice among the commonest labels."""
    state, read, control = (states_in(table, name) for name in ("state", "read", _CONTROL))

    def spread(losses: Losses) -> Floats:
        """One variable's losses in all walks. A control that does worse than the constant is replaced by it."""
        found, worse = np.zeros((3, table.height)), losses.permuted.sum() > losses.constant.sum()
        found[:, losses.units] = losses.read, losses.constant if worse else losses.permuted, losses.constant
        return found

    # The control takes the shuffled probe's place, and each walk is its own unit, which shows the walks that count.
    tied = [
        Losses.of(variable, state, read, control, np.arange(table.height), 1)
        for variable, is_still in zip(probes.space.judged, still, strict=True)
        if not is_still
    ]
    for choice in islice(product(*tied), _MOST_TIES):
        yield sum(map(spread, choice), np.zeros((3, table.height)))


def _compare(stage: Stage, cell: Cell, rows: SiteRows, probes: Probes, table: pl.DataFrame) -> None:
    """Adds the checks and metrics that compare the two networks' losses on the table `learned`."""
    gates, units, choices = cell.gates, table["unit"].to_numpy(), _losses(probes, rows.site.still, table)
    first = next(choices)
    if len(np.unique(units)) < gates["min_units"] or first[2].sum() <= _SAME * table.height:
        stage.untestable(_LEARNED, "gain", origin="ours")
        return
    stored = stage.claimed.check(_LEARNED, "gain", {}).get("interval")

    def is_stored(losses: Floats) -> bool:
        """Whether these losses give the stored interval, which the choice of a commonest label can move."""
        found = ratio(losses[1] - losses[0], losses[2], units, models=gates["models"])
        return not stored or all(map(agrees, stored, found.interval))

    trained, untrained, constant = first if is_stored(first) else next(filter(is_stored, choices), first)
    gain = ratio(untrained - trained, constant, units, models=gates["models"])
    stage.measure("state_error", Near(trained.sum() / constant.sum(), ROUNDING))
    stage.measure("state_error.untrained", Near(untrained.sum() / constant.sum(), ROUNDING))
    stage.measure("state_error.gain", gain.figure)
    stage.check(_LEARNED, "gain", gain.figure, ">=", gates["learned_gain"], "ours", interval=gain.interval)
    if untrained.sum() > _SAME * table.height:
        errors = ratio(trained, untrained, units, models=gates["models"])
        interval = Near(np.maximum(errors.low, 0.0), ROUNDING), errors.interval[1]
        stage.check(_LEARNED, "error_ratio", errors.figure, "<", gates["learned_ratio"], "ours", interval=interval)
