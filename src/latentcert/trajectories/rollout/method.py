"""The rollout certificate as the pipeline sees it: its `Method`, with its diagnostics and calibration trials."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.inputs.forest import Forest, forest_part
from latentcert.method import (
    OPEN_PARTS,
    Guide,
    Method,
    Null,
    Parts,
    Power,
    TrialResult,
    Trials,
    claims_of,
    trial_result,
)
from latentcert.trajectories.calibration import PERMUTED_ACTIONS, REMEMBERED_ACTIONS, ForestTrials, PlantedSystem
from latentcert.trajectories.rollout.diagnostics import DIAGNOSTICS
from latentcert.trajectories.rollout.fitted import Fitted
from latentcert.trajectories.rollout.fitting import fit, fit_site
from latentcert.trajectories.rollout.frames import Coordinates, Frames
from latentcert.trajectories.rollout.predicting import Predictor
from latentcert.trajectories.rollout.scoring import (
    RULES,
    score_dev,
    score_development,
    score_test,
)
from latentcert.trajectories.rollout.settings import (
    OpenedRollout,
    OwnModels,
    RolloutCell,
    RolloutGates,
    RolloutProtocol,
    windows,
)
from latentcert.trajectories.skill import SKILL
from latentcert.trajectories.space import per_variable
from latentcert.trajectories.transitions import actions_at
from latentcert.trajectories.trial import units_of

_MOST_STEPS = 2_000
_PASS = "A pass is rollout SUPPORTED, for fitted linear dynamics."


def _refuse_unsound_folds(cell: RolloutCell, widths: Mapping[str, int]) -> None:
    """Refuse `folds` where it would judge dynamics on the episodes that they were fitted on, or judge nothing."""
    if cell.protocol.folds is None:
        return
    if not (cell.live_model and cell.live_model.model):
        raise InputError(
            "protocol.folds tests every episode, so it needs a model of your own that saw none of them. Without one, "
            "linear dynamics are fitted on train. Give model= or predictor=, or leave out protocol.folds."
        )
    if cell.unseal == "never":
        raise InputError(
            'protocol.folds tests every episode, and unseal = "never" tests none. To explore on dev, leave out '
            'protocol.folds. To judge all the episodes now, set unseal = "if-ready".'
        )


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
        """A trial's result, from its `rollout` verdict and the number of test units that last to the horizon."""
        test, protocol = Forest(judged.parts["test"], False), judged.cell.protocol
        starts = windows(test, protocol.history + protocol.horizon)[:, protocol.history - 1]
        units = len(np.unique(units_of(test, starts, protocol.horizon)))
        return trial_result([claims_of(method, judged.earlier)["rollout"]], units, judged.cell.gates.min_units)

    def system(self, opened: OpenedRollout) -> tuple[PlantedSystem | None, float | None]:
        """A system to plant that resembles the run's linear dynamics, and the run's own error of reading on `dev`."""
        fitted, (train, dev) = Fitted.from_bundle(opened.fitted), self.forests(opened)
        rows = windows(train, opened.cell.protocol.history + 1, _MOST_STEPS)
        frames = np.asarray(train.at(fitted.site)[rows], np.float64)
        predicted = fitted.dynamics.roll(frames[:, :-1], fitted.code(actions_at(train, rows[:, 1:])))[:, 0]
        system = PlantedSystem.of(train, fitted.site, frames[:, -2], predicted, frames[:, -1])
        # A linear probe of the raw state would take an angle's jumps, or a curved code, for noise.
        fitted = replace(fitted, frames=Frames(), projected={})  # These forests hold the coordinates already.
        predictor = Predictor.of(opened.cell, fitted, OwnModels(), {"train": train}, opened.scheduler)
        if predictor.reader is None:
            return system, 1.0
        space, seen = predictor.reader.space, windows(dev, opened.cell.protocol.history)[:, -1]
        truth = space.embed(space.state.encode(dev.table[seen]))
        missed = per_variable(np.square(truth - predictor.read(dev, seen)).mean(axis=0), space.owner)
        spread = per_variable(truth.var(axis=0), space.owner)
        changes = np.array([space.state.variables[each.variables[0]].changes for each in space.quantities])
        shares = (missed / np.maximum(spread, 1e-12))[changes & (spread > 1e-12)]
        return system, float(shares.max()) if len(shares) else 1.0

    def error(self, opened: OpenedRollout, cell: RolloutCell, parts: Parts) -> float | None:
        """One minus the probe's lowest `dev` score, after fitting these parts."""
        return 1 - fit_site(cell, Forest(parts["train"], False), Forest(parts["dev"], False), self.site(opened))[1]

    def fresh_cell(self, opened: OpenedRollout, trial: int) -> RolloutCell:
        """The run's cell with a seed of this trial's own, and no folds, since the dynamics on trial are fitted."""
        cell = super().fresh_cell(opened, trial)
        return replace(cell, protocol=cell.protocol.model_copy(update={"folds": None}))

    def noise_scale(self, opened: OpenedRollout, system: PlantedSystem) -> float:
        """The noise level at which the noise, averaged over the columns by a probe, is as large as the signal."""
        return float(np.sqrt(system.axes.shape[0] / system.axes.shape[1]))


