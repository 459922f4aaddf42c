"""The figure behind J: whether states lie in one chart, up to a rigid motion, after 0, 1 and 2 actions."""

import numpy as np
from scipy.spatial.distance import cdist

from latentcert.schema.base import Array, Floats

DEPTHS = (1, 2)
_NULL = 1e-9


def centroids(site: Array, states: Array, count: int) -> Floats:
    """Each state's mean representation; NaN where it has none. site (n, width), states (n,) → (count, width)"""
    sums = np.zeros((count, site.shape[1]))
    np.add.at(sums, states, site)
    rows = np.bincount(states, minlength=count)[:, None]
    return np.divide(sums, rows, out=np.full_like(sums, np.nan), where=rows > 0)


def alignment(moving: Floats, fixed: Floats) -> Floats:
    """The orthogonal R that minimises ‖moving R − fixed‖, and of several the one nearest the identity.

    With fewer states than dimensions the fit leaves most of R open, and an SVD would fill that in at random.
    """
    left, values, right = np.linalg.svd(moving.T @ fixed)
    rank = np.count_nonzero(values > _NULL * values[0])
    free_left, free_right = left[:, rank:], right[rank:]
    inner_left, _, inner_right = np.linalg.svd(free_left.T @ free_right.T)
    return left[:, :rank] @ right[:rank] + free_left @ inner_left @ inner_right @ free_right


def identified(roots: Floats, deeper: Floats, train: Array, held: Array) -> float:
    """The share of held states whose deeper centroid, once aligned, is nearer its own root than any other state's."""
    known = ~np.isnan(deeper[:, 0])
    train, present = train[known[train]], held[known[held]]
    if not len(train):
        return 0.0
    origin, target = deeper[train].mean(axis=0), roots[train].mean(axis=0)
    moved = (deeper[present] - origin) @ alignment(deeper[train] - origin, roots[train] - target) + target
    distances = cdist(moved, roots)
    own = distances[np.arange(len(present)), present]
    # A tie identifies nothing, and neither does a state that no word reaches.
    return int(np.count_nonzero((distances <= own[:, None]).sum(axis=1) == 1)) / len(held)


def chart_measures(
    site: Array, start: Array, depth: Array, state: Array, train: Array, held: Array
) -> dict[str, float]:
    """From every part's rows. One that ends where it started is left out: copying the start would pass."""
    count = int(np.count_nonzero(depth == 0))
    roots = centroids(site[depth == 0], state[depth == 0], count)
    measures = {}
    for each in DEPTHS:
        rows = (depth == each) & (state != start)
        deeper = centroids(site[rows], state[rows], count)
        measures[f"learned.chart.depth.{each}"] = identified(roots, deeper, train, held)
    return measures | {"learned.chart": min(measures.values())}
