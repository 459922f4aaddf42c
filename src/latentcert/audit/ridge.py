"""Ridge regression in row blocks, and how far rounding alone can move it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from latentcert.audit.findings import Findings
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

Reader = Callable[[slice], Floats]
Affine = Callable[[Floats], Floats]

# A refit is repeated with its sums disturbed at the level of rounding, and with the manual's cut-offs times these.
# The first is the refit itself. How far the others land from it is the slack that a stored fit is given.
CUT_FACTORS = (1.0, 0.6, 1.6)
_DISTURBANCE = 1e-15
_MARGIN = 10.0


@dataclass(frozen=True)
class Source:
    """A matrix that is read a block of rows at a time."""

    rows: int
    width: int
    read: Reader

    def blocks(self, beside: int = 0) -> Iterator[tuple[slice, Floats]]:
        return ((rows, self.read(rows)) for rows in row_blocks(self.rows, max(self.width, beside)))

    def mean(self) -> Floats:
        # Summing departures from one row keeps a constant column exactly constant.
        first = self.read(slice(0, 1))[0]
        return first + sum((block - first).sum(axis=0) for _, block in self.blocks()) / self.rows

    def mean_square(self, about: Floats | float = 0.0) -> float:
        return float(sum(np.sum((block - about) ** 2) for _, block in self.blocks())) / self.rows


def squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def rows_of(site: Array, rows: Array) -> Source:
    return Source(len(rows), site.shape[1], lambda block: site[rows[block]].astype(np.float64))


@dataclass(frozen=True)
class Span:
    """The centred rows' eigenvectors whose eigenvalues count as non-zero."""

    source: Source
    mean: Floats
    axes: Floats
    values: Floats
    trial: int

    @property
    def unit(self) -> float:
        return float(self.values.mean()) if len(self.values) else 0.0

    def coordinates(self, rows: Floats) -> Floats:
        return (rows - self.mean) @ self.axes


def spans(source: Source) -> Callable[[int], Span]:
    """The span in each trial. The sums are taken once."""
    mean = source.mean()
    if source.rows < source.width:
        _, singular, right = np.linalg.svd(source.read(slice(0, source.rows)) - mean, full_matrices=False)
        values, axes = singular**2, right.T
    else:
        gram = np.zeros((source.width, source.width))
        for _, block in source.blocks():
            centred = block - mean
            gram += centred.T @ centred
        values, axes = np.linalg.eigh(gram)

    @cache
    def span(trial: int) -> Span:
        own_values, own_axes = values, axes
        if trial:
            noise = np.random.default_rng(trial).standard_normal((len(values),) * 2) / np.sqrt(8 * len(values))
            own_values, turn = np.linalg.eigh(np.diag(values) + _DISTURBANCE * values.max() * (noise + noise.T))
            own_axes = axes @ turn
        keep = own_values > 1e-14 * CUT_FACTORS[trial] * max(own_values.max(), 0)
        return Span(source, mean, own_axes[:, keep], own_values[keep], trial)

    return span


class Ridge:
    """`targets` is read once, in order."""

    def __init__(self, span: Span, targets: Source) -> None:
        self.span = span
        self._cross = np.zeros((len(span.values), targets.width))
        shift, total, drift = np.zeros(targets.width), np.zeros(targets.width), np.zeros(len(span.values))
        for rows, block in span.source.blocks(targets.width):
            wanted, coordinates = targets.read(rows), span.coordinates(block)
            shift = shift if rows.start else wanted.mean(axis=0)
            self._cross += coordinates.T @ (wanted - shift)
            total += (wanted - shift).sum(axis=0)
            drift += coordinates.sum(axis=0)
        self._cross -= np.outer(drift, total / targets.rows)
        self.intercept: Floats = shift + total / targets.rows
        if span.trial and len(span.values):
            # Rows far from the origin are rounded at the size of their mean, not of their spread.
            offset = np.linalg.norm(span.mean) * np.sqrt(targets.rows / span.values.max())
            noise = np.random.default_rng(span.trial).standard_normal(self._cross.shape)
            self._cross += _DISTURBANCE * offset * np.linalg.norm(self._cross) * noise / np.sqrt(noise.size)

    def weights(self, penalty: float) -> Floats:
        """From coordinates in the span."""
        return self._cross / (self.span.values + penalty * self.span.unit)[:, None]

    def outputs(self, weights: Floats, ranks: list[int | None]) -> list[Floats | None]:
        """For each rank, the orthonormal rows that the outputs are projected on; None for full rank."""
        cuts = [rank if rank is not None and rank < min(weights.shape) else None for rank in ranks]
        if all(rank is None for rank in cuts):
            return [None] * len(ranks)
        fitted = np.sqrt(self.span.values)[:, None] * weights
        energies, left = np.linalg.eigh(fitted @ fitted.T)
        energies, left = energies[::-1], left[:, ::-1]
        clear = np.flatnonzero(-np.diff(energies) > 1e-9 * CUT_FACTORS[self.span.trial] * max(energies[0], 0)) + 1
        kept = [None if rank is None else int(clear[clear <= rank].max(initial=0)) for rank in cuts]
        return [None if k is None else left[:, :k].T @ fitted / np.sqrt(energies[:k, None]) for k in kept]


def leeway(compute: Callable[[int], Floats]) -> Floats:
    """How far a result moves between trials, with a margin."""
    return _MARGIN * np.max([np.abs(compute(trial) - compute(0)) for trial in range(1, len(CUT_FACTORS))], axis=0)


def behaves_alike(
    stored: Affine, refit: Callable[[int], Affine], span: Span, reach: float, size: float, here: Findings
) -> bool:
    """Whether two affine functions agree on points that pin them down. `size` is that of a typical output.

    Points along the data's axes are judged apart from those along every coordinate, since a fit is far better
    determined where there is data. Further trials are made only if the first does not settle it.
    """

    def gap_on(offsets: Floats) -> float:
        """Relative to the outputs; infinite if rounding does not explain it."""
        points = span.mean + offsets
        mine = refit(0)(points)
        gap, scale = np.abs(stored(points) - mine).max(), np.abs(mine).max() + 1e-4 * size
        if gap <= 1e-8 * scale:
            return 0.0
        return gap / scale if gap <= 1e-8 * scale + leeway(lambda trial: refit(trial)(points)).max() else np.inf

    along = (span.axes * np.sqrt(span.values / span.source.rows)).T
    gap = max(gap_on(np.vstack([np.zeros_like(span.mean), along])), gap_on(reach * np.eye(len(span.mean))))
    if 1e-4 < gap < np.inf:
        here.on_trust(
            "Some maps or probes differ from their refits by over 0.01%. Rounding alone can move them that far, "
            "since their data has directions at the edge of its precision."
        )
    return gap < np.inf
