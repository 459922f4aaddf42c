"""A subspace of a site, in which the whole certificate runs, and the forest as seen through it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from latentcert.dynamics.forest import Forest, take
from latentcert.numerics.spectrum import Matrix
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError

_DEPENDENT = 1e-6
"""Directions saved in float32 are dependent only up to its rounding."""


@dataclass(frozen=True)
class Subspace:
    """The coordinates of h are h · reader. Adding d · writerᵀ to h adds d to them, and changes nothing else."""

    reader: Floats
    writer: Floats
    """Both (width, rank). The writer's columns are orthonormal, so distances are the representation's own."""

    @classmethod
    def spanned_by(cls, directions: Floats) -> Self:
        lengths = np.linalg.norm(directions, axis=0)
        axes, singular, _ = np.linalg.svd(directions / np.where(lengths > 0, lengths, 1.0), full_matrices=False)
        basis = np.ascontiguousarray(axes[:, singular > _DEPENDENT * singular[0]])
        return cls(basis, basis)

    @property
    def rank(self) -> int:
        return self.reader.shape[1]

    def coordinates(self, array: Array) -> Floats:
        """With no direction there is one coordinate, always zero, so that nothing is informative."""
        rows, values = Matrix.of(array), np.zeros((len(array), max(self.rank, 1)))
        for block in rows.slices():
            values[block, : self.rank] = rows.read(block) @ self.reader
        return values

    def written(self, h: Floats, coordinates: Floats) -> Floats:
        return h + (coordinates[..., : self.rank] - h @ self.reader) @ self.writer.T

    def sizes(self, train: Forest, site: str) -> tuple[float, float]:
        """Its share of the training rows' variance, and the error that their dtype alone can put in its coordinates."""
        rows = Matrix.of(train.at(site), np.flatnonzero(train.ordinary))
        mean = rows.mean()
        variance = rows.scatter(mean)
        inside = sum(float(np.square((rows.read(b) - mean) @ self.reader).sum()) for b in rows.slices()) / rows.rows
        # Rounding is spread evenly over the columns, and the reader may magnify it.
        gain = np.linalg.norm(self.reader) / np.sqrt(rows.width)
        rounding = train.rounding(site, float(np.sqrt(variance + mean @ mean))) * gain
        return inside / variance if variance else 0.0, float(rounding)


class ProjectedForest(Forest):
    """A forest whose sites give their subspaces' coordinates, where they have one."""

    def __init__(self, bundle: Bundle, roots_only: bool, subspaces: Mapping[str, Subspace]) -> None:
        super().__init__(bundle, roots_only)
        self._subspaces = subspaces
        self._last: tuple[str, Floats] | None = None
        """Sites are worked on one at a time, and a scan has too many to keep."""

    def at(self, site: str) -> Array:
        if site not in self._subspaces:
            return super().at(site)
        if self._last is None or self._last[0] != site:
            self._last = site, self._subspaces[site].coordinates(super().at(site))
        return self._last[1]

    def written(self, site: str, rows: Array, values: Floats) -> Floats:
        """The whole representations of `rows`, changed so that `at` would give `values`."""
        subspace = self._subspaces.get(site)
        return values if subspace is None else subspace.written(take(super().at(site), rows), values)


def require_directions(directions: Floats, widths: Mapping[str, int]) -> None:
    for site, width in widths.items():
        if len(directions) != width:
            turned = " Transpose it." if directions.shape[1] == width else ""
            others = " It applies to every site, so list only those that it is for." if len(widths) > 1 else ""
            raise InputError(
                f'protocol.subspace has the shape {directions.shape}, and the site "{site}" is {width} wide. '
                f"Give one direction a column: ({width}, k).{turned or others}"
            )
    if not directions.any():
        raise InputError("protocol.subspace is all zeros. Give one direction a column.")
