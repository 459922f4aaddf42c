"""Recomputes rollout's tables of evidence, as far as they did not come of the user's code."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from latentcert.audit.cell import Cell
from latentcert.audit.findings import Findings, as_frame
from latentcert.audit.forest import Held, Walks, spread_evenly
from latentcert.audit.inference import stream
from latentcert.audit.ridge import small_blocks
from latentcert.audit.rollout.fit import Fit, has_model, has_readout
from latentcert.audit.rollout.linear import Frames, Rolled, action_codes, repeats, starts, windows
from latentcert.audit.state.change import ByVariable
from latentcert.audit.state.effect import MOST_STARTS, Matching, surprises
from latentcert.audit.state.readers import Reader, Variable
from latentcert.checks.arrays import Array, Floats

_LARGEST = 1e6
_LOST_LABEL = -2
_STEPS = "steps"
_MOST_STORED = 16
_CHOICES = "choices"
_MOST_CHOSEN, _RIVALS = 256, 15
_TIE = 1 + 1e-9


@dataclass(frozen=True)
class Bounded:
    """Recomputed values, each with how far rounding could move it."""

    values: Floats
    slack: Floats

    @classmethod
    def within(cls, values: Floats, slack: Floats | float = 0.0) -> "Bounded":
        """Gives values a slack, by default none."""
        return cls(values, np.zeros(values.shape) + slack)

    @classmethod
    def joined(cls, blocks: Iterable["Bounded"]) -> "Bounded":
        """Joins blocks of bounded values into one."""
        values, slack = zip(*((block.values, block.slack) for block in blocks), strict=True)
        return cls(np.concatenate(values), np.concatenate(slack))


def squared_distances(one: Floats, other: Floats, drift: Floats | float) -> Bounded:
    """The squared distances along the last axis, where the two sides may be nearer or farther by `drift`."""
    found = np.sum((one - other) ** 2, axis=-1)
    return Bounded(found, drift * (2 * np.sqrt(found) + drift))


def _numeric(variables: list[Variable]) -> Array:
    """Whether each variable is a number, and not a label."""
    return np.array([each.labels is None for each in variables])


def read_windows(reader: Reader, points: Floats, drift: Floats | float, claimed: Array | None) -> Bounded:
    """Reads the state from windows of frames, each of which may be off by `drift`."""
    found = Bounded.within(reader.read(points, claimed))
    for place in np.flatnonzero(_numeric(reader.variables)):
        part = reader.parts[place]
        found.slack[:, place] = part.blur(points) + drift * np.linalg.norm(part.weights)
    return found


def read_samples(reader: Reader, samples: Floats, drift: Floats, diverged: Array, claimed: Array | None) -> Bounded:
    """Reads the state from several samples of each predicted window: their mean, or their commonest label."""
    each = [read_windows(reader, points, drift, claimed) for points in samples]
    values, slack = np.array([one.values for one in each]), np.array([one.slack for one in each])
    numeric = _numeric(reader.variables)
    votes = np.sum([values == one for one in values], axis=0)
    commonest = np.where(votes == votes.max(axis=0), values, np.inf).min(axis=0)
    mean, doubt = values.mean(axis=0), slack.mean(axis=0)
    doubt[diverged[:, None] | (np.abs(mean) - doubt > _LARGEST)] = 0
    found = np.where(numeric, mean.clip(-_LARGEST, _LARGEST), commonest)
    return Bounded(with_lost(reader.variables, found, diverged), doubt)


def with_lost(variables: list[Variable], readings: Floats, diverged: Array) -> Floats:
    """The readings, with those of diverged rollouts replaced by the value that marks them as lost."""
    return np.where(diverged[:, None], np.where(_numeric(variables), _LARGEST, _LOST_LABEL), readings)


def are_readings(variables: list[Variable], readings: Floats, predicted: bool) -> bool:
    """Whether stored values could be readings of these variables: known labels, and numbers within bounds."""
    numeric = _numeric(variables)
    numbers, labels = readings[:, numeric], readings[:, ~numeric]
    counts = [each.width for each in variables if each.labels]
    known = (labels == labels.round()) & (labels >= (_LOST_LABEL if predicted else -1)) & (labels < counts)
    return bool(known.all() and np.all(np.abs(numbers) <= _LARGEST))


Table = dict[str, Array | Bounded]


class Rows:
    """A held part's starts, and the recomputation of its tables of evidence that need no prediction."""

    def __init__(self, cell: Cell, fit: Fit, held: Held) -> None:
        """Picks the held part's starts, and leaves out those that repeat a training window."""
        self.cell, self.fit, self.held, self.part, self.train = cell, fit, held, held.part, held.known[0]
        self.history, self.horizon = cell.protocol["history"], cell.protocol["horizon"]
        self.frames = Frames(self.part.site(fit.site), fit.projection)
        self.pool, every = (starts(part, self.history + self.horizon, MOST_STARTS) for part in (self.train, self.part))
        self.kept = every[~repeats(self.part, every, self.train, fit.site, self.history)]
        self.repeats = len(every) - len(self.kept)
        self.settled: set[str] = set()
        self.blur = 1e-12 * fit.linear.size
        """How far rounding could move a true frame's coordinates."""

    def settle(self, name: str, columns: Table) -> pl.DataFrame:
        """Compares a recomputed table with the stored one. Returns the stored if they agree, and else ours."""
        mine = as_frame({key: each.values if isinstance(each, Bounded) else each for key, each in columns.items()})
        slack = as_frame({key: each.slack for key, each in columns.items() if isinstance(each, Bounded)})
        self.settled.add(name)
        return self.held.settle(name, mine, {column.name: column.to_numpy() for column in slack})

    def about(self, name: str) -> Findings:
        """The findings, set to name a table of evidence in each fault."""
        return self.held.here.about(f"table {self.held.prefix}{name}")

    def taken(self, name: str, column: str, count: int) -> Array:
        """Reads a whole stored column that came of the user's code, and so cannot be recomputed."""
        found = self.held.stored(name, column, slice(0, count))
        if found is None:
            raise self.about(name).fatal(f"does not hold {count} rows of the column {column}")
        return found

    def taken_readings(self, probes: ByVariable, name: str, column: str, count: int, predicted: bool) -> Floats:
        """Reads stored readings that came of the user's code, and checks that they are possible."""
        found = self.taken(name, column, count).astype(np.float64)
        if found.shape != (count, len(probes.variables)) or not are_readings(probes.variables, found, predicted):
            raise self.about(name).fatal(f"the columns {column} do not hold readings of the variables")
        return found

    def states(self, probes: ByVariable, rows: Array) -> Bounded:
        """The true states in these rows of the held part."""
        return Bounded.within(probes.states(self.part)[rows], 1e-12)

    def read(self, probes: ByVariable, kind: str, name: str, column: str, rows: Array) -> Bounded:
        """The readings of true windows, by the probe of that kind or the user's readout."""
        if has_readout(self.cell) and kind != "permuted":
            return Bounded.within(self.taken_readings(probes, name, column, len(rows), predicted=False))
        reader = probes.readers[kind]
        return Bounded.joined(
            read_windows(reader, points, self.blur, self.held.stored(name, column, block))
            for block, points in self.frames.windows(rows).blocks(len(reader.bias))
        )

    def probe(self, probes: ByVariable) -> pl.DataFrame:
        """Recomputes the table `probe`: the true state and its readings in each window."""
        walks = windows(self.part, self.history)
        if not len(walks):
            return self.settle("probe", {})
        return self.settle(
            "probe",
            {
                "row": walks.end,
                "unit": self.part.unit[walks.end],
                "state": self.states(probes, walks.end),
                "read": self.read(probes, "true", "probe", "read", walks.rows),
                "permuted_read": self.read(probes, "permuted", "probe", "permuted_read", walks.rows),
            },
        )

    def _matching(self, probes: ByVariable, held: Array, pool: Array) -> Matching:
        """Matches held steps with training steps in like states. Each step is a line of its two rows."""
        states = probes.states(self.part)[held[:, 0]], probes.states(self.train)[pool[:, 0]]
        coding = self.fit.linear.coding
        actions = coding(self.part, held[:, 1]), coding(self.train, pool[:, 1])
        return Matching(probes.variables, states, actions, self.cell.seed)

    def overlap(self, probes: ByVariable) -> pl.DataFrame:
        """Recomputes the table `overlap`: how well the state predicts each held action."""
        held, pool = (windows(part, 2, MOST_STARTS) for part in (self.part, self.train))
        found, slack = self._matching(probes, held.rows, pool.rows).distances()
        columns: Table = {"row": held.end, "unit": self.part.unit[held.source]}
        return self.settle("overlap", columns | {name: Bounded(found[name], slack[name]) for name in found})

    def surprises(self) -> Bounded:
        """What the frames before do not predict of each kept start's actions to come, by start and then step."""
        coding, history = self.fit.linear.coding, self.history
        before = sliding_window_view(self.kept.rows[:, :-1], history, axis=1).reshape(-1, history)
        points = self.frames.windows(before), self.fit.known.windows(self.pool.rows[:, :history])
        actions = coding(self.part, self.kept.rows[:, history:].ravel()), coding(self.train, self.pool.rows[:, history])
        return Bounded.within(*surprises(points, actions, self.held.stored("steps", "surprise", slice(0, len(before)))))

    def starts(self) -> tuple[pl.DataFrame, Walks | None]:
        """Recomputes the table `starts`. Also returns each one's matched training start, where there is a state."""
        probes, contexts = self.fit.probes, self.kept.rows[:, : self.history]
        columns: Table = {"row": contexts[:, -1], "unit": self.part.unit[contexts[:, -1]]}
        if probes is None:
            return self.settle("starts", columns), None
        first = slice(self.history - 1, self.history + 1)
        matching = self._matching(probes, self.kept.rows[:, first], self.pool.rows[:, first])
        matched = self.pool[matching.matched]
        columns |= {
            "matched_row": matched.end,
            "state": self.states(probes, contexts[:, -1]),
            "true_read": self.read(probes, "reader", "starts", "true_read", contexts),
        }
        return self.settle("starts", columns), matched

    def blocks(self, count: int, times: int = 1) -> Iterator[slice]:
        """Slices over that many starts, sized for rolling each out that many times."""
        probes, linear = self.fit.probes, self.fit.linear
        width = max(self.history * self.frames.width, len(linear.maps), len(probes.reader.bias) if probes else 0)
        return small_blocks(count, times * (self.history + self.horizon) * width)

    def roll(self, own: Walks, other: Walks | None = None) -> Rolled:
        """Rolls the linear dynamics out from these starts, under their own actions or those of `other` starts."""
        linear = self.fit.linear
        actions = linear.coding(self.part, own.rows[:, 1:])
        if other is not None:
            actions[:, self.history - 1 :] = linear.coding(self.train, other.rows[:, self.history :])
        return linear.roll(self.frames[own.rows[:, : self.history]], actions)


