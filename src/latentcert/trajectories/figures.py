"""The figures and tables of how a model moves the state, for closure and rollout alike."""

import numpy as np

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Exhibit
from latentcert.trajectories.evidence import Evidence
from latentcert.trajectories.settings import StateGates
from latentcert.trajectories.space import Space
from latentcert.trajectories.state_checks import Shares


def state_exhibits(
    evidence: Evidence, shares: Shares, starts: list[str], episodes: list[str], gates: StateGates
) -> list[Exhibit]:
    """The figures and tables of the evidence. `starts` and `episodes` name each judged start and its episode."""
    return []


def states_beside(space: Space, columns: Floats, near: Floats) -> Floats:
    """The encoded states that these columns stand for, with each angle's turn and quaternion's sign nearest `near`."""
    states = space.nearest(columns)
    for quantity in (each for each in space.quantities if each.kind in ("angle", "quaternion")):
        own = list(quantity.variables)
        mean, scale = np.array([(each.mean, each.scale) for each in space.state])[own].T
        given, wanted = (each[:, own] * scale + mean for each in (states, near))
        if quantity.kind == "angle":
            given += quantity.period * np.round((wanted - given) / quantity.period)
        else:
            given *= np.where((given * wanted).sum(axis=1, keepdims=True) < 0, -1, 1)
        states[:, own] = (given - mean) / scale
    return states
