"""Closure's own caveats, and the figures behind them."""

import math
from collections.abc import Mapping
from itertools import product

import numpy as np

from latentcert.audit.blocks import norms, small_blocks, take
from latentcert.audit.cell import Cell
from latentcert.audit.closure.bounds import MOST_WORD_STARTS
from latentcert.audit.closure.errors import Walked
from latentcert.audit.closure.rows import SiteRows
from latentcert.audit.columns import Columns, as_frame, stacked
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Walks, spread_evenly
from latentcert.audit.state.last_action import last_action
from latentcert.audit.verdicts import Decided
from latentcert.checks.arrays import Floats
from latentcert.checks.records import Verdict

_LENGTHS = (3, 4, 6, 8, 12, 16)
_MISREAD = 0.5


def caveats(stage: Stage, cell: Cell, rows: SiteRows, steps: Walked, claims: Mapping[str, Decided]) -> None:
    if rows.site.readout and rows.algebra.discrete:
        stage.caveats = last_action(stage, rows.site.readout, rows.train, rows.part)
    supported = claims["closure"].verdict == Verdict.SUPPORTED
    errors = _word_errors(cell, rows, _LENGTHS if supported and not rows.given else ())
    for length, error in errors.items():
        stage.measure(f"word_error.{length}", error)
    due = {
        "behaviour": supported and claims["behaviour"].verdict == Verdict.NOT_SUPPORTED,
        "misread_action": supported and _misreads_an_action(cell, rows, steps),
        "diverges": not all(error < cell.gates["composition_error"] for error in errors.values()),
    }
    stage.caveats |= {code for code, holds in due.items() if holds}


def _misreads_an_action(cell: Cell, rows: SiteRows, steps: Walked) -> bool:
    readout = rows.site.readout
    if readout is None:
        return False
    for own, place in product(steps.kept.by_key().values(), readout.gated(rows.part)):
        variable, true = readout.variables[place], own["state"][:, place]
        seen = variable.seen(true)
        losses = variable.loss(true, own["read"][:, place])[seen] / (2 if variable.labels else 1)
        if len(np.unique(own["unit"][seen])) >= max(cell.gates["min_units"], 1) and losses.mean() > _MISREAD:
            return True
    return False


def _word_errors(cell: Cell, rows: SiteRows, lengths: tuple[int, ...]) -> dict[int, float]:
    part, site, scales = rows.part, rows.site, rows.site.scales
    kept = np.zeros(len(part.parent), bool)
    kept[part.steps_of(site.scored).end] = True
    kept &= ~rows.repeat
    scored = part.action.is_in(site.scored).fill_null(False).to_numpy()
    pieces: list[Columns] = []
    errors, start = {}, 0
    for length in lengths:
        walks = part.walks(length, roots_only=False, ends=spread_evenly(len(kept), 100_000))
        walks = walks[kept[walks.rows[:, 1]]]
        walks = walks[spread_evenly(len(walks), MOST_WORD_STARTS)]
        walks = walks[np.flatnonzero(scored[walks.rows[:, 1:]].all(axis=1))]
        if not len(walks):
            break
        missed, slack = _distances(rows, walks)
        claimed = rows.stored("words", "map", slice(start, start + len(walks)))
        if rows.live:
            rows.here.on_trust("The live predictor's errors on longer words: its outputs for them are not stored.")
        moved = scales.divisors(rows.points, walks, scales.largest_step(site.scored))
        if claimed is not None:
            missed = np.where(rows.live | (np.abs(claimed - missed) <= slack), claimed, missed)
        pieces.append({"length": np.full(len(walks), length), "row": walks.end, "moved": moved, "map": missed})
        start += len(walks)
        if cell.protocol["error"] == "nrmse":
            errors[length] = math.sqrt(np.mean(missed**2) / scales.variance)
        elif (moves := scales.moves(moved)).any():
            errors[length] = float(np.mean(missed[moves] / moved[moves]))
        if not errors.get(length, math.inf) < cell.gates["composition_error"]:
            break
    mine = as_frame(stacked(pieces))
    rows.settle("words", mine, rows.slacks(mine))
    return errors


def _distances(rows: SiteRows, walks: Walks) -> tuple[Floats, Floats]:
    """Of the fitted maps' endpoints, and how far rounding could move each: a closed loop may amplify it."""
    maps, random, found = rows.site.maps, np.random.default_rng(0), []
    inputs = 1 if rows.part.inputs is None else 1 + rows.part.inputs.shape[1]
    for block in small_blocks(len(walks), inputs * rows.points.shape[1]):
        some = walks[block]
        plain = shaken = take(rows.points, some.source)
        for step in some.rows.T[1:]:
            shaken = shaken + 1e-13 * rows.size * random.standard_normal(shaken.shape)
            plain, shaken = maps.apply(plain, rows.part, step), maps.apply(shaken, rows.part, step)
        found.append([norms(plain - take(rows.points, some.end)), norms(plain - shaken) + 1e-11 * rows.size])
    missed, slack = np.hstack(found)
    return missed, slack
