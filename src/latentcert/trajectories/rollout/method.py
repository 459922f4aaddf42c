"""The rollout certificate as the pipeline sees it: its `Method`, with its diagnostics and calibration trials."""

from typing import Any

import numpy as np

from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest, forest_part
from latentcert.method import (
    OPEN_PARTS,
    Explanation,
    Method,
    Null,
    Parts,
    Power,
    TrialResult,
    Trials,
    claims_of,
    trial_result,
)
from latentcert.trajectories.alignment import alignment as action_alignment
from latentcert.trajectories.calibration import PERMUTED_ACTIONS, REMEMBERED_ACTIONS, ForestTrials, PlantedSystem
from latentcert.trajectories.rollout.fitted import Coordinates, Fitted
from latentcert.trajectories.rollout.fitting import fit, fit_site
from latentcert.trajectories.rollout.scoring import (
    RULES,
    score_dev,
    score_development,
    score_test,
)
from latentcert.trajectories.rollout.settings import (
    OpenedRollout,
    RolloutCell,
    RolloutGates,
    RolloutProtocol,
    start_windows,
    windows,
)
from latentcert.trajectories.settings import ACTIONS_AS_CAUSES

_STATE_SITE = "state"
_MOST_STEPS = 2_000
_PASS = "A pass is rollout SUPPORTED, for fitted linear dynamics."


def alignment(opened: OpenedRollout) -> Explanation:
    """Diagnose whether the logged actions are one step off from the frames."""
    return action_alignment(opened, opened.fitted.facts["site"], ["state_change", "action_effect"])


class _RolloutTrials(ForestTrials):
    """The calibration trials of rollout, in which fitted linear dynamics are on trial."""

    def site(self, opened: OpenedRollout) -> str:
        """The name of the site that the run fitted."""
        site: str = opened.fitted.facts["site"]
        return site

    def forests(self, opened: OpenedRollout) -> tuple[Forest, Forest]:
        """The run's `train` and `dev`, with wide frames replaced by their fitted coordinates."""
        fitted, (train, dev) = Fitted.from_bundle(opened.fitted), (Forest(opened.parts[n], False) for n in OPEN_PARTS)
        if fitted.state is None:
            raise InputError("Without states no rollout can pass, so there is nothing to calibrate. Give the states.")

        def projected(forest: Forest) -> Forest:
            """A copy of the forest whose representations are the frames' coordinates."""
            rows = np.arange(len(forest))
            values = Coordinates(fitted.frames, forest.at(fitted.site), rows)[rows]
            return Forest(forest_part(forest.table, {fitted.site: values}, forest.bundle.facts["precision"]), False)

        return (train, dev) if fitted.frames.axes is None else (projected(train), projected(dev))

    def result(self, method: Method[Any, Any], judged: OpenedRollout, whole: bool) -> TrialResult:
        """A trial's result, from its `rollout` verdict and the number of test units that have a start."""
        test, protocol = Forest(judged.parts["test"], False), judged.cell.protocol
        units = len(np.unique(test.units[start_windows(test, protocol.history, protocol.horizon)[:, 0]]))
        return trial_result([claims_of(method, judged.earlier)["rollout"]], units, judged.cell.gates.min_units)

    def system(self, opened: OpenedRollout) -> tuple[PlantedSystem | None, float | None]:
        """A system to plant that resembles the run's linear dynamics, and the run's own probe error on `dev`."""
        fitted, (train, dev) = Fitted.from_bundle(opened.fitted), self.forests(opened)
        rows = windows(train, opened.cell.protocol.history + 1, _MOST_STEPS)
        frames = np.asarray(train.at(fitted.site)[rows], np.float64)
        predicted = fitted.dynamics.roll(frames[:, :-1], fitted.code(train, rows[:, 1:]))[:, 0]
        system = PlantedSystem.of(train, fitted.site, frames[:, -2], predicted, frames[:, -1])
        return system, self.error(opened, opened.cell, {"train": train.bundle, "dev": dev.bundle})

    def error(self, opened: OpenedRollout, cell: RolloutCell, parts: Parts) -> float | None:
        """One minus the probe's lowest `dev` score, after fitting these parts."""
        return 1 - fit_site(cell, Forest(parts["train"], False), Forest(parts["dev"], False), self.site(opened))[1]

    def noise_scale(self, opened: OpenedRollout, system: PlantedSystem) -> float:
        """The noise level at which the noise, averaged over the columns by a probe, is as large as the signal."""
        return float(np.sqrt(system.axes.shape[0] / system.axes.shape[1]))


def _describe(cell: RolloutCell) -> str:
    """A paragraph for a paper's methods section that states this cell's protocol and gates."""
    protocol, gates, own = cell.protocol, cell.gates, cell.live_model
    model = "Our own model was" if own and own.model else "Linear dynamics, fitted on the training episodes, were"
    sampled = f", averaging {protocol.samples} samples" if own and own.model and (protocol.samples or 1) > 1 else ""
    reader = "our own readout" if own and own.readout else "a linear reader fitted on true training representations"
    return (
        f"{model} rolled out for {protocol.horizon} steps from "
        f"starts in held-out episodes, with a history of {protocol.history}{sampled}, and the state was read by "
        f"{reader}. Splits, gates and input hashes were frozen before the test episodes were opened. Every changing "
        f"variable had to be read from true representations with a score of at least {gates.probe:g}, and at the last "
        f"step the rollouts had to capture at least {gates.captured:g} of the change in every variable that moved, "
        "and as much over all the steps together, and to keep as much of any that stood still. "
        "Against actions matched on the true state, the 95% bootstrap interval of the real effect over the predicted "
        f"one had to lie within {gates.effect_low:g} to {gates.effect_high:g}, with at least {gates.overlap:g} of the "
        "actions' variance unexplained by the state. It was a failure if any one action's effect was shown to be "
        f"missed by {gates.missed_effect:g} of its size."
    )


_TRIALS = _RolloutTrials()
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
METHOD = Method(
    protocol_type=RolloutProtocol,
    gates_type=RolloutGates,
    rules=RULES,
    sealed=("test",),
    fit=fit,
    stages={DEVELOPMENT: score_development, "test": score_test},
    rehearsal=score_dev,
    diagnostics={"alignment": alignment},
    cheap=("alignment",),
    trials=TRIALS,
    describe=_describe,
    tests="rollouts",
    limits=(
        "It speaks of the variables that were given as the state, up to the horizon, from starts and under actions "
        "like those held out. A planner may seek out others, where the model is wrong.",
        "The gate on captured change is on squared error: at 0.5 it allows an RMS miss of 71% of a variable's change. "
        "A task may need more precision than that.",
        ACTIONS_AS_CAUSES,
    ),
)
