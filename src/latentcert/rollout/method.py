"""The rollout certificate's fit, stages and diagnostics."""

from latentcert.claims.verdicts import DEVELOPMENT
from latentcert.dynamics.wording import ACTIONS_AS_CAUSES
from latentcert.method.contract import Method, Reads
from latentcert.rollout.calibration import TRIALS
from latentcert.rollout.diagnostics import alignment, fitted, true_state
from latentcert.rollout.fitting import fit
from latentcert.rollout.scoring import RULES, score_dev, score_development, score_test, start_losses, step_predictions
from latentcert.rollout.settings import RolloutCell, RolloutGates, RolloutProtocol


def _describe(cell: RolloutCell) -> str:
    protocol, gates, own = cell.protocol, cell.gates, cell.live_model
    model = "Our own model was" if own and own.model else "Linear dynamics, fitted on the training episodes, were"
    sampled = f", averaging {protocol.samples} samples" if own and own.model and protocol.samples > 1 else ""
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


_SECOND = Method(
    protocol_type=RolloutProtocol,
    gates_type=RolloutGates,
    rules=RULES,
    sealed=("test",),
    fit=fit,
    stages={DEVELOPMENT: score_development, "test": score_test},
    rehearsal=score_dev,
    diagnostics={"alignment": alignment, "fitted": fitted, "true_state": true_state},
    cheap=("alignment", "fitted", "true_state"),
    losses=start_losses,
    predictions=step_predictions,
    key_metrics=("probe.accuracy", "reach", "captured", "effect", "overlap", "missed", "missed_step", "choice"),
    trials=TRIALS,
    reads=frozenset({Reads.LABEL_VARIABLES, Reads.SITES_UNLIKE_STATE}),
    describe=_describe,
    tests="rollouts",
    limits=(
        "It speaks of the variables that were given as the state, up to the horizon, from starts and under actions "
        "like those held out. A planner may seek out others, where the model is wrong.",
        "The gates allow an error of up to half of a variable's change. A task may need more precision than that.",
        ACTIONS_AS_CAUSES,
    ),
)

VERSIONS = {2: _SECOND}
