"""A user's own executor: fitting a copy of it, checking its answers, and rolling it out over words."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from latentcert.checks.arrays import Bundle, Floats
from latentcert.checks.resampling import evenly_spaced
from latentcert.errors import InputError
from latentcert.execution.parts import BOUND, Script, script_of
from latentcert.execution.readout_chart import ReadoutChart, Transitions, transitions
from latentcert.inputs.arrays import read_arrays

_PROBED_STEPS, _PROBED_ENTITIES = 1_024, 16


@dataclass(frozen=True)
class OwnExecutor:
    """A user's `executor(observation, action, theta)`, called with float64 NumPy arrays in their own units.

    With a history, the first two are (n, history, ·), the oldest first. One that keeps a state takes a fourth argument,
    `state`, which is None at a word's first step, and returns the next observation and the next state.
    """

    function: Callable[..., Any]
    keeps_state: bool
    history: int
    sampled: Floats | None = None
    """What it answered to an even sample of the training steps."""

    @classmethod
    def of(cls, given: Any, train: Bundle, chart: ReadoutChart, history: int) -> Self:
        """Check a user's executor on the training steps, after fitting a copy of it there if it has a `fit` method."""
        if not callable(given):
            raise InputError(
                "source.executor must be a callable f(observation, action, theta), which only certify_execution can "
                "pass. In a study file, choose one of ours with protocol.executor."
            )
        keeps_state, steps = _takes_state(given), transitions(train, chart, history)
        words = _by_word(steps, script_of(train, chart.words))
        if callable(getattr(given, "fit", None)):
            given = copy.deepcopy(given)
            given.fit(*copy.deepcopy(words if keeps_state else steps))
        own = cls(given, keeps_state, history)
        first, second = (own._sample(steps, words) for _ in range(2))
        if not np.allclose(first, second, rtol=1e-6, atol=0):
            raise InputError(
                "The executor answered the same steps differently twice. Turn off its dropout or noise. If it keeps a "
                "state, write it as f(observation, action, theta, state), returning (next observation, next state)."
            )
        return replace(own, sampled=first)

    def _sample(self, steps: Transitions, words: tuple[Any, ...]) -> Floats:
        """Its answers to some training steps. One that keeps a state is led through whole words."""
        if not self.keeps_state:
            return self._step(*(array[evenly_spaced(len(array), _PROBED_STEPS)] for array in steps[:3]))[0]
        observations, actions, theta, _ = words
        rows, answers = evenly_spaced(len(theta), _PROBED_ENTITIES), []
        for seen, taken in zip(observations, actions, strict=True):
            state = None
            for step in range(seen.shape[1]):
                following, state = self._step(seen[rows, step], taken[rows, step], theta[rows], state)
                answers.append(following)
        return np.concatenate(answers)

    def responses(self, fitted: Bundle, script: Script, theta: Floats) -> Floats:
        """Roll each θ (n, rank) through each word from the mean start, and return the standardised responses."""
        units, readout = fitted.under("state"), fitted.under("readout")
        low, high = units["mean"] - BOUND / units["gain"], units["mean"] + BOUND / units["gain"]
        shown, read = np.s_[:] if self.history > 1 else np.s_[:, 0], []
        for actions, marks in zip(script.actions, script.scored, strict=True):
            seen, state = np.tile(units["start"], (len(theta), self.history, 1)), None
            padded = np.pad(actions, ((self.history - 1, 0), (0, 0)))
            for step in range(np.flatnonzero(marks)[-1] + 1):
                taken = np.tile(padded[step : step + self.history], (len(theta), 1, 1))
                following, state = self._step(seen[shown], taken[shown], theta, state)
                seen = np.concatenate([seen[:, 1:], following.clip(low, high)[:, None]], axis=1)
                if marks[step]:
                    read.append(seen[:, -1])
        return ((np.stack(read, axis=1) - readout["mean"]) * readout["gain"]).reshape(len(theta), -1)

    def _step(self, observation: Floats, action: Floats, theta: Floats, state: Any = None) -> tuple[Floats, Any]:
        """The next observation of each row and the executor's next state, refusing a wrong shape or a NaN."""
        # Copies, so that an executor which works in place cannot alter the evidence.
        arguments = observation.copy(), action.copy(), theta.copy()
        if self.keeps_state:
            result = self.function(*arguments, state=state)
            if not isinstance(result, tuple) or len(result) != 2:
                raise InputError("The executor takes a state, so it must return (next observation, next state).")
            result, state = result
        else:
            result = self.function(*arguments)
        if not isinstance(result, np.ndarray):
            (stored,) = read_arrays(result, "the executor's result").values()
            result = stored.values
        if result.shape != (len(observation), observation.shape[-1]):
            raise InputError(
                f"The executor returned shape {result.shape} for observations of shape {observation.shape}. "
                f"Return the next observation of each row, as {(len(observation), observation.shape[-1])}."
            )
        if np.isnan(following := np.array(result, np.float64)).any():
            row = np.flatnonzero(np.isnan(following).any(axis=1))[0]
            raise InputError(
                f"The executor returned NaN for observation {observation[row]}, action {action[row]} and theta "
                f"{theta[row]}. It must answer for any theta within a few units of the training entities'."
            )
        return following, state


def _takes_state(function: Any) -> bool:
    """Whether a function, or a torch module's `forward`, has a parameter `state` after its first three."""
    try:
        return "state" in list(inspect.signature(getattr(function, "forward", function)).parameters)[3:]
    except ValueError:  # A compiled function may have no signature.
        return False


def _by_word(steps: Transitions, script: Script) -> tuple[list[Floats], list[Floats], Floats, list[Floats]]:
    """The training steps in order: each field as an array (entities, steps, ·) for each word, and θ once an entity."""
    ends = np.cumsum([len(actions) for actions in script.actions])

    def cut(rows: Floats) -> list[Floats]:
        """Split one field's rows, which run by entity, then word, then step."""
        return np.split(rows.reshape(-1, ends[-1], *rows.shape[1:]), ends[:-1], axis=1)

    return cut(steps.observation), cut(steps.action), steps.theta[:: ends[-1]], cut(steps.next_observation)
