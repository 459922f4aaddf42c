"""Where composition loses its accuracy: in new starts, in the closed loop, or at depth."""

from collections.abc import Mapping

import numpy as np

from latentcert.claims.checks import finite
from latentcert.claims.drawing import series
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, figure, finding, mean, required
from latentcert.closure.diagnostics.steps import Steps
from latentcert.closure.long_words import LENGTHS, word_rows
from latentcert.closure.maps import ActionMap
from latentcert.dynamics.forest import Forest, Moves, take
from latentcert.method.contract import Explanation, NotApplicable
from latentcert.schema.base import Floats
from latentcert.schema.exhibits import Gate, Lines


def seen_sources(context: DiagnosticContext) -> Explanation:
    seen, held = (
        required(mean(context.errors(context.maps, context.steps(part)).values())) for part in ("train", "test")
    )
    findings = []
    if seen < context.gate <= held:
        text = f"The maps fit the starts that they saw ({seen:.3g}) and not new ones ({held:.3g})."
        findings.append(
            finding(
                0.6 * (1 - seen / held),
                text,
                "Add training starts, or check whether the held-out ones lie outside their span.",
            )
        )
    summary = f"The fitted maps' one-step error is {seen:.3g} on training starts and {held:.3g} on held ones."
    return done(summary, {"seen": seen, "held": held}, findings=findings)


def _composed(context: DiagnosticContext, maps: Mapping[str, ActionMap]) -> float:
    array = context.test.at(context.site)

    def predict(word: tuple[str, ...], moves: Moves) -> Floats:
        return maps[word[1]](maps[word[0]](take(array, moves.start), moves.input(0)), moves.input(1))

    return required(context.path_error(predict))


def teacher_forcing(context: DiagnosticContext) -> Explanation:
    evaluation = context.evaluation(context.site)

    def from_the_middle(word: tuple[str, ...], moves: Moves) -> Floats | None:
        second = Moves(moves.rows[:, 1:], None if moves.inputs is None else moves.inputs[:, 1:])
        return evaluation.endpoints.observed(take(evaluation.array, second.start), word[1:], second)

    forced, closed = (
        required(context.path_error(from_the_middle)),
        required(context.metric.overall(context.evidence("paths"), "map")),
    )
    findings, gate = [], context.cell.gates.composition_error
    if closed >= gate > forced:
        text = (
            f"Errors pile up in the closed loop: {closed:.3g}, against {forced:.3g} when the second map starts "
            "from the true first step."
        )
        findings.append(
            finding(
                0.7 * (1 - forced / closed),
                text,
                "Make the first step more accurate, with more rows or a stronger penalty.",
            )
        )
    elif closed >= gate and not context.failed("one_step"):
        text = (
            f"The second step misses even from the true first step ({forced:.3g}), so the maps do not hold after "
            "an action."
        )
        findings.append(
            finding(0.6, text, 'Fit on steps at every depth with sources = "all", if no state is held out.')
        )
    summary = f"Two steps have an error of {closed:.3g} in the closed loop, and {forced:.3g} from the true first step."
    return done(summary, {"closed_loop": closed, "teacher_forced": forced}, findings=findings)


def _from_depth(context: DiagnosticContext, forest: Forest, *depths: int) -> dict[str, Steps]:
    """The scored actions' steps whose start lies at one of these depths."""
    depth = forest.depths(max(depths) + 1)
    walks = {a: moves[np.isin(depth[moves.start], depths)] for a, moves in forest.steps(anywhere=True).items()}
    return {
        a: Steps.of(forest.at(context.site), moves)
        for a, moves in walks.items()
        if a in context.fit.scored and len(moves)
    }


def depth_one(context: DiagnosticContext) -> Explanation:
    train, dev, test = (
        _from_depth(context, forest, 1) for forest in (context.parts["train"], context.parts["dev"], context.test)
    )
    lack = "It needs steps that leave an observation at depth one, in train and in test."
    own = required(mean(context.errors(context.select_each(train, dev), test).values()), lack)
    usual = required(mean(context.errors(context.maps, test).values()), lack)
    summary = (
        f"From depth one, the study's maps have an error of {usual:.3g}, and maps fitted at that depth {own:.3g}. "
        "Held-out states may return as starts there."
    )
    return done(summary, {"study_maps": usual, "depth_one_maps": own})


def both_depths(context: DiagnosticContext) -> Explanation:
    if not context.test.roots_only:
        raise NotApplicable("The study's maps are already fitted at every depth.")
    usual = _composed(context, context.maps)
    train, dev = (_from_depth(context, context.parts[part], 0, 1) for part in ("train", "dev"))
    both = _composed(context, context.select_each(train, dev))
    findings = []
    if context.failed("composition") and both < 0.8 * usual:
        text = (
            f"Maps fitted at both depths cut the composition error from {usual:.3g} to {both:.3g}: a root is "
            "unlike a state reached by an action."
        )
        findings.append(
            finding(1.2 * (1 - both / usual), text, 'Run a new study with sources = "all", if no state is held out.')
        )
    summary = (
        f"The composition error is {usual:.3g} with maps fitted on roots, and {both:.3g} with maps fitted at both "
        "depths."
    )
    return done(summary, {"roots": usual, "both_depths": both}, findings=findings)


def word_length(context: DiagnosticContext) -> Explanation:
    evaluation, kept = context.evaluation(context.site), context.evidence("steps")["row"].to_numpy()
    errors: dict[int, float] = {}
    most = context.rules.sampling.probing_starts
    words = context.found.tables.get(f"words/{context.site}")
    stored = {} if words is None else words.partition_by("length", as_dict=True)
    for length in LENGTHS:
        rows = stored.get((length,))
        if rows is not None or (rows := word_rows(evaluation, kept, length, most)) is not None:
            with np.errstate(over="ignore"):
                error = finite(context.metric.error(rows["map"].to_numpy(), rows["moved"].to_numpy()))
            errors |= {} if error is None else {length: error}
    if len(errors) < 2:
        raise NotApplicable("It needs test walks of two or more steps.")
    gates = [Gate(label="gate", value=context.cell.gates.composition_error)]
    panel = Lines(
        x_axis="actions in the word", axis="error", series=[series("closed loop", errors.values(), errors)], gates=gates
    )
    return done(
        f"The error goes from {errors[min(errors)]:.3g} after one action to {errors[max(errors)]:.3g} after "
        f"{max(errors)}.",
        {f"length.{length}": error for length, error in errors.items()},
        figure("word-length", "Error against word length", "The maps are applied in turn; walks are pooled.", panel),
    )
