"""The fitting stage of a rollout study, which sees only `train` and `dev`."""

from dataclasses import replace

import numpy as np

from latentcert.checks.arrays import Bundle, Floats, prefixed
from latentcert.checks.resampling import evenly_spaced
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.inputs.forest import Forest, Moves, take
from latentcert.method import Parts
from latentcert.stored.blocks import cached_blocks
from latentcert.trajectories.probes import Candidates, Labelled, about_as_good, fit_probes, read_state, score
from latentcert.trajectories.reader import MOST_ROWS
from latentcert.trajectories.rollout.fitted import Fitted, LinearDynamics, Steps, within
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.rollout.predicting import Predictor
from latentcert.trajectories.rollout.settings import OwnModels, RolloutCell, windows
from latentcert.trajectories.space import Space, per_variable
from latentcert.trajectories.transitions import ActionCode
from latentcert.workers.scheduler import Scheduler

_NEVER_OUTPUT, _GIVEN_UP = 1e-4, 0.1


def fit(cell: RolloutCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit every candidate site, and return the fits of the one whose worst-read variable is read best on `dev`."""
    train, dev = Forest(parts["train"], False), Forest(parts["dev"], False)
    sites = [cell.protocol.site] if cell.protocol.site else train.sites
    fits = (fit_site(cell, train, dev, site) for site in scheduler.counting(sites, "Fitting sites"))
    return max(fits, key=lambda each: each[1])[0].to_bundle()


def fit_site(cell: RolloutCell, train: Forest, dev: Forest, site: str) -> tuple[Fitted, float]:
    """Fit one site's coordinates, dynamics and probes. Also return the probe's lowest `dev` score on a variable.

    Only variables that change count, and the score is 0 where there is none.
    """
    history, frames = cell.protocol.history, Frames.of(train.at(site), cell.protocol.history)
    seen, steps = ([windows(forest, history + more) for forest in (train, dev)] for more in (0, 1))
    at = [Coordinates(frames, f.at(site), *rows) for f, *rows in zip((train, dev), seen, steps, strict=True)]
    code = ActionCode.of(train, steps[0][:, -1])
    dynamics = LinearDynamics.fit(code, Steps(train, at[0], steps[0]), Steps(dev, at[1], steps[1]))
    state = train.fitted_state(seen[0][:, -1])
    sizes, kept = _sizes(train, site, Moves(steps[0][:, -2:])), prefixed("train", at[0].kept())
    fitted = Fitted(site, sizes, frames, code, dynamics, state, {}, projected=kept | prefixed("dev", at[1].kept()))
    if state is None:
        return fitted, 0.0
    truth, held = (state.encode(f.table)[rows[:, -1]] for f, rows in zip((train, dev), seen, strict=True))
    natural = at[1].side_by_side(seen[1])
    fitting = at[0].side_by_side(seen[0])
    candidates, probes = fit_probes(state, fitting, truth, (natural, held), cell.seed)
    read = np.vstack([held[:0], *(read_state(state, probes["true"][0], natural.read(b)) for b in natural.slices())])
    scores = [score(variable, *columns) for variable, *columns in state.each(read, held) if variable.changes]
    lowest = min((each for each in scores if each is not None), default=0.0)
    fitted = _with_reader(
        cell, replace(fitted, probes=probes), candidates, train, dev, (fitting, truth), (natural, held)
    )
    return fitted, lowest


def _sizes(train: Forest, site: str, steps: Moves) -> dict[str, float]:
    """The RMS spread of the steps' starts, the steps' RMS length, and the rounding noise that both must exceed."""
    array, is_distinct = train.at(site), np.zeros(len(steps), bool)
    is_distinct[np.unique(steps.start, return_index=True)[1]] = True
    # Sums about one of the starts lose nothing to a large mean, and need only one pass.
    origin = take(array, steps.start[0])
    total, squares, moved = np.zeros(len(origin)), 0.0, 0.0
    for block in cached_blocks(len(steps), len(origin)):
        starts, ends = take(array, steps.start[block]), take(array, steps.target[block])
        ends -= starts
        starts = starts[is_distinct[block]]
        starts -= origin
        total += starts.sum(axis=0)
        squares, moved = squares + np.vdot(starts, starts), moved + np.vdot(ends, ends)
    shift = total / is_distinct.sum()
    spread = float(np.sqrt(max(squares / is_distinct.sum() - shift @ shift, 0)))
    norm = float(np.linalg.norm(origin + shift))
    return {
        "spread": spread,
        "displacement": float(np.sqrt(moved / len(steps))),
        "rounding": train.rounding(site, float(np.hypot(spread, norm))),
        "norm": norm,
    }


def _with_reader(
    cell: RolloutCell, fitted: Fitted, probes: Candidates, train: Forest, dev: Forest, rows: Labelled, held: Labelled
) -> Fitted:
    """Add the probe `reader`, which is fitted on `rows` and must read the model's frames as well as the `held`.

    A barely regularised probe would misread a good prediction that lies slightly off the data, and so would one that
    leans on directions which the model never outputs.
    """
    own, protocol, state = cell.live_model or OwnModels(), cell.protocol, probes.state
    predictor, predicted = Predictor(cell, fitted, own, Scheduler(), fitted.coordinates({"dev": dev})), []
    if not own.readout and len((ends := predictor.predicted_windows(state, dev))[0]):
        predicted, sample = [(Matrix.of(ends[0]), ends[1])], _sample(rows)
        width = ends[0].shape[1] // protocol.history
        span = _output_span(ends[0][:, -width:], sample[0][:, -width:])
        if span is not None and _loses_little(span, Space.of_forest(state, train), sample, _sample(held)):
            whole, fitted = rows[0], replace(fitted, span=span)
            rows = Matrix(whole.rows, whole.width, lambda block: within(span, whole.read(block))), rows[1]
            probes = Candidates.of(state, Spectrum.of(rows[0]), rows[1])
    return replace(fitted, probes=fitted.probes | {"reader": probes.unshrunk(*rows).best([held], predicted)})


def _sample(rows: Labelled) -> tuple[Floats, Floats]:
    """An even sample of some windows, with their states."""
    chosen = evenly_spaced(rows[0].rows, MOST_ROWS)
    blocks = (rows[0].read(b)[chosen[(chosen >= b.start) & (chosen < b.stop)] - b.start] for b in rows[0].slices())
    return np.vstack(list(blocks)), rows[1][chosen]


def _output_span(predicted: Floats, true: Floats) -> Floats | None:
    """The directions in which predicted frames vary, if true frames clearly vary in others too."""
    if len(predicted) < 2 * predicted.shape[1]:
        return None
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(predicted.T)))
    real = (true @ axes).var(axis=0)
    output = variances > _NEVER_OUTPUT * np.maximum(real, _NEVER_OUTPUT * real.max())
    return axes[:, output] if output.any() and real[~output].sum() > _NEVER_OUTPUT * real.sum() else None


def _loses_little(span: Floats, space: Space, train: tuple[Floats, Floats], held: tuple[Floats, Floats]) -> bool:
    """Whether a line reads every variable from frames within a span nearly as well as from whole ones."""

    def losses(span: Floats | None) -> Floats:
        """Each variable's mean squared error on the held rows."""
        rows, new = (np.column_stack([within(span, each), np.ones(len(each))]) for each, _ in (train, held))
        weights = np.linalg.lstsq(rows, space.embed(train[1]), rcond=1e-6)[0]
        return per_variable(np.square(new @ weights - space.embed(held[1])).mean(axis=0), space.owner)

    # The flexible reader makes up for a curve, whereas no reader could read the model in directions that it lacks.
    return bool(about_as_good(losses(span), losses(None) + _GIVEN_UP).all())
