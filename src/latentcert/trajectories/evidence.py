"""The held-out evidence on how a model moves the state: what the checks read, and how a run stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Floats
from latentcert.trajectories.challenger import Bounds, Challenge, Rollouts, jitter, top_up
from latentcert.trajectories.learner import HELD
from latentcert.trajectories.search import Suspect
from latentcert.trajectories.space import Space

_MOST_SUSPECTS = 6


@dataclass(frozen=True)
class Fold:
    """One challenge, and the starts that it never saw."""

    held: Array
    found: Challenge
    suspects: list[Suspect]

    def seen_in(self, rollouts: Rollouts) -> Rollouts:
        """The rollouts with this fold's starts held out, and all the others open."""
        return replace(rollouts, groups=np.where(self.held, HELD, 0))


@dataclass(frozen=True)
class Evidence:
    """Each judged start's errors and corrections, beside what was chosen for it on other starts.

    Arrays are (starts, horizon, ...) as in `Rollouts` and `Challenge`, unless they say otherwise.
    """

    space: Space
    units: Array
    fold: Array
    """Which challenge judged each start. There is only one, unless every episode is tested."""
    valid: Array
    wild: Array
    """Whether the model's answer, to the logged or the other actions, is NaN or far beyond any state."""
    truth: Floats
    read: Floats
    predicted: Floats
    other: Floats
    errors: Floats
    change: Floats
    other_change: Floats
    correction: Floats
    other_correction: Floats
    bounds: list[Bounds]
    added: Floats
    """(folds, horizon, variables of the errors): what is added to a start's size, to bring it up to its scale."""
    weights: Floats
    """(folds, horizon, variables): how precisely each step and variable measures the actions' effect."""
    is_noise: Array
    moves: Array
    acted: bool
    """Whether the actions are shown to move any variable."""
    suspects: list[Suspect]
    overlap: float
    last_action: float
    """The largest share of a moving variable's step that a guess from the last action alone misses."""
    excusable: Array
    """Which variables need not be readable: a clock, or one of which nothing foresees the change or the level."""
    exact: Array
    """Which variables a simulator shows to have no noise, so that all of their error is the model's."""
    is_clock: Array
    """Which variables only count time, so that the representation need not show their change."""
    jitter: Floats
    """For each variable, the variance of the noise in the logged truth, which no representation could show."""
    derived: bool
    """Whether the actions were worked out from the states, so that they show no effect. The overlap is then 0."""

    @classmethod
    def of(
        cls,
        rollouts: Rollouts,
        wild: Array,
        folds: Sequence[Fold],
        last_action: float,
        excusable: Array,
        is_clock: Array,
    ) -> Self:
        """Gather each fold's held-out starts, in their order."""
        fold = np.full(len(wild), -1)
        for number, each in enumerate(folds):
            fold[each.held] = number
        kept, found, variables = fold >= 0, [each.found for each in folds], len(rollouts.space)

        def gathered(name: str) -> Floats:
            """One field of `Challenge`, each start's from the fold that held it out."""
            values = np.empty_like(getattr(found[0], name)[kept])
            for each in folds:
                values[each.held[kept]] = getattr(each.found, name)[each.held]
            return values

        # The folds take turns, since each one's suspects come in order. A place that two of them found counts once.
        ranked = sorted((rank, number) for number, each in enumerate(folds) for rank in range(len(each.suspects)))
        distinct: dict[tuple[str, int, int, str], Suspect] = {}
        for suspect in (_within(folds[n].suspects[rank], folds[n].held, kept) for rank, n in ranked):
            if not is_clock[suspect.variable]:
                distinct.setdefault((suspect.what, suspect.variable, suspect.step, suspect.where), suspect)
        return cls(
            space=rollouts.space,
            units=rollouts.units[kept],
            fold=fold[kept],
            wild=wild[kept],
            **{name: getattr(rollouts, name)[kept] for name in ("valid", "truth", "read", "predicted", "other")},
            **{name: gathered(name) for name in ("errors", "change", "other_change", "correction", "other_correction")},
            bounds=[each.bounds for each in found],
            added=np.stack([top_up(each.size, each.scale) for each in found]),
            weights=np.stack([1 / (each.noise + 0.01 * each.scale)[:, :variables] for each in found]),
            is_noise=np.all([each.is_noise for each in found], axis=0),
            moves=np.any([each.moves for each in found], axis=0),
            acted=any(np.isfinite(each.effect_scale).any() for each in found),
            suspects=list(distinct.values())[:_MOST_SUSPECTS],
            overlap=rollouts.policy.overlap,
            last_action=last_action,
            excusable=excusable,
            exact=np.zeros(variables, bool),
            is_clock=is_clock,
            jitter=np.min([jitter(each.seen_in(rollouts), each.found) for each in folds], axis=0),
            derived=False,
        )

    def arrays(self) -> dict[str, Array]:
        """The arrays to store, from which an audit makes the errors and every check again."""
        names = ("units", "fold", "valid", "wild", "read", "predicted", "other", "correction", "other_correction")
        stored = {name: getattr(self, name) for name in (*names, "added", "weights")}
        stored |= {each.name: np.stack([getattr(b, each.name) for b in self.bounds]) for each in fields(Bounds)}
        for number, suspect in enumerate(self.suspects):
            stored |= {
                f"suspect/{number}/{n}": getattr(suspect, n) for n in ("inside", "correction", "other_correction")
            }
        return stored

    def tables(self, unfinished: Array, flexible: Array) -> dict[str, pl.DataFrame]:
        """The tables to store: what was chosen for each variable, and the suspects.

        `flexible` marks the variables that a learner reads, and `unfinished` those that it is still learning.
        """
        quantities, count = self.space.quantities, len(self.space)
        described = ("name", "kind", "period", "scale")
        variables: dict[str, Any] = {name: [getattr(each, name) for each in quantities] for name in described}
        variables |= {"is_noise": self.is_noise[:count], "reading_is_noise": self.is_noise[count:], "moves": self.moves}
        variables |= {"excusable": self.excusable, "exact": self.exact, "unfinished": unfinished, "flexible": flexible}
        variables |= {"is_clock": self.is_clock, "jitter": self.jitter}
        schema = {"what": pl.String, "variable": pl.Int64, "step": pl.Int64, "where": pl.String, "added": pl.Float64}
        suspects = [(s.what, s.variable, s.step + 1, s.where, s.added) for s in self.suspects]
        return {
            "variables": pl.DataFrame(variables).with_columns(acted=self.acted),
            "suspects": pl.DataFrame(suspects, schema, orient="row"),
        }


def _within(suspect: Suspect, held: Array, kept: Array) -> Suspect:
    """The suspect with its arrays cut to the `kept` starts, and its part to those that its fold `held` out."""
    corrections = {name: getattr(suspect, name)[kept] for name in ("correction", "other_correction")}
    return replace(suspect, inside=(suspect.inside & held)[kept], **corrections)
