"""Diagnostics say why a verdict fell as it did. They run after the claims are written, and never change one.

A diagnostic is a function from a `DiagnosticContext` to an `Explanation`, and users know it by its function's name.
To add one, list it here and in docs/reference/diagnostics.md.
"""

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
from latentcert.trajectories.closure.diagnostics.contents import sparse_features, subspace_contents
from latentcert.trajectories.closure.diagnostics.context import DiagnosticContext
from latentcert.trajectories.closure.diagnostics.refits import learning_curve, references, refit_bridge
from latentcert.trajectories.closure.diagnostics.rescues import rescues
from latentcert.trajectories.closure.diagnostics.variants import (
    causal_depth,
    early_sites,
    site_statistics,
    subspace,
    true_state,
    untrained,
)
from latentcert.trajectories.closure.diagnostics.wording import (
    entity_conditioning,
    held_template,
    lexical,
    template_translation,
)

Diagnose = Callable[[DiagnosticContext], Explanation]


def alignment(context: DiagnosticContext) -> Explanation:
    """Test whether the logged actions are off by one step from the frames that they led to."""
    return action_alignment(context.opened, context.site, ["one_step"])


CHEAP: tuple[Diagnose, ...] = (
    alignment,
    true_state,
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
    subspace,
    subspace_contents,
    sparse_features,
)
"""The diagnostics that run by default."""
EXPENSIVE: tuple[Diagnose, ...] = (
    references,
    rescues,
    held_template,
    template_translation,
    depth_one,
    both_depths,
    site_statistics,
    entity_conditioning,
    lexical,
    refit_bridge,
    untrained,
)
"""The diagnostics that run only when named, or with `diagnostics = "all"`."""
