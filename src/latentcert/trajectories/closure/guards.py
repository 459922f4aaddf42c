"""Two guards on a verdict: a drift must not pass where no state can stop it, nor a map fail for want of steps."""

from collections.abc import Sequence

from latentcert.checks.arrays import Floats
from latentcert.checks.check import ChecksAndMetrics, check
from latentcert.checks.records import Check
from latentcert.errors import listed
from latentcert.inputs.forest import Forest
from latentcert.inputs.state import State
from latentcert.trajectories.closure.evidence import SiteEvidence

_TABLES = {"one_step": "steps", "composition": "paths"}
_BLIND = {
    "guard_action": (
        "wrong_action",
        "error ÷ a wrong action's",
        "The predictor does about as well when it is told the wrong action, so it follows a drift",
    ),
    "guard_shared": (
        "shared",
        "error ÷ a blind map's",
        "One map that is blind to the action does about as well, so the maps follow a drift, not the actions",
    ),
}
_STEPS_A_DIMENSION, _MOST_FOR_A_LABEL = 2, 8


def drift_guards(evidence: SiteEvidence, claim: str, readable: bool) -> ChecksAndMetrics:
    """Check RMS error ÷ an action-blind map's < `shared_ratio`, and for a live predictor ÷ a wrong action's too.

    Beside a large drift they would refuse an exact system, so they gate only where the state is not `readable`.
    """
    rows, metric, checks = evidence.without_repeats(_TABLES[claim]), evidence.metric, []

    def floored_ratio(ours: Floats, weights: Floats, theirs: Floats) -> Floats:
        """The ratio of two weighted mean distances, with the floor added to each."""
        return (ours / weights + metric.floor) / (theirs / weights + metric.floor)

    # A curved predictor can beat the affine action-blind map while it ignores the action.
    for name in _BLIND if evidence.evaluation.endpoints.dynamics is not None else ["guard_shared"]:
        control, measure, fails = _BLIND[name]
        if not readable and (ratio := metric.rms_ratio(rows, control)) is not None:
            terms = [*metric.rms.terms(rows, "map"), metric.rms.terms(rows, control)[0]]
            gate, spread = evidence.cell.gates.shared_ratio, evidence.interval(floored_ratio, terms, rows)
            checks.append(check(name, ratio, "<", gate, origin="ours", measure=measure, fails=fails, **spread))
    return checks, {f"{claim}.shared_ratio": metric.rms_ratio(rows, "shared")}


def steps_needed(train: Forest, state: State | None, rank: int, least: int) -> int:
    """How many training steps an action's map needs before its failure says anything, and at `least` so many.

    It is twice what would fix a map of the true state, or of starts of this `rank` if that is less.
    """
    size = sum(min(width, _MOST_FOR_A_LABEL) for width in state.widths) if state else 0
    components = 0 if train.inputs is None else train.inputs.shape[1]
    return max(least, _STEPS_A_DIMENSION * min(size, rank) * (1 + components))


def too_few_steps(counts: dict[str, int], needed: int) -> str:
    """A sentence, with advice, on the actions that have these counts of training steps where more are `needed`."""
    fewest, most = min(counts.values()), max(counts.values())
    have = f"{fewest} to {most}" if fewest < most else str(most)
    return (
        f"A fitted map needs about {needed} training steps, and there are only {have} for {listed(list(counts))}. "
        "With so few, even maps of the true state may fail. Record more episodes, or certify a predictor of your own."
    )


def starved_actions(evidence: SiteEvidence) -> tuple[dict[str, int], int]:
    """The training steps of each action whose fitted map is on trial and has too few, and how many it needs."""
    fit, train = evidence.fit, evidence.evaluation.known[0]
    needed = steps_needed(train, fit.state, fit.scales.source_rank, evidence.cell.gates.min_units)
    on_trial = () if evidence.evaluation.endpoints.from_user else fit.scored
    return {action: fit.map(action).rows for action in on_trial if fit.map(action).rows < needed}, needed


def excused(evidence: SiteEvidence, checks: Sequence[Check]) -> list[Check]:
    """The checks, with each failure left undecided that a fitted map with too few training steps may have caused."""
    starved, needed = starved_actions(evidence)
    if not starved:
        return list(checks)
    undecided = {"passed": None, "note": too_few_steps(starved, needed), "advice": ""}
    fed = {*evidence.fit.scored} - {*starved}

    def is_excused(made: Check) -> bool:
        """Whether too few steps are the first thing to say of this check."""
        action = made.scope.get("action")
        return (made.passed is False and action not in fed) or (made.passed is None and action in starved)

    return [made.model_copy(update=undecided) if is_excused(made) else made for made in checks]
