"""The claim `intervention`, from a simulator's stored branches and the model's predictions along them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.figures import Near, Stage
from latentcert.audit.forest import Forest
from latentcert.audit.ridge import small_blocks
from latentcert.audit.rollout.fit import has_model, has_readout
from latentcert.audit.rollout.frames import Frames, sliding_windows
from latentcert.audit.rollout.rows import Rows
from latentcert.audit.state.checks import check_worst
from latentcert.audit.state.evidence import WILD, Evidence
from latentcert.audit.state.ratios import ROUNDING, Estimate, ratio
from latentcert.audit.state.readers import Probes
from latentcert.audit.state.variables import Space, label_codes
from latentcert.checks.arrays import Array, Bundle, Floats

INTERVENTION = "intervention"
_SAME = 1e-9


def intervention(stage: Stage, rows: Rows, evidence: Evidence | None) -> None:
    """Adds the claim's checks and metrics, and holds the variables that are said to be `exact` to the branches."""
    stored, probes = rows.held.part.bundle, rows.fit.probes
    exact = [False] * len(evidence.space.judged) if evidence else []
    if "branches" not in stored.tables:
        stage.check(INTERVENTION, "drawn", 0.0, ">", 0.0, "ours", prerequisite=True)
    else:
        table = stored.tables["branches"].with_columns(unit=pl.lit(""))
        part = Forest(Bundle(stored.under("branches"), {"observations": table}, stored.facts), [], roots_only=False)
        mapped = has_model(rows.cell) or rows.fit.linear.coding.knows(part, np.flatnonzero(part.parent >= 0))
        if evidence and probes and mapped:
            branches = _read_branches(rows, probes, evidence, part)
            _judge(stage, branches, rows.cell.gates)
            exact = branches.exact().tolist()
        else:
            stage.untestable(INTERVENTION, "captured", origin="ours")
    if evidence:
        rows.held.here.equal("table variables: the column exact", [each.exact for each in evidence.space.judged], exact)


@dataclass(frozen=True)
class Repeats:
    """Which steps of a set of branches are valid, by start, sequence, repeat and step; and sums over the repeats."""

    space: Space
    valid: Array

    @property
    def others(self) -> Floats:
        """(n − 1) ÷ (R(R − 1)), by start, sequence and step."""
        count = self.valid.shape[2]
        return (self.valid.sum(axis=2) - 1)[..., None] / (count * (count - 1))

    @property
    def weight(self) -> Floats:
        """w: the share of the pairs of repeats that are valid, by start and step."""
        return np.mean(self.others * self.valid.sum(axis=2)[..., None], axis=1)

    def masked(self, values: Floats) -> Floats:
        """The values, with 0 where they are not valid."""
        return np.where(self.valid[..., None], values, 0.0)

    def product(self, values: Floats) -> Floats:
        """P: the mean product of two different repeats, by start, step and variable."""
        values, count = self.masked(values), self.valid.shape[2]
        pairs = values.sum(axis=2) ** 2 - np.sum(values**2, axis=2)
        return self.space.summed(pairs).mean(axis=1) / (count * (count - 1))

    def sizes(self, change: Floats) -> tuple[Floats, Floats]:
        """The size and the noise of a change, by step and variable."""
        squares = np.mean(self.others * self.space.summed(np.sum(self.masked(change) ** 2, axis=2)), axis=1)
        size, square = (each.sum(axis=0) / self.weight.sum(axis=0) for each in (self.product(change), squares))
        return size, square - size

    def divisors(self, change: Floats, floor: Floats) -> tuple[Floats, Floats]:
        """B, each start's divisor, and the scale that it is brought to."""
        size, noise = self.sizes(change)
        scale = np.maximum(np.maximum(size, floor), 0.2 * noise) + 1e-18
        return self.product(change) + self.weight * (scale - size), scale


