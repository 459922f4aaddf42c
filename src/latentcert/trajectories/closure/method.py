"""The closure certificate as the pipeline sees it: its claims, stages, methods paragraph and limits. Start here."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean, stdev

from latentcert.checks.exhibits import Row, Table
from latentcert.checks.findings import Findings, with_rehearsal
from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.method import Explanation, Guide, Method, Outcome, Summary
from latentcert.trajectories.closure.calibration import TRIALS
from latentcert.trajectories.closure.diagnostics import CHEAP, EXPENSIVE, Diagnose
from latentcert.trajectories.closure.diagnostics.context import DiagnosticContext
from latentcert.trajectories.closure.diagnostics.variants import replicated_causal_depth
from latentcert.trajectories.closure.evidence import Dynamics
from latentcert.trajectories.closure.figures import arrows_figure
from latentcert.trajectories.closure.fitting import fit, require_widths
from latentcert.trajectories.closure.heat_maps import heat_maps
from latentcert.trajectories.closure.held_out import COMBINATIONS
from latentcert.trajectories.closure.learned import with_learned
from latentcert.trajectories.closure.maps import ERROR_NAMES
from latentcert.trajectories.closure.scoring import (
    ScoringContext,
    score_development,
    score_held,
    stored_evidence,
)
from latentcert.trajectories.closure.settings import (
    HEADLINE_PARTS,
    Bounds,
    ClosureCell,
    ClosureGates,
    ClosureProtocol,
    OpenedClosure,
)
from latentcert.trajectories.closure.words import LENGTHS
from latentcert.trajectories.probes import INFORMATIVE
from latentcert.trajectories.settings import ACTIONS_AS_CAUSES
from latentcert.trajectories.skill import SKILL

_SHOWN = (
    "probe.accuracy",
    "behaviour.accuracy",
    "causal.effect",
    "one_step.{error}",
    "composition.{error}",
    "composition.direct_gap",
    "composition.order_advantage",
    "composition.order_dz",
    "commutativity.auroc",
    "commutativity.dz",
    "inverse.error",
)
"""The metrics in the table of replicates."""
_MOST_COLUMNS = 6

RULES = (
    INFORMATIVE,
    Rule(
        "state_available",
        "Can a linear probe read the state?",
        "A linear probe reads the state from unseen rows.",
        "test",
    ),
    Rule(
        "behaviour",
        "Does the model itself give the right answers?",
        "The model answers well enough in every condition.",
        "test",
    ),
    Rule(
        "causal_use",
        "Does the model's answer follow a state that is patched in?",
        "Patching in the target state moves the answer more than a wrong state does.",
        "test",
    ),
    Rule(
        "one_step",
        "Does each action's map carry unseen starts to their natural endpoints?",
        "Every action's map meets the gate on unseen starts, and beats its controls.",
        "test",
    ),
    Rule(
        "composition",
        "Do two maps, applied in turn, land where the two actions do?",
        "Two maps applied in turn reach the natural two-step endpoint.",
        "test",
    ),
    Rule(
        "commutativity",
        "Do the maps commute where the actions do, and only there?",
        "The maps' commutators are larger for the pairs that do not commute.",
        "test",
    ),
    Rule(
        "inverse",
        "Does the inverse action's map lead back?",
        "Each round trip ends near its start.",
        "test",
        requires=("one_step",),
    ),
    COMBINATIONS,
    Rule(
        "learned",
        "Do the maps move the state better than an untrained network's do?",
        "The maps move the state far better than those of the same network with random weights.",
        "test",
    ),
    Rule(
        "closure",
        "Do actions act on this representation as reusable maps?",
        "The state can be read, each action's map transfers to unseen starts, and the maps compose.",
        "test",
        parts=HEADLINE_PARTS,
    ),
)


def _development(opened: OpenedClosure) -> Findings:
    """Score the development stage, with a rehearsal on `dev` if the test rows are to stay sealed."""
    rehearsed = _rehearsal(opened) if opened.cell.unseal == "never" else None
    return with_rehearsal(score_development(ScoringContext(opened)), rehearsed, RULES)


def _rehearsal(opened: OpenedClosure) -> Findings | None:
    """Score `dev` as if it were `test`. None if `dev` has no step."""
    context = ScoringContext(opened, held="dev")
    return with_learned(context, score_held(context)) if context.parts["dev"].steps() else None


def _test(opened: OpenedClosure) -> Findings:
    """Score the test rows, and add the figure of the steps."""
    context = ScoringContext(opened)
    found = with_learned(context, score_held(context))
    found.exhibits[1:1] = arrows_figure(stored_evidence(context, found, context.fitted.primary))
    return found


def _diagnose(diagnostic: Diagnose, opened: OpenedClosure) -> Explanation:
    """Run one diagnostic on an opened cell."""
    return diagnostic(DiagnosticContext(opened))


def summarise_replicates(outcomes: Sequence[Outcome]) -> Summary:
    """Draw a sweep's heat maps, tabulate the replicates' metrics, and say whether the causal sites replicate."""
    replicates = [outcome for outcome in outcomes if outcome.averaged]
    summary = Summary(exhibits=heat_maps(outcomes))
    if len(replicates) < 2:
        return summary
    shown = replicates if len(replicates) <= _MOST_COLUMNS else []
    rows: list[Row] = []
    for name in (pattern.format(error=replicates[0].protocol.error) for pattern in _SHOWN):
        if all(name in o.result.metrics for o in replicates):
            values = [o.result.metrics[name] for o in replicates]
            rows.append([name, fmean(values), stdev(values), *values[: len(shown)]])
    if rows:
        caption = "Each replicate's figure is at its own primary site. The SD is the sample SD across replicates."
        columns = ["figure", "mean", "SD", *(o.replicate for o in shown)]
        summary.exhibits.append(
            Table(name="replicates", title="Replicates", caption=caption, columns=columns, rows=rows)
        )
    found = [outcome.result.diagnostics.get("causal_depth") for outcome in replicates]
    depths = [each for each in found if each and each.status == "done"]
    if len(depths) == len(replicates) and all(d.metrics.keys() == depths[0].metrics.keys() for d in depths):
        summary.diagnostics["causal_depth"] = replicated_causal_depth(depths)
    return summary


def _describe(cell: ClosureCell) -> str:
    """The methods paragraph of a study, with its own settings and gates filled in."""
    protocol, gates = cell.protocol, cell.gates
    site = (
        f"The site was {protocol.site}. "
        if protocol.site
        else "If there were several sites, one was chosen there too. "
    )
    return (
        "For each action, an affine map of the "
        "representation was fitted by reduced-rank ridge regression on the displacements of the training rows"
        f"{', from roots only' if protocol.sources == 'roots' else ''}, with its penalty and rank chosen on a "
        f"development split. {site}Splits, gates and input hashes were frozen before the test rows were opened. "
        "Test starts that repeated a training or development start were left out. "
        f"One step required a {ERROR_NAMES[protocol.error]} under {gates.one_step_error:g} for every action that "
        "changed the state, and beating the identity, random and translation controls (one-sided sign-flip tests over "
        f"at least {gates.min_units} units, Benjamini–Hochberg across actions at q ≤ {gates.alpha:g}; the last two "
        "waived where a translation met the gate). "
        f"Composition required an error under {gates.composition_error:g} on two-step paths, and beating the "
        "reversed order where order matters. "
        f"Fitted maps also needed a gap under {gates.direct_gap:g} to a directly fitted map. "
        f"Words of up to {LENGTHS[-1]} actions had to stay under the same gate. "
        "Every variable of the state had to be read by a linear probe with a score of at least "
        f"{gates.probe:g}. Over one and two steps, the predictions had to capture at least {gates.captured:g} of each "
        "variable's squared change, as far as a learner fitted on the open splits could foresee it, also in any part "
        "of the starts that a search marked. The logged actions' real effect over the predicted one had to lie within "
        f"{gates.effect_low:g} to {gates.effect_high:g}. A check with a 95% interval was decided by it. "
        "Where an untrained network was compared, the state's error had to be under "
        f"{gates.learned_ratio:g} of that network's, and under it by {gates.learned_gain:g} of a constant guess's. "
        f"Each map was chosen on at most {Bounds.dev_walks} seeded development walks, and at most {Bounds.pairs} "
        "pairs of actions had a direct map or a commutator."
        f"{_subspace_sentence(cell)}"
    )


def _subspace_sentence(cell: ClosureCell) -> str:
    """The methods paragraph's sentences on the subspace. Empty if whole sites are tested."""
    if cell.protocol.subspace == "whole":
        return ""
    found = (
        "found on the training rows without labels: from whitened principal components, directions were dropped until "
        f"the maps left under {cell.gates.subspace_unexplained:g} of the variance unexplained along each, leaving one "
        "step out"
    )
    how = found if cell.protocol.subspace == "closed" else "spanned by given directions"
    return f" All of this was done in a subspace {how}. Any patch replaced that subspace alone."


