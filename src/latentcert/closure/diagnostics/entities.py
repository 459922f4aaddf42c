"""Entity conditioning: does a map belong to the action, or to the entity that it acts on?"""

import itertools
from statistics import median

import numpy as np

from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.references import FOLDS, cross_fit
from latentcert.closure.diagnostics.results import done, finding, mean, required
from latentcert.closure.diagnostics.steps import Steps
from latentcert.closure.maps import ActionMap
from latentcert.method.contract import SPLITS, Explanation, NotApplicable
from latentcert.numerics.seeds import stable_hash, stream
from latentcert.schema.base import Floats

_ENTITIES, _LEAST_ENTITIES = 7, 4
_ROWS, _LEAST_ROWS = 80, 10
_RATIO = 0.85

Cells = dict[str, dict[str, Steps]]
"""Entity → action → the same number of steps."""


def _cells(context: DiagnosticContext) -> Cells:
    cells: Cells = {}
    for part in SPLITS:
        for action, steps in context.steps(part).items():
            groups = context.parts[part].table["group"].gather(steps.rows[:, 0]).to_numpy()
            for group in np.unique(groups):
                cells.setdefault(group, {})[action] = steps[groups == group]
    sizes = {name: min(len(own.get(action, ())) for action in context.fit.scored) for name, own in cells.items()}
    names = sorted(
        (name for name in cells if sizes[name] >= _LEAST_ROWS),
        key=lambda n: stable_hash(context.cell.seed, "entity", n),
    )[:_ENTITIES]
    if len(names) < _LEAST_ENTITIES or len(context.fit.scored) < 2:
        raise NotApplicable(
            f"It needs two or more discrete actions, and {_LEAST_ENTITIES} groups with {_LEAST_ROWS} steps of each."
        )
    rows = min(_ROWS, *(sizes[name] for name in names)) // FOLDS * FOLDS
    return {
        name: {
            a: s[stream(context.cell.seed, "entity-rows", name).permutation(len(s))[:rows]]
            for a, s in cells[name].items()
        }
        for name in names
    }


def _across(context: DiagnosticContext, cells: Cells, start: int) -> float | None:
    """Fit on all but three entities, select on one and hold out two, with the rows that one fold has."""
    *fitting, chooser, first, second = (cells[name] for name in np.roll(list(cells), start))
    errors: list[float] = []
    for action in context.fit.scored:
        fold = len(chooser[action]) // FOLDS
        pooled = Steps.joined([own[action] for own in fitting])
        in_turn = np.arange(len(pooled)).reshape(len(fitting), -1).T.ravel()
        fitted = context.select(pooled[in_turn[: (FOLDS - 2) * fold]], chooser[action][:fold])
        errors += context.errors({action: fitted}, {action: Steps.joined([first[action], second[action]])}).values()
    return mean(errors)


def _distance(one: ActionMap, other: ActionMap, centre: Floats, spread: float) -> float:
    """Between the matrices in the Frobenius norm, and between the displacements of the mean start."""
    left = np.hstack([one.displacement.left, -other.displacement.left])
    right = np.vstack([one.displacement.right, other.displacement.right])
    matrices = max(float(np.sum(left.T @ left * (right @ right.T))), 0.0)
    return float(np.sqrt(matrices + np.square((one(centre) - other(centre)) / spread).sum()))


def entity_conditioning(context: DiagnosticContext) -> Explanation:
    cells = _cells(context)
    within = required(
        mean(cross_fit(context, a, steps, np.arange(len(steps))) for own in cells.values() for a, steps in own.items())
    )
    across = required(mean(_across(context, cells, start) for start in range(len(cells))))
    maps = {}
    for name, own in cells.items():
        for action, steps in own.items():
            array, moves = steps.stacked()
            maps[name, action] = context.fitter(array).refit(moves, context.fit.map(action).penalty or 0.0, None)
    centre = np.mean([fitted.displacement.centre for fitted in maps.values()], axis=0)
    apart = [
        median(
            _distance(maps[a], maps[b], centre, context.fit.scales.spread)
            for a, b in itertools.combinations(maps, 2)
            if a[same] == b[same]
        )
        for same in (1, 0)
    ]
    # The floor keeps two rounding errors from having a ratio.
    ratio = (within + 1e-6) / (across + 1e-6)
    dominant = ratio > _RATIO and apart[0] < apart[1]
    findings = []
    if ratio <= _RATIO and across >= context.gate:
        text = (
            f"Maps fitted within an entity reach {within:.3g}, and across entities {across:.3g}: they depend on "
            "the entity."
        )
        findings.append(
            finding(
                1 - ratio, text, "Train on more entities, or give the entity's features to a predictor of your own."
            )
        )
    return done(
        f"Over {len(cells)} entities at equal rows, the error is {within:.3g} within one and {across:.3g} across "
        f"them. Maps lie {apart[0]:.3g} apart for one action on two entities, "
        f"and {apart[1]:.3g} for two actions on one.",
        {
            "within": within,
            "across": across,
            "ratio": ratio,
            "distance.across_entities": apart[0],
            "distance.across_actions": apart[1],
        },
        findings=findings,
        label="ACTION_DOMINANT_GEOMETRY" if dominant else "ACTION_DOMINANCE_NOT_SHOWN",
    )
