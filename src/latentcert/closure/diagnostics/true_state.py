"""The reference `true_state`: the same maps and errors, with the true state in the representation's place."""

from collections.abc import Callable

import numpy as np

from latentcert.closure.diagnostics.context import DiagnosticContext
from latentcert.closure.diagnostics.results import done, finding, mean, required
from latentcert.closure.diagnostics.steps import MOST_ROWS, Steps
from latentcert.dynamics.forest import Forest, Moves, all_rows, lengths
from latentcert.dynamics.state import State
from latentcert.dynamics.true_state import MOST_COLUMNS, narrow_state
from latentcert.method.contract import Explanation
from latentcert.numerics.norms import norms
from latentcert.numerics.seeds import evenly_spaced
from latentcert.schema.base import Array, Floats

_STEPS_A_COLUMN = 2


def _features(state: State, forest: Forest) -> Callable[[Array], Floats]:
    states = state.encode(forest.table)
    return lambda rows: state.features(states[rows], MOST_COLUMNS)


def _steps(context: DiagnosticContext, state: State, forest: Forest) -> dict[str, Steps]:
    sampled = {a: m[evenly_spaced(len(m), MOST_ROWS)] for a, m in forest.steps().items() if a in context.fit.scored}
    features = _features(state, forest)
    return {action: Steps(features(m.start), features(m.target), m.all_inputs, m.rows) for action, m in sampled.items()}


def true_state(context: DiagnosticContext) -> Explanation:
    state, gates = narrow_state(context.fit.state), context.cell.gates
    part = "test" if "test" in context.parts else "dev"
    forest, train = context.parts[part], _steps(context, state, context.parts["train"])
    metric = context.fresh_metric(train)
    maps = context.select_each(train, _steps(context, state, context.parts["dev"]), metric)
    errors = context.errors(maps, _steps(context, state, forest), metric)
    worst = required(max(errors.values(), default=None), f"No {part} step changes the state.")

    rows = all_rows((moves for word, moves in forest.paths().items() if set(word) <= maps.keys()), 2)
    rows, composed = rows[evenly_spaced(len(rows), MOST_ROWS)], []
    array = _features(state, forest)(used := np.unique(rows))
    for (a, b), moves in forest.by_word(rows).items():
        walks = Moves(np.searchsorted(used, moves.rows))
        ends = maps[b](maps[a](array[walks.start], moves.input(0)), moves.input(1))
        composed.append(metric.error(norms(ends - array[walks.target]), lengths(array, walks), (a, b)))
    two_steps = mean(composed)

    fails = worst >= gates.one_step_error or (two_steps or 0.0) >= gates.composition_error
    figures = f"an error of {worst:.3g} for the worst action" + (
        f", and {two_steps:.3g} over two steps" if two_steps else ""
    )
    findings = []
    fitted_maps_fail = (
        part == "test"
        and not context.evaluation(context.site).endpoints.own
        and (context.failed("one_step") or context.failed("composition"))
    )
    fewest = min(train, key=lambda action: len(train[action].rows))
    count, width = len(train[fewest].rows), array.shape[1]
    if fails and fitted_maps_fail and count < _STEPS_A_COLUMN * width:
        text = (
            f'The action "{fewest}" has {count} training steps, which may be too few: even maps of the true state, of '
            f"width {width}, have {figures}."
        )
        findings.append(finding(1.0, text, "Record more episodes."))
    elif fails and fitted_maps_fail:
        text = (
            f"The world is not affine in the true state, or that state is noisy or incomplete: maps of it have "
            f"{figures}. So this verdict alone is no fault of the representation."
        )
        findings.append(finding(1.0, text, "Certify a predictor of your own, or add what the state leaves out."))
    return done(
        f"On the true state itself, affine maps have {figures}, on {part}.",
        {"one_step": mean(errors.values()), "worst_action": worst, "composition": two_steps},
        findings=findings,
        label="WORLD_NOT_AFFINE" if fails else "WORLD_AFFINE",
    )
