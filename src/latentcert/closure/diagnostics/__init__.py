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
from latentcert.closure.settings import OpenedClosure
from latentcert.method.contract import Explanation

_CHEAP = (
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
_DEAR = (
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


def _in_context(diagnostic: Callable[[DiagnosticContext], Explanation]) -> Callable[[OpenedClosure], Explanation]:
    return lambda opened: diagnostic(DiagnosticContext(opened))


DIAGNOSTICS = {diagnostic.__name__: _in_context(diagnostic) for diagnostic in (*_CHEAP, *_DEAR)}
CHEAP = tuple(diagnostic.__name__ for diagnostic in _CHEAP)
