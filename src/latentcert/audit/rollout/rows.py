"""Finds a rollout's judged starts, and recomputes their evidence as far as it was neither learnt nor the user's."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.cell import Cell
from latentcert.audit.findings import Bounded
from latentcert.audit.forest import Forest, Held, spread_evenly
from latentcert.audit.ridge import small_blocks
from latentcert.audit.rollout.fit import Fit, has_model, has_readout
from latentcert.audit.rollout.frames import Frames, repeats, sliding_windows, windows
from latentcert.audit.rollout.linear import Rolled
from latentcert.audit.state.evidence import Evidence
from latentcert.audit.state.readers import Probes
from latentcert.audit.state.starts import Starts, branches, most_starts, share_of, units_of
from latentcert.audit.state.variables import Space
from latentcert.checks.arrays import Array, Floats

_WITHOUT_A_STATE, _MOST_STORED = 2000, 16
_LOST_NUMBER, _LOST_LABEL = 1e6, -1.0


@dataclass(frozen=True)
class PartStarts:
    """The judged starts of one part, with its frames."""

    name: str
    starts: Starts
    frames: Frames
    first: int
    """The place of the first of them among all the judged starts."""


class Rows:
    """A held part's judged starts, and the recomputation of the evidence on them."""

    def __init__(self, cell: Cell, fit: Fit, held: Held, columns: int | None) -> None:
        """Picks the starts for a state of that many `columns`, and leaves out those that repeat a training start."""
        self.cell, self.fit, self.held = cell, fit, held
        self.history, self.horizon = cell.protocol["history"], cell.protocol["horizon"]
        most = self._most = most_starts(self.horizon, columns) if columns else _WITHOUT_A_STATE
        parts = {"dev" if held.prefix else "test": held.part}
        if cell.protocol["folds"]:
            parts, most = dict(zip(("train", "dev"), held.known, strict=True)) | parts, 2 * most
        self.judged = list[PartStarts]()
        paths = self._stored_paths()
        for name, part in parts.items():
            firsts = self._firsts(part, share_of(most, part, parts.values()) if len(parts) > 1 else most)
            place = sum(len(each.starts) for each in self.judged)
            if part is held.part:
                repeated = self._repeated(firsts, held.known[0], paths[place:, 0])
                firsts, self.repeats = firsts[~repeated], int(repeated.sum())
            starts = Starts.following(part, firsts, self.history, self.horizon, claimed=paths[place:][: len(firsts)])
            frames = fit.known if part is held.known[0] else Frames(part.site(fit.site), fit.projection)
            self.judged.append(PartStarts(name, starts, frames, place))
        self.own = self.judged[-1]
        """Those of the held part."""
        self.valid = np.concatenate([each.starts.valid for each in self.judged])

    def _firsts(self, part: Forest, most: int) -> Array:
        """The rows in which the first steps of at most that many evenly spread starts end."""
        firsts = np.flatnonzero(part.depth >= self.history)
        return firsts[spread_evenly(len(firsts), most)]

    def opened(self) -> list[Starts]:
        """The open parts' starts, as far as their first step. With `folds` no part is open."""
        known = [] if self.cell.protocol["folds"] else self.held.known
        return [Starts.following(part, self._firsts(part, share_of(self._most, part, known)), 1, 1) for part in known]

    def _stored_paths(self) -> Array:
        """The row of each start's each step, as the table `steps` has it; -1 where it has none."""
        table = self.held.table("steps")
        start, step, row = np.zeros((3, 0), np.int64) if table is None else table["start", "step", "row"].to_numpy().T
        paths = np.full((len(np.unique(start)), self.horizon), -1)
        paths[np.unique(start, return_inverse=True)[1], step - 1] = row
        return paths

    def _repeated(self, firsts: Array, train: Forest, stored: Array) -> Array:
        """Which held starts repeat one of train. Where that hangs on a branch, the `stored` ones do not."""
        part, site = self.held.part, self.fit.site
        if not (branches(part) or branches(train)):
            return repeats(part, firsts, train, site, self.history, self.horizon)
        return repeats(part, firsts, train, site, self.history, 1) & ~np.isin(firsts, stored)

    def lacks_a_map(self) -> bool:
        """Whether linear dynamics are on trial, and a held start takes a discrete action for which they have no map."""
        starts, coding = self.own.starts, self.fit.linear.coding
        return not has_model(self.cell) and not coding.knows(starts.part, starts.path[:, 1:])

    def starts(self) -> Array:
        """Recomputes the table `starts`, and returns a number for each start's unit."""
        units = np.concatenate([each.starts.units for each in self.judged])
        place = np.arange(len(self.judged)).repeat([len(each.starts) for each in self.judged])
        rows = np.concatenate([each.starts.path[:, 0] for each in self.judged])
        names = np.array([each.name for each in self.judged], object)
        self.held.settle_columns("starts", {"part": names[place], "row": rows, "unit": units})
        return units * len(self.judged) + place

    def truth(self, probes: Probes) -> Floats:
        """The logged state at each judged start and each of its steps."""
        return np.concatenate([probes.states(each.starts.part)[each.starts.path] for each in self.judged])

    def probe(self, probes: Probes, space: Space) -> pl.DataFrame:
        """Recomputes the table `probe`: the true state and its readings in each window of the held part."""
        part, walks = self.held.part, windows(self.held.part, self.history)
        read, permuted = (
            probes.read(
                kind, self.own.frames.windows(walks.rows), self.fit.blur, self.held.taken("probe", name, len(walks))
            )
            for kind, name in (("reader", "read"), ("permuted", "permuted_read"))
        )
        learnt = [each.flexible or has_readout(self.cell) for each in space.judged for _ in each.logged]
        read.values[:, learnt] = self.held.taken("probe", "read", len(walks))[:, learnt]
        columns = {"row": walks.end, "unit": units_of(part, self.horizon)[walks.end]}
        states = Bounded.within(probes.states(part)[walks.end], 1e-12)
        return self.held.settle_columns("probe", columns | {"state": states, "read": read, "permuted_read": permuted})

    def steps(self, evidence: Evidence | None) -> pl.DataFrame:
        """Recomputes the table `steps`, and holds the state's evidence to the frames that can be had."""
        start, step = np.nonzero(self.valid)
        errors, staying = Bounded.within(np.zeros(self.valid.shape)), Bounded.within(np.zeros(self.valid.shape))
        diverged = np.zeros(self.valid.shape, bool)
        if has_model(self.cell):
            errors.values[self.valid] = np.abs(self.held.taken("steps", "error", len(start)))
            diverged[self.valid] = self.held.taken("steps", "diverged", len(start))
            diverged = np.logical_or.accumulate(diverged, axis=1)
        for judged in self.judged:
            width = max(self.history * judged.frames.width, self.fit.widest)
            for block in small_blocks(len(judged.starts), (self.history + self.horizon) * width):
                places = judged.first + np.arange(block.start, block.stop)
                true = judged.frames[judged.starts.rows[block]]
                staying[places] = self._distances(true, true[:, self.history - 1, None], 0.0)
                if evidence:
                    self._hold_true(evidence, places, true)
                if not has_model(self.cell):
                    starts = judged.starts[block]
                    actions = self.fit.linear.coding(starts.part, starts.rows[:, 1:])
                    rolled = self.fit.linear.roll(true[:, : self.history], actions)
                    diverged[places], errors[places] = rolled.diverged, self._predicted(evidence, places, true, rolled)
        if has_model(self.cell):
            chosen = spread_evenly(len(self.own.starts), _MOST_STORED)
            places, true = self.own.first + chosen, self.own.frames[self.own.starts.rows[chosen]]
            frames = self.held.array("predicted/frames", true[:, self.history :].shape)
            rolled = Rolled(frames, diverged[places], 1e-13 * np.linalg.norm(frames, axis=2))
            errors[places] = self._predicted(evidence, places, true, rolled)
        rows = np.concatenate([each.starts.path[:, 1:] for each in self.judged])
        columns = {"start": start, "step": step + 1, "row": rows[self.valid], "diverged": diverged[self.valid]}
        states = self._states(self.fit.probes, evidence, diverged[self.valid]) if self.fit.probes else {}
        distances = {"error": errors[self.valid], "staying": staying[self.valid]}
        return self.held.settle_columns("steps", columns | distances | states)

    def _distances(self, true: Floats, frames: Floats, drift: Floats | float) -> Bounded:
        """The squared distances of frames from the true ones of each step, where they may be off by `drift`."""
        found, drift = np.sum((true[:, self.history :] - frames) ** 2, axis=-1), drift + self.fit.blur
        return Bounded(found, drift * (2 * np.sqrt(found) + drift))

    def _hold_true(self, evidence: Evidence, places: Array, true: Floats) -> None:
        """Holds the stored readings of these starts' true frames to the linear reader."""
        if self.fit.probes and not has_readout(self.cell):
            counted = np.column_stack([np.ones(len(places), bool), self.valid[places]])
            points, stored = sliding_windows(true, self.history)[counted], evidence.read[places][counted]
            evidence.hold("state/read", stored, self.fit.probes.readers["reader"], points, self.fit.blur)

    def _predicted(self, evidence: Evidence | None, places: Array, true: Floats, rolled: Rolled) -> Bounded:
        """Holds these starts' stored predictions to their predicted frames, and returns the frames' errors."""
        if evidence:
            stored = evidence.predicted[places]
            self.hold_predicted(evidence, "state/predicted", stored, true, rolled, self.valid[places])
        return self._distances(true, rolled.frames, rolled.drift)

    def hold_predicted(
        self, evidence: Evidence, name: str, stored: Floats, true: Floats, rolled: Rolled, valid: Array
    ) -> None:
        """Holds `stored` rows of the array `name` to the frames that were `rolled` out from the `true` contexts."""
        if self.fit.probes and not has_readout(self.cell):
            counted = valid & ~rolled.diverged
            points = sliding_windows(np.hstack([true[:, 1 : self.history], rolled.frames]), self.history)[counted]
            drift = self.history * np.maximum.accumulate(rolled.drift + self.fit.blur, axis=1)[counted]
            # The mean of several samples' labels is not the label of their mean frame.
            labels = self.held.claimed.metrics["samples"] == 1
            evidence.hold(name, stored[counted], self.fit.probes.readers["reader"], points, drift, labels)

    def _states(self, probes: Probes, evidence: Evidence | None, diverged: Array) -> dict[str, Bounded]:
        """The columns of the table `steps` that give the true and the predicted state."""
        truth = self.truth(probes)[:, 1:][self.valid]
        read = self.held.taken("steps", "read", len(truth)).astype(np.float64)
        if evidence:
            evidence.require("wild", evidence.wild[self.valid][diverged].all(), "leaves out a rollout that diverged")
            read = evidence.space.nearest(evidence.predicted[self.valid], read)
        read[diverged] = [_LOST_LABEL if each.labels else _LOST_NUMBER for each in probes.variables]
        return {"state": Bounded.within(truth, 1e-12), "read": Bounded.within(read, 1e-9)}
