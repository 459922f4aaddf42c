"""Prompts as a token trie, in which a shared beginning is stored, and so computed, once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latentcert.schema.base import Array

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
