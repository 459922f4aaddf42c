"""The fitting stage of a rollout study, which sees only `train` and `dev`."""

from dataclasses import replace

import numpy as np

from latentcert.checks.arrays import Bundle, rms
from latentcert.checks.spectrum import Matrix
from latentcert.inputs.forest import Forest, Moves, lengths
from latentcert.method import Parts
from latentcert.trajectories.probes import Labelled, fit_probes, read_state, score
from latentcert.trajectories.rollout.fitted import Coordinates, Fitted, Frames, LinearDynamics, Steps
from latentcert.trajectories.rollout.predicting import Predictor
from latentcert.trajectories.rollout.settings import OwnModels, RolloutCell, windows
from latentcert.trajectories.transitions import ActionCode, Transitions
from latentcert.workers.scheduler import Scheduler

_READER_STARTS = 200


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
    fitted = Fitted(site, _sizes(train, site, Moves(steps[0][:, -2:])), frames, code, dynamics, state, {})
    if state is None:
        return fitted, 0.0
    truth, held = (state.encode(f.table)[rows[:, -1]] for f, rows in zip((train, dev), seen, strict=True))
    natural = at[1].side_by_side(seen[1])
    fitting = at[0].side_by_side(seen[0])
    candidates, probes = fit_probes(state, fitting, truth, (natural, held), cell.seed)
    read = np.vstack([held[:0], *(read_state(state, probes["true"][0], natural.read(b)) for b in natural.slices())])
    scores = [score(variable, *columns) for variable, *columns in state.each(read, held) if variable.changes]
    lowest = min((each for each in scores if each is not None), default=0.0)
    predicted = _predicted_windows(cell, fitted, dev)
    probes["reader"] = candidates.unshrunk(fitting, truth).best([(natural, held)], predicted)
    return replace(fitted, probes=probes), lowest


def _sizes(train: Forest, site: str, steps: Moves) -> dict[str, float]:
    """The RMS spread of the steps' starts, the steps' RMS length, and the rounding noise that both must exceed."""
    starts = Matrix.of(train.at(site), np.unique(steps.start))
    mean = starts.mean()
    spread = float(np.sqrt(starts.scatter(mean)))
    rounding = train.rounding(site, float(np.hypot(spread, np.linalg.norm(mean))))
    return {
        "spread": spread,
        "displacement": rms(lengths(train.at(site), steps)),
        "rounding": rounding,
        "norm": float(np.linalg.norm(mean)),
    }


def _predicted_windows(cell: RolloutCell, fitted: Fitted, dev: Forest) -> list[Labelled]:
    """The windows that the model predicts one step on from some starts of `dev`, with their true states.

    A barely regularised probe would misread a good prediction that lies slightly off the data.
    """
    own, starts = (
        cell.live_model or OwnModels(),
        Transitions.of(dev, cell.protocol.history, cell.protocol.horizon, _READER_STARTS),
    )
    if own.readout or fitted.state is None or not len(starts):
        return []
    windows = Predictor(cell, fitted, own, Scheduler()).first_windows(starts)
    return [(Matrix.of(windows), fitted.state.encode(dev.table[starts.future[:, 0]]))]
