"""What a planner is asked to do: bring some variables to a goal, or earn a return.

Both are measured by a *result*, an array with a last axis: the goal's variables in the user's own units, or the reward
earned so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Array, Floats
from latentcert.errors import InputError, listed, suggestion
from latentcert.inputs.state import State, Variable, as_given
from latentcert.trajectories.space import Space


@dataclass(frozen=True)
class Task:
    """The variables of a goal and its tolerance. With no variables, the task is the return."""

    variables: tuple[Variable, ...] = ()
    places: tuple[int, ...] = ()
    """Each one's place in the state."""
    periods: tuple[float, ...] = ()
    """One whole turn of each that is an angle, and else 0."""
    tolerance: float = 0.0

    @classmethod
    def of(cls, space: Space | None, goal: Sequence[str | int], tolerance: float | None) -> Self:
        """The task with a goal on the variables of these names."""
        if space is None or tolerance is None:
            return cls()
        names = [variable.name for variable in space.state]
        places = tuple(names.index(str(name)) for name in goal)
        quantities = [next(each for each in space.quantities if place in each.variables) for place in places]
        if turned := [each.name for each in quantities if each.kind in ("quaternion", "half_angle")]:
            raise InputError(
                f"The goal has a part of the quaternion {listed(turned[:1])}, whose sign means nothing, so that no "
                "Euclidean distance is right for it. Give the direction that matters as variables of its own."
            )
        variables = tuple(space.state.variables[place] for place in places)
        return cls(variables, places, tuple(each.period for each in quantities), tolerance)

    @property
    def has_goal(self) -> bool:
        """Whether the task is a goal, and not the return."""
        return bool(self.variables)

    @property
    def texts(self) -> list[bool]:
        """Which variables are labels with no order, and so must match exactly. Whole numbers count as numbers."""
        return [bool(each.labels) and as_given(each.labels or ()).dtype.kind != "i" for each in self.variables]

    def result(self, states: Floats) -> Floats:
        """The goal's variables (n, variables) of encoded states. Text is its index, and an unseen label NaN."""
        columns = []
        for variable, place, is_text in zip(self.variables, self.places, self.texts, strict=True):
            if variable.labels is None:
                columns.append(variable.decode(states[:, place]))
            else:
                values = np.arange(len(variable.labels)) if is_text else as_given(variable.labels)
                columns.append(np.append(values, np.nan)[states[:, place].astype(np.int64)])
        return np.column_stack(columns)

    def result_of_given(self, values: Sequence[Any]) -> list[float]:
        """The goal's variables of one state, from their values as the user gave them."""
        result = []
        for variable, value, is_text in zip(self.variables, values, self.texts, strict=True):
            labels = variable.labels or []
            result.append(float(value) if not is_text else labels.index(str(value)) if str(value) in labels else -1.0)
        return result

    def distance(self, one: Floats, other: Floats) -> Floats:
        """The Euclidean distance between results. Angles go the short way round, and other text is two tolerances."""
        gaps = np.asarray(one - other, np.float64)
        for place, (period, is_text) in enumerate(zip(self.periods, self.texts, strict=True)):
            if period:
                gaps[..., place] = (gaps[..., place] + period / 2) % period - period / 2
            elif is_text:
                gaps[..., place] = 2 * self.tolerance * np.sign(gaps[..., place])
        return np.sqrt(np.square(gaps).sum(axis=-1))

    def cost(self, results: Floats, targets: Floats) -> Floats:
        """The task's own cost of plans that end in these results: the distance from the goal, or minus the return."""
        return self.distance(results, targets) if self.has_goal else -results[..., 0]

    def reached(self, results: Floats, targets: Floats) -> Array:
        """Which results are within the tolerance of their goal. A return is never reached."""
        return (self.distance(results, targets) <= self.tolerance) & self.has_goal

    def outcomes(self, paths: Floats, targets: Floats) -> Floats:
        """What attempts (n, steps + 1, ...) achieved: 1 for a goal that was ever reached, else 0; or the return."""
        return self.reached(paths, targets[:, None]).max(axis=1).astype(float) if self.has_goal else paths[:, -1, 0]


def goal_names(state: State, goal: Sequence[str | int], order: Sequence[int]) -> list[str]:
    """The variables that a user's `goal` means: by name, by the name of an entry with several, or by position.

    `order` has the place in the state of each variable, in the order in which the user gave them.
    """
    names, found = [state.variables[place].name for place in order], []
    for wanted in goal:
        if isinstance(wanted, int):
            if not 0 <= wanted < len(names):
                raise InputError(f"The goal has the position {wanted}. The state's are 0 to {len(names) - 1}.")
            found.append(names[wanted])
            continue
        forms = (wanted, f"state_{wanted}")
        whole = [name for name in names if name in forms]
        parts = [name for name in names if name.rpartition("_")[0] in forms and name.rpartition("_")[2].isdigit()]
        if not whole + parts:
            raise InputError(
                f'The goal names "{wanted}", which is no variable of the state. {suggestion(wanted, names)}'
            )
        found += whole[:1] or parts
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Problems:
    """Some starts, each with a plan that was once carried out from it. Every array has a row for each."""

    ids: Array
    units: Array
    """The independent unit of each, such as its episode."""
    origins: Array
    """What the world needs in order to stand at each start again."""
    context: Array
    """(problems, history, width): the frames up to the start."""
    past: Array
    """The actions between those frames."""
    plan: Array
    start: Floats
    """The result before any action."""
    target: Floats
    """The result of the plan, which is the goal if the task has one."""
    target_frames: Array
    """(problems, width): the frame at the plan's end."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: slice | Array) -> Self:
        return type(self)(*(getattr(self, each.name)[which] for each in fields(self)))

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        """Several sets of problems as one."""
        return cls(*(np.concatenate([getattr(one, field.name) for one in each]) for field in fields(cls)))