class Branches:
    """The true states y, their readings r and the predictions p along a part's branches, in the variables' columns."""

    def __init__(self, space: Space, y: Floats, r: Floats, p: Floats, valid: Array) -> None:
        """`y` and `r` are by start, sequence, repeat and step from 0, and `p` by start, sequence and step from 1."""
        self.space, self.y, self.r, self.p = space, y, r, p[:, :, None]
        self.own, self.both = Repeats(space, valid), Repeats(space, valid[:, :1] & valid[:, 1:])
        self.change = y[..., 1:, :] - y[..., :1, :]
        self._with_first = Repeats(space, valid & valid[:, :, :1])
        self.noiseless = self._nothing(self._with_first.masked((y - y[:, :, :1])[..., 1:, :]))
        self.unaffected = self._nothing(self.both.masked(_between(y[..., 1:, :])))

    def _nothing(self, differences: Floats) -> Array:
        """For each variable, whether none of these differences is over 1e-9."""
        return self.space.summed(np.sum(np.abs(differences) > _SAME, axis=(0, 1, 2, 3))) == 0

    def exact(self) -> Array:
        """For each variable, whether neither it nor its reading differs between repeats."""
        r = self.r[..., 1:, :]
        apart, moved = (
            self.space.summed(np.sum(self._with_first.masked(r - other) ** 2, axis=(0, 1, 2, 3)))
            for other in (r[:, :, :1], self.r[..., :1, :])
        )
        return self.noiseless & (apart <= 1e-4 * moved)

    def _floor(self) -> Floats:
        """The least scale of each variable's change at each step, which a still variable takes from those that move."""
        size, products = self.own.sizes(self.change)[0], self.own.product(self.change)
        largest, spread = size.max(axis=0), np.sqrt(len(products) * products.var(axis=0, ddof=1))
        clear = products.sum(axis=0) > 4 * np.maximum(spread, 1e-300 + 1e-9 * np.abs(products).sum(axis=0))
        moves = np.where(self.noiseless, largest > 1e-4 * largest.max(), clear.any(axis=0))
        usual = size[:, moves].sum(axis=1, keepdims=True) / max(moves.sum(), 1)
        return np.where(moves & (size >= 1e-4 * largest), 0.0, np.maximum(0.01 * largest, usual))

    def _misses(self, target: Floats) -> tuple[Floats, Floats]:
        """A, each start's miss of the change and of the effect, against the true states or their readings."""
        space, own, start = self.space, self.own, self.r[:, :, :1, :1]
        limit = 3 * np.maximum(1, np.abs(own.masked(self.change)).max(axis=(0, 1, 2)))
        error = own.masked(target[..., 1:, :] - start - (self.p - start).clip(-limit, limit))
        misread = own.masked((self.y - self.r)[..., :1, :])
        along, size = (space.summed(np.sum(each * misread, axis=(0, 1, 2))) for each in (error, misread))
        excused = space.by_column(np.clip(along / np.maximum(size, 1e-300), 0, 1)) * misread
        change, effect = own.product(error - excused), self.both.product(_between(error))
        for place, (variable, columns) in enumerate(zip(space.judged, space.slices, strict=True)):
            if variable.kind == "label" and not self.noiseless[place]:
                regret = self._regret(label_codes(variable.logged[0].width)[:-1], columns, target)
                if regret is not None:
                    change[..., place], effect[..., place] = regret.mean(axis=1), regret.sum(axis=1)
        return change, effect

    def _regret(self, codes: Floats, columns: slice, target: Floats) -> Floats | None:
        """How much worse each sequence's predicted label does than the other repeats' choice; None if it names none."""
        p, t = self.p[..., columns], self.own.masked(target[..., 1:, columns])
        if np.abs(p - codes[np.argmax(p @ codes.T, axis=-1)]).max() > _SAME:
            return None
        best = codes[np.argmax((0.5 * p + t.sum(axis=2, keepdims=True) - t) @ codes.T, axis=-1)]
        return np.sum(self.own.others * self.own.masked((t - p) ** 2 - (t - best) ** 2).sum(axis=2), axis=-1)

    def shares(self, models: int) -> dict[str, Estimate]:
        """The share of the change and of the effect that the model captures, by step and variable."""
        of_change, scale = self.own.divisors(self.change, self._floor())
        divisors = of_change, self.both.divisors(_between(self.change), 0.005 * scale)[0]
        outside = self.unaffected & [each.excusable for each in self.space.judged]
        found, misses = {}, zip(self._misses(self.y), self._misses(self.r), strict=True)
        for name, below, aboves in zip(("captured", "effect_captured"), divisors, misses, strict=True):
            starts = np.arange(len(below))
            true, read = (ratio(above, below, starts, 2 * scale.size, models=models).share() for above in aboves)
            value, low = np.where(outside, read.value, true.value), np.where(outside, read.low, true.low)
            found[name] = Estimate(value, low, np.where(outside, read.high, np.maximum(true.high, read.high)))
        return found


