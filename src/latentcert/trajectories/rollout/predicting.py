"""Rolling a model out from held starts, a batch at a time, and reading the state from what it predicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import scipy  # It loads `stats`, which takes half a second, on first use.

from latentcert.checks.arrays import LARGEST_VALUE, Array, Floats
from latentcert.checks.resampling import stable_hash
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.probes import read_state
from latentcert.trajectories.rollout.fitted import Coordinates, Fitted
from latentcert.trajectories.rollout.settings import OwnModels, RolloutCell, actions_at

_BATCH_VALUES, _LARGEST_BATCH = 2**23, 512
_NO_STARTS = slice(0)
_WILD_NUMBER, _WILD_LABEL = 1e6, -2.0
"""What is read from a frame that has diverged: far from any truth."""

Plan = tuple[Forest, Array]
"""A forest, and (starts, horizon) rows of it: the actions that led to those rows are the ones to take."""


@dataclass(frozen=True)
class Prediction:
    """A model's rollouts from one batch of starts, and the states that are read from them."""

    frames: Floats
    """(starts, horizon, components): the mean over the samples. A sample is zero from where it diverged."""
    samples: Floats
    """(samples, kept starts, horizon, components): each sample's frames, for the starts that were asked for."""
    diverged: Array
    """(starts, horizon): whether any sample had diverged by that step."""
    readings: Floats | None
    """(starts, horizon, variables): the state that is read at each step, if it was asked for."""


@dataclass(frozen=True)
class Predictor:
    """Rolls out the model on trial, the user's or the fitted dynamics, from the starts `windows` of one part."""

    cell: RolloutCell
    fitted: Fitted
    own: OwnModels
    held: Forest
    windows: Array

    @cached_property
    def coordinates(self) -> Coordinates:
        """The coordinates of the true frames in the starts' windows."""
        return Coordinates(self.fitted.frames, self.held.at(self.fitted.site), self.windows)

    def batches(self, count: int | None = None) -> Iterator[slice]:
        """Slices that cover the starts in batches, whose size is fixed by the study since random draws depend on it."""
        count = len(self.windows) if count is None else count
        size = batch_size(self.windows.shape[1], self.held.at(self.fitted.site).shape[1])
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def predict(
        self, windows: Array, plan: Plan | None = None, read: bool = True, keep: Array | slice = _NO_STARTS
    ) -> Prediction:
        """Roll out from these windows, under the actions of `plan` or else their own, and `read` the state.

        The single samples are returned only for the starts `keep`. The random numbers depend on the windows and not on
        the plan.
        """
        history, read = self.cell.protocol.history, read and "reader" in self.fitted.probes
        context, plan = self.coordinates[windows[:, :history]], plan or (self.held, windows[:, history:])
        count, shape = self.cell.protocol.samples if self.own.model else 1, plan[1].shape
        total, samples, diverged = np.zeros((*shape, context.shape[2])), [], np.zeros(shape, bool)
        readings = np.empty((count, *shape, len(self._state) if read else 0))
        for sample in range(count):
            with np.errstate(all="ignore"):
                rolled = self._roll(windows, context, plan, sample)
                lost = np.logical_or.accumulate(~(np.abs(rolled).max(axis=2) < np.float64(LARGEST_VALUE)), axis=1)
            rolled[lost], diverged = 0, diverged | lost
            frames = self.fitted.frames(rolled) if self.own.model else rolled
            total += frames
            samples.append(frames[keep].copy())  # A view would hold on to the whole batch.
            if read and self.own.readout:
                readings[sample] = self.read_out(rolled if self.own.model else self.fitted.frames.decode(rolled))
            elif read:
                readings[sample] = self.read(windows_of(context, frames))
        consensus = _consensus(self._state, readings, diverged) if read else None
        return Prediction(total / count, np.stack(samples), diverged, consensus)

    def _roll(self, windows: Array, context: Floats, plan: Plan, sample: int) -> Array:
        """One sample of each rollout: whole frames from a user's model, or coordinates from the fitted dynamics."""
        history = self.cell.protocol.history
        past = (self.held, windows[:, 1:history])
        if self.own.model is None:
            return self.fitted.dynamics.roll(context, np.concatenate([self.fitted.code(*p) for p in (past, plan)], 1))
        actions = np.concatenate([actions_at(*each) for each in (past, plan)], axis=1)
        seed = stable_hash(self.cell.seed, "rollout", windows[0, -1], sample) % 2**32
        return self.own.model(self.held.at(self.fitted.site)[windows[:, :history]], actions, seed)

    @property
    def _state(self) -> State:
        """The study's state variables, which must exist."""
        assert self.fitted.state is not None
        return self.fitted.state

    def read(self, windows: Floats, probe: str = "reader") -> Floats:
        """Read the state from windows with a fitted probe: (..., history × components) → (..., variables)."""
        states = read_state(self._state, self.fitted.probes[probe][0], windows.reshape(-1, windows.shape[-1]))
        return states.reshape(*windows.shape[:-1], -1)

    def read_out(self, frames: Array) -> Floats:
        """Read the state from whole frames with the user's readout: (..., width) → (..., variables)."""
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
        """Read the state at the last frame of each true window (n, history), by the readout if there is one."""
        if self.own.readout is None or probe == "permuted":
            rows = self.coordinates.side_by_side(windows)
            return np.vstack([self.read(rows.read(block), probe) for block in rows.slices()])
        array = self.held.at(self.fitted.site)
        return np.vstack([self.read_out(array[windows[batch, -1]]) for batch in self.batches(len(windows))])


def batch_size(frames: int, width: int) -> int:
    """How many starts are rolled out at once, if each has this many frames of this width."""
    return int(np.clip(_BATCH_VALUES // (frames * width), 1, _LARGEST_BATCH))


def windows_of(context: Floats, predicted: Floats) -> Floats:
    """The last `history` frames, true or predicted, at each step of a rollout: (n, horizon, history × components)."""
    frames, history = np.concatenate([context, predicted], axis=1), context.shape[1]
    return np.concatenate([frames[:, first : first + predicted.shape[1]] for first in range(1, history + 1)], axis=2)


def _encoded(variable: Variable, values: Array) -> Floats:
    """Convert one variable's values from a user's readout to the form of states: label places, or standard units."""
    if variable.labels is not None:
        names = [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in values.tolist()]
        return variable.encode(pl.Series(names, dtype=pl.String))
    try:
        numbers = variable.encode(pl.Series(values.astype(np.float64)))
    except ValueError:
        raise InputError(f'The readout gave text for "{variable.name}", which is a number. Return numbers.') from None
    return np.clip(np.nan_to_num(numbers, nan=_WILD_NUMBER), -_WILD_NUMBER, _WILD_NUMBER)


def _consensus(state: State, samples: Floats, diverged: Array) -> Floats:
    """Merge the samples' readings (first axis): a number's mean, a label's commonest, and a wild value if diverged."""
    is_label = np.array([variable.labels is not None for variable in state])
    readings = np.clip(samples.mean(axis=0), -_WILD_NUMBER, _WILD_NUMBER)
    if len(samples) > 1:
        for index in np.flatnonzero(is_label):
            readings[..., index] = scipy.stats.mode(samples[..., index], axis=0).mode
    readings[diverged] = np.where(is_label, _WILD_LABEL, _WILD_NUMBER)
    return readings
