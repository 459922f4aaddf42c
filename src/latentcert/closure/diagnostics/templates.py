"""Does a map belong to the action, or to the wording?"""

from latentcert.claims.drawing import dots
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, figure, finding, mean, required
from latentcert.closure.diagnostics.steps import ByAction, Steps
from latentcert.closure.live_model import Rewording
from latentcert.dynamics.forest import Forest
from latentcert.method.contract import Explanation, NotApplicable

TEMPLATE = "tag_template"
_MOST_TEMPLATES = 12


def steps_of(context: DiagnosticContext, forest: Forest, site: str) -> dict[str, Steps]:
    """The scored actions' steps in a forest that the claims never saw."""
    return {a: Steps.of(forest.at(site), moves) for a, moves in forest.steps().items() if a in context.fit.scored}


def _templates(context: DiagnosticContext) -> list[str]:
    names = context.test.table[TEMPLATE].drop_nulls().unique().sort().to_list() if context.test.has(TEMPLATE) else []
    return names[:_MOST_TEMPLATES] if len(names) > 1 else []


def _worded(context: DiagnosticContext, part: str, template: str, inside: bool = True) -> ByAction:
    tags = context.parts[part].table[TEMPLATE].eq_missing(template).to_numpy()
    return {action: steps[tags[steps.rows[:, 1]] == inside] for action, steps in context.steps(part).items()}


def held_template(context: DiagnosticContext) -> Explanation:
    usual = required(mean(context.errors(context.maps, context.steps("test")).values()))
    errors = {}
    if isinstance(live_model := context.cell.live_model, Rewording):
        held = context.seen(
            live_model.reworded("test", "held_template", context.opened.scheduler), context.test.roots_only
        )
        errors["new_template"] = mean(context.errors(context.maps, steps_of(context, held, context.site)).values())
    for name in _templates(context):
        maps = context.select_each(_worded(context, "train", name, False), _worded(context, "dev", name, False))
        errors[f"without.{name}"] = mean(context.errors(maps, _worded(context, "test", name)).values())
    worst = required(
        max(filter(None, errors.values()), default=None), f"It needs a {TEMPLATE} column with two or more values."
    )
    findings = []
    if worst >= max(context.gate, 1.25 * usual):
        text = (
            f"The maps depend on the wording: the error rises from {usual:.3g} to {worst:.3g} on a template that "
            "they never saw."
        )
        findings.append(
            finding(0.5 * (1 - usual / worst), text, "Fit on more templates, and hold templates out as groups.")
        )
    shown = {"fitted templates": usual} | errors
    panel = dots("one-step error", list(shown), {"map": list(shown.values())}, context.gate)
    return done(
        f"The one-step error is {usual:.3g} on the fitted templates, and up to {worst:.3g} on a held one.",
        {"fitted_templates": usual} | errors,
        figure(
            "held-template",
            "Held templates",
            "Each row after the first scores a template that its maps never saw.",
            panel,
        ),
        findings=findings,
    )


def template_translation(context: DiagnosticContext) -> Explanation:
    if not (names := _templates(context)):
        raise NotApplicable(f"It needs a {TEMPLATE} column with two or more values.")
    errors: list[float] = []
    for name in names:
        stacked = {action: steps.stacked() for action, steps in _worded(context, "train", name).items() if len(steps)}
        shifts = {action: context.fitter(array).translation(moves) for action, (array, moves) in stacked.items()}
        errors += context.errors(shifts, _worded(context, "test", name)).values()
    shifted = required(mean(errors), "No template of the test rows is in the training rows.")
    usual = required(mean(context.errors(context.maps, context.steps("test")).values()))
    findings = []
    if usual < context.gate and shifted < context.gate <= (
        context.found.metrics.get("one_step.control.translation") or 0.0
    ):
        text = f"One fixed shift for each action and template reaches {shifted:.3g}, against {usual:.3g} for the maps."
        findings.append(
            finding(
                0.4, text, "Read the one-step result as mostly a choice among templates, not as dynamics of the state."
            )
        )
    return done(
        f"A translation for each action and template has an error of {shifted:.3g}; the maps have {usual:.3g}.",
        {"per_template_translation": shifted, "maps": usual},
        findings=findings,
    )
