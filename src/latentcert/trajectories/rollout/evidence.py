"""Per-row evidence: where each start was rolled to, step by step, under its own actions and under others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.check import Metrics, all_pass, any_fail
from latentcert.checks.records import Check
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State
from latentcert.trajectories.change import Change, Walks, captured_shares, change_checks, changes
from latentcert.trajectories.effect import MOST_STARTS, Starts, match, surprises
from latentcert.trajectories.rollout.fitted import Coordinates, Fitted
from latentcert.trajectories.rollout.predicting import Predictor
from latentcert.trajectories.rollout.settings import OwnModels, RolloutCell, actions_at, repeats, start_windows, windows
from latentcert.workers.scheduler import Scheduler

CHOICE_STARTS, CHOICES = 256, 16
"""How many starts the metric `choice` uses, and among how many sequences of actions each chooses."""
STORED_STARTS = 16
"""How many starts have their predicted frames stored, for the audit."""
_TIE = 1e-9


@dataclass(frozen=True)
class Evaluation:
    """Rolls one model out on one held-out part, and makes the tables of evidence."""

    cell: RolloutCell
    fitted: Fitted
    own: OwnModels
    train: Forest
    held: Forest
    scheduler: Scheduler

    @property
    def history(self) -> int:
        """The number of frames that the model sees before it predicts."""
        return self.cell.protocol.history

    @cached_property
    def candidates(self) -> Array:
        """The held-out part's start windows, including any that repeat a training window."""
        return start_windows(self.held, self.history, self.cell.protocol.horizon)

    @cached_property
    def windows(self) -> Array:
        """The row numbers of the starts that are judged, (starts, history + horizon): those that repeat no training."""
        return self.candidates[~repeats(self.train, self.held, self.fitted.site, self.candidates, self.history)]

    @cached_property
    def pool(self) -> Array:
        """The training part's start windows, from which other actions are borrowed."""
        return start_windows(self.train, self.history, self.cell.protocol.horizon)

    @cached_property
    def predictor(self) -> Predictor:
        """The model on trial, ready to be rolled out from the judged starts."""
        return Predictor(self.cell, self.fitted, self.own, self.held, self.windows)

    @cached_property
    def truth(self) -> Floats:
        """The true state of every held-out row, (rows, variables). It has no column where there is no state."""
        return self.fitted.state.encode(self.held.table) if self.fitted.state else np.empty((len(self.held), 0))

    def probe_rows(self) -> pl.DataFrame | None:
        """The table `probe`: each held-out window's true state, and what the probe and its control read.

        It is None where there is no state.
        """
        if (state := self.fitted.state) is None:
            return None
        seen = windows(self.held, self.history)
        reader, rows = replace(self.predictor, windows=seen), seen[:, -1]
        return pl.DataFrame(
            {"row": rows, "unit": self.held.units[rows]}
            | state.as_columns("state", self.truth[rows])
            | state.as_columns("read", reader.read_true(seen, "true"))
            | state.as_columns("permuted_read", reader.read_true(seen, "permuted"))
        )

    def start_rows(self) -> pl.DataFrame:
        """The table `starts`: each start's row and unit, and with a state its reading and its match in training."""
        state, code, history = self.fitted.state, self.fitted.code, self.history
        starts = self.windows[:, history - 1]
        rows = pl.DataFrame({"row": starts, "unit": self.held.units[starts]})
        if state is None:
            return rows
        taken, actions = code(self.train, self.pool[:, history]), code(self.held, self.windows[:, history])
        known = Starts(state.encode(self.train.table[self.pool[:, history - 1]]), taken)
        matched = match(state, known, Starts(self.truth[starts], actions), self.cell.seed).matched
        return rows.with_columns(
            matched_row=self.pool[matched, -1],
            **state.as_columns("state", self.truth[starts]),
            **state.as_columns("true_read", self.predictor.read_true(self.windows[:, :history])),
        )

    def surprise_columns(self) -> pl.DataFrame:
        """For each start and step, the part of the action that the true window before it does not predict."""
        code, history, seen = self.fitted.code, self.history, self.pool[:, : self.history]
        frames = Coordinates(self.fitted.frames, self.train.at(self.fitted.site), seen).side_by_side(seen)
        ends, index = np.unique(self.windows[:, history:], return_inverse=True)
        before = self.predictor.coordinates.side_by_side(self.held.lineage(ends, history)[:, :-1])
        action_surprise = surprises(frames, code(self.train, self.pool[:, history]), before, code(self.held, ends))
        return pl.DataFrame({f"surprise_{n}": column[index.ravel()] for n, column in enumerate(action_surprise.T)})

    def overlap_rows(self, state: State) -> pl.DataFrame:
        """The table `overlap`: how far each held-out action lies from what the state at its own step predicts.

        Single steps are used because, over a whole sequence, even a fixed policy would look random.
        """
        known, held = (windows(forest, 2, MOST_STARTS) for forest in (self.train, self.held))
        train = Starts(state.encode(self.train.table[known[:, 0]]), self.fitted.code(self.train, known[:, 1]))
        matching = match(state, train, Starts(self.truth[held[:, 0]], self.fitted.code(self.held, held[:, 1])), 0)
        return pl.DataFrame({"row": held[:, 1], "unit": self.held.units[held[:, 1]]} | matching.unexplained)

    def step_rows(self, matched_rows: Array | None = None) -> tuple[pl.DataFrame, Floats]:
        """Roll out every start, and return the table `steps` and a few starts' predicted frames for the audit.

        With `matched_rows`, each start is also rolled out under the actions of its match in training.
        """
        predictor, state, history, horizon = self.predictor, self.fitted.state, self.history, self.cell.protocol.horizon
        plans = None if matched_rows is None else self.train.lineage(matched_rows, horizon - 1)
        stored, frames = evenly_spaced(len(self.windows), STORED_STARTS), []
        table: dict[str, Array] = {}
        for batch in self.scheduler.counting(list(predictor.batches()), "Rolling out"):
            rows = self.windows[batch]
            keep = stored[(stored >= batch.start) & (stored < batch.stop)] - batch.start
            ours, true = predictor.predict(rows, keep=keep), predictor.coordinates[rows[:, history - 1 :]]
            columns = {
                "start": np.repeat(np.arange(batch.start, batch.stop), horizon),
                "step": np.tile(np.arange(1, horizon + 1), len(rows)),
                "row": rows[:, history:].ravel(),
                "diverged": ours.diverged.ravel(),
                "error": np.square(ours.frames - true[:, 1:]).sum(axis=2).ravel(),
                "staying": np.square(true[:, :1] - true[:, 1:]).sum(axis=2).ravel(),
            }
            if state is not None and ours.readings is not None:
                seen = np.lib.stride_tricks.sliding_window_view(rows[:, 1:], history, axis=1).reshape(-1, history)
                columns |= state.as_columns("state", self.truth[seen[:, -1]])
                columns |= state.as_columns("true_read", predictor.read_true(seen))
                columns |= state.as_columns("read", ours.readings.reshape(-1, len(state)))
                if plans is not None:
                    theirs = np.asarray(predictor.predict(rows, (self.train, plans[batch])).readings)
                    columns |= state.as_columns("matched_read", theirs.reshape(-1, len(state)))
            # Whole columns are filled in place, so that Polars and `Rollouts` can share them with no copy.
            table = table or {name: np.empty(len(self.windows) * horizon, c.dtype) for name, c in columns.items()}
            for name, column in columns.items():
                table[name][batch.start * horizon : batch.stop * horizon] = column
            frames.append(ours.samples)
        return pl.DataFrame(table), np.concatenate(frames, axis=1)

    def choice_rows(self) -> pl.DataFrame:
        """The table `choices`: whether the true actions predict the true frame better than other starts' actions do."""
        predictor, history, horizon = self.predictor, self.history, self.cell.protocol.horizon
        starts = evenly_spaced(len(self.windows), CHOICE_STARTS)
        draws = stream(self.cell.seed, "rival-actions").random((len(starts), CHOICES - 1))
        rivals, credits = self.pool[(draws * len(self.pool)).astype(np.int64), history:], []
        for batch in predictor.batches(len(starts)):
            rows = self.windows[starts[batch]]
            true, own = predictor.coordinates[rows[:, history:]], actions_at(self.held, rows[:, history:])
            distances = np.empty((CHOICES, len(rows), horizon))
            for index, plan in enumerate([None, *((self.train, each) for each in rivals[batch].swapaxes(0, 1))]):
                made = predictor.predict(rows, plan, read=False)
                distances[index] = np.where(made.diverged, np.inf, np.square(made.frames - true).sum(2))
                if plan is not None:  # Until its actions part from the true ones, it is no rival.
                    same = (actions_at(*plan) == own).reshape(len(rows), horizon, -1).all(axis=2)
                    distances[index][np.logical_and.accumulate(same, axis=1)] = np.inf
            nearest = distances <= distances.min(axis=0) * (1 + _TIE)
            credits.append(np.where(np.isfinite(distances[0]), nearest[0] / nearest.sum(axis=0), 0.0))
        steps = np.tile(np.arange(1, horizon + 1), len(starts))
        return pl.DataFrame({"start": np.repeat(starts, horizon), "step": steps, "choice": np.vstack(credits).ravel()})


