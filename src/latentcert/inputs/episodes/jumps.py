"""Finding the resets that a log does not mark: jumps that no action explains, after which the world starts afresh.

A contact, a bounce or a kick is a jump too. A reset differs in that it moves most variables at once, lands where
episodes start, and forgets where it came from. No single jump can show that, so a log's jumps are judged together.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import xlogy

from latentcert.checks.arrays import Array, Floats, row_blocks
from latentcert.checks.resampling import evenly_spaced, stream
from latentcert.inputs.episodes.steps import COMPARED_JUMPS, ODD, SAME_PLACE, Steps

_IMAGINED = 4_000
_LEAST_EVIDENCE, _FEW_STARTS, _FEW_VARIABLES = 30, 5, 3
_FORGETS, _FORGETS_SURELY = 0.33, 0.38
_FEW_LESSER, _MANY_LESSER = 0.25, 0.6
_LENGTHS_TRIED, _BY_CHANCE, _MOST_RETURN = 8, 20.0, 0.75


@dataclass(frozen=True)
class Resets:
    """The rows at which a log starts afresh although it does not say so."""

    rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    doubt: str = ""
    """Why these jumps may instead be the world's own. Empty if they clearly are resets."""


def find_resets(values: Array, actions: Array, first: Array, scheduled_only: bool = False) -> Resets:
    """Find the resets of a log whose episodes stand end to end, in time order.

    The arrays are those of `Steps.of`. With `scheduled_only`, resets that keep no schedule are not looked for.
    """
    if (steps := Steps.of(values, actions, first)) is None:
        return Resets()
    telling = steps.in_telling_variables()
    if telling is not None and len((found := _from_jumps(telling, scheduled_only)).rows):
        return found
    # Where ordinary steps are as wild as a reset, one still shows by coming back to a start, on schedule.
    returns = steps.return_to_a_start()
    schedule = _schedule(steps, np.flatnonzero(returns), int(returns.sum()))
    if schedule is None or returns[schedule.steps].mean() < _MOST_RETURN:
        return Resets()
    return Resets(steps.ends[schedule.steps])


def _from_jumps(steps: Steps, scheduled_only: bool) -> Resets:
    """The resets among a log's unexplained jumps: those that keep a schedule, and then any others."""
    jumps = steps.unexplained()
    schedule = _schedule(steps, jumps, int(steps.is_jump.sum()))
    if schedule is None or not (sample := _Jumps.of(steps, schedule.jumps)).are_like_resets(schedule.starts):
        return Resets() if scheduled_only else _unscheduled(steps, jumps)
    if sample.account_for(schedule.steps):
        # A recording's own first step is a true one, even where the steps after all other marks are resets.
        is_true = steps.first[steps.ends[schedule.steps] - 1] & ~(steps.surprise[schedule.steps] > steps.floor).any(
            axis=1
        )
        resets = schedule.steps[~is_true]
    else:
        resets = np.intersect1d(sample.completed(schedule.jumps), schedule.steps)
    # Episodes that ended early may be left among those that ran out of time.
    rest = steps.without(resets)
    others = Resets() if scheduled_only else _unscheduled(rest, rest.unexplained())
    return Resets(np.union1d(steps.ends[resets], others.rows), others.doubt)


def _unscheduled(steps: Steps, jumps: Array) -> Resets:
    """The resets among jumps that keep no schedule. That takes more evidence, since kicks keep none either."""
    evidence = len(jumps) * min(len(steps.bar), 6)
    if evidence < _LEAST_EVIDENCE:
        return Resets()
    sample = _Jumps.of(steps, jumps)
    if not sample.are_like_resets(np.flatnonzero(steps.first)):
        return Resets()
    # In a few variables, a large kick often lands as far off as a reset does. In many, it hardly can.
    forgetting, error = sample.forgetting.mean(), sample.forgetting.std() / np.sqrt(len(sample.which))
    surely_forgets = len(steps.bar) > _FEW_VARIABLES or forgetting - 2 * error >= _FORGETS_SURELY
    lesser = sample.lesser_jumps(len(jumps)) / len(jumps)
    if lesser > _FEW_LESSER:
        unclear = surely_forgets and lesser < _MANY_LESSER and evidence >= 2 * _LEAST_EVIDENCE
        return Resets(steps.ends[jumps], "smaller jumps are common too") if unclear else Resets()
    if not surely_forgets:
        return Resets(steps.ends[jumps], "they are too few to tell from kicks") if forgetting > 0.45 else Resets()
    if sample.has_one_landing and sample.follows_from_state():
        return Resets(steps.ends[jumps], "the state and the action foretell each of them")
    return Resets(steps.ends[sample.completed(jumps)])


