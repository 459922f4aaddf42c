"""A stored subspace: its coordinates, and writing them back."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.blocks import small_blocks, take
from latentcert.checks.arrays import Array, Bundle, Floats


@dataclass(frozen=True)
class Subspace:
    reader: Floats
    writer: Floats

    @property
    def rank(self) -> int:
        return self.reader.shape[1]

    def coordinates(self, site: Array) -> Floats:
        found = np.zeros((len(site), max(self.rank, 1)))
        for rows in small_blocks(*site.shape):
            found[rows, : self.rank] = take(site, rows) @ self.reader
        return found

    def patched(self, start: Floats, donor: Floats) -> Floats:
        """A whole representation, with a donor's coordinates in place of its own."""
        return start + (donor[: self.rank] - start @ self.reader) @ self.writer.T


def stored_subspace(fitted: Bundle, site: str) -> Subspace | None:
    names = fitted.facts["sites"][site].get("subspace")
    return Subspace(fitted.arrays[names["reader"]], fitted.arrays[names["writer"]]) if names else None
