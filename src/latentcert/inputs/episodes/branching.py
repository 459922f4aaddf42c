"""Branching a simulator: from one start, several real futures under actions that are drawn here.

A start is reached again by copying the environment where copies are faithful, and else by replaying its episode from
its seed. Each repeat of a branch has fresh noise, which the two sequences of actions share.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentcert.checks.arrays import Array
from latentcert.checks.resampling import stable_hash, stream
from latentcert.errors import InputError
from latentcert.inputs.calling import same_answers
from latentcert.inputs.episodes.playing import Simulator, Walk, encoded
from latentcert.inputs.episodes.repeating import (
    UNREPEATABLE,
    Unfaithful,
    alike,
    copy_of,
    global_noise,
    replayed,
    reseed,
    seed_episode,
    walked,
)
from latentcert.inputs.episodes.variables import by_variable
from latentcert.inputs.in_memory import spooled

SEQUENCES = 2
_REPEATS, _NOISY_REPEATS = 2, 8


@dataclass(frozen=True)
class Branches:
    """A simulator's branches as flat arrays, with a row for each frame. Each start's context is there once."""

    rows: Array
    """(starts, sequences, repeats, history + horizon): the row of each frame, or −1 after the episode's end."""
    parent: Array
    actions: Array
    """The action that led to each row that has a parent."""
    states: Any
    """A list with one for each row, a dictionary of such lists, or None."""
    latents: dict[str, Array]
    """By site. The key of an encoder's only array is empty."""


class _Noisy(Exception):
    """Two repeats of a branch differ, so that more are needed."""


def branch(simulator: Simulator, starts: int, history: int, horizon: int, seed: int) -> Branches:
    """Play a new episode for each start, and branch it at a random step."""
    brancher = _Brancher(simulator, history, horizon, seed)
    with global_noise(seed):
        while True:
            try:
                return brancher.branches(starts)
            except Unfaithful:
                brancher = replace(brancher, copies=False)
            except _Noisy:
                brancher = replace(brancher, repeats=_NOISY_REPEATS)


@dataclass(frozen=True)
class _Brancher:
    """One way of making the branches: by copies or by replay, and with so many repeats."""

    simulator: Simulator
    history: int
    horizon: int
    seed: int
    copies: bool = True
    repeats: int = _REPEATS

    def branches(self, starts: int) -> Branches:
        """Make the branches of every start whose episode is long enough for the history."""
        space, every, history = copy.deepcopy(self.simulator.env.action_space), Walk(), self.history
        rows, parent, latents = [], list[int](), list[dict[str, Array]]()
        for start in range(starts):
            seed = stable_hash(self.seed, "start", start) % 2**32
            space.seed(stable_hash(seed, "actions") % 2**32)
            if (lead := self._lead_in(seed, space)) is None:
                continue
            sequences = [[space.sample() for _ in range(self.horizon)] for _ in range(SEQUENCES)]
            walks = self._walks(seed, lead, sequences)
            latents.append(self._encoded(lead, walks))
            context = len(parent) + np.arange(history)
            parent += [-1, *context[:-1]]
            every.states += lead.states[-history:]
            every.actions += lead.actions[len(lead.seen) - history :]
            for walk in walks:
                own = len(parent) + np.arange(len(walk.seen))
                rows.append(np.concatenate([context, own, np.full(self.horizon - len(own), -1)]))
                parent += [context[-1], *own[:-1]]
                every.states += walk.states
                every.actions += walk.actions
        if not rows:
            raise InputError(f"No episode of the simulator goes on after {history} frames. Lower the history.")
        return Branches(
            np.reshape(rows, (-1, SEQUENCES, self.repeats, history + self.horizon)).astype(np.int64),
            np.array(parent, np.int64),
            self.simulator.as_logged(every.actions),
            by_variable(every.states, "the states") or None,
            {site: spooled(each[site] for each in latents) for site in latents[0]},
        )

    def _lead_in(self, seed: int, space: Any) -> Walk | None:
        """An episode up to a random start, from which it can go on. None if it ends within the history."""
        first, draws = self.history - 1, stream(seed, "depth")
        depth = int(draws.integers(first, max(first, self.simulator.steps - self.horizon) + 1))
        seed_episode(self.simulator, seed)
        walk = self.simulator.episode(seed, depth, space)
        if walk.over and len(walk.actions) <= first:
            return None
        depth = int(draws.integers(first, len(walk.actions))) if walk.over else depth
        # A policy may have drawn from the generators that the world uses, so the start is what a replay shows.
        lead = replayed(self.simulator, seed, walk.actions[:depth])
        return None if lead.over else lead

    def _walks(self, seed: int, lead: Walk, sequences: list[list[Any]]) -> list[Walk]:
        """Each repeat of each sequence, from the start at which the environment stands.

        The first is played twice, once by the environment itself, to show that the start is truly reached again.
        """
        env, noises = self.simulator.env, [stable_hash(seed, "noise", n) % 2**32 for n in range(self.repeats)]
        kept = copy_of(env) if self.copies else None

        def played(world: Any, actions: list[Any], noise: int) -> Walk:
            """One branch of a world that stands at the start."""
            reseed(world, noise)
            return walked(self.simulator, world, actions, Walk())

        def again(actions: list[Any], noise: int) -> Walk:
            """One branch, after going back to the start."""
            if kept is not None:
                try:
                    return played(copy_of(kept), actions, noise)
                except Exception as error:
                    raise Unfaithful from error
            if not alike(replayed(self.simulator, seed, lead.actions), lead):
                raise InputError(UNREPEATABLE)
            return played(env, actions, noise)

        if kept is not None and not alike(replayed(self.simulator, seed, lead.actions), lead):
            raise InputError(UNREPEATABLE)
        real = played(env, sequences[0], noises[0])
        walks = [again(actions, noise) for actions in sequences for noise in noises]
        if not alike(walks[0], real):
            raise InputError(UNREPEATABLE) if kept is None else Unfaithful
        if self.repeats == _REPEATS and not all(map(alike, walks[::2], walks[1::2])):
            raise _Noisy
        return walks

    def _encoded(self, lead: Walk, walks: list[Walk]) -> dict[str, Array]:
        """The frames of a start's context and then of its branches, by site.

        Each branch is encoded as a whole episode, since an encoder may remember earlier observations.
        """
        found = encoded(
            self.simulator.encode, (Walk(lead.seen + walk.seen, [], lead.actions + walk.actions) for walk in walks)
        )
        sites, before = found if isinstance(found, dict) else {"": found}, len(lead.seen)
        ends = np.cumsum([before + len(walk.seen) for walk in walks])
        own = [np.arange(end - len(walk.seen), end) for end, walk in zip(ends, walks, strict=True)]
        if self.repeats == _REPEATS and not all(same_answers(each[own[0]], each[own[1]]) for each in sites.values()):
            raise _Noisy
        rows = np.concatenate([np.arange(before - self.history, before), *own])
        return {site: values[rows] for site, values in sites.items()}