@dataclass(frozen=True)
class _Schedule:
    """A regular place at which a log jumps, as it does at a time limit or beside a misplaced flag."""

    jumps: Array
    """The jumps that were seen there."""
    steps: Array
    """All the steps that are there."""
    starts: Array
    """The rows that are still trusted to start an episode."""


def _schedule(steps: Steps, jumps: Array, count: int) -> _Schedule | None:
    """Find the regular place that best foretells the jumps, if any does so far better than chance.

    `count` is the number of all jumps, with those that something explains.
    """
    if len(jumps) < 3:
        return None
    total, best, found = len(steps.ends), _BY_CHANCE, None
    for there, starts, weight in _regular_places(steps, steps.ends[jumps]):
        held, size = jumps[there[jumps]], int(there.sum())
        if max(3, size / 4) <= len(held) and size < total / 2:
            # The log of how much likelier the jumps are with a rate of their own here.
            gain = _log_likelihood(len(held), size) + _log_likelihood(count - len(held), total - size)
            if (gain := weight * (gain - _log_likelihood(count, total))) > best:
                best, found = gain, _Schedule(held, np.flatnonzero(there), starts)
    return found


def _regular_places(steps: Steps, rows: Array) -> Iterator[tuple[Array, Array, float]]:
    """Yield the steps at which resets might be due, given the `rows` that jump; the true starts; and a weight.

    Jumps right after each marked start, or at a pace that ignores the marks, would show that the marks are wrong.
    """
    ends, starts = steps.ends, np.flatnonzero(steps.first)
    bounds = np.union1d(starts, rows)
    depth, since_jump = (ends - each[np.searchsorted(each, ends) - 1] for each in (starts, bounds))
    yield depth == 1, starts[:1], 1.0
    yield np.r_[steps.first[1:], True][ends], starts, 1.0
    gaps = np.concatenate([each[lag:] - each[:-lag] for each in (bounds, rows) for lag in (1, 2, 3, 4)])
    lengths, counts = np.unique(gaps[gaps > 2], return_counts=True)
    for length in lengths[np.argsort(-counts, kind="stable")[:_LENGTHS_TRIED]]:
        yield depth % length == 0, starts, 1.0
        if np.ptp(starts % length) or len(starts) == 1:
            yield ends % length == np.bincount(rows % length).argmax(), starts[:1], 0.9
        # This one also fits a fixed length, and would then miss every reset after one that shows no jump.
        yield since_jump == length, starts, 0.7


def _log_likelihood(hits: int, trials: int) -> float:
    """The log-likelihood of so many hits, at the rate that fits them best."""
    return float(xlogy(hits, hits / trials) + xlogy(trials - hits, 1 - hits / trials))


