"""The bounds that a method version puts on the work."""

from collections.abc import Mapping
from dataclasses import dataclass

from latentcert.audit.forest import Walks, Word
from latentcert.audit.inference import stream, stream_seed

Pair = tuple[str, str]


@dataclass(frozen=True)
class Bounds:
    """None is no bound."""

    radius_starts: int = 2000
    starts: int = 2000
    """Of commutators, and of each length of word."""
    dev_walks: int | None = None
    pairs: int | None = None
    direct_in_stages: bool = False
    """Whether a direct map's penalty is chosen before its rank."""

    def dev_sample(self, walks: Walks, seed: int) -> Walks:
        if self.dev_walks is None or len(walks) <= self.dev_walks:
            return walks
        return walks[stream(seed, "dev-sample").permutation(len(walks))[: self.dev_walks]]

    def direct_pairs(self, paths: Mapping[Word, Walks], scored: list[str], seed: int) -> list[Word]:
        words = [word for word, walks in paths.items() if len(walks) and set(scored).issuperset(word)]
        return sorted(sorted(words, key=lambda word: _hash(seed, word))[: self.pairs])

    def commutator_pairs(self, known: dict[Pair, bool | None], seed: int) -> dict[Pair, bool | None]:
        if self.pairs is None or len(known) <= self.pairs:
            return known
        ranked = sorted(known, key=lambda pair: _hash(seed, pair))
        kinds = ([pair for pair in ranked if known[pair] is kind] for kind in (True, False))
        chosen = {pair for pairs in kinds for pair in pairs[: self.pairs // 2]} or {ranked[0]}
        return {pair: commute for pair, commute in known.items() if pair in chosen}


def _hash(seed: int, pair: Word) -> int:
    return stream_seed(seed, "pair", *pair)
