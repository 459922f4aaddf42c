"""The two errors, from distances to the natural endpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import polars as pl

from latentcert.closure.settings import ErrorKind
from latentcert.numerics.inference import unit_means
from latentcert.schema.base import Array, Floats

ERROR_NAMES = {"relative": "relative error", "nrmse": "NRMSE"}
STILL = 1e-6
"""A row that moves less than this share of the training RMS displacement has not moved."""


@dataclass(frozen=True)
class ErrorMetric:
    """One error at one site. Evidence rows have `key` (an action or a pair), `unit`, `moved` and distances."""

    kind: ErrorKind
    floor: float
    variance: float
    """Of all training targets, summed over coordinates."""
    least_share: float = 0.0
    """A step counts as at least this share of its action's RMS training step."""
    step_sizes: Mapping[str, float] = field(default_factory=dict)
    """Those RMS steps, by action."""

    def divisors(self, moved: Floats, word: Sequence[str] = (), size: float = 0.0) -> Floats:
        """Lengths as a relative error divides by them, so that a step which does nothing is not noise over noise."""
        least = self.least_share * max([size, *(self.step_sizes.get(action, 0.0) for action in word)])
        return np.maximum(moved, least)

    def counts(self, moved: Floats) -> Array:
        """Which rows the error is taken over."""
        return (
            (moved >= self.floor) & (moved > 0) if self.kind == "relative" else np.full(len(moved), self.variance > 0)
        )

    def losses(self, distances: Floats, moved: Floats) -> Floats:
        """Per-row terms whose mean `finish` turns into the error. The last axis is the rows."""
        return distances / moved if self.kind == "relative" else np.square(distances) / self.variance

    def finish(self, mean_loss: Floats) -> Floats:
        return mean_loss if self.kind == "relative" else np.sqrt(mean_loss)

    def error(self, distances: Floats, moved: Floats, word: Sequence[str] = ()) -> float | None:
        moved = self.divisors(moved, word)
        kept = self.counts(moved)
        return float(self.finish(self.losses(distances[kept], moved[kept]).mean())) if kept.any() else None

    def by_key(self, rows: pl.DataFrame, column: str) -> dict[str, float]:
        """The error within each action or pair that has rows to take it over."""
        if column not in rows.columns:
            return {}
        moved, distances = rows["moved"].to_numpy(), rows[column].to_numpy()
        kept = np.flatnonzero(self.counts(moved) & rows[column].is_not_null().to_numpy())
        keys = rows["key"].rank("dense").to_numpy()[kept]
        first = np.sort(np.unique(keys, return_index=True)[1])
        sums, counts = (
            np.bincount(keys, each)[keys[first]] for each in (self.losses(distances[kept], moved[kept]), None)
        )
        return dict(zip(rows["key"].gather(kept[first]), self.finish(sums / counts).tolist(), strict=True))

    def overall(self, rows: pl.DataFrame, column: str) -> float | None:
        """Averaged within an action or pair, then across them."""
        errors = self.by_key(rows, column)
        return fmean(errors.values()) if errors else None

    def terms(self, rows: pl.DataFrame, column: str) -> tuple[Floats, Floats]:
        """Two terms a row, whose sums' ratio is `overall`: in a resample too, but for a root taken to first order."""
        kept, key = self.counts(rows["moved"].to_numpy()), rows["key"].rank("dense").to_numpy()
        losses, weights = np.zeros(rows.height), np.zeros(rows.height)
        losses[kept] = self.losses(rows[column].to_numpy()[kept], rows["moved"].to_numpy()[kept])
        weights[kept] = 1 / np.bincount(key, kept)[key[kept]]
        if self.kind == "nrmse":
            errors = np.sqrt(np.bincount(key, losses * weights))[key]
            losses = (np.divide(losses, errors, out=np.zeros(rows.height), where=errors > 0) + errors) / 2
        return losses * weights, weights

    @property
    def rms(self) -> "ErrorMetric":
        """The plain RMS distance."""
        return ErrorMetric("nrmse", self.floor, 1.0)

    def advantages(self, rows: pl.DataFrame, control: str, unit: str = "unit") -> Floats:
        """For each unit, the control's mean loss minus the map's."""
        rows = rows.filter(self.counts(rows["moved"].to_numpy()))
        moved = rows["moved"].to_numpy()
        gains = self.losses(rows[control].to_numpy(), moved) - self.losses(rows["map"].to_numpy(), moved)
        return unit_means(gains, rows[unit].to_numpy())

    def rms_ratio(self, rows: pl.DataFrame, control: str) -> float | None:
        """The map's RMS distance over a control's. The floor keeps two rounding errors from having a ratio."""
        ours, theirs = self.rms.overall(rows, "map"), self.rms.overall(rows, control)
        if ours is None or theirs is None or theirs + self.floor == 0:
            return None
        return (ours + self.floor) / (theirs + self.floor)
