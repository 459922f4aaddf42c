"""Diagnostics say why a verdict fell as it did. They run after the claims are written, and never change one."""

from collections.abc import Callable

from latentcert.method import Explanation
from latentcert.trajectories.alignment import alignment as action_alignment
from latentcert.trajectories.closure.diagnostics.breakdowns import (
    both_depths,
    depth_one,
    families,
    quintiles,
    seen_sources,
    strata,
    teacher_forcing,
    thresholds,
    word_length,
)
from latentcert.trajectories.closure.diagnostics.context import DiagnosticContext
from latentcert.trajectories.closure.diagnostics.refits import learning_curve, references, refit_bridge
from latentcert.trajectories.closure.diagnostics.variants import causal_depth, early_sites, site_statistics
from latentcert.trajectories.closure.diagnostics.wording import (
    entity_conditioning,
    held_template,
    lexical,
    template_translation,
)


def alignment(context: DiagnosticContext) -> Explanation:
    return action_alignment(context.opened, context.site, ["one_step"])


Diagnose = Callable[[DiagnosticContext], Explanation]

CHEAP: tuple[Diagnose, ...] = (
    strata,
    thresholds,
    quintiles,
    families,
    learning_curve,
    seen_sources,
    teacher_forcing,
    word_length,
    causal_depth,
    early_sites,
)
DEAR: tuple[Diagnose, ...] = (
    references,
    held_template,
    template_translation,
    depth_one,
    both_depths,
    site_statistics,
    entity_conditioning,
    lexical,
    refit_bridge,
)
