"""The `[protocol]` and `[gates]` tables of a closure study, and the fixed bounds on its work."""

from typing import Annotated, Literal

from pydantic import Field

from latentcert.checks.records import Count, Positive, Share
from latentcert.checks.ridge import PENALTIES, Rank
from latentcert.method import Cell, Opened
from latentcert.study import ProtocolSettings
from latentcert.trajectories.settings import StateGates

HEADLINE_PARTS = ("state_available", "one_step", "composition")
"""The claims that must all be supported for `closure` to be."""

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
        """The ranks to choose among, with None for a full rank."""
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
    """Where no state can be read, the maps' RMS error must be under this share of one action-blind map's."""
    composition_error: Positive = 0.50
    """The error of two composed maps, and of longer words, must be under this."""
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
    learned_gain: Share = 0.25
    """The state's error must be under the untrained network's by this share of a constant guess's error."""
    learned_ratio: Share = 0.50
    """The state's error must also be under this share of the untrained network's."""


ClosureCell = Cell[ClosureProtocol, ClosureGates]
OpenedClosure = Opened[ClosureProtocol, ClosureGates]


class Bounds:
    """Sample sizes that keep a study's cost near that of reading its data. None leaves out a test step or path."""

    dev_walks = 500
    """The most `dev` walks on which a map's penalty and rank are chosen."""
    spacing_starts = 256
    """The most training starts from which the repeat radius is measured."""
    probing_starts = 500
    """The most test starts at which commutators, and words of each length, are measured."""
    pairs = 128
    """The most pairs of actions that get a direct map, and the most that get a commutator."""
