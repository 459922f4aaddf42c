"""The bounds that a method version puts on the work."""

from collections.abc import Mapping

from latentcert.audit.forest import Walks, Word
from latentcert.audit.inference import stream, stream_seed

Pair = tuple[str, str]


MOST_RADIUS_STARTS = 256
MOST_WORD_STARTS = 500
"""The most starts for the commutators, and for each length of word."""
_MOST_DEV_WALKS, _MOST_PAIRS = 500, 128


def dev_sample(walks: Walks, seed: int) -> Walks:
    """The dev walks, at most 500, on which a map's penalty and rank are chosen."""
    if len(walks) <= _MOST_DEV_WALKS:
        return walks
    return walks[stream(seed, "dev-sample").permutation(len(walks))[:_MOST_DEV_WALKS]]


def direct_pairs(paths: Mapping[Word, Walks], scored: list[str], seed: int) -> list[Word]:
    """The pairs of scored actions, at most 128, that get a map fitted directly on their paths."""
    words = [word for word, walks in paths.items() if len(walks) and set(scored).issuperset(word)]
    return sorted(sorted(words, key=lambda word: stream_seed(seed, "pair", *word))[:_MOST_PAIRS])


def commutator_pairs(known: dict[Pair, bool | None], seed: int) -> dict[Pair, bool | None]:
    """The pairs of actions, at most 128, whose commutators are measured. `known` says which pairs commute."""
    if len(known) <= _MOST_PAIRS:
        return known
    ranked = sorted(known, key=lambda pair: stream_seed(seed, "pair", *pair))
    kinds = ([pair for pair in ranked if known[pair] is kind] for kind in (True, False))
    chosen = {pair for pairs in kinds for pair in pairs[: _MOST_PAIRS // 2]} or {ranked[0]}
    return {pair: commute for pair, commute in known.items() if pair in chosen}
