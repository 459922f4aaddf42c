"""How much of each variable's change the representation shows, and the predictions capture."""

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage, in_doubt
from latentcert.audit.inference import Paired
from latentcert.audit.ratios import ROUNDING, Summed, bounded_ratio
from latentcert.audit.state.variables import SAME, Variable, scope_of
from latentcert.checks.arrays import Array, Floats

_LEAST_LASTING = 0.1


class Change:
    def __init__(
        self, variable: Variable, states: Floats, readings: Floats, predicted: Floats, units: Array, cell: Cell
    ) -> None:
        """`states` and the reader's `readings` have two columns, for each walk's start and its end."""
        end, seen = states[:, 1], variable.seen(states[:, 1])
        still, blind, true, ours, common = (
            seen * variable.loss(end, each) for each in (states[:, 0], *readings.T, predicted, variable.commonest)
        )
        blind = blind if blind.sum() <= common.sum() else common
        unmoved = still if still.sum() <= common.sum() else common
        least, visible = unmoved.sum(), blind.sum() - true.sum()
        self.variable, self._units = variable, units
        self._blind, self._true, self._ours, self._common = blind, true, ours, common
        bar = cell.gates["shown_change"] * least
        only_noise = variable.lasting < _LEAST_LASTING and (visible < bar or true.sum() > bar)
        self.differing = 0 if only_noise else len(np.unique(units[still > SAME]))
        """In how many units."""
        self.shown = visible / least if least else 1.0
        terms = (blind - true, unmoved, blind + true + unmoved, units)
        self._shown_ratio = bounded_ratio(*(each[seen] for each in terms)) if least else None
        self.ratio = bounded_ratio(*(each[seen] for each in (*self._terms(blind), units)))
        self.captured = self.ratio.value() if visible > 0 else None

    def _terms(self, baseline: Floats) -> tuple[Floats, Floats, Floats]:
        return baseline - self._ours, baseline - self._true, baseline + self._true + self._ours

    def surely_shown(self) -> float:
        """The lower of *shown* and the low end of its interval, if it has one."""
        interval = self._shown_ratio.interval() if self._shown_ratio else None
        return interval[0].through(lambda end: min(self.shown, end)) if interval else self.shown

    @staticmethod
    def summed(steps: list["Change"]) -> Summed:
        """What is captured of one variable over several steps from the same starts."""
        predicted, true, size = np.sum([step._terms(step._blind) for step in steps], axis=0)
        return bounded_ratio(predicted, true, size, steps[0]._units)

    def kept(self, cell: Cell) -> Summed | None:
        """How much of the variable's level the predictions hold. None on few units, or where true frames lack it."""
        if len(np.unique(self._units)) < cell.gates["min_units"]:
            return None
        constant = self._common.sum()
        if constant <= SAME * len(self._units) or constant - self._true.sum() < cell.gates["probe"] * constant:
            return None
        return bounded_ratio(*self._terms(self._common), self._units)

    def moves(self, cell: Cell, claimed: bool | None) -> bool | None:
        """Whether true ends read better than a blind guess; `claimed` where rounding or draws could decide it."""
        least, alpha = cell.gates["min_units"], cell.gates["alpha"]
        p = Paired.of(self._blind, self._true, self._units).p(least) if self.differing >= least else None
        if p is None:
            return False
        faint = 0 < np.abs(self._blind - self._true).sum() <= ROUNDING * self._blind.sum()
        exact = getattr(p, "slack", None) == 0
        return claimed if faint or (in_doubt(p, alpha) and not exact) else bool(p <= alpha)


def guard_change(
    stage: Stage,
    cell: Cell,
    claim: str,
    name: str,
    changes: list[Change],
    moving: list[int],
    scope: dict[str, str] | None = None,
    intervals: bool = True,
) -> None:
    """`changes` has one for each variable, and `moving` the places of those that move.

    `intervals` is about those that the checks carry. That of *shown* decides a check, so it is always taken.
    """
    variables, before = [change.variable for change in changes], len(stage.checks.get(claim, []))
    least_shown, gate = cell.gates["shown_change"], cell.gates["captured"]
    for place, change in enumerate(changes):
        if not change.differing:
            continue
        own, lasting = scope_of(variables, place) | (scope or {}), change.variable.lasting
        shown = change.surely_shown() if place in moving else change.shown
        hidden = shown < least_shown * lasting
        if place in moving and in_doubt(shown, least_shown * lasting):
            hidden = stage.claimed.stands_in(claim, name, own)
        if lasting >= _LEAST_LASTING and hidden:
            stage.untestable(claim, name, own, "ours")
        elif place in moving:
            interval = change.ratio.interval() if intervals and change.captured is not None else None
            stage.check(claim, name, change.captured, ">=", gate, "ours", own, interval=interval)
        elif shown >= least_shown and change.captured is not None and change.captured < gate:
            stage.untestable(claim, name, own, "ours")
    if len(stage.checks.get(claim, [])) == before:
        stage.untestable(claim, name, scope, "ours")


def _metric(metric: str, changes: list[Change], place: int) -> str:
    return f"{metric}.{changes[place].variable.name}" if len(changes) > 1 else metric


def moving_places(stage: Stage, cell: Cell, metric: str, changes: list[Change]) -> list[int]:
    """Those of the variables that move. The evidence claims that one does by giving its `metric`."""
    claimed = stage.claimed.metrics
    return [place for place, each in enumerate(changes) if each.moves(cell, _metric(metric, changes, place) in claimed)]


def measure_captured(stage: Stage, metric: str, changes: list[Change], moving: list[int]) -> None:
    captured = {_metric(metric, changes, place): changes[place].captured for place in moving}
    lowest = min((value for value in captured.values() if value is not None), default=None)
    for name, value in (captured | {metric: lowest}).items():
        stage.measure(name, value)
