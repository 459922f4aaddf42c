"""Which actions commute, overwrite or undo one another: as the study declares, or as the states imply."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.inputs.forest import Forest
from latentcert.trajectories.closure.settings import ClosureProtocol

UNKNOWN = -1
_CLASH = -2


@dataclass(frozen=True)
class Algebra:
    """What is known of how the actions combine, from the protocol and from a table of transitions between states."""

    protocol: ClosureProtocol
    table: dict[str, Array]
    """Action → each state's next state, or UNKNOWN if unseen or seen two ways. An extra last entry is UNKNOWN."""

    @classmethod
    def implied(cls, protocol: ClosureProtocol, forests: Sequence[Forest], labels: Sequence[str]) -> Self:
        """Tabulate the transitions seen in these forests. The table is empty unless states and actions are labels."""
        table: dict[str, Array] = {}
        for forest in forests:
            states = forest.states(labels)
            if states is None or states.ndim > 1 or forest.inputs is not None:
                continue
            for action, moves in forest.steps(anywhere=True).items():
                after = table.setdefault(action, np.full(len(labels) + 1, UNKNOWN))
                starts, ends = states[moves.rows].T
                after[starts] = np.where(after[starts] == UNKNOWN, ends, after[starts])
                after[starts[after[starts] != ends]] = _CLASH
        return cls(protocol, {action: np.maximum(after, UNKNOWN) for action, after in table.items()})

    def _after(self, *word: str) -> Array:
        """Each state's end after a word of actions. UNKNOWN indexes the table's extra entry, so it stays UNKNOWN."""
        if not all(action in self.table for action in word):
            return np.array([UNKNOWN])
        ends = self.table[word[0]]
        for action in word[1:]:
            ends = self.table[action][ends]
        return ends

    def _agreement(self, one: Array, other: Array) -> Array:
        """Whether two lists of end states agree, at each state where both are known."""
        return (one == other)[(one != UNKNOWN) & (other != UNKNOWN)]

    @cached_property
    def _declared(self) -> set[frozenset[str]] | None:
        """The pairs that the protocol declares to commute. None if it declares nothing."""
        return None if self.protocol.commuting is None else {frozenset(pair) for pair in self.protocol.commuting}

    def commute(self, a: str, b: str) -> bool | None:
        """Whether a-then-b and b-then-a end in the same state wherever both are known. None if that is nowhere."""
        if self._declared is not None:
            return frozenset((a, b)) in self._declared
        agree = self._agreement(self._after(a, b), self._after(b, a))
        return bool(agree.all()) if len(agree) else None

    def order_matters(self, a: str, b: str, starts: Array | None, ends: Array | None, count: int) -> Array:
        """For `count` paths a-then-b, whether b-then-a is known to end in a different state."""
        agree = self._agreement(self._after(a, b), self._after(b, a))
        everywhere = not self.commute(a, b) if self._declared is not None else len(agree) > 0 and not agree.any()
        if starts is None or ends is None or a not in self.table or b not in self.table:
            return np.full(count, everywhere)
        other = self._after(b, a)[starts]
        return np.where(other == UNKNOWN, everywhere, other != ends)

    def overwrites(self, a: str, b: str) -> bool:
        """Whether b alone ends wherever a-then-b does, at states that a is seen to change."""
        changed = self._after(a) != np.arange(len(self._after(a)))
        agree = self._agreement(np.where(changed, self._after(a, b), UNKNOWN), self._after(b))
        # One state could agree by accident, as against a wall.
        return len(agree) > 1 and bool(agree.all())

    def inverses(self, actions: Sequence[str]) -> dict[str, str]:
        """Each action that has an inverse, with that inverse: as declared, or else the first that always leads back."""
        if self.protocol.inverses is not None:
            return dict(sorted(self.protocol.inverses.items()))
        found: dict[str, str] = {}
        for a, b in itertools.product(actions, repeat=2):
            ends = self._after(a, b)
            agree = self._agreement(ends, np.arange(len(ends)))
            if len(agree) > 1 and agree.all():
                found.setdefault(a, b)
        return found
