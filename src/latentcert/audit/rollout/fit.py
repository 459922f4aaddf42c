"""Checks all that a rollout cell fitted: the site, sizes, coordinates, linear dynamics, probes and reader."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near, agrees
from latentcert.audit.findings import close
from latentcert.audit.forest import Forest, Walks, lengths
from latentcert.audit.probes import read_points
from latentcert.audit.ridge import Tall, rows_of, spans
from latentcert.audit.rollout.frames import Frames, Projection, check_projection, refit_projection, windows
from latentcert.audit.rollout.linear import Linear, Steps, check_linear
from latentcert.audit.state.readers import Probes, Refit, Sample
from latentcert.audit.state.variables import Variable, changing, check_variables, state_matrix
from latentcert.checks.arrays import Floats

_PROBES = ("true", "permuted", "reader")
_DIVERGED = 10_000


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
    for place in np.flatnonzero(changing(variables, train)):
        true, found = states[:, place], read[:, place]
        # Accuracies tie exactly, while rounding may order two R².
        if variables[place].labels and (true >= 0).any():
            scores.append(float(np.mean((true == found)[true >= 0])))
        elif not variables[place].labels and true.var() > 1e-12:
            scores.append(Near(1 - np.mean((true - found) ** 2) / true.var(), 1e-9))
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
    probes: Probes | None
    """The site's probes; None without a state."""

    @property
    def blur(self) -> float:
        """How far rounding could move a true frame's coordinates."""
        return 1e-12 * self.linear.size

    @property
    def widest(self) -> int:
        """The most numbers that one step's coded action, or its reading, takes."""
        return max(len(self.linear.maps), len(self.probes.readers["reader"].bias) if self.probes else 0)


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
    size, bound = sizes["norm"] + sizes["spread"] + sizes["displacement"], _DIVERGED * (sizes["spread"] + sizes["norm"])
    linear = check_linear(cell, Steps.of(train, known, history), Steps.of(dev, held, history), size, bound)
    if not train.variables.width:
        stateless = not (fitted.facts["state"] or fitted.under("probe") or "span" in fitted.arrays)
        here.require(stateless, "holds probes, though there is no state to read")
        return Fit(site, sizes, projection, known, linear, None)

    def sample(part: Forest, frames: Frames) -> Sample:
        """A part's windows of frames, each with the row whose state it should be read as."""
        walks = windows(part, history)
        return Sample(part, frames.windows(walks.rows), walks.end)

    names = {kind: {key: f"probe/{kind}/{key}" for key in ("centre", "weights", "bias")} for kind in _PROBES}
    training = sample(train, known)
    projected = _within_span(cell, training.points, known.width)
    probes = Probes(cell, fitted.facts | {"probes": names}, training, sample(dev, held), True, here, projected)
    return Fit(site, sizes, projection, known, linear, probes)


def _within_span(cell: Cell, points: Tall, width: int) -> Tall | None:
    """Checks the stored `span`, and projects each frame of these windows on it; None if the fit has none."""
    span, here = cell.bundle("fitted").arrays.get("span"), cell.about("fitted")
    if span is None:
        return None
    if span.ndim != 2 or not span.shape[1] <= len(span) == width:
        raise here.fatal(f"span has the shape {span.shape}, which does not suit frames of {width} coordinates")
    if not close(span.T @ span, np.eye(span.shape[1]), 1e-8):
        raise here.fatal("span is not orthonormal")
    here.on_trust("The directions to which the reader is held: span is only checked to be orthonormal.")

    def read(rows: slice) -> Floats:
        """A block of windows, with each frame projected."""
        return (points.read(rows).reshape(-1, width) @ span @ span.T).reshape(-1, points.width)

    return Tall(points.rows, points.width, read)


def _check_sizes(cell: Cell, train: Forest, name: str) -> dict[str, float]:
    """Recomputes a site's norm, spread, displacement and rounding on train, and checks the stored ones."""
    stored, here, site = cell.bundle("fitted").facts["sizes"], cell.about("fitted"), train.site(name)
    steps = Walks(windows(train, cell.protocol["history"] + 1).rows[:, -2:])
    sources = rows_of(site, np.unique(steps.source))
    norm = np.sqrt(sources.mean_square())
    mine = {
        "norm": Near(np.linalg.norm(sources.mean()), 1e-13 * norm),
        "spread": Near(np.sqrt(sources.mean_square(sources.mean())), 1e-13 * norm),
        "displacement": np.sqrt(np.mean(lengths(site, steps) ** 2)),
        "rounding": norm * train.bundle.facts["precision"][name] / 2,
    }
    settled: dict[str, float] = {}
    with here.verifying("Sites whose scales were recomputed: {}."):
        for key, value in mine.items():
            same = here.require(agrees(stored[key], value), f"the size {key} is {stored[key]}, recomputed as {value}")
            settled[key] = np.float64(stored[key] if same else value)
    return settled
