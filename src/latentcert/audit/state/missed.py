"""Whether an action, or a component of one, explains a model's mistakes."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats

from latentcert.audit.blocks import norms
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near
from latentcert.audit.ratios import ROUNDING
from latentcert.audit.state.variables import Variable, as_numbers
from latentcert.checks.arrays import Array, Floats

MOST_LABELS = 64


@dataclass(frozen=True)
class Surprised:
    """Held starts at one step: the judged columns of their actions' surprises, and the reader's readings."""

    surprises: Floats
    true: tuple[Floats, Floats]
    """Before the action, and at the step."""
    predicted: tuple[Floats, Floats]
    units: Array


def taken_widely(actions: Array, units: Array, count: int, cell: Cell) -> Array:
    """For each of `count` discrete actions, whether enough units take it to be judged."""
    taken = np.unique(np.column_stack([actions, units])[actions >= 0], axis=0)[:, 0]
    return np.bincount(taken, minlength=count) >= cell.gates["min_units"]


def missed(variables: list[Variable], steps: list[Surprised], cell: Cell) -> float | None:
    """None where there is no column."""
    steps = [step for step in steps if len(np.unique(step.units)) >= cell.gates["min_units"]]
    count = sum(step.surprises.shape[1] for step in steps)
    if not count:
        return None
    level = cell.gates["alpha"] / (2 * count)
    miss, size, doubt = np.hstack([_misses(variables, step, level) for step in steps])
    divisor = np.maximum(size, max(size.max() / 4, 1e-6))
    return Near(np.max(miss / divisor), np.max(doubt * (1 + miss / divisor) / divisor))


def _misses(variables: list[Variable], step: Surprised, level: float) -> Floats:
    """Three rows: each column's miss, its size, and how far rounding could move either."""
    start, true, origin, predicted = (
        as_numbers(variables, each, MOST_LABELS) for each in (*step.true, *step.predicted)
    )
    columns = step.surprises
    found, (rows, width) = np.zeros((3, columns.shape[1])), start.shape
    if not width:
        return found
    index = np.unique(step.units, return_inverse=True)[1]
    units, reach = index.max() + 1, sum(map(norms, (start, true, origin, predicted)))
    t = stats.t.isf(level / width, units - 1)
    real, foreseen, mistakes = true - start, predicted - origin, (true - predicted) - (start - origin)
    for number, z in enumerate((columns - columns.mean(axis=0)).T):
        if (total := z @ z) <= 1e-12 * rows:
            continue
        weighed = sparse.csc_array((z, (index, np.arange(rows))))
        gap = z @ mistakes / total
        sums = weighed @ mistakes - np.outer(weighed @ z, gap)
        error = np.sqrt(units / (units - 1) * np.sum(sums**2, axis=0)) / total
        found[:, number] = (
            np.linalg.norm(np.maximum(np.abs(gap) - t * error, 0)),
            max(np.linalg.norm(z @ real), np.linalg.norm(z @ foreseen)) / total,
            ROUNDING * (1 + t) * (np.abs(z) @ reach) / total,
        )
    return found
