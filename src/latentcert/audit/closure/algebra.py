"""What is known of the actions, from the study or from the table of states that train and dev imply."""

from functools import lru_cache

import numpy as np

from latentcert.audit.forest import Forest
from latentcert.checks.arrays import Array, Json


class Algebra:
    def __init__(self, protocol: dict[str, Json], parts: list[Forest], states: int) -> None:
        self.discrete = parts[0].inputs is None
        declared = protocol["commuting"]
        self._declared = None if declared is None else {frozenset(pair) for pair in declared}
        self._inverses = protocol["inverses"]
        # One more entry, always unknown, so that looking up -1 gives -1.
        self._unknown = np.full(states + 1, -1)
        self._every = np.append(np.arange(states), -1)
        self._next: dict[str, Array] = {}
        seen: dict[str, list[Array]] = {}
        for part in parts:
            if part.labels is not None and self.discrete:
                for (action,), walks in part.by_word(part.walks(1, roots_only=False)):
                    seen.setdefault(action, []).append(part.labels[walks.rows])
        for action, pairs in seen.items():
            before, after = np.concatenate(pairs).T
            table = self._next[action] = self._unknown.copy()
            table[before] = after
            table[before[table[before] != after]] = table[-1] = -1
        # There is a table for each pair, so keeping them all would take actions² × states of memory.
        self._after = lru_cache(16)(self._walk)

    def _walk(self, *word: str) -> Array:
        """Where each state ends, or -1."""
        states = self._every
        for action in word:
            states = self._next.get(action, self._unknown)[states]
        return states

    def _orders_agree(self, a: str, b: str) -> Array:
        one, other = self._after(a, b), self._after(b, a)
        return (one == other)[(one >= 0) & (other >= 0)]

    def commute(self, a: str, b: str) -> bool | None:
        if self._declared is not None:
            return frozenset((a, b)) in self._declared
        agree = self._orders_agree(a, b)
        return bool(agree.all()) if len(agree) else None

    def order_matters(self, a: str, b: str, starts: Array, ends: Array) -> Array:
        if not self.discrete:
            return np.zeros(len(starts), bool)
        if self._declared is not None:
            otherwise = frozenset((a, b)) not in self._declared
        else:
            agree = self._orders_agree(a, b)
            otherwise = len(agree) > 0 and not agree.any()
        reversed_ends = self._after(b, a)[starts]
        return np.where(reversed_ends >= 0, reversed_ends != ends, otherwise)

    def overwrites(self, a: str, b: str) -> bool:
        both, alone = self._after(a, b), self._after(b)
        known = (both >= 0) & (alone >= 0) & (self._after(a) != self._after())
        return bool(known.sum() >= 2 and (both == alone)[known].all())

    def inverse(self, a: str, scored: list[str]) -> str | None:
        if self._inverses is not None:
            return self._inverses.get(a) if self.discrete else None
        starts = np.flatnonzero(self._after(a) >= 0)
        between = self._after(a)[starts]
        for b in scored:
            ends = self._next.get(b, self._unknown)[between]
            if np.count_nonzero(ends >= 0) == np.count_nonzero(ends == starts) >= 2:
                return b
        return None
