"""Checks all that a rollout cell fitted: the site, sizes, coordinates, linear dynamics, probes and reader."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import close
from latentcert.audit.forest import Forest, Walks, lengths
from latentcert.audit.probes import read_points
from latentcert.audit.ridge import Tall, rows_of, small_blocks, spans
from latentcert.audit.rollout.linear import (
    Frames,
    Linear,
    Projection,
    Steps,
    check_linear,
    check_projection,
    refit_projection,
    side_by_side,
    starts,
    windows,
)
from latentcert.audit.state.change import ByVariable, Sample
from latentcert.audit.state.readers import Refit, Variable, check_variables, state_matrix
from latentcert.checks.arrays import Array, Floats

_PROBES = ("true", "permuted", "reader")
_MOST_FOR_THE_READER = 500


def check_site(cell: Cell, train: Forest, dev: Forest) -> str:
    """Checks that the stored site is the one that dev selects, and returns its name."""
    facts, here, names = cell.bundle("fitted").facts, cell.about("fitted"), train.bundle.facts["sites"]
    allowed = [cell.protocol["site"] or names[0]]
    if cell.protocol["site"] is None and len(names) > 1 and train.variables.width:
        history = cell.protocol["history"]
        # Here the variables are only needed. They are counted where the site's probes are checked.
        variables = check_variables(train, windows(train, history).end, facts["state"], here.uncounted())
        scores = [_lowest_score(variables, name, train, dev, history) for name in names]
        slack = np.array([getattr(score, "slack", 0.0) for score in scores])
        low, high = scores - slack, scores + slack
        allowed = [name for n, name in enumerate(names) if high[n] >= low.max() and (high[n] > low[:n]).all()]
        here.verified("Choices of a site recomputed on dev: {}.", facts["site"] in allowed)
    if facts["site"] not in allowed:
        raise here.fatal(f'has the site "{facts["site"]}", but the rule gives "{allowed[0]}"')
    return facts["site"]


def _lowest_score(variables: list[Variable], site: str, train: Forest, dev: Forest, history: int) -> float:
    """The worst changing variable's probe score on dev at a site, by which sites are ranked."""
    projection, known, held = (
        refit_projection(train.site(site), history),
        windows(train, history),
        windows(dev, history),
    )
    if not len(held):
        return 0.0
    span = spans(Frames(train.site(site), projection).windows(known.rows))
    points, states = Frames(dev.site(site), projection).windows(held.rows), state_matrix(variables, dev)[held.end]
    read = read_points(
        Refit(variables, span, state_matrix(variables, train)[known.end]).selected(points, states), points
    )
    scores = []
    for place, variable in enumerate(variables):
        score = variable.score(states[:, place], read[:, place], dev.unit[held.end]).value()
        if variable.changes and score is not None:
            # Accuracies tie exactly, while rounding may order two R².
            scores.append(float(score) if variable.labels else Near(score, 1e-9))
    return min(scores, default=0.0)


@dataclass(frozen=True)
class Fit:
    """Everything that a rollout cell fitted, once it has been checked."""

    site: str
    sizes: dict[str, float]
    """`norm`, `spread`, `displacement` and `rounding`."""
    projection: Projection | None
    known: Frames
    """The frames of `train`."""
    linear: Linear
    probes: ByVariable | None
    """The site's probes; None without a state."""


def has_model(cell: Cell) -> bool:
    """Whether the study put a user's own world model on trial."""
    return cell.identity["inputs"].get("model") is not None


def has_readout(cell: Cell) -> bool:
    """Whether the state was read by a user's own readout."""
    return cell.identity["inputs"].get("readout") is not None


def check_fit(cell: Cell, train: Forest, dev: Forest) -> Fit:
    """Refits everything that a rollout cell fitted, and compares it with the fitted bundle."""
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
        """A part's windows of frames, each with the row whose state it should be read as."""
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
    """Recomputes a site's norm, spread, displacement and rounding on train, and checks the stored ones."""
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
    """The true and the predicted dev windows at the first and last step, on which the reader is chosen."""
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
    """Checks and returns the windows that a user's model predicted on dev, in the shape of the true ones."""
    here, stored = cell.about("fitted"), cell.bundle("fitted").arrays["predicted/windows"]
    here.on_trust("What the user's model predicted on dev, on which the reader's penalties were chosen.")
    if stored.shape != (*true.shape[:2], true[0, 0].size):
        raise here.fatal(f"predicted/windows has the shape {stored.shape}, which is not that of the reader's sample")
    stored = stored.reshape(true.shape)
    same = close(stored[:, in_context], true[:, in_context], 1e-11 * size) and np.isfinite(stored).all()
    here.require(same, "predicted/windows does not go on from the contexts of dev")
    return stored
