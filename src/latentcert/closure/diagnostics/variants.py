"""The study once more at its primary site: in the closed subspace, and on a network that was never trained."""

from dataclasses import dataclass, replace
from typing import Self

from latentcert.claims.checks import all_pass, any_fail
from latentcert.claims.drawing import dots
from latentcert.claims.findings import Findings
from latentcert.closure.claims import HEADLINE_PARTS
from latentcert.closure.claims.subspace import described
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, figure, finding
from latentcert.closure.fitting import fit
from latentcert.closure.live_model import Reinitialising, positions
from latentcert.closure.scoring import ScoringContext, score_held
from latentcert.closure.sites import SiteFit
from latentcert.method.contract import OPEN_PARTS, Explanation, NotApplicable, Opened, Parts
from latentcert.numerics.digits import number
from latentcert.schema.bundle import prefixed


@dataclass(frozen=True)
class _Variant:
    fit: SiteFit
    found: Findings
    figures: dict[str, float | None]

    @classmethod
    def of(cls, context: DiagnosticContext, parts: Parts, held: str, **protocol: str) -> Self:
        cell, scheduler = context.cell, replace(context.opened.scheduler, progress=False)
        cell = replace(cell, protocol=cell.protocol.model_copy(update=protocol), live_model=None)
        parts = {name: replace(part, facts=part.facts | {"sites": [context.site]}) for name, part in parts.items()}
        fitted = fit(context.rules, cell, {name: parts[name] for name in OPEN_PARTS}, scheduler)
        scoring = ScoringContext(context.rules, Opened(cell, parts, fitted, {}, scheduler), held)
        found = score_held(scoring)
        return cls(scoring.fitted.sites[context.site], found, _figures(context, found))

    def passes(self, *claims: str) -> bool:
        return all(all_pass(self.found.checks[claim]) for claim in claims)


def _figures(context: DiagnosticContext, found: Findings, prefix: str = "") -> dict[str, float | None]:
    kind = context.cell.protocol.error
    names = {"probe": "probe.accuracy", "one_step": f"one_step.{kind}", "composition": f"composition.{kind}"}
    return {name: found.metrics.get(prefix + metric) for name, metric in names.items()}


def _stated(figures: dict[str, float | None]) -> str:
    words = {"probe": "the probe scores", "one_step": "the one-step error is", "composition": "the two-step error is"}
    stated = [f"{words[name]} {number(value)}" for name, value in figures.items() if value is not None]
    return ", ".join(stated) or "nothing can be scored"


def subspace(context: DiagnosticContext) -> Explanation:
    """It is judged on `dev`, so that its advice is not chosen by the test rows."""
    if context.fit.subspace:
        raise NotApplicable("The study is in a subspace already.")
    if not context.parts["dev"].steps():
        raise NotApplicable("It needs steps in dev.")
    if "test" in context.opened.earlier:
        own = context.evaluation(context.site).endpoints.own
        fails = any(any_fail(context.found.checks[claim]) for claim in ("one_step", "composition"))
    else:
        rehearsed = context.opened.earlier["development"].metrics
        own = "dev.one_step.control.fitted" in rehearsed
        fails = rehearsed.get("dev.closure") == 0
    if own or not fails:
        raise NotApplicable("It is for fitted maps that fail on the whole representation.")
    variant = _Variant.of(context, {name: context.opened.parts[name] for name in OPEN_PARTS}, "dev", subspace="closed")
    assert variant.fit.subspace is not None
    metrics = {"rank": variant.fit.subspace.rank, "variance": variant.fit.subspace_variance}
    if not variant.fit.subspace.rank:
        return done("No part of the representation is closed.", metrics, label="NO_CLOSED_SUBSPACE")
    summary = f"The closed subspace has {described(variant.fit)}. There, on dev, {_stated(variant.figures)}."
    # Without states, or without two-step paths, one step is all that can be asked.
    asked = [claim for claim in HEADLINE_PARTS if any(c.passed is not None for c in variant.found.checks[claim])]
    passes = variant.passes("one_step", *asked)
    advice = 'Set protocol.subspace = "closed". That is a second look at these test rows, so use new ones if you can.'
    if "test" not in context.opened.earlier:
        advice = 'Set protocol.subspace = "closed".'
    return done(
        summary,
        metrics | variant.figures,
        findings=[finding(0.95, f"A part of the representation passes on dev. {summary}", advice)] if passes else [],
        label="SUBSPACE_PASSES" if passes else "SUBSPACE_FAILS",
    )


def untrained(context: DiagnosticContext) -> Explanation:
    live_model, opened = context.cell.live_model, context.opened
    if not isinstance(live_model, Reinitialising):
        raise NotApplicable("It needs a live language model. For your own arrays, certify an untrained network's too.")
    held = "test" if "test" in opened.earlier else "dev"
    if not context.parts[held].steps():
        raise NotApplicable(f"It needs steps in {held}.")
    twin, parts = live_model.untrained(context.site, context.cell.seed, opened.scheduler.device), {}
    for name, part in opened.parts.items():
        table = part.tables["observations"]
        reading = twin.answer(table["text"].to_list(), opened.scheduler, positions=positions(table))
        parts[name] = replace(part, arrays=part.arrays | prefixed("site", reading.activations))
    variant = _Variant.of(context, parts, held)
    ours = (
        _figures(context, context.found) if held == "test" else _figures(context, opened.earlier["development"], "dev.")
    )
    passed = [claim for claim in HEADLINE_PARTS if variant.passes(claim)]
    summary = f"With random weights, at {context.site} and on {held}, {_stated(variant.figures)}."
    findings = []
    if passed:
        text = f"The same architecture with random weights passes {' and '.join(passed)}. {summary}"
        advice = "Read those claims as facts of the prompts and the architecture, and not of what training taught."
        findings.append(finding(0.9, text, advice))
    gates = context.cell.gates
    panels = [
        dots(
            axis,
            [label for label, _ in rows],
            {
                "the model": [ours[name] for _, name in rows],
                "random weights": [variant.figures[name] for _, name in rows],
            },
            gate,
        )
        for axis, gate, rows in (
            ("probe score", gates.probe, [("probe", "probe")]),
            ("error", gates.one_step_error, [("one step", "one_step"), ("two steps", "composition")]),
        )
    ]
    caption = "Errors are in each network's own space, so a lower one need not be a better one."
    return done(
        summary,
        variant.figures | {f"passes.{claim}": float(claim in passed) for claim in HEADLINE_PARTS},
        figure("untrained", "The floor: random weights", caption, *(panel for panel in panels if panel.series)),
        findings=findings,
        label="UNTRAINED_PASSES_"
        + ("CLOSURE" if len(passed) == len(HEADLINE_PARTS) else "IN_PART" if passed else "NOTHING"),
    )
