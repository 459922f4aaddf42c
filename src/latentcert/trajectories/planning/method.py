"""The planning certificate as the pipeline sees it: its `Method`."""

from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import listed
from latentcert.method import Explanation, Guide, Method, NotApplicable
from latentcert.trajectories.alignment import alignment
from latentcert.trajectories.planning.fitting import fit
from latentcert.trajectories.planning.scoring import RULES, score_dev, score_development, score_test
from latentcert.trajectories.planning.settings import OpenedPlanning, PlanningCell, PlanningGates, PlanningProtocol


def _describe(cell: PlanningCell) -> str:
    """A paragraph for a paper's methods section that states this cell's protocol and gates."""
    protocol, gates, own = cell.protocol, cell.gates, cell.live_model
    simulated = own is not None and own.environment is not None
    task = (
        f"to bring {', '.join(map(str, protocol.goal))} within {protocol.tolerance:g} of where {protocol.horizon} "
        f"actions had once led, in at most {protocol.steps} steps. Problems that were solved at the start or by doing "
        "nothing were dropped"
        if protocol.goal
        else f"to earn the most reward in {protocol.steps} steps"
    )
    world = "in our simulator" if simulated else "of held-out episodes, in a stand-in fitted on the logged true states"
    model = "our own model" if own and own.roll else "linear dynamics fitted on the training episodes"
    model = "Our own planner" if own and own.planner else f"That search with {model}"
    earned = (
        ""
        if simulated
        else f" The stand-in had to follow {gates.follows:.0%} of the held-out paths closely, and a second one, fitted "
        "on half of the episodes, had to agree with it on as many of the planners' own."
    )
    rounds = "added in rounds until the interval decided, up to" if protocol.early_stop else "limited to"
    return (
        f"From starts {world}, the task was {task}. A cross-entropy search ({protocol.candidates} candidates, "
        f"{protocol.elites} elites, {protocol.iterations} iterations, a horizon of {protocol.horizon}) planned afresh "
        f"every {protocol.replan} steps. {model} met the same problems as a reference, which searched with the world's "
        "own dynamics and cost, and a blind search. Splits, gates and input hashes were frozen first. The model's gain "
        f"over the blind search had to be at least {gates.relative:g} of the reference's, by a 95% interval over "
        f"independent units, widened for the number of looks. Problems were {rounds} {protocol.problems}.{earned}"
    )


def _alignment(opened: OpenedPlanning) -> Explanation:
    """Diagnose whether a log's actions are one step off."""
    if opened.fitted.facts["overlap"] is None:
        raise NotApplicable("The simulator's own actions need no aligning.")
    return alignment(opened, opened.fitted.facts["site"], ["planning"])


def _subject(cell: PlanningCell) -> str:
    """What a study put on trial, for its report's first screen."""
    own, protocol = cell.live_model, cell.protocol
    who = "Your planner" if own and own.planner else "Your model" if own and own.roll else "Fitted linear dynamics"
    if not protocol.goal:
        return f"{who}, planning for the return of {protocol.steps} steps"
    return f"{who}, planning to bring {listed(protocol.goal)} within {protocol.tolerance:g} of a goal"


GUIDE = Guide(
    _subject,
    shown={"planning": ("attempts",)},
    advice={"planning": "Mend what the reason blames, and follow it with score_planning while you train."},
    after_a_pass="Try it on the real task, with this planner and budget. For farther goals, raise the horizon.",
)
METHOD = Method(
    protocol_type=PlanningProtocol,
    gates_type=PlanningGates,
    rules=RULES,
    sealed=("test",),
    fit=fit,
    stages={DEVELOPMENT: score_development, "test": score_test},
    rehearsal=score_dev,
    diagnostics={"alignment": _alignment},
    cheap=("alignment",),
    describe=_describe,
    guide=GUIDE,
    tests="planning",
    ranked_by="relative",
    several_protocol={"early_stop": False},
    limits=(
        "It speaks of this task, this planner and its budget, from starts like those held out. A goal is one that the "
        "logged or played actions reached within one horizon, and farther ones may be harder.",
        "It is relative. Where the reference reaches few goals, so may a model that passes.",
        "A stand-in takes the logged actions as causes. Whatever drove both an action and its outcome, and is not in "
        "the state, passes as the action's effect, and nothing that the log never came near is in it. A simulator has "
        "neither limit.",
    ),
)
