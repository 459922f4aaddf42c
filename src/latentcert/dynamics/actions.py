"""Actions as numbers: one-hot, or standardised."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.dynamics.forest import Forest
from latentcert.numerics.charts import Standardiser
from latentcert.schema.base import Array, Floats


@dataclass(frozen=True)
class ActionCode:
    names: list[str]
    """Of the discrete actions, or of the components."""
    standardiser: Standardiser | None

    @classmethod
    def of(cls, forest: Forest, rows: Array) -> Self:
        """From the actions that led to these rows."""
        if forest.inputs is None:
            return cls(forest.table["action"].gather(rows).unique().sort().to_list(), None)
        return cls(
            sorted(n for n in forest.table.columns if n.startswith("action_")), Standardiser.of(forest.inputs[rows])
        )

    def __call__(self, forest: Forest, rows: Array) -> Floats:
        """rows (...) → (..., names). An action that is not among the names is all zeros."""
        if self.standardiser is not None and forest.inputs is not None:
            return self.standardiser(forest.inputs[rows])
        return 1.0 * (forest.action_codes(tuple(self.names))[rows][..., None] == np.arange(len(self.names)))

    def judged(self, forest: Forest, rows: Array, least_units: int) -> list[str | None]:
        """The names, with None for a discrete action that too few units take at these rows."""
        if self.standardiser is not None:
            return list(self.names)
        taken = self(forest, rows).T > 0
        return [
            n if len(np.unique(forest.units[rows[t]])) >= least_units else None
            for n, t in zip(self.names, taken, strict=True)
        ]
