"""Actions as numbers: one-hot, or standardised."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.forest import Forest
from latentcert.audit.inference import places
from latentcert.checks.arrays import Array, Floats


@dataclass(frozen=True)
class OneHot:
    names: list[str]

    def places(self, part: Forest, rows: Array) -> Array:
        """Of the actions that led to these rows, which may have any shape; -1 for one that is not named."""
        return places(part.action.gather(rows.ravel()), self.names).reshape(rows.shape)

    def __call__(self, part: Forest, rows: Array) -> Floats:
        return 1.0 * (self.places(part, rows)[..., None] == np.arange(len(self.names)))


@dataclass(frozen=True)
class Standardised:
    mean: Floats
    gain: Floats

    @classmethod
    def by(cls, known: Floats) -> "Standardised":
        return cls(known.mean(axis=0), np.where(np.ptp(known, axis=0) > 0, 1 / known.std(axis=0), 0.0))

    def __call__(self, part: Forest, rows: Array) -> Floats:
        return (np.asarray(part.inputs)[rows] - self.mean) * self.gain


Coding = OneHot | Standardised
