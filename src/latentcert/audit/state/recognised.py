"""Holds the variables that are said to be clocks, angles or rotations to the logged states."""

import numpy as np

from latentcert.audit.forest import Held
from latentcert.audit.state.evidence import Evidence
from latentcert.audit.state.starts import Starts
from latentcert.audit.state.variables import ROTATIONS, Space, state_matrix

_JITTER, _OFF_UNIT = 1e-3, 0.05
_ROUNDING = 1 + 1e-6


def check_recognised(held: Held, evidence: Evidence, opened: list[Starts]) -> None:
    """Checks each clock on the open starts, since it is spared a check, and each angle and rotation on the log.

    `opened` has the open parts' starts. It is empty with folds, where some of the judged starts are the open ones.
    """
    space, name = evidence.space, f"table {held.prefix}variables"
    _check_angles(held, space, name)
    _check_rotations(held, space, name)
    if not any(each.is_clock for each in space.judged):
        return
    found = [state_matrix(space.variables, each.part)[each.path[:, :2]] for each in opened]
    steps = np.concatenate([evidence.open_steps, *found])
    for place, each in enumerate(space.judged):
        if each.is_clock:
            change = each.columns(steps[:, 1]) - each.columns(steps[:, 0])
            tick, jitter = np.linalg.norm(change.mean(axis=0)), np.linalg.norm(change.std(axis=0))
            about = held.here.about(f'{name}: "{each.name}" has is_clock')
            with about.verifying("Clocks that were held to the logged states: {}."):
                about.require(len(space.judged) > 1, "it is the only variable")
                about.require(jitter < _JITTER * _ROUNDING * tick, "it does not change by one amount in every step")
                about.require(all(other.variable != place for other in evidence.suspects), "it is a suspect")


def _check_angles(held: Held, space: Space, name: str) -> None:
    """Checks that each angle wraps: in some open step, it jumps by over half of its period."""
    for each in space.judged:
        if each.kind == "angle":
            logged, jump = each.logged[0], 0.0
            for part in held.known:
                values, steps = logged.values(part), part.walks(1, roots_only=False)
                jump = max(jump, logged.scale * np.abs(values[steps.end] - values[steps.source]).max(initial=0))
            text = (
                f'{name}: "{each.name}" is no angle of period {each.period:.3g}, since its largest jump is {jump:.3g}'
            )
            held.here.require(jump > each.period / 2, text)


def _check_rotations(held: Held, space: Space, name: str) -> None:
    """Checks that each quaternion and half angle has a length of about 1 where train's steps start."""
    train = held.known[0]
    for each in space.judged:
        if each.kind in ROTATIONS:
            raw = train.variables.select(logged.name for logged in each.logged).to_numpy().astype(np.float64)
            # The median holds for any sample of the steps from which the kind was recognised.
            length = np.median(np.linalg.norm(raw[train.walks(1, roots_only=False).source], axis=1))
            text = f'{name}: "{each.name}" is no {each.kind}, since its length is {length:.3g}'
            held.here.require(abs(length - 1) <= _OFF_UNIT * _ROUNDING, text)
