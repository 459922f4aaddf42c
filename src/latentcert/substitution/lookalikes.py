"""Finding entities that are alike though no column says so: kinds, and copies of one object."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
import scipy

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.spectrum import Matrix, Spectrum
from latentcert.substitution.screening import guessed, present_mean

_GAP = 1.5
"""In squared distance, the nearest entity outside a cluster is this many times as far as two in it are on average."""
_NOISE_EDGE = 6.5
"""The eigenvalues of white noise end at about this many times their median, or sooner."""
_LEAST_KIND, _MOST_COPIES = 0.1, 1 / 3


def squared_distances(points: Floats) -> Floats:
    """The squared distances between rows, in units of their mean: (n, d) → (n, n). A lost value is guessed.

    They are taken along the principal axes that stand out of the noise, which would blur every cluster.
    """
    lost = np.isnan(points)
    whole = guessed(np.nan_to_num(points - present_mean(points)), lost & ~lost.all(axis=0), len(points))
    spectrum = Spectrum.of(Matrix.of(whole))
    variances = np.pad(spectrum.values, (0, min(whole.shape) - spectrum.rank))
    clear = spectrum.values > _NOISE_EDGE * np.median(variances)
    scores = whole @ (spectrum.axes[:, clear] if clear.any() else spectrum.axes)
    squares = scipy.spatial.distance.cdist(scores, scores, "sqeuclidean")
    return squares / (squares.mean() or 1.0)


def kinds(squares: Floats) -> Array:
    """Number each entity by the smallest cluster of a tenth or more that it is in, or 0 if it is in none.

    The objects that a gripper missed are such a kind. `squares` holds the squared distances between the entities.
    """
    numbers = np.zeros(len(squares), np.int64)
    for number, (members, _) in enumerate(_clusters(squares), 1):
        if len(members) >= max(_LEAST_KIND * len(squares), 3):
            numbers[members] = np.where(numbers[members], numbers[members], number)
    return numbers


def with_copies_joined(groups: pl.Series, among: Array, across_kinds: Floats, within_kinds: Floats) -> pl.Series:
    """The entities' groups, after those that meet in a set of copies are joined under their first name.

    The squared distances between the entities that `among` lists are given with the kinds' means and without, since
    taking those away can bare copies, or blur them.
    """
    numbers = groups.rank("dense").to_numpy()
    linked = numbers[:, None] == numbers
    for members in (*_copies(across_kinds, _LEAST_KIND), *_copies(within_kinds, _MOST_COPIES)):
        linked[among[members[0]], among[members]] = True
    _, joined = scipy.sparse.csgraph.connected_components(scipy.sparse.csr_array(linked), directed=False)
    return pl.DataFrame({"group": groups, "joined": joined}).select(pl.col("group").min().over("joined")).to_series()


def _copies(squares: Floats, most: float) -> list[list[int]]:
    """The clusters that hold at most a share `most` of the n entities, or none if chance would explain them all.

    Independent entities fall close together too: in k dimensions, m of them have the tightness t with a chance of about
    t^(k(m − 1)/2). One cluster with a chance under 1/n shows that there are copies, and then the looser ones count too.
    """
    count, dimensions = len(squares), _dimensions(squares)
    small = [(members, tightness) for members, tightness in _clusters(squares) if len(members) <= most * count]
    shown = any(tightness ** (dimensions * (len(members) - 1) / 2) < 1 / count for members, tightness in small)
    return [members for members, _ in small if shown]


def _dimensions(squares: Floats) -> float:
    """In how many directions points with these squared distances spread: (Σ λ)² ÷ Σ λ², over their principal axes."""
    products = squares - squares.mean(axis=0) - squares.mean(axis=1, keepdims=True) + squares.mean()
    return float(np.trace(products) ** 2 / (np.square(products).sum() or 1.0))


def _clusters(squares: Floats) -> Iterator[tuple[list[int], float]]:
    """Yield the sets of entities that single linkage forms and that stand apart, each before any that holds it.

    With each comes its tightness: its mean squared distance, as a share of that to the nearest entity outside it.
    """
    members, totals = [[each] for each in range(len(squares))], [0.0] * len(squares)
    for left, right, gap, _ in scipy.cluster.hierarchy.linkage(squares[np.triu_indices(len(squares), 1)], "single"):
        one, other = int(left), int(right)
        for node in (one, other):
            if (apart := gap * math.comb(len(members[node]), 2)) > _GAP * totals[node]:
                yield members[node], totals[node] / apart
        totals.append(totals[one] + totals[other] + squares[np.ix_(members[one], members[other])].sum())
        members.append(members[one] + members[other])
