"""A job for a language model: tokenised prompts and the sites to capture or patch, cut into shards and token tries.

Nothing here needs torch.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from latentcert.checks.arrays import Array, Json
from latentcert.stored.digests import array_digest

ALL = "all"
_NUMBER = "0|[1-9][0-9]{0,5}"
_SITE_NAME = re.compile(rf"h({_NUMBER})(?:\.(mlp)|\.(attn)(?:\.({_NUMBER}))?)?")

_SHARD_TOKENS = (3000, 6000)


@dataclass(frozen=True)
class Site:
    """A place in a model where activations are read or written: a block's output, a part of it, or a head."""

    depth: int
    """The block, counted from 1. Depth 0 is the first block's input."""
    part: Literal["attn", "mlp"] | None = None
    head: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """The site that a name such as `h4`, `h4.mlp` or `h4.attn.0` stands for, or None if it is no such name."""
        if (match := _SITE_NAME.fullmatch(name)) is None:
            return None
        depth, mlp, attention, head = match.groups()
        return cls(int(depth), "mlp" if mlp else "attn" if attention else None, None if head is None else int(head))

    def __str__(self) -> str:
        return "h" + ".".join(str(each) for each in (self.depth, self.part, self.head) if each is not None)

    def __lt__(self, other: "Site") -> bool:
        """Whether the forward pass reaches this site before the other."""
        return self._order < other._order

    @property
    def _order(self) -> tuple[int, int, bool, int]:
        """A key that sorts sites in the order of the forward pass."""
        return self.depth, ("attn", "mlp", None).index(self.part), self.head is None, self.head or 0


@dataclass(frozen=True)
class Job:
    """Tokenised prompts, with the answers to score, the sites to capture, and any patch to apply."""

    prompts: Sequence[Array]
    answers: Array
    """(n, k): the first token of each answer after each prompt."""
    position: int | Array | None
    """The token that is read and patched: in every prompt, or in each. None is the mean over all tokens."""
    sites: tuple[Site, ...] = ()
    """The sites whose activations are captured."""
    patch_site: Site | None = None
    vectors: Array | None = None
    """(n, width): what replaces the activation at `patch_site`."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def lengths(self) -> Array:
        """The number of tokens in each prompt."""
        return np.array([len(prompt) for prompt in self.prompts], np.int64)

    @property
    def asks(self) -> bool:
        """Whether the job has answers to score, and so needs the model's logits."""
        return self.answers.shape[1] > 0

    @property
    def places(self) -> Array:
        """The index from 0 of the token that is read and patched in each prompt. For a mean, that of the last token."""
        return (-1 if self.position is None else self.position) % self.lengths

    @property
    def tapped(self) -> list[Site]:
        """The sites that are captured or patched, in the order of the forward pass."""
        return sorted({*self.sites, *([] if self.patch_site is None else [self.patch_site])})

    def take(self, rows: Array | slice) -> "Job":
        """A copy of the job that runs only the chosen prompts."""
        index = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(
            self,
            prompts=[self.prompts[int(row)] for row in index],
            answers=self.answers[index],
            position=self.position[index] if isinstance(self.position, np.ndarray) else self.position,
            vectors=None if self.vectors is None else self.vectors[index],
        )

    def key(self) -> Json:
        """Everything about the job that its outputs depend on, as part of a cache key."""
        patch = None
        if self.patch_site is not None and self.vectors is not None:
            patch = [_site_key(self.patch_site), array_digest(self.vectors)]
        return {
            "tokens": array_digest(np.concatenate(self.prompts)),
            "lengths": array_digest(self.lengths),
            "answers": self.answers.tolist(),
            "position": np.asarray(self.position).tolist(),
            "depths": [_site_key(site) for site in self.sites],
            "patch": patch,
        }


def _site_key(site: Site) -> int | str:
    """A site as cache keys spell it: a block's output by its depth, and any other by its name."""
    return str(site) if site.part else site.depth


