"""The closure paper's two rescues of maps that miss: a chart with room for every state, and residual MLPs."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from latentcert.checks.arrays import Floats, norms
from latentcert.checks.exhibits import Table
from latentcert.checks.spectrum import Chart
from latentcert.inputs.forest import Moves, lengths, take
from latentcert.method import Explanation
from latentcert.trajectories.closure.diagnostics.context import (
    DiagnosticContext,
    Predict,
    Steps,
    done,
    finding,
    mean,
    required,
)
from latentcert.trajectories.closure.diagnostics.refits import best_on_dev, networks
from latentcert.trajectories.closure.maps import ErrorMetric

_Coordinates = Callable[[Floats], Floats]
_Errors = dict[str, float]
_ADVICE = {
    "chart": "Certify those components, by giving them as protocol.subspace.",
    "mlp": "Certify a nonlinear predictor of your own.",
}


def rescues(context: DiagnosticContext) -> Explanation:
    """Say whether maps in a chart of rank states − 1, or residual MLPs, meet the error gates that the maps miss."""
    errors = {"affine": _held_errors(context, context.maps, context.metric)}
    train, dev = context.steps("train"), context.steps("dev")
    names, rank = {"affine": "the study's maps"}, None
    # The codes of n states span at most n − 1 dimensions about their mean.
    if len(context.fitted.labels) > 1:
        pooled = Steps.joined(list(train.values()))
        chart = Chart.of(np.vstack([pooled.before, pooled.after]), len(context.fitted.labels) - 1)
        charted = [{action: _seen(steps, chart) for action, steps in part.items()} for part in (train, dev)]
        metric, rank = context.fresh_metric(charted[0]), chart.axes.shape[1]
        errors["chart"] = _held_errors(context, context.select_each(charted[0], charted[1], metric), metric, chart)
        names["chart"] = f"maps in the leading {rank} principal components"
    fitted = {a: best_on_dev(context, a, networks(s, context.cell.seed), dev.get(a) or s) for a, s in train.items()}
    errors["mlp"], names["mlp"] = _held_errors(context, fitted, context.metric), "residual MLPs"

    def passes(own: _Errors) -> bool:
        """Whether every action's error, and the two-step error, are under their gates."""
        return own["worst_action"] < context.gate and own["composition"] < context.cell.gates.composition_error

    passing = [name for name, own in errors.items() if passes(own)]
    rescuers = [] if "affine" in passing else passing
    told = {
        name: f"{names[name]} have errors of {own['one_step']:.3g} over one step and {own['composition']:.3g} over two"
        for name, own in errors.items()
    }
    label = "NOTHING_TO_RESCUE" if "affine" in passing else "; ".join(f"{n.upper()}_RESCUES" for n in rescuers)
    return done(
        f"On held starts, {'; '.join(told.values())}.",
        {f"{name}.{kind}": error for name, own in errors.items() for kind, error in own.items()} | {"chart.rank": rank},
        Table(
            name="rescues",
            title="Rescues",
            caption="The chart's errors are in its own coordinates. Two steps are taken in the closed loop.",
            columns=["fit", "one step", "worst action", "two steps"],
            rows=[[names[name], *own.values()] for name, own in errors.items()],
        ),
        findings=[
            finding(0.6, f"Where the study's maps miss, {told[name]}.", f"{_ADVICE[name]} Use new test rows.")
            for name in rescuers
        ],
        label=label or "NO_RESCUE",
    )


def _seen(steps: Steps, coordinates: _Coordinates) -> Steps:
    """A copy of the steps in other coordinates."""
    return replace(steps, before=coordinates(steps.before), after=coordinates(steps.after))


def _held_errors(
    context: DiagnosticContext, maps: Mapping[str, Predict], metric: ErrorMetric, coordinates: _Coordinates = np.asarray
) -> _Errors:
    """The test errors of maps that act on these coordinates: over one step, of the worst action, and over two steps."""
    held = {action: _seen(steps, coordinates) for action, steps in context.steps("test").items()}
    one_step, two_steps = context.errors(maps, held, metric).values(), []
    for (a, b), moves in context.paths().items():
        array = coordinates(take(context.test.at(context.site), moves.rows.ravel()))
        walks = Moves(np.arange(len(array)).reshape(moves.rows.shape))
        ends = maps[b](maps[a](array[walks.start], moves.input(0)), moves.input(1))
        two_steps.append(metric.error(norms(ends - array[walks.target]), lengths(array, walks), (a, b)))
    errors = {"one_step": mean(one_step), "worst_action": max(one_step, default=None), "composition": mean(two_steps)}
    return {name: required(error) for name, error in errors.items()}
