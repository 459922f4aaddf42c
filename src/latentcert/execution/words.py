"""Words: sequences of primitives, and the inputs that perform them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentcert.schema.base import Array, Floats

_SAME_INPUT = 1e-6


def adjacencies(word: str) -> list[str]:
    return [" ".join(pair) for pair in itertools.pairwise(word.split())]


def reverse_pairs(words: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of words that are each other's reverse, in the order of the list."""
    return [(a, b) for a, b in itertools.combinations(words, 2) if a.split() == b.split()[::-1]]


@dataclass(frozen=True, eq=False)
class Script:
    """Some words, as every entity performs them. A *response* is their readouts, end to end and flattened."""

    words: list[str]
    actions: list[Floats]
    """For each word, (steps, components)."""
    scored: list[Array]
    """For each word, (steps,): whether the observation after that step is in the readout."""

    @cached_property
    def readouts(self) -> list[int]:
        return [int(marks.sum()) for marks in self.scored]

    @cached_property
    def tree(self) -> tuple[list[int], Floats, list[int]]:
        """The steps, shared prefixes merged: each one's parent (−1 at the start) and action, and the scored ones."""
        numbers: dict[tuple[int, bytes], int] = {}
        inputs: list[Floats] = []
        read = []
        for actions, marks in zip(self.actions, self.scored, strict=True):
            step = -1
            for action, mark in zip(actions, marks[: np.flatnonzero(marks)[-1] + 1], strict=False):
                step = numbers.setdefault((step, action.tobytes()), len(numbers))
                if step == len(inputs):
                    inputs.append(action)
                if mark:
                    read.append(step)
        return [parent for parent, _ in numbers], np.array(inputs), read

    def recent_actions(self, history: int) -> Floats:
        """(steps of the tree, history, components), the oldest first. Before a word they are zero."""
        parents, actions, _ = self.tree
        above, padded = np.array([*parents, -1]), np.vstack([actions, np.zeros(actions.shape[1])])
        steps = [np.arange(len(parents))]
        for _ in range(history - 1):
            steps.insert(0, above[steps[0]])
        return padded[np.column_stack(steps)]

    def false_order(self) -> str | None:
        """Why two reversed words would differ even for a device to which order is nothing."""
        inputs = dict(zip(self.words, self.actions, strict=True))
        steps = {word: np.flatnonzero(marks) for word, marks in zip(self.words, self.scored, strict=True)}
        rounding = _SAME_INPUT * max(np.abs(actions).max() for actions in self.actions)
        for a, b in reverse_pairs(self.words):
            if np.abs(inputs[a][steps[a]] - inputs[b][steps[b]]).max() > rounding:
                return (
                    f'"{a}" and "{b}" have different inputs on their scored steps, so even a device with no memory '
                    "would show an effect of order. End both with one shared tail, such as a rest, and score only that."
                )
            one, other = (np.sort(inputs[word][: steps[word][-1] + 1], axis=0) for word in (a, b))
            if not np.array_equal(steps[a], steps[b]) or np.abs(one - other).max() > rounding:
                return (
                    f'"{a}" and "{b}" differ in the size or the length of their inputs, so even a device that only '
                    "adds them up would show an effect of order. Give both the same inputs before their shared tail."
                )
        return None

    def readout(self, responses: Floats, word: str) -> Floats:
        """One word's share of some responses (..., width)."""
        index = self.words.index(word)
        edges = np.cumsum([0, *self.readouts]) * (responses.shape[-1] // sum(self.readouts))
        return responses[..., edges[index] : edges[index + 1]]

    def commutators(self, responses: Floats) -> Floats | None:
        """r(word) − r(its reverse) for every such pair, end to end. None without a pair."""
        gaps = [self.readout(responses, a) - self.readout(responses, b) for a, b in reverse_pairs(self.words)]
        return np.concatenate(gaps, axis=-1) if gaps else None
