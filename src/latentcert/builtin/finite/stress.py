"""What a sweep of the carrier shows: reproduction across embeddings, and error against each stress."""

from collections.abc import Callable, Sequence
from statistics import fmean, median

from latentcert.method.contract import Outcome, Summary
from latentcert.numerics.correlation import spearman
from latentcert.schema.certificate import Diagnostic
from latentcert.schema.claim import Verdict
from latentcert.schema.exhibits import Figure, Gate, Lines, Panel, Series

_ERRORS = {"one_step": "one_step.nrmse", "two_step": "composition.nrmse"}
_GATED = ("one_step", "composition", "commutativity", "inverse", "closure")
_REPRODUCED = (*_ERRORS.values(), "inverse.nrmse", "commutativity.auroc", "probe.accuracy")
_TOLERANCE, _TOLERANCE_FLOOR = 0.05, 1e-6
_DETECTED_SHARE = 24 / 30


def summarise_stress(outcomes: Sequence[Outcome]) -> Summary:
    summary = Summary()
    opened = [o for o in outcomes if all(name in o.result.metrics for name in _ERRORS.values())]
    folds = [o for o in opened if o.source.split == "folds"]
    plain = [o for o in folds if o.source.stress == "none"]
    if any(o.protocol.target_noise for o in plain):
        noisy_seeds = {o.replicate for o in plain if o.protocol.target_noise}
        plain = [o for o in plain if o.replicate in noisy_seeds]
    families = {name: [o for o in folds if o.source.stress == name] for name in ("warp", "conjugacy")}
    curves = [
        _curve(summary, "noise", plain, lambda o: o.protocol.target_noise, fmean),
        *(_curve(summary, name, cells, lambda o: o.source.strength, median) for name, cells in families.items()),
    ]
    if panels := [panel for panel in curves if panel]:
        caption = (
            "Noise is in the training targets (means over seeds); the others show medians over embeddings and folds."
        )
        summary.exhibits.append(Figure(name="stress", title="Error against strength", caption=caption, panels=panels))
    if parity := [o for o in opened if o.source.split == "parity"]:
        summary.metrics["stress.parity.passed"] = fmean(not _fails(o) for o in parity)
    if all(families.values()):
        summary.diagnostics["structured_stress"] = _label(list(families.values()))
    _reproduction(summary, [o for o in folds if o.source.stress == "none" and not o.protocol.target_noise])
    return summary


def _fails(outcome: Outcome) -> bool:
    return any(outcome.result.claims[name].verdict != Verdict.SUPPORTED for name in _GATED)


def _curve(
    summary: Summary,
    name: str,
    cells: Sequence[Outcome],
    strength: Callable[[Outcome], float],
    centre: Callable[[list[float]], float],
) -> Panel | None:
    strengths = sorted({strength(cell) for cell in cells})
    if len(strengths) < 2:
        return None
    series = []
    for steps, metric in _ERRORS.items():
        errors = [centre([c.result.metrics[metric] for c in cells if strength(c) == s]) for s in strengths]
        summary.metrics |= {f"stress.{name}.{steps}.{s:g}": error for s, error in zip(strengths, errors, strict=True)}
        summary.metrics[f"stress.{name}.{steps}.spearman"] = spearman(strengths, errors)
        series.append(Series(name=steps.replace("_", " "), x=strengths, values=list(errors)))
    for level in strengths:
        summary.metrics[f"stress.{name}.passed.{level:g}"] = fmean(not _fails(c) for c in cells if strength(c) == level)
    gate = Gate(label="gate", value=cells[0].gates.one_step_error)
    return Lines(title=name.capitalize(), x_axis="strength", axis="NRMSE", series=series, gates=[gate])


def _label(families: Sequence[Sequence[Outcome]]) -> Diagnostic:
    strongest = [c for cells in families for c in cells if c.source.strength == max(o.source.strength for o in cells)]
    failed = sum(map(_fails, strongest))
    detected = failed / len(strongest) >= _DETECTED_SHARE
    return Diagnostic(
        status="done",
        label="STRUCTURED_STRESS_DETECTED" if detected else "STRUCTURED_CALIBRATION_LIMITED",
        summary=f"{failed} of the {len(strongest)} most strongly stressed cells fail a gate; detection needs 80%.",
        metrics={"failed": failed, "cells": len(strongest)},
    )


def _reproduction(summary: Summary, clean: Sequence[Outcome]) -> None:
    """Whether other embeddings give the first one's verdicts, and its figures to 5%."""
    first = {(o.seed, o.source.fold): o for o in reversed(clean)}
    pairs = [(first[o.seed, o.source.fold].result, o.result) for o in clean if first[o.seed, o.source.fold] is not o]
    if pairs:
        summary.metrics["reproduction.agrees"] = fmean(
            all(a.claims[name].verdict == b.claims[name].verdict for name in a.claims)
            and all(_agrees(a.metrics.get(name), b.metrics.get(name)) for name in _REPRODUCED)
            for a, b in pairs
        )


def _agrees(first: float | None, other: float | None) -> bool:
    """A study that names no inverses, or no commuting pairs, lacks that figure in both."""
    if first is None or other is None:
        return first is other
    return abs(first - other) <= max(_TOLERANCE * abs(first), _TOLERANCE_FLOOR)
