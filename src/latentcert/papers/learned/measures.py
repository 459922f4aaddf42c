"""The settings of a learned world, the words that its model is asked, and the figures of one checkpoint."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist

from latentcert.checks.arrays import Array, Floats
from latentcert.checks.resampling import stream
from latentcert.papers.worlds import NO_ACTION, World

_MOST_PAIRS = 8_192
_SEARCH_ROUNDS, _SEARCH_WIDTH = 32, 64

Cases = tuple[Array, Array]
"""starts (cases,), words (cases, words in a case, length)"""


@dataclass(frozen=True)
class Questions:
    table: pl.DataFrame
    """One row a word: `test`, `case`, `length`, `start`, `word` and `answer`."""
    starts: Array
    words: Array
    """Filled out with `NO_ACTION`."""


@lru_cache(maxsize=8)
def questions(world: World, seed: int, length: int, count: int) -> Questions:
    """The same for every checkpoint and scale of a seed, so that their figures differ by the model alone."""
    longest = 2 * length
    draws = {
        "endpoints": (_endpoints, range(longest + 1)),
        "loops": (_loops, range(2, longest + 1, 2)),
        "routes": (_routes, range(2, longest + 1)),
        "pairs": (_pairs, range(2, 3)),
    }
    frames, padded, first = [], [], 0
    for test, (draw, lengths) in draws.items():
        for size in lengths:
            starts, cases = draw(world, size, count, stream(seed, "behaviour", test, size))
            each = cases.shape[1]
            words, start = cases.reshape(len(starts) * each, size), np.repeat(starts, each)
            rows = {
                "case": first + np.repeat(np.arange(len(starts)), each),
                "start": start.astype(np.int64),
                "word": pl.Series([" ".join(map(str, word)) for word in words.tolist()], dtype=pl.String),
                "answer": world.after(start, words).astype(np.int64),
            }
            frames.append(pl.DataFrame(rows).with_columns(test=pl.lit(test), length=pl.lit(size, pl.Int64)))
            padded.append(np.pad(words, ((0, 0), (0, longest - size)), constant_values=NO_ACTION))
            first += len(starts)
    table = pl.concat(frames)
    return Questions(table, table["start"].to_numpy(), np.concatenate(padded))


def _endpoints(world: World, length: int, count: int, rng: np.random.Generator) -> Cases:
    return rng.integers(len(world.states), size=count), rng.integers(len(world.actions), size=(count, 1, length))


def _loops(world: World, length: int, count: int, rng: np.random.Generator) -> Cases:
    """A word, and then its inverses from last to first."""
    undo = world.undoing()
    invertible = np.flatnonzero(undo != NO_ACTION)
    count = count if len(invertible) else 0
    out = rng.choice(invertible, (count, 1, length // 2))
    return rng.integers(len(world.states), size=count), np.concatenate([out, undo[out[..., ::-1]]], axis=2)


def _routes(world: World, length: int, count: int, rng: np.random.Generator) -> Cases:
    """Two different words of one length, with the same start and end. A word that finds no partner is dropped."""
    starts, drawn = _endpoints(world, length, count, rng)
    words = np.repeat(drawn, 2, axis=1)
    ends, alone = world.after(starts, words[:, 0]), np.arange(count)
    for _ in range(_SEARCH_ROUNDS):
        tries = rng.integers(len(world.actions), size=(len(alone), _SEARCH_WIDTH, length))
        reached = world.after(np.repeat(starts[alone], _SEARCH_WIDTH), tries.reshape(-1, length))
        fits = (reached.reshape(-1, _SEARCH_WIDTH) == ends[alone, None]) & (tries != drawn[alone]).any(axis=2)
        found = fits.any(axis=1)
        words[alone[found], 1] = tries[found, fits[found].argmax(axis=1)]
        alone = alone[~found]
    return np.delete(starts, alone), np.delete(words, alone, axis=0)


def _pairs(world: World, length: int, count: int, rng: np.random.Generator) -> Cases:
    """Both orders of two actions, from each start at which the orders end apart."""
    pairs = np.array(list(itertools.combinations(range(len(world.actions)), 2)))
    a, b = pairs.T
    apart = np.argwhere(world.table[world.table[:, a], b] != world.table[world.table[:, b], a])
    starts, pair = apart[np.sort(rng.permutation(len(apart))[:_MOST_PAIRS])].T
    return starts, np.stack([pairs[pair], pairs[pair, ::-1]], axis=1)


def behaviour_measures(rows: pl.DataFrame, trained_length: int) -> dict[str, float]:
    """A case is right when all of its words are. A test with no case has no figure."""
    cases = rows.group_by("test", "case", "length").agg(
        right=(pl.col("answer") == pl.col("model_answer")).all(), torn=pl.col("model_answer").n_unique() > 1
    )
    trained = pl.col("length") <= trained_length
    measures = {}
    for suffix, chosen in (("", cases.filter(trained)), (".longer", cases.filter(~trained))):
        for test, share in chosen.group_by("test").agg(pl.col("right").mean()).sort("test").iter_rows():
            measures[f"learned.{test}{suffix}"] = share
    lengths = cases.filter(test="endpoints").group_by("length").agg(pl.col("right").mean()).sort("length")
    measures |= {f"learned.endpoints.length.{length}": share for length, share in lengths.iter_rows()}

    faults = [1 - measures["learned.loops"]] if "learned.loops" in measures else []
    if len(routes := cases.filter(trained, test="routes")):
        faults.append(float(routes["torn"].to_numpy().mean()))
    return measures | ({"learned.incoherence": fmean(faults)} if faults else {})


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
