"""From rows of distances to errors, and to advantages over controls."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from latentcert.audit.closure.scales import Scales
from latentcert.audit.columns import states_in
from latentcert.audit.figures import Interval, finite
from latentcert.audit.inference import Paired, codes, means_within
from latentcert.audit.ratios import ROUNDING, Summed
from latentcert.checks.arrays import Array, Floats


@dataclass(frozen=True)
class Walked:
    """Rows of a table of steps, paths or round trips."""

    columns: dict[str, Array]
    """States in numbered columns are matrices, and `key` holds places in `keys`."""
    keys: list[str]
    scales: Scales
    kind: str
    """The protocol's error."""

    @classmethod
    def of(cls, table: pl.DataFrame, scales: Scales, kind: str) -> "Walked":
        if table.is_empty():
            return cls({}, [], scales, kind)
        names = dict.fromkeys(name.rstrip("0123456789").removesuffix("_") for name in table.columns if name != "key")
        columns = {name: states_in(table, name) for name in names} | {"key": codes(table["key"])}
        return cls(columns, table["key"].unique().sort().to_list(), scales, kind)

    def __len__(self) -> int:
        return len(self["key"])

    def __getitem__(self, column: str) -> Array:
        return self.columns[column] if self.columns else np.zeros(0, bool)

    def has(self, column: str) -> bool:
        return column in self.columns

    def where(self, keep: Array) -> "Walked":
        return replace(self, columns={name: values[keep] for name, values in self.columns.items()})

    def by_key(self) -> dict[str, "Walked"]:
        order = np.argsort(self["key"], kind="stable")
        keys, starts = np.unique(self["key"][order], return_index=True)
        return {self.keys[key]: self.where(rows) for key, rows in zip(keys, np.split(order, starts)[1:], strict=True)}

    @cached_property
    def kept(self) -> "Walked":
        return self.where(~self["repeat"])

    @cached_property
    def moving(self) -> "Walked":
        return self.where(self.scales.moves(self["moved"]))

    def counted(self, kind: str | None = None) -> "Walked":
        return self.moving if (kind or self.kind) == "relative" else self

    def counts(self, kind: str) -> Array:
        return self.scales.moves(self["moved"]) | (kind != "relative")

    def _terms(self, column: str, kind: str) -> Floats:
        return self[column] / self["moved"] if kind == "relative" else self[column] ** 2 / self.scales.variance

    def error(self, column: str = "map", kind: str | None = None) -> float | None:
        kind = kind or self.kind
        rows = self.counted(kind)
        if not len(rows) or not rows.has(column):
            return None
        means = means_within(rows._terms(column, kind), rows["key"])
        return finite(float(np.mean(means if kind == "relative" else np.sqrt(means))))

    def summands(self, column: str, kind: str, counts: Array) -> Floats:
        """Two columns, the ratio of whose sums is the error over the rows that count. `rms` is a guard's kind."""
        rows, found = self.where(counts), np.zeros((len(self), 2))
        key = np.unique(rows["key"], return_inverse=True)[1]
        terms = rows[column] ** 2 if kind == "rms" else rows._terms(column, kind)
        if kind != "relative":
            root = np.sqrt(means_within(terms, key))[key]
            terms = np.where(root > 0, (terms / root + root) / 2, 0.0)
        found[counts] = np.column_stack([terms, np.ones(len(terms))]) / np.bincount(key)[key, None]
        return found

    def interval(self, kind: str, column: str, less: str | None = None) -> Interval | None:
        """The bootstrap interval of a column's error, or of that error minus the error of the column `less`."""
        terms, weights = self.summands(column, kind, self.counts(kind)).T
        others = self.summands(less, kind, self.counts(kind))[:, 0] if less else np.zeros(len(self))

        def error(first: Floats, second: Floats, weight: Floats) -> tuple[Floats, Floats]:
            """The difference of the two errors, and how far rounding could move it."""
            return (first - second) / weight, ROUNDING * (first + second) / weight

        return Summed([terms, others, weights], self["unit"], error).interval()

    def advantage(self, control: str, units: str = "unit") -> Paired:
        rows = self.counted()
        return Paired.of(rows._terms(control, self.kind), rows._terms("map", self.kind), rows[units])

    def ratio_to(self, control: str) -> float | None:
        """A guard's figure: RMS distances within an action or pair, averaged across them."""
        if not len(self):
            return None
        keys = self["key"]
        ours, theirs = (np.sqrt(means_within(self[column] ** 2, keys)).mean() for column in ("map", control))
        return finite((ours + self.scales.floor) / (theirs + self.scales.floor))
