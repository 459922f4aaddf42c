"""Jobs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from latentcert.checks.arrays import Array, Json
from latentcert.stored.digests import array_digest

ALL = "all"
_NUMBER = "0|[1-9][0-9]{0,5}"
_NAME = re.compile(rf"h({_NUMBER})(?:\.(mlp)|\.(attn)(?:\.({_NUMBER}))?)?")


@dataclass(frozen=True)
class Site:
    depth: int
    """The block, from 1. At 0 is the first block's input."""
    part: Literal["attn", "mlp"] | None = None
    head: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        depth, mlp, attention, head = match.groups()
        return cls(int(depth), "mlp" if mlp else "attn" if attention else None, None if head is None else int(head))

    def __str__(self) -> str:
        return "h" + ".".join(str(each) for each in (self.depth, self.part, self.head) if each is not None)

    def __lt__(self, other: "Site") -> bool:
        """In the order of the forward pass."""
        return self._place < other._place

    @property
    def _place(self) -> tuple[int, int, bool, int]:
        return self.depth, ("attn", "mlp", None).index(self.part), self.head is None, self.head or 0


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Array]
    answers: Array
    """(n, k): the first token of each answer after each prompt."""
    position: int | Array | None
    """The token that is read and patched: in every prompt, or in each. None is the mean over all tokens."""
    sites: tuple[Site, ...] = ()
    """Those to capture."""
    patch_site: Site | None = None
    vectors: Array | None = None
    """(n, width): what replaces the activation at `patch_site`."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def lengths(self) -> Array:
        return np.array([len(prompt) for prompt in self.prompts], np.int64)

    @property
    def asks(self) -> bool:
        return self.answers.shape[1] > 0

    @property
    def places(self) -> Array:
        """Of each prompt's marked token, from its start. For a mean it is the last, up to which that reads."""
        return (-1 if self.position is None else self.position) % self.lengths

    @property
    def tapped(self) -> list[Site]:
        return sorted({*self.sites, *([] if self.patch_site is None else [self.patch_site])})

    def take(self, rows: Array | slice) -> "Job":
        index = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(
            self,
            prompts=[self.prompts[int(row)] for row in index],
            answers=self.answers[index],
            position=self.position[index] if isinstance(self.position, np.ndarray) else self.position,
            vectors=None if self.vectors is None else self.vectors[index],
        )

    def key(self) -> Json:
        return {
            "tokens": array_digest(np.concatenate(self.prompts)),
            "lengths": array_digest(self.lengths),
            "answers": self.answers.tolist(),
            "position": np.asarray(self.position).tolist(),
            "depths": [_key(site) for site in self.sites],
            "patch": [_key(self.patch_site), array_digest(self.vectors)]
            if self.patch_site and self.vectors is not None
            else None,
        }


def _key(site: Site) -> int | str:
    return str(site) if site.part else site.depth


@dataclass(frozen=True)
class Outputs:
    activations: dict[Site, Array]
    """Site → (n, width)."""
    logits: Array
    mass: Array

    @classmethod
    def blank(cls, job: Job, width_of: Callable[[Site], int]) -> "Outputs":
        def missing(*shape: int) -> Array:
            return np.full(shape, np.nan, np.float32)

        activations = {site: np.zeros((len(job), width_of(site)), np.float32) for site in job.sites}
        return cls(activations, missing(*job.answers.shape), missing(len(job)))

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (*self.activations.values(), self.logits))


_SHARD_TOKENS = (3000, 6000)


def shared_length(first: Array, second: Array) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


@dataclass(frozen=True)
class Trie:
    """Nodes in depth-first order, so node i sees node j exactly when j ≤ i < end[j]."""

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
        """(queries, keys): whether the key is the query itself or comes before it in a prompt."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])


def _shareable(prompts: Sequence[Array], position: int | Array, patched: bool) -> list[Array]:
    """A patched token, and all that follows it, belongs to one row only."""
    places = np.broadcast_to(position, len(prompts))
    return [prompt[:place] if patched else prompt for prompt, place in zip(prompts, places, strict=True)]


def build_trie(prompts: Sequence[Array], position: int | Array = -1, patched: bool = False) -> Trie:
    stems, places = _shareable(prompts, position, patched), np.broadcast_to(position, len(prompts))
    order = sorted(range(len(prompts)), key=lambda row: stems[row].tobytes())
    before = [stems[0][:0], *(stems[row] for row in order[:-1])]
    shares = [shared_length(stem, stems[row]) for stem, row in zip(before, order, strict=True)]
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
    """Runs of prompts with a few thousand tokens to compute, cut where neighbours share the least."""
    stems = _shareable(prompts, position, patched)
    shared = np.array([0, *map(shared_length, stems, stems[1:])])[: len(prompts)]
    # A repeated prompt counts for one token, which bounds a shard's rows as well.
    computed = np.cumsum(np.maximum(np.array([len(prompt) for prompt in prompts]) - shared, 1))
    cuts, start = [], 0
    while start < len(prompts):
        least, most = np.searchsorted(computed, computed[start] + np.array(_SHARD_TOKENS))
        stop = len(prompts) if most == len(prompts) else int(most - np.argmin(shared[least : most + 1][::-1]))
        cuts.append(slice(start, stop))
        start = stop
    return cuts
