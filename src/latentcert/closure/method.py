"""The closure certificate's claims, fit and stages."""

from latentcert.claims.verdicts import DEVELOPMENT, Rule
from latentcert.closure.diagnostics import CHEAP, DIAGNOSTICS
from latentcert.closure.fitting import fit
from latentcert.closure.metrics import ERROR_NAMES
from latentcert.closure.replication import summarise_replicates
from latentcert.closure.scoring import score_development, score_test, step_losses
from latentcert.closure.settings import ClosureCell, ClosureGates, ClosureProtocol
from latentcert.method.contract import Method

RULES = (
    Rule(
        "informative",
        "Does the representation vary, and move, by more than rounding?",
        "Starts vary, and steps move them, by more than the rounding noise.",
        DEVELOPMENT,
    ),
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
    Rule(
        "closure",
        "Do actions act on this representation as reusable maps?",
        "The state can be read, each action's map transfers to unseen starts, and the maps compose.",
        "test",
        parts=("state_available", "one_step", "composition"),
    ),
)


def _describe(cell: ClosureCell) -> str:
    protocol, gates = cell.protocol, cell.gates
    return (
        "We tested closure with latentcert. For each action, an affine map of the representation was fitted by "
        "reduced-rank ridge regression on the displacements of the training rows"
        f"{', from roots only' if protocol.sources == 'roots' else ''}, with its penalty and rank chosen on a "
        "development split. Splits, gates and input hashes were frozen before the test rows were opened. "
        f"One step required a {ERROR_NAMES[protocol.error]} under {gates.one_step_error:g} for every action, and "
        f"beating the identity, random and translation controls (one-sided sign-flip tests over at least "
        f"{gates.min_units} units, p ≤ {gates.alpha:g}; the last two waived where a translation met the gate). "
        f"Composition required an error under {gates.composition_error:g} on two-step paths, a gap under "
        f"{gates.direct_gap:g} to a directly fitted map, and beating the reversed order where order matters. Both "
        f"required an RMS error under {gates.shared_ratio:g} of an action-blind map's, and a linear probe score of at "
        f"least {gates.probe:g} on predicted endpoints where the state was decodable. Test starts that repeated a "
        "training or development start were left out."
    )


_FIRST = Method(
    protocol_type=ClosureProtocol,
    gates_type=ClosureGates,
    rules=RULES,
    sealed=("test",),
    fit=fit,
    stages={DEVELOPMENT: score_development, "test": score_test},
    diagnostics=DIAGNOSTICS,
    cheap=CHEAP,
    losses=step_losses,
    key_metrics=(
        *("probe.accuracy", "behaviour.accuracy", "causal.effect", "one_step.relative", "one_step.nrmse"),
        *("composition.relative", "composition.nrmse", "composition.direct_gap"),
        *("commutativity.auroc", "inverse.error"),
    ),
    summarise=summarise_replicates,
    describe=_describe,
    limits=(
        "It tests affine maps, or the predictor given, at the sampled sites. A negative verdict does not rule out "
        "other families of maps or other sites.",
        "It speaks of one and two steps, from starts like those held out, and not of longer words.",
        "A map that transfers need not be how the model computes. A patch shows a usable direction, not a path "
        "that the model takes by itself.",
    ),
)

VERSIONS = {1: _FIRST, 2: _FIRST}
