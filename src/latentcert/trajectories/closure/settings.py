"""The `[protocol]` and `[gates]` tables of a closure study."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from latentcert.checks.records import Count, Positive, Share
from latentcert.checks.resampling import stable_hash, stream
from latentcert.checks.ridge import PENALTIES, Rank
from latentcert.inputs.forest import Moves, Word
from latentcert.method import Cell, Opened
from latentcert.study import ProtocolSettings
from latentcert.trajectories.settings import StateGates

ErrorKind = Literal["relative", "nrmse"]
Pair = Annotated[list[str], Field(min_length=2, max_length=2)]
Triple = Annotated[list[str], Field(min_length=3, max_length=3)]


class ClosureProtocol(ProtocolSettings):
    """How maps are fitted and scored."""

    arrays = {"subspace": ("whole", "closed")}

    subspace: str | list[float] | list[list[float]] = "whole"
    """What is tested: the `whole` site, the `closed` part that a search finds, or an array's span (width, k)."""
    site: str | None = None
    """The primary site. Default: chosen on `dev`."""
    error: ErrorKind = "relative"
    """The error that the gates use."""
    sources: Literal["all", "roots"] = "all"
    """With `roots`, only steps and paths that leave a root are fitted and scored."""
    penalties: Annotated[list[Positive], Field(min_length=1, max_length=64)] = list(PENALTIES)
    """Ridge penalties to choose among, as multiples of the starts' mean non-zero eigenvalue."""
    ranks: Annotated[list[Count | Literal["full"]], Field(min_length=1, max_length=64)] = [1, 4, 16, 64, "full"]
    """Ranks to choose among."""
    commuting: list[Pair] | None = None
    """Exactly these pairs of actions commute. Default: what `state` implies on `train` and `dev`."""
    inverses: dict[str, str] | None = None
    """Action → the action that undoes it. Default: what `state` implies on `train` and `dev`."""
    matched_pairs: list[Triple] | None = None
    """Triples [a, b, c] where a and b do not commute, and c is b's matched action that commutes with a."""
    strata: list[str] = []
    """`tag_*` columns in each of whose values the probe must also meet its gate."""
    families: dict[str, str] = {}
    """Action → its family, for the breakdown by family."""
    patch_pairs: Count = 160
    """The most matched pairs of prompts to patch, in each split."""
    target_noise: Annotated[float, Field(ge=0)] = 0.0
    """Noise added to the training targets inside the starts' chart, as a share of the chart's RMS."""

    @property
    def rank_grid(self) -> list[Rank]:
        return [None if rank == "full" else rank for rank in self.ranks]


class ClosureGates(StateGates):
    """The thresholds of the closure claims."""

    behaviour: Share = 0.80
    """The model's least accuracy in each condition."""
    causal_effect: float = 0.1
    """The least specific effect of a patch, in logits."""
    one_step_error: Positive = 0.50
    """Each action's error must be under this."""
    least_step: Share = 0.10
    """A relative error divides by at least this share of the action's RMS training step."""
    subspace_unexplained: Positive = 0.25
    """In a closed subspace, the maps leave under this share of the variance unexplained, along every direction."""
    shared_ratio: Positive = 0.75
    """The maps' RMS error must be under this share of one action-blind map's."""
    composition_error: Positive = 0.50
    """The error of two composed maps must be under this."""
    direct_gap: Positive = 0.50
    """Their distance from a directly fitted two-action map must be under this."""
    order_probe_gain: float = 0.20
    """The least gain in the probe's score of the right order over the reversed one."""
    overwrite_slack: float = 0.01
    """Where the last action overwrites the first, how much worse than its map alone composing may be."""
    commutator_auroc: Share = 0.80
    """The least AUROC of non-commuting over commuting pairs."""
    commutator_effect: float = 0.5
    """The least d_z over matched pairs."""
    inverse_error: Positive = 0.50
    """A round trip must end within this share of its outward step."""


ClosureCell = Cell[ClosureProtocol, ClosureGates]
OpenedClosure = Opened[ClosureProtocol, ClosureGates]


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

HEADLINE_PARTS = ("state_available", "one_step", "composition")
