"""How far a start decides its action, and which other action is matched with it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist

from latentcert.audit.blocks import Tall, norms, rows_of, small_blocks, squares
from latentcert.audit.columns import Columns
from latentcert.audit.forest import Forest, Walks
from latentcert.audit.inference import places, stream
from latentcert.audit.ridge import leeway, predictions
from latentcert.audit.state.variables import Variable, as_numbers, state_matrix
from latentcert.audit.tables import close
from latentcert.schema.base import Array, Floats

MOST_STARTS = 10_000
_NEIGHBOURS, _MOST_LABELS, _PENALTY = 5, 256, 1e-3


@dataclass(frozen=True)
class Starts:
    """Walks of a part, of which only the first step counts."""

    part: Forest
    walks: Walks

    @property
    def first(self) -> Array:
        return self.walks.rows[:, 1]


class Matching:
    def __init__(self, variables: list[Variable], held: Starts, pool: Starts, names: list[str], seed: int) -> None:
        """`names` are the discrete actions, in their one-hot order."""
        self._variables, self._held, self._pool = variables, held, pool
        self._states = [state_matrix(variables, each.part)[each.walks.source] for each in (held, pool)]
        self._own, self._known = _coded(held, pool, names)
        self._near, drawn = self._neighbours(stream(seed, "matched-actions").random(len(held.walks)))
        self.matched: Array = pool.first[drawn]
        """For each held start, the row of the pool's part that the matched action led to."""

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

    def surprises(self, site: str, claimed: Array | None) -> tuple[Floats, float]:
        """With their slack. Further trials, which are dear on a wide site, are made only if the claim needs them."""
        held, pool = (rows_of(each.part.site(site), each.walks.source) for each in (self._held, self._pool))
        guess = predictions(pool, self._known, held, _PENALTY)
        found = self._own - guess(0)
        slack = 1e-10 * (1 + np.abs(guess(0)).max())
        return found, slack if claimed is None or close(claimed, found, slack) else slack + leeway(guess).max()


def _coded(held: Starts, pool: Starts, names: list[str]) -> tuple[Floats, Floats]:
    if held.part.inputs is None or pool.part.inputs is None:
        own, known = (np.eye(len(names))[places(each.part.action.gather(each.first), names)] for each in (held, pool))
        return own, known
    own, known = held.part.inputs[held.first], pool.part.inputs[pool.first]
    mean, gain = known.mean(axis=0), np.where(np.ptp(known, axis=0) > 0, 1 / known.std(axis=0), 0.0)
    return (own - mean) * gain, (known - mean) * gain


def overlap(distances: pl.DataFrame) -> float:
    mean, ridge, neighbours = (distances[name].to_numpy().sum() for name in ("mean", "ridge", "neighbours"))
    return min(ridge, neighbours) / mean if mean else 0.0
