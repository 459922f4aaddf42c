"""The stored evidence on the state: held to the stored parts, and turned into the errors that the checks sum."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from latentcert.audit.findings import close
from latentcert.audit.forest import Held
from latentcert.audit.state.readers import Reader
from latentcert.audit.state.starts import branches
from latentcert.audit.state.variables import Space
from latentcert.checks.arrays import Array, Floats

WILD = 1000.0
SUSPECT_CHECKS = {
    "change": "captured_in_part",
    "reading": "shown_in_part",
    "effect": "effect_captured",
    "unexplained": "explained_in_part",
}
_MOST_SUSPECTS = 6
_LEARNT = (
    "What was learnt on the open starts, which is scored as stored: the challenger's corrections and bounds, its "
    "suspects, the flags of the table variables other than is_clock, the other actions with the predictions under "
    "them, the metrics overlap and last_action, and every reading of a variable whose reader is flexible."
)


@dataclass(frozen=True)
class Suspect:
    """A part of the starts in which a search of the open ones found the model wrong, or its error unexplained."""

    what: str
    variable: int
    step: int
    where: str
    added: float
    inside: Array
    correction: Floats
    other_correction: Floats


class Evidence:
    """A held part's evidence on the state. The errors have the specification's names, by start, step and column."""

    def __init__(self, held: Held, space: Space, truth: Floats, valid: Array, units: Array, folds: int = 1) -> None:
        """Reads the arrays `state/…`, and holds them to the starts that the auditor found.

        `truth` has the logged states at steps 0 to the horizon, and `units` any numbers that tell the units apart.
        """
        self.space, self.valid, self.units, self._held = space, valid, units, held
        held.here.on_trust(_LEARNT)
        if branches(held.part):
            held.here.on_trust("Which branch each start follows, where a tree has several.")
        (count, horizon), variables, width = valid.shape, len(space.judged), space.width
        fold = self._check_starts(folds)
        self.is_open = fold < folds - 1
        self.open_steps = truth[self.is_open, :2]
        """With folds, the states before and after the first step of each start that the last fold learns from."""

        def by_fold(name: str, *shape: int) -> Floats:
            """A stored array of bounds, with those of each start's own fold."""
            found = self._array(name, folds, *shape)
            return found if folds == 1 else found[fold]

        self.read = self._array("read", count, horizon + 1, width)
        self.predicted, other, self.other_g = (
            self._array(name, count, horizon, width) for name in ("predicted", "other", "other_correction")
        )
        self.wild = self._array("wild", count, horizon) > 0
        far = (np.maximum(np.abs(self.predicted), np.abs(other)) >= WILD).any(axis=2)
        self.require("wild", (self.wild | ~far)[valid].all(), "leaves out an answer that is wild")
        self.g, self.h = np.split(self._array("correction", count, horizon, 2 * width), 2, axis=-1)
        self.added, self.weights = by_fold("added", horizon, 2 * variables), by_fold("weights", horizon, variables)
        limit, glitch = by_fold("limit", horizon, width), by_fold("glitch", horizon + 1, width)[:, 1:]
        for name, bound in {"added": self.added, "weights": self.weights, "limit": limit, "glitch": glitch}.items():
            self.require(name, (bound >= 0).all(), "is negative")

        self.truth = space.columns(truth)
        start, misread = self.read[:, :1], self.truth - self.read
        at_start = misread[:, :1].clip(*np.split(by_fold("start", 2, width), 2, axis=1))
        in_e, in_f = (half * at_start for half in np.split(by_fold("carried", horizon, 2 * width), 2, axis=-1))
        self.m, self.other_m = ((each - start).clip(-limit, limit) for each in (self.predicted, other))
        self.e = self.read[:, 1:] - start - self.m - in_e
        self.f = misread[:, 1:].clip(-glitch, glitch) - in_f
        for number, level in enumerate(self._array("level", folds, horizon, width + 1, width)):
            self.f[fold == number] -= level[:, 0] + np.swapaxes(start[fold == number, 0] @ level[:, 1:], 0, 1)
        self.suspects = self._suspects(held.required("suspects"))

    def require(self, name: str, holds: object, text: str) -> None:
        """Records a fault of the array `state/<name>` unless a condition holds."""
        self._held.here.require(holds, f"{self._held.prefix}state/{name} {text}")

    def _array(self, name: str, *shape: int) -> Floats:
        """The stored array `state/<name>`, which must be finite and have that shape."""
        return self._held.array(f"state/{name}", shape)

    def _check_starts(self, folds: int) -> Array:
        """Checks that the stored validity, units and folds are those of the starts, and returns each one's fold."""
        count = len(self.units)
        with self._held.here.verifying(
            "Starts whose steps, units and true states were taken from the parts: {}.", count
        ):
            units, fold = self._array("units", count), self._array("fold", count).astype(np.int64)
            same = np.array_equal(self._array("valid", *self.valid.shape), self.valid)
            self.require("valid", same, "is not where the episodes end")
            pairs = len(np.unique(np.column_stack([units, self.units]), axis=0))
            same = len(np.unique(units)) == pairs == len(np.unique(self.units))
            self.require("units", same, "does not group the starts as their episodes do")
            if not np.array_equal(fold, units % folds):
                raise self._held.here.fatal(f"{self._held.prefix}state/fold does not follow from the units")
        return fold

    def _suspects(self, table: pl.DataFrame) -> list[Suspect]:
        """Reads each suspect of the table with its arrays."""
        found, count, arrays = [], len(self.units), self._held.evidence.under(f"{self._held.prefix}state/suspect")
        if table.height > _MOST_SUSPECTS or {name.split("/")[0] for name in arrays} != set(map(str, range(len(table)))):
            raise self._held.here.fatal(f"table {self._held.prefix}suspects is not that of the stored suspects")
        for number, row in enumerate(table.iter_rows(named=True)):
            if not (
                row["what"] in SUSPECT_CHECKS
                and row["variable"] in range(len(self.space.judged))
                and row["step"] - 1 in range(self.valid.shape[1])
                and row["added"] >= 0
            ):
                raise self._held.here.fatal(f"table {self._held.prefix}suspects: row {number} is no possible suspect")
            own, name = self.space.slices[row["variable"]], f"suspect/{number}"
            ours, other = (
                self._array(f"{name}/{key}", count, own.stop - own.start) for key in ("correction", "other_correction")
            )
            described = {key: row[key] for key in ("what", "variable", "step", "where", "added")}
            inside = self._array(f"{name}/inside", count) > 0
            found.append(Suspect(**described, inside=inside, correction=ours, other_correction=other))
        return found

    def hold(
        self, name: str, stored: Floats, reader: Reader, points: Floats, drift: Floats | float, labels: bool = True
    ) -> None:
        """Compares some rows of a stored array of readings with what the linear reader makes of their `points`.

        The points may be off by `drift`. A flexible reader's variables are left out, and so are labels unless `labels`.
        """
        kinds = ("number", "label") if labels else ("number",)
        linear = np.array([not each.flexible and each.kind in kinds for each in self.space.judged])
        found = reader.bounded(points, drift, self.space.labels(stored))
        mine, own = self.space.columns(found.values).clip(-WILD, WILD), self.space.by_column(linear)
        slack = 1e-12 + self.space.by_column(found.slack[:, [each.first for each in self.space.judged]])
        with self._held.here.verifying("Readings recomputed by the linear reader: {}.", len(mine) * int(linear.sum())):
            same = close(stored[:, own], mine[:, own], slack[:, own])
            self._held.here.require(
                same, f"{self._held.prefix}{name} is not what the linear reader makes of the frames"
            )
