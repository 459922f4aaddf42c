"""How far a start decides its action, and which other action is matched with it."""

from collections.abc import Callable

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist

from latentcert.audit.blocks import Tall, norms, small_blocks, squares
from latentcert.audit.cell import Cell
from latentcert.audit.columns import Columns
from latentcert.audit.figures import accepted
from latentcert.audit.inference import stream
from latentcert.audit.ratios import ratio
from latentcert.audit.ridge import leeway, predictions
from latentcert.audit.state.variables import Variable, as_numbers
from latentcert.audit.tables import close
from latentcert.checks.arrays import Array, Floats

MOST_STARTS = 10_000
_NEIGHBOURS, _MOST_LABELS, _PENALTY = 5, 256, 1e-3


class Matching:
    def __init__(
        self, variables: list[Variable], states: tuple[Floats, Floats], actions: tuple[Floats, Floats], seed: int
    ) -> None:
        """`states` and the coded `actions` are those of the held starts, and those of the pool."""
        self._variables, self._states, (self._own, self._known) = variables, states, actions
        self._near, self.matched = self._neighbours(stream(seed, "matched-actions").random(len(self._own)))
        """For each held start, the place in the pool of the start whose action is matched with it."""

    def _neighbours(self, draws: Floats) -> tuple[Floats, Array]:
        """For each start, its neighbours' mean action, and the place in the pool of the one that is drawn."""
        (starts, pool), numeric = self._states, np.array([each.labels is None for each in self._variables])
        last = min(_NEIGHBOURS, len(pool)) - 1
        means, drawn = np.empty_like(self._own), np.empty(len(starts), np.int64)
        for rows in small_blocks(len(starts), 4 * len(pool)):
            distances = cdist(starts[rows][:, numeric], pool[:, numeric], "sqeuclidean")
            for place in np.flatnonzero(~numeric):
                distances += self._variables[place].loss(starts[rows, place, None], pool[:, place])
            near = distances <= np.partition(distances, last, axis=1)[:, [last]] + 1e-9
            counts = near.sum(axis=1)
            means[rows] = near @ self._known / counts[:, None]
            chosen = np.cumsum(counts) - counts + (counts * draws[rows]).astype(np.int64)
            drawn[rows] = np.flatnonzero(near)[chosen] % len(pool)
        return means, drawn

    def _from_state(self) -> Callable[[int], Floats]:
        def features(states: Floats) -> Tall:
            def read(rows: slice) -> Floats:
                return as_numbers(self._variables, states[rows], _MOST_LABELS)

            return Tall(len(states), read(slice(0, 0)).shape[1], read)

        held, pool = map(features, self._states)
        if not pool.width:
            return lambda _: self._known.mean(axis=0, keepdims=True)
        return predictions(pool, self._known, held, _PENALTY)

    def distances(self) -> tuple[Columns, Columns]:
        """Each held action's squared distance from the three guesses, and how far rounding could move it."""
        ridge = self._from_state()
        guesses = {"mean": self._own.mean(axis=0), "ridge": ridge(0), "neighbours": self._near}
        found = {name: squares(self._own - guess) for name, guess in guesses.items()}
        slack, doubt = 1e-11 * (1 + squares(self._own)), norms(leeway(ridge))
        return found, dict.fromkeys(found, slack) | {"ridge": slack + doubt * (2 * np.sqrt(found["ridge"]) + doubt)}


def surprises(points: tuple[Tall, Tall], actions: tuple[Floats, Floats], claimed: Array | None) -> tuple[Floats, float]:
    """Those of the held actions, with their slack. Each pair is of the held starts, and of the pool."""
    (held, pool), (own, known) = points, actions
    guess = predictions(pool, known, held, _PENALTY)
    found = own - guess(0)
    slack = 1e-10 * (1 + np.abs(guess(0)).max())
    # Further trials are dear on a wide site, so they are made only if the claim needs them.
    return found, slack if claimed is None or close(claimed, found, slack) else slack + leeway(guess).max()


def overlap_figures(distances: pl.DataFrame, surprises: Floats) -> dict[str, float]:
    """By the names of their metrics."""
    mean, ridge, neighbours = (distances[name].to_numpy() for name in ("mean", "ridge", "neighbours"))
    if not mean.any():
        return {"overlap": 0.0, "overlap.low": 0.0, "unforetold": 0.0}
    guess = min(ridge, neighbours, key=np.sum)
    share, interval = guess.sum() / mean.sum(), ratio(guess, mean, distances["unit"].to_numpy()).interval()
    low = interval[0].through(lambda end: min(share, end)) if interval else share
    return {"overlap": share, "overlap.low": low, "unforetold": surprises.var(axis=0).sum() / mean.mean()}


def actions_are_free(figures: dict[str, float], cell: Cell) -> bool:
    """Whether neither the state nor the representation decides them."""
    gate = cell.gates["overlap"]
    return accepted(figures["overlap.low"], None) >= gate and figures["unforetold"] >= gate / 10
