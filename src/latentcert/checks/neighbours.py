"""Nearest-neighbour searches among rows of an array that may be too large for memory."""

import numpy as np
from scipy.spatial import KDTree

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.checks.spectrum import Matrix, cache_blocks

_EXACT_ROWS = 20_000
_SKETCH_WIDTH, _SIEVE_WIDTH = 8, 31
_SIEVE_SAMPLE = 128
_SINGLE_ROUNDING, _UNDERFLOW = 2e-5, 1e-20
_CANDIDATES = 4
"""How many of a query's nearest rows in the projection are measured in full, in the approximate search."""


def has_neighbour(queries: Matrix, array: Array, index: Array, radius: float) -> Array:
    """Which queries lie within `radius` of a row of `array[index]`.

    Past 20,000 rows, candidates come from a random projection, which keeps the cost near linear. A projection
    never lengthens a distance, so an exact repeat is always the first candidate.
    """
    found = np.zeros(queries.rows, bool)
    if not len(index) or not queries.rows:
        return found
    if len(index) <= _EXACT_ROWS:
        return _has_neighbour_exactly(queries, array, index, radius)
    known = Matrix.of(array, index)
    sketch = _random_projection(known.width, _SKETCH_WIDTH)
    tree = KDTree(np.concatenate([known.read(block) @ sketch for block in known.slices()]))
    for block in queries.slices():
        rows = queries.read(block)
        _, candidates = tree.query(rows @ sketch, k=_CANDIDATES, distance_upper_bound=radius * (1 + 1e-9))
        for column in candidates.T:
            near = np.flatnonzero((column < len(index)) & ~found[block])
            found[block.start + near] = np.linalg.norm(rows[near] - array[index[column[near]]], axis=1) <= radius
    return found


def median_spacing(array: Array, index: Array, units: Array, most: int, beyond: float = 0.0) -> float:
    """The median distance from a row of `array[index]` to its nearest row in another unit.

    It is taken over at most `most` rows, and ignores rows closer than `beyond`. It is 0 if any has no such neighbour.
    """
    sample = evenly_spaced(len(index), most)
    distances = _nearest_distances(
        Matrix.of(array, index[sample]).whole(), array, index, (units[sample], units), beyond
    )
    return float(np.median(distances)) if np.isfinite(distances).all() else 0.0


def _has_neighbour_exactly(queries: Matrix, array: Array, index: Array, radius: float) -> Array:
    """Which queries lie within `radius` of a row of `array[index]`, with none overlooked.

    A query that is far from every row in a projection is far from them all, so only the few others are measured.
    """
    known, found = Matrix.of(array, index), np.zeros(queries.rows, bool)
    sample = Matrix.of(array, index[evenly_spaced(len(index), _SIEVE_SAMPLE)]).whole()
    origin = sample[0]
    sketch = _spreading_projection(sample - origin, _SIEVE_WIDTH)
    rows, asked = (np.vstack([(m.read(block) - origin) @ sketch for block in m.slices()]) for m in (known, queries))
    centre = rows.mean(axis=0)
    scale = max(np.abs(rows - centre).max(), np.abs(asked - centre).max()) or 1.0
    # In the order of the first coordinate, a block of queries is within reach of one stretch of rows.
    row_order, order = np.argsort(rows[:, 0]), np.argsort(asked[:, 0])
    rows, asked, index = (rows[row_order] - centre) / scale, (asked[order] - centre) / scale, index[row_order]
    reach = radius / scale + _SINGLE_ROUNDING
    firsts, lasts = np.searchsorted(rows[:, 0], [asked[:, 0] - reach, asked[:, 0] + reach])
    # Lengths are understated by more than single precision can add to a squared distance.
    row_squares, squares = ((1 - _SINGLE_ROUNDING) * np.square(each).sum(axis=1) for each in (rows, asked))
    right = np.vstack([-2 * rows.T, row_squares]).astype(np.float32)
    left = np.column_stack([asked, np.ones(len(asked))]).astype(np.float32)
    nearest, possible = np.zeros(queries.rows, np.int64), np.zeros(queries.rows, bool)
    for block in row_blocks(queries.rows, 2 * len(index)):
        first, last = firsts[block.start], lasts[block.stop - 1]
        if first < last:
            scores = left[block] @ right[:, first:last]
            best = scores.argmin(axis=1)
            lowest = scores[np.arange(len(scores)), best] + squares[block]
            nearest[order[block]] = first + best
            possible[order[block]] = np.sqrt(np.maximum(lowest - _UNDERFLOW, 0.0)) * scale <= radius
    for block in row_blocks(queries.rows, max(queries.width, 2_048)):
        doubtful = np.flatnonzero(possible[block])
        if len(doubtful):
            points = queries.read(block)[doubtful]
            near = np.linalg.norm(points - array[index[nearest[block][doubtful]]], axis=1) <= radius
            if not near.all():
                near[~near] = _nearest_distances(points[~near], array, index) <= radius
            found[block.start + doubtful] = near
    return found


def _nearest_distances(
    queries: Floats, array: Array, index: Array, units: tuple[Array, Array] | None = None, beyond: float = 0.0
) -> Floats:
    """Each query's distance to its nearest row of `array[index]`, or infinity where no row qualifies.

    Rows closer than `beyond` are ignored. So are those in the query's own unit, if `units` gives the units of the
    queries and of the rows.
    """
    origin = queries[0]
    shifted = -2 * (queries - origin)
    lowest = np.full(len(queries), np.inf)
    nearest = np.zeros(len(queries), np.int64)
    for block in cache_blocks(len(index), max(array.shape[1], len(queries))):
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


def _spreading_projection(sample: Floats, most: int) -> Floats:
    """At most `most` orthonormal columns along which these rows vary much, by one step of the power method."""
    centred = sample - sample.mean(axis=0)
    return np.linalg.qr(centred.T @ (centred @ _random_projection(sample.shape[1], most)))[0]


def _random_projection(width: int, most: int) -> Floats:
    """A fixed random matrix of orthonormal columns, from `width` dimensions to at most `most`."""
    return np.linalg.qr(stream(0, "sketch").standard_normal((width, min(most, width))))[0]
