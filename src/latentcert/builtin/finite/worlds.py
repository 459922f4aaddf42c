"""The built-in finite worlds."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self, TypeVar

import numpy as np

from latentcert.schema.base import Array

T = TypeVar("T")
_MODULUS = 11
NO_ACTION = -1
"""Stands for an action's number where there is none."""


@dataclass(frozen=True, eq=False)
class World:
    states: tuple[str, ...]
    actions: tuple[str, ...]
    table: Array
    """(states, actions): the state that each action leads to."""

    @classmethod
    def of(cls, states: Sequence[T], name: Callable[[T], str], actions: Mapping[str, Callable[[T], T]]) -> Self:
        index = {state: number for number, state in enumerate(states)}
        table = np.array([[index[act(state)] for act in actions.values()] for state in states])
        return cls(tuple(map(name, states)), tuple(actions), table)

    def after(self, starts: Array, words: Array) -> Array:
        """Where each word ends. starts (n,), words (n, length) → (n,)"""
        for actions in words.T:
            starts = self.table[starts, actions]
        return starts

    def commuting(self) -> list[list[str]]:
        return [
            [self.actions[a], self.actions[b]]
            for a, b in itertools.combinations(range(len(self.actions)), 2)
            if np.array_equal(self.table[self.table[:, a], b], self.table[self.table[:, b], a])
        ]

    def undoing(self) -> Array:
        """For each action, the number of the first that undoes it, or `NO_ACTION`."""
        stay = np.arange(len(self.states))[:, None]
        undoes = np.array([(self.table[ends] == stay).all(axis=0) for ends in self.table.T])
        return np.where(undoes.any(axis=1), undoes.argmax(axis=1), NO_ACTION)

    def inverses(self) -> dict[str, str]:
        return {self.actions[a]: self.actions[b] for a, b in enumerate(self.undoing()) if b != NO_ACTION}


@cache
def symmetric(size: int) -> World:
    """The orders of `size` items, named by their digits. Each action swaps two places."""

    def swap(i: int, j: int) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        return lambda order: tuple(order[{i: j, j: i}.get(place, place)] for place in range(size))

    swaps = {f"swap_{i + 1}{j + 1}": swap(i, j) for i, j in itertools.combinations(range(size), 2)}
    return World.of(list(itertools.permutations(range(size))), lambda order: "".join(str(i + 1) for i in order), swaps)


@cache
def lattice() -> World:
    """The points of Z11², under four translations, a swap, a negation and four shears."""

    def affine(
        xx: int, xy: int, yx: int, yy: int, dx: int = 0, dy: int = 0
    ) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        return lambda p: ((xx * p[0] + xy * p[1] + dx) % _MODULUS, (yx * p[0] + yy * p[1] + dy) % _MODULUS)

    actions = {"swap": affine(0, 1, 1, 0), "negate": affine(-1, 0, 0, -1)}
    for name, sign in (("plus", 1), ("minus", -1)):
        actions |= {
            f"x_{name}_1": affine(1, 0, 0, 1, dx=sign),
            f"y_{name}_1": affine(1, 0, 0, 1, dy=sign),
            f"x_{name}_y": affine(1, sign, 0, 1),
            f"y_{name}_x": affine(1, 0, sign, 1),
        }
    points = list(itertools.product(range(_MODULUS), repeat=2))
    return World.of(points, lambda p: f"x{p[0]}y{p[1]}", dict(sorted(actions.items())))


WORLDS: dict[str, Callable[[], World]] = {
    "s4": lambda: symmetric(4),
    "s5": lambda: symmetric(5),
    "z11": lattice,
}
