"""Whether an action, or a component of one, explains a model's mistakes."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats

from latentcert.audit.blocks import norms
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Near
from latentcert.audit.ratios import ROUNDING
from latentcert.audit.state.variables import Variable, as_numbers
from latentcert.schema.base import Array, Floats

MOST_LABELS = 64


@dataclass(frozen=True)
class Surprised:
    """Held starts at one step: their actions' surprises, and the reader's readings."""

    surprises: Floats
    start: Floats
    true: Floats
    predicted: Floats
    units: Array


def taken_widely(actions: Array, units: Array, count: int, cell: Cell) -> Array:
    """For each of `count` discrete actions, whether enough units take it to be judged."""
    taken = np.unique(np.column_stack([actions, units])[actions >= 0], axis=0)[:, 0]
    return np.bincount(taken, minlength=count) >= cell.gates["min_units"]


def missed(variables: list[Variable], steps: list[Surprised], judged: Array | None, cell: Cell) -> float | None:
    """`judged` picks columns of the surprises; by default, all. None where there is no column."""
    steps = [step for step in steps if len(np.unique(step.units)) >= cell.gates["min_units"]]
    columns = [step.surprises if judged is None else step.surprises[:, judged] for step in steps]
    count = sum(each.shape[1] for each in columns)
    if not count:
        return None
    level = cell.gates["alpha"] / (2 * count)
    miss, size, doubt = np.hstack([_misses(variables, *each, level) for each in zip(steps, columns, strict=True)])
    divisor = np.maximum(size, max(size.max() / 4, 1e-6))
    return Near(np.max(miss / divisor), np.max(doubt * (1 + miss / divisor) / divisor))


def _misses(variables: list[Variable], step: Surprised, columns: Floats, level: float) -> Floats:
    """Three rows: each column's miss, its size, and how far rounding could move either."""
    start, true, predicted = (
        as_numbers(variables, each, MOST_LABELS) for each in (step.start, step.true, step.predicted)
    )
    found, (rows, width) = np.zeros((3, columns.shape[1])), start.shape
    if not width:
        return found
    index = np.unique(step.units, return_inverse=True)[1]
    units, reach = index.max() + 1, norms(start) + norms(true) + norms(predicted)
    t = stats.t.isf(level / width, units - 1)
    real, foreseen, mistakes = true - start, predicted - start, true - predicted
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