def _subject(cell: ClosureCell) -> str:
    """What a study put on trial, for its report's first screen."""
    where = "the representation" if cell.protocol.subspace == "whole" else "a subspace of the representation"
    return (
        f"Your predictor of {where}" if isinstance(cell.live_model, Dynamics) else f"A map of {where} for each action"
    )


GUIDE = Guide(
    _subject,
    shown={
        "closure": ("one-step", "composition", "arrows"),
        "state_available": ("state", "sites"),
        "one_step": ("one-step", "captured", "trajectories", "worst-episodes"),
        "composition": ("composition", "one-step", "captured", "worst-episodes"),
    },
    advice={
        "state_available": "Try other layers or positions, or a state that the model has reason to track.",
        "one_step": 'Try protocol.subspace = "closed". If the world is noisy or the dynamics need not be affine, '
        "ask certify_rollout.",
        "composition": 'One step transfers and two do not. Try protocol.subspace = "closed", or another layer.',
    },
    after_a_pass="The side claims below say whether the actions also commute and invert.",
)
METHOD = Method(
    protocol_type=ClosureProtocol,
    gates_type=ClosureGates,
    rules=RULES,
    sealed=("test",),
    fit=fit,
    stages={DEVELOPMENT: _development, "test": _test},
    diagnostics={each.__name__: partial(_diagnose, each) for each in (*CHEAP, *EXPENSIVE)},
    cheap=tuple(each.__name__ for each in CHEAP),
    rehearsal=_rehearsal,
    summarise=summarise_replicates,
    trials=TRIALS,
    describe=_describe,
    guide=GUIDE,
    tests="closure (Yang, arXiv:2608.13626)",
    validate=require_widths,
    ranked_by=SKILL,
    limits=(
        "It tests affine maps, or the predictor given, at the sampled sites. A negative verdict does not rule out "
        "other families of maps or other sites.",
        "It speaks of starts like those held out: of the state over one and two steps, and of the representation over "
        "words as long as the test rows hold, up to 16 actions. Only `behaviour` says whether a model answers rightly.",
        ACTIONS_AS_CAUSES,
        "A network with random weights can close too. Only `learned` says whether training made a difference, and it "
        "compares one draw of such weights.",
        "A map that transfers need not be how the model computes. A patch shows a usable direction, not a path "
        "that the model takes by itself.",
    ),
)