@dataclass(frozen=True)
class _Jumps:
    """A sample of a log's unexplained jumps, and the ways in which they are or are not like resets."""

    steps: Steps
    which: Array

    @classmethod
    def of(cls, steps: Steps, jumps: Array) -> Self:
        """An even sample of these jumps."""
        return cls(steps, jumps[evenly_spaced(len(jumps), COMPARED_JUMPS)])

    def are_like_resets(self, starts: Array) -> bool:
        """Whether the jumps forget their origin, and land where the rows `starts` are."""
        return (
            self.forgetting.mean() >= _FORGETS
            and not self.landing_is_foreseen()
            and self.lands_like(self.steps.frames[starts])
        )

    def account_for(self, steps: Array) -> bool:
        """Whether about as many of these steps are jumps as would be if all were resets like the sample's."""
        return bool(self.steps.is_jump[steps].mean() > 0.55 * self._imagined[1].mean())

    @cached_property
    def landings(self) -> Array:
        """The frame after each jump."""
        return self.steps.frames[self.steps.ends[self.which]]

    @cached_property
    def _apart(self) -> Floats:
        """The distances between landings, with NaN for that of one from itself."""
        return np.where(np.eye(len(self.which), dtype=bool), np.nan, cdist(self.landings, self.landings))

    @property
    def _tolerance(self) -> float:
        """The distance within which two frames are the same, but for noise."""
        return float(np.linalg.norm(ODD * self.steps.usual + SAME_PLACE))

    @property
    def has_one_landing(self) -> bool:
        """Whether the jumps all land in one place."""
        return bool(np.nanquantile(self._apart, 0.9) < self._tolerance)

    @cached_property
    def forgetting(self) -> Floats:
        """For each jump, how often another's landing is nearer to its origin than its own. Resets average ½."""
        distances = cdist(self.steps.predicted[self.which], self.landings)
        own = np.diag(distances)[:, None]
        nearer = np.where(np.abs(own - distances) < own / 4, 0.5, own > distances)
        return np.nanmean(nearer + 0 * self._apart, axis=1)

    def landing_is_foreseen(self) -> bool:
        """Whether each jump's landing follows from its origin, as where an angle wraps or a ball bounces."""
        if self.has_one_landing:
            return False
        origins = self.steps.predicted[self.which].astype(np.float64)
        nearest = np.nanargmin(cdist(origins, origins) + 0 * self._apart, axis=1)
        by_neighbour = np.square(self.landings - self.landings[nearest]).sum(axis=1) / 2
        features = np.column_stack([origins - origins.mean(axis=0), np.ones(len(origins))])
        hat = features @ np.linalg.solve(features.T @ features + 1e-4 * np.eye(features.shape[1]), features.T)
        left_out = (self.landings - hat @ self.landings) / np.maximum(1 - np.diag(hat), 1e-9)[:, None]
        least = min(by_neighbour.mean(), np.square(left_out).sum(axis=1).mean())
        return bool(least < (0.4 if len(origins) >= 10 else 0.05) * self.landings.var(axis=0, ddof=1).sum())

    def among_landings(self, frames: Array) -> Array:
        """Which of these frames are as near to a landing as the landings are to each other."""
        reach = 2 * np.quantile(np.nanmin(self._apart, axis=1), 0.9) + self._tolerance
        blocks = row_blocks(len(frames), len(self.landings))
        return np.concatenate(
            [np.zeros(0, bool), *(cdist(frames[b], self.landings).min(axis=1) < reach for b in blocks)]
        )

    def lands_like(self, starts: Array) -> bool:
        """Whether the jumps land where the episodes start: among those frames, and no more widely."""
        starts = starts[evenly_spaced(len(starts), COMPARED_JUMPS)]
        if self.among_landings(starts).mean() < 0.7:
            return False
        if len(starts) < _FEW_STARTS:
            return True
        centre, slack = starts.mean(axis=0), 1.15 + 1.5 * np.sqrt(1 / len(starts) + 1 / len(self.landings))
        own, landed = (np.quantile(np.linalg.norm(x - centre, axis=1), 0.75) for x in (starts, self.landings))
        return bool(landed < slack * own + self._tolerance)

    def follows_from_state(self) -> bool:
        """Whether the steps that are most like these, in their start and action, jump as well."""
        return self.steps.jumping_neighbours(self.which, with_start=True) > 0.8

    @cached_property
    def _imagined(self) -> tuple[Array, Array]:
        """The surprises of imagined resets, from one jump's origin to another's landing; and which would be jumps."""
        origins, landings = stream(0, "resets").integers(len(self.which), size=(2, _IMAGINED))
        surprise = self.steps.surprise_of(self.landings[landings], self.which[origins])
        return surprise, self.steps.are_jumps(surprise, self.steps.bar)

    def _expected(self, shows: Array, count: int) -> float:
        """How many resets would show in this way without being jumps, if `count` were. `shows` is of imagined ones."""
        is_jump = self._imagined[1]
        return float(count * (shows & ~is_jump).sum() / max(is_jump.sum(), 1))

    def lesser_jumps(self, count: int) -> float:
        """How many more steps come near to being jumps than `count` resets account for. Kicks come in all sizes."""
        steps = self.steps
        bar = np.maximum(steps.bar / 10, ODD * steps.usual)
        near = steps.ends[steps.are_jumps(steps.surprise, bar)]
        expected = self._expected(steps.are_jumps(self._imagined[0], bar), count)
        return float(self.among_landings(steps.frames[near]).sum() - count - expected)

    def completed(self, jumps: Array) -> Array:
        """The jumps, with the resets that happened to land near their origin in most variables.

        Each variable's bar is lowered for as long as resets account for most of the steps that pass it.
        """
        steps, floor = self.steps, self.steps.floor
        odd = np.flatnonzero((steps.surprise > floor).any(axis=1) & ~steps.is_jump)
        odd = odd[self.among_landings(steps.frames[steps.ends[odd]])]
        found = np.zeros(len(odd), bool)
        for surprise, imagined, least in zip(steps.surprise[odd].T, self._imagined[0].T, floor, strict=True):
            for bar in np.geomspace(least, 2.0, 12):
                if (surprise > bar).sum() <= 1.5 * self._expected(imagined > bar, len(jumps)) + 3:
                    found |= surprise > bar
                    break
        return np.union1d(jumps, odd[found])
