"""Nearest neighbours by blocks, for the repeat radius and for repeats."""

import numpy as np

from latentcert.audit.blocks import norms, rows_of, squares, take
from latentcert.audit.forest import spread_evenly
from latentcert.checks.arrays import Array, Floats, row_blocks

EXACT_SEARCH = 20_000
_SPOT_CHECKS = 200

Pool = list[tuple[Array, Array]]
"""Sites, each with chosen rows."""


def nearest(
    points: Floats, site: Array, rows: Array, units: tuple[Array, Array] | None = None, least: float = 0.0
) -> Floats:
    """Each point's distance to the nearest of the rows that is at least `least` away, or infinity if none is.

    With the units of both, only rows in another unit count.
    """
    centre = points.mean(axis=0)
    centred, found, each = points - centre, np.full(len(points), np.inf), np.arange(len(points))
    # A score is the squared distance less the point's own square.
    doubled, own = -2 * centred, squares(centred)
    for block, others in rows_of(site, rows).blocks(len(points)):
        shifted = others - centre
        scores = doubled @ shifted.T
        scores += squares(shifted)
        if units is not None:
            scores[units[0][:, None] == units[1][block]] = np.inf
        if least:
            scores[scores < (least**2 - own)[:, None]] = np.inf
        best = scores.argmin(axis=1)
        # The expansion loses small distances, so a winner that could be the nearest so far is measured directly.
        doubt = 1e-10 * (own + squares(shifted)[best])
        closer = np.flatnonzero(scores[each, best] + own - doubt < found**2)
        found[closer] = np.minimum(found[closer], norms(points[closer] - others[best[closer]]))
    return found


def repeat_radius(site: Array, sources: Array, unit: Array, displacement: float, most: int) -> float:
    """`sources` are the distinct source rows of train's scored steps, and `unit` is by row."""
    sample = sources[spread_evenly(len(sources), most)]
    points, units = take(site, sample), (unit[sample], unit[sources])

    def spacing(least: float) -> float:
        """Zero, so that it replaces nothing, if a source has no such neighbour."""
        gaps = nearest(points, site, sources, units, least)
        return float(np.median(gaps)) if np.isfinite(gaps).all() else 0.0

    usual, jitter = spacing(0.0), 0.03 * displacement
    if usual < jitter and (between_clumps := spacing(jitter)) > 0.12 * displacement:
        usual = between_clumps
    return max(1e-6 * displacement, usual / 10)


def _to_pool(site: Array, rows: Array, pool: Pool) -> Floats:
    found = np.full(len(rows), np.inf)
    for block in row_blocks(len(rows), max(site.shape[1], 2048)):
        points = take(site, rows[block])
        for other, chosen in pool:
            found[block] = np.minimum(found[block], nearest(points, other, chosen))
    return found


def _fingerprints(site: Array, rows: Array) -> Array:
    # Python's hash of bytes is a keyed 64-bit one. Adding zero makes -0.0 and 0.0 the same bytes.
    hashes = (hash(row.tobytes()) for _, block in rows_of(site, rows).blocks() for row in block + 0.0)
    return np.fromiter(hashes, np.int64, len(rows))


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