def _between(values: Floats) -> Floats:
    """The first sequence's values less the second's, as one sequence."""
    return values[:, :1] - values[:, 1:]


def _judge(stage: Stage, branches: Branches, gates: dict[str, float]) -> None:
    """Adds the checks and metrics of `intervention`."""
    valid = branches.own.valid
    stage.measure(f"{INTERVENTION}.starts", valid.shape[0])
    stage.measure(f"{INTERVENTION}.repeats", valid.shape[2])
    wild = (np.abs(branches.p) >= WILD).any(axis=-1) & valid
    stage.check(INTERVENTION, "wild", float(wild.any(axis=(1, 2, 3)).sum()), "==", 0.0, "ours")
    if np.sum(branches.both.valid.sum(axis=(1, 2)) >= 2, axis=0).min() < gates["min_units"]:
        stage.untestable(INTERVENTION, "captured", origin="ours")
        return
    for name, shares in branches.shares(int(gates["models"])).items():
        check_worst(stage, INTERVENTION, name, branches.space, shares, range(1, valid.shape[3] + 1), gates["captured"])
        stage.measure(f"{INTERVENTION}.{name}", Near(shares.value.min(), ROUNDING))
    if branches.unaffected.all():
        stage.untestable(INTERVENTION, "effect", origin="ours")


def _read_branches(rows: Rows, probes: Probes, evidence: Evidence, part: Forest) -> Branches:
    """Reads the branches and their evidence, and holds it to the linear reader and to linear dynamics on trial."""
    held, fit, history, space = rows.held, rows.fit, rows.history, evidence.space
    held.here.on_trust("That the stored branches came from the simulator, under actions that were drawn at random.")
    stored = part.bundle.arrays["rows"]
    last = np.maximum.accumulate(np.where(stored >= 0, np.arange(stored.shape[-1]), 0), axis=-1)
    path, valid = np.take_along_axis(stored, last, axis=-1), stored[..., history:] >= 0
    y = space.columns(probes.states(part)[path[..., history - 1 :]])
    r = held.array(f"{INTERVENTION}/read", y.shape)
    p = held.array(f"{INTERVENTION}/predicted", y[:, :, 0, 1:].shape)
    frames, reader, blur = Frames(part.site(fit.site), fit.projection), probes.readers["reader"], fit.blur
    width = path[0].size * max(history * frames.width, fit.widest)
    for block in () if has_readout(rows.cell) else small_blocks(len(path), width):
        points = sliding_windows(frames[path[block]], history)
        counted = np.concatenate([np.ones_like(valid[block, ..., :1]), valid[block]], axis=-1)
        evidence.hold(f"{INTERVENTION}/read", r[block][counted], reader, points[counted], blur)
        if not has_model(rows.cell):
            longest = valid[block].sum(axis=-1).argmax(axis=-1)[..., None, None]
            own, reached = (
                np.concatenate(np.take_along_axis(each[block], longest, 2)[:, :, 0]) for each in (path, valid)
            )
            true = frames[own[:, :history]]
            rolled = fit.linear.roll(true, fit.linear.coding(part, own[:, 1:]))
            rows.hold_predicted(evidence, f"{INTERVENTION}/predicted", np.concatenate(p[block]), true, rolled, reached)
    return Branches(space, y, r, p, valid)