def steps_table(rows: Rows, matched: Walks | None) -> pl.DataFrame:
    """Recomputes the table `steps`. `matched` has a training start for each kept one, where there is a state."""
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
            "true_read": rows.read(probes, "reader", _STEPS, "true_read", true),
            "surprise": rows.surprises(),
        }
    return rows.settle(_STEPS, columns | (_of_the_model(rows) if has_model(rows.cell) else _of_the_maps(rows, matched)))


def _errors(rows: Rows, starts: Walks, frames: Floats, drift: Floats | float) -> Bounded:
    """The squared distances of predicted frames from the true ones, by start and then step."""
    found = squared_distances(frames, rows.frames[starts.rows[:, rows.history :]], drift + rows.blur)
    return Bounded(found.values.ravel(), found.slack.ravel())


def _staying(rows: Rows, starts: Walks) -> Bounded:
    """The squared distances of the true frames from the context's last frame, by start and then step."""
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
    """Reads the state from predicted frames, which `samples` has by sample, start and step."""
    context = rows.frames[starts.rows[:, 1 : rows.history]]
    frames = np.concatenate([np.broadcast_to(context, (len(samples), *context.shape)), samples], axis=2)
    points = sliding_window_view(frames, rows.history, axis=2).swapaxes(3, 4).reshape(len(samples), diverged.size, -1)
    doubt = rows.history * np.maximum.accumulate(drift + rows.blur, axis=1)
    return read_samples(probes.reader, points, doubt.ravel(), diverged.ravel(), claimed)