def _describe(cell: RolloutCell) -> str:
    """A paragraph for a paper's methods section that states this cell's protocol and gates."""
    protocol, gates, own = cell.protocol, cell.gates, cell.live_model
    model = "Our own model was" if own and own.model else "Linear dynamics, fitted on the training episodes, were"
    if own and own.model and protocol.samples != 1:
        sampled = f" {protocol.samples} samples" if protocol.samples else " Samples of a random model"
        sampled += " were averaged."
    else:
        sampled = ""
    reader = "our own readout" if own and own.readout else "a reader fitted on true training representations"
    episodes = "all episodes" if protocol.folds else "held-out episodes"
    fitted_on = f"cross-fitted in {protocol.folds} folds" if protocol.folds else "fitted on other episodes"
    return (
        f"{model} rolled out under the logged actions for {protocol.horizon} steps from starts in {episodes}, with a "
        f"history of {protocol.history}, and the state was read by {reader}.{sampled} Splits, gates and input hashes "
        "were frozen before the test episodes were opened. A challenger (ridge regression, then kernels or trees), "
        f"{fitted_on}, tried to correct the predictions. What it corrected counted against the model, and what it "
        "could not foresee either was left out only where that was shown to be noise. Each variable had to be read "
        f"from true representations with a score of at least {gates.probe:g}, unless it was a clock or nothing "
        f"foresaw its change. The predictions had to capture at least {gates.captured:g} of the squared change that "
        "could be foreseen: for each variable, at each step, for the actions' own share, and in any part of the starts "
        "that a search of other episodes had singled out. Against actions drawn again where the logged ones differed "
        f"by chance, the real effect over the predicted one had to lie within {gates.effect_low:g} to "
        f"{gates.effect_high:g}. A check passed if its 95% interval over independent units cleared the gate, failed if "
        "the interval, widened for the number of places searched, lay wholly short of it, and was otherwise undecided."
    )


def _subject(cell: RolloutCell) -> str:
    """What a study put on trial, for its report's first screen."""
    is_own = cell.live_model and cell.live_model.model
    model = "Your model" if is_own else "Linear dynamics fitted on the representation"
    return f"{model}, rolled out for {cell.protocol.horizon} step{'s' * (cell.protocol.horizon > 1)}"


_COURSE = ("captured", "trajectories", "worst-episodes")
GUIDE = Guide(
    _subject,
    shown={"rollout": _COURSE[:2], "state_available": _COURSE, "state_change": _COURSE, "action_effect": _COURSE},
    advice={
        "state_available": "Try another layer or a longer history, or train the encoder to keep that variable.",
        "state_change": "Look at the worst episodes below, and train on more like them, or for longer rollouts.",
        "action_effect": "If it fails in a part of the starts, train on more steps there. If it fails everywhere, "
        "check the sign, scale and timing of the actions that the model gets.",
    },
    after_a_pass="A pass does not say that it plans. Ask certify_planning, or raise the horizon to find its reach.",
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
    diagnostics=DIAGNOSTICS,
    cheap=tuple(DIAGNOSTICS),
    validate=_refuse_unsound_folds,
    trials=TRIALS,
    describe=_describe,
    guide=GUIDE,
    tests="rollouts",
    ranked_by=SKILL,
    limits=(
        "It speaks of the variables that were given as the state, up to the horizon, from starts and under actions "
        "like those held out. A planner may seek out others, where the model is wrong.",
        "The gate on captured change is on squared error: at 0.75 it allows an RMS miss of half of the change that can "
        "be foreseen. A task may need more precision than that.",
        "It is about the mean of a random model's rollouts, and not about their spread.",
        "It is about the logged actions, and does not show that they are causes: whatever drove both an action and "
        "its outcome, and is in neither the state nor the representation, passes as the action's effect. Only actions "
        "that latentcert draws in a simulator rule that out.",
    ),
)
