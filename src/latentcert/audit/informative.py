"""The claim `informative`: that starts vary, and steps move them, by more than rounding."""

import numpy as np

from latentcert.audit.blocks import Tall, norms, take
from latentcert.audit.cell import Cell
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Walks
from latentcert.checks.arrays import Array, Floats

INFORMATIVE_GATES = {"rounding_ratio": 1.0}


def displacements(site: Array, walks: Walks) -> Tall:
    return Tall(len(walks), site.shape[1], lambda rows: take(site, walks.end[rows]) - take(site, walks.source[rows]))


def lengths(site: Array, walks: Walks) -> Floats:
    return np.concatenate([[], *(norms(block) for _, block in displacements(site, walks).blocks())])


def informative(cell: Cell, norm: float, spread: float, displacement: float, rounding: float) -> Stage:
    stage = Stage()
    for name, length in (("spread", spread), ("displacement", displacement)):
        ratio = min(length / rounding, 1e18) if norm and length else 0.0
        stage.check("informative", f"{name}_over_rounding", ratio, ">", cell.gates["rounding_ratio"], "ours")
    stage.measure("displacement.rms", displacement)
    stage.measure("displacement.rounding", rounding)
    return stage
