"""Trials for `calibrate`, with linear dynamics on trial, in the run's own coordinates."""

from typing import Any

import numpy as np

from latentcert.dynamics.forest import Forest
from latentcert.dynamics.nulls import PERMUTED_ACTIONS, REMEMBERED_ACTIONS
from latentcert.dynamics.parts import forest_part
from latentcert.dynamics.planted import PlantedSystem
from latentcert.dynamics.trials import ForestTrials
from latentcert.method.contract import OPEN_PARTS, Method, Null, Parts, Power, TrialResult, Trials
from latentcert.method.judging import claims_of, trial_result
from latentcert.rollout.fitted import Fitted
from latentcert.rollout.fitting import fit_site
from latentcert.rollout.frames import Coordinates
from latentcert.rollout.settings import OpenedRollout, RolloutCell
from latentcert.rollout.windows import start_windows, windows
from latentcert.schema.errors import InputError

_MOST_STEPS = 2_000


class _RolloutTrials(ForestTrials):
    def site(self, opened: OpenedRollout) -> str:
        site: str = opened.fitted.facts["site"]
        return site

    def forests(self, opened: OpenedRollout) -> tuple[Forest, Forest]:
        fitted, (train, dev) = Fitted.from_bundle(opened.fitted), (Forest(opened.parts[n], False) for n in OPEN_PARTS)
        if fitted.state is None:
            raise InputError("Without states no rollout can pass, so there is nothing to calibrate. Give the states.")

        def projected(forest: Forest) -> Forest:
            rows = np.arange(len(forest))
            values = Coordinates(fitted.frames, forest.at(fitted.site), rows)[rows]
            return Forest(forest_part(forest.table, {fitted.site: values}, forest.bundle.facts["precision"]), False)

        return (train, dev) if fitted.frames.axes is None else (projected(train), projected(dev))

    def result(self, method: Method[Any, Any], judged: OpenedRollout, whole: bool) -> TrialResult:
        test, protocol = Forest(judged.parts["test"], False), judged.cell.protocol
        units = len(np.unique(test.units[start_windows(test, protocol.history, protocol.horizon)[:, 0]]))
        return trial_result([claims_of(method, judged.earlier)["rollout"]], units, judged.cell.gates.min_units)

    def system(self, opened: OpenedRollout) -> tuple[PlantedSystem | None, float | None]:
        fitted, (train, dev) = Fitted.from_bundle(opened.fitted), self.forests(opened)
        rows = windows(train, opened.cell.protocol.history + 1, _MOST_STEPS)
        frames = np.asarray(train.at(fitted.site)[rows], np.float64)
        predicted = fitted.dynamics.roll(frames[:, :-1], fitted.code(train, rows[:, 1:]))[:, 0]
        system = PlantedSystem.of(train, fitted.site, frames[:, -2], predicted, frames[:, -1])
        return system, self.error(opened, opened.cell, {"train": train.bundle, "dev": dev.bundle})

    def error(self, opened: OpenedRollout, cell: RolloutCell, parts: Parts) -> float | None:
        return 1 - fit_site(cell, Forest(parts["train"], False), Forest(parts["dev"], False), self.site(opened))[1]

    def noise_scale(self, opened: OpenedRollout, system: PlantedSystem) -> float:
        """A reader averages the noise over the columns. At this much, it is as large as the signal that is read."""
        return float(np.sqrt(system.axes.shape[0] / system.axes.shape[1]))


_TRIALS = _RolloutTrials()
_PASS = "A pass is rollout SUPPORTED, for fitted linear dynamics."
TRIALS = Trials(
    nulls=(
        Null("permuted", f"{PERMUTED_ACTIONS} {_PASS}", _TRIALS.permuted),
        Null("remembered_action", f"{REMEMBERED_ACTIONS} {_PASS}", _TRIALS.remembered),
    ),
    power=Power(
        "The same trees carry an exact system with the spectrum and the step length that linear dynamics explain, "
        f"plus isotropic noise as a share of its RMS. {_PASS} At the run's own noise, the probe's score on dev is "
        "the run's.",
        _TRIALS.power,
        _TRIALS.noises,
    ),
)
