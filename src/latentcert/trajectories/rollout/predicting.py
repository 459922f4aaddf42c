"""Rolling a model out from starts, a batch at a time, and reading the state from true and from predicted frames."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import LARGEST_VALUE, Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced, stable_hash
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State, Variable
from latentcert.trajectories.probes import read_state
from latentcert.trajectories.reader import MOST_ROWS, Reader
from latentcert.trajectories.rollout.fitted import Fitted, within
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.rollout.settings import OwnModels, RolloutCell, windows
from latentcert.trajectories.space import Space, encoded_steps
from latentcert.trajectories.transitions import Transitions, actions_at
from latentcert.workers.scheduler import Scheduler

STORED_STARTS = 16
"""How many starts have their predicted frames stored."""
WILD_NUMBER = 1e6
"""What a standardised number reads once a rollout has diverged."""

_BATCH_VALUES, _LARGEST_BATCH = 2**23, 1_024
_WILD_FRAME = 1e4
_LEAST_LENGTH = 1e-15
"""A shorter length may have lost its squares to underflow, in float32."""
_READER_STARTS, _READER_STEPS = 200, 10
_SAMPLING_SHARE, _MOST_SAMPLES, _TRIAL_SAMPLES, _TRIAL_STARTS = 0.02, 256, 4, 64


@dataclass(frozen=True)
class Prediction:
    """A model's rollouts from some starts. Each array is (starts, horizon, ...)."""

    states: Floats
    """The state's columns, averaged over the samples. NaN from where a rollout diverged."""
    error: Floats
    staying: Floats
    """The squared distances from the true frame: of the mean prediction, and of the start."""
    frames: Floats
    """The mean predicted coordinates of a few evenly spread starts."""
    sampling: Floats
    """The variance that its few samples leave in `states`. It is zero for a model that is not random."""


