"""The refit bridge: would full rank, weighted rows, or fitting on `dev` too have changed the result?"""

from dataclasses import replace
from statistics import median

import numpy as np

from latentcert.claims.checks import all_pass
from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, finding, mean, required
from latentcert.closure.diagnostics.steps import Steps
from latentcert.closure.endpoints import Endpoints
from latentcert.closure.maps import ActionMap
from latentcert.closure.scoring import stored_evidence
from latentcert.method.contract import SPLITS, Explanation
from latentcert.schema.exhibits import Row, Table

_MOST_ROWS = 20_000
_LEAST_GAIN = 0.01


def _refit(context: DiagnosticContext, action: str, steps: Steps, weighted: bool) -> ActionMap:
    array, moves = steps.stacked()
    weights = None
    if weighted:
        moving = context.fit.scales.metric("relative").counts(steps.moved)
        # A row that does not move has no relative error, so it must not get a boundless weight.
        weights = 1 / np.square(np.where(moving, steps.moved, np.median(steps.moved[moving])))
    return context.fitter(array).refit(moves, context.fit.map(action).penalty or 0.0, None, weights=weights)


def _composition(context: DiagnosticContext, maps: dict[str, ActionMap]) -> tuple[bool, dict[str, float | None]]:
    """The study's own composition checks, with nothing changed but the one-step maps."""
    fit = replace(
        context.fit, maps=context.fit.maps | {"action": {(action,): fitted for action, fitted in maps.items()}}
    )
    stored = stored_evidence(context, context.found, context.site)
    evaluation = replace(stored.evaluation, fit=fit, endpoints=Endpoints(fit))
    evidence = replace(stored, evaluation=evaluation, tables={**stored.tables, "paths": evaluation.path_rows()})
    checks, metrics = context.rules.composition(evidence, all_pass(context.found.checks["state_available"]))
    return all_pass(checks), metrics


def refit_bridge(context: DiagnosticContext) -> Explanation:
    train, dev, test = (context.steps(part, most=_MOST_ROWS) for part in SPLITS)
    wider = {
        action: Steps.joined([steps, *([dev[action]] if action in dev else [])]) for action, steps in train.items()
    }
    refits = {
        "full": (train, False),
        "weighted": (train, True),
        "train_plus_dev": (wider, False),
        "both": (wider, True),
    }
    variants = {"selected": context.maps} | {
        name: {action: _refit(context, action, steps, weighted) for action, steps in rows.items()}
        for name, (rows, weighted) in refits.items()
    }
    errors = {name: context.errors(maps, test) for name, maps in variants.items()}
    one_step = {name: required(mean(each.values())) for name, each in errors.items()}
    composed = {name: _composition(context, maps) for name, maps in variants.items()}

    def gain(before: str, after: str) -> float:
        return median(errors[before][action] - errors[after][action] for action in errors[before])

    weighting, widening = max(gain("full", "weighted"), gain("train_plus_dev", "both")), gain("full", "train_plus_dev")
    composing = [name for name in refits if composed[name][0]]
    labels = (
        "WEIGHTING_ATTRIBUTION_NOT_SUPPORTED" if weighting < _LEAST_GAIN else "WEIGHTING_HELPS",
        "A_REFIT_COMPOSES" if composing else "METRIC_ALIGNED_COMPOSITION_NOT_SUPPORTED",
    )
    findings = []
    passing = [name for name in refits if max(errors[name].values()) < context.gate]
    if passing and max(errors["selected"].values()) >= context.gate:
        text = (
            f"The refit named {passing[0]} would meet the one-step gate ({one_step[passing[0]]:.3g}, against "
            f"{one_step['selected']:.3g})."
        )
        findings.append(
            finding(0.45, text, "That is outcome-aware. Confirm it on new test rows, with more training rows.")
        )
    rows: list[Row] = [
        [
            name,
            one_step[name],
            figures.get(f"composition.{context.metric.kind}"),
            figures.get("composition.direct_gap"),
            "yes" if passes else "no",
        ]
        for name, (passes, figures) in composed.items()
    ]
    return done(
        f"Always outcome_aware. Weighting gains a median {weighting:.3g}, and fitting on dev too {widening:.3g}; "
        f"{len(composing)} of {len(refits)} refits pass composition.",
        {f"one_step.{name}": error for name, error in one_step.items()}
        | {
            f"composition.{name}": figures.get(f"composition.{context.metric.kind}")
            for name, (_, figures) in composed.items()
        }
        | {"gain.weighting": weighting, "gain.train_plus_dev": widening},
        Table(
            name="refit-bridge",
            title="The refit bridge",
            columns=["fit", "one step", "two steps", "direct gap", "composes"],
            rows=rows,
        ),
        findings=findings,
        label="; ".join(labels),
    )