def _taken(rows: Rows, probes: ByVariable, column: str) -> Floats:
    """Reads a stored column of readings in the table `steps` that came of the user's code."""
    return rows.taken_readings(probes, _STEPS, column, len(rows.kept) * rows.horizon, predicted=True)


def _of_the_maps(rows: Rows, matched: Walks | None) -> Table:
    """Recomputes the predicted columns of the table `steps`, by rolling out the linear dynamics."""
    probes, diverged, pieces = rows.fit.probes, [], dict[str, list[Bounded]]()
    names = ("read", "matched_read") if probes and has_readout(rows.cell) else ()
    returned = {name: _taken(rows, probes, name) for name in names if probes}

    def reading(probes: ByVariable, name: str, block: slice, rolled: Rolled) -> Bounded:
        """The readings of a block of rollouts: recomputed, or as the user's readout gave them."""
        place = slice(block.start * rows.horizon, block.stop * rows.horizon)
        if returned:
            return Bounded.within(with_lost(probes.variables, returned[name][place], rolled.diverged.ravel()))
        claimed = rows.held.stored(_STEPS, name, place)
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
    """The predicted columns of `steps` for a user's model: as stored, but recomputed where frames are stored."""
    probes, count = rows.fit.probes, len(rows.kept) * rows.horizon
    diverged = np.logical_or.accumulate(rows.taken(_STEPS, "diverged", count).reshape(-1, rows.horizon) > 0, axis=1)
    chosen = spread_evenly(len(rows.kept), _MOST_STORED)
    starts, places = rows.kept[chosen], np.arange(count).reshape(diverged.shape)[chosen].ravel()
    samples = _stored_frames(rows, diverged[chosen])

    def with_chosen(stored: Floats, mine: Bounded) -> Bounded:
        """A stored column, with the recomputed values in the rows of the starts whose frames are stored."""
        found = Bounded.within(stored.astype(np.float64))
        found.values[places], found.slack[places] = mine.values, mine.slack
        return found

    errors, drift = rows.taken(_STEPS, "error", count), 1e-13 * np.linalg.norm(samples, axis=3).max(axis=0)
    rows.about(_STEPS).require(np.all(np.isfinite(errors) & (errors >= 0)), "an error is no squared distance")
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
    """Checks and returns the frames that a user's model predicted for a few starts."""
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


