"""Checks all that was fitted: the sizes, coordinates, linear dynamics, probes and reader."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from latentcert.audit.blocks import Tall, rows_of, small_blocks
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, agrees
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.informative import lengths
from latentcert.audit.rollout.coordinates import Frames, Projection, check_projection
from latentcert.audit.rollout.linear import Linear, Steps, check_linear, side_by_side
from latentcert.audit.rollout.sites import check_site
from latentcert.audit.rollout.windows import starts, windows
from latentcert.audit.state.by_variable import ByVariable, Sample
from latentcert.audit.tables import close
from latentcert.checks.arrays import Array, Floats

_PROBES = ("true", "permuted", "reader")
_MOST_FOR_THE_READER = 500


@dataclass(frozen=True)
class Fit:
    site: str
    sizes: dict[str, float]
    """`norm`, `spread`, `displacement` and `rounding`."""
    projection: Projection | None
    known: Frames
    """Those of `train`."""
    linear: Linear
    probes: ByVariable | None
    """None without a state."""


def has_model(cell: Cell) -> bool:
    return cell.identity["inputs"].get("model") is not None


def has_readout(cell: Cell) -> bool:
    return cell.identity["inputs"].get("readout") is not None


def check_fit(cell: Cell, train: Forest, dev: Forest) -> Fit:
    fitted, here, history = cell.bundle("fitted"), cell.about("fitted"), cell.protocol["history"]
    site = check_site(cell, train, dev)
    sizes = _check_sizes(cell, train, site)
    projection = check_projection(train.site(site), history, fitted.under("frames"), here)
    known, held = (Frames(part.site(site), projection) for part in (train, dev))
    size = sizes["norm"] + sizes["displacement"]
    linear = check_linear(cell, Steps.of(train, known, history), Steps.of(dev, held, history), size)
    if not train.variables.width:
        stateless = not (fitted.facts["state"] or fitted.under("probe"))
        here.require(stateless, "holds probes, though there is no state to read")
        return Fit(site, sizes, projection, known, linear, None)

    def sample(part: Forest, frames: Frames) -> Sample:
        walks = windows(part, history)
        return Sample(frames.windows(walks.rows), walks.end)

    names = {kind: {key: f"probe/{kind}/{key}" for key in ("centre", "weights", "bias")} for kind in _PROBES}
    facts = fitted.facts | {"probes": {kind: arrays | {"labels": None} for kind, arrays in names.items()}}
    probes = ByVariable(cell, facts, train, dev, sample(train, known), sample(dev, held), here)
    walks = starts(dev, history + cell.protocol["horizon"], _MOST_FOR_THE_READER)
    if has_readout(cell) or not len(walks):
        probes.check_reader(partial(sample, dev, held))
    else:
        probes.check_reader(partial(_reader_sample, cell, linear, dev, held, walks), unshrunk=True)
    return Fit(site, sizes, projection, known, linear, probes)


def _check_sizes(cell: Cell, train: Forest, name: str) -> dict[str, float]:
    stored, here, site = cell.bundle("fitted").facts["sizes"], cell.about("fitted"), train.site(name)
    steps = Walks(windows(train, cell.protocol["history"] + 1).rows[:, -2:])
    sources = rows_of(site, np.unique(steps.source))
    norm = np.sqrt(sources.mean_square())
    mine = {
        "spread": Near(np.sqrt(sources.mean_square(sources.mean())), 1e-13 * norm),
        "displacement": np.sqrt(np.mean(lengths(site, steps) ** 2)),
        "rounding": norm * train.bundle.facts["precision"][name] / 2,
    }
    settled = {"norm": norm}
    with here.verifying("Sites whose scales were recomputed: {}."):
        for key, value in mine.items():
            same = here.require(agrees(stored[key], value), f"the size {key} is {stored[key]}, recomputed as {value}")
            settled[key] = np.float64(stored[key] if same else value)
    return settled


def _reader_sample(cell: Cell, linear: Linear, dev: Forest, frames: Frames, walks: Walks) -> Sample:
    """The true and the predicted windows that end at the first step, and at the last."""
    history, horizon = cell.protocol["history"], cell.protocol["horizon"]
    places = np.array([[1], [horizon]]) + np.arange(history)
    rows = walks.rows[:, places]
    true = frames[rows]
    if has_model(cell):
        predicted = _returned(cell, true, places < history, linear.size)
    else:
        predicted = np.empty_like(true)
        for block in small_blocks(len(walks), (history + horizon) * frames.width):
            context = frames[walks.rows[block, :history]]
            rolled = linear.roll(context, linear.coding(dev, walks.rows[block, 1:]))
            predicted[block] = np.hstack([context, rolled.frames])[:, places]
    pooled = side_by_side(np.vstack([*true, *predicted]))
    return Sample(Tall(len(pooled), pooled.shape[1], pooled.__getitem__), np.tile(rows[..., -1].ravel(), 2))


def _returned(cell: Cell, true: Floats, in_context: Array, size: float) -> Floats:
    """The stored windows of a user's model, in the shape of the true ones, with which they share the context."""
    here, stored = cell.about("fitted"), cell.bundle("fitted").arrays["predicted/windows"]
    here.on_trust("What the user's model predicted on dev, on which the reader's penalties were chosen.")
    if stored.shape != (*true.shape[:2], true[0, 0].size):
        raise here.fatal(f"predicted/windows has the shape {stored.shape}, which is not that of the reader's sample")
    stored = stored.reshape(true.shape)
    same = close(stored[:, in_context], true[:, in_context], 1e-11 * size) and np.isfinite(stored).all()
    here.require(same, "predicted/windows does not go on from the contexts of dev")
    return stored
