"""Nearest neighbours by blocks, for the repeat radius and for repeats."""

import numpy as np

from latentcert.audit.closure.forest import take
from latentcert.audit.ridge import rows_of
from latentcert.schema.base import Array, Floats
from latentcert.schema.bundle import row_blocks

EXACT_SEARCH = 20_000
_SPOT_CHECKS = 200

Pool = list[tuple[Array, Array]]
"""Sites, each with chosen rows."""


def nearest(
    points: Floats, site: Array, rows: Array, units: tuple[Array, Array] | None = None, least: float = 0.0
) -> Floats:
    """Each point's distance to the nearest of the rows; with the units of both, to the nearest in another unit."""
    centre = points.mean(axis=0)
    centred, found = points - centre, np.full(len(points), np.inf)
    for block, others in rows_of(site, rows).blocks(len(points)):
        shifted = others - centre
        scores = np.sum(shifted**2, axis=1) - 2 * centred @ shifted.T
        if units is not None:
            scores[units[0][:, None] == units[1][block]] = np.inf
        if least:
            scores[scores < least**2 - np.sum(centred**2, axis=1)[:, None]] = np.inf
        best = scores.argmin(axis=1)
        # The expansion loses small distances, so the winner's is taken directly.
        distances = np.linalg.norm(points - others[best], axis=1)
        found = np.minimum(found, np.where(np.isfinite(scores[np.arange(len(best)), best]), distances, np.inf))
    return found


def _to_pool(site: Array, rows: Array, pool: Pool) -> Floats:
    found = np.full(len(rows), np.inf)
    for block in row_blocks(len(rows), max(site.shape[1], 2048)):
        points = take(site, rows[block])
        for other, chosen in pool:
            found[block] = np.minimum(found[block], nearest(points, other, chosen))
    return found


def _fingerprints(site: Array, rows: Array) -> Array:
    # Python's hash of bytes is a keyed 64-bit one. Adding zero makes -0.0 and 0.0 the same bytes.
    return np.array([hash(row.tobytes()) for _, block in rows_of(site, rows).blocks() for row in block + 0.0], np.int64)


def repeats(site: Array, rows: Array, pool: Pool, radius: float, claimed: Array, errors: Floats) -> tuple[Array, int]:
    """Which rows repeat one of the pool, and how many of the `claimed` repeats were not looked into.

    A claim is followed wherever rounding, or an approximate search, could have gone either way.
    """
    if sum(len(chosen) for _, chosen in pool) <= EXACT_SEARCH:
        distances = _to_pool(site, rows, pool)
        return np.where((np.abs(distances - radius) < 1e-6 * radius), claimed, distances <= radius), 0
    exact = np.isin(_fingerprints(site, rows), np.concatenate([_fingerprints(*each) for each in pool]))
    # A missed near repeat is allowed. Leaving out a step that is none is not, and pays most where the error is largest.
    doubtful = np.flatnonzero(claimed & ~exact)
    worst = doubtful[np.argsort(-errors[doubtful])[:_SPOT_CHECKS]]
    sample = np.union1d(worst, np.random.default_rng(0).permutation(doubtful)[:_SPOT_CHECKS])
    found = claimed | exact
    found[sample] = _to_pool(site, rows[sample], pool) <= radius * (1 + 1e-6)
    return found, len(doubtful) - len(sample)
