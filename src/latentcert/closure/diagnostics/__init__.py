"""Diagnostics say why a verdict fell as it did. They run after the claims are written, and never change one."""

from collections.abc import Callable

from latentcert.closure.diagnostics import (
    across_sites,
    breakdowns,
    bridge,
    depth,
    entities,
    learning,
    lexical,
    references,
    templates,
)
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.dynamics.alignment import alignment as action_alignment
from latentcert.method.contract import Explanation


def alignment(context: DiagnosticContext) -> Explanation:
    return action_alignment(context.opened, context.site, ["one_step"])


Diagnose = Callable[[DiagnosticContext], Explanation]

CHEAP: tuple[Diagnose, ...] = (
    breakdowns.strata,
    breakdowns.thresholds,
    breakdowns.quintiles,
    breakdowns.families,
    learning.learning_curve,
    depth.seen_sources,
    depth.teacher_forcing,
    depth.word_length,
    across_sites.causal_depth,
    across_sites.early_sites,
)
DEAR: tuple[Diagnose, ...] = (
    references.references,
    templates.held_template,
    templates.template_translation,
    depth.depth_one,
    depth.both_depths,
    across_sites.site_statistics,
    entities.entity_conditioning,
    lexical.lexical,
    bridge.refit_bridge,
)