def choices_table(rows: Rows) -> pl.DataFrame:
    """Recomputes the table `choices`: whether the true actions' prediction is the nearest to the true frame."""
    chosen = spread_evenly(len(rows.kept), _MOST_CHOSEN)
    starts, count = rows.kept[chosen], len(chosen) * rows.horizon
    draws = stream(rows.cell.seed, "rival-actions").random((len(chosen), _RIVALS))
    rivals = rows.pool.rows[(len(rows.pool) * draws).astype(np.int64)]
    own, theirs = action_codes(rows.part, rows.train)
    differs = own[starts.rows[:, None, rows.history :]] != theirs[rivals[..., rows.history :]]
    parted = np.logical_or.accumulate(differs, axis=2)
    claimed = rows.taken(_CHOICES, "choice", count).reshape(-1, rows.horizon)
    if has_model(rows.cell):
        # The chosen starts are rolled out afresh, so all that is known is how many rivals could share the credit.
        found = _settled(claimed, np.zeros(claimed.shape), True, 1, 1 + parted.sum(axis=1), True)
    else:
        blocks = rows.blocks(len(starts), 1 + _RIVALS)
        found = np.vstack([_credit(rows, starts[each], rivals[each], parted[each], claimed[each]) for each in blocks])
    step = np.tile(np.arange(rows.horizon) + 1, len(chosen))
    return rows.settle(_CHOICES, {"start": chosen.repeat(rows.horizon), "step": step, "choice": found.ravel()})


def _credit(rows: Rows, starts: Walks, rivals: Array, parted: Array, claimed: Floats) -> Floats:
    """The credit of the true actions at each start and step: 1 if they beat their rivals, shared in a tie, else 0."""
    own = rows.roll(starts)
    other = rows.roll(Walks(starts.rows.repeat(_RIVALS, axis=0)), Walks(rivals.reshape(-1, starts.length + 1)))
    true = rows.frames[starts.rows[:, rows.history :]]
    ours = squared_distances(own.frames, true, own.drift + rows.blur)
    theirs = squared_distances(other.frames, true.repeat(_RIVALS, axis=0), other.drift + rows.blur)
    counts = parted & ~other.diverged.reshape(parted.shape)
    distances = np.where(counts, theirs.values.reshape(parted.shape), np.inf)

    def outcome(side: int) -> tuple[Array, Array]:
        """Whether the true actions win, and how many share the credit, with rounding for them (1) or against (-1)."""
        near, far = ours.values - side * ours.slack, distances + side * theirs.slack.reshape(parted.shape)
        least = _TIE * np.minimum(near, far.min(axis=1)).clip(min=0)
        shared_with = far <= (least if side >= 0 else _TIE * near)[:, None]
        return (near <= least) & ~own.diverged, 1 + shared_with.sum(axis=1)

    (must_win, most), (wins, sharing), (may_win, fewest) = map(outcome, (-1, 0, 1))
    return _settled(claimed, wins / sharing, may_win, fewest, most, ~must_win)


def _settled(
    claimed: Floats, mine: Floats, may_win: Array | bool, fewest: Array | int, most: Array, may_lose: Array | bool
) -> Floats:
    """The claimed credit where it is possible (none, or a win shared among `fewest` to `most`), and else ours."""
    sharing = np.round(1 / claimed)
    won = may_win & (fewest <= sharing) & (sharing <= most) & (np.abs(claimed * sharing - 1) <= 1e-12)
    return np.where(won | (may_lose & (claimed == 0)), claimed, mine)
