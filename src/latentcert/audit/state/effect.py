"""The slope of an action's real effect on its predicted one."""

from dataclasses import dataclass

import numpy as np

from latentcert.audit.cell import Cell
from latentcert.audit.figures import Interval, Stage
from latentcert.audit.ratios import Summed, bounded_ratio
from latentcert.audit.state.variables import Variable
from latentcert.checks.arrays import Array, Floats
from latentcert.checks.records import Operator


@dataclass(frozen=True)
class Contrast:
    """Held starts that were predicted twice: their true end states, and the readings under both actions."""

    variables: list[Variable]
    moving: list[int]
    """The places of those that move."""
    states: Floats
    own: Floats
    matched: Floats
    units: Array

    def _advantage(self, at: Floats) -> tuple[Floats, Floats]:
        """For each start, with the size of the losses whose rounding is in it."""
        advantage, size = np.zeros((2, len(at)))
        for place in self.moving:
            variable, own, matched = self.variables[place], self.own[:, place], self.matched[:, place]
            seen = variable.seen(self.states[:, place])
            far, near = (seen * variable.loss(each, at[:, place]) for each in (matched, own))
            advantage += far - near
            # Equal readings cancel exactly, and so do the whole numbers of labels.
            size += (far + near) * (variable.labels is None) * (matched != own)
        return advantage, size

    def predicted(self) -> float:
        """The mean advantage at the own action's reading."""
        return float(self._advantage(self.own)[0].mean())

    def effect(self, reading: Floats) -> Summed:
        """With the advantage at that reading as its divisor."""
        return bounded_ratio(*self._terms(reading), self.units)

    def _terms(self, reading: Floats) -> tuple[Floats, Floats, Floats]:
        (real, one), (predicted, other) = self._advantage(self.states), self._advantage(reading)
        return real, predicted, one + other

    @staticmethod
    def summed(steps: list["Contrast"]) -> Summed:
        """The effect over several steps from the same starts."""
        real, predicted, size = np.sum([step._terms(step.own) for step in steps], axis=0)
        return bounded_ratio(real, predicted, size, steps[0].units)


def guard_effect(stage: Stage, cell: Cell, claim: str, name: str, interval: Interval | None) -> None:
    """Without an interval, the stand-in."""
    if interval is None:
        stage.untestable(claim, name, origin="ours")
        return
    (low, high), least, most = interval, cell.gates["effect_low"], cell.gates["effect_high"]
    bounds: tuple[tuple[str, float | None, Operator, float], ...] = (
        ("lower", low if low >= least else high if high < least else None, ">=", least),
        ("upper", high if high <= most else low if low > most else None, "<=", most),
    )
    for bound, end, op, gate in bounds:
        stage.check(claim, name, end, op, gate, "ours", {"bound": bound}, interval=None if end is None else interval)