@dataclass(frozen=True)
class Rollouts:
    """The true and the read states along every start's rollout, as the tables `starts` and `steps` hold them."""

    cell: RolloutCell
    state: State
    starts: pl.DataFrame
    steps: pl.DataFrame

    @cached_property
    def units(self) -> Array:
        """The unit of each start."""
        return self.starts["unit"].to_numpy()

    def at(self, name: str, step: int) -> Floats:
        """The states `name` (such as `read`) of every start at one step, counted from 1: (starts, variables)."""
        rows = slice(step - 1, None, self.cell.protocol.horizon)
        columns = [self.steps[f"{name}_{index}"].to_numpy()[rows] for index in range(len(self.state))]
        return np.array(columns, np.float64).T

    def by_step(self, name: str) -> Iterator[Floats]:
        """The states `name` at each step in turn, so that the steps are never all copied at once."""
        return (self.at(name, step) for step in range(1, self.cell.protocol.horizon + 1))

    @cached_property
    def _changes_and_gains(self) -> tuple[list[list[Change]], Floats]:
        """Measure `changes` and `summed_gains` in one pass, keeping no step's own gains."""
        start, read_start = (self.state.from_columns(name, self.starts) for name in ("state", "true_read"))
        ends = zip(*map(self.by_step, ("state", "true_read", "read")), strict=True)
        gates, seed, horizon = self.cell.gates, self.cell.seed, self.cell.protocol.horizon
        by_step, gains = [], np.zeros((len(self.state), 2, len(start)))
        for step, (end, true, read) in enumerate(ends, start=1):
            walks = Walks(start, end, read_start, true, read, self.units)
            found = changes(self.state, walks, gates, seed, intervals=step == horizon)
            for change, total, values in zip(found, gains, end.T, strict=True):
                if change.moves and change.gains is not None:
                    total[:, change.variable.known(values)] += change.gains
            by_step.append([replace(change, gains=None) for change in found])
        return by_step, gains

    @property
    def changes(self) -> list[list[Change]]:
        """Each variable's change from the start to each step, indexed by step − 1 and then by variable."""
        return self._changes_and_gains[0]

    @property
    def summed_gains(self) -> Floats:
        """(variables, 2, starts): each variable's `Change.gains`, summed over the steps at which it moves."""
        return self._changes_and_gains[1]

    @cached_property
    def change_checks(self) -> list[list[Check]]:
        """The `change` checks as they would stand with each step as the horizon, indexed by step − 1."""
        count, gates = len(np.unique(self.units)), self.cell.gates
        advice = (
            f"Only {count} are long enough for the history and the horizon. Lower those, or record more: it takes "
            f"about {5 * gates.min_units} such episodes in all."
            if count < gates.min_units
            else "Try another horizon, or hold out more."
        )
        steps = enumerate(self.changes, start=1)
        return [change_checks("change", self.state, found, gates, f" by step {at}", advice) for at, found in steps]

    @property
    def reach(self) -> int:
        """The last step of the first run of steps at which change passes. Only a failure breaks a run."""
        reach = 0
        for step, checks in enumerate(self.change_checks, start=1):
            if reach and any_fail(checks):
                break
            reach = step if all_pass(checks) else reach
        return reach

    def captured(self, step: int) -> dict[str, float]:
        """The captured share of each variable that moves by this step, by the variable's name."""
        return captured_shares(self.changes[step - 1])

    @cached_property
    def counted(self) -> Array:
        """A mask (horizon, starts, variables) of where a variable moves, and its true value is no unseen label."""
        moves = np.array([[change.moves for change in found] for found in self.changes])
        known = [
            np.column_stack([variable.known(values) for variable, values in self.state.each(truth)])
            for truth in self.by_step("state")
        ]
        return moves[:, None] & np.stack(known)


def latent_metrics(steps: pl.DataFrame, choices: pl.DataFrame) -> Metrics:
    """The ungated metrics that need no state: each step's latent error, `choice` and share of diverged starts."""
    horizon = int(steps["step"].to_numpy().max())
    diverged, error, staying = (steps[n].to_numpy().reshape(-1, horizon) for n in ("diverged", "error", "staying"))
    choice = choices["choice"].to_numpy().reshape(-1, horizon)
    metrics: Metrics = {}
    for index in range(horizon):
        lost, moved = diverged[:, index], staying[:, index].sum()
        metrics[f"latent_error.{index + 1}"] = (
            np.sqrt(error[:, index].sum() / moved) if moved and not lost.any() else None
        )
        metrics[f"choice.{index + 1}"] = choice[:, index].mean()
        metrics[f"diverged.{index + 1}"] = lost.mean() if lost.any() else None
    return metrics | {"choice": metrics[f"choice.{horizon}"]}
