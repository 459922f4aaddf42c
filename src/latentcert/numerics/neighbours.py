"""Distances to nearest neighbours."""

import numpy as np
from scipy.spatial import KDTree

from latentcert.numerics.seeds import evenly_spaced, stream
from latentcert.numerics.spectrum import Matrix
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

_MEDIAN_SAMPLE = 2_000
_EXACT_ROWS = 20_000
_SKETCH_WIDTH = 8
_CANDIDATES = 4


def _nearest(
    queries: Floats, array: Array, index: Array, units: tuple[Array, Array] | None = None, beyond: float = 0.0
) -> Floats:
    """Each query's distance to its nearest row of `array[index]` that is in another unit, and `beyond` that far."""
    origin = queries[0]
    shifted = -2 * (queries - origin)
    lowest = np.full(len(queries), np.inf)
    nearest = np.zeros(len(queries), np.int64)
    for block in row_blocks(len(index), max(array.shape[1], len(queries))):
        rows = array[index[block]] - origin
        scores = shifted @ rows.T
        scores += np.einsum("ij,ij->i", rows, rows)
        if units is not None:
            scores[units[0][:, None] == units[1][block]] = np.inf
        if beyond:
            scores[scores + np.square(queries - origin).sum(axis=1, keepdims=True) < beyond**2] = np.inf
        best = scores.argmin(axis=1)
        score = scores[np.arange(len(best)), best]
        closer = score < lowest
        lowest[closer], nearest[closer] = score[closer], best[closer] + block.start
    # The expansion above only ranks. It loses half the digits of a small distance.
    distances = np.linalg.norm(queries - array[index[nearest]], axis=1)
    return np.where(np.isfinite(lowest), distances, np.inf)


def median_spacing(array: Array, index: Array, units: Array, beyond: float = 0.0) -> float:
    """The median distance from a row of `array[index]` to its nearest in another unit; 0 if some row has none."""
    sample = evenly_spaced(len(index), _MEDIAN_SAMPLE)
    distances = _nearest(Matrix.of(array, index[sample]).whole(), array, index, (units[sample], units), beyond)
    return float(np.median(distances)) if np.isfinite(distances).all() else 0.0


def has_neighbour(queries: Matrix, array: Array, index: Array, radius: float) -> Array:
    """Which queries lie within `radius` of a row of `array[index]`.

    Past 20,000 rows, candidates come from a random projection, which keeps the cost near linear. A projection
    never lengthens a distance, so an exact repeat is always the first candidate.
    """
    found = np.zeros(queries.rows, bool)
    if not len(index):
        return found
    if len(index) <= _EXACT_ROWS:
        for block in row_blocks(queries.rows, max(queries.width, 2_048)):
            found[block] = _nearest(queries.read(block), array, index) <= radius
        return found
    known = Matrix.of(array, index)
    shape = (known.width, min(_SKETCH_WIDTH, known.width))
    sketch, _ = np.linalg.qr(stream(0, "sketch").standard_normal(shape))
    tree = KDTree(np.concatenate([known.read(block) @ sketch for block in known.slices()]))
    for block in queries.slices():
        rows = queries.read(block)
        _, candidates = tree.query(rows @ sketch, k=_CANDIDATES, distance_upper_bound=radius * (1 + 1e-9))
        for column in candidates.T:
            near = np.flatnonzero((column < len(index)) & ~found[block])
            found[block.start + near] = np.linalg.norm(rows[near] - array[index[column[near]]], axis=1) <= radius
    return found
