"""Recomputes the table `steps`, as far as it did not come of the user's code."""

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.audit.forest import Walks, spread_evenly
from latentcert.audit.rollout.fit import has_model, has_readout
from latentcert.audit.rollout.linear import Rolled
from latentcert.audit.rollout.readings import Bounded, read_samples, squared_distances, with_lost
from latentcert.audit.rollout.rows import Rows, Table
from latentcert.audit.state.by_variable import ByVariable
from latentcert.checks.arrays import Array, Floats

_NAME = "steps"
_MOST_STORED = 16


def steps_table(rows: Rows, matched: Walks | None) -> pl.DataFrame:
    """`matched` has a start of the pool for each kept one, where there is a state."""
    kept, probes, ends = rows.kept, rows.fit.probes, rows.kept.rows[:, rows.history :].ravel()
    columns: Table = {
        "start": np.arange(len(kept)).repeat(rows.horizon),
        "step": np.tile(np.arange(rows.horizon) + 1, len(kept)),
        "row": ends,
        "staying": Bounded.joined(_staying(rows, kept[block]) for block in rows.blocks(len(kept))),
    }
    if probes:
        true = sliding_window_view(kept.rows[:, 1:], rows.history, axis=1).reshape(-1, rows.history)
        columns |= {
            "state": rows.states(probes, ends),
            "true_read": rows.read(probes, "reader", _NAME, "true_read", true),
            "surprise": rows.surprises(),
        }
    return rows.settle(_NAME, columns | (_of_the_model(rows) if has_model(rows.cell) else _of_the_maps(rows, matched)))


def _errors(rows: Rows, starts: Walks, frames: Floats, drift: Floats | float) -> Bounded:
    found = squared_distances(frames, rows.frames[starts.rows[:, rows.history :]], drift + rows.blur)
    return Bounded(found.values.ravel(), found.slack.ravel())


def _staying(rows: Rows, starts: Walks) -> Bounded:
    return _errors(rows, starts, rows.frames[starts.rows[:, [rows.history - 1]]], 0.0)


def _readings(
    rows: Rows,
    probes: ByVariable,
    starts: Walks,
    samples: Floats,
    drift: Floats,
    diverged: Array,
    claimed: Array | None,
) -> Bounded:
    """`samples` has frames by sample, start and step."""
    context = rows.frames[starts.rows[:, 1 : rows.history]]
    frames = np.concatenate([np.broadcast_to(context, (len(samples), *context.shape)), samples], axis=2)
    points = sliding_window_view(frames, rows.history, axis=2).swapaxes(3, 4).reshape(len(samples), diverged.size, -1)
    doubt = rows.history * np.maximum.accumulate(drift + rows.blur, axis=1)
    return read_samples(probes.reader, points, doubt.ravel(), diverged.ravel(), claimed)


def _taken(rows: Rows, probes: ByVariable, column: str) -> Floats:
    return rows.taken_readings(probes, _NAME, column, len(rows.kept) * rows.horizon, predicted=True)


def _of_the_maps(rows: Rows, matched: Walks | None) -> Table:
    probes, diverged, pieces = rows.fit.probes, [], dict[str, list[Bounded]]()
    names = ("read", "matched_read") if probes and has_readout(rows.cell) else ()
    returned = {name: _taken(rows, probes, name) for name in names if probes}

    def reading(probes: ByVariable, name: str, block: slice, rolled: Rolled) -> Bounded:
        place = slice(block.start * rows.horizon, block.stop * rows.horizon)
        if returned:
            return Bounded.within(with_lost(probes.variables, returned[name][place], rolled.diverged.ravel()))
        claimed = rows.held.stored(_NAME, name, place)
        return _readings(rows, probes, rows.kept[block], rolled.frames[None], rolled.drift, rolled.diverged, claimed)

    for block in rows.blocks(len(rows.kept)):
        own = rows.roll(rows.kept[block])
        diverged.append(own.diverged.ravel())
        found = {"error": _errors(rows, rows.kept[block], own.frames, own.drift)}
        if probes and matched:
            found["read"] = reading(probes, "read", block, own)
            found["matched_read"] = reading(probes, "matched_read", block, rows.roll(rows.kept[block], matched[block]))
        for name, piece in found.items():
            pieces.setdefault(name, []).append(piece)
    return {"diverged": np.concatenate(diverged), **{name: Bounded.joined(each) for name, each in pieces.items()}}


def _of_the_model(rows: Rows) -> Table:
    """The stored columns, with the rows that follow from the stored frames recomputed."""
    probes, count = rows.fit.probes, len(rows.kept) * rows.horizon
    diverged = np.logical_or.accumulate(rows.taken(_NAME, "diverged", count).reshape(-1, rows.horizon) > 0, axis=1)
    chosen = spread_evenly(len(rows.kept), _MOST_STORED)
    starts, places = rows.kept[chosen], np.arange(count).reshape(diverged.shape)[chosen].ravel()
    samples = _stored_frames(rows, diverged[chosen])

    def with_chosen(stored: Floats, mine: Bounded) -> Bounded:
        found = Bounded.within(stored.astype(np.float64))
        found.values[places], found.slack[places] = mine.values, mine.slack
        return found

    errors, drift = rows.taken(_NAME, "error", count), 1e-13 * np.linalg.norm(samples, axis=3).max(axis=0)
    rows.about(_NAME).require(np.all(np.isfinite(errors) & (errors >= 0)), "an error is no squared distance")
    columns: Table = {
        "diverged": diverged.ravel(),
        "error": with_chosen(errors, _errors(rows, starts, samples.mean(axis=0), drift)),
    }
    if probes:
        stored = with_lost(probes.variables, _taken(rows, probes, "read"), diverged.ravel())
        columns |= {"read": stored, "matched_read": _taken(rows, probes, "matched_read")}
        if not has_readout(rows.cell):
            mine = _readings(rows, probes, starts, samples, drift, diverged[chosen], stored[places])
            columns["read"] = with_chosen(stored, mine)
    return columns


def _stored_frames(rows: Rows, diverged: Array) -> Floats:
    name, here = f"{rows.held.prefix}predicted/frames", rows.held.here
    samples = rows.held.evidence.arrays.get(name)
    shape = (rows.cell.protocol["samples"], *diverged.shape, rows.frames.width)
    if samples is None or samples.shape != shape or not np.isfinite(samples).all():
        raise here.fatal(f"does not hold {name}, finite and of the shape {shape}")
    # It is the model's whole frame that counts as zero.
    projection = rows.fit.projection
    zero = 0.0 if projection is None else -projection.mean @ projection.axes
    zeroed = (np.abs(samples - zero) <= rows.blur).all(axis=3).any(axis=0)
    here.require(zeroed[diverged].all(), f"{name} is not zero where a rollout is said to have diverged")
    return samples.astype(np.float64)
