"""The bounds that keep a study's cost near that of reading its data. No test step or path is left out by them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latentcert.dynamics.forest import Moves, Word
from latentcert.numerics.seeds import stable_hash, stream


@dataclass(frozen=True)
class Sampling:
    dev_walks: int = sys.maxsize
    """On which a map's penalty and rank are chosen."""
    spacing_starts: int = 2_000
    probing_starts: int = 2_000
    """Of commutators, and of each length of word."""
    pairs: int = sys.maxsize
    """That get a direct map, and likewise a commutator."""
    whole_grids: bool = True
    """Whether direct maps and the learning curve try every penalty at every rank, as the maps on trial do."""

    def notes(self, actions: int) -> list[str]:
        if (pairs := actions * (actions - 1)) <= self.pairs:
            return []
        return [
            f"The {actions} actions make {pairs:,} ordered pairs. Every test path is scored, but at most {self.pairs} "
            "pairs have a direct map, or a commutator, and the counts of pairs that commute are of that sample."
        ]

    def choosing(self, dev: Moves, seed: int) -> Moves:
        if len(dev) <= self.dev_walks:
            return dev
        return dev[np.sort(stream(seed, "dev-sample").permutation(len(dev))[: self.dev_walks])]

    def direct(self, paths: Mapping[Word, Moves], seed: int) -> dict[Word, Moves]:
        """Not the commonest, since the errors weigh all pairs alike."""
        kept = set(sorted(paths, key=lambda word: stable_hash(seed, "pair", *word))[: self.pairs])
        return {word: moves for word, moves in paths.items() if word in kept}

    def commutators(
        self, pairs: Sequence[tuple[str, str]], commute: Callable[[str, str], bool | None], seed: int
    ) -> list[tuple[str, str]]:
        """As many of one kind as of the other, since the few pairs that commute would be lost in a plain sample."""
        if len(pairs) <= self.pairs:
            return list(pairs)
        kinds: dict[bool | None, list[tuple[str, str]]] = {True: [], False: [], None: []}
        for pair in sorted(pairs, key=lambda pair: stable_hash(seed, "pair", *pair)):
            kinds[commute(*pair)].append(pair)
        kept = {*kinds[True][: self.pairs // 2], *kinds[False][: self.pairs // 2]}
        return [pair for pair in pairs if pair in kept] or kinds[None][:1]


UNBOUNDED = Sampling()
BOUNDED = Sampling(dev_walks=500, spacing_starts=256, probing_starts=500, pairs=128, whole_grids=False)
