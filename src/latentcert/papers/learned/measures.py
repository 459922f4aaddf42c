"""The measures of one checkpoint: its accuracy on behavioural tests, and whether its depths share one chart."""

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

_MAX_PAIRS = 8_192
_SEARCH_ROUNDS, _SEARCH_WIDTH = 32, 64

Cases = tuple[Array, Array]
"""A test's start states (cases,), and its words (cases, words in a case, length)."""

_CHART_DEPTHS = (1, 2)
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Questions:
    """The words of all behavioural tests, with their start states and right answers."""

    table: pl.DataFrame
    """One row a word: `test`, `case`, `length`, `start`, `word` and `answer`."""
    starts: Array
    words: Array
    """Each row's actions, filled out with `NO_ACTION`."""


@lru_cache(maxsize=8)
def questions(world: World, seed: int, length: int, count: int) -> Questions:
    """Draw `count` cases of each behavioural test at each length, up to twice the trained `length`.

    They are the same for every checkpoint and scale of a seed, so that figures differ by the model alone.
    """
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
    """Draw cases of one random word from a random start state."""
    return rng.integers(len(world.states), size=count), rng.integers(len(world.actions), size=(count, 1, length))


def _loops(world: World, length: int, count: int, rng: np.random.Generator) -> Cases:
    """Draw words that return to their start: random actions, and then their inverses from last to first."""
    undo = world.undoing()
    invertible = np.flatnonzero(undo != NO_ACTION)
    count = count if len(invertible) else 0
    out = rng.choice(invertible, (count, 1, length // 2))
    return rng.integers(len(world.states), size=count), np.concatenate([out, undo[out[..., ::-1]]], axis=2)


def _routes(world: World, length: int, count: int, rng: np.random.Generator) -> Cases:
    """Draw pairs of different words with the same length, start and end. A word that finds no partner is dropped."""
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
    """List both orders of two actions, from each start state at which the two orders end in different states."""
    pairs = np.array(list(itertools.combinations(range(len(world.actions)), 2)))
    a, b = pairs.T
    apart = np.argwhere(world.table[world.table[:, a], b] != world.table[world.table[:, b], a])
    starts, pair = apart[np.sort(rng.permutation(len(apart))[:_MAX_PAIRS])].T
    return starts, np.stack([pairs[pair], pairs[pair, ::-1]], axis=1)


def behaviour_measures(rows: pl.DataFrame, trained_length: int) -> dict[str, float]:
    """The model's accuracy on each behavioural test, and its incoherence, from rows with its `model_answer`.

    A case is right when all of its words are. A test with no case has no figure.
    """
    cases = rows.group_by("test", "case", "length").agg(
        right=(pl.col("answer") == pl.col("model_answer")).all(), inconsistent=pl.col("model_answer").n_unique() > 1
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
        faults.append(float(routes["inconsistent"].to_numpy().mean()))
    return measures | ({"learned.incoherence": fmean(faults)} if faults else {})


def chart_measures(
    site: Array, start: Array, depth: Array, state: Array, train: Array, held: Array
) -> dict[str, float]:
    """The share of held states that one rigid motion identifies at each depth, and the least of those shares.

    The arrays hold every part's rows. A row that ends where it started is left out: copying the start would pass.
    """
    count = int(np.count_nonzero(depth == 0))
    roots = _centroids(site[depth == 0], state[depth == 0], count)
    measures = {}
    for each in _CHART_DEPTHS:
        rows = (depth == each) & (state != start)
        deeper = _centroids(site[rows], state[rows], count)
        measures[f"learned.chart.depth.{each}"] = identified(roots, deeper, train, held)
    return measures | {"learned.chart": min(measures.values())}


def _centroids(site: Array, states: Array, count: int) -> Floats:
    """Each state's mean representation, or NaN if it has no row. site (n, width), states (n,) → (count, width)"""
    sums = np.zeros((count, site.shape[1]))
    np.add.at(sums, states, site)
    rows = np.bincount(states, minlength=count)[:, None]
    return np.divide(sums, rows, out=np.full_like(sums, np.nan), where=rows > 0)


def identified(roots: Floats, deeper: Floats, train: Array, held: Array) -> float:
    """The share of held states whose deeper centroid lies nearest to their own root's, after a rigid motion.

    The motion is fitted on the `train` states. roots and deeper are (states, width).
    """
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


def alignment(moving: Floats, fixed: Floats) -> Floats:
    """The orthogonal R that minimises ‖moving R − fixed‖, and of several the one nearest the identity.

    With fewer states than dimensions the fit leaves most of R open, and an SVD would fill that in at random.
    """
    left, values, right = np.linalg.svd(moving.T @ fixed)
    rank = np.count_nonzero(values > _RANK_TOLERANCE * values[0])
    free_left, free_right = left[:, rank:], right[rank:]
    inner_left, _, inner_right = np.linalg.svd(free_left.T @ free_right.T)
    return left[:, :rank] @ right[:rank] + free_left @ inner_left @ inner_right @ free_right