@dataclass(frozen=True)
class Predictor:
    """The model on trial, the user's or the fitted dynamics, with the reader of its frames."""

    cell: RolloutCell
    fitted: Fitted
    own: OwnModels
    scheduler: Scheduler
    coordinates: Mapping[int, Coordinates]
    """Those of each part's true frames, by the `id` of its forest."""
    reader: Reader | None = None
    samples: int = 1
    _logged: dict[int, tuple[Transitions, Prediction]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, cell: RolloutCell, fitted: Fitted, own: OwnModels, forests: Mapping[str, Forest], scheduler: Scheduler
    ) -> Self:
        """Fit the reader on `train`, and find how many samples a random model needs there."""
        predictor = cls(cell, fitted, own, scheduler, fitted.coordinates(forests))
        train, history = forests["train"], cell.protocol.history
        if (state := fitted.state) is not None:
            truth, seen = encoded_steps(state, train), windows(train, history, MOST_ROWS)
            space = Space.of(state, truth)
            rows, ends = within(fitted.span, predictor._windows(train, seen)), seen[:, -1]
            linear = partial(read_state, state, fitted.probes["reader"][0])
            known = rows, state.encode(train.table[ends]), train.units[ends], None if own.readout else truth
            sample = partial(predictor.predicted_windows, state, train)
            predictor = replace(predictor, reader=Reader.of(space, linear, *known, sample))
        samples = 1 if own.model is None else cell.protocol.samples or predictor._samples_needed(train)
        return replace(predictor, samples=samples, _logged={})

    def read(self, forest: Forest, rows: Array) -> Floats:
        """The state's columns, as read from the true windows that end at these rows."""
        assert self.reader is not None
        array, read, at = forest.at(self.fitted.site), [], self._at(forest)
        for block in row_blocks(
            len(rows), self.cell.protocol.history * (array.shape[1] if self.own.readout else at.width)
        ):
            if self.own.readout:
                read.append(self._read_out(array[rows[block]]))
            else:
                read.append(self.reader(self._windows(forest, self._lineage(forest, rows[block]))))
        return np.vstack(read)

    def read_permuted(self, forest: Forest, rows: Array) -> Floats:
        """The encoded states that the probe of shuffled states reads from the windows that end at these rows."""
        assert self.fitted.state is not None
        seen = self._windows(forest, self._lineage(forest, rows))
        return read_state(self.fitted.state, self.fitted.probes["permuted"][0], seen)

    def leading(self, forest: Forest, rows: Array) -> Floats:
        """A few leading components of the true windows that end at these rows."""
        assert self.reader is not None
        return self.reader.leading(self._windows(forest, self._lineage(forest, rows)))

    def roll(self, transitions: Transitions, actions: Array | None) -> Floats:
        """The state's columns after each step, under these actions or else the logged ones."""
        if actions is None and id(transitions) in self._logged:
            return self.logged(transitions).states
        actions = actions_at(transitions.forest, transitions.future) if actions is None else actions
        return np.concatenate([states for _, _, states, _ in self._averaged(transitions, actions, whole=False)])

    def logged(self, transitions: Transitions) -> Prediction:
        """The rollouts under the logged actions, which are made once."""
        if id(transitions) not in self._logged:
            made = self._predict(transitions, actions_at(transitions.forest, transitions.future))
            self._logged[id(transitions)] = transitions, made
        return self._logged[id(transitions)][1]

    def predicted_windows(self, state: State, forest: Forest) -> tuple[Floats, Floats]:
        """The coordinates, side by side, of some windows that end in a predicted frame, and the true states there."""
        starts = Transitions.of(forest, self.cell.protocol.history, self.cell.protocol.horizon, _READER_STARTS)
        made = [np.empty((0, self.cell.protocol.history * self._at(forest).width))]
        for part in (starts[batch] for batch in self._batches(starts)):
            context = self._at(forest)[part.context]
            frames, _ = self._sample(part, context, actions_at(forest, part.future), 0)
            made.append(windows_of(context, frames[:, :_READER_STEPS])[part.valid[:, :_READER_STEPS]])
        ends = starts.future[:, :_READER_STEPS][starts.valid[:, :_READER_STEPS]]
        return np.vstack(made), state.encode(forest.table[ends])

    def _predict(self, transitions: Transitions, actions: Array) -> Prediction:
        """Roll out every start, and compare the predicted frames with the true ones."""
        made, stored, true = [], evenly_spaced(len(transitions), STORED_STARTS), self._at(transitions.forest)
        true.project(transitions.rows)
        for batch, frames, states, sampling in self._averaged(transitions, actions, whole=True):
            start, future = true[transitions.start[batch]], true[transitions.future[batch]]
            distances = (np.square(one - future).sum(axis=2) for one in (frames, start[:, None]))
            kept = stored[(stored >= batch.start) & (stored < batch.stop)] - batch.start
            made.append((states, *distances, frames[kept], sampling))
        return Prediction(*map(np.concatenate, zip(*made, strict=True)))

    def _averaged(
        self, transitions: Transitions, actions: Array, whole: bool
    ) -> Iterator[tuple[slice, Floats, Floats, Floats]]:
        """Yield each batch of starts with its mean frames, its mean states and their variance.

        The random numbers depend on the starts and not on the actions.
        """
        true = self._at(transitions.forest)
        true.project(transitions.context)
        for batch in self.scheduler.counting(list(self._batches(transitions)), "Rolling out"):
            part = transitions[batch]
            each = (self._sample(part, true[part.context], actions[batch], n, whole) for n in range(self.samples))
            frames, states = next(each)
            squares, count = np.square(states), self.samples
            for more_frames, more_states in each:
                frames, states, squares = frames + more_frames, states + more_states, squares + np.square(more_states)
            variance = (squares / count - np.square(states / count)) / max(count - 1, 1)
            yield batch, frames / count, states / count, np.maximum(np.nan_to_num(variance), 0)

    def _sample(
        self, part: Transitions, context: Floats, actions: Array, sample: int, whole: bool = True
    ) -> tuple[Floats, Floats]:
        """One sample of each rollout: its coordinates and state columns, which are 0 and NaN once it diverges.

        Unless they are wanted `whole`, the coordinates may hold only what the reader reads.
        """
        actions = np.concatenate([actions_at(part.forest, part.context[:, 1:]), actions], axis=1)
        with np.errstate(all="ignore"):
            if self.own.model is None:
                rolled = self.fitted.dynamics.roll(context, self.fitted.code(actions))
            else:
                seed = stable_hash(self.cell.seed, "rollout", part.future[0, 0], sample) % 2**32
                rolled = self.own.model(part.forest.at(self.fitted.site)[part.context], actions, seed)
            largest = min(LARGEST_VALUE, _WILD_FRAME * (self.fitted.sizes["spread"] + self.fitted.sizes["norm"]))
            lost = np.logical_or.accumulate(_exceed(rolled, largest), axis=1)
        rolled[lost] = 0
        if self.own.model is None:
            frames = rolled
        elif whole or self._read_directions is None:
            frames = self.fitted.frames.of_predicted(rolled)
        else:
            basis, few = self._read_directions
            frames = few.of_predicted(rolled) @ basis.T
        if self.reader is None:
            states = np.zeros((*lost.shape, 1))
        elif self.own.readout:
            given = rolled if self.own.model else self.fitted.frames.decode(rolled)
            states = self._read_out(given.reshape(lost.size, -1)).reshape(*lost.shape, -1)
        else:
            states = self.reader(windows_of(context, frames).reshape(lost.size, -1)).reshape(*lost.shape, -1)
        states[lost] = np.nan
        return frames, states

    @cached_property
    def _read_directions(self) -> tuple[Floats, Frames] | None:
        """A basis of the directions among the coordinates that the reader uses, with the projection on those alone."""
        frames, history = self.fitted.frames, self.cell.protocol.history
        if frames.axes is None or self.reader is None:
            return None
        used = [self.fitted.probes["reader"][0].weights, *[self.reader.axes] * bool(self.reader.learner.terms)]
        basis = np.linalg.qr(np.hstack([each for weights in used for each in np.split(weights, history)]))[0]
        return basis, frames.within(basis)

    def _at(self, forest: Forest) -> Coordinates:
        """The coordinates of a forest's true frames."""
        return self.coordinates.get(id(forest)) or Coordinates(self.fitted.frames, forest.at(self.fitted.site))

    def _samples_needed(self, train: Forest) -> int:
        """How many samples leave a random model's mean with little noise beside its change. 1 if it is not random."""
        part = Transitions.of(train, self.cell.protocol.history, self.cell.protocol.horizon, _TRIAL_STARTS)
        part = part[next(self._batches(part))]
        context = self._at(train)[part.context]
        sample = partial(self._sample, part, context, actions_at(train, part.future))
        drawn = [sample(0), sample(1)]
        if np.allclose(drawn[0][0], drawn[1][0], rtol=0, atol=1e-3 * self.fitted.sizes["displacement"]):
            return 1
        drawn += [sample(index) for index in range(2, _TRIAL_SAMPLES)]
        if self.reader is None:
            changes = np.stack([frames - context[:, -1:] for frames, _ in drawn])
        else:
            changes = np.nan_to_num(np.stack([states for _, states in drawn]) - self.read(train, part.start)[:, None])
        noise = changes.var(axis=0, ddof=1).mean(axis=0).sum(axis=1)
        signal = np.square(changes).mean(axis=(0, 1)).sum(axis=1) - noise
        needed = noise / (_SAMPLING_SHARE * np.maximum(signal, 0.2 * noise) + 1e-300)
        return int(np.clip(np.ceil(needed.max()), _TRIAL_SAMPLES, _MOST_SAMPLES))

    def _batches(self, transitions: Transitions) -> Iterator[slice]:
        """Slices that cover the starts, of a size that the study fixes, since random draws depend on it."""
        size = batch_size(transitions.rows.shape[1], transitions.forest.at(self.fitted.site).shape[1])
        return (slice(start, min(start + size, len(transitions))) for start in range(0, len(transitions), size))

    def _lineage(self, forest: Forest, rows: Array) -> Array:
        """The windows of `history` frames that end at these rows."""
        return forest.lineage(rows, self.cell.protocol.history - 1)

    def _windows(self, forest: Forest, rows: Array) -> Floats:
        """The coordinates of each true window's frames, side by side."""
        return self._at(forest)[rows].reshape(len(rows), -1)

    def _read_out(self, frames: Array) -> Floats:
        """The state's columns, as the user's readout reads them from whole frames (n, width)."""
        assert self.own.readout is not None and self.reader is not None
        return self.reader.space.embed(_encoded_states(self.reader.space.state, self.own.readout(frames)))


