"""Rolling a model out from held starts, a batch at a time, and reading the state from what it predicts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.checks.arrays import LARGEST_VALUE, Array, Bundle, Floats, rms
from latentcert.checks.resampling import stable_hash
from latentcert.checks.spectrum import Matrix
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest, Moves, lengths
from latentcert.inputs.state import State, Variable
from latentcert.method import Parts
from latentcert.trajectories.effect import ActionCode
from latentcert.trajectories.probes import Candidates, Labelled, fit_probes, read_state, score
from latentcert.trajectories.rollout.fitting import Coordinates, Fitted, Frames, LinearDynamics, Steps
from latentcert.trajectories.rollout.settings import OwnModels, RolloutCell, actions_at, start_windows, windows
from latentcert.workers.scheduler import Scheduler

_BATCH_VALUES, _LARGEST_BATCH = 2**23, 512
_WILD_NUMBER, _WILD_LABEL = 1e6, -2.0
"""What is read from a frame that has diverged: far from any truth."""

Plan = tuple[Forest, Array]
"""A forest, and (starts, horizon) rows of it: the actions that led to those rows are the ones to take."""


@dataclass(frozen=True)
class Prediction:
    frames: Floats
    """(samples, starts, horizon, components). Zero from where a rollout diverged."""
    diverged: Array
    """(starts, horizon): whether any sample had by then."""
    readings: Floats | None
    """(starts, horizon, variables)"""


@dataclass(frozen=True)
class Predictor:
    """What is on trial, at the starts `windows` of one part."""

    cell: RolloutCell
    fitted: Fitted
    own: OwnModels
    held: Forest
    windows: Array

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.fitted.frames, self.held.at(self.fitted.site), self.windows)

    def batches(self, count: int | None = None) -> Iterator[slice]:
        """Their size follows from the study alone, since a stochastic model's draws depend on it."""
        count = len(self.windows) if count is None else count
        values = self.windows.shape[1] * self.held.at(self.fitted.site).shape[1]
        size = int(np.clip(_BATCH_VALUES // values, 1, _LARGEST_BATCH))
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def predict(self, windows: Array, plan: Plan | None = None, read: bool = True) -> Prediction:
        """By default, under the windows' own actions. The random numbers depend on the windows, not on the plan."""
        history, read = self.cell.protocol.history, read and "reader" in self.fitted.probes
        context, plan = self.coordinates[windows[:, :history]], plan or (self.held, windows[:, history:])
        samples, readings, diverged = [], [], np.zeros(plan[1].shape, bool)
        for sample in range(self.cell.protocol.samples if self.own.model else 1):
            with np.errstate(all="ignore"):
                rolled = self._roll(windows, context, plan, sample)
                lost = np.logical_or.accumulate(~(np.abs(rolled).max(axis=2) < np.float64(LARGEST_VALUE)), axis=1)
            rolled[lost], diverged = 0, diverged | lost
            samples.append(self.fitted.frames(rolled) if self.own.model else rolled)
            if read and self.own.readout:
                readings.append(self.read_out(rolled if self.own.model else self.fitted.frames.decode(rolled)))
            elif read:
                readings.append(self.read(windows_of(context, samples[-1])))
        return Prediction(np.stack(samples), diverged, _agreed(self._state, readings, diverged) if read else None)

    def _roll(self, windows: Array, context: Floats, plan: Plan, sample: int) -> Array:
        history = self.cell.protocol.history
        past = (self.held, windows[:, 1:history])
        if self.own.model is None:
            return self.fitted.dynamics.roll(context, np.concatenate([self.fitted.code(*p) for p in (past, plan)], 1))
        actions = np.concatenate([actions_at(*each) for each in (past, plan)], axis=1)
        seed = stable_hash(self.cell.seed, "rollout", windows[0, -1], sample) % 2**32
        return self.own.model(self.held.at(self.fitted.site)[windows[:, :history]], actions, seed)

    @property
    def _state(self) -> State:
        assert self.fitted.state is not None
        return self.fitted.state

    def read(self, windows: Floats, probe: str = "reader") -> Floats:
        """(..., history × components) → (..., variables)"""
        states = read_state(self._state, self.fitted.probes[probe][0], windows.reshape(-1, windows.shape[-1]))
        return states.reshape(*windows.shape[:-1], -1)

    def read_out(self, frames: Array) -> Floats:
        """(..., width) → (..., variables), by the user's readout."""
        assert self.own.readout is not None
        values, state = self.own.readout(frames.reshape(-1, frames.shape[-1])), self._state
        if values.shape[1] != len(state):
            raise InputError(
                f"The readout gave {values.shape[1]} values a frame, and the state has {len(state)} variables. "
                "Return the states as you gave them: for a label, the label itself and not its scores."
            )
        states = np.column_stack([_encoded(variable, column) for variable, column in state.each(values)])
        return states.reshape(*frames.shape[:-1], -1)

    def read_true(self, windows: Array, probe: str = "reader") -> Floats:
        """The states at the last frames of (n, history) true windows."""
        if self.own.readout is None or probe == "permuted":
            rows = self.coordinates.side_by_side(windows)
            return np.vstack([self.read(rows.read(block), probe) for block in rows.slices()])
        array = self.held.at(self.fitted.site)
        return np.vstack([self.read_out(array[windows[batch, -1]]) for batch in self.batches(len(windows))])


def windows_of(context: Floats, predicted: Floats) -> Floats:
    """(n, horizon, history × components): at each step, the last frames, true or predicted."""
    frames, history = np.concatenate([context, predicted], axis=1), context.shape[1]
    return np.concatenate([frames[:, first : first + predicted.shape[1]] for first in range(1, history + 1)], axis=2)


def _encoded(variable: Variable, values: Array) -> Floats:
    if variable.labels is not None:
        names = [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in values.tolist()]
        return variable.encode(pl.Series(names, dtype=pl.String))
    try:
        numbers = variable.encode(pl.Series(values.astype(np.float64)))
    except ValueError:
        raise InputError(f'The readout gave text for "{variable.name}", which is a number. Return numbers.') from None
    return np.clip(np.nan_to_num(numbers, nan=_WILD_NUMBER), -_WILD_NUMBER, _WILD_NUMBER)


def _agreed(state: State, samples: list[Floats], diverged: Array) -> Floats:
    """The mean of a number, and the commonest of a label."""
    stacked, is_label = np.stack(samples), np.array([variable.labels is not None for variable in state])
    readings = np.clip(stacked.mean(axis=0), -_WILD_NUMBER, _WILD_NUMBER)
    if len(samples) > 1 and is_label.any():
        from scipy import stats  # It takes a second to import, and every study loads this module.

        readings[..., is_label] = stats.mode(stacked[..., is_label], axis=0).mode
    readings[diverged] = np.where(is_label, _WILD_LABEL, _WILD_NUMBER)
    return readings


_READER_STARTS = 500


def fit(cell: RolloutCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    train, dev = Forest(parts["train"], False), Forest(parts["dev"], False)
    sites = [cell.protocol.site] if cell.protocol.site else train.sites
    fits = (fit_site(cell, train, dev, site) for site in scheduler.counting(sites, "Fitting sites"))
    return max(fits, key=lambda each: each[1])[0].to_bundle()


def fit_site(cell: RolloutCell, train: Forest, dev: Forest, site: str) -> tuple[Fitted, float]:
    """With the lowest `dev` score of the probe on a variable that changes, by which a site is chosen."""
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
    return _with_reader(cell, replace(fitted, probes=probes), dev, candidates.unshrunk(fitting, truth)), lowest


def _sizes(train: Forest, site: str, steps: Moves) -> dict[str, float]:
    starts = Matrix.of(train.at(site), np.unique(steps.start))
    mean = starts.mean()
    spread = float(np.sqrt(starts.scatter(mean)))
    rounding = train.rounding(site, float(np.hypot(spread, np.linalg.norm(mean))))
    return {"spread": spread, "displacement": rms(lengths(train.at(site), steps)), "rounding": rounding}


def _with_reader(cell: RolloutCell, fitted: Fitted, dev: Forest, candidates: Candidates) -> Fitted:
    """It is chosen on the true and the predicted windows at the first and the last step."""
    own, history, horizon = cell.live_model or OwnModels(), cell.protocol.history, cell.protocol.horizon
    starts = start_windows(dev, history, horizon, _READER_STARTS)
    if own.readout or not len(starts):
        return replace(fitted, probes=fitted.probes | {"reader": fitted.probes["true"]})
    predictor, states = Predictor(cell, fitted, own, dev, starts), candidates.state.encode(dev.table)
    predicted = np.concatenate(
        [
            windows_of(predictor.coordinates[starts[batch, :history]], predictor.predict(starts[batch]).frames.mean(0))[
                :, [0, -1]
            ]
            for batch in predictor.batches()
        ]
    )
    samples: list[Labelled] = []
    for index, step in enumerate((1, horizon)):
        true, truth = starts[:, step : step + history], states[starts[:, step + history - 1]]
        samples += [(predictor.coordinates.side_by_side(true), truth), (Matrix.of(predicted[:, index]), truth)]
    probes = fitted.probes | {"reader": candidates.best(samples)}
    return replace(fitted, probes=probes, dev_predictions={"windows": predicted} if own.model else {})