@dataclass(frozen=True)
class Outputs:
    """What a model gives for a job: activations, the answers' logits, and the answers' total probability."""

    activations: dict[Site, Array]
    """Site → (n, width)."""
    logits: Array
    """(n, k): the logit of each answer's first token."""
    mass: Array
    """(n,): the probability that the next token begins any answer, or NaN where it was not measured."""

    @classmethod
    def blank(cls, job: Job, width_of: Callable[[Site], int]) -> "Outputs":
        """Outputs of the right shapes for a job, to be filled in: zero activations, and NaN for the rest."""

        def missing(*shape: int) -> Array:
            """An array of this shape, filled with NaN."""
            return np.full(shape, np.nan, np.float32)

        activations = {site: np.zeros((len(job), width_of(site)), np.float32) for site in job.sites}
        return cls(activations, missing(*job.answers.shape), missing(len(job)))

    @property
    def finite(self) -> bool:
        """Whether every activation and logit is finite."""
        return all(np.isfinite(values).all() for values in (*self.activations.values(), self.logits))


def _shared_length(first: Array, second: Array) -> int:
    """The number of tokens in the common prefix of two prompts."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


@dataclass(frozen=True)
class Trie:
    """Prompts as a tree of tokens, in which a shared prefix appears once.

    Nodes are in depth-first order, so node i attends to node j exactly when j ≤ i < end[j].
    """

    token: Array
    depth: Array
    end: Array
    """One past the last node of each node's subtree."""
    marked: Array
    """For each prompt, the node of its token at `position`."""
    final: Array
    """For each prompt, the node of its last token."""

    def __len__(self) -> int:
        return len(self.token)

    def sees(self, queries: Array, keys: Array) -> Array:
        """The attention mask (queries, keys): true where the key is the query's node, or precedes it in a prompt."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])


def _shareable(prompts: Sequence[Array], position: int | Array, patched: bool) -> list[Array]:
    """The prefix of each prompt that others may share: all of it, or what precedes a patched token."""
    places = np.broadcast_to(position, len(prompts))
    return [prompt[:place] if patched else prompt for prompt, place in zip(prompts, places, strict=True)]


def build_trie(prompts: Sequence[Array], position: int | Array = -1, patched: bool = False) -> Trie:
    """Merge prompts into a tree of tokens. If `patched`, nothing from `position` on is shared."""
    stems, places = _shareable(prompts, position, patched), np.broadcast_to(position, len(prompts))
    order = sorted(range(len(prompts)), key=lambda row: stems[row].tobytes())
    before = [stems[0][:0], *(stems[row] for row in order[:-1])]
    shares = [_shared_length(stem, stems[row]) for stem, row in zip(before, order, strict=True)]
    size = sum(map(len, prompts)) - sum(shares)
    token, depth, end = np.empty((3, size), np.int64)
    marked, final = np.empty((2, len(prompts)), np.int64)
    path, count = np.empty(0, np.int64), 0
    for row, shared in zip(order, shares, strict=True):
        own = prompts[row][shared:]
        nodes = np.arange(count, count + len(own))
        count += len(own)
        token[nodes], depth[nodes] = own, np.arange(shared, shared + len(own))
        path = np.concatenate([path[:shared], nodes])
        end[path] = count
        marked[row], final[row] = path[places[row]], path[-1]
    return Trie(token, depth, end, marked, final)


def shards(prompts: Sequence[Array], position: int | Array = -1, patched: bool = False) -> list[slice]:
    """Cut prompts into slices with a few thousand tokens to compute, where neighbours share the least."""
    stems = _shareable(prompts, position, patched)
    shared = np.array([0, *map(_shared_length, stems, stems[1:])])[: len(prompts)]
    # A repeated prompt counts for one token, which bounds a shard's rows as well.
    computed = np.cumsum(np.maximum(np.array([len(prompt) for prompt in prompts]) - shared, 1))
    cuts, start = [], 0
    while start < len(prompts):
        least, most = np.searchsorted(computed, computed[start] + np.array(_SHARD_TOKENS))
        stop = len(prompts) if most == len(prompts) else int(most - np.argmin(shared[least : most + 1][::-1]))
        cuts.append(slice(start, stop))
        start = stop
    return cuts