def batch_size(frames: int, width: int) -> int:
    """How many starts are rolled out at once, if each has this many frames of this width."""
    return int(np.clip(_BATCH_VALUES // (frames * width), 1, _LARGEST_BATCH))


def windows_of(context: Floats, predicted: Floats) -> Floats:
    """The last `history` frames, true or predicted, at each step of a rollout: (n, horizon, history × components)."""
    frames, history = np.concatenate([context, predicted], axis=1), context.shape[1]
    return np.concatenate([frames[:, first : first + predicted.shape[1]] for first in range(1, history + 1)], axis=2)


def _exceed(frames: Array, largest: float) -> Array:
    """Which frames have a value that is not finite, or is over `largest` in size."""
    # No value is larger than its frame's length, which one quick pass finds. The margin is for that sum's rounding.
    lengths = np.sqrt(np.vecdot(frames, frames), dtype=np.float64)
    doubtful = ~((lengths > _LEAST_LENGTH) & (lengths < largest / 2))
    doubtful[doubtful.copy()] = ~(np.abs(frames[doubtful]).max(axis=1) <= np.float64(largest))
    return doubtful


def _encoded_states(state: State, values: Array) -> Floats:
    """What a user's readout returned, (n, variables) in their own units and labels, as encoded states."""
    if values.shape[1] != len(state):
        raise InputError(
            f"The readout gave {values.shape[1]} values a frame, and the state has {len(state)} variables. "
            "Return the states as you gave them: for a label, the label itself and not its scores."
        )
    return np.column_stack([_encoded(variable, column) for variable, column in state.each(values)])


def _encoded(variable: Variable, values: Array) -> Floats:
    """Convert one variable's values from a user's readout to the form of states: label places, or standard units."""
    if variable.labels is not None:
        names = [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in values.tolist()]
        return variable.encode(pl.Series(names, dtype=pl.String))
    try:
        numbers = variable.encode(pl.Series(values.astype(np.float64)))
    except ValueError:
        raise InputError(f'The readout gave text for "{variable.name}", which is a number. Return numbers.') from None
    return np.clip(np.nan_to_num(numbers, nan=WILD_NUMBER), -WILD_NUMBER, WILD_NUMBER)
