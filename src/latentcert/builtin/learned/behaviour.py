"""The behavioural tests: which words the model is asked, and how its answers are scored."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np
import polars as pl

from latentcert.builtin.finite.worlds import NO_ACTION, World
from latentcert.numerics.seeds import stream
from latentcert.schema.base import Array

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
